"""compressed-tensors, with scales from the least and greatest of the values that they cover."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from layouts import Json

from quantizers import Tensors, calibration, take_layers


def write(
    base: Path,
    folder: Path,
    preset: str | None = None,
    weights: Json | None = None,
    ignore: Sequence[str] = (),
) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, torch_dtype="auto")
    inputs = observe_inputs(model)
    if preset:
        scheme = preset_name_to_scheme(preset, ["Linear"])
    else:
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", *ignore])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer, inputs[layer], scheme)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def observe_inputs(model: Any) -> dict[Any, Any]:
    inputs = {}

    def observe(layer: Any, arguments: tuple[Any, ...]) -> None:
        inputs[layer] = arguments[0].flatten(0, -2)

    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(observe) for layer in layers]
    model(calibration())
    for hook in hooks:
        hook.remove()
    return inputs


def calibrate(layer: Any, inputs: Any, scheme: Any) -> None:
    weight = layer.weight
    if hasattr(layer, "weight_g_idx"):
        order = inputs.float().square().sum(0).argsort(descending=True)
        layer.weight_g_idx.copy_(order.argsort() // scheme.weights.group_size)
        weight = weight[:, order]
    set_range(layer, "weight", weight, scheme.weights)
    if hasattr(layer, "input_scale"):
        set_range(layer, "input", inputs, scheme.input_activations)


def set_range(layer: Any, kind: str, values: Any, arguments: Any) -> None:
    scale = getattr(layer, f"{kind}_scale")
    least, greatest = values.reshape(*scale.shape, -1).aminmax(dim=-1)
    scales, zeros = calculate_qparams(least, greatest, arguments)
    scale.copy_(scales)
    if hasattr(layer, f"{kind}_zero_point"):
        getattr(layer, f"{kind}_zero_point").copy_(zeros)


def read(tensors: Tensors, settings: Json) -> Tensors:
    scheme = QuantizationScheme.model_validate(settings["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    for name, saved in take_layers(tensors, "weight_scale"):
        saved["weight_scale"] = saved["weight_scale"].float()
        weight = compressor.decompress(saved, scheme)["weight"]
        assert weight.dtype == torch.float32
        tensors[f"{name}.weight"] = weight
    return tensors
