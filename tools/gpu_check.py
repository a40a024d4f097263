"""`tools/gpu-check.sh all`: runs that script's stages in four parts, most important first.

A part takes under nine minutes, and all four under twenty. A stage that fails or runs out of time
costs only its own rows. All that the stages print goes to `check.log`, and their results to
`table.md`. Parts that are run one by one add to both. With `--device emulated:N` the same stages
run on tiny models, and no speed is judged. It needs only Python's own library.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TINY = ROOT / "tests/fixtures/tiny"

# Each part's share of the twenty minutes, in seconds. What one leaves goes to those after it.
SHARES = {1: 300, 2: 300, 3: 400, 4: 190}
LONGEST_PART = 530
# A stage that hangs leaves this much to each later stage of its part.
RESERVE = 40

# The share of the bandwidth's limit that decoding must reach.
DECODING_TARGETS = {"float16": 0.8, "int8": 0.7}
# The stories' models, and the tiny ones that stand in for them in a rehearsal.
STORIES = {
    "flan-t5-xxl": "t5-flan",
    "llama-2-13b": "llama-2",
    "flan-ul2": "t5-ul2",
    "falcon-40b": "falcon-40b",
}
SMALL = ["--max-total-tokens", "8", "--max-batch-size", "2"]


@dataclass
class Row:
    check: str
    result: str
    target: str
    # `ok`, `MISSED` for a target, `FAILED` for a check, or nothing if there is nothing to judge.
    verdict: str


@dataclass
class Ended:
    """A stage's exit status, which is `None` if it ran out of time, and what it printed."""

    status: int | None
    output: str
    errors: str

    def lines(self) -> list[Any]:
        """The lines of its output that are JSON."""
        return [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]

    def last_words(self) -> str:
        if self.status is None:
            return "it ran out of time"
        streams = [self.output, self.errors] if self.status == 0 else [self.errors, self.output]
        said = [line for text in streams for line in reversed(text.strip().splitlines())]
        return said[0][:200] if said else f"it ended with status {self.status}"


@dataclass
class Stage:
    name: str
    arguments: list[str]
    # Makes rows of what it printed. If it gives none, the stage has failed.
    read: Callable[[str, Ended], Iterator[Row]]


def verdict(is_met: bool, otherwise: str = "MISSED") -> str:
    return "ok" if is_met else otherwise


def passed(name: str, ended: Ended) -> Iterator[Row]:
    if ended.status == 0:
        yield Row(name, ended.output.strip().splitlines()[-1].strip("= "), "No failure", "ok")


def memory(name: str, ended: Ended) -> Iterator[Row]:
    for figures in ended.lines():
        for index, gpu in enumerate(figures["on_gpus"]["memory"]):
            used, planned = gpu["used_bytes"], gpu["planned_bytes"]
            target = f"At most the {planned >> 20} MiB planned"
            is_met = verdict(used <= planned, "FAILED")
            yield Row(f"{name}, GPU {index}", f"{used >> 20} MiB", target, is_met)


def decoding(target: float, kept: Path) -> Callable[[str, Ended], Iterator[Row]]:
    """It also keeps the figures in a file, for the stage that compares the prompts'."""

    def read(name: str, ended: Ended) -> Iterator[Row]:
        for figures in ended.lines():
            kept.write_text(json.dumps(figures))
            bandwidth = figures["on_gpus"]["ceilings"]["bytes"] / 1e9
            for step in figures["on_gpus"]["decoding"]:
                rows, share = step["rows"], step["share"]
                yield Row(
                    f"{name}, batch of {rows}, {step['context']} tokens of context",
                    f"{rows / step['seconds']:.0f} tokens/s, {share:.0%} of {bandwidth:.0f} GB/s",
                    f"{target:.0%}",
                    verdict(share >= target),
                )

    return read


def compared(name: str, ended: Ended) -> Iterator[Row]:
    for line in ended.lines():
        found, target = line["found"], line["target"]
        judged = ("", "") if target is None else (f"{target}", verdict(found >= target))
        yield Row(f"{name}: {line['check']}", f"{found:.2f}", *judged)


def stages(device: str | None, folder: Path) -> dict[int, list[Stage]]:
    """`device` is that of a rehearsal."""

    def rehearsed(*flags: str) -> list[str]:
        return ["--device", "emulated:1", *flags] if device else []

    def tiny(model: str) -> list[str]:
        return rehearsed("--model", str(TINY / model), *SMALL)

    def decoded(precision: str, *flags: str) -> Stage:
        arguments = ["llama-3-8b", "--json", "--device", "cuda:0", "--dtype", "float16", *flags]
        read = decoding(DECODING_TARGETS[precision], folder / f"{precision}.json")
        return Stage(f"Decoding Llama-3-8B, {precision}", arguments + tiny("llama-3"), read)

    selftest = ["selftest", "--untimed", *rehearsed("--device", device or "", "--quick")]
    serve = ["serve", *rehearsed("--models", "llama-3", "t5-flan", "--answers", "3")]
    prompts = ["prompts", "--json", "--figures", str(folder / "float16.json"), *tiny("llama-3")]
    generation = ["generation", "--json", "--batch-sizes", "8", *tiny("t5-ul2")]
    one_case = rehearsed("--case", "bart-labels")
    return {
        1: [
            Stage("Kernels against the interpreter", selftest, passed),
            Stage("`serve` against recorded answers", serve, passed),
        ],
        2: [
            Stage(f"Memory of {story}", [story, "--json", *tiny(stand_in)], memory)
            for story, stand_in in STORIES.items()
        ],
        3: [
            decoded("float16"),
            decoded("int8", "--quantize", "int8"),
            Stage("Prompts of Llama-3-8B", prompts, compared),
            Stage("Generation with FLAN-T5-XL", generation, compared),
        ],
        4: [
            Stage(f"compute-sanitizer's {tool}", [tool, *one_case], passed)
            for tool in ["memcheck", "synccheck", "racecheck"]
        ],
    }


