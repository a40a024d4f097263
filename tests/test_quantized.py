"""Checkpoints that are already quantized, through each command."""

import json

import pytest
from batching import batch, parse_lines, write_lines
from conftest import ROOT, TINY, plimsoll
from packing import WEIGHTS, copy_model, edit, files_in, hub, packed
from test_check import check

QUANTIZED = ROOT / "tests/fixtures/quantized"
# One of each method, and one whose settings are in AutoGPTQ's own file.
METHODS = ["gptq-act-order", "gptq-old", "awq", "w4a16", "fp8-blocks", "bnb-nf4-nested", "mxfp4"]


def recorded(name):
    """A request of one sequence, and the tokens that the exact weights give for it."""
    cases = json.loads((QUANTIZED / name / "expected.json").read_text())["generated"]
    case = next(it for it in cases if "inputs" in it and len(it["sequences"]) == 1)
    return case["inputs"], case["options"], case["sequences"][0]["tokens"]


def notes(model, *flags, **variables):
    result = plimsoll("plan", "--json", "--model", model, *flags, **variables)
    assert result.returncode == 0, result.stderr
    return " ".join(json.loads(result.stdout)["notes"])


@pytest.mark.parametrize("name", METHODS)
def test_it_is_checked_and_packed_as_it_is_and_served_from_the_archive(serve, tmp_path, name):
    assert check(QUANTIZED / name)["notes"] == []
    packed(QUANTIZED / name, f"{tmp_path}/files/")
    assert files_in(tmp_path / "files")[WEIGHTS] == (QUANTIZED / name / WEIGHTS).read_bytes()
    archive = packed(QUANTIZED / name, tmp_path / "model.tar.gz")
    inputs, options, tokens = recorded(name)
    server = serve("--model", archive, "--dtype", "float32")
    answer = server.answer("/generate", inputs, details=True, **options)
    assert [it["id"] for it in answer["details"]["tokens"]] == tokens


def test_a_batch_from_the_hub_gives_a_servers_answers(serve, tmp_path):
    prompts, parameters = ["the sea", "a ship", "tea"], {"max_new_tokens": 9, "do_sample": False}
    server = serve("--model", QUANTIZED / "gptq")
    expected = [server.answer("/invocations", it, **parameters) for it in prompts]
    source = write_lines(tmp_path / "in.jsonl", [{"inputs": it} for it in prompts])
    flags = ["--model", "owner/gptq", "--raw", "--parameters", json.dumps(parameters)]
    with hub(copy_model(tmp_path / "model", QUANTIZED / "gptq")) as variables:
        batch(source, tmp_path / "out.jsonl", *flags, **variables)
    found = parse_lines((tmp_path / "out.jsonl").read_text())
    assert [it["output"] for it in found] == expected


@pytest.mark.parametrize(
    ("name", "flags", "fate"),
    [
        ("awq", [], "kept as they are (int4-zeros)"),
        ("awq", ["--quantize", "awq"], "kept as they are (int4-zeros)"),
        ("awq", ["--quantize", "int8"], "kept as they are (int4-zeros)"),
        ("awq", ["--dtype", "float32"], "decoded to float32"),
        ("w8a8", ["--quantize", "int4"], "rounded again, to int4"),
    ],
)
def test_the_plan_says_what_becomes_of_the_weights(name, flags, fate):
    assert f"quantized weights are {fate}" in notes(QUANTIZED / name, *flags)


def test_tgis_name_for_a_method_needs_a_quantized_checkpoint():
    result = plimsoll("plan", "--model", TINY, HF_MODEL_QUANTIZE="gptq")
    assert result.returncode == 2 and "no `quantization_config`" in result.stderr


@pytest.mark.parametrize(
    ("name", "change", "word"),
    [
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"quant_method": "hqq"}, "hqq"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"bits": 5}, "bits"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tmp_path, name, change, word):
    model = copy_model(tmp_path / "model", QUANTIZED / name)
    stated = json.loads((model / "config.json").read_text())["quantization_config"]
    edit(model / "config.json", quantization_config=stated | change)
    result = plimsoll("run", "--model", model, "a")
    assert result.returncode != 0 and word in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("w4a16-asymmetric", "weight_zero_point"),
        ("w4a16-act-order", "weight_g_idx"),
        ("gptq-act-order", "g_idx"),
    ],
)
def test_a_part_that_the_settings_imply_must_be_there(tmp_path, name, part):
    model = copy_model(tmp_path / "model", QUANTIZED / name)
    # A name of the same length leaves the header's size as it is.
    old, new = (f"down_proj.{it}".encode() for it in [part, part.upper()])
    (model / WEIGHTS).write_bytes((model / WEIGHTS).read_bytes().replace(old, new))
    result = plimsoll("run", "--model", model, "--dtype", "float32", "a")
    assert result.returncode == 1 and f"down_proj has no `{part}`" in result.stderr
    assert f"has no `{part}`" in json.dumps(check(model, code=1))


def test_a_plan_with_no_weights_follows_the_patterns_of_plain_layers(tmp_path):
    config = json.loads((ROOT / "tests/fixtures/configs/llama-3-8b/config.json").read_text())
    stated = json.loads((QUANTIZED / "w4a16/config.json").read_text())["quantization_config"]
    [group] = stated["config_groups"].values()

    def size(ignore=(), targets=("Linear",), **others):
        changes = {"ignore": ignore, "config_groups": {"all": group | {"targets": targets}}}
        whole = config | {"quantization_config": stated | changes | others}
        (tmp_path / "config.json").write_text(json.dumps(whole))
        result = plimsoll("plan", "--json", "--model", tmp_path, "--gpu-memory", "40GiB")
        return json.loads(result.stdout)["devices"][0]["parts"]["weights"]

    mlps_only = size(["self_attn"])
    assert size(sparsity_config={"format": "dense"}) == size() < mlps_only
    assert size(["re:.*self_attn.*proj$"]) == size(targets=["re:.*mlp.*"]) == mlps_only
    assert size(["re:.*(?<!down)_proj"]) > mlps_only
