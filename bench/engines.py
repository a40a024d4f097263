"""Starting each engine in a process of its own. This needs only the standard library."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common import CACHE, HERE, NO_TELEMETRY, REQUIREMENTS, Generate, Request, Workload
from watched import Failure, Watched

# From the fewest bits to the most.
PRECISIONS = {
    "plimsoll": ["int4", "int8", "bfloat16", "float16", "float32"],
    "openvino": ["int8", "float16", "float32"],
    "ctranslate2": ["int8", "float32"],
    "llama.cpp": ["int4", "int8", "bfloat16", "float32"],
    "transformers": ["bfloat16", "float32"],
}
# The instruction sets without VNNI, and what holds the peers' libraries to each. llama.cpp has a
# build for each, and ONNX Runtime has no such setting.
HELD = {
    isa: {
        "ONEDNN_MAX_CPU_ISA": onednn,
        "OV_CPU_MAX_ISA": onednn,
        "CT2_FORCE_CPU_ISA": isa.upper(),
        "MKL_ENABLE_INSTRUCTIONS": isa.upper(),
    }
    for isa, onednn in [("avx2", "AVX2"), ("avx512", "AVX512_CORE")]
}
ENGINES = [f"{engine}:{each}" for engine, precisions in PRECISIONS.items() for each in precisions]
# A third part is a value of --cpu-kernels.
ENGINES += [f"plimsoll:{each}:{isa}" for each in PRECISIONS["plimsoll"] for isa in HELD]
NAMES = {
    "plimsoll": "Plimsoll",
    "openvino": "OpenVINO",
    "ctranslate2": "CTranslate2",
    "onnxruntime": "ONNX Runtime",
}

# No peer drafts tokens, and forced lengths make text so repetitive that drafts would flatter us.
NO_DRAFTS = "--speculate=0"


class Stopped(Failure):
    """A peer's process ended before it answered."""


@dataclass(frozen=True)
class Engine:
    generate: Generate
    process: int

    def answer(self, requests: list[Request]) -> int:
        """The number of tokens that it generated."""
        return sum(map(len, self.generate(requests)))


@dataclass(frozen=True)
class Settings:
    binary: Path
    threads: int
    batch_size: int = 8
    openvino_config: str = "{}"
    # For `plimsoll serve`.
    flags: tuple[str, ...] = ()
    # A key of HELD, or nothing for all that the processor has.
    isa: str = ""


def label(name: str) -> str:
    return " ".join(NAMES.get(part, part) for part in name.split(":"))


def start(name: str, workload: Workload, settings: Settings) -> AbstractContextManager[Engine]:
    engine, precision, *kernels = name.split(":")
    if engine == "plimsoll":
        held = replace(settings, isa=kernels[0]) if kernels else settings
        return plimsoll(serve(workload.model, precision, held, NO_DRAFTS), workload.concurrency)
    return peer(engine, precision, workload, settings)


def serve(model: str, precision: str, settings: Settings, *flags: str) -> Watched:
    if not settings.binary.is_file():
        raise Failure(f"{settings.binary} is missing: run `cargo build --release`")
    rounding = "--quantize" if precision.startswith("int") else "--dtype"
    usual = ["--model", model, rounding, precision, "--threads", str(settings.threads)]
    usual += [f"--cpu-kernels={settings.isa}"] if settings.isa else []
    # Rounds repeat their prompts, so reusing prefixes would skip work. Logging is part of the work.
    variables = os.environ | {"PREFIX_CACHING": "0", "PLIMSOLL_LOG_LEVEL": "info"}
    return Watched(settings.binary.resolve(), [*usual, *settings.flags, *flags], variables)


def details(server: Watched, request: Request) -> dict[str, Any]:
    parameters = request["parameters"] | {"details": True}
    status, body = server.ask("/generate", request | {"parameters": parameters})
    if status != 200:
        raise Failure(f"the server answered {status}: {body.decode()}")
    return dict(json.loads(body)["details"])


@contextmanager
def plimsoll(server: Watched, concurrency: int) -> Iterator[Engine]:
    def generate(request: Request) -> list[int]:
        return [token["id"] for token in details(server, request)["tokens"]]

    with server, ThreadPoolExecutor(concurrency) as pool:
        yield Engine(lambda requests: list(pool.map(generate, requests)), server.process.pid)


@contextmanager
def conversation(
    script: str, options: dict[str, object], settings: Settings
) -> Iterator[tuple[Callable[[Any], Any], int]]:
    """A way to ask a script that calls `converse`, and its process. A failure shows its log."""
    command = [str(peers_python()), str(HERE / script)]
    pipe, environment = subprocess.PIPE, os.environ | NO_TELEMETRY | HELD.get(settings.isa, {})
    # Or a peer's start could include compiling all the Python that it imports.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def ask(question: object) -> Any:
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(question), file=child.stdin, flush=True)
        if not (reply := child.stdout.readline()):
            log.seek(0)
            raise Stopped(f"{options['engine']} stopped:\n{log.read()[-3000:]}")
        return json.loads(reply)

    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        ) as child,
    ):
        try:
            ask(options | {"threads": settings.threads, "isa": settings.isa})
            yield ask, child.pid
        finally:
            child.terminate()


@contextmanager
def peer(engine: str, precision: str, workload: Workload, settings: Settings) -> Iterator[Engine]:
    options = {
        "engine": engine,
        "precision": precision,
        "model": workload.model,
        "concurrency": workload.concurrency,
        "batch_size": settings.batch_size,
        "openvino_config": settings.openvino_config,
    }
    if engine == "llama.cpp":
        # It sizes its cache, and chooses its settings, for the requests that it will get.
        options["requests"] = workload.requests
    script = "llama_peer.py" if engine == "llama.cpp" else "peers.py"
    with conversation(script, options, settings) as (ask, process):
        yield Engine(ask, process)


def peers_python() -> Path:
    """The interpreter of a virtual environment that holds the pinned requirements."""
    folder, requirements = CACHE / "venv", REQUIREMENTS
    python, installed = folder / "bin/python", folder / "requirements.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", str(folder)],
            [str(python), "-m", "pip", "install", "--quiet", "--requirement", str(requirements)],
        ):
            if subprocess.run(command, stdout=sys.stderr).returncode != 0:
                raise Failure(f"`{' '.join(command)}` failed")
        installed.write_text(requirements.read_text())
    return python
