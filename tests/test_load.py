"""Every form that a model comes in, and the ways in which loading has failed elsewhere."""

import gzip
import io
import json
import os
import socket
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGTERM

import pytest
from buckets import Bucket
from conftest import BINARY, ROOT, TINY_T5, environment, plimsoll, wait_for
from packing import (
    WEIGHTS,
    answer,
    copy_model,
    edit,
    failure,
    files_in,
    noise,
    packed,
    safetensors,
    shard,
    take_tensors,
    tar,
    write,
)


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "model")


@pytest.fixture
def home(tmp_path):
    return {"HF_HUB_CACHE": tmp_path / "cache"}


@pytest.fixture(scope="module")
def usual():
    return answer(TINY_T5)


def refusal(model, *flags, **variables):
    return failure(plimsoll("serve", "--model", model, *flags, PORT=0, **variables))


def unpacked(home):
    return sorted(home["HF_HUB_CACHE"].rglob("config.json"))


@pytest.mark.parametrize(
    ("below", "mode"), [(".", "w:gz"), ("a/" + "b" * 120, "w:gz"), ("/m", "w")]
)
def test_an_archive_answers_as_its_folder_does(model, home, usual, below, mode):
    assert answer(tar(model, below, mode), **home) == usual


def test_every_command_takes_an_archive(model, home, serve):
    archive = tar(model)
    plans = [
        plimsoll("plan", "--model", it, "--memory", "1GiB", "--json", **home)
        for it in [model, archive]
    ]
    assert json.loads(plans[0].stdout) == json.loads(plans[1].stdout)
    assert plimsoll("check", "--model", archive, **home).returncode == 0
    assert not unpacked(home)
    job = plimsoll(
        "batch", "--input", "-", "--output", "-", "--model", archive, stdin="abc", **home
    )
    server = serve(HF_MODEL_ID=archive, **home)
    assert (
        server.answer("/invocations", "abc", whole_answers=True) == json.loads(job.stdout)["output"]
    )
    assert "unpacked earlier" in server.log
    assert server.get("/info").json()["model_id"] == str(archive)


def test_plan_needs_no_more_than_the_configuration(model, home, tmp_path):
    write(model, {WEIGHTS: safetensors(take_tensors(model) | noise(4))})
    ours = packed(model, tmp_path / "ours.tar.gz")
    for archive in [tar(model), ours]:
        os.truncate(archive, 3 << 20)
        result = plimsoll("plan", "--model", archive, **home)
        assert result.returncode == 0
        assert ("is truncated" in result.stderr) == (archive != ours)


def test_an_archive_of_the_first_format_opens(home, tmp_path):
    packed(ROOT / "tests/fixtures/packed/archive-1.tgz", f"{tmp_path}/files/", **home)
    assert files_in(tmp_path / "files") == {
        "code/inference.py": b"def model_fn(folder): ...\n",
        "model.onnx": b"x",
    }


def append(archive, *entries):
    """Adds to a plain tar each name with its bytes, or with its type and where it leads."""
    with tarfile.open(archive, "a") as file:
        for name, content, *original in entries:
            entry = tarfile.TarInfo(name)
            if original:
                entry.type, entry.linkname = content, original[0]
            else:
                entry.size = len(content)
            file.addfile(entry, io.BytesIO(content))
    return archive


def test_the_last_entry_of_a_name_counts_as_it_does_for_tar(model, home, tmp_path):
    hard, symbolic = tarfile.LNKTYPE, tarfile.SYMTYPE
    archive = append(
        tar(model, mode="w"),
        *[("a", b"1"), ("over-hard", hard, "a"), ("./over-hard", b"2")],
        *[("b", b"1"), ("under-hard", hard, "./b"), ("b", b"2"), ("b", hard, "b")],
        *[("over-soft", symbolic, "a"), ("over-soft", b"2")],
        *[("under-soft", b"3"), ("under-soft", symbolic, "chain"), ("chain", symbolic, "c")],
        *[("c", b"1"), ("hard-to-soft", hard, "chain"), ("/c", b"4")],
        *[("relinked", b"5"), ("relinked", hard, "a")],
        *[("d", b"1"), ("d", tarfile.DIRTYPE, ""), ("d/e", b"6")],
    )
    (expected := tmp_path / "expected").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", expected], check=True)
    packed(archive, f"{tmp_path}/found/", "--keep", ".", **home)
    assert files_in(tmp_path / "found") == files_in(expected)


