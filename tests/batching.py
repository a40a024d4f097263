"""What the tests of `plimsoll batch` share."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager

from conftest import BINARY, TINY_T5, environment, plimsoll, wait_for

# Random weights, and samples: every record has an answer of its own.
SAMPLES = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 24, "confidence": True}
# As the first release answers, and an endpoint: a cut answer has no notice.
SAMPLES |= {"whole_answers": False}
UNMARKED = ["--parameters", '{"whole_answers": false}']
TINY_JOB = ["--model", TINY_T5, "--threads", 1, "--parameters", json.dumps(SAMPLES)]
# The same answers, one record at a time.
SLOW_JOB = [*TINY_JOB, "--max-batch-size", 1]


def prompts(count):
    return [f"record {n}" + " and more" * (n * 7 % 11) for n in range(count)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def batch(source, output, *flags, code=0, **options):
    """Runs a job to its end, which must be with this exit code."""
    result = plimsoll("batch", "--input", source, "--output", output, *flags, **options)
    assert result.returncode == code, result.stderr
    return result


def cause(result):
    return result.stderr.splitlines()[-1]


@contextmanager
def running(source, output, *flags, **variables):
    """A job in progress, which is killed at the end."""
    command = [BINARY, "batch", "--input", source, "--output", output, *flags]
    with subprocess.Popen(
        list(map(str, command)), env=environment(variables), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def while_running(process, condition, seconds=120):
    """The first true value of `condition`, which must come before the job ends."""

    def check():
        assert process.poll() is None, process.stderr.read()
        return condition()

    return wait_for(check, seconds)


def while_crawling(process, condition):
    """The same, with the job let run a tenth of the time, so that it is caught in the act."""

    def check():
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.09)
        value = condition()
        process.send_signal(signal.SIGCONT)
        return value

    return while_running(process, check)


def saved(output):
    """How many records a local output's progress counts."""
    progress = output.with_name(output.name + ".progress")
    return json.loads(progress.read_text())["totals"]["records"] if progress.exists() else 0
