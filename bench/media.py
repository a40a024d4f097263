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

from common import HERE, cpu_info, markdown
from encoders import post_all
from engines import Settings, peers_python, process, serve
from run import add_common_options, positive
from watched import Failure, encode

FILES = HERE.parent / "tests/fixtures/files"
WHISPER, VIT = "openai/whisper-base", "google/vit-base-patch16-224"
# Each file with the language that every engine is told, so that none has to detect it.
RECORDINGS = [("ship.flac", "en"), ("ship.mp3", "en"), ("hafen.ogg", "de"), ("harbour.ogg", "en")]
IMAGES = [("boat.jpg", ""), ("progressive.jpg", ""), ("boat.png", ""), ("boat.webp", "")]
INPUTS = {WHISPER: RECORDINGS * 4, VIT: IMAGES * 8}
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
    with serve(model, precision, settings, "--fallback", "never") as server:
        yield read


@contextmanager
def peer(engine: str, model: str, precision: str, threads: int) -> Iterator[Read]:
    options = {"engine": engine, "precision": precision, "model": model, "task": ""}
    argument = json.dumps(options | {"threads": threads})

    def read() -> tuple[float, list[str]]:
        assert child.stdin and child.stdout
        inputs = [(str(FILES / name), language) for name, language in INPUTS[model]]
        print(json.dumps(inputs), file=child.stdin, flush=True)
        if not (reply := child.stdout.readline()):
            raise Failure(f"{engine} stopped")
        seconds, answers = json.loads(reply)
        return seconds, answers

    with process([str(peers_python()), str(HERE / "media_peers.py"), argument]) as child:
        yield read


def measure(model: str, precision: str, rounds: int, settings: Settings) -> list[str]:
    """A row of the table."""
    speeds: dict[str, list[float]] = {}
    with ExitStack() as stack:
        engines = {"plimsoll": stack.enter_context(plimsoll(model, precision, settings))}
        for name in PEERS[model, precision]:
            engines[name] = stack.enter_context(peer(name, model, precision, settings.threads))
        for name, read in engines.items():
            # So that a reader can see that all of them did the same work.
            print(f"{name} {precision}: {read()[1][:4]}", file=sys.stderr)
        for turn in range(rounds):
            for name in reversed(engines) if turn % 2 else engines:
                # A peer's threads spin for a while after its turn.
                time.sleep(0.3)
                speeds.setdefault(name, []).append(len(INPUTS[model]) / engines[name]()[0])
    ours = speeds.pop("plimsoll")
    best = max(speeds.values(), key=median)
    ratio = median(own / theirs for own, theirs in zip(ours, best, strict=True))
    others = "; ".join(f"{name} {median(each):.2f}" for name, each in speeds.items())
    return [f"{model}, {precision}", f"{median(ours):.2f}", others, f"**{ratio:.2f}**"]


def main() -> None:
    usual = ["float32", "int8"] + ["bfloat16"] * ("avx512_bf16" in cpu_info("flags"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=INPUTS, default=[*INPUTS])
    parser.add_argument("--precisions", nargs="+", choices=usual, default=usual)
    parser.add_argument("--rounds", type=positive, default=3, help="(default: 3)")
    add_common_options(parser)
    options = parser.parse_args()
    settings = Settings(options.binary, options.threads)
    chosen = [it for it in PEERS if it[0] in options.models and it[1] in options.precisions]
    rows = [measure(*each, options.rounds, settings) for each in chosen]
    print(markdown([["Files/s", "Plimsoll", "Peers", "Over the faster"], *rows]))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
