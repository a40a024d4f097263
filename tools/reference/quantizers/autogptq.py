"""GPTQ's first version, by AutoGPTQ."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from auto_gptq import BaseQuantizeConfig
from auto_gptq.modeling.auto import GPTQ_CAUSAL_LM_MODEL_MAP
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from auto_gptq.quantization import GPTQ
from layouts import Json

from quantizers import Tensors, calibration, take_layers


def write(
    base: Path, folder: Path, scattered: bool = False, old: bool = False, **options: Any
) -> None:
    """`scattered` gives each layer an order of its own. `old` has only quantize_config.json."""
    config = BaseQuantizeConfig(model_file_base_name="model", **({"desc_act": False} | options))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, torch_dtype="auto")
    wrapper = GPTQ_CAUSAL_LM_MODEL_MAP[model.config.model_type](model, False, config)
    add_batch = GPTQ.add_batch

    def observe(solver: Any, inputs: Any, outputs: Any) -> None:
        # Layers that see the same inputs sort them alike.
        if scattered:
            inputs = inputs * (0.5 + torch.rand(inputs.shape[-1]))
        add_batch(solver, inputs, outputs)

    examples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in calibration()]
    # AutoGPTQ assumes a GPU, but needs none.
    with (
        mock.patch("auto_gptq.modeling._base.CUDA_0", torch.device("cpu")),
        mock.patch("torch.cuda.synchronize"),
        mock.patch.object(GPTQ, "add_batch", observe),
    ):
        wrapper.quantize(examples, batch_size=len(examples))
    # AutoGPTQ saves a tied head as a copy. One checkpoint with that is enough.
    if model.config.tie_word_embeddings and not old:
        del model.lm_head
    wrapper.save_quantized(str(folder))
    if old:
        remove_keys(folder / "config.json", "quantization_config")
        remove_keys(folder / "quantize_config.json", "quant_method", "is_marlin_format")


def remove_keys(path: Path, *keys: str) -> None:
    saved = json.loads(path.read_text())
    path.write_text(json.dumps({key: saved[key] for key in saved if key not in keys}, indent=2))


def read(tensors: Tensors, settings: Json) -> Tensors:
    for name, saved in take_layers(tensors, "qweight"):
        # AutoGPTQ saves a bias even for a layer that has none.
        assert not saved.pop("bias").any()
        inputs, outputs = len(saved["g_idx"]), saved["scales"].shape[1]
        bits, group = settings["bits"], settings["group_size"]
        layer = QuantLinear(bits, group, inputs, outputs, bias=False, weight_dtype=torch.float32)
        layer.load_state_dict(saved)
        tensors[f"{name}.weight"] = layer(torch.eye(inputs)).T
    return tensors
