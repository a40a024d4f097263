"""Requests generated from the OpenAPI document."""

import re
import subprocess
import sys
import time

import pytest
from conftest import TINY, TINY_T5, wait_for


@pytest.mark.parametrize("examples", [15, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("model", [TINY, TINY_T5], ids=["tgi", "toolkit"])
def test_no_generated_request_fails_the_server_or_moves_a_canary(serve, tmp_path, model, examples):
    server = serve("--model", model, "--threads", 1, MAX_TOTAL_TOKENS=64)

    def canary():
        return server.answer("/generate", "the canary", details=True, max_new_tokens=8)

    expected = canary()
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
    command += [
        "run",
        f"{server.url}/api-doc/openapi.json",
        "--seed=1",
        "--phases=examples,fuzzing",
    ]
    command += [f"--max-examples={examples}", "--suppress-health-check=all", "--no-color"]
    command += ["--checks=not_a_server_error,content_type_conformance,response_schema_conformance"]
    report = tmp_path / "report"
    with (
        report.open("w") as output,
        subprocess.Popen(command, stdout=output, cwd=tmp_path) as fuzzer,
    ):

        def done():
            assert canary() == expected
            # Leave the cores to the fuzzer.
            time.sleep(0.05)
            return fuzzer.poll() is not None

        try:
            wait_for(done, 1500)
        finally:
            fuzzer.kill()
    assert fuzzer.returncode == 0, report.read_text()
    assert canary() == expected and "panicked" not in server.log
    # boto3's routes would hide a 5xx inside a 424, but the log does not.
    assert not re.search(r"status=5\d\d", server.log)
    assert 'route="/invocations" status=200' in server.log
