"""`plimsoll plan`, on folders that hold only a config.json."""

import json
import shutil

import pytest
from conftest import ROOT, T5, TINY, TINY_T5, plimsoll

CONFIGS = ROOT / "tests/fixtures/configs"
GIB = 1 << 30
# The published counts of parameters, with tied tensors counted once.
PARAMETERS = {
    "llama-2-13b": 13_015_864_320,
    "flan-ul2": 19_459_613_696,
    "flan-t5-xxl": 11_135_332_352,
    "falcon-40b": 41_303_293_952,
    "falcon-7b": 6_921_720_704,
}


def plan(model, *flags, **variables):
    """The plan, once its exit code and its sums are checked."""
    folder = CONFIGS / model if model in PARAMETERS else model
    result = plimsoll("plan", "--json", "--model", folder, *flags, **variables)
    assert result.returncode in (0, 3), result.stderr
    plan = json.loads(result.stdout)
    memories = [plan["host"], *plan["devices"]]
    assert all(memory["planned_bytes"] == sum(memory["parts"].values()) for memory in memories)
    within = all(memory["planned_bytes"] <= memory["capacity_bytes"] for memory in memories)
    assert plan["fits"] == within == (result.returncode == 0)
    return plan


def placement(plan):
    return plan["fits"], *(plan["placement"][key] for key in ["replicas", "shards", "split"])


def weights(plan):
    return [device["parts"]["weights"] for device in plan["devices"]]


@pytest.mark.parametrize("model", PARAMETERS)
@pytest.mark.parametrize(("quantize", "bits"), [("none", 16), ("int8", 8), ("int4", 4.25)])
def test_weights_are_as_large_as_published(model, quantize, bits):
    [planned] = weights(plan(model, "--gpu-memory", "100GiB", "--quantize", quantize))
    # In int4 the embeddings and the head keep 8 bits.
    slack = 1.05 if quantize == "int4" else 1.005
    assert 1 <= planned / (PARAMETERS[model] * bits / 8) < slack


def test_llama_2_13b_fits_one_a10g_only_when_quantized():
    failed = plan("llama-2-13b", "--instance", "ml.g5.4xlarge")
    [gpu] = failed["devices"]
    assert not failed["fits"] and gpu["name"] == "A10G"
    assert gpu["capacity_bytes"] / GIB == pytest.approx(22.2)
    fixes = [" ".join(fix["flags"]) for fix in failed["fixes"]]
    assert fixes[:3] == ["--quantize int8", "--quantize int4", "--instance ml.g6e.xlarge"]

    fitted = plan("llama-2-13b", "--instance", "ml.g5.4xlarge", "--quantize", "int8")
    [gpu], limits = fitted["devices"], fitted["limits"]
    assert fitted["fits"] and limits["max_total_tokens"] == 4096
    # The cache fills the card, at 800 KiB a token.
    assert gpu["capacity_bytes"] - gpu["planned_bytes"] < 16 * 800 * 1024
    tokens = gpu["parts"]["cache"] / (800 * 1024)
    assert 0 <= tokens - limits["max_batch_total_tokens"] <= 32
    # 600 GB/s over 13 GB.
    assert fitted["estimated_tokens_per_second"] == pytest.approx(46, abs=1)


def test_tgis_default_budget_is_lowered_to_what_fits():
    variables = {"HF_MODEL_QUANTIZE": "bitsandbytes", "MAX_BATCH_TOTAL_TOKENS": 16000}
    fitted = plan("llama-2-13b", "--instance", "ml.g5.xlarge", **variables)
    assert fitted["fits"] and 4096 < fitted["limits"]["max_batch_total_tokens"] < 16000
    assert any("--max-batch-total-tokens is lowered from 16000" in note for note in fitted["notes"])


def test_flan_ul2_needs_four_gpus():
    assert not plan("flan-ul2", "--instance", "ml.g5.xlarge")["fits"]
    fitted = plan("flan-ul2", "--instance", "ml.g5.12xlarge")
    assert placement(fitted) == (True, 1, 4, "tensor_parallel")
    assert fitted["precision"] == {"float": "bfloat16", "quantization": None, "cache": None}


def test_flan_t5_xxl_in_int8_fits_one_t4():
    assert not plan("flan-t5-xxl", "--instance", "ml.g4dn.xlarge")["fits"]
    for instance, replicas in [("ml.g4dn.xlarge", 1), ("ml.g4dn.12xlarge --num-shard 1", 4)]:
        fitted = plan("flan-t5-xxl", "--instance", *instance.split(), "--quantize", "int8")
        assert placement(fitted) == (True, replicas, 1, "whole")


