"""Writing what the reference computed."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from layouts import Json

ROOT = Path(__file__).resolve().parents[2]
REFERENCES = {"4.51.3": 4, "5.27.1": 5}

if transformers.__version__ not in REFERENCES:
    raise SystemExit(
        f"transformers is {transformers.__version__}, but must be {' or '.join(REFERENCES)}"
    )
MAJOR = REFERENCES[transformers.__version__]
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)


def rounded(tensor: Any) -> list[float]:
    return [round(number, 6) for number in tensor.tolist()]


def write(path: Path, groups: dict[str, list[Json]]) -> None:
    """Write lists of cases as JSON, a case to a line."""

    def lines(cases: list[Json]) -> str:
        return ",\n".join(json.dumps(c, separators=(",", ":"), allow_nan=False) for c in cases)

    body = ",\n".join(f'"{name}": [\n{lines(cases)}\n]' for name, cases in groups.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{body}\n}}\n")
    print(path.relative_to(ROOT), {name: len(cases) for name, cases in groups.items()})
