#!/usr/bin/env python3
"""Time a workload on the base alone, and spread over eight adapters, and print a Markdown table.

The adapters are random, of rank 16, on every linear layer. The two servers take turns, and the
share that is kept is the median of the rounds' ratios. It fails if that is under the target.
"""

import argparse
import array
import json
import random
import statistics
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import Request, machine, markdown, workloads
from engines import NO_DRAFTS, PRECISIONS, Settings, details, serve
from rounds import Speeds, alternate, ratio
from run import add_common_options, positive
from watched import Watched

ADAPTERS, RANK, TARGET = 8, 16, 0.85
# The outputs and the inputs of each linear layer of a workload's model.
Shapes = dict[str, tuple[int, int]]


def smollm2() -> Shapes:
    layer = {f"self_attn.{it}_proj": (192 if it in "kv" else 576, 576) for it in "qkvo"}
    layer |= {"mlp.gate_proj": (1536, 576), "mlp.up_proj": (1536, 576)}
    layer |= {"mlp.down_proj": (576, 1536)}
    return {f"model.layers.{at}.{name}": it for at in range(30) for name, it in layer.items()}


def flan_t5_base() -> Shapes:
    attention = dict.fromkeys("qkvo", (768, 768))
    dense = {"wi_0": (2048, 768), "wi_1": (2048, 768), "wo": (768, 2048)}
    sublayers = [
        ("encoder", "0.SelfAttention", attention),
        ("encoder", "1.DenseReluDense", dense),
        ("decoder", "0.SelfAttention", attention),
        ("decoder", "1.EncDecAttention", attention),
        ("decoder", "2.DenseReluDense", dense),
    ]
    return {
        f"{stack}.block.{at}.layer.{sublayer}.{name}": shape
        for stack, sublayer, layers in sublayers
        for at in range(12)
        for name, shape in layers.items()
    }


SHAPES = {"llama-batch": smollm2, "t5-batch": flan_t5_base}


def write_adapter(folder: Path, shapes: Shapes) -> None:
    rng = random.Random(folder.name)
    longest = RANK * max(map(max, shapes.values()))
    noise = array.array("f", (rng.gauss(0, 0.01) for _ in range(longest))).tobytes()
    header, data = {}, bytearray()
    for module, (outputs, inputs) in shapes.items():
        for name, shape in [("lora_A", (RANK, inputs)), ("lora_B", (outputs, RANK))]:
            start = len(data)
            data += noise[: 4 * shape[0] * shape[1]]
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
            header[f"base_model.model.{module}.{name}.weight"] = entry
    folder.mkdir()
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def throughput(server: Watched, requests: list[Request], concurrency: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        answers = list(pool.map(lambda request: details(server, request), requests))
    return float(sum(it["generated_tokens"] for it in answers) / (time.perf_counter() - began))


def measure(name: str, precision: str, options: argparse.Namespace) -> Speeds:
    """Output tokens a second in each round: on the base alone, and with the adapters."""
    workload, settings = (
        workloads()[name],
        Settings(options.binary, options.threads, flags=(NO_DRAFTS,)),
    )
    plain = workload.requests[: options.requests]
    mixed = [
        request | {"parameters": request["parameters"] | {"adapter_id": str(index % ADAPTERS)}}
        for index, request in enumerate(plain)
    ]
    with tempfile.TemporaryDirectory() as folder:
        for index in range(ADAPTERS):
            write_adapter(Path(folder, str(index)), SHAPES[name]())
        listed = ",".join(f"{index}={folder}/{index}" for index in range(ADAPTERS))
        with (
            serve(workload.model, precision, settings) as base,
            serve(workload.model, precision, settings, "--lora-adapters", listed) as adapted,
        ):
            # This brings each adapter into its slot.
            for request in mixed[:ADAPTERS]:
                brief = request["parameters"] | {"min_new_tokens": 1, "max_new_tokens": 1}
                details(adapted, {"inputs": "a", "parameters": brief})
            turns = {"base": (base, plain), "adapters": (adapted, mixed)}

            def speed(turn: str) -> float:
                return throughput(*turns[turn], workload.concurrency)

            return alternate(name, [*turns], speed, options.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS["plimsoll"], default=["float32", "int8"]
    )
    parser.add_argument("--rounds", type=positive, default=3, help="(default: 3)")
    parser.add_argument("--requests", type=positive, help="(default: all of the workload's)")
    options = parser.parse_args()
    rows = [["Workload", "Precision", "Base, tokens/s", "Eight adapters", "Kept"]]
    shares = []
    for name in options.workloads:
        for precision in options.precisions:
            rounds = measure(name, precision, options)
            shares.append(ratio(rounds, "adapters", ["base"]))
            speeds = [f"{statistics.median(each):.0f}" for each in rounds.values()]
            rows.append([name, precision, *speeds, f"{shares[-1]:.0%}"])
    print(f"{machine()}, {options.threads} threads\n\n{markdown(rows)}")
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