# The least and the most GB of one replica's weights, around each checkpoint's published size.
TODAYS = {
    # Each of its four shards has the embeddings.
    "llama-3.1-70b": (141, 148),
    "llama-3.1-70b-awq": (39, 43),
    "qwen2.5-7b-yarn": (15.2, 15.5),
    "qwen3-30b-a3b": (61, 62),
    "gemma-3-27b": (54, 55),
    "phi-4": (29.3, 29.6),
    "mixtral-8x7b": (93, 95),
    "gpt-oss-20b": (13.7, 14.5),
    "qwen3-next-80b-a3b": (159, 163),
}


@pytest.mark.parametrize("model", TODAYS)
def test_todays_models_fit_eight_h100s_at_their_published_size(model):
    # One H100 holds the AWQ model, but not its longest request, so by default it would be split.
    whole = ["--num-shard", 1] if model.endswith("awq") else []
    fitted = plan(CONFIGS / model, "--instance", "ml.p5.48xlarge", *whole)
    least, most = TODAYS[model]
    assert fitted["fits"]
    assert least <= sum(weights(fitted)) / fitted["placement"]["replicas"] / 1e9 <= most


def test_yarn_gives_its_longer_context():
    limits = plan(CONFIGS / "qwen2.5-7b-yarn", "--instance", "ml.p5.48xlarge")["limits"]
    assert limits["max_total_tokens"] == 4 * 32768


def test_the_speed_counts_only_the_experts_that_a_token_takes():
    fitted = plan(CONFIGS / "qwen3-30b-a3b", "--instance", "ml.p5.48xlarge")
    # 3,350 GB/s over 3.3 billion active weights, less the 0.3 of the embeddings.
    assert fitted["estimated_tokens_per_second"] == pytest.approx(3350 / (2 * 3.0), rel=0.05)


def test_a_long_request_needs_only_the_window_of_a_layer_that_has_one(tmp_path):
    flags = ["--gpu-memory", "64GiB", "--max-total-tokens", 65536]
    assert plan(CONFIGS / "gemma-3-27b", *flags)["fits"]
    config = json.loads((CONFIGS / "gemma-3-27b/config.json").read_text())
    config["text_config"]["sliding_window"] = 65536
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not plan(tmp_path, *flags)["fits"]


def test_an_8_bit_cache_holds_twice_the_tokens():
    def tokens(*flags):
        fitted = plan("llama-2-13b", "--gpu-memory", "40GiB", *flags)
        return fitted["limits"]["max_batch_total_tokens"]

    assert tokens("--kv-cache-dtype", "fp8") == pytest.approx(2 * tokens(), rel=0.01)


def test_falcon_40b_fits_four_a10gs():
    fitted = plan("falcon-40b", "--instance", "ml.g5.12xlarge")
    assert placement(fitted) == (True, 1, 4, "tensor_parallel")
    assert fitted["limits"]["max_total_tokens"] == 2048


def test_falcon_7bs_71_heads_split_four_ways_by_layers():
    fitted = plan("falcon-7b", "--instance", "ml.g5.12xlarge", SM_NUM_GPUS=4)
    assert placement(fitted) == (True, 1, 4, "layers")
    whole = PARAMETERS["falcon-7b"] * 2
    assert all(0.23 < share / whole < 0.29 for share in weights(fitted))


def test_unequal_gpus_take_layers_in_proportion():
    fitted = plan("llama-2-13b", "--gpu-memory", "10GiB,24GiB")
    assert placement(fitted) == (True, 1, 2, "layers")
    small, large = weights(fitted)
    assert 2 < large / small < 3


def test_the_device_and_the_sizes_narrow_an_instance():
    flags = ["--instance", "g5.12xlarge", "--memory", "8GiB", "--gpu-memory", "20GiB"]
    two = plan("falcon-7b", *flags, "--device", "cuda:1,3")
    assert [device["capacity_bytes"] for device in two["devices"]] == [20 * GIB] * 2
    assert two["host"]["capacity_bytes"] == 8 * GIB
    on_cpu = plan("falcon-7b", "--instance", "ml.g5.12xlarge", "--device", "cpu")
    assert on_cpu["devices"] == [] and on_cpu["host"]["parts"]["weights"] > 12 * GIB


@pytest.mark.parametrize(
    ("model", "flags", "suggested"),
    [
        ("llama-2-13b", "--instance ml.g5.4xlarge", "--quantize"),
        ("llama-2-13b", "--instance ml.g5.12xlarge --num-shard 1", "--num-shard"),
        ("llama-2-13b", "--instance ml.m5.xlarge", "--instance"),
        ("llama-2-13b", "--gpu-memory 26GiB --max-total-tokens 4096", "--max-total-tokens"),
        ("falcon-40b", "--gpu-memory 16GB --memory 1GB", "--instance"),
        ("falcon-40b", "--gpu-memory 24GiB --device cuda:0", "--gpu-memory"),
        ("flan-t5-xxl", "--memory 30GiB", "--dtype"),
        (TINY_T5, "--memory 300MiB --max-total-tokens 100000", "--memory"),
        (TINY, "--memory 300MiB --max-batch-size 90000", "--max-batch-size"),
    ],
)
def test_every_fix_makes_the_same_command_fit(model, flags, suggested):
    failed = plan(model, *flags.split())
    assert any(suggested in fix["flags"] for fix in failed["fixes"]), failed["fixes"]
    for fix in failed["fixes"]:
        assert plan(model, *flags.split(), *fix["flags"])["fits"], fix


