"""Saving a tiny model with several heads, and recording what the pipelines answer for it."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from layouts import Json
from recording import MAJOR, ROOT
from safetensors.torch import load_file, save_file
from tiny import random_tensor
from tokenizer_cases import OUT as VOCABULARIES

OUT = ROOT / "tests/fixtures/recorded"
FILES = ROOT / "tests/fixtures/files"


def begin(name: str, files: dict[str, str], **tokenizer: Any) -> Path:
    folder = OUT / f"{name}-{MAJOR}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(sum(folder.name.encode()))
    for file, source in files.items():
        shutil.copy(VOCABULARIES / source, folder / file)
    if tokenizer:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer) + "\n")
    return folder


def tokenizer_of(folder: Path, model_type: str) -> Any:
    """Version 5 saves a tokenizer anew. One of version 4 stays as its oldest files."""
    config = {"model_type": model_type, "transformers_version": transformers.__version__}
    (folder / "config.json").write_text(json.dumps(config))
    # For ModernBERT, version 5 would look only for a tokenizer.json.
    is_bert = (MAJOR, model_type) == (5, "modernbert")
    kind = transformers.BertTokenizer if is_bert else transformers.AutoTokenizer
    tokenizer = kind.from_pretrained(folder)
    if MAJOR == 5:
        for file in ["vocab.json", "merges.txt", "vocab.txt"]:
            (folder / file).unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
    return tokenizer


def save(folder: Path, config: Any, classes: list[str]) -> None:
    """One checkpoint with the tensors of all these classes, each as it saves them."""
    tensors: dict[str, Any] = {}
    for name in classes:
        model = getattr(transformers, name).from_config(config)
        for key, tensor in model.named_parameters():
            shape = [len(tensor), tensor[0].numel()] if tensor.dim() > 2 else tensor.shape or [1]
            tensor.copy_(random_tensor(key, shape, config).reshape(tensor.shape))
        with tempfile.TemporaryDirectory() as scratch:
            model.save_pretrained(scratch)
            tensors |= load_file(f"{scratch}/model.safetensors")
    config.architectures = [type(model).__name__] if len(classes) == 1 else None
    config.save_pretrained(folder)
    halved = {key: tensor.to(torch.bfloat16) for key, tensor in tensors.items()}
    save_file(halved, folder / "model.safetensors", metadata={"format": "pt"})


def pipeline(task: str, model: Path | str) -> Any:
    precision = {"dtype" if MAJOR == 5 else "torch_dtype": torch.float32}
    return transformers.pipeline(task, str(model), device="cpu", **precision)


def plain(value: Any) -> Any:
    """As JSON has it, with no more digits than a test compares."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return round(value, 6) if isinstance(value, float) else value


def case(task: str, inputs: Any, response: Any, **parameters: Any) -> Json:
    """An input that begins with @ stands for that file of tests/fixtures/files."""
    request = {"inputs": inputs, "parameters": parameters}
    return {"task": task, "request": request, "response": plain(response)}


def ask(answer: Any, task: str, name: str, **parameters: Any) -> Json:
    """The case of one file. A pipeline may alter its arguments, so it gets copies."""
    response = answer(str(FILES / name), **json.loads(json.dumps(parameters)))
    return case(task, f"@{name}", response, **parameters)
