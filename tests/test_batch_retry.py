"""`plimsoll batch --retry-errors`."""

import json
import shutil
import zlib

import pytest
from batching import (
    TINY_JOB,
    UNMARKED,
    batch,
    cause,
    parse_lines,
    running,
    while_running,
    write_lines,
)
from buckets import Bucket
from conftest import ROOT, TINY_T5, plimsoll
from handlers import model_with

RETRY = "--retry-errors"
# Fails on the texts that hold $FAILS, and stalls on $STALLS.
SCRIPT = """
    import os, time

    def model_fn(folder): pass

    def predict_fn(data, model):
        text = data["inputs"]
        if os.environ.get("FAILS", "\\0") in text:
            raise ValueError(f'not "{text}",\\nnow')
        if os.environ.get("STALLS") == text:
            time.sleep(600)
        return {"text": text + os.environ.get("MARK", "")}
"""
TEXTS = [f'{n} "error",\n\t{{"error": 1}}' if n % 2 else f"{n} x" for n in range(12)]


@pytest.fixture
def job(tmp_path):
    model = model_with(tmp_path / "model", SCRIPT, None)
    return write_lines(tmp_path / "in.jsonl", TEXTS), "--model", model


def answers(text):
    return [line.get("output", {}).get("text") for line in parse_lines(text)]


def progress(output):
    return output.with_name(output.name + ".progress")


def retried(output):
    return (
        json.loads(progress(output).read_text()).get("retry", {}).get("totals", {}).get("records")
    )


@pytest.mark.parametrize("ending", ["jsonl", "csv", pytest.param("tsv", marks=pytest.mark.full)])
def test_only_the_errors_are_answered_again(job, tmp_path, ending):
    (source, *flags), output, clean = job, tmp_path / f"out.{ending}", tmp_path / f"clean.{ending}"
    batch(source, clean, *flags)
    batch(source, output, *flags, code=4, FAILS="x")
    output.chmod(0o600)
    result = batch(source, output, *flags, RETRY, code=4, FAILS="0 x")
    assert "this run did 6 records" in result.stderr and "12 records, 2 in error" in cause(result)
    assert "this run did 2 records" in batch(source, output, *flags, RETRY).stderr
    assert output.read_bytes() == clean.read_bytes() and output.stat().st_mode & 0o777 == 0o600
    for again in [RETRY], []:
        assert "12 records, 0 in error" in cause(batch(source, output, *flags, *again))
    assert sorted(tmp_path.glob("out*")) == [output, progress(output)]


def test_settings_may_differ_but_not_the_records(tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", ["a", "long " * 20, "b"]), tmp_path / "out"
    assert "needs a finished job" in cause(batch(source, output, *TINY_JOB, RETRY, code=1))
    assert not output.exists()
    batch(source, "-", *TINY_JOB, RETRY, code=2)
    batch(source, output, *TINY_JOB, "--max-input-tokens", 8, code=4)
    other = write_lines(tmp_path / "other.jsonl", ["a", "c", "b"])
    assert "the input has changed" in cause(batch(other, output, *TINY_JOB, RETRY, code=1))
    result = batch(source, output, *TINY_JOB, RETRY)
    assert "--max-input-tokens has changed" in result.stderr
    whole = batch(source, "-", *TINY_JOB)
    assert output.read_text() == whole.stdout
    assert cause(result).partition("done")[2] == cause(whole).partition("done")[2]


def test_a_kill_at_any_point_loses_nothing(job, tmp_path):
    (source, *flags), output = job, tmp_path / "out"
    batch(source, output, *flags, code=4, FAILS="x")
    before = output.read_bytes()
    with running(source, output, *flags, RETRY, STALLS="8 x", MARK="!") as process:
        while_running(process, lambda: (retried(output) or 0) > 6)
        assert "another run" in cause(batch(source, output, *flags, RETRY, code=1))
    assert output.read_bytes() == before
    batch(source, output, *flags, code=4)
    kept, stopped = retried(output) - 6, json.loads(progress(output).read_text())
    assert f"this run did {6 - kept} records" in batch(source, output, *flags, RETRY).stderr
    texts = answers(output.read_text())
    assert [text.rstrip("!") for text in texts] == TEXTS and "".join(texts).count("!") == kept

    # As if it had died between replacing the output and saving that it has.
    after, done = output.read_bytes(), json.loads(progress(output).read_text())
    for command in "merge", "batch":
        progress(output).write_text(json.dumps(stopped | {"retry": done}))
        if command == "merge":
            assert plimsoll("batch", "merge", "--output", "-", output).stdout == after.decode()
        else:
            batch(source, output, *flags)
    # And just before that.
    output.write_bytes(before)
    output.with_name("out.progress.retry").write_bytes(after)
    progress(output).write_text(json.dumps(stopped | {"retry": done}))
    batch(source, output, *flags, RETRY, FAILS="x")
    assert output.read_bytes() == after


def test_a_stopped_retry_starts_again_under_other_settings(job, tmp_path):
    (source, *flags), output = job, tmp_path / "out"
    batch(source, output, *flags, code=4, FAILS="x")
    with running(source, output, *flags, RETRY, STALLS="8 x", MARK="!") as process:
        while_running(process, lambda: (retried(output) or 0) > 6)
    batch(source, output, *flags, RETRY, "--seed", 1)
    assert answers(output.read_text()) == TEXTS


def test_shards_that_were_retried_merge_again(job, tmp_path):
    (source, *flags), shards, merged = job, tmp_path / "part-{shard}", tmp_path / "out"
    batch(source, shards, *flags, "--shard", "0/2", code=4, FAILS="x")
    batch(source, shards, *flags, "--shard", "1/2")
    assert plimsoll("batch", "merge", "--output", merged, shards).returncode == 4
    batch(source, shards, *flags, "--shard", "0/2", RETRY, "--seed", 1)
    assert plimsoll("batch", "merge", "--output", merged, shards).returncode == 0
    assert answers(merged.read_text()) == TEXTS


def test_an_object_is_replaced_whole(job):
    source, *flags = job
    with Bucket() as s3:

        def run(*more, **options):
            return batch(source, s3.url("out"), *flags, *more, **options, **s3.variables)

        run(code=4, FAILS="x")
        # The output has been replaced, and its progress cannot be.
        before = s3.text("out")
        s3.fails = lambda method, path, _: (
            method == "PUT" and path.endswith(".progress") and s3.text("out") != before
        )
        run(RETRY, code=1, FAILS="0 x")
        s3.fails = lambda *_: False
        assert "this run did 2 records" in run(RETRY).stderr
        assert answers(s3.text("out")) == TEXTS
        assert s3.names() == ["out", "out.progress"]


def test_a_job_of_the_first_release_is_retried(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/progress", tmp_path / "job")
    source, output = folder / "records.jsonl", folder / "stopped.jsonl"
    # As that release would have ended it, had the one record that was running failed.
    saved = json.loads(progress(output).read_text())
    error = '{"index":3,"error":{"message":"line 4: no"}}\n'
    text = (output.read_text() + error + "".join(saved["held"].values())).encode()
    saved |= {"written": 6, "bytes": len(text), "crc32": zlib.crc32(text), "held": {}}
    saved["totals"] |= {"records": 6, "errors": 1}
    output.write_bytes(text)
    progress(output).write_text(json.dumps(saved))
    assert "this run did 1 records" in batch(source, output, "--model", TINY_T5, RETRY).stderr
    assert output.read_text() == batch(source, "-", "--model", TINY_T5, *UNMARKED).stdout
