#!/usr/bin/env python3
"""Time Plimsoll's generation beside other engines, and print Markdown tables.

Engines stay loaded, and idle, between their turns.
"""

import argparse
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import fidelity
import roofline
from common import Request, Workload, has_bfloat16, machine, markdown, new_tokens, workloads
from engines import ENGINES, HELD, Engine, Settings, Stopped, label, start
from rounds import Speeds, alternate, ratio_cell
from watched import RELEASE, Failure

WARM_UP_TOKENS, WARM_UP_CHARACTERS = 8, 500
# A peer's first turn is stopped once it has taken this many times as long as a rival's, and at
# least these seconds.
HOPELESS, PATIENCE_SECONDS = 2.5, 20


@dataclass
class Result:
    workload: Workload
    # Tokens a second. That of a peer which was stopped is more than it could have reached.
    speeds: Speeds = field(default_factory=dict)
    stopped: set[str] = field(default_factory=set)
    ceilings: list[roofline.Ceilings] = field(default_factory=list)

    def cell(self, name: str) -> str:
        if name not in self.speeds:
            return ""
        return f"{'under ' * (name in self.stopped)}{median(self.speeds[name]):.1f}"

    def roofline_cell(self, name: str) -> str:
        limits = [roofline.limit(self.workload, name.split(":")[1], it) for it in self.ceilings]
        share = median(own / limit for own, limit in zip(self.speeds[name], limits, strict=True))
        return f"{share:.0%} of {median(limits):.0f}"


def is_ours(name: str) -> bool:
    return name.startswith("plimsoll:")


def usual_engines(isa: str) -> list[str]:
    """Where the processor multiplies in bfloat16, a peer may be fastest in that."""
    if has_bfloat16(isa):
        peers = ["openvino:int8", "openvino:float16", "llama.cpp:int8", "llama.cpp:bfloat16"]
        return ["plimsoll:int8", "plimsoll:bfloat16", *peers, "ctranslate2:int8"]
    return ["plimsoll:int8", "openvino:int8", "llama.cpp:int8", "ctranslate2:int8"]


def able(names: Sequence[str], model: str) -> list[str]:
    """llama.cpp is driven only for Llamas."""
    return [name for name in names if "SmolLM" in model or not name.startswith("llama.cpp:")]


def rivals(name: str, names: Sequence[str]) -> list[str]:
    """Quantized weights meet every peer, and the others meet weights of as many bits."""
    precision = name.split(":")[1]
    bits = "" if precision.startswith("int") else precision[-2:]
    return [peer for peer in names if not is_ours(peer) and peer.endswith(bits)]


def warm_up(request: Request) -> Request:
    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], WARM_UP_TOKENS)
    text = request["inputs"][:WARM_UP_CHARACTERS]
    return {"inputs": text, "parameters": request["parameters"] | lengths}


def timed(engine: Engine, workload: Workload, limit: float | None) -> float | None:
    """Seconds, or nothing if its process was ended at the limit."""
    timer = threading.Timer(limit or 0, os.kill, [engine.process, signal.SIGKILL])
    began = time.perf_counter()
    if limit:
        timer.start()
    try:
        tokens = engine.answer(workload.requests)
    except Stopped:
        if not limit or time.perf_counter() - began < limit:
            raise
        return None
    finally:
        timer.cancel()
    if tokens != (expected := sum(map(new_tokens, workload.requests))):
        raise Failure(f"an engine generated {tokens} tokens for {workload.name}, not {expected}")
    return time.perf_counter() - began


