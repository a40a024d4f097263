"""`plimsoll pack` writes what plain tar and SageMaker read, or nothing."""

import json
import os
import resource
import signal
import subprocess
import tarfile
import threading

import numpy as np
import pytest
from buckets import Bucket
from conftest import BINARY, environment, wait_for
from packing import (
    FILES,
    INDEX,
    POINTER,
    WEIGHTS,
    answer,
    contents,
    copy_model,
    edit,
    failure,
    files_in,
    hub,
    noise,
    pack,
    packed,
    pytorch,
    read_tensors,
    safetensors,
    shard,
    take_tensors,
    tar,
    write,
)

SPARE = "pytorch_model.bin tf_model.h5 optimizer.pt checkpoint-5/config.json onnx/model.onnx a.tgz"
OF_OTHER_FAMILIES = "1_Pooling/config.json 2_Dense/model.safetensors sentence_bert_config.json \
    preprocessor_config.json source.spm target.spm vocab.json"
MODULES = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}])


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "model")


@pytest.fixture
def large(model):
    return write(model, {WEIGHTS: safetensors(take_tensors(model) | noise(10))})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out/model.tar.gz"


def test_plain_tar_gets_plain_files_at_the_root(large, out, tmp_path):
    write(large, {"empty": "", "é/" + "long" * 40: "name", "vocab.txt": "word\n" * 300_000})
    expected = files_in(large)
    (large / WEIGHTS).symlink_to((large / WEIGHTS).rename(large / ".blob"))
    packed(large, out, "--keep", ".")
    with tarfile.open(out) as archive:
        assert all(entry.isreg() for entry in archive) and archive.getnames()[-1] == WEIGHTS
    assert b"plimsoll archive 1\0" in out.read_bytes()[:40]
    assert out.stat().st_size < 0.94 * len(expected[WEIGHTS]) + 50_000
    (folder := tmp_path / "unpacked").mkdir()
    result = subprocess.run(["tar", "-xzf", out, "-C", folder], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert files_in(folder) == contents(out) == expected


def test_the_bytes_depend_on_the_files_alone(large, out, tmp_path):
    first = packed(large, out, "--threads", 1).read_bytes()
    for path in large.iterdir():
        os.utime(path, (1, 1))
        path.chmod(0o700)
    assert packed(large.rename(tmp_path / "moved"), out, "--threads", 5).read_bytes() == first


def test_what_serving_needs_is_kept_and_no_more(model, out):
    wanted = {*FILES, WEIGHTS, "modules.json", *OF_OTHER_FAMILIES.split()}
    names = [*SPARE.split(), *OF_OTHER_FAMILIES.split(), "2_Dense/pytorch_model.bin", ".git/HEAD"]
    write(model, dict.fromkeys(names, "x") | {"modules.json": MODULES})
    assert set(contents(packed(model, out))) == wanted
    assert set(contents(packed(model, out, "--keep", "onnx"))) == wanted | {"onnx/model.onnx"}
    assert "no such file" in failure(pack(model, out, "--keep", "absent"), 2)
    for lists in [True, False]:
        with hub(model, lists) as variables:
            cache = {"HF_HUB_CACHE": out.parent / str(lists)}
            assert set(contents(packed("owner/model", out, **variables | cache))) == wanted


def test_what_a_handler_may_read_can_be_kept(model, out):
    write(model, dict.fromkeys([".cfg", ".data/a", "scaler.pkl", "scaler.pt"], "x"))
    found = contents(packed(model, out, "--keep", "./.cfg", "--keep", ".data/"))
    assert set(found) == {*FILES, WEIGHTS, ".cfg", ".data/a"}


@pytest.mark.parametrize("name", ["code/inference.py", "code/inference/__init__.py", "handler.py"])
def test_every_kind_of_handler_must_compile(model, out, name):
    write(model, {name: "class EndpointHandler("})
    assert "does not compile" in failure(pack(model, out))
    with hub(model) as variables:
        result = pack("owner/model", out, "--trust-remote-code", **variables)
    assert "does not compile" in failure(result)


def test_an_archive_is_not_packed_into_itself(model):
    for _ in range(2):
        assert set(contents(packed(model, model / "model.tar.gz"))) == {*FILES, WEIGHTS}


def test_a_wrong_archive_is_put_right(model, out, tmp_path):
    expected = packed(model, out).read_bytes()
    assert packed(tar(model, "wrapper"), out, HF_HUB_CACHE=tmp_path).read_bytes() == expected


def test_code_replaces_the_models_own(model, out, tmp_path):
    write(model, {"code/inference.py": "old = 1", "code/old.py": ""})
    files = {"inference.py": "new = 1", "requirements.txt": "", "lib/model.onnx": ""}
    code = write(tmp_path / "code", files | {"__pycache__/a.pyc": "", ".env": "secret"})
    found = contents(packed(model, out, "--code", code))
    assert {name[5:]: text.decode() for name, text in found.items() if "code/" in name} == files
    found = contents(packed(model, out, "--code", write(tmp_path, {"a.py": "a = 1"}) / "a.py"))
    assert found["code/inference.py"] == b"a = 1"
    assert "folder with inference.py" in failure(pack(model, out, "--code", code / "lib"), 2)
    write(code, {"inference.py": "def ("})
    assert "line 1, does not compile" in failure(pack(model, out, "--code", code))


def test_a_handler_needs_no_transformers_model(tmp_path, out):
    files = {"code/inference.py": b"def model_fn(folder): pass", "model.onnx": b"x"}
    assert contents(packed(write(tmp_path / "own", files), out)) == files


def as_bfloat16(array):
    """To the nearest, and on a tie to even."""
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


@pytest.mark.parametrize(
    ("dtype", "convert"), [("bfloat16", as_bfloat16), ("float16", lambda it: it.astype("<f2"))]
)
def test_dtype_halves_a_checkpoint(model, out, tmp_path, dtype, convert):
    tensors, ids = take_tensors(model) | noise(1), np.arange(7)
    write(model, {WEIGHTS: safetensors({"ids": ids} | tensors)})
    found = contents(packed(model, out, "--dtype", dtype))
    halved = read_tensors(found[WEIGHTS])
    assert np.array_equal(halved.pop("ids"), ids) and list(halved) == list(tensors)
    assert all(np.array_equal(halved[name], convert(it)) for name, it in tensors.items())
    assert json.loads(found["config.json"])["torch_dtype"] == dtype
    assert (
        answer(out, HF_HUB_CACHE=tmp_path)[0]["generated_text"]
        == answer(model)[0]["generated_text"]
    )


@pytest.mark.parametrize(("form", "name"), [(safetensors, WEIGHTS), (pytorch, "pytorch_model.bin")])
def test_shards_of_either_format_are_converted(model, out, tmp_path, form, name):
    expected = answer(model)
    shard(model, 3, form, name)
    found = contents(packed(model, out, "--dtype", "float32"))
    assert set(found) == {*FILES, INDEX, *json.loads(found[INDEX])["weight_map"].values()}
    assert answer(out, HF_HUB_CACHE=tmp_path) == expected
    with hub(model) as variables:
        assert contents(packed("owner/model", out, "--dtype", "float32", **variables)) == found


def test_a_tied_tensor_is_converted_once(model, out):
    tensors = take_tensors(model)
    write(
        model,
        {"pytorch_model.bin": pytorch(tensors | {"lm_head.weight": tensors["shared.weight"]})},
    )
    found = contents(packed(model, out, "--dtype", "bfloat16"))
    assert list(read_tensors(found[WEIGHTS])) == list(tensors)


def test_a_head_of_its_own_is_converted_too(model, out):
    tensors = take_tensors(model)
    head = tensors["shared.weight"] + 1
    write(model, {"pytorch_model.bin": pytorch(tensors | {"lm_head.weight": head})})
    for version in ["4.51.3", "5.5.4"]:
        edit(model / "config.json", transformers_version=version, tie_word_embeddings=True)
        found = contents(packed(model, out, "--dtype", "float32"))
        assert np.array_equal(read_tensors(found[WEIGHTS])["lm_head.weight"], head)


@pytest.mark.parametrize(
    ("version", "stated", "written"),
    [
        ("5.5.4", ["dtype"], ["dtype"]),
        ("4.57.1", ["dtype"], ["dtype"]),
        ("5.5.4", ["torch_dtype"], ["torch_dtype"]),
        ("5.5.4", [], ["dtype"]),
        ("4.51.3", [], ["torch_dtype"]),
    ],
)
def test_dtype_changes_only_the_key_that_the_file_uses(model, out, version, stated, written):
    def config(keys, inner_keys, dtype):
        inner = {"model_type": "t5"} | dict.fromkeys(inner_keys, dtype)
        own = {"transformers_version": version, "text_config": inner}
        return {"architectures": ["BertModel"]} | own | dict.fromkeys(keys, dtype)

    write(model, {"config.json": json.dumps(config(stated, stated, "float32"))})
    found = contents(packed(model, out, "--dtype", "float16"))
    assert json.loads(found["config.json"]) == config(written, stated, "float16")


def test_the_uncompressed_layout(model, tmp_path):
    assert packed(model, f"{tmp_path}/files/") and files_in(tmp_path / "files") == files_in(model)
    assert "is not empty" in failure(pack(model, f"{tmp_path}/files/"))
    assert "is not a file" in failure(pack(model, tmp_path / "files"), 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["files", "model"]


def test_the_hubs_weights_pass_the_disk_by_and_resume(large, out):
    expected = packed(large, out).read_bytes()
    with hub(large, on_get=lambda _, body: body[: 4 << 20]) as variables:
        assert packed("owner/model", out, **variables).read_bytes() == expected
    assert sum(map(len, files_in(variables["HF_HUB_CACHE"]).values())) < 100_000


def test_damaged_weights_are_refused(model, out):
    shards = shard(model)
    assert "Git LFS pointer" in failure(pack(write(model, {shards[0]: POINTER}), out))
    (model / shards[1]).unlink()
    assert f"no shard {shards[1]}" in failure(pack(model, out))
    assert not out.parent.exists()


@pytest.mark.parametrize("name", ["model.tar.gz", "files/"])
def test_a_failure_leaves_what_was_there(large, tmp_path, name):
    before = write(tmp_path / "out", {"model.tar.gz": "earlier"})
    output = f"{before}/{name}"

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    command = [BINARY, "pack", "--model", large, "--output", output, "--force"]
    options = {"env": environment({}), "capture_output": True, "text": True}
    assert f"cannot write {output}" in failure(
        subprocess.run(command, preexec_fn=fill_the_disk, **options)
    )
    write(large, {WEIGHTS: safetensors(take_tensors(large) | {"big": np.float32([1e6])})})
    assert "use --dtype bfloat16" in failure(pack(large, output, "--force", "--dtype", "float16"))
    assert list(before.iterdir()) == [before / "model.tar.gz"]
    assert (before / "model.tar.gz").read_text() == "earlier"


def test_an_interruption_leaves_nothing(large, out):
    partial, interrupted = out.with_name(out.name + ".partial"), threading.Event()

    def hold(name, body):
        assert name != WEIGHTS or not partial.exists() or interrupted.wait(30)
        return body

    with hub(large, on_get=hold) as variables:
        command = [BINARY, "pack", "--model", "owner/model", "--output", out]
        with subprocess.Popen(command, env=environment(variables)) as process:
            wait_for((partial / ".new").exists)
            assert "another run is writing" in failure(pack(large, out))
            process.send_signal(signal.SIGINT)
            interrupted.set()
    assert process.returncode == 1 and not list(out.parent.iterdir())


def test_a_stalled_hub_does_not_hold_up_an_interruption(large, out):
    partial, over = out.with_name(out.name + ".partial"), threading.Event()
    stalls = []

    def stall(name, body):
        if name == WEIGHTS and partial.exists():
            stalls.append(name)
            over.wait(60)
        return body

    with hub(large, on_get=stall) as variables:
        command = [BINARY, "pack", "--model", "owner/model", "--output", out]
        env = environment(variables | {"HF_HUB_DOWNLOAD_TIMEOUT": 2})
        with subprocess.Popen(command, env=env) as process:
            wait_for(lambda: stalls)
            process.terminate()
        over.set()
    assert (process.returncode, len(stalls), [*out.parent.iterdir()]) == (1, 1, [])


def test_s3_gets_the_same_bytes_or_nothing(large, out):
    with Bucket() as s3:
        s3.fails = lambda method, path, query: "partNumber=2" in query
        for key in ["model.tar.gz", "files/"]:
            assert f"cannot write {s3.url(key)}" in failure(
                pack(large, s3.url(key), **s3.variables)
            )
            assert not s3.names() and not s3.uploads()
        s3.fails = lambda *_: False
        for key in ["model.tar.gz", "files/"]:
            packed(large, s3.url(key), **s3.variables)
        stored = {key: s3.bucket.Object(key).get()["Body"].read() for key in s3.names()}
        assert stored.pop("model.tar.gz") == packed(large, out).read_bytes()
        assert stored == {f"files/{name}": data for name, data in files_in(large).items()}
        assert "is not empty" in failure(pack(large, s3.url("files/"), **s3.variables))
        assert "no such bucket" in failure(pack(large, "s3://absent/a.tar.gz", **s3.variables))
