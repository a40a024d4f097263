"""The recorded adapters, and how to ask for what PEFT answered with each."""

import json
import shutil

import pytest
from conftest import ROOT, plimsoll
from packing import edit

FIXTURES = ROOT / "tests/fixtures"
ADAPTERS = FIXTURES / "adapters"
SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PARAMETERS = {
    "CAUSAL_LM": {"max_new_tokens": 8, "do_sample": False, "return_full_text": False},
    "SEQ_2_SEQ_LM": {"max_new_tokens": 8, "num_beams": 1},
    "SEQ_CLS": {"top_k": None},
}


def settings(name):
    return json.loads((ADAPTERS / name / SETTINGS).read_text())


def answers(name):
    return json.loads((ADAPTERS / name / "expected.json").read_text())["answers"]


def parameters(name):
    return PARAMETERS.get(settings(name)["task_type"], {})


def copied(folder, name, **changes):
    """A copy of an adapter that still finds its base, unless `changes` name another."""
    shutil.copytree(ADAPTERS / name, folder)
    base = (ADAPTERS / name / settings(name)["base_model_name_or_path"]).resolve()
    edit(folder / SETTINGS, **{"base_model_name_or_path": str(base)} | changes)
    return folder


def brief(name, answer):
    """The part of what /invocations gave that is recorded."""
    match settings(name)["task_type"]:
        case "SEQ_CLS":
            return [it["score"] for it in sorted(answer, key=lambda it: it["label"])]
        case "TOKEN_CLS":
            return [it["score"] for it in answer]
        case "FEATURE_EXTRACTION":
            return answer[0][-1]
    return answer[0]["generated_text"]


def matches(answer, recorded):
    return answer == (recorded if isinstance(recorded, str) else pytest.approx(recorded, abs=2e-5))


def run(model, name, inputs, *flags, **variables):
    """What `plimsoll run` answers, in brief, for a model that should be the adapter `name`."""
    flags = ["--raw", "--dtype", "float32", "--parameters", json.dumps(parameters(name)), *flags]
    if settings(name)["task_type"] == "FEATURE_EXTRACTION":
        # The tokens' vectors are what is recorded, and `run` would pool them.
        flags += ["--task", "feature-extraction"]
    result = plimsoll("run", inputs, "--json", "--model", model, *flags, **variables)
    assert result.returncode == 0, result.stderr
    return brief(name, json.loads(result.stdout))
