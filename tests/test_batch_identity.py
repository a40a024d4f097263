"""A job goes on, and shards merge, only with the very files and settings that began it."""

import json
import os
import shutil

import pytest
from batching import UNMARKED, batch, cause, parse_lines, write_lines
from conftest import ROOT, TINY, TINY_T5, plimsoll
from handlers import STAND_IN, model_with
from packing import copy_model, write

BERT = ROOT / "tests/fixtures/tasks/bert"
EMBED = ["--task", "sentence-embeddings"]
# Written by the binary of commit 7fe869b: jobs that were stopped, and a finished shard.
RELEASED = ROOT / "tests/fixtures/progress"
TEXTS = RELEASED / "texts.txt"


def change(path):
    """In a way that leaves it valid. Weights keep their size and their date."""
    if path.suffix != ".safetensors":
        return path.write_bytes(path.read_bytes() + b"\n")
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def merge(folder):
    return plimsoll("batch", "merge", "--output", "-", folder / "shard-{shard}.jsonl")


@pytest.mark.parametrize(
    "name",
    [
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "modules.json",
        "sentence_bert_config.json",
        "vocab.txt",
    ],
)
def test_every_file_that_was_read_counts(tmp_path, name):
    model = shutil.copytree(BERT, tmp_path / "model")
    job = [TEXTS, tmp_path / "shard-{shard}.jsonl", "--model", model, *EMBED, "--shard"]
    batch(*job, "0/2")
    change(model / name)
    assert f"the model's {name} has changed" in cause(batch(*job, "0/2", code=1))
    batch(*job, "1/2")
    merged = merge(tmp_path)
    assert merged.returncode == 1 and name in cause(merged)


def test_a_new_file_counts_if_it_is_read_and_a_model_may_move(tmp_path):
    model = shutil.copytree(TINY_T5, tmp_path / "model")
    job = [
        TEXTS,
        tmp_path / "out.jsonl",
        "--raw",
        "--parameters",
        '{"max_new_tokens": 1}',
        "--model",
    ]
    batch(*job, TINY_T5)
    batch(*job, write(model, {"README.md": "notes", "train.py": "pass"}))
    write(model, {"chat_template.json": json.dumps({"chat_template": "{{ messages }}"})})
    assert "chat_template.json has changed" in cause(batch(*job, model, code=1))


@pytest.mark.parametrize(
    "name", ["model/labels.txt", "model/code/more.txt", "model/prompts/b.txt", "mine/helper.py"]
)
def test_a_handlers_files_count(tmp_path, name):
    script = "def output_fn(prediction, accept): return 'read from labels.txt', 'prompts'"
    model = model_with(tmp_path / "model", script)
    write(model, {"labels.txt": "a", "code/more.txt": "b", "prompts/b.txt": "b", "README.md": "c"})
    write(tmp_path, {"mine/main.py": "from helper import output_fn", "mine/helper.py": script})
    flags = ["--handler", tmp_path / "mine/main.py"] if name.startswith("mine") else []
    job = [TEXTS, tmp_path / "mine/out.jsonl", "--model", model, *flags]
    batch(*job)
    change(model / "README.md")
    batch(*job)
    change(tmp_path / name)
    assert f"{name.rpartition('/')[2]} has changed" in cause(batch(*job, code=1))


