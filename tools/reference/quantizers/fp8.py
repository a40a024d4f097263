"""FP8 in blocks, by transformers' own conversions.

Those know only whole blocks: one skips a matrix with a short edge, and the other divides it
evenly among its scales. So matrices are padded with zeros on the way in, and cut on the way out.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from layouts import Json
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from quantizers import Tensors, save, take_layers

BLOCK = 128
CONFIG = transformers.FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK))
QUANTIZER = SimpleNamespace(quantization_config=CONFIG)


def padded(matrix: Any) -> Any:
    rows, columns = matrix.shape
    return torch.nn.functional.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))


def write(base: Path, folder: Path) -> None:
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        tensors |= Fp8Quantize(QUANTIZER).convert({name: padded(tensors[name])})
        tensors[name] = tensors[name][:rows, :columns].contiguous()
    save(base, folder, tensors, CONFIG.to_dict())


def read(tensors: Tensors, settings: Json) -> Tensors:
    assert settings["weight_block_size"] == [BLOCK, BLOCK]
    for name, saved in take_layers(tensors, "weight_scale_inv"):
        rows, columns = saved["weight"].shape
        whole = saved | {"weight": padded(saved["weight"])}
        weight = Fp8Dequantize(QUANTIZER).convert(whole)["weight"]
        assert weight.dtype == torch.float32
        tensors[f"{name}.weight"] = weight[:rows, :columns]
    return tensors
