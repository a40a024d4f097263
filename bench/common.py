"""What the benchmark and its peers' processes share."""

import json
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plimsoll-bench"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

Request = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Requests whose output lengths are forced, so that every engine does the same work."""

    name: str
    model: str
    concurrency: int
    input_tokens: int
    requests: list[Request]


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


def cpu_info(field: str) -> str:
    """A line of /proc/cpuinfo, or nothing where there is none."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def machine() -> str:
    return cpu_info("model name") or platform.machine()


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])
