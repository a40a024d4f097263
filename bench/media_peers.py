"""faster-whisper, or a ViT on ONNX Runtime or OpenVINO, in the benchmark's virtual environment.

It takes its options as JSON, and answers each line of files on standard input with a line of texts
or labels. The first line also chooses the fastest of several ways to batch and to use the cores.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from encoder_peers import LOADERS, Options
from PIL import Image

# A file's path, and the language that is spoken in it.
Input = tuple[str, str]
Arrangement = tuple[str, Callable[[list[Input]], list[str]]]


def whispers(options: Options, _: list[Input]) -> Iterator[Arrangement]:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    def convert(path: Path) -> None:
        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(options.model, copy_files=files).convert(str(path))

    def arrange(streams: int, is_batched: bool) -> Arrangement:
        threads = {"cpu_threads": options.threads // streams, "num_workers": streams}
        model = WhisperModel(folder, "cpu", compute_type=options.precision, **threads)
        transcribe = (BatchedInferencePipeline(model) if is_batched else model).transcribe
        search = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

        def text(each: Input) -> str:
            segments = transcribe(each[0], each[1], without_timestamps=False, **search)[0]
            return "".join(segment.text for segment in segments)

        pool = ThreadPoolExecutor(streams)
        return f"streams: {streams}; batched: {is_batched}", lambda all: list(pool.map(text, all))

    folder = str(options.cached("ctranslate2", convert))
    return (arrange(it, is_batched) for it in {1, options.threads} for is_batched in [False, True])


def pixels(inputs: list[Input]) -> dict[str, Any]:
    images = [Image.open(path).convert("RGB").resize((224, 224), 2) for path, _ in inputs]
    return {"pixels": np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1}


def vits(options: Options, inputs: list[Input]) -> Iterator[Arrangement]:
    import torch
    from transformers import AutoConfig, AutoModelForImageClassification

    def export(path: Path) -> None:
        loader = AutoModelForImageClassification
        model = loader.from_pretrained(options.model, attn_implementation="eager").eval()
        example, axes = (torch.zeros(2, 3, 224, 224),), {"pixels": {0: "batch"}}
        torch.onnx.export(
            model, example, path, input_names=["pixels"], dynamic_axes=axes, dynamo=False
        )

    def arrange(infer: Any, streams: int, size: int) -> Arrangement:
        def run(all: list[Input]) -> list[str]:
            batches = [all[at : at + size] for at in range(0, len(all), size)]
            logits = np.concatenate(list(pool.map(lambda it: infer(pixels(it)), batches)))
            return [labels[best] for best in logits.argmax(-1).tolist()]

        pool = ThreadPoolExecutor(streams)
        return f"streams: {streams}; batches of {size}", run

    options.cached("model.onnx", export)
    labels = AutoConfig.from_pretrained(options.model).id2label
    for streams in {1, options.threads}:
        infer = LOADERS[options.engine](options, streams, [pixels([it]) for it in inputs[:4]])
        yield from (arrange(infer, streams, size) for size in [1, 4])


def timed(arrangement: Arrangement, inputs: list[Input]) -> tuple[float, list[str]]:
    began = time.perf_counter()
    answers = arrangement[1](inputs)
    return time.perf_counter() - began, answers


def main() -> None:
    # Libraries print to standard output too, so replies get a copy of it and they get the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    options, chosen = Options(**json.loads(sys.argv[1])), None
    arrangements = whispers if options.engine == "faster-whisper" else vits
    for inputs in map(json.loads, sys.stdin):
        if not chosen:
            trial = inputs[: len(inputs) // 2]
            chosen = min(arrangements(options, inputs), key=lambda each: timed(each, trial)[0])
            print(f"{options.engine} chose {chosen[0]}", file=sys.stderr)
        print(json.dumps(timed(chosen, inputs)), file=replies, flush=True)


if __name__ == "__main__":
    main()
