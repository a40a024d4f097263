"""GPTQ's second version, by GPTQModel."""

import contextlib
from pathlib import Path
from typing import Any

import gptqmodel
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchQuantLinear
from layouts import Json

from quantizers import Tensors, calibration, take_layers


def write(base: Path, folder: Path, **options: Any) -> None:
    config = gptqmodel.QuantizeConfig(format="gptq_v2", desc_act=False, device="cpu", **options)
    model = gptqmodel.GPTQModel.load(str(base), config, torch_dtype=torch.float16)
    rows = calibration()[:, None]
    examples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
    # It leaves logs in the working directory.
    with contextlib.chdir(base):
        model.quantize(examples, backend=gptqmodel.BACKEND.TORCH, auto_gc=False)
        model.save(str(folder))


def read(tensors: Tensors, settings: Json) -> Tensors:
    for name, saved in take_layers(tensors, "qweight"):
        layer = TorchQuantLinear(
            **{key: settings[key] for key in ("bits", "group_size", "sym", "desc_act")},
            in_features=len(saved["g_idx"]),
            out_features=saved["scales"].shape[1],
            bias=False,
            register_buffers=True,
        )
        layer.float().load_state_dict(saved)
        # Left alone, the layer would compile its dequantizer.
        layer.optimized = True
        layer.post_init()
        weight = layer.dequantize_weight()
        assert weight.dtype == torch.float32
        tensors[f"{name}.weight"] = weight.T
    return tensors
