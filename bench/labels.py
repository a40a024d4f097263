#!/usr/bin/env python3
"""Time ten labels against one, on a prompt of 500 tokens, and the Python API against `batch`."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import run
from common import ROOT, markdown
from watched import Watched

sys.path.insert(0, str(ROOT / "python"))
import plimsoll_server  # noqa: E402

GENERATORS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-base"]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = [
    "sport",
    "business",
    "science and technology",
    "world politics",
    "the arts",
    "health",
    "travel",
    "food and drink",
    "education",
    "crime",
]
WORDS = ["the", "market", "team", "said", "new", "city", "year", "people", "water", "after"]
MOST_FOR_LABELS, MOST_FOR_PYTHON = 1.5, 1.05


def text(words: int) -> str:
    """Each is new, so that no prefix is cached."""
    return " ".join(random.choices(WORDS, k=words))


def medians(rounds: int, *works: Callable[[], object]) -> list[float]:
    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    times = [[seconds(work) for work in works] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def labels(binary: Path, model: str, threads: int, rounds: int) -> list[float]:
    """One label costs what generating its two tokens does."""
    with Watched(
        binary, ["--model", model, "--quantize", "int8", "--threads", str(threads)]
    ) as server:

        def ask(**parameters: object) -> None:
            status, answer = server.ask(
                "/generate", {"inputs": text(500), "parameters": parameters}
            )
            assert status == 200, answer

        return medians(5 * rounds, lambda: ask(max_new_tokens=2), lambda: ask(choices=LABELS))


def python(binary: Path, threads: int, rounds: int) -> list[float]:
    """Both load the model. Short texts for a small embedder leave Python the largest share."""
    texts = [text(20) for _ in range(4000)]
    setattr(plimsoll_server.child, "binary", lambda: binary)  # noqa: B010
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        source.write_text("".join(json.dumps(it) + "\n" for it in texts))
        flags = [
            f"--model={EMBEDDER}",
            "--quantize=int8",
            f"--threads={threads}",
            "--log-level=warn",
        ]
        command = [
            str(binary),
            "batch",
            *flags,
            f"--input={source}",
            f"--output={folder}/e.npy",
            "--overwrite",
        ]

        def embed() -> None:
            with plimsoll_server.Model(EMBEDDER, quantize="int8", threads=threads) as model:
                model.embed(texts)

        return medians(rounds, lambda: subprocess.run(command, check=True), embed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=run.positive, default=3, help="(default: 3)")
    run.add_common_options(parser)
    options = parser.parse_args()
    common = (options.threads, options.rounds)
    results = [
        (f"Ten labels against one, `{it}`", labels(options.binary, it, *common), MOST_FOR_LABELS)
        for it in GENERATORS
    ]
    results += [
        (
            "4,000 vectors from Python against `batch`",
            python(options.binary, *common),
            MOST_FOR_PYTHON,
        )
    ]
    rows = [
        [name, f"{cost:.3f}", f"{base:.3f}", f"{cost / base:.2f}"]
        for name, (base, cost), _ in results
    ]
    print(markdown([["int8", "Seconds", "Against", "Ratio"], *rows]))
    sys.exit(any(cost / base > most for _, (base, cost), most in results))


if __name__ == "__main__":
    main()
