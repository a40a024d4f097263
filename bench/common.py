"""What the benchmark and its peers' processes share."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plimsoll-bench"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

Request = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Requests whose output lengths are forced, so that every engine does the same work."""

    name: str
    model: str
    concurrency: int
    requests: list[Request]


def workloads() -> dict[str, Workload]:
    folder = HERE / "workloads"
    found = {}
    for name, entry in json.loads((folder / "manifest.json").read_text()).items():
        requests = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
        found[name] = Workload(name, entry["model"], entry["concurrency"], list(requests))
    return found


def new_tokens(request: Request) -> int:
    return int(request["parameters"]["max_new_tokens"])


def cpu_info(field: str) -> str:
    """A line of /proc/cpuinfo, or nothing where there is none."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
