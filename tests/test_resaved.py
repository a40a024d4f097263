"""Published models, saved again by the newest libraries, answer as those libraries do."""

import json
import subprocess

import numpy as np
import pytest
from conftest import ROOT, Server, plimsoll
from handlers import python_with_transformers


@pytest.mark.full
def test_each_gives_the_answers_of_the_library_that_saved_it(tmp_path):
    script = ROOT / "tools/reference/resave.py"
    subprocess.run([python_with_transformers(5), script, tmp_path], check=True)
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
