"""bitsandbytes, through transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from bitsandbytes import functional
from layouts import Json

from quantizers import Tensors, take_layers


def write(base: Path, folder: Path, **options: Any) -> None:
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder)


def read(tensors: Tensors, settings: Json) -> Tensors:
    is_8_bits = settings["load_in_8bit"]
    for name, saved in take_layers(tensors, "SCB" if is_8_bits else "weight.absmax"):
        if "bias" in saved:
            tensors[f"{name}.bias"] = saved.pop("bias")
        packed = saved.pop("weight")
        if is_8_bits:
            weight = functional.int8_vectorwise_dequant(packed, saved["SCB"])
        else:
            state = functional.QuantState.from_dict(saved, packed.device)
            state.dtype = torch.float32
            weight = functional.dequantize_4bit(packed, state)
        assert weight.dtype == torch.float32
        # GPT-2's Conv1D layers are quantized as linear layers, which are their transposes.
        tensors[f"{name}.weight"] = weight.T if ".c_" in name else weight
    return tensors
