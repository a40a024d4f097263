#!/usr/bin/env python3
"""Time classification and embeddings beside ONNX Runtime and OpenVINO, at each precision."""

import argparse
import json
import math
import random
import selectors
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from statistics import mean, median

from common import has_bfloat16, markdown, remembered, workloads
from engines import Settings, conversation, label, serve
from rounds import alternate, ratio_cell
from run import add_common_options, add_isa_option, positive
from watched import Failure, Watched, encode, head

MODELS = {
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-embeddings": "sentence-transformers/all-MiniLM-L6-v2",
}
PEERS = {
    "float32": ["onnxruntime", "openvino"],
    # ONNX Runtime has no bfloat16 products on x86.
    "bfloat16": ["openvino"],
    "int8": ["onnxruntime", "openvino"],
}
# A peer whose answers are further than this from float32's, on average, is ruined. It is a cosine
# of 0.98 between embeddings, or 0.14 in the probability of one of two classes.
MOST_ERROR = 0.2
REQUESTS, AT_ONCE, WORDS = 256, 32, (5, 200)

Vectors = list[list[float]]
# Answers texts, with the seconds that it took.
Read = Callable[[list[str]], tuple[float, Vectors]]


def texts() -> list[str]:
    """Runs of prose whose lengths are spread evenly on a logarithmic scale."""
    words = " ".join(each["inputs"] for each in workloads()["bart-beam"].requests).split()
    draw, found = random.Random(0), []
    for _ in range(REQUESTS):
        count = round(math.exp(draw.uniform(*map(math.log, WORDS))))
        first = draw.randrange(len(words) - count)
        found.append(" ".join(words[first : first + count]))
    return found


def post_all(server: Watched, bodies: list[bytes]) -> list[bytes]:
    """From one thread, since the client shares the cores that it measures."""
    waiting, answers = iter(enumerate(bodies)), [b""] * len(bodies)
    with selectors.DefaultSelector() as selector:
        connections = [server.send(b"") for _ in range(AT_ONCE)]
        while connections or selector.get_map():
            for connection in connections:
                index, body = next(waiting, (0, b""))
                if body:
                    connection.sendall(head("/invocations", len(body)) + body)
                    selector.register(connection, selectors.EVENT_READ, (index, connection))
                else:
                    connection.close()
            connections = []
            for key, _ in selector.select() if selector.get_map() else []:
                index, connection = key.data
                answers[index] += (more := connection.recv(1 << 16))
                top, _, body = answers[index].partition(b"\r\n\r\n")
                if not more or b"content-length: %d\r\n" % len(body) in top + b"\r\n":
                    selector.unregister(connection)
                    connections.append(connection)
    if failed := [each for each in answers if not each.startswith(b"HTTP/1.1 200")]:
        raise Failure(f"the server answered {failed[0]!r}")
    return [each.partition(b"\r\n\r\n")[2] for each in answers]


@contextmanager
def plimsoll(task: str, precision: str, settings: Settings) -> Iterator[Read]:
    classifies = task == "text-classification"
    parameters = {"return_all_scores": True} if classifies else {}

    def read(texts: list[str]) -> tuple[float, Vectors]:
        bodies = [encode({"inputs": text, "parameters": parameters}) for text in texts]
        began = time.perf_counter()
        answers = map(json.loads, post_all(server, bodies))
        seconds = time.perf_counter() - began
        if classifies:
            return seconds, [[each["score"] for each in answer[0]] for answer in answers]
        return seconds, [answer["embeddings"] for answer in answers]

    with serve(MODELS[task], precision, settings, "--task", task) as server:
        yield read


@contextmanager
def peer(engine: str, task: str, precision: str, settings: Settings) -> Iterator[Read]:
    options = {"engine": engine, "precision": precision, "model": MODELS[task], "task": task}

    def read(texts: list[str]) -> tuple[float, Vectors]:
        seconds, vectors = ask(texts)
        return seconds, vectors

    with conversation("encoder_peers.py", {**options}, settings) as (ask, _):
        yield read


def peers(precision: str, isa: str) -> list[str]:
    """ONNX Runtime cannot be held to an instruction set."""
    return [name for name in PEERS[precision] if not isa or name != "onnxruntime"]


def measure(
    task: str, precision: str, rounds: int, settings: Settings, exact: Vectors
) -> list[str]:
    """A row of the table."""
    asked, rivals = texts(), peers(precision, settings.isa)
    engines, errors, notes = dict[str, Read](), dict[str, float](), dict[str, str]()

    def enter(name: str, engine: AbstractContextManager[Read]) -> None:
        engines[name] = stack.enter_context(engine)
        # This also lets a peer compile for each shape before it is timed.
        errors[name] = mean(map(math.dist, engines[name](asked)[1], exact))

    def speed(name: str) -> float:
        return len(asked) / engines[name](asked)[0]

    with ExitStack() as stack:
        enter("plimsoll", plimsoll(task, precision, settings))
        for name in rivals:
            enter(name, peer(name, task, precision, settings))
            precisions = [it for it in usual_precisions(settings.isa) if name in PEERS[it]]
            for finer in reversed(precisions[: precisions.index(precision)]):
                if errors[name] > MOST_ERROR:
                    notes.setdefault(name, f"{precision} is ruined, at {errors[name]:.2f}")
                    notes[name] += f"; this is {finer}"
                    enter(name, peer(name, task, finer, settings))
        speeds = alternate(f"{task}, {precision}", [*engines], speed, rounds, [rivals])
    cells = {name: f"{median(speeds[name]):,.0f}; {errors[name]:.4f}" for name in speeds}
    cells |= {name: f"{cells[name]} ({note})" for name, note in notes.items()}
    columns = (cells.get(name, "") for name in ["plimsoll", *peers("float32", settings.isa)])
    return [f"{task}, {precision}", *columns, ratio_cell(speeds, "plimsoll", rivals)]


def usual_precisions(isa: str) -> list[str]:
    return [each for each in PEERS if each != "bfloat16" or has_bfloat16(isa)]


def reported_precisions(isa: str) -> list[str]:
    """float32 does not use VNNI, so it is not measured again without."""
    return ["int8"] if isa else usual_precisions(isa)


def table(tasks: list[str], precisions: list[str], rounds: int, settings: Settings) -> str:
    names = ["plimsoll", *peers("float32", settings.isa)]
    rows = [["Texts/s; error", *map(label, names), "Over the fastest peer"]]
    for task in tasks:

        def exact(task: str = task) -> Vectors:
            with plimsoll(task, "float32", settings) as read:
                return read(texts())[1]

        vectors = remembered("vectors", [MODELS[task], texts()], exact)
        rows += [measure(task, each, rounds, settings, vectors) for each in precisions]
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--precisions", nargs="+", choices=PEERS)
    parser.add_argument("--rounds", type=positive, default=7, help="(default: 7)")
    add_common_options(parser)
    add_isa_option(parser)
    options = parser.parse_args()
    if lacking := set(options.precisions or []) - set(usual_precisions(options.isa)):
        parser.error(f"this instruction set has no {lacking.pop()}")
    settings = Settings(options.binary, options.threads, isa=options.isa)
    print(
        table(
            options.tasks,
            options.precisions or reported_precisions(options.isa),
            options.rounds,
            settings,
        )
    )


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