@pytest.mark.parametrize(
    ("model", "flags", "variables"),
    [
        (TINY, "--memory 2GiB", {}),
        (TINY_T5, "--memory 1GiB --quantize int8 --threads 3", {"SAGEMAKER_BATCH": "true"}),
        (T5, "--memory 600MiB --payload-limit 2MB", {"SM_NUM_GPUS": 4}),
    ],
)
def test_it_is_the_plan_that_serve_makes(serve, model, flags, variables):
    served = serve("--model", model, *flags.split(), **variables).get("/info").json()["plan"]
    assert plan(model, *flags.split(), **variables) == served


def test_serve_refuses_with_the_same_fixes():
    flags = ["--memory", "20GiB"]
    refused = plimsoll("serve", "--model", CONFIGS / "llama-2-13b", *flags, PORT=0)
    fixes = [
        fix for fix in plan("llama-2-13b", *flags)["fixes"] if "--instance" not in fix["flags"]
    ]
    assert refused.returncode == 3 and len(fixes) == 3
    assert all(" ".join(fix["flags"]) in refused.stderr.splitlines()[-1] for fix in fixes)


def test_the_text_gives_the_verdict_the_shortfall_and_the_fixes():
    result = plimsoll("plan", "--model", CONFIGS / "llama-2-13b", "--instance", "ml.g5.4xlarge")
    assert result.returncode == 3
    for words in ["does not fit", "weights", "of 22.2 GiB", "short", "--quantize int8", "$2.61"]:
        assert words in result.stdout
    assert "on the A10G; it fits with --quantize int8" in result.stderr.splitlines()[-1]


def test_all_instances_by_price_with_the_precision_that_each_needs():
    command = ["plan", "--model", CONFIGS / "llama-2-13b", "--instance", "all"]
    entries = json.loads(plimsoll(*command, "--json").stdout)["instances"]
    prices = [entry["instance"]["indicative_usd_per_hour"] or float("inf") for entry in entries]
    assert prices == sorted(prices)
    by_name = {entry["instance"]["name"]: entry for entry in entries}
    needs = {"g4dn.xlarge": ["--quantize", "int8"], "g6e.xlarge": [], "m5.2xlarge": []}
    for name, flags in needs.items():
        entry = by_name[f"ml.{name}"]
        assert entry["fits"] and entry["flags"] == flags
        assert plan("llama-2-13b", "--instance", name, *flags)["limits"] == entry["limits"]
    assert not by_name["ml.c6i.large"]["fits"] and not by_name["ml.p3.8xlarge"]["fits"]

    text = plimsoll(*command).stdout
    rows = {line.split()[0]: line for line in text.splitlines() if line.startswith("ml.")}
    assert list(rows) == list(by_name)
    assert " int8 " in rows["ml.g5.xlarge"] and "not supported" in rows["ml.p3.2xlarge"]
    assert "prices are indicative" in text and "speed is an estimate" in text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--instance ml.g5.xlage", "the nearest is ml.g5.xlarge"),
        ("--instance ml.p3.2xlarge", "older than the T4"),
        ("--instance ml.g4dn.xlarge --dtype bfloat16", "use float16"),
        ("--instance ml.g5.xlarge --num-shard 4", "not that many GPUs"),
        ("--instance ml.g5.12xlarge --gpu-memory 1GB,2GB", "2 sizes for 4 GPUs"),
        ("--instance ml.g5.12xlarge --device cuda:4", "names GPU 4"),
        ("--instance ml.g5.12xlarge --device cuda:1,1", "cuda:0,1"),
        ("--instance ml.m5.large --device cuda", "has no GPU"),
        ("--instance all --max-total-tokens 5000", "4096"),
        ("--instance all --users 2 --context 5000", "the model allows 4096"),
        ("--context 900 --max-total-tokens 800", "--max-total-tokens allows 800"),
        ("--context 100 --output-tokens 100", "leave room for a prompt"),
        ("--records 10 --input-tokens 100", "--output-tokens"),
        ("--gpu-memory 1GB --num-shard 200000000", "--num-shard"),
    ],
)
def test_what_cannot_be_planned_is_wrong_usage(flags, words):
    result = plimsoll("plan", "--model", CONFIGS / "llama-2-13b", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr.splitlines()[-1]


def test_a_handler_does_not_stand_in_the_way(tmp_path):
    model = shutil.copytree(CONFIGS / "flan-ul2", tmp_path / "model")
    (model / "code").mkdir()
    (model / "code/inference.py").touch()
    assert plan(model, "--instance", "ml.g5.12xlarge")["fits"]
