"""`plimsoll check` names each problem, with its fix."""

import gzip
import json
import os
import shutil
import tarfile

import pytest
from buckets import Bucket
from conftest import TINY, TINY_T5, plimsoll
from handlers import STAND_IN
from packing import (
    POINTER,
    WEIGHTS,
    copy_model,
    edit,
    failure,
    hub,
    noise,
    pytorch,
    safetensors,
    shard,
    take_tensors,
    tar,
    write,
)


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "model")


def check(model, *flags, code=0, **variables):
    result = plimsoll("check", "--model", model, "--json", *flags, **variables)
    assert result.returncode == code, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["ok"] == (code == 0) == (not report["problems"])
    assert all(problem["fix"] for problem in report["problems"]), report
    assert "/plimsoll-" not in result.stdout, "a temporary folder is named"
    return report


def assert_finds(model, words, *flags, **variables):
    """One problem for each of `words`, and no other."""
    problems = [it["message"] for it in check(model, *flags, code=1, **variables)["problems"]]
    assert len(problems) == len(words), problems
    assert all(word in problem for word, problem in zip(words, problems, strict=True)), problems


def notes(report):
    return " ".join(note["message"] for note in report["notes"])


def test_a_sound_model_passes_and_nothing_is_left(model, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    for source in [model, tar(model)]:
        report = check(source, TMPDIR=scratch, HF_HUB_CACHE=scratch)
        assert (report["served_as"], report["notes"]) == ("t5 for text2text-generation", [])
    assert not list(scratch.iterdir())
    assert plimsoll("check", "--model", model).stdout.startswith(f"ok: {model} can be served")


def test_every_problem_is_reported_at_once(model):
    shards = shard(model, 4)
    write(model, {shards[0]: POINTER, "code/inference.py": "\nimport (\n"})
    os.truncate(model / shards[2], 5000)
    (model / "tokenizer.json").unlink()
    words = [
        "wrapping folder flan/",
        "code/inference.py, line 2, does not compile",
        f"model.tar.gz/flan/{shards[0]}: this is a Git LFS pointer",
        f"{shards[2]}: the file is truncated",
        "has no tokenizer",
    ]
    archive = tar(model, "flan")
    assert_finds(archive, words)
    result = plimsoll("check", "--model", archive)
    assert result.stdout.count("problem: ") == result.stdout.count("\n  fix: ") == len(words)
    assert "5 problems" in failure(result)


def test_the_archive_itself(model):
    plain = tar(model, mode="w").read_bytes()
    archive, packed = model.parent / "model.tar.gz", gzip.compress(plain)
    for data, word in [
        (plain, "not compressed"),
        (packed[:-2000], "is truncated"),
        (gzip.compress(packed), "compressed twice"),
        (b"PK\3\4", "zip format"),
        (b"<?xml version='1.0'?><Error/>", "web page"),
        (POINTER.encode(), "Git LFS pointer"),
        (packed[:3] + b"\x10" + packed[4:10] + b"plimsoll archive 2\0" + packed[10:], "archive 2"),
    ]:
        archive.write_bytes(data)
        assert_finds(archive, [word])
    outer = write(model.parent / "outer", {"inner.tar.gz": packed})
    assert_finds(tar(outer), ["has no config.json"])
    assert "inner.tar.gz" in check(tar(outer), code=1)["problems"][0]["fix"]


def test_links(model):
    link = {"name": "other.json", "type": tarfile.SYMTYPE, "linkname": "config.json"}
    assert_finds(tar(model, extra=[link]), ["symbolic links, which SageMaker refuses: other.json"])
    blob = (model / WEIGHTS).rename(model.parent / "blob")
    (model / WEIGHTS).symlink_to("../blob")
    assert "links" in notes(check(model))
    assert_finds(tar(model), [f"links in place of files: {WEIGHTS}", "has no weights"])
    blob.unlink()
    assert_finds(model, ["link leads nowhere"])


def test_a_pointer_matters_only_in_a_file_that_is_used(model):
    check(write(model, {"tf_model.h5": POINTER, "pytorch_model.bin": POINTER}))
    write(model, {"tokenizer.json": POINTER, WEIGHTS: POINTER})
    assert_finds(model, ["tokenizer.json: this is a Git LFS", f"{WEIGHTS}: this is a Git LFS"])


def test_shards_and_tensors(model):
    tensors = take_tensors(model)
    assert_finds(model, ["has no weights"])
    absent, wrong = "decoder.final_layer_norm.weight", "encoder.final_layer_norm.weight"
    faulty = {name: it for name, it in tensors.items() if name != absent}
    write(model, {WEIGHTS: safetensors(faulty | {wrong: tensors[wrong][1:]})})
    assert_finds(tar(model), [f"tensor {wrong} has shape", f"no tensor {absent}"])
    shutil.copy(TINY / WEIGHTS, model)
    assert_finds(model, ["no tensor"] * 3 + ["more tensors"])
    shards = shard(model)
    (model / shards[0]).unlink()
    (model / shards[2]).unlink()
    assert_finds(tar(model), [f"has no shard {shards[0]}, {shards[2]}"])


def test_a_pytorch_file_is_judged_as_it_streams_by(model):
    tensors = take_tensors(model)
    # The model's own entries lie far from both ends.
    weights = pytorch(
        {"before": noise(10)["spare"] * 0} | tensors | {"after": noise(10)["spare"] * 0}
    )
    check(tar(write(model, {"pytorch_model.bin": weights})))
    assert_finds(tar(write(model, {"pytorch_model.bin": weights[:-100]})), ["truncated"])


def test_the_configuration_and_the_task(model):
    assert_finds(model, ["summarisation"], "--task", "summarisation")
    assert "summarization does not suit llama" in notes(check(TINY, "--task", "summarization"))
    assert_finds(model, ["ROPE_FACTOR"], ROPE_FACTOR="2")
    assert check(model, HF_TASK="summarization")["served_as"] == "t5 for summarization"
    write(model, {"generation_config.json": "{"})
    assert_finds(model, ["generation_config.json"])
    edit(model / "config.json", model_type="unheard-of", architectures=["UnheardOf"])
    assert_finds(model, ["unheard-of"])
    write(model, {"config.json": "{"})
    os.truncate(model / WEIGHTS, 100)
    assert_finds(tar(model), ["model.tar.gz/config.json: not the JSON", "is truncated"])


def test_the_fallback_is_a_note(model):
    edit(model / "config.json", model_type="mamba", architectures=["MambaForCausalLM"])
    edit(model / "config.json", time_step_limit=[0.0, float("inf")])
    report = check(model, "--instance", "ml.g5.xlarge", **STAND_IN)
    assert "outside the memory guarantee" in notes(report) and "has Python" in notes(report)
    assert (report["serving"]["mode"], report["plan"]) == ("fallback", None)


def test_the_fallback_needs_a_python_that_can_load_the_model(model):
    edit(model / "config.json", model_type="olmo3", architectures=["Olmo3ForCausalLM"])
    assert_finds(model, ["does not know the model_type 'olmo3'"], **STAND_IN)
    assert_finds(
        model, ["lacks torch or transformers"], PLIMSOLL_PYTHON=STAND_IN["PLIMSOLL_PYTHON"]
    )


def test_a_handler_is_compiled_and_never_run(model, tmp_path):
    script = f"import util\nopen({str(tmp_path / 'ran')!r}, 'w')\ndef model_fn(folder): pass\n"
    write(model, {"code/inference.py": script, "code/util.py": "", "code/unused.py": "print 1"})
    for source in [tar(model), write(tmp_path / "bare", {"code/inference.py": script})]:
        report = check(source)
        assert "outside the memory guarantee" in notes(report) and "has Python" in notes(report)
    assert "every start" in notes(check(write(model, {"code/requirements.txt": "absent"})))
    assert not (tmp_path / "ran").exists() and not list(model.rglob("__pycache__"))
    for files, word in [
        ({"code/util.py": "return"}, "code/util.py, line 1, does not compile"),
        ({"code/util.py": "from lib import a", "code/lib/a.py": "(("}, "code/lib/a.py, line 1"),
        ({"code/lib/a.py": "from . import b", "code/lib/b.py": "(("}, "code/lib/b.py, line 1"),
        ({"code/inference.py": "def input_fn(body): pass"}, "input_fn takes 1 argument"),
        ({"code/inference.py": "def transform_fn(a, b, c, d): 1\ndef input_fn(a, b): 1"}, "beside"),
        ({"code/inference.py": b"\xff\0"}, "does not compile"),
    ]:
        assert_finds(write(model, files), [word])
    assert_finds(model, ["was not compiled: python3 is not installed"], PATH=tmp_path)


def test_the_plan_is_that_of_plan(model):
    flags = ["--instance", "ml.g5.xlarge"]
    planned = json.loads(plimsoll("plan", "--model", TINY_T5, "--json", *flags).stdout)
    del planned["instance"]
    assert check(tar(model), *flags)["plan"] == planned
    report = check(model, "--memory", "10MB", code=3)
    assert report["problems"][0]["about"] == "plan" and report["plan"]["fixes"]
    assert "ml.g5.xlarge" in failure(plimsoll("check", "--instance", "ml.g5.xlarg"), 2)


def test_s3(model):
    with Bucket() as s3:
        check(s3.put("model.tar.gz", tar(model).read_bytes()), **s3.variables)
        for path in model.iterdir():
            s3.put(f"files/{path.name}", path.read_bytes())
        check(s3.url("files/"), **s3.variables)
        s3.put("files/", b"")
        s3.put(f"files/{WEIGHTS}", (model / WEIGHTS).read_bytes()[:-1])
        assert_finds(s3.url("files/"), ["mark folders", "is truncated"], **s3.variables)


def test_of_a_hub_model_only_the_headers_are_needed(model):
    write(model, {WEIGHTS: safetensors(take_tensors(model) | noise(2))})
    asked = []

    def start(name, body):
        asked.append(name)
        return body[:50_000]

    with hub(model, on_get=start) as variables:
        check("owner/model", **variables)
    assert asked.count(WEIGHTS) == 1 and not list(variables["HF_HUB_CACHE"].rglob(WEIGHTS))
