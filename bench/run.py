#!/usr/bin/env python3
"""Time Plimsoll beside other engines, and print a Markdown table.

Shared machines drift, so engines take turns within each round, and a ratio is the median of the
rounds' ratios. Engines stay loaded, and idle, between their turns.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import roofline
from common import Workload, machine, markdown, new_tokens, workloads
from engines import ENGINES, Settings, label, start
from watched import RELEASE, Failure

DEFAULT_ENGINES = ["plimsoll:int8", "openvino:int8", "openvino:float16"]


@dataclass(frozen=True)
class Result:
    workload: Workload
    # Output tokens a second, for each engine and round.
    speeds: dict[str, list[float]]
    ceilings: list[roofline.Ceilings]

    def ratio(self, name: str, peers: list[str]) -> float:
        """To the fastest of `peers`, over the rounds that both ran."""
        best = max((self.speeds[peer] for peer in peers), key=median)
        return median(a / b for a, b in zip(self.speeds[name], best, strict=False))

    def limits(self, name: str) -> list[float]:
        return [roofline.limit(self.workload, name.split(":")[1], c) for c in self.ceilings]

    def share(self, name: str) -> float:
        return median(a / b for a, b in zip(self.speeds[name], self.limits(name), strict=True))


def measure(
    workload: Workload, names: list[str], rounds: int, settings: Settings, once: Sequence[str] = ()
) -> Result:
    expected = sum(map(new_tokens, workload.requests))
    result = Result(workload, {name: [] for name in names}, [])
    with ExitStack() as stack:
        engines = {}
        for name in names:
            print(f"{workload.name}: loading {name}", file=sys.stderr)
            engines[name] = stack.enter_context(start(name, workload, settings))
            engines[name].answer(workload.requests[:1])
        for turn in range(rounds):
            result.ceilings.append(roofline.ceilings(settings.threads))
            for name in names[::-1] if turn % 2 else names:
                if turn > 0 and name in once:
                    continue
                began = time.perf_counter()
                tokens = engines[name].answer(workload.requests)
                result.speeds[name].append(speed := tokens / (time.perf_counter() - began))
                if tokens != expected:
                    raise Failure(f"{name} generated {tokens} tokens, not {expected}")
                print(f"{workload.name}: {name} {speed:.1f} tokens/s", file=sys.stderr)
    return result


def speed_rows(results: list[Result]) -> list[list[str]]:
    head = ["Output tokens/s", *(result.workload.name for result in results)]
    names = results[0].speeds
    return [head, *([label(n), *(f"{median(r.speeds[n]):.1f}" for r in results)] for n in names)]


def comparisons(name: str, names: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Quantized weights meet each peer at its best, and 16-bit weights meet 16-bit weights."""
    for engine in dict.fromkeys(peer.split(":")[0] for peer in names):
        peers = [peer for peer in names if peer.startswith(f"{engine}:")]
        if name.endswith("16"):
            peers = [peer for peer in peers if peer.endswith("16")]
        if peers and engine != "plimsoll":
            yield label(peers[0]) if len(peers) == 1 else f"{label(engine)}'s best", peers


def table(results: list[Result]) -> str:
    rows, names = speed_rows(results), list(results[0].speeds)
    for name in (name for name in names if name.startswith("plimsoll:")):
        for rival, peers in comparisons(name, names):
            ratios = (f"**{result.ratio(name, peers):.2f}**" for result in results)
            rows.append([f"**{label(name)} over {rival}**", *ratios])
        shares = (f"{r.share(name):.0%} of {median(r.limits(name)):.0f}" for r in results)
        rows.append([f"{label(name)}, of its roofline", *shares])
    ceilings = [each for result in results for each in result.ceilings]
    spans = {key: sorted(each[key] / 1e9 for each in ceilings) for key in ceilings[0]}
    read = spans.pop("bytes")
    rates = ", ".join(f"{median(values):.0f} ({key})" for key, values in spans.items())
    note = (
        f"Ceilings: {read[0]:.0f} to {read[-1]:.0f} GB/s; {rates} billion multiply-adds a second."
    )
    return f"{markdown(rows)}\n\n{note}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    cpus = len(os.sched_getaffinity(0))
    parser.add_argument("--threads", type=positive, default=cpus, help="(default: every CPU)")
    parser.add_argument(
        "--binary", type=Path, default=RELEASE, help="(default: target/release/plimsoll)"
    )


def parse_options(known: list[str]) -> argparse.Namespace:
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
    add_common_options(parser)
    parser.add_argument("--rounds", type=positive, default=3, help="(default: 3)")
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
    results = []
    try:
        for workload in options.workloads:
            results.append(measure(known[workload], names, options.rounds, settings))
    except Failure as failure:
        sys.exit(str(failure))
    finally:
        if results:
            print(f"{machine()}; threads: {options.threads}; rounds: {options.rounds}; medians.\n")
            print(table(results))


if __name__ == "__main__":
    main()
