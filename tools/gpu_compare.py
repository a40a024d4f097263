"""Holds `plimsoll selftest`'s figures to their targets, beside PyTorch on the same GPU.

`products` times cuBLASLt on each of the model's shapes, `prompts` times it and PyTorch's attention
on one layer of a long prompt, and `generation` times transformers on the same requests. Both sides
use random weights, and neither tokenizes. Other flags go to `selftest`. The exit status is 1 if a
target is missed. With `--device emulated:1` PyTorch runs on the CPU, which tries this script and
measures nothing.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

FIGURES_VERSION = 1
# Several times the largest L2 cache, so that the peer's weights come from memory too.
ROTATED_BYTES = 512 << 20
MOST_COPIES = 128

Figures = dict[str, Any]


class Ratio(NamedTuple):
    check: str
    found: float
    target: float | None = None


def seconds(device: Any, work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def replayed_seconds(device: Any, work: Callable[[], object]) -> float:
    """Timed as ours are, from a graph."""
    seconds(device, work)
    replay = work
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        replay = graph.replay
    repeats = 1 + int(0.05 / min(seconds(device, replay) for _ in range(2)))
    return seconds(device, lambda: [replay() for _ in range(repeats)]) / repeats


def product_seconds(device: Any, timing: Figures) -> float:
    """Like ours, it goes through many matrices in turn."""
    rows, (inputs, outputs) = timing["rows"], timing["widths"]
    copies = min(MOST_COPIES, 1 + ROTATED_BYTES // (2 * inputs * outputs))
    matrices = torch.randn(copies, outputs, inputs).unbind()
    given, made = torch.randn(rows, inputs), torch.empty(rows, outputs)
    each = replayed_seconds(device, lambda: [torch.mm(given, it.T, out=made) for it in matrices])
    return each / copies


def timings(figures: Figures, kernel: str) -> list[Figures]:
    return [timing for timing in figures["on_gpus"]["kernels"] if timing["kernel"] == kernel]


def prompt_target(device: Any) -> float:
    """From the H100 on, cuBLAS has a faster matrix instruction than the one that we use."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return 0.6 if is_hopper else 0.8


def products(figures: Figures, device: Any) -> Iterator[Ratio]:
    most_decoded = len(figures["together"]["lengths"])
    for timing in timings(figures, "product"):
        rows, (inputs, outputs), ours = timing["rows"], timing["widths"], timing["seconds"]
        line = f"{rows:5} x {inputs:5} x {outputs:6}, {ours * 1e6:8.1f} µs. Over cuBLASLt"
        target = 1.0 if rows <= most_decoded else prompt_target(device)
        yield Ratio(line, product_seconds(device, timing) / ours, target)


def prompts(figures: Figures, device: Any, folder: Path) -> Iterator[Ratio]:
    """It is for a model whose `config.json` has Llama's keys."""
    attention = max(timings(figures, "attend"), key=lambda timing: timing["rows"])
    rows = attention["rows"]
    layer = [timing for timing in timings(figures, "product") if timing["rows"] == rows]
    ours = sum(timing["seconds"] for timing in layer)
    peer = sum(product_seconds(device, timing) for timing in layer)
    yield Ratio(f"products of {rows} rows, over cuBLASLt", peer / ours, prompt_target(device))

    config = json.loads((folder / "config.json").read_text())
    heads = config["num_attention_heads"]
    size = attention["widths"][0] // heads
    queries = torch.randn(1, heads, rows, size)
    keys, values = torch.randn(2, 1, config.get("num_key_value_heads", heads), rows, size)
    attend = torch.nn.functional.scaled_dot_product_attention
    peer = replayed_seconds(
        device, lambda: attend(queries, keys, values, is_causal=True, enable_gqa=True)
    )
    yield Ratio(f"attention of {rows} rows, over PyTorch's", peer / attention["seconds"])


