"""Quantize tiny random checkpoints with each format's own library, and record what they compute.

The answers come from a plain float32 model that holds the library's own dequantized weights.
Nothing is rounded to 16 bits, and activations are never quantized.

requirements-quantized-4.txt and requirements-quantized-5.txt each record a part of the set.

Usage: python tools/reference/quantized.py [NAME ...]
"""

import importlib
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from quantized_cases import CASES
from quantizers import Tensors
from recording import MAJOR, ROOT, write
from safetensors.torch import load_file
from sweep import generations
from tiny import TOKENS, build_checkpoint, build_tokenizer, scored

OUT = ROOT / "tests/fixtures/quantized"
LENGTHS = [70, 33, 1]
KEPT = ["config.json", "generation_config.json", "model.safetensors", "quantize_config.json"]
# Weights that were packed or read wrongly give about 0, and two bits about 0.6.
LEAST_CORRELATION = 0.4


def plain_model(config: Any, weights: Tensors) -> Any:
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", torch_dtype=torch.float32
    )
    if config.tie_word_embeddings:
        table = model.get_input_embeddings().weight
        names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is table]
        saved = next(weights[name] for name in names if name in weights)
        weights = dict.fromkeys(names, saved) | weights
    model.load_state_dict(weights, strict=True)
    return model.eval()


def check_resemblance(model: Any, original: Any) -> None:
    ids = torch.arange(len(TOKENS))[None]
    logits = torch.stack([each(ids).logits.flatten() for each in (model, original)])
    correlation = logits.corrcoef()[0, 1].item()
    print(f"The logits' correlation with the original's is {correlation:.4f}")
    assert correlation > LEAST_CORRELATION


def record(name: str, scratch: Path) -> None:
    case, folder = CASES[name], OUT / name
    base, written = scratch / "base", scratch / "written"
    # No environment holds every library.
    quantizer = importlib.import_module(f"quantizers.{case.quantizer}")
    rng = random.Random(name)
    torch.manual_seed(rng.getrandbits(32))
    tokenizer = build_tokenizer(case.layout.model_type)
    tokenizer.save_pretrained(base)
    original = build_checkpoint(case.layout, base)
    written.mkdir()
    quantizer.write(base, written, **case.options)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in written.iterdir():
        if path.name in KEPT:
            shutil.copyfile(path, folder / path.name)
    shutil.copy(base / "tokenizer_config.json", folder)
    for path in base.glob("*.jinja"):
        shutil.copy(path, folder)
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str())

    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config", None)
    settings = settings or json.loads((folder / "quantize_config.json").read_text())
    weights = quantizer.read(load_file(folder / "model.safetensors"), settings)
    model = plain_model(transformers.AutoConfig.for_model(**config), weights)
    check_resemblance(model, original)
    expected = {
        "scored": [scored(model, rng, 0, length) for length in LENGTHS],
        "generated": generations(model, tokenizer, rng, case.layout),
    }
    write(folder / "expected.json", expected)


if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        if MAJOR in CASES[case_name].layout.majors:
            with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
                record(case_name, Path(directory))
