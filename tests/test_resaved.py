"""Published models, saved again by the newest libraries, answer as those libraries do."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, Server, plimsoll

REFERENCE = ROOT / "tools/reference"


def newest_python():
    """PLIMSOLL_TEST_PYTHON_5, or else one that is set up here."""
    if given := os.environ.get("PLIMSOLL_TEST_PYTHON_5"):
        return given
    folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "reference-5"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--requirement"]
    subprocess.run([*pip, REFERENCE / "requirements-5.txt"], check=True)
    return folder / "bin/python"


@pytest.mark.full
def test_each_gives_the_answers_of_the_library_that_saved_it(tmp_path):
    subprocess.run([newest_python(), REFERENCE / "resave.py", tmp_path], check=True)
    models = json.loads((tmp_path / "cases.json").read_text())
    assert len(models) == 5
    for model in models:
        flags = ["--model", tmp_path / model["folder"], "--task", model["task"]]
        report = json.loads(plimsoll("check", "--json", *flags).stdout)
        assert (report["ok"], report["notes"]) == (True, [])
        with Server(*flags, "--dtype", "float32", "--fallback", "never") as server:
            for case in model["cases"]:
                answer = server.ready().post("/invocations", case["request"]).json()
                if isinstance(case["response"], list):
                    assert answer == case["response"], model["folder"]
                else:
                    ((key, numbers),) = case["response"].items()
                    np.testing.assert_allclose(answer[key], numbers, atol=1e-4)
