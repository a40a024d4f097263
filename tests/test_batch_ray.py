"""A job on a real Ray cluster of two nodes, in a network that has only the loopback interface."""

import shutil
import subprocess

import pytest
from batching import TINY_JOB, batch, prompts, write_lines
from conftest import BINARY, ROOT, environment

# When its first process ends, so does every process of the cluster.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_health_check_initial_delay_ms": 0,
    "RAY_health_check_period_ms": 1000,
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.mark.full
def test_a_node_is_killed_and_its_shard_goes_on_elsewhere(tmp_path):
    if not shutil.which("unshare") or not shutil.which("ip"):
        pytest.skip("needs unshare and ip")
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    venv = ROOT / "target/venv-ray"
    subprocess.run([ROOT / ".ci/venv", venv, ROOT / "tests/ray/requirements.txt"], check=True)

    source, output = write_lines(tmp_path / "in.jsonl", prompts(16_000)), tmp_path / "out.jsonl"
    script = [venv / "bin/python", ROOT / "tests/ray/lose_a_node.py", BINARY, output]
    command = [*ISOLATED, *script, "--input", source, *TINY_JOB]
    result = subprocess.run(
        list(map(str, command)),
        env=environment(RAY_VARIABLES),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout
    assert " of its 8000 records" in result.stdout, "a shard was resumed"
    assert output.read_text() == batch(source, "-", *TINY_JOB).stdout
