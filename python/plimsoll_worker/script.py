"""A user's script: its hooks, with the default for each that it leaves out."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import adapter, fallback, formats, toolkit
from .context import Context
from .engine import Engine
from .errors import Refusal

# The arguments of each, before the optional `context`.
HOOKS = {
    "model_fn": ("model_dir",),
    "input_fn": ("input_data", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "input_data", "content_type", "accept"),
}
ENDPOINT = "EndpointHandler"
FOLDER_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TMPDIR")


class Script:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order = order
        module = import_script(order) if order["script"] else None
        found = {name: getattr(module, name, None) for name in HOOKS}
        self.hooks = {name: adapt(name, hook) for name, hook in found.items() if hook is not None}
        self.endpoint = None if self.hooks else getattr(module, ENDPOINT, None)
        steps = sorted(self.hooks.keys() & {"input_fn", "predict_fn", "output_fn"})
        if "transform_fn" in self.hooks and steps:
            raise Refusal(f"transform_fn cannot stand beside {' and '.join(steps)}; remove one")
        self.model: Any = None

    def defined(self) -> list[str]:
        return [ENDPOINT] if self.endpoint else list(self.hooks)

    def load(self, context: Context) -> None:
        folder = self.order["model_dir"]
        if self.endpoint:
            self.model = self.endpoint(folder)
        else:
            self.model = self.hooks["model_fn"](context, folder)

    def answer(self, body: bytes, accept: str, context: Context) -> bytes:
        hooks, content_type = self.hooks, context.get_request_property("content-type")
        is_text = content_type in (formats.JSON, formats.CSV)
        content = formats.text(body, content_type) if is_text else bytearray(body)
        if "transform_fn" in hooks:
            result = hooks["transform_fn"](context, self.model, content, content_type, accept)
            return formats.to_body(result)
        steps: dict[str, Callable[..., Any]] = {
            "input_fn": self.decode,
            "predict_fn": self.predict,
            "output_fn": encode,
            **hooks,
        }
        data = steps["input_fn"](context, content, content_type)
        prediction = steps["predict_fn"](context, data, self.model)
        return formats.to_body(steps["output_fn"](context, prediction, accept))

    def decode(self, _: Context, content: str | bytearray, content_type: str | None) -> Any:
        data = formats.decode(content, content_type)
        has_no_place = isinstance(data, dict) and not formats.is_json(content_type)
        if has_no_place and self.order["parameters"]:
            data["parameters"] = dict(self.order["parameters"])
        return data

    def predict(self, _: Context, data: Any, model: Any) -> Any:
        if self.endpoint:
            return model(data)
        if "model_fn" not in self.hooks and isinstance(data, dict):
            adapter.pass_choice(data, has_engine=isinstance(model, Engine))
        return fallback.predict(self.order, data, model)


def encode(_: Context, prediction: Any, accept: str) -> str | bytes:
    return formats.encode(prediction, accept)


def adapt(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    """The hook as a function of the context and its arguments. Only their number matters."""
    if not callable(hook):
        raise Refusal(f"{name} is not a function")
    usual, parameters = HOOKS[name], list(inspect.signature(hook).parameters.values())
    count, extra = len(parameters), parameters[len(usual) :]
    if count == len(usual) + 1 and extra[0].kind == extra[0].KEYWORD_ONLY:
        return lambda context, *arguments: hook(*arguments, **{extra[0].name: context})
    if count == len(usual) or (len(extra) == 1 and extra[0].kind == extra[0].VAR_KEYWORD):
        return lambda context, *arguments: hook(*arguments)
    if count == len(usual) + 1:
        return lambda context, *arguments: hook(*arguments, context)
    raise Refusal(
        f"{name} has {count} parameters, but must take ({', '.join(usual)}), and may add context"
    )


def import_script(order: dict[str, Any]) -> ModuleType:
    path = Path(order["script"])
    place = path.parent if path.name == "__init__.py" else path
    sys.path.insert(0, str(place.parent))
    enter(order["model_dir"])
    if order["trusts_folder"]:
        # Last, so that a training script such as datasets.py hides no library.
        sys.path.append(order["model_dir"])
    toolkit.offer(order)
    spec = importlib.util.spec_from_file_location(place.stem, path)
    if spec is None or spec.loader is None:
        raise Refusal(f"{path} is not a Python module")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def enter(folder: str) -> None:
    """The toolkit's workers start in the model's folder. The operator's folders stay as meant."""
    for name in FOLDER_VARIABLES:
        if os.environ.get(name):
            os.environ[name] = os.path.abspath(os.path.expanduser(os.environ[name]))
    if os.path.isdir(folder):
        os.chdir(folder)
