"""Requests generated from the OpenAPI document."""

import re
import subprocess
import sys
import time

import jsonschema
import pytest
from conftest import TINY, TINY_T5, wait_for


@pytest.mark.parametrize("examples", [5, pytest.param(300, marks=pytest.mark.full)])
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


def test_every_key_of_every_body_is_explained_and_every_example_fits_its_schema(tiny_bart):
    document = tiny_bart.get("/api-doc/openapi.json").json()
    schemas = document["components"]["schemas"]
    bodies = {name: it for name, it in schemas.items() if re.search("Request|Form", name)}
    for name, body in bodies.items():
        for key, schema in body.get("properties", {}).items():
            assert "description" in schema or "$ref" in schema, (name, key)
        if name not in ("AnyRequest", "AudioForm"):
            [example] = body["examples"]
            jsonschema.validate(example, body | {"components": document["components"]})
    assert "Default: 1." in bodies["ChatRequest"]["properties"]["top_p"]["description"]
    assert document["paths"]["/generate"]["post"]["security"] == [{"key": []}, {}]
    assert "security" not in document["paths"]["/ping"]["post"]
