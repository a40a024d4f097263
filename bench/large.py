#!/usr/bin/env python3
"""Time a 3B Llama in int8 and a 7B in 4 bits beside llama.cpp, on random weights."""

import argparse
import random
import subprocess
import sys
from dataclasses import dataclass, replace

import run
from common import HERE, Workload, asking, markdown
from engines import Settings, peers_python
from random_models import MODELS, Llama, word
from rounds import ratio_cell
from watched import Failure


@dataclass(frozen=True)
class Load:
    """Requests that are all sent at once."""

    requests: int
    input_tokens: int
    output_tokens: int


LOADS = {"single": Load(1, 8, 24), "batch": Load(16, 8, 12), "prompt": Load(1, 4096, 1)}
NAMES = [f"{model}-{load}" for model in MODELS for load in LOADS]
# Without these, the cache would take all the memory that llama.cpp has not taken yet.
LIMITS = ("--max-total-tokens=4352", "--max-batch-total-tokens=8192", "--max-batch-size=16")


def workload(name: str) -> Workload:
    size, kind = name.split("-")
    model, load, draw = MODELS[size], LOADS[kind], random.Random(0)
    texts = [
        " ".join(word(draw.randrange(1, model.vocabulary)) for _ in range(load.input_tokens))
        for _ in range(load.requests)
    ]
    requests = [asking(text, load.output_tokens) for text in texts]
    tokens = load.requests * load.input_tokens
    return Workload(name, str(model.folder), load.requests, tokens, requests)


def written(name: str) -> Llama:
    """The workload's model, once it is on the disk."""
    model = MODELS[name.split("-")[0]]
    if not model.folder.exists():
        print(f"Writing {model.folder}", file=sys.stderr)
        subprocess.run([peers_python(), HERE / "random_models.py", model.name], check=True)
    return model


def measure(name: str, rounds: int, settings: Settings) -> run.Result:
    names = [f"{engine}:{written(name).precision}" for engine in ("plimsoll", "llama.cpp")]
    return run.measure(workload(name), names, rounds, replace(settings, flags=LIMITS))


def table(names: list[str], rounds: int, prompt_rounds: int, settings: Settings) -> str:
    head = ["Tokens/s", "Plimsoll", "llama.cpp", "Over llama.cpp", "Plimsoll, of its roofline"]
    rows = [head]
    for name in names:
        result = measure(name, prompt_rounds if name.endswith("prompt") else rounds, settings)
        ours, theirs = result.speeds
        cells = [result.cell(ours), result.cell(theirs), ratio_cell(result.speeds, ours, [theirs])]
        rows.append([f"{name}, {ours.split(':')[1]}", *cells, result.roofline_cell(ours)])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=run.positive, default=3, help="(default: 3)")
    parser.add_argument(
        "--prompt-rounds", type=run.positive, default=1, help="for long prompts (default: 1)"
    )
    run.add_common_options(parser)
    run.add_isa_option(parser)
    options = parser.parse_args()
    settings = Settings(options.binary, options.threads, isa=options.isa)
    print(table(options.workloads, options.rounds, options.prompt_rounds, settings))


if __name__ == "__main__":
    try:
        main()
    except (Failure, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