def test_every_command_reads_the_last_configuration_and_weights(model, home, tmp_path, usual):
    right = files_in(model)
    edit(model / "config.json", d_model=4096)
    write(model, {"a.safetensors": safetensors(noise(1))})
    (model / WEIGHTS).unlink()
    os.link(model / "a.safetensors", model / WEIGHTS)
    archive = append(tar(model, mode="w"), *[(it, right[it]) for it in [WEIGHTS, "config.json"]])
    archive.write_bytes(gzip.compress(archive.read_bytes(), 1))
    assert answer(archive, **home) == usual
    flags = ["--memory", "1GiB", "--json"]
    plan = json.loads(plimsoll("plan", "--model", TINY_T5, *flags).stdout)
    assert json.loads(plimsoll("plan", "--model", archive, *flags).stdout) == plan
    assert json.loads(plimsoll("check", "--model", archive, *flags).stdout)["plan"] == plan
    flags = ["--instance", "ml.m5.xlarge", "--memory", "1GiB", "--dry-run", "--no-check"]
    assert plimsoll("deploy", "--model", archive, *flags).returncode == 0


def test_what_was_private_is_unpacked_so(model, home):
    (model / "config.json").chmod(0o600)
    (model / WEIGHTS).chmod(0o666)
    answer(tar(model), **home)
    [config] = unpacked(home)
    assert [it.stat().st_mode & 0o777 for it in [config, config.parent]] == [0o600, 0o700]
    assert not config.with_name(WEIGHTS).stat().st_mode & 0o022


def test_a_wrapping_folder_is_found_with_a_warning(model, home, serve, tmp_path, usual):
    write(copy_model(tmp_path / "ml/model/flan").parent, {"__MACOSX/flan/._config.json": "x"})
    for variables in [{"SAGEMAKER_BASE_DIR": tmp_path / "ml"}, {"HF_MODEL_ID": tar(model, "flan")}]:
        server = serve(**variables, **home)
        assert server.answer("/invocations", "abc def", max_new_tokens=8, confidence=True) == usual
        assert "WARN" in server.log and "wrapping folder flan/" in server.log
    copy_model(tmp_path / "ml/model/other")
    assert "several models below it: flan/, other/" in refusal(tmp_path / "ml/model")


@pytest.mark.parametrize("kept", [0, 1, 20, 0.5, -9, -1])
def test_a_truncated_archive_is_named_and_leaves_nothing(model, home, kept):
    archive = tar(model)
    data = archive.read_bytes()
    archive.write_bytes(data[: int(len(data) * kept) if kept == 0.5 else kept])
    words = {0: "is empty", 1: "no tar archive"}.get(kept, "is truncated")
    cause = refusal(archive, **home)
    assert str(archive) in cause and words in cause and "HF_TASK" not in cause
    assert not unpacked(home)