def measure(
    workload: Workload,
    names: list[str],
    rounds: int,
    settings: Settings,
    loaded: Mapping[str, Engine] | None = None,
) -> Result:
    """It starts the engines that are not already `loaded`."""
    result, first = Result(workload), dict[str, float]()
    groups = [rivals(name, names) for name in names if is_ours(name)]

    def limit(name: str) -> float | None:
        own = [[first[it] for it in group if it in first] for group in groups if name in group]
        if name in first or not own or not all(own):
            return None
        return max(PATIENCE_SECONDS, HOPELESS * max(map(min, own)))

    def speed(name: str) -> float:
        allowed = limit(name)
        seconds = timed(engines[name], workload, allowed)
        if seconds is None:
            assert allowed
            result.stopped.add(name)
            seconds = allowed
        first.setdefault(name, seconds)
        return workload.counted_tokens / seconds

    def probe() -> None:
        result.ceilings.append(roofline.ceilings(settings.threads))

    with ExitStack() as stack:
        engines = dict(loaded or {})
        for name in names:
            if name not in engines:
                print(f"{workload.name}: loading {name}", file=sys.stderr)
                engines[name] = stack.enter_context(start(name, workload, settings))
            engines[name].answer([warm_up(workload.requests[0])])
        result.speeds = alternate(workload.name, names, speed, rounds, groups, probe)
    return result


def speed_rows(results: list[Result], unit: str = "Output tokens/s") -> list[list[str]]:
    names = dict.fromkeys(name for result in results for name in result.speeds)
    rows = [[label(name), *(result.cell(name) for result in results)] for name in names]
    return [[unit, *(result.workload.name for result in results)], *rows]


def ceilings_note(results: list[Result]) -> str:
    ceilings = [each for result in results for each in result.ceilings]
    spans = {key: sorted(each[key] / 1e9 for each in ceilings) for key in ceilings[0]}
    read = spans.pop("bytes")
    rates = ", ".join(f"{median(values):.0f} ({key})" for key, values in spans.items())
    return (
        f"Ceilings: {read[0]:.0f} to {read[-1]:.0f} GB/s; {rates} billion multiply-adds a second."
    )


def table(results: list[Result]) -> str:
    rows = speed_rows(results)
    for name in filter(is_ours, results[0].speeds):
        ratios = [ratio_cell(it.speeds, name, rivals(name, [*it.speeds])) for it in results]
        if any(ratios):
            peer = "peer" if ":int" in name else "of as many bits"
            rows.append([f"**{label(name)} over the fastest {peer}**", *ratios])
        rows.append([f"{label(name)}, of its roofline", *(r.roofline_cell(name) for r in results)])
    return f"{markdown(rows)}\n\n{ceilings_note(results)}"


def compare(
    chosen: list[Workload], names: list[str], rounds: int, settings: Settings
) -> tuple[list[Result], str]:
    """Time the engines whose answers are sound. It also gives the tables."""
    models = dict.fromkeys(workload.model for workload in chosen)
    judged = {model: fidelity.judge(able(names, model), model, settings) for model in models}
    results = []
    for workload in chosen:
        shares = judged[workload.model]
        sound = [name for name, share in shares.items() if not fidelity.is_ruined(name, share)]
        results.append(measure(workload, sound, rounds, settings))
    return results, f"{table(results)}\n\n{fidelity.table(judged)}"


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


def add_isa_option(parser: argparse.ArgumentParser) -> None:
    meaning = "hold every engine to this instruction set, which has no VNNI"
    parser.add_argument("--isa", choices=HELD, default="", help=meaning)


def parse_options(known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=known, default=known)
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        metavar="ENGINE",
        help=f"any of {', '.join(ENGINES)} (default: {' '.join(usual_engines(''))})",
    )
    add_common_options(parser)
    add_isa_option(parser)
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
    names = list(dict.fromkeys(options.engines or usual_engines(options.isa)))
    settings = Settings(
        options.binary,
        options.threads,
        options.batch_size,
        options.openvino_config,
        isa=options.isa,
    )
    tables = compare([known[name] for name in options.workloads], names, options.rounds, settings)
    print(f"{machine()}; threads: {options.threads}; rounds: {options.rounds}.\n\n{tables[1]}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
