#!/usr/bin/env python3
"""Measure everything in docs/performance.md, and rewrite its figures and the README's chart."""

import argparse
import re
import statistics
import subprocess
import sys
from collections.abc import Callable

import chart
import footprint
import run
from common import HERE, ROOT, machine, markdown, workloads
from engines import Settings, label
from watched import RELEASE, Failure

PAGE = ROOT / "docs/performance.md"
RIVALS = ["plimsoll:int8", "plimsoll:bfloat16", "openvino:int8", "openvino:float16"]
# These are far behind and take most of the time, so they get one round.
OTHERS = ["ctranslate2:int8", "transformers:float32"]


def speed(rounds: int, settings: Settings) -> str:
    results = {
        name: run.measure(workload, RIVALS + OTHERS, rounds, settings, once=OTHERS)
        for name, workload in workloads().items()
    }
    shown = ["plimsoll:int8", "openvino:int8", "openvino:float16", *OTHERS]
    panels = {
        f"{name}: {result.workload.model}": {
            label(engine): statistics.median(result.speeds[engine]) for engine in shown
        }
        for name, result in results.items()
    }
    title = f"Output tokens a second. {machine()}, {settings.threads} threads."
    (ROOT / "docs/speed.svg").write_text(chart.draw(title, panels))
    return run.table(list(results.values()))


def kernels(rounds: int, settings: Settings) -> str:
    """int4, and the kernels of older processors."""
    names = ["plimsoll:int8", "plimsoll:int4", "plimsoll:int8:avx512", "plimsoll:int8:avx2"]
    chosen = [workloads()[name] for name in ("t5-single", "t5-batch", "llama-single")]
    results = [run.measure(workload, names, rounds, settings) for workload in chosen]
    return markdown(run.speed_rows(results))


def start(rounds: int, settings: Settings) -> str:
    single = [workload for workload in workloads().values() if workload.concurrency == 1]
    return footprint.start_and_memory(single, rounds, settings)


def length(_: int, settings: Settings) -> str:
    """BART's prompts are already near its limit."""
    return footprint.longer_prompts([workloads()[f"{n}-single"] for n in ("t5", "llama")], settings)


def quality(_: int, __: Settings) -> str:
    command = "cargo test --workspace --locked --test quality -- --include-ignored --nocapture"
    output = subprocess.check_output([*command.split(), "--test-threads=1"], cwd=ROOT, text=True)
    rows = [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", output, re.M)]
    precisions = ["bfloat16", "int8", "int4", "E4M3 cache", "E5M2 cache"]
    return markdown([["Mean KL; same top token", "Positions", *precisions], *rows])


def script(name: str) -> Callable[[int, Settings], str]:
    def table(_: int, settings: Settings) -> str:
        command = [sys.executable, str(HERE / name), f"--binary={settings.binary}"]
        command.append(f"--threads={settings.threads}")
        return "\n".join(re.findall(r"^\|.*", subprocess.check_output(command, text=True), re.M))

    return table


SECTIONS: dict[str, Callable[[int, Settings], str]] = {
    "speed": speed,
    "kernels": kernels,
    "start": start,
    "length": length,
    "encoders": script("encoders.py"),
    "formats": script("formats.py"),
    "speculation": script("speculation.py"),
    "edge": script("edge.py"),
    "quality": quality,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=[*SECTIONS])
    parser.add_argument("--rounds", type=run.positive, default=3, help="(default: 3)")
    run.add_common_options(parser)
    options = parser.parse_args()
    if options.binary == RELEASE:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    settings = Settings(options.binary, options.threads)
    for name in options.only:
        figures = SECTIONS[name](options.rounds, settings)
        print(figures, end="\n\n", flush=True)
        opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        before, _, rest = PAGE.read_text().partition(opening)
        note = f"{machine()}, {settings.threads} threads."
        PAGE.write_text(f"{before}{opening}{figures}\n\n{note}\n{rest[rest.index(closing) :]}")


if __name__ == "__main__":
    try:
        main()
    except (Failure, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
