#!/usr/bin/env python3
"""Time a 3B Llama in int8 and a 7B in 4 bits beside llama.cpp, on random weights."""

import argparse
import random
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import run
from common import HERE, Workload, asking, markdown
from engines import Settings, peers_python, start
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


def written(size: str) -> Llama:
    """The model, once it is on the disk."""
    if not MODELS[size].folder.exists():
        print(f"Writing {MODELS[size].folder}", file=sys.stderr)
        subprocess.run([peers_python(), HERE / "random_models.py", size], check=True)
    return MODELS[size]


def rows(size: str, rounds: dict[str, int], settings: Settings) -> Iterator[list[str]]:
    """For each workload in `rounds`. One server takes them all, since it is slow to load."""
    precision = written(size).precision
    ours, theirs = f"plimsoll:{precision}", f"llama.cpp:{precision}"
    with start(ours, workload(f"{size}-batch"), replace(settings, flags=LIMITS)) as engine:
        for name, count in rounds.items():
            result = run.measure(workload(name), [ours, theirs], count, settings, {ours: engine})
            ratio = ratio_cell(result.speeds, ours, [theirs])
            cells = [result.cell(ours), result.cell(theirs), ratio, result.roofline_cell(ours)]
            yield [f"{name}, {precision}", *cells]


def table(names: list[str], rounds: int, prompt_rounds: int, settings: Settings) -> str:
    found = [["Tokens/s", "Plimsoll", "llama.cpp", "Over llama.cpp", "Plimsoll, of its roofline"]]
    for size in MODELS:
        own = [name for name in names if name.startswith(size)]
        if counts := {name: prompt_rounds if name.endswith("prompt") else rounds for name in own}:
            found += rows(size, counts, settings)
    return markdown(found)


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
