"""Tensors that transformers passes over with a warning, to answer with random weights instead."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from .errors import Refusal

# The modules that PEFT puts into a model.
ADAPTER_MODULES = (".lora_", ".ia3_l", ".base_layer.", ".modules_to_save.", ".token_adapter.")


@contextmanager
def none_lost(transformers: Any) -> Iterator[None]:
    """Judges each model that is loaded meanwhile, since a pipeline does not pass the report on."""
    base, reports = getattr(transformers, "PreTrainedModel", None), []
    if base is None:
        yield
        return
    original = vars(base)["from_pretrained"]

    def reporting(cls: type, *arguments: Any, **options: Any) -> Any:
        is_asked = options.pop("output_loading_info", False)
        model, report = original.__func__(cls, *arguments, output_loading_info=True, **options)
        reports.append(report)
        return (model, report) if is_asked else model

    base.from_pretrained = classmethod(reporting)
    try:
        yield
    finally:
        base.from_pretrained = original
    for report in reports:
        judge(set(report["missing_keys"]), report["unexpected_keys"])


def judge(missing: set[str], unexpected: Collection[str]) -> None:
    for name in sorted(unexpected):
        if any(module in name for module in ADAPTER_MODULES):
            raise Refusal(
                f"tensor {name} is of a PEFT adapter, which would be ignored; merge it into its "
                "base with PEFT's merge_and_unload() and save that"
            )
        parts = name.split(".")
        for count in range(1, len(parts) - 1):
            if ".".join(parts[count:]) in missing:
                raise Refusal(
                    f"tensor {name} has the prefix `{'.'.join(parts[:count])}.`, and would be "
                    "replaced by random weights; unwrap the model before saving it"
                )
