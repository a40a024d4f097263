"""Write the same tensors in each checkpoint format, and record their bits as float32.

Usage: python tools/reference/checkpoint_cases.py
"""

import json
import os
from collections import OrderedDict
from typing import Any

import torch
from recording import ROOT
from safetensors.torch import save_file

OUT = ROOT / "crates/store/tests/fixtures/checkpoints"


class Trap:
    """Makes a folder named `sprung` if the pickle that holds it is ever run."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.mkdir, ("sprung",)


def tensors() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    base = torch.randn(6, 10)
    edges = torch.tensor([0.0, -0.0, 1e-7, 65504.0, float("inf"), -1 / 3])
    return {
        "f32": base,
        "f64": torch.randn(3, 2, dtype=torch.float64),
        "f16": edges.half(),
        "bf16": edges.bfloat16(),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "tied": base,
        "rows": base[2:4],
        "columns": base[:, 3:7],
        "transposed": torch.randn(5, 7).bfloat16().t(),
        "permuted": torch.randn(2, 3, 4).permute(1, 2, 0),
        "strided": base[::2, ::3],
        "expanded": base[0].expand(3, 10),
        "parameter": torch.nn.Parameter(torch.randn(4)),
    }


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    every_byte = torch.arange(256, dtype=torch.uint8)
    classic = tensors()
    floats = classic | {
        "e4m3": every_byte.clone().view(torch.float8_e4m3fn),
        "e5m2": every_byte.clone().view(torch.float8_e5m2),
    }
    others = {"positions": torch.arange(4), "mask": torch.ones(4, dtype=torch.bool)}

    packed = {name: one.detach().contiguous().clone() for name, one in (floats | others).items()}
    save_file(packed, OUT / "all.safetensors", {"format": "pt"})
    extras = {"step": 3, "rate": 0.5, "trap": Trap()}
    torch.save(OrderedDict(floats | others | extras), OUT / "zip.bin")
    torch.save(floats | others | extras, OUT / "protocol4.bin", pickle_protocol=4)
    state = torch.nn.Module().state_dict()
    state.update(classic | others | extras)
    torch.save(state, OUT / "legacy.bin", _use_new_zipfile_serialization=False)
    torch.save({"second": torch.full((2,), 2.0)}, OUT / "second.bin")

    expected = {
        name: {"shape": one.shape, "bits": one.float().flatten().view(torch.uint32).tolist()}
        for name, one in packed.items()
        if name in floats
    }
    (OUT / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
