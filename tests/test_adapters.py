"""A LoRA adapter as a model. `tools/reference/lora.py` records what PEFT answers with each."""

import json
import shutil

import numpy as np
import pytest
from adapting import ADAPTERS, FIXTURES, SETTINGS, WEIGHTS, answers, brief, copied, matches, run
from conftest import TINY, plimsoll, refusal
from packing import edit, failure, hub, read_tensors, safetensors, write

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    "name", ["t5", "bert-features", "bert-labels", "bert-ranker", "roberta-entities"]
)
def test_the_task_and_the_answers_are_those_of_the_adapter(name):
    case = answers(name)[0]
    assert matches(run(ADAPTERS / name, name, case["inputs"]), case["answer"])


def test_the_base_is_beside_the_adapter_or_named_or_given(tmp_path):
    case = answers("llama")[0]
    folder = copied(tmp_path / "adapter", "llama", base_model_name_or_path="/mnt/trainer/base")
    assert "--base-model" in failure(plimsoll("run", "a", "--model", folder))
    assert run(folder, "llama", case["inputs"], "--base-model", TINY) == case["answer"]
    archive = shutil.make_archive(tmp_path / "adapter", "gztar", tmp_path, "adapter")
    assert run(archive, "llama", case["inputs"], "--base-model", TINY) == case["answer"]
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    assert run(folder, "llama", case["inputs"]) == case["answer"]


def test_a_packed_adapter_needs_nothing_else_and_keeps_its_labels(tmp_path):
    base = shutil.copytree(FIXTURES / "tasks/roberta", tmp_path / "base")
    folder = copied(tmp_path / "adapter", "roberta-labels", base_model_name_or_path=str(base))
    write(folder, {"config.json": json.dumps({"id2label": dict(enumerate("abcd"))})})
    archive = tmp_path / "model.tar.gz"
    assert plimsoll("pack", "--model", folder, "-o", archive).returncode == 0
    shutil.rmtree(base)
    assert "roberta for text-classification" in plimsoll("check", "--model", archive).stdout
    assert json.loads(plimsoll("plan", "--json", "--model", archive).stdout)["fits"]
    case = answers("roberta-labels")[0]
    result = plimsoll("run", case["inputs"], "--model", archive, "--parameters", '{"top_k": null}')
    labels = json.loads(result.stdout)
    assert sorted(it["label"] for it in labels) == list("abcd")
    assert matches(brief("roberta-labels", labels), case["answer"])


def test_a_table_that_is_untied_is_in_the_plan():
    def weights(name):
        plan = json.loads(plimsoll("plan", "--json", "--model", ADAPTERS / name).stdout)
        return plan["host"]["parts"]["weights"]

    assert weights("llama-head") > weights("llama")


def test_a_batch_does_not_resume_with_another_adapter(tmp_path):
    folder = copied(tmp_path / "adapter", "llama")
    rows = write(tmp_path, {"rows.txt": "a\n"}) / "rows.txt"
    command = ["batch", "--model", folder, "--input", rows, "--output", tmp_path / "out.jsonl"]
    command += ["--parameters", '{"max_new_tokens": 2}']
    assert plimsoll(*command).returncode == 0
    edit(folder / SETTINGS, lora_alpha=5)
    assert SETTINGS in failure(plimsoll(*command))
    edit(folder / SETTINGS, lora_alpha=3)
    assert plimsoll(*command).returncode == 0
    tensors(lambda all: {name: 2 * tensor for name, tensor in all.items()})(folder)
    assert WEIGHTS in failure(plimsoll(*command))


def keys(**changes):
    return lambda folder: edit(folder / SETTINGS, **changes)


def tensors(change):
    def rewrite(folder):
        changed = change(read_tensors((folder / WEIGHTS).read_bytes()))
        write(folder, {WEIGHTS: safetensors(changed)})

    return rewrite


def also(name, *shape):
    return tensors(lambda all: all | {name: np.ones(shape, np.float32)})


def renamed(old, new):
    return tensors(lambda all: {name.replace(old, new): it for name, it in all.items()})


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (keys(peft_type="IA3"), "peft_type"),
        (keys(init_lora_weights="pissa_niter_4"), "pissa"),
        (keys(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
        (keys(a_later_variant={"on": True}), "a_later_variant"),
        (keys(r=4), "rank 4"),
        (keys(rank_pattern={"(": 2}), "rank_pattern"),
        (keys(use_dora=True), "use_dora"),
        (keys(base_model_name_or_path=str(FIXTURES / "tiny/llama-2")), "--base-model"),
        (keys(base_model_name_or_path=str(ADAPTERS / "llama")), "is an adapter too"),
        (lambda folder: (folder / WEIGHTS).unlink(), WEIGHTS),
        (tensors(lambda _: {}), "no tensors"),
        (renamed("layers.1", "layers.7"), "layers.7"),
        (renamed("lora_A", "lora_A.default"), "lora_A.default"),
        (also(f"{QUERY}.lora_E", 2, 1), "lora_E"),
        (also(f"{QUERY}.lora_B.bias", 108), "lora_bias"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, change, word):
    folder = copied(tmp_path / "adapter", "llama")
    change(folder)
    assert word in failure(plimsoll("run", "a", "--model", folder))
    assert word in plimsoll("check", "--model", folder).stdout


def test_a_callers_adapter_cannot_name_a_base_outside_the_models_folder(serve, tmp_path):
    shutil.copytree(TINY, tmp_path / "base")
    copied(tmp_path / "inside", "llama", base_model_name_or_path="../base")
    copied(tmp_path / "outside", "llama")
    server = serve("--multi-model", "--models-dir", tmp_path)
    assert "outside" in refusal(server.post("/models", {"model_name": "a", "url": "outside"}), 400)
    assert server.post("/models", {"model_name": "a", "url": "inside"}).status_code == 200
    case = answers("llama")[0]
    answer = server.answer("/models/a/invoke", case["inputs"], max_new_tokens=8)
    assert answer[0]["generated_text"].endswith(case["answer"])


def test_an_adapter_on_the_hub_is_served_packed_and_deployed_with_its_base(tmp_path):
    case = answers("llama")[0]
    folder = copied(tmp_path / "adapter", "llama")
    archive = tmp_path / "model.tar.gz"
    with hub(folder) as variables:
        assert run("some/model", "llama", case["inputs"], **variables) == case["answer"]
        assert plimsoll("pack", "--model", "some/model", "-o", archive, **variables).returncode == 0
        flags = ["deploy", "--dry-run", "--instance", "ml.m5.xlarge", "--model"]
        packed = plimsoll(*flags, "some/model", **variables)
        assert "ModelData" in packed.stdout and "HF_MODEL_ID" not in packed.stdout, packed.stderr
        assert plimsoll(*flags, TINY, "--lora-adapters", "some/model", **variables).returncode == 0
    assert run(archive, "llama", case["inputs"]) == case["answer"]


def test_a_local_adapter_is_packed_with_a_base_from_the_hub(tmp_path):
    case = answers("llama")[0]
    folder = copied(tmp_path / "adapter", "llama", base_model_name_or_path="some/model")
    archive = tmp_path / "model.tar.gz"
    with hub(shutil.copytree(TINY, tmp_path / "base")) as variables:
        assert plimsoll("check", "--model", folder, **variables).returncode == 0
        assert plimsoll("pack", "--model", folder, "-o", archive, **variables).returncode == 0
    assert run(archive, "llama", case["inputs"]) == case["answer"]
