"""Which transformers the worker imports, and whether it suits the one that saved a model."""

from __future__ import annotations

import os
import sys
from typing import Any

from .errors import Refusal
from .formats import need

# What to install for each major version.
PINS = {4: "transformers==4.51.3", 5: "transformers==5.27.1"}


def prefer(wanted: int) -> None:
    """One environment cannot hold two versions, so the other may lie in a folder of its own."""
    folders = (os.path.join(place, f"transformers-{wanted}") for place in sys.path)
    if folder := next(filter(os.path.isdir, folders), None):
        from importlib import metadata

        usual = next(iter(metadata.distributions(name="transformers")), None)
        if usual is None or not usual.version.startswith(f"{wanted}."):
            sys.path.insert(0, folder)


def need_transformers(order: dict[str, Any]) -> Any:
    try:
        need("torch", "torch", "the fallback")
        return need("transformers", "transformers", "the fallback")
    except Refusal:
        pin = PINS[order["saved_by"]["transformers"]]
        raise Refusal(
            f"{sys.executable} lacks torch or transformers; run `pip install torch {pin} pillow`, "
            "or name a Python that has them with --python"
        ) from None


def major(library: Any) -> int:
    """0 for a library that does not say."""
    first = getattr(library, "__version__", "").partition(".")[0]
    return int(first) if first.isdigit() else 0


def require(library: Any, saved_by: int | None, package: str) -> None:
    """An older version passes over the keys that it does not know, and answers wrongly."""
    if saved_by and 0 < major(library) < saved_by:
        raise mismatch(library, saved_by, package, "would misread it")


def mismatch(library: Any, saved_by: int, package: str, problem: str) -> Refusal:
    return Refusal(
        f"the model was saved by {package} {saved_by}, and {sys.executable} has {package} "
        f"{library.__version__}, which {problem}; run `pip install '{package}=={saved_by}.*'`, or "
        "name a Python that has it with --python"
    )
