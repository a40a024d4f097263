"""faster-whisper, or a ViT on ONNX Runtime or OpenVINO, in the benchmark's virtual environment.

It answers files with the seconds that they took, and their texts or labels. The first time on a
machine, it finds the fastest of several ways to batch and to use the cores.
"""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import converse, remembered
from encoder_peers import LOADERS, Options
from PIL import Image

# A file's path, and the language that is spoken in it.
Input = tuple[str, str]
Arrangement = Callable[[list[Input]], list[str]]
# Makes an arrangement from a number of streams and a size of batch.
Arrange = Callable[[int, int], Arrangement]


def whisper(options: Options, _: list[Input]) -> Arrange:
    def convert(path: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(options.model, copy_files=files).convert(str(path))

    def arrange(streams: int, size: int) -> Arrangement:
        from faster_whisper import BatchedInferencePipeline, WhisperModel

        threads = {"cpu_threads": options.threads // streams, "num_workers": streams}
        model = WhisperModel(folder, "cpu", compute_type=options.precision, **threads)
        transcribe = (BatchedInferencePipeline(model) if size > 1 else model).transcribe
        search = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

        def text(each: Input) -> str:
            segments = transcribe(each[0], each[1], without_timestamps=False, **search)[0]
            return "".join(segment.text for segment in segments)

        pool = ThreadPoolExecutor(streams)
        return lambda inputs: list(pool.map(text, inputs))

    folder = str(options.cached("ctranslate2", convert))
    return arrange


def pixels(inputs: list[Input]) -> dict[str, Any]:
    images = [Image.open(path).convert("RGB").resize((224, 224), 2) for path, _ in inputs]
    return {"pixels": np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1}


def vit(options: Options, inputs: list[Input]) -> Arrange:
    def export(path: Path) -> None:
        import torch
        from transformers import AutoModelForImageClassification

        loader = AutoModelForImageClassification
        model = loader.from_pretrained(options.model, attn_implementation="eager").eval()
        example, axes = (torch.zeros(2, 3, 224, 224),), {"pixels": {0: "batch"}}
        torch.onnx.export(
            model, example, path, input_names=["pixels"], dynamic_axes=axes, dynamo=False
        )

    def save_config(path: Path) -> None:
        from transformers import AutoConfig

        AutoConfig.from_pretrained(options.model).to_json_file(path)

    def arrange(streams: int, size: int) -> Arrangement:
        def run(all: list[Input]) -> list[str]:
            batches = [all[at : at + size] for at in range(0, len(all), size)]
            logits = np.concatenate(list(pool.map(lambda it: infer(pixels(it)), batches)))
            return [labels[str(best)] for best in logits.argmax(-1).tolist()]

        infer = LOADERS[options.engine](options, streams, [pixels([it]) for it in inputs[:4]])
        pool = ThreadPoolExecutor(streams)
        return run

    options.cached("model.onnx", export)
    labels = json.loads(options.cached("config.json", save_config).read_text())["id2label"]
    return arrange


def timed(arrangement: Arrangement, inputs: list[Input]) -> tuple[float, list[str]]:
    began = time.perf_counter()
    answers = arrangement(inputs)
    return time.perf_counter() - began, answers


def load(inputs: list[Input], **others: Any) -> Callable[[list[Input]], object]:
    options = Options(**others)
    arrange = (whisper if options.engine == "faster-whisper" else vit)(options, inputs)

    def seconds(choice: tuple[int, int]) -> float:
        return timed(arrange(*choice), inputs[: len(inputs) // 2])[0]

    def search() -> tuple[int, int]:
        return min(((it, size) for it in {1, options.threads} for size in [1, 4]), key=seconds)

    question = [vars(options), [Path(path).name for path, _ in inputs]]
    chosen = arrange(*remembered("media", question, search))
    return lambda asked: timed(chosen, asked)


if __name__ == "__main__":
    converse(lambda options: load(**options))
