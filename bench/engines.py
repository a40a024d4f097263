"""Starting each engine in a process of its own. This needs only the standard library."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from common import CACHE, HERE, NO_TELEMETRY, Request, Workload

PRECISIONS = {
    "plimsoll": ["int8", "bfloat16", "float16", "float32"],
    "openvino": ["int8", "float16", "float32"],
    "ctranslate2": ["int8", "float32"],
    "transformers": ["bfloat16", "float32"],
}
ENGINES = [f"{engine}:{each}" for engine, precisions in PRECISIONS.items() for each in precisions]
# Seconds. Starting may include a download.
PATIENCE = 1800
# The server is on loopback, so no proxy applies.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# Answers requests, and returns the number of tokens that it generated.
Engine = Callable[[list[Request]], int]


class Failure(Exception):
    """The benchmark cannot go on."""


@dataclass(frozen=True)
class Settings:
    binary: Path
    threads: int
    batch_size: int
    openvino_config: str


def start(name: str, workload: Workload, settings: Settings) -> AbstractContextManager[Engine]:
    engine, precision = name.split(":")
    if engine == "plimsoll":
        return plimsoll(precision, workload, settings)
    return peer(engine, precision, workload, settings)


@contextmanager
def process(command: list[str], variables: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    """Run a command for the length of a block. Its log is shown only if something fails."""
    pipe, environment = subprocess.PIPE, os.environ | NO_TELEMETRY | variables
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        ) as child,
    ):
        try:
            yield child
        except Exception:
            log.seek(0)
            print(f"The log of {' '.join(command)}:\n{log.read()[-3000:]}", file=sys.stderr)
            raise
        finally:
            child.terminate()


@contextmanager
def plimsoll(precision: str, workload: Workload, settings: Settings) -> Iterator[Engine]:
    if not settings.binary.is_file():
        raise Failure(f"{settings.binary} is missing: run `cargo build --release`")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [str(settings.binary.resolve()), "serve", "--model", workload.model]
    command += ["--quantize" if precision == "int8" else "--dtype", precision]
    command += ["--port", str(port), "--threads", str(settings.threads)]

    # Rounds repeat their prompts, so reusing prefixes would skip work.
    with (
        process(command, {"PREFIX_CACHING": "0"}) as server,
        ThreadPoolExecutor(workload.concurrency) as pool,
    ):
        await_health(server, url)
        yield lambda requests: sum(pool.map(lambda request: generate(url, request), requests))


def await_health(server: subprocess.Popen[str], url: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), HTTP.open(f"{url}/ping", timeout=5):
            return
        time.sleep(0.1)
    raise Failure("the server did not start")


def generate(url: str, request: Request) -> int:
    body = json.dumps(request | {"parameters": request["parameters"] | {"details": True}})
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(f"{url}/generate", body.encode(), headers)
    try:
        with HTTP.open(call, timeout=PATIENCE) as response:
            return int(json.load(response)["details"]["generated_tokens"])
    except urllib.error.HTTPError as error:
        raise Failure(f"the server answered {error.code}: {error.read().decode()}") from error


@contextmanager
def peer(engine: str, precision: str, workload: Workload, settings: Settings) -> Iterator[Engine]:
    options = {
        "engine": engine,
        "precision": precision,
        "model": workload.model,
        "concurrency": workload.concurrency,
        "threads": settings.threads,
        "batch_size": settings.batch_size,
        "openvino_config": settings.openvino_config,
    }
    with process([str(peers_python()), str(HERE / "peers.py"), json.dumps(options)], {}) as child:

        def answer(requests: list[Request]) -> int:
            assert child.stdin and child.stdout
            print(json.dumps(requests), file=child.stdin, flush=True)
            if not (reply := child.stdout.readline()):
                raise Failure(f"{engine} stopped")
            return int(reply)

        yield answer


def peers_python() -> Path:
    """The interpreter of a virtual environment that holds the pinned requirements."""
    folder, requirements = CACHE / "venv", HERE / "requirements.txt"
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
