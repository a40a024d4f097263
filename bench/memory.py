"""Compare each model's plan with its peak of resident memory, measured from outside.

Prints the table of docs/memory.md, and fails if a peak passes its plan, or a plan is more than
5% and 100 MiB above its peak. It needs only the standard library.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import heaviest
from watched import MIB, RELEASE, Failure, Watched, peak, resident

MODELS = [
    "google-t5/t5-small",
    "google/flan-t5-small",
    "google/flan-t5-base",
    "facebook/bart-large-cnn",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
PRECISIONS = {
    "float32": ["--dtype", "float32"],
    "bfloat16": ["--dtype", "bfloat16"],
    "int8": ["--quantize", "int8"],
    "int4": ["--quantize", "int4"],
}


@dataclass(frozen=True)
class Measured:
    planned: int
    ready: int
    peak: int

    @property
    def holds(self) -> bool:
        return self.peak <= self.planned

    @property
    def is_tight(self) -> bool:
        return self.planned - self.peak <= max(self.peak // 20, 100 * MIB)


def measure(server: Watched) -> Measured:
    ready = resident(server.process.pid)
    heaviest.apply(server)
    return Measured(server.planned, ready, peak(server.process.pid))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="MODEL")
    parser.add_argument("--precisions", nargs="+", default=[*PRECISIONS], choices=PRECISIONS)
    parser.add_argument("flags", nargs="*", help="for `plimsoll serve`, after --")
    arguments = parser.parse_args()
    print("| Model | Precision | Planned, MiB | When ready | Peak | Plan less peak |")
    print("|---|---|--:|--:|--:|--:|")
    broken = False
    for model in arguments.models:
        for precision in arguments.precisions:
            flags = ["--model", model, *PRECISIONS[precision], *arguments.flags]
            with Watched(arguments.binary, flags) as server:
                result = measure(server)
            sizes = [result.planned, result.ready, result.peak, result.planned - result.peak]
            cells = [Path(model).name, precision, *(f"{size / MIB:,.0f}" for size in sizes)]
            print("|", " | ".join(cells), "|", flush=True)
            broken |= not (result.holds and result.is_tight)
    return int(broken)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"error: {failure}")
