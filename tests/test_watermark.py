"""TGI's watermark."""

import json
import subprocess

import pytest
from conftest import ROOT, SMOL, TINY, plimsoll
from handlers import python_with_transformers

DETECT = """
import json, sys, torch
from transformers import AutoConfig, WatermarkDetector, WatermarkingConfig
settings = WatermarkingConfig(greenlist_ratio=0.5, bias=2.0)
detector = WatermarkDetector(AutoConfig.from_pretrained(sys.argv[1]), "cpu", settings)
print(json.dumps(detector(torch.tensor(json.load(sys.stdin)), return_dict=True).z_score.tolist()))
"""


def token_ids(server, count, **parameters):
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    body = {"inputs": "The sea", "parameters": {"details": True, **lengths, **parameters}}
    return [token["id"] for token in server.post("/generate", body).json()["details"]["tokens"]]


def test_the_settings_choose_the_list_and_force_it(serve):
    # What transformers 5.27.1's WatermarkLogitsProcessor lists first after each token.
    first_green = json.loads((ROOT / "tests/cases/green-tokens.json").read_text())
    gamma = 1.5 / len(first_green)
    server = serve("--model", TINY, WATERMARK_GAMMA=str(gamma), WATERMARK_DELTA="1000")
    for search in [{}, {"do_sample": True, "seed": 1}, {"num_beams": 2}]:
        ids = token_ids(server, 8, watermark=True, **search)
        assert ids[1:] == [first_green[token] for token in ids[:-1]]
    assert token_ids(server, 8, watermark=False) == token_ids(server, 8) != ids


@pytest.mark.parametrize("flag", ["--watermark-gamma=1", "--watermark-delta=nan"])
def test_a_setting_that_marks_nothing_is_refused(flag):
    result = plimsoll("run", "--model", TINY, flag, "a")
    assert result.returncode == 2 and "above 0" in result.stderr


@pytest.mark.full
def test_transformers_detects_it(smol):
    answers = [token_ids(smol, 150, do_sample=True, seed=1, watermark=on) for on in [True, False]]
    command = [python_with_transformers(5), "-c", DETECT, SMOL]
    output = subprocess.check_output(command, input=json.dumps(answers), text=True)
    marked, plain = json.loads(output)
    assert marked > 4 > plain
