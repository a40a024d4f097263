"""LoRA adapters. In the fallback, transformers loads the base, and PEFT adapts it in place."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import Refusal
from .formats import need

# Each parameter, and the keys beside `inputs` that give it too.
CHOICES = {"adapter_id": ("adapter_id", "adapters"), "cache_salt": ("cache_salt",)}
BASE_NAMES = ("", "__base__", "tgi")


def need_peft() -> Any:
    return need("peft", "peft", "a LoRA adapter")


def pass_choice(body: dict[str, Any], has_engine: bool) -> None:
    """Moves a body's adapter and `cache_salt` among the parameters, which are all that a model is
    given. A pipeline has no use for either, and might answer as if it had."""
    parameters = body.get("parameters") or {}
    if not isinstance(parameters, dict):
        return
    for name, keys in CHOICES.items():
        given = [*(body.pop(key, None) for key in keys), parameters.pop(name, None)]
        value = next((it for it in given if it not in (None, False, [])), None)
        if isinstance(value, list) and value.count(value[0]) == len(value):
            value = value[0]
        if has_engine and value is not None:
            body["parameters"] = parameters
            parameters[name] = value
        elif name == "adapter_id" and value not in (None, *BASE_NAMES):
            raise Refusal(
                "`adapter_id` needs the engine's slots, and the fallback serves this model. "
                "Serve the adapter as the model instead."
            )


@contextmanager
def linked(order: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The order, for a folder of links that holds the model which was trained, but no adapter.

    Shown an adapter, transformers would look for a base of its own choosing.
    """
    adapter = order["adapter"]
    base, own = Path(adapter["base_dir"]), Path(order["model_dir"])
    files = {it.name: it for it in base.iterdir() if it.name not in adapter["hidden"]}
    is_weights = ("model", "pytorch_model")
    files |= {it.name: it for it in own.iterdir() if not it.name.startswith(is_weights)}
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.items():
            if not name.startswith("adapter_"):
                Path(folder, name).symlink_to(path)
        inner = Path(folder, Path(order["transformer_dir"]).relative_to(base))
        if inner == Path(folder):
            (inner / "config.json").unlink()
            (inner / "config.json").write_text(json.dumps(adapter["config"]))
        yield order | {"model_dir": folder, "transformer_dir": str(inner)}


@contextmanager
def applied(transformers: Any, order: dict[str, Any]) -> Iterator[None]:
    """Adapts the model that is loaded meanwhile, which a pipeline does out of our reach."""
    peft, base = need_peft(), transformers.PreTrainedModel
    original = vars(base)["from_pretrained"]
    own = Path(order["transformer_dir"]).relative_to(order["adapter"]["base_dir"])
    folders = [Path(order["model_dir"], own), Path(order["model_dir"])]
    folder = next(it for it in folders if (it / "adapter_config.json").exists())

    def adapting(cls: type, *arguments: Any, **options: Any) -> Any:
        # A table or a head of another size than the base's is in the adapter.
        options["ignore_mismatched_sizes"] = True
        loaded = original.__func__(cls, *arguments, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        peft.PeftModel.from_pretrained(model, str(folder))
        return loaded

    base.from_pretrained = classmethod(adapting)
    try:
        yield
    finally:
        base.from_pretrained = original
