#!/usr/bin/env python3
"""Time Plimsoll beside other engines, and print a Markdown table.

Shared machines drift, so engines take turns within each round, and a ratio is the median of the
rounds' ratios. Engines stay loaded, and idle, between their turns.
"""

import argparse
import os
import platform
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from common import HERE, Workload, cpu_info, new_tokens, workloads
from engines import ENGINES, Failure, Settings, start

DEFAULT_ENGINES = ["plimsoll:int8", "openvino:int8", "openvino:float16"]

# Output tokens a second, for each engine and round.
Speeds = dict[str, list[float]]


def measure(workload: Workload, names: list[str], rounds: int, settings: Settings) -> Speeds:
    expected = sum(map(new_tokens, workload.requests))
    speeds: Speeds = {name: [] for name in names}
    with ExitStack() as stack:
        engines = {}
        for name in names:
            print(f"{workload.name}: loading {name}", file=sys.stderr)
            engines[name] = stack.enter_context(start(name, workload, settings))
            engines[name](workload.requests[:1])
        for turn in range(rounds):
            for name in names[::-1] if turn % 2 else names:
                began = time.perf_counter()
                tokens = engines[name](workload.requests)
                speeds[name].append(tokens / (time.perf_counter() - began))
                if tokens != expected:
                    raise Failure(f"{name} generated {tokens} tokens, not {expected}")
                print(f"{workload.name}: {name} {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    return speeds


def table(results: dict[str, Speeds], names: list[str]) -> str:
    peers = [name for name in names if not name.startswith("plimsoll:")]

    def ratio(speeds: Speeds, name: str) -> float:
        best = max((speeds[peer] for peer in peers), key=statistics.median)
        return statistics.median(a / b for a, b in zip(speeds[name], best, strict=True))

    rows = [["Output tokens/s", *results], ["---", *["---:"] * len(results)]]
    for name in names:
        rows.append([name, *(f"{statistics.median(s[name]):.1f}" for s in results.values())])
    for name in names:
        if peers and name not in peers:
            ratios = (f"**{ratio(speeds, name):.2f}**" for speeds in results.values())
            rows.append([f"**{name} / best peer**", *ratios])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_options(known: list[str]) -> argparse.Namespace:
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=known, default=known)
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=DEFAULT_ENGINES,
        metavar="ENGINE",
        help=f"any of {', '.join(ENGINES)} (default: {' '.join(DEFAULT_ENGINES)})",
    )
    parser.add_argument("--rounds", type=positive, default=3, help="(default: 3)")
    parser.add_argument("--threads", type=positive, default=cpus, help="(default: every CPU)")
    parser.add_argument(
        "--binary",
        type=Path,
        default=HERE.parent / "target/release/plimsoll",
        help="(default: target/release/plimsoll)",
    )
    parser.add_argument(
        "--batch-size", type=positive, default=8, help="of peers with static batches (default: 8)"
    )
    parser.add_argument(
        "--openvino-config", default="{}", metavar="JSON", help="properties that override ours"
    )
    return parser.parse_args()


def main() -> None:
    known = workloads()
    options = parse_options(list(known))
    names = list(dict.fromkeys(options.engines))
    settings = Settings(
        options.binary, options.threads, options.batch_size, options.openvino_config
    )
    results = {}
    try:
        for workload in options.workloads:
            results[workload] = measure(known[workload], names, options.rounds, settings)
    except Failure as failure:
        sys.exit(str(failure))
    finally:
        if results:
            cpu = cpu_info("model name") or platform.machine()
            print(f"{cpu}; threads: {options.threads}; rounds: {options.rounds}; medians.\n")
            print(table(results, names))


if __name__ == "__main__":
    main()