def test_damage_within_an_archive_is_named(model, home):
    whole = tar(model, mode="w").read_bytes()
    with tarfile.open(archive := model.parent / "model.tar.gz") as entries:
        boundary = entries.getmembers()[-1].offset
    flipped = bytearray(gzip.compress(whole, 0))
    flipped[len(flipped) // 2] ^= 1
    padded = bytearray(gzip.compress(whole + bytes(3 << 20), 0))
    padded[len(whole) // 2] ^= 1
    for data, words in [
        (gzip.compress(whole[:boundary]), "is truncated"),
        (flipped, "checksum"),
        (padded, "checksum"),
        (gzip.compress(gzip.compress(whole)), "compressed twice"),
    ]:
        archive.write_bytes(data)
        assert words in refusal(archive, **home)
    archive.write_bytes(gzip.compress(whole[:5000]) + gzip.compress(whole[5000:]) + bytes(512))
    assert answer(archive, **home)


def test_a_handler_with_a_syntax_error_is_named(model, home):
    write(model, {"code/inference.py": "def predict_fn(data, model)\n    return data\n"})
    cause = refusal(tar(model), **home)
    assert "code/inference.py" in cause and "SyntaxError" in cause


def test_unpacking_writes_nothing_outside_its_folder(model, home, tmp_path):
    outside = write(tmp_path / "outside", {"kept": "as it was"})
    link = {"name": "link", "type": tarfile.SYMTYPE, "linkname": str(outside)}
    hard = {"name": "link", "type": tarfile.LNKTYPE, "linkname": "../../../../../outside/kept"}
    for extra in [
        [{"name": "../../../../../outside/kept", "size": 1}],
        [link, {"name": "link/kept", "size": 1}],
        [hard, {"name": "link", "size": 1}],
    ]:
        cause = refusal(tar(model, extra=extra), **home)
        assert "outside its folder" in cause or "links in place of files" in cause
    assert answer(tar(model, extra=[{"name": f"{outside}/kept", "size": 1}]), **home)
    assert [path.read_text() for path in outside.iterdir()] == ["as it was"]


def test_links_within_an_archive_are_followed(model, home, usual):
    write(model, {"blobs/a": (model / WEIGHTS).read_bytes()})
    (model / WEIGHTS).unlink()
    (model / WEIGHTS).symlink_to("blobs/a")
    os.link(model / "config.json", model / "a-copy.json")
    assert answer(tar(model), **home) == usual


@pytest.mark.parametrize("form", ["gnu", "0.0", "0.1", "1.0"])
def test_a_sparse_file_is_unpacked_with_its_holes(model, home, tmp_path, form):
    with (model / "holes").open("wb") as file:
        for index in range(1, 60):
            file.seek(index << 14)
            file.write(b"run %d" % index)
        file.truncate(1 << 20)
    flags = ["--format=gnu"] if form == "gnu" else ["--format=posix", f"--sparse-version={form}"]
    archive = tmp_path / "model.tar.gz"
    subprocess.run(["tar", "-S", "--hole-detection=raw", *flags, "-czf", archive, "."], cwd=model)
    with tarfile.open(archive) as entries:
        assert entries.getmember("./holes").issparse()
    answer(archive, **home)
    assert files_in(unpacked(home)[0].parent) == files_in(model)


def test_many_small_files_are_unpacked(model, home):
    extra = [{"name": f"notes/{index}", "size": 1} for index in range(200)]
    answer(tar(model, extra=extra), **home)
    assert len(list((unpacked(home)[0].parent / "notes").iterdir())) == 200


@pytest.mark.parametrize(
    ("command", "sent"), [("serve", SIGTERM), ("run a", SIGINT), ("check", SIGTERM)]
)
def test_a_signal_while_unpacking_leaves_nothing(model, home, tmp_path, command, sent):
    (scratch := tmp_path / "scratch").mkdir()
    over = threading.Event()

    def stall(request, answer):
        body = b"".join(answer())
        yield body[: len(body) // 2]
        if body:
            over.wait(60)

    def left():
        return [*scratch.rglob("*.json"), *home["HF_HUB_CACHE"].rglob("*.json")]

    with Bucket() as s3:
        url = s3.put("model.tar", tar(model, mode="w").read_bytes())
        s3.relay = stall
        env = environment(s3.variables | home | {"TMPDIR": scratch, "PORT": 0})
        with subprocess.Popen([BINARY, *command.split(), "--model", url], env=env) as process:
            wait_for(left)
            process.send_signal(sent)
        over.set()
    assert (process.returncode, left()) == (0 if command == "serve" else -sent, [])


def test_unpacking_has_limits(model, home):
    archive = tar(model)
    assert "raise --max-unpacked-size" in refusal(archive, "--max-unpacked-size", "50KB", **home)
    archive.write_bytes(gzip.compress(tar(model, mode="w").read_bytes() + bytes(4 << 20), 1))
    assert "raise --max-unpacked-size" in refusal(archive, "--max-unpacked-size", "2MB", **home)
    huge = tarfile.TarInfo("huge")
    huge.size = 2 << 30
    archive.write_bytes(gzip.compress(huge.tobuf()))
    assert "2.00 GiB, and the limit is 1.00 GiB" in refusal(archive, **home)
    assert "a header is over" in refusal(tar(model, extra=[{"name": "a" * (2 << 20)}]), **home)
    assert not unpacked(home)


def test_a_copy_is_shared_and_replaced_once_nobody_uses_it(model, home, serve, usual):
    archive = tar(model)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: answer(archive, **home), range(3))) == [usual] * 3
    assert len(unpacked(home)) == 1
    server = serve("--model", archive, **home)
    edit(model / "config.json", layer_norm_epsilon=0.5)
    assert answer(tar(model), **home) != usual
    assert len(unpacked(home)) == 2
    server.process.terminate()
    server.process.wait()
    answer(tar(model), **home)
    assert len(unpacked(home)) == 1


def test_s3_holds_an_archive_or_the_files(model, home, usual):
    with Bucket() as s3:
        variables = s3.variables | home
        archive = s3.put("a/model.tar.gz", tar(model).read_bytes())
        for path in model.iterdir():
            s3.put(f"files/{path.name}", path.read_bytes())
        s3.put("files-too/config.json", "{")
        for url in [archive, s3.url("files"), s3.url("files/")]:
            assert answer(url, **variables) == usual
            assert plimsoll("plan", "--model", url, **variables).returncode == 0
        s3.fails = lambda method, *_: method == "GET"
        assert answer(archive, **variables) == usual
        s3.fails = lambda *_: False
        edit(model / "config.json", layer_norm_epsilon=0.5)
        s3.put("files/config.json", (model / "config.json").read_bytes())
        assert answer(s3.url("files/"), **variables) != usual
        assert "there is no object" in refusal(s3.url("absent"), **variables)
        assert "no such bucket" in refusal("s3://absent/model.tar.gz", **variables)
        assert "s3://BUCKET/KEY" in refusal("s3://", **variables)


def test_a_missing_shard_is_named_before_loading(model, usual):
    shards = shard(model)
    assert answer(model) == usual
    (model / shards[1]).unlink()
    assert f"has no shard {shards[1]}" in refusal(model)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("t5", "shared encoder.embed_tokens decoder.embed_tokens lm_head"),
        ("bart", "model.shared model.encoder.embed_tokens model.decoder.embed_tokens lm_head"),
        ("gpt2", "wte transformer.wte lm_head"),
        ("llama-3", "model.embed_tokens lm_head"),
    ],
)
def test_a_tied_tensor_may_be_kept_under_any_of_its_names(tmp_path, family, names):
    model = copy_model(tmp_path / "model", TINY_T5.parent / family)
    first, *others = [f"{name}.weight" for name in names.split()]
    expected, tensors = answer(model), take_tensors(model)
    tied = tensors.pop(first)
    for name in others:
        assert answer(write(model, {WEIGHTS: safetensors(tensors | {name: tied})})) == expected
    cause = refusal(write(model, {WEIGHTS: safetensors(tensors)}))
    assert "no tensor" in cause and first in cause


