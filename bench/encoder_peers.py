"""ONNX Runtime or OpenVINO running an encoder, in the benchmark's virtual environment.

It answers texts with the seconds that they took and their vectors. The first time on a machine, it
finds the fastest of several ways to batch and to use the cores.
"""

import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from common import CACHE, cached, converse, remembered
from tokenizers import Tokenizer

NAMES = ["input_ids", "attention_mask"]
BATCH_SIZES = [1, 4, 8, 32]

# From the arrays of a padded batch to a vector for each of its texts.
Infer = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Options:
    engine: str
    precision: str
    model: str
    task: str
    threads: int
    isa: str

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        return cached(CACHE / "encoders" / self.model.replace("/", "--") / name, write)


def export(options: Options, path: Path) -> None:
    """With the pooling or the softmax in the graph, where it is fastest."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    classifies = options.task == "text-classification"
    loader = AutoModelForSequenceClassification if classifies else AutoModel
    model = loader.from_pretrained(options.model, attn_implementation="eager").eval()

    def forward(input_ids: Any, attention_mask: Any) -> Any:
        bias = (1.0 - attention_mask[:, None, None, :].float()) * -10_000.0
        output = model(input_ids=input_ids, attention_mask=bias)[0]
        if classifies:
            return output.softmax(-1)
        return torch.nn.functional.normalize((output * attention_mask[..., None]).sum(1))

    whole = torch.nn.ModuleList([model])
    whole.forward = forward
    example = torch.ones(2, 9, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "tokens"} for name in NAMES}
    torch.onnx.export(
        whole, (example, example), path, input_names=NAMES, dynamic_axes=axes, dynamo=False
    )


def exported(options: Options) -> Path:
    return options.cached("model.onnx", lambda path: export(options, path))


def load_onnxruntime(options: Options, streams: int, _: list[dict[str, Any]]) -> Infer:
    import onnxruntime

    def fuse(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        fused = optimize_model(str(exported(options)), "bert", opt_level=0)
        print(fused.get_fused_operator_statistics(), file=sys.stderr)
        fused.save_model_to_file(str(path))

    def quantize(path: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        untyped_are_floats = {"DefaultTensorType": 1}
        quantize_dynamic(model, path, per_channel=True, extra_options=untyped_are_floats)

    model = options.cached("fused.onnx", fuse)
    if options.precision == "int8":
        model = options.cached("int8.onnx", quantize)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads // streams
    session = onnxruntime.InferenceSession(model, settings)
    return lambda batch: session.run(None, batch)[0]


def load_openvino(options: Options, streams: int, samples: list[dict[str, Any]]) -> Infer:
    import threading

    import openvino

    def quantize(path: Path) -> None:
        import nncf

        kind, data = nncf.ModelType.TRANSFORMER, nncf.Dataset(samples)
        quantized = nncf.quantize(core.read_model(model), data, model_type=kind)
        openvino.save_model(quantized, path, compress_to_fp16=False)

    core, model = openvino.Core(), exported(options)
    if options.precision == "int8":
        model = options.cached("int8.xml", quantize)
    config: dict[str, Any] = {"INFERENCE_NUM_THREADS": options.threads, "NUM_STREAMS": streams}
    if options.precision != "int8" or options.isa:
        config |= {"INFERENCE_PRECISION_HINT": "bf16" if options.precision == "bfloat16" else "f32"}
    compiled, own = core.compile_model(model, "CPU", config), threading.local()

    def infer(batch: dict[str, Any]) -> Any:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(batch)[0]

    return infer


LOADERS = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}


def load_tokenizer(options: Options) -> Tokenizer:
    def write(path: Path) -> None:
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(options.model).backend_tokenizer.save(str(path))

    tokenizer = Tokenizer.from_file(str(options.cached("tokenizer.json", write)))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def padded(rows: list[list[int]]) -> dict[str, Any]:
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


@dataclass(frozen=True)
class Arrangement:
    tokenizer: Tokenizer
    infer: Infer
    streams: ThreadPoolExecutor
    batch_size: int

    def run(self, texts: list[str]) -> tuple[float, list[list[float]]]:
        """The seconds, and the vectors. Texts are sorted by length, to spare it padding."""
        began = time.perf_counter()
        rows = [each.ids for each in self.tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        size = self.batch_size
        batches = [[rows[i] for i in order[at : at + size]] for at in range(0, len(rows), size)]
        results = list(self.streams.map(lambda batch: self.infer(padded(batch)), batches))
        seconds = time.perf_counter() - began
        return seconds, np.concatenate(results)[np.argsort(order)].tolist()


def fastest(options: Options, texts: list[str]) -> Arrangement:
    tokenizer = load_tokenizer(options)
    samples = [padded([tokenizer.encode(text).ids]) for text in texts[:64]]

    @cache
    def loaded(streams: int) -> Infer:
        return LOADERS[options.engine](options, streams, samples)

    def arrange(streams: int, size: int) -> Arrangement:
        return Arrangement(tokenizer, loaded(streams), ThreadPoolExecutor(streams), size)

    def search() -> tuple[int, int]:
        seconds: dict[tuple[int, int], float] = {}
        for streams in {1, options.threads}:
            previous = math.inf
            for size in BATCH_SIZES:
                # The first pass compiles for each shape.
                arrangement = arrange(streams, size)
                seconds[streams, size] = min(arrangement.run(texts[::2])[0] for _ in range(2))
                if seconds[streams, size] > previous:
                    break
                previous = seconds[streams, size]
        return min(seconds, key=lambda choice: seconds[choice])

    return arrange(*remembered("encoder", [vars(options), texts], search))


def load(options: Options) -> Callable[[list[str]], object]:
    chosen: list[Arrangement] = []

    def answer(texts: list[str]) -> object:
        if not chosen:
            chosen.append(fastest(options, texts))
        return chosen[0].run(texts)

    return answer


if __name__ == "__main__":
    converse(lambda options: load(Options(**options)))