def test_a_job_of_the_first_release_resumes(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    source, output = folder / "records.jsonl", folder / "stopped.jsonl"
    assert "this run did 1 records" in batch(source, output, "--model", TINY_T5).stderr
    assert output.read_text() == batch(source, "-", "--model", TINY_T5, *UNMARKED).stdout
    # From then on it knows what that release did not save.
    refused = batch(source, output, "--model", TINY_T5, "--long-input", "refuse", code=1)
    assert "--long-input has changed" in cause(refused)


def test_a_job_of_the_first_release_keeps_the_lengths_that_its_plan_chose(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    progress = folder / "stopped.jsonl.progress"
    progress.write_text(progress.read_text().replace(":4096,", ":300,").replace(":8192,", ":600,"))
    job = [folder / "records.jsonl", folder / "stopped.jsonl", "--model", TINY_T5]
    refused = batch(*job, "--max-input-tokens", 200, code=1)
    assert "--max-input-tokens has changed" in cause(refused)
    # The record that is left asks for 2,000 tokens, which today's plan would allow.
    assert "this run did 1 records" in batch(*job, code=4).stderr
    assert "must be <= 600" in parse_lines(job[1].read_text())[3]["error"]["message"]


def test_a_job_that_the_first_release_began_in_the_fallback_goes_on_there(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    model = copy_model(tmp_path / "model", ROOT / "tests/fixtures/tiny/gemma-2")
    job = [folder / "slow.jsonl", folder / "in-python.jsonl", "--model", model]
    refused = batch(*job, "--fallback", "never", code=1)
    assert "has changed" in cause(refused)
    assert "this run did 1 records" in batch(*job, **STAND_IN).stderr
    # The stand-in for transformers answers every task with labels.
    assert ["label" in it["output"][0] for it in parse_lines(job[1].read_text())] == [True] * 2


def test_a_shard_of_the_first_release_merges_but_hides_no_change(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    model = shutil.copytree(BERT, tmp_path / "model")
    job = [TEXTS, folder / "shard-{shard}.jsonl", "--model", model, *EMBED, "--shard"]
    batch(*job, "1/3")
    batch(*job, "2/3")
    assert [line["index"] for line in parse_lines(merge(folder).stdout)] == [0, 1, 2]
    change(model / "1_Pooling/config.json")
    (folder / "shard-2.jsonl").unlink()
    batch(*job, "2/3")
    assert "1_Pooling/config.json has changed" in cause(merge(folder))


ECHO = "def model_fn(folder): pass\ndef predict_fn(data, model): return data"


def test_a_handler_gets_the_record_as_from_the_server(serve, tmp_path):
    model = model_with(tmp_path / "model", ECHO, None)
    requests = [{"inputs": "a", "order": 7, "top_k": 1}, {"items": [1], "parameters": {"b": 2}}]
    source = write_lines(tmp_path / "in.jsonl", [*requests, {"text": "c", "id": 3}, "d"])
    server = serve("--model", model)
    lines = parse_lines(batch(source, "-", "--model", model).stdout)
    assert [line["output"] for line in lines] == [
        *(server.post("/invocations", request).json() for request in requests),
        {"text": "c", "id": 3, "inputs": "c", "parameters": {}},
        {"inputs": "d", "parameters": {}},
    ]
    assert not any("notices" in line for line in lines)
    remote = parse_lines(batch(source, "-", "--url", server.url).stdout)
    assert (remote[0]["output"]["order"], remote[1]["output"]["items"]) == (7, [1])
    table = batch("-", "-", "--model", model, "--input-format", "csv", stdin="prompt,n,m\na,1,2")
    assert json.loads(table.stdout)["output"].items() >= {"inputs": "a", "n": "1"}.items()


def test_a_shard_that_the_first_release_did_not_reach_keeps_its_rules(tmp_path):
    source, parts = write_lines(tmp_path / "in.jsonl", ["a", "b"]), tmp_path / "shard-{shard}.jsonl"
    batch(source, parts, "--model", TINY, "--raw", "--shard", "0/2", *UNMARKED)
    progress = tmp_path / "shard-0.jsonl.progress"
    saved = json.loads(progress.read_text())
    del saved["edition"]
    progress.write_text(json.dumps(saved))
    batch(source, parts, "--model", TINY, "--shard", "1/2", *UNMARKED)
    [answer] = parse_lines((tmp_path / "shard-1.jsonl").read_text())[0]["output"]
    assert answer["generated_text"].startswith("b")
