"""gpt-oss's experts in MXFP4. transformers reads them on a CPU, but cannot write them there."""

from pathlib import Path

import torch
from layouts import Json
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from quantizers import Tensors, save

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PLAIN = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write(base: Path, folder: Path) -> None:
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        blocks = tensors.pop(name).float().mT.contiguous().unflatten(-1, (-1, 32))
        # This puts each block's largest magnitude between 4 and 8.
        exponents = blocks.abs().amax(-1).log2().floor() - 2
        scaled = blocks.abs() / exponents.exp2()[..., None]
        nibbles = (scaled[..., None] - MAGNITUDES).abs().argmin(-1) + 8 * (blocks < 0)
        tensors[f"{name}_blocks"] = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    save(base, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": PLAIN})


def read(tensors: Tensors, settings: Json) -> Tensors:
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return tensors
