#!/usr/bin/env python3
"""Measure everything in docs/performance.md, and rewrite it, the chart and the README's figures."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import chart
import encoders
import footprint
import large
import pages
import run
from common import HERE, ROOT, cpu_info, isa_without_vnni, machine, markdown, workloads
from engines import Settings, label, peers_python
from watched import RELEASE, Failure

PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
# From the rounds that were asked for, to the figures.
Section = Callable[[int, Settings], str]
# A script's flag for them.
ROUNDS = "--rounds={rounds}"
# These take --other-rounds, so that the whole report stays short.
MINOR = ["media", "adapters", "formats"]


class Missed(Failure):
    """A script failed, though it may have printed its table first."""

    def __init__(self, script: str, figures: str) -> None:
        super().__init__(f"{script} failed, or missed its target")
        self.figures = figures


def generation(rounds: int, settings: Settings) -> tuple[list[run.Result], str]:
    return run.compare([*workloads().values()], run.usual_engines(settings.isa), rounds, settings)


def speed(rounds: int, settings: Settings) -> str:
    results, tables = generation(rounds, settings)
    panels = {
        f"{result.workload.name}: {result.workload.model}": {
            label(name): statistics.median(speeds)
            for name, speeds in result.speeds.items()
            if name != "plimsoll:bfloat16" and name not in result.stopped
        }
        for result in results
    }
    title = f"Output tokens a second. {machine()}, {settings.threads} threads."
    (ROOT / "docs/speed.svg").write_text(chart.draw(title, panels))
    return tables


def without_vnni(section: Section) -> Section:
    def held(rounds: int, settings: Settings) -> str:
        if not (isa := isa_without_vnni()):
            return "This processor is not an x86 with AVX2."
        return f"{section(rounds, replace(settings, isa=isa))}\n\nEvery engine is held to `{isa}`."

    return held


def encoding(rounds: int, settings: Settings) -> str:
    precisions = encoders.reported_precisions(settings.isa)
    return encoders.table([*encoders.MODELS], precisions, rounds, settings)


def kernels(_: int, settings: Settings) -> str:
    names = ["plimsoll:int8", "plimsoll:int4"]
    names += ["plimsoll:int8:avx2"] * bool(isa_without_vnni())
    chosen = [workloads()[name] for name in ("t5-single", "llama-single", "llama-batch")]
    return markdown(run.speed_rows([run.measure(each, names, 1, settings) for each in chosen]))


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
    precisions = ["bfloat16", "int8", "int8 without VNNI", "int4", "E4M3 cache", "E5M2 cache"]
    return markdown([["Mean KL; same top token", "Positions", *precisions], *rows])


def script(name: str, *flags: str, needs_packages: bool = False) -> Section:
    """The tables that it prints. The peers' Python has NumPy and the like."""

    def tables(rounds: int, settings: Settings) -> str:
        python = str(peers_python()) if needs_packages else sys.executable
        command = [python, str(HERE / name), f"--binary={settings.binary}"]
        command += [f"--threads={settings.threads}", *(it.format(rounds=rounds) for it in flags)]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        found = re.findall(r"(?:^\|.*\n)+", result.stdout, re.M)
        figures = "\n".join(found).rstrip()
        if figures and ROUNDS in flags:
            figures += f"\n\nRounds: {rounds}."
        if result.returncode != 0:
            raise Missed(name, figures)
        return figures

    return tables


# Those of the README's headline come first.
SECTIONS: dict[str, Section] = {
    "speed": speed,
    "encoders": encoding,
    "no-vnni": without_vnni(lambda rounds, settings: generation(rounds, settings)[1]),
    "no-vnni-encoders": without_vnni(encoding),
    "large": lambda rounds, settings: large.table(large.NAMES, rounds, 1, settings),
    "speculation": script("speculation.py"),
    "media": script("media.py", ROUNDS),
    "adapters": script("adapters.py", "--precisions=int8", ROUNDS),
    "labels": script("labels.py", ROUNDS, needs_packages=True),
    "kernels": kernels,
    "formats": script("formats.py", ROUNDS),
    "start": start,
    "length": length,
    "edge": script("edge.py"),
    "quality": quality,
}


def commit() -> str:
    """The report's own changes to the pages do not make it dirty."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    changes = git("status", "--porcelain", "--", ".", ":!docs", ":!README.md")
    return f"commit {git('rev-parse', '--short', 'HEAD')}{' with changes' * bool(changes)}"


def processor() -> str:
    """A cloud's processors are often named too vaguely to tell their generation."""
    family, model = cpu_info("cpu family"), cpu_info("model\t")
    return f"{machine()} (family {family}, model {model})" if family else machine()


def write(name: str, figures: str, where: str) -> None:
    page = pages.filled(PAGE.read_text(), name, pages.stamped(figures, where))
    page = pages.filled(page, "machine", pages.provenance(page, SECTIONS))
    PAGE.write_text(page)
    README.write_text(pages.filled(README.read_text(), "headline", pages.headline(page)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=[*SECTIONS])
    parser.add_argument("--rounds", type=run.positive, default=3, help="(default: 3)")
    parser.add_argument(
        "--other-rounds", type=run.positive, default=1, help=f"of {', '.join(MINOR)} (default: 1)"
    )
    run.add_common_options(parser)
    options = parser.parse_args()
    if options.binary == RELEASE:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    source = f"at {commit()}" if options.binary == RELEASE else "with a binary of unknown commit"
    where = f"on {options.threads} threads of {processor()}, {source}"
    settings, failed = Settings(options.binary, options.threads), []
    for name in options.only:
        began = time.monotonic()
        rounds = options.other_rounds if name in MINOR else options.rounds
        # A section that fails does not cost the others their run.
        try:
            figures = SECTIONS[name](rounds, settings)
        except (Failure, subprocess.CalledProcessError) as failure:
            print(f"error: {name}: {failure}", file=sys.stderr)
            figures = failure.figures if isinstance(failure, Missed) else ""
            failed.append(name)
        if figures:
            write(name, figures, where)
        print(f"{name}, in {time.monotonic() - began:.0f} s:\n\n{figures}\n", flush=True)
    if failed:
        raise Failure(f"these sections failed: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (Failure, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
