"""A job that is stopped, however rudely, ends as one that never was."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from batching import (
    SLOW_JOB,
    TINY_JOB,
    batch,
    cause,
    parse_lines,
    prompts,
    running,
    saved,
    while_crawling,
    while_running,
    write_lines,
)
from conftest import BINARY, T5, TINY_T5, environment, plimsoll

RECORDS = 2500


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    records = prompts(RECORDS)
    records[1500] = None
    return write_lines(tmp_path_factory.mktemp("job") / "in.jsonl", records)


@pytest.fixture(scope="module")
def clean(source):
    return batch(source, "-", *TINY_JOB, code=4).stdout.encode()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def endless(tmp_path):
    """More than any test waits for."""
    return write_lines(tmp_path / "endless.jsonl", prompts(100_000))


def children(pid):
    return [child.pid for child in psutil.Process(pid).children()]


def redone(result):
    return int(re.search(r"this run did (\d+) records", result.stderr)[1])


def test_kills_and_a_torn_line_change_no_byte(source, clean, output):
    for _ in range(3):
        before = saved(output)
        with running(source, output, *SLOW_JOB) as job:
            while_crawling(job, lambda before=before: saved(output) > before)
    with output.open("ab") as file:
        file.write(b'{"index":9999,"outp')
    before = saved(output)
    assert redone(batch(source, output, *TINY_JOB, code=4)) == RECORDS - before
    assert output.read_bytes() == clean

    again = batch(source, output, *TINY_JOB, code=4)
    assert f"{RECORDS} records, 1 in error" in cause(again) and "this run" not in again.stderr
    assert output.read_bytes() == clean


def test_a_file_that_cannot_grow_stops_the_job_until_it_can(source, clean, output):
    command = [BINARY, "batch", "--input", source, "--output", output, *TINY_JOB]
    result = subprocess.run(
        list(map(str, command)),
        env=environment({}),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, [len(clean) * 3 // 4] * 2),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "the same command continues" in cause(result)
    assert clean.startswith(output.read_bytes()) and output.read_bytes()[-1:] in b"\n"
    batch(source, output, *TINY_JOB, code=4)
    assert output.read_bytes() == clean


def test_a_full_disk_stops_the_job_until_there_is_room(source, clean, tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size={len(clean) * 3 // 4} none ."
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("no small file system can be mounted here")
    script = f'{mount} && cd "$PWD" && ! "$@" && mount -o remount,size=64m . && "$@"; cat out'
    command = [BINARY, "batch", "--input", source, "--output", "out", *TINY_JOB]
    result = subprocess.run(
        [*private, script, "sh", *map(str, command)],
        cwd=tmp_path,
        env=environment({}),
        capture_output=True,
    )
    assert b"No space left on device" in result.stderr
    assert result.stdout == clean


def test_a_signal_saves_the_work_and_a_second_run_is_kept_out(endless, output):
    with running(endless, output, *TINY_JOB) as job:
        while_running(job, lambda: saved(output))
        assert "another run is writing" in cause(batch(endless, output, *TINY_JOB, code=1))
        job.terminate()
        assert job.wait(30) == 1
        assert f"stopped at {saved(output)} of 100000 records" in job.stderr.read()
    merge = plimsoll("batch", "merge", "--output", "-", output)
    assert merge.returncode == 1 and "run shard 0/1 again" in cause(merge)


class TestRefusals:
    @pytest.fixture
    def small(self, tmp_path, output):
        source = write_lines(tmp_path / "in.jsonl", prompts(5))
        batch(source, output, *TINY_JOB)
        return source

    @staticmethod
    def refusal(source, output, *flags):
        before = output.read_bytes()
        message = cause(batch(source, output, *TINY_JOB, *flags, code=1))
        assert output.read_bytes() == before
        return message

    @pytest.mark.parametrize(
        ("flags", "words"),
        [
            (["--parameters", "{}"], "--parameters has changed"),
            (["--seed", 1], "--seed has changed, from 0 to 1"),
            (["--template", "Say {text}"], "--template has changed"),
            (["--quantize", "int8"], "the precision has changed"),
            (["--task", "summarization"], "--task has changed"),
            (["--shard", "0/2"], "--shard has changed"),
            (["--output-format", "csv"], "--output-format has changed"),
        ],
    )
    def test_other_settings(self, small, output, flags, words):
        assert words in self.refusal(small, output, *flags)

    def test_a_changed_input(self, small, output):
        small.write_text(small.read_text().replace("record 4", "record 5"))
        assert "the input has changed" in self.refusal(small, output)

    def test_a_changed_model_but_not_a_moved_one(self, small, output, tmp_path):
        model = shutil.copytree(TINY_T5, tmp_path / "model")
        batch(shutil.copy(small, tmp_path / "moved.jsonl"), output, *TINY_JOB, "--model", model)
        weights = bytearray((model / "model.safetensors").read_bytes())
        weights[-1000] ^= 1
        (model / "model.safetensors").write_bytes(weights)
        assert "the model has changed" in self.refusal(small, output, "--model", model)

    @pytest.mark.parametrize("edit", [str.swapcase, lambda t: t[:-9], lambda t: t + "my note\n"])
    def test_an_output_that_was_edited(self, small, output, edit):
        output.write_text(edit(output.read_text()))
        assert "will not be overwritten" in self.refusal(small, output)

    def test_an_unrelated_file(self, small, output):
        (output.parent / "out.jsonl.progress").unlink()
        assert "will not be overwritten" in self.refusal(small, output)

    def test_another_version_of_the_progress(self, small, output):
        progress = output.parent / "out.jsonl.progress"
        progress.write_text(json.dumps(json.loads(progress.read_text()) | {"version": 2}))
        assert "has version 2" in self.refusal(small, output)

    def test_deleting_the_output_starts_again(self, small, output):
        output.unlink()
        assert redone(batch(small, output, *TINY_JOB, "--seed", 1)) == 5


def test_an_engine_that_dies_costs_no_record(source, clean, output):
    with running(source, output, *SLOW_JOB) as job:
        while_crawling(job, lambda: saved(output))
        [engine] = children(job.pid)
        os.kill(engine, signal.SIGKILL)
        assert job.wait(120) == 4
    assert output.read_bytes() == clean


def test_an_input_that_changes_under_a_job_stops_it(endless, output):
    with running(endless, output, *TINY_JOB) as job:
        while_running(job, lambda: saved(output))
        with endless.open("a") as file:
            file.write('"one more"\n')
        assert job.wait(60) == 1 and "changed while the job was reading" in job.stderr.read()


@pytest.mark.full
def test_fifty_thousand_prompts_with_ten_kills(tmp_path, output):
    source = write_lines(tmp_path / "in.jsonl", [f"After {n} comes" for n in range(50_000)])
    parameters = {"do_sample": True, "max_new_tokens": 2}
    flags = ["--model", T5, "--quantize", "int8", "--parameters", json.dumps(parameters)]
    batch(source, tmp_path / "clean.jsonl", *flags)
    chance = random.Random(1)
    for goal in sorted(chance.sample(range(1, 45_000), 10)):
        goal = max(goal, saved(output) + 1)
        with running(source, output, *flags) as job:
            while_running(job, lambda goal=goal: saved(output) >= goal, 900)
            time.sleep(chance.random())
    batch(source, output, *flags)
    assert output.read_bytes() == (tmp_path / "clean.jsonl").read_bytes()
    assert [line["index"] for line in parse_lines(output.read_text())] == list(range(50_000))


def peak_bytes(pid):
    """Of a process and its children."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(peak[1] if peak else 0) + sum(map(peak_bytes, children(pid)))


@pytest.mark.full
def test_memory_does_not_grow_with_the_records(tmp_path):
    def measure(count):
        source = write_lines(tmp_path / f"{count}.jsonl", map(str, range(count)))
        flags = ["--model", TINY_T5, "--threads", 1, "--parameters", '{"max_new_tokens": 1}']
        peak = 0
        with running(source, tmp_path / f"{count}.out", *flags, JSON_OUTPUT="true") as job:
            while job.poll() is None:
                try:
                    peak = max(peak, peak_bytes(job.pid))
                except (OSError, psutil.Error):
                    continue
                time.sleep(0.1)
            [plan] = [line["plan"] for line in parse_lines(job.stderr.read()) if "plan" in line]
        assert job.returncode == 0
        print(f"{count} records: {peak} of {json.loads(plan)['host']['planned_bytes']} bytes")
        assert peak <= json.loads(plan)["host"]["planned_bytes"]
        return peak

    assert measure(500_000) == pytest.approx(measure(50_000), abs=2 * 2**20)
