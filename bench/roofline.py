"""The least time that each workload could take on this machine.

Prompts are bound by arithmetic. Decoding is bound by the slower of arithmetic and memory, where a
step reads the weights once and each sequence reads its cache. Attention's own arithmetic, norms,
activations and the choice of tokens are taken to be free.
"""

import json
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from common import CACHE, ROOT, Workload, new_tokens
from random_models import HEAD_WIDTH, MODELS, Llama

WEIGHT_BYTES = {"int4": 0.5, "int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
ARITHMETIC = {"int4": "int8", "float16": "float32"}


@dataclass(frozen=True)
class Shape:
    # The weights that multiply a token of input, and those that multiply a token of output.
    prompt_weights: int
    step_weights: int
    # Keys and values, for each token.
    cached_values: int


def encoder_decoder(layers: int, width: int, feed_forward: int, vocabulary: int) -> Shape:
    each = layers * (6 * width * width + feed_forward)
    return Shape(each, each + vocabulary * width, layers * 2 * width)


def llama(model: Llama) -> Shape:
    layers = model.layers * sum(outputs * inputs for *_, outputs, inputs in model.linears())
    cached = model.layers * 2 * model.cached_heads * HEAD_WIDTH
    return Shape(layers, layers + model.vocabulary * model.width, cached)


SMOL_LAYERS = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)
SHAPES = {
    "google/flan-t5-base": encoder_decoder(12, 768, 3 * 768 * 2048, 32128),
    "facebook/bart-large-cnn": encoder_decoder(12, 1024, 2 * 1024 * 4096, 50264),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(SMOL_LAYERS, SMOL_LAYERS + 49152 * 576, 30 * 384),
} | {str(model.folder): llama(model) for model in MODELS.values()}

# `bytes` read a second, and multiply-adds a second for `float32`, `bfloat16` and `int8`.
Ceilings = dict[str, float]


@cache
def probe() -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    source, program = ROOT / "crates/cpu/examples/ceilings.rs", CACHE / "ceilings"
    subprocess.run(["rustc", "--edition=2024", "-O", source, "-o", program], check=True)
    return program


def ceilings(threads: int) -> Ceilings:
    return dict(json.loads(subprocess.check_output([probe(), str(threads)])))


def step_bytes(model: str, precision: str, steps: float, cached_tokens: float) -> float:
    shape, value_bytes = SHAPES[model], 4 if precision == "float32" else 2
    weights = steps * shape.step_weights * WEIGHT_BYTES[precision]
    return weights + cached_tokens * shape.cached_values * value_bytes


def limit(workload: Workload, precision: str, machine: Ceilings) -> float:
    """Tokens a second, as the workload counts them."""
    shape, rate = SHAPES[workload.model], machine[ARITHMETIC.get(precision, precision)]
    outputs = [new_tokens(request) for request in workload.requests]
    beams = int(workload.requests[0]["parameters"].get("num_beams", 1))
    prompt = workload.input_tokens / len(outputs)
    steps = max(*outputs, sum(outputs) / workload.concurrency)
    cached = sum(count * (prompt + beams * count / 2) for count in outputs)
    reading = step_bytes(workload.model, precision, steps, cached) / machine["bytes"]
    decoding = max(reading, sum(outputs) * beams * shape.step_weights / rate)
    prefill = workload.input_tokens * shape.prompt_weights / rate
    return workload.counted_tokens / (prefill + decoding)
