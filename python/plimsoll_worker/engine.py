"""The `model` that hooks get when the script has no `model_fn`."""

from __future__ import annotations

import json
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from . import versions
from .fallback import config_of
from .formats import need, to_json
from .turns import Turns


class Engine:
    """Is called like a transformers pipeline, and gives what /invocations would."""

    def __init__(self, turns: Turns, task: str, order: dict[str, Any]) -> None:
        self.task = task
        self._turns = turns
        self._order = order

    def __call__(self, inputs: Any = None, /, *more: Any, **parameters: Any) -> Any:
        if inputs is None:
            inputs = take_inputs(parameters)
        if len(more) == 1 and self.task == "zero-shot-classification":
            parameters["candidate_labels"] = more[0]
        elif len(more) == 1 and self.task == "question-answering":
            inputs = {"question": inputs, "context": more[0]}
        elif more:
            raise TypeError("the model takes its inputs as one argument, and the rest by name")
        body = to_json({"inputs": inputs, "parameters": parameters})
        return json.loads(self._turns.call(body.encode()))

    predict = transform = __call__

    @cached_property
    def tokenizer(self) -> Any:
        transformers = need("transformers", "transformers", "model.tokenizer")
        folder, trust = self._order["transformer_dir"], self._order["trust_remote_code"]
        versions.require(transformers, self._order["saved_by"]["transformers"], "transformers")
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)

    @cached_property
    def model(self) -> Weightless:
        return Weightless(config_of(self._order))


def take_inputs(parameters: dict[str, Any]) -> Any:
    """Pipelines also take their inputs by name."""
    if {"question", "context"} <= parameters.keys():
        return {name: parameters.pop(name) for name in ("question", "context")}
    for name in ("inputs", "text_inputs", "sequences"):
        if name in parameters:
            return parameters.pop(name)
    return None


class Weightless:
    """Stands where a pipeline has its PyTorch module."""

    def __init__(self, config: dict[str, Any]) -> None:
        labels = {int(number): name for number, name in (config.get("id2label") or {}).items()}
        self.config = SimpleNamespace(**{**config, "id2label": labels})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"model.model has no `{name}`, since the weights are in Plimsoll's engine. Call "
            "model(inputs, **parameters); or, to get a real pipeline, define model_fn or set "
            "--fallback always."
        )