def generation(
    figures: Figures, device: Any, folder: Path, batch_sizes: list[int]
) -> Iterator[Ratio]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(
        config, torch_dtype=torch.get_default_dtype()
    )
    model.eval()

    def generate(lengths: list[list[int]]) -> None:
        """A static batch is padded to its longest input, and runs to its longest output."""
        longest, new = map(max, zip(*lengths, strict=True))
        mask = torch.arange(longest) < torch.tensor([[length] for length, _ in lengths])
        output = model.generate(
            input_ids=torch.randint(3, config.vocab_size, mask.shape),
            attention_mask=(mask if config.is_encoder_decoder else mask.flip(1)).long(),
            min_new_tokens=new,
            max_new_tokens=new,
            do_sample=False,
            num_beams=1,
            pad_token_id=0,
            decoder_start_token_id=0,
        )
        assert output.shape[1] == new + (1 if config.is_encoder_decoder else longest)

    def best(lengths: list[list[int]]) -> float:
        return min(seconds(device, lambda: generate(lengths)) for _ in range(3))

    [[length, new]], ours = figures["alone"]["lengths"], figures["alone"]["decoding"]
    peer = (new - 1) / (best([[length, new]]) - best([[length, 1]]))
    print(f"One request decodes {ours:.1f} tokens a second, and with transformers {peer:.1f}")
    yield Ratio("One request, of the bandwidth's limit", figures["on_gpus"]["bandwidth_share"], 0.7)
    yield Ratio("One request, over transformers", ours / peer, 3)

    mixed = figures["on_gpus"]["mixed"]
    ordered, ours = sorted(mixed["lengths"]), mixed["throughput"]

    def throughput(size: int) -> float:
        batches = [ordered[first : first + size] for first in range(0, len(ordered), size)]
        took = seconds(device, lambda: list(map(generate, batches)))
        return float(sum(new for _, new in ordered) / took)

    print(f"A mixed batch of {len(ordered)} gives {ours:.1f} tokens a second")
    judged, *others = batch_sizes
    line = "A mixed batch, over transformers in batches of {}".format
    yield Ratio(line(judged), ours / throughput(judged), 5)
    for size in others:
        try:
            yield Ratio(line(size), ours / throughput(size))
        except torch.OutOfMemoryError:
            print(f"{line(size)}: it ran out of memory")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("stage", choices=["products", "prompts", "generation"])
    parser.add_argument("--model", type=Path, required=True, help="a folder with config.json")
    parser.add_argument("--binary", default="target/release/plimsoll")
    parser.add_argument("--device", default="cuda:0", choices=["cuda:0", "emulated:1"])
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16"])
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[8, 32], help="the first is judged"
    )
    parser.add_argument("--figures", type=Path, help="what `selftest --json` gave, if it has run")
    parser.add_argument("--json", action="store_true", help="print each ratio as a line of JSON")
    options, flags = parser.parse_known_args()

    if options.figures:
        figures = json.loads(options.figures.read_text())
    else:
        # Ours goes first, since a context of PyTorch's would count against its plan.
        flags += ["--model", options.model, "--device", options.device, "--dtype", options.dtype]
        command = [options.binary, "selftest", "--json", *flags]
        ours = subprocess.run(command, stdout=subprocess.PIPE)
        if ours.returncode:
            return ours.returncode
        figures = json.loads(ours.stdout)
    if figures["version"] != FIGURES_VERSION:
        parser.error(f"{options.binary} is of another version than this script")

    device = torch.device("cpu" if options.device.startswith("emulated") else options.device)
    torch.set_default_dtype(getattr(torch, options.dtype))
    torch.set_default_device(device)
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.backends.cuda.preferred_blas_library("cublaslt")
    ratios = {
        "products": products(figures, device),
        "prompts": prompts(figures, device, options.model),
        "generation": generation(figures, device, options.model, options.batch_sizes),
    }
    verdicts = []
    for ratio in ratios[options.stage]:
        line = f"{ratio.check}: {ratio.found:.2f}"
        if ratio.target is not None:
            verdicts.append(ratio.found >= ratio.target)
            line += f", against a target of {ratio.target}{'' if verdicts[-1] else '  MISSED'}"
        print(json.dumps(ratio._asdict()) if options.json else line, flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} targets are met.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
