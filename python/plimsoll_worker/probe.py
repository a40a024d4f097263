"""Whether the fallback could load a model. No weight is read, and none of the model's code run."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from . import adapter, versions
from .errors import Refusal, describe
from .fallback import config_of
from .formats import need
from .media import medium_of
from .seq2seq import is_seq2seq

MEDIA_PACKAGES = {"image": ("PIL.Image", "pillow"), "video": ("av", "av")}
# Version 5 takes this name for another pipeline, whose inputs differ.
REDIRECTED_TASK = "image-to-text"


def probe(order: dict[str, Any], task: str) -> None:
    """Raises a `Refusal` if not. What a library cannot be asked is left for the load to find."""
    transformers, saved_by = versions.need_transformers(order), order["saved_by"]
    versions.require(transformers, saved_by["transformers"], "transformers")
    if task == "text-to-image":
        need("diffusers", "diffusers", task)
        return
    if task.startswith("sentence-"):
        probe_sentences(order, task)
    if package := MEDIA_PACKAGES.get(medium_of(task) or ""):
        need(*package, task)
    if order["adapter"]:
        adapter.need_peft()
    config = config_of(order)
    has_own_task = task in (config.get("custom_pipelines") or {})
    if not (has_own_task or task.startswith("sentence-") or task == "conversational"):
        probe_task(transformers, task)
    if config and not (order["trust_remote_code"] and config.get("auto_map")):
        probe_architecture(transformers, order["transformer_dir"], config)
    for part in config, config.get("text_config") or {}:
        if part.get("quantization_config"):
            probe_quantization(transformers, part["quantization_config"])


def probe_sentences(order: dict[str, Any], task: str) -> None:
    library = need("sentence_transformers", "sentence-transformers", task)
    versions.require(library, order["saved_by"]["sentence_transformers"], "sentence-transformers")
    if order["own_module"] and not order["trust_remote_code"] and versions.major(library) >= 6:
        raise Refusal(
            f"{order['own_module']}, which sentence-transformers {library.__version__} imports "
            "only with trust; set --trust-remote-code"
        )


def probe_task(transformers: Any, task: str) -> None:
    known = member("transformers.pipelines", "get_supported_tasks")
    if known is None or is_seq2seq(task):
        return
    if task not in known() or (task == REDIRECTED_TASK and versions.major(transformers) >= 5):
        raise Refusal(
            f"transformers {transformers.__version__} has no {task} pipeline; set another --task, "
            f"or serve a checkpoint that version 4 saved with {versions.PINS[4]}"
        )


def probe_architecture(transformers: Any, folder: str, config: dict[str, Any]) -> None:
    known, kind = member("transformers", "CONFIG_MAPPING"), config.get("model_type")
    if known is None or kind is None:
        return
    if kind not in known:
        fix = "install a version that does, or name a Python that has one with --python"
        if config.get("auto_map"):
            fix = "the model has code of its own, so read that and set --trust-remote-code"
        writer = config.get("transformers_version")
        raise Refusal(
            f"{sys.executable} has transformers {transformers.__version__}, which does not know "
            f"the model_type {kind!r}{f' that {writer} saved' if writer else ''}; {fix}"
        )
    try:
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        problem = f"transformers {transformers.__version__} refuses config.json"
        raise Refusal(f"{problem}: {one_line(error)}") from None


def probe_quantization(transformers: Any, settings: dict[str, Any]) -> None:
    """transformers skips a method that it does not know, and reads the levels as weights."""
    quantizers = member("transformers.quantizers.auto", "AutoHfQuantizer")
    if quantizers is None:
        return
    try:
        quantizer = quantizers.from_config(dict(settings), pre_quantized=True)
        quantizer.validate_environment(torch_dtype=None, device_map=None, weights_only=True)
    except Exception as error:
        raise Refusal(
            f"it is quantized with {settings.get('quant_method', 'bitsandbytes')}, which "
            f"transformers {transformers.__version__} cannot load here ({one_line(error)}); "
            "install what that needs, or use the original model with --quantize"
        ) from None


def member(module: str, name: str) -> Any:
    """None if this version keeps it elsewhere."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def one_line(error: BaseException) -> str:
    return " ".join(describe(error).split())[:400]
