#!/usr/bin/env python3
"""Compare the speed that `plimsoll plan` estimates for each workload with the speed measured."""

import argparse
import json
import subprocess
import sys
import time
from statistics import mean

from common import Workload, machine, markdown, new_tokens, workloads
from engines import Settings, start
from run import add_common_options, positive

AIM = 0.3


def estimate(workload: Workload, precision: str, settings: Settings) -> float:
    """Output tokens a second, for as many users as the workload has, with its mean request."""
    output = round(mean(map(new_tokens, workload.requests)))
    beams = workload.requests[0]["parameters"].get("num_beams", 1)
    flags = {
        "--model": workload.model,
        "--quantize" if precision.startswith("int") else "--dtype": precision,
        "--threads": settings.threads,
        "--parameters": json.dumps({"num_beams": beams}),
        "--users": workload.concurrency,
        "--context": round(workload.input_tokens / len(workload.requests)) + output,
        "--output-tokens": output,
    }
    command = [str(settings.binary), "plan", "--json", *(f"{k}={v}" for k, v in flags.items())]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return float(plan["workload"]["estimated_tokens_per_second"])


def compare(
    workload: Workload, precision: str, settings: Settings, rounds: int
) -> tuple[list[float], list[float]]:
    """Each round's estimate and measurement. They alternate, since `plan` times the memory."""
    estimates, speeds = [], []
    with start(f"plimsoll:{precision}", workload, settings) as engine:
        engine.answer(workload.requests[:1])
        for _ in range(rounds):
            estimates.append(estimate(workload, precision, settings))
            began = time.perf_counter()
            speeds.append(engine.answer(workload.requests) / (time.perf_counter() - began))
    return estimates, speeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    parser.add_argument("--precisions", nargs="+", default=["int8", "bfloat16"])
    parser.add_argument("--rounds", type=positive, default=4, help="(default: 4)")
    options = parser.parse_args()
    settings = Settings(options.binary, options.threads)
    rows = [["Output tokens/s", "Estimated", "Measured", "Slowest round", "Error"]]
    errors = []
    for precision in options.precisions:
        for workload in workloads().values():
            estimates, speeds = compare(workload, precision, settings, options.rounds)
            # A neighbour on the machine can only slow a round, so the fastest counts.
            errors.append(max(estimates) / max(speeds) - 1)
            cells = [f"{it:.0f}" for it in [max(estimates), max(speeds), min(speeds)]]
            rows.append([f"{workload.name}, {precision}", *cells, f"{errors[-1]:+.0%}"])
    print(f"{markdown(rows)}\n\n{machine()}, {options.threads} threads.")
    return int(max(map(abs, errors)) > AIM)


if __name__ == "__main__":
    sys.exit(main())
