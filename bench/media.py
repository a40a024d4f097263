#!/usr/bin/env python3
"""Time Whisper beside faster-whisper, and ViT beside ONNX Runtime and OpenVINO."""

import argparse
import base64
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from common import HERE, has_bfloat16, markdown
from encoders import post_all
from engines import NO_DRAFTS, Settings, conversation, label, serve
from rounds import alternate, ratio_cell
from run import add_common_options, positive
from watched import Failure, encode

FILES = HERE.parent / "tests/fixtures/files"
WHISPER, VIT = "openai/whisper-base", "google/vit-base-patch16-224"
# Each file with the language that every engine is told, so that none has to detect it.
RECORDINGS = [("ship.flac", "en"), ("ship.mp3", "en"), ("hafen.ogg", "de"), ("harbour.ogg", "en")]
IMAGES = [("boat.jpg", ""), ("progressive.jpg", ""), ("boat.png", ""), ("boat.webp", "")]
INPUTS = {WHISPER: RECORDINGS * 2, VIT: IMAGES * 4}
# The files that each engine answers before it is timed.
WARM_UP = 2
PEERS = {
    (WHISPER, "float32"): ["faster-whisper"],
    (WHISPER, "int8"): ["faster-whisper"],
    (VIT, "float32"): ["onnxruntime", "openvino"],
    (VIT, "bfloat16"): ["openvino"],
    (VIT, "int8"): ["onnxruntime", "openvino"],
}

# Answers all of a model's inputs. It gives the seconds, and each one's text or best label.
Read = Callable[[], tuple[float, list[str]]]


@contextmanager
def plimsoll(model: str, precision: str, settings: Settings) -> Iterator[Read]:
    def body(name: str, language: str) -> bytes:
        parameters = {"language": language, "return_timestamps": True} if language else {}
        inputs = base64.b64encode((FILES / name).read_bytes()).decode()
        return encode({"inputs": inputs, "parameters": parameters})

    def read() -> tuple[float, list[str]]:
        began = time.perf_counter()
        answers = list(map(json.loads, post_all(server, bodies)))
        seconds = time.perf_counter() - began
        return seconds, [it["text"] if model == WHISPER else it[0]["label"] for it in answers]

    bodies = [body(*each) for each in INPUTS[model]]
    with serve(model, precision, settings, "--fallback", "never", NO_DRAFTS) as server:
        post_all(server, bodies[:WARM_UP])
        yield read


@contextmanager
def peer(engine: str, model: str, precision: str, settings: Settings) -> Iterator[Read]:
    options = {"engine": engine, "precision": precision, "model": model, "task": ""}
    inputs = [(str(FILES / name), language) for name, language in INPUTS[model]]

    def read() -> tuple[float, list[str]]:
        seconds, answers = ask(inputs)
        return seconds, answers

    with conversation("media_peers.py", {**options, "inputs": inputs}, settings) as (ask, _):
        ask(inputs[:WARM_UP])
        yield read


def measure(model: str, precision: str, rounds: int, settings: Settings) -> list[str]:
    """A row of the table."""
    title, peers = f"{model.split('/')[-1]}, {precision}", PEERS[model, precision]

    def speed(name: str) -> float:
        seconds, answers = engines[name]()
        # So that a reader can see that all of them did the same work.
        print(f"{name}: {[answer[:60] for answer in answers[:4]]}", file=sys.stderr)
        return len(answers) / seconds

    with ExitStack() as stack:
        engines = {"plimsoll": stack.enter_context(plimsoll(model, precision, settings))}
        for name in peers:
            engines[name] = stack.enter_context(peer(name, model, precision, settings))
        speeds = alternate(title, [*engines], speed, rounds, [peers])
    others = "; ".join(f"{label(name)} {median(speeds[name]):.2f}" for name in peers)
    ours = f"{median(speeds['plimsoll']):.2f}"
    return [title, ours, others, ratio_cell(speeds, "plimsoll", peers)]


def usual_precisions() -> list[str]:
    return ["float32", "int8"] + ["bfloat16"] * has_bfloat16()


def main() -> None:
    usual = usual_precisions()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=INPUTS, default=[*INPUTS])
    parser.add_argument("--precisions", nargs="+", choices=usual, default=usual)
    parser.add_argument("--rounds", type=positive, default=3, help="(default: 3)")
    add_common_options(parser)
    options = parser.parse_args()
    settings = Settings(options.binary, options.threads)
    chosen = [it for it in PEERS if it[0] in options.models and it[1] in options.precisions]
    rows = [measure(*each, options.rounds, settings) for each in chosen]
    print(markdown([["Files/s", "Plimsoll", "Peers", "Over the fastest peer"], *rows]))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
