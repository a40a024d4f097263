"""lm-evaluation-harness scores a task through /v1/completions as transformers does."""

import json
import subprocess

import pytest
from conftest import ROOT, SMOL, environment

HERE = ROOT / "tests/harness"


@pytest.mark.full
def test_a_multiple_choice_task_gets_transformers_scores(smol, tmp_path):
    venv = ROOT / "target/venv-harness"
    subprocess.run([ROOT / ".ci/venv", venv, HERE / "requirements.txt"], check=True)
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(HERE / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "questions.yaml").write_text(json.dumps(task))
    model = f"model={SMOL},base_url={smol.url}/v1/completions,tokenizer_backend=huggingface"
    command = [venv / "bin/python", "-m", "lm_eval", "--model", "local-completions"]
    command += ["--model_args", model, "--batch_size", "6", "--tasks", "questions"]
    command += ["--include_path", tmp_path, "--output_path", tmp_path, "--log_samples"]
    # Without this, `datasets` reports each load to a counter on the internet.
    variables = {"HF_DATASETS_CACHE": tmp_path / "cache", "HF_DATASETS_OFFLINE": 1}
    subprocess.run(command, env=environment(variables), cwd=tmp_path, check=True, timeout=600)

    [log] = tmp_path.glob("*/samples_*.jsonl")
    samples = [json.loads(line) for line in log.read_text().splitlines()]
    assert len(samples) == 4
    for sample in samples:
        logprobs, greedy = zip(*sample["filtered_resps"], strict=True)
        assert list(map(float, logprobs)) == pytest.approx(sample["doc"]["logprobs"], abs=1e-3)
        assert list(map(str, greedy)) == list(map(str, sample["doc"]["greedy"]))
