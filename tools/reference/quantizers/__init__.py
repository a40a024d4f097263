"""A module for each library that writes quantized checkpoints. Each has two functions.

`write(base, folder, **options)` quantizes the checkpoint in `base`, and saves it in `folder`.
`read(tensors, settings)` takes the saved tensors and `quantization_config`, and returns a plain
model's weights, which the library's own code has dequantized in float32.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from layouts import Json
from safetensors.torch import save_file
from tiny import TOKENS

Tensors = dict[str, Any]


def calibration() -> Any:
    """Rows of random tokens: more tokens than a layer has inputs, for a Hessian of full rank."""
    return torch.randint(4, len(TOKENS), (6, 64))


def take_layers(tensors: Tensors, marker: str) -> Iterator[tuple[str, Tensors]]:
    """Remove each layer that has a tensor named `marker`, and yield its name and its tensors."""
    for prefix in [name.removesuffix(marker) for name in tensors if name.endswith(f".{marker}")]:
        names = [name for name in tensors if name.startswith(prefix)]
        yield prefix[:-1], {name.removeprefix(prefix): tensors.pop(name) for name in names}


def save(base: Path, folder: Path, tensors: Tensors, settings: Json) -> None:
    """Save a checkpoint in a format that transformers does not write on a CPU."""
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