@pytest.mark.parametrize("family", ["falcon-7b-old", "falcon-40b-old"])
def test_an_older_falcon_loads_and_its_code_is_not_run(tmp_path, family):
    model = copy_model(tmp_path / "model", TINY_T5.parent / family)
    expected = answer(model)
    classes = {"AutoConfig": "RW.RWConfig", "AutoModelForCausalLM": "RW.RWForCausalLM"}
    edit(model / "config.json", auto_map=classes)
    write(model, {"RW.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    assert answer(model, HF_TRUST_REMOTE_CODE="true") == expected
    assert not (tmp_path / "ran").exists()


def test_a_read_only_folder_serves_with_no_network(model, serve, tmp_path, usual):
    def state():
        return {path: path.stat().st_mtime_ns for path in [model, *model.iterdir()]}

    for path in state():
        path.chmod(0o555)
    before, nowhere = state(), write(tmp_path, {"file": ""}) / "file/below"
    # Root ignores permissions, but no user can make a folder below a file.
    variables = dict.fromkeys(["HOME", "HF_HOME", "HF_HUB_CACHE", "TMPDIR"], nowhere)
    with socket.create_server(("127.0.0.1", 0)) as network:
        address = f"http://127.0.0.1:{network.getsockname()[1]}"
        variables |= dict.fromkeys(["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY"], address)
        server = serve("--model", model, **variables)
        assert server.answer("/invocations", "abc def", max_new_tokens=8, confidence=True) == usual
        network.setblocking(False)
        with pytest.raises(BlockingIOError):
            network.accept()
    assert state() == before
    model.chmod(0o755)
