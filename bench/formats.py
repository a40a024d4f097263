#!/usr/bin/env python3
"""Time decoding with experts beside a dense model, and GPTQ and AWQ beside Plimsoll's own int4.

The models are configurations with random weights, which `plimsoll selftest --model` times. Those of
a pair take turns, and its ratio is the median of the rounds'. It fails if one is over its target.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import machine, markdown
from run import add_common_options, positive

# A configuration, and the flags that it runs with.
Model = tuple[dict[str, Any], list[str]]

# Eight layers of Qwen3-30B-A3B, with 32 of its 128 experts.
LAYERS = {"hidden_size": 2048, "num_hidden_layers": 8, "vocab_size": 8192, "head_dim": 128}
LAYERS |= {"num_attention_heads": 32, "num_key_value_heads": 4}
DENSE = LAYERS | {"model_type": "qwen3", "intermediate_size": 8 * 768}
EXPERTS = LAYERS | {"model_type": "qwen3_moe", "moe_intermediate_size": 768}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 8}


def quantized(method: str, **settings: object) -> Model:
    """With int8, which reaches only the embeddings and the head, as Plimsoll's int4 has them."""
    stated = {"quant_method": method, "bits": 4, "group_size": 128} | settings
    return DENSE | {"quantization_config": stated}, ["--quantize", "int8"]


def experts(*flags: str) -> tuple[Model, Model, float]:
    return (EXPERTS, [*flags]), (DENSE, [*flags]), 1.3


INT4: Model = DENSE, ["--quantize", "int4"]
# A model, what it is compared with, and the most that the ratio of their times may be.
PAIRS = {
    "Experts to dense, bfloat16": experts("--dtype", "bfloat16"),
    "Experts to dense, int8": experts("--quantize", "int8"),
    "Experts to dense, int4": experts("--quantize", "int4"),
    "GPTQ to int4": (quantized("gptq"), INT4, 1.15),
    "GPTQ with act-order to int4": (quantized("gptq", desc_act=True), INT4, 1.15),
    "AWQ to int4": (quantized("awq"), INT4, 1.15),
}


def milliseconds(model: Model, options: argparse.Namespace) -> float:
    """For one token of one request."""
    config, flags = model
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [options.binary, "selftest", "--json", "--device", "cpu", "--model", folder]
        command += ["--threads", str(options.threads), "--max-batch-size", "1"]
        command += ["--max-total-tokens", "128", *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return 1000 / float(json.loads(result.stdout)["alone"]["decoding"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    parser.add_argument("--rounds", type=positive, default=3, help="(default: 3)")
    options = parser.parse_args()
    rows, is_missed = [["Pair", "First, ms a token", "Second", "Ratio", "Target"]], False
    for name, (first, second, target) in PAIRS.items():
        rounds = [
            [milliseconds(it, options) for it in (first, second)] for _ in range(options.rounds)
        ]
        ratio = statistics.median(ours / theirs for ours, theirs in rounds)
        times = [f"{statistics.median(each):.1f}" for each in zip(*rounds, strict=True)]
        rows.append([name, *times, f"{ratio:.2f}", f"{target}"])
        is_missed |= ratio > target
    print(f"{machine()}, {options.threads} threads\n\n{markdown(rows)}")
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