def run(arguments: list[str], seconds: float) -> Ended:
    command = [str(ROOT / "tools/gpu-check.sh"), *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, errors="replace", start_new_session=True
    ) as stage:
        try:
            output, errors = stage.communicate(timeout=seconds)
            return Ended(stage.returncode, output, errors)
        except subprocess.TimeoutExpired:
            os.killpg(stage.pid, signal.SIGKILL)
            return Ended(None, *stage.communicate())
        except KeyboardInterrupt:
            os.killpg(stage.pid, signal.SIGKILL)
            raise


def run_part(part: list[Stage], deadline: float, log: Path) -> Iterator[Row]:
    for index, stage in enumerate(part):
        began = time.monotonic()
        left = deadline - began
        ended = run(
            stage.arguments, max(left - RESERVE * (len(part) - 1 - index), left / len(part))
        )
        rows = list(stage.read(stage.name, ended))
        is_explained = any(row.verdict in ("MISSED", "FAILED") for row in rows)
        if not rows or ended.status is None or (ended.status and not is_explained):
            rows.append(Row(stage.name, ended.last_words(), "", "FAILED"))
        took = f"[{stage.name}: status {ended.status}, {time.monotonic() - began:.0f} s]"
        with log.open("a") as file:
            print(f"$ tools/gpu-check.sh {' '.join(stage.arguments)}", file=file)
            print(f"{ended.errors}{ended.output}{took}\n", file=file)
        print(took, file=sys.stderr)
        yield from rows


def hardware() -> str:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        gpus = subprocess.check_output(query, text=True, timeout=5).strip().splitlines()
    except (OSError, subprocess.SubprocessError):
        return "GPUs that nvidia-smi does not list"
    return " and ".join(f"{gpus.count(gpu)} x {gpu}" for gpu in sorted(set(gpus)))


def write_table(folder: Path, heading: str) -> str:
    lines = [heading, "", "| Part | Check | Result | Target | Verdict |", "|---|---|---|---|---|"]
    for part in SHARES:
        kept = folder / f"part-{part}.json"
        for row in json.loads(kept.read_text()) if kept.exists() else []:
            lines.append(f"| {part} | {' | '.join(cell.replace('|', '/') for cell in row)} |")
    table = "\n".join(lines) + "\n"
    (folder / "table.md").write_text(table)
    return table


def main() -> int:
    parser = argparse.ArgumentParser("tools/gpu-check.sh all", description=__doc__)
    parser.add_argument("parts", nargs="*", type=int, metavar="PART", help="1 to 4; by default all")
    parser.add_argument("--output", type=Path, default=ROOT / "target/gpu-check", metavar="FOLDER")
    parser.add_argument("--device", choices=[f"emulated:{count}" for count in (1, 2, 4)])
    parser.add_argument("--part-seconds", type=float, default=LONGEST_PART, help="a part's limit")
    options = parser.parse_args()
    parts = sorted(set(options.parts or SHARES))
    if not set(parts) <= set(SHARES):
        parser.error(f"the parts are 1 to {len(SHARES)}, and not {parts}")
    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    stale = [f"part-{part}.json" for part in parts] + ["float16.json", "int8.json"]
    for name in stale + (["check.log"] if len(parts) == len(SHARES) else []):
        (folder / name).unlink(missing_ok=True)

    end = time.monotonic() + sum(SHARES.values())
    heading = "A rehearsal, which measures nothing." if options.device else f"On {hardware()}."
    verdicts = []
    for part in parts:
        later = sum(SHARES[other] for other in parts if other > part)
        deadline = min(time.monotonic() + options.part_seconds, end - later)
        rows = []
        for row in run_part(stages(options.device, folder)[part], deadline, folder / "check.log"):
            if options.device and part == 3 and row.verdict in ("ok", "MISSED"):
                row.verdict = "rehearsed"
            rows.append(astuple(row))
            verdicts.append(row.verdict)
            # Whoever cuts the run short still has the rows so far.
            (folder / f"part-{part}.json").write_text(json.dumps(rows))
            table = write_table(folder, heading)
    print(table, end="")
    print(f"The log and the table are in {folder}", file=sys.stderr)
    return int("FAILED" in verdicts or "MISSED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
