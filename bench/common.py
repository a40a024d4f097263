"""What the benchmark and its peers' processes share."""

import hashlib
import json
import os
import platform
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
REQUIREMENTS = HERE / "requirements.txt"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plimsoll-bench"
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}

Request = dict[str, Any]
# Answers requests, in their order, with the tokens that it generated for each.
Generate = Callable[[list[Request]], list[list[int]]]
T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    """Requests whose output lengths are forced, so that every engine does the same work."""

    name: str
    model: str
    concurrency: int
    input_tokens: int
    requests: list[Request]

    @property
    def counted_tokens(self) -> int:
        """What a speed counts: the output, or the input where each answer is a single token."""
        output = sum(map(new_tokens, self.requests))
        return self.input_tokens if output == len(self.requests) else output


def workloads() -> dict[str, Workload]:
    folder = HERE / "workloads"
    found = {}
    for name, entry in json.loads((folder / "manifest.json").read_text()).items():
        requests = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
        facts = entry["model"], entry["concurrency"], entry["input_tokens"]
        found[name] = Workload(name, *facts, list(requests))
    return found


def new_tokens(request: Request) -> int:
    return int(request["parameters"]["max_new_tokens"])


def asking(text: str, tokens: int, **others: object) -> Request:
    parameters = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return {"inputs": text, "parameters": parameters | others}


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """A file or a folder that `write` makes the first time. It appears only when it is whole."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial / path.name)
        # What was written beside it, such as the weights of a graph, moves first.
        for made in sorted(partial.iterdir(), key=lambda each: each.name == path.name):
            made.replace(path.with_name(made.name))
        partial.rmdir()
    return path


def remembered(name: str, question: object, find: Callable[[], T]) -> T:
    """What `find` gave for this question, on this processor and with these versions of the peers.

    It is for choices and checks, and never for a speed. The question and its answer are JSON.
    """
    key = json.dumps([question, machine(), cpu_info("flags"), REQUIREMENTS.read_text()])
    path = CACHE / "remembered" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    cached(path, lambda partial: partial.write_text(json.dumps(find())))
    return cast(T, json.loads(path.read_text()))


def converse(load: Callable[[dict[str, Any]], Callable[[Any], object]]) -> None:
    """Be a peer's process: load with the options in a line of JSON, then answer further lines."""
    # Libraries print to standard output too, so replies get a copy of it and they get the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer = load(json.loads(sys.stdin.readline()))
    print(json.dumps("loaded"), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


def cpu_info(field: str) -> str:
    """A line of /proc/cpuinfo, or nothing where there is none."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def has_bfloat16(isa: str = "") -> bool:
    """Whether an engine that is held to `isa`, if it is to any, can multiply in bfloat16."""
    return not isa and "avx512_bf16" in cpu_info("flags")


def isa_without_vnni() -> str:
    """The widest that this processor has, or nothing if it is not an x86 with AVX2."""
    flags = cpu_info("flags").split()
    return "avx512" if "avx512f" in flags else "avx2" if "avx2" in flags else ""


def machine() -> str:
    return cpu_info("model name") or platform.machine()


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])
