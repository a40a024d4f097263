"""What an engine costs besides its speed: time to start, memory, idle CPU, and longer prompts."""

import os
import statistics
import time
from dataclasses import replace
from pathlib import Path

import roofline
from common import Workload, asking, markdown
from engines import Engine, Settings, label, start
from run import able
from watched import MIB, children, peak

SMALL = ("--max-total-tokens", "1024", "--max-batch-size", "1")
ENGINES = ["plimsoll:int8", "openvino:int8", "ctranslate2:int8", "llama.cpp:int8"]
# A start that takes longer than this is timed once.
SLOW_SECONDS = 3
IDLE_SECONDS = 3
TIMED_TOKENS = 48


def first_answer(name: str, workload: Workload, settings: Settings) -> float:
    began = time.perf_counter()
    with start(name, workload, settings) as engine:
        engine.answer([asking("The weather today is", 8)])
        return time.perf_counter() - began


def start_cell(name: str, workload: Workload, rounds: int, settings: Settings) -> str:
    # This run also converts the model for a peer, and brings its files into the page cache.
    with start(name, workload, replace(settings, flags=SMALL)) as engine:
        engine.answer(workload.requests[:1])
        most = peak(engine.process)
    seconds = [first_answer(name, workload, settings)]
    if seconds[0] < SLOW_SECONDS:
        seconds += [first_answer(name, workload, settings) for _ in range(rounds - 1)]
    return f"{statistics.median(seconds):.2f}; {most / MIB:,.0f}"


def start_and_memory(workloads: list[Workload], rounds: int, settings: Settings) -> str:
    rows = [["Seconds to the first answer; peak MiB", *(Path(w.model).name for w in workloads)]]
    for name in ENGINES:
        cells = (
            start_cell(name, workload, rounds, settings) if able([name], workload.model) else ""
            for workload in workloads
        )
        rows.append([label(name), *cells])
    return markdown(rows)


def cpu_seconds(process: int) -> float:
    stats = (Path(f"/proc/{one}/stat").read_text() for one in [process, *children(process)])
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def token_seconds(engine: Engine, text: str) -> float:
    """The difference of two requests leaves the prompt's time out."""

    def timed(tokens: int) -> float:
        began = time.perf_counter()
        engine.answer([asking(text, tokens)])
        return time.perf_counter() - began

    short, long = (min(timed(tokens) for _ in range(3)) for tokens in (1, 1 + TIMED_TOKENS))
    return (long - short) / TIMED_TOKENS


def longer_prompts(workloads: list[Workload], settings: Settings) -> str:
    head = ["ms a token", "At 10 times the prompt", "Growth", "Growth in bytes read", "Idle CPU"]
    rows = [["int8", *head]]
    for workload in workloads:
        text, prompt = (
            workload.requests[0]["inputs"],
            workload.input_tokens / len(workload.requests),
        )
        with start("plimsoll:int8", workload, settings) as engine:
            usual, longer = (token_seconds(engine, " ".join([text] * times)) for times in (1, 10))
            time.sleep(0.1)
            before = cpu_seconds(engine.process)
            time.sleep(IDLE_SECONDS)
            idle = cpu_seconds(engine.process) - before
        read = [
            roofline.step_bytes(workload.model, "int8", 1, times * prompt + TIMED_TOKENS / 2)
            for times in (1, 10)
        ]
        growths = [f"{ratio:.2f}" for ratio in (longer / usual, read[1] / read[0])]
        times = [f"{1000 * seconds:.2f}" for seconds in (usual, longer)]
        rows.append([workload.name, *times, *growths, f"{idle:.2f} s in {IDLE_SECONDS} s"])
    return markdown(rows)
