"""A server seen from outside: its processes, their memory, and its answers. Linux only."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self, TypeVar

MIB = 1 << 20
ROOT = Path(__file__).resolve().parent.parent
RELEASE = ROOT / "target/release/plimsoll"

T = TypeVar("T")


class Failure(Exception):
    """The server broke a promise, or did not start."""


def until(condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds} s for {what}")
        time.sleep(0.005)
    return value


def status_bytes(process: int, key: str) -> int:
    """A size from /proc/PID/status, or 0 if the process is gone."""
    with suppress(OSError):
        line = re.search(rf"^{key}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text(), re.M)
        return int(line[1]) * 1024 if line else 0
    return 0


def children(process: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == process:
                found.append(int(stat.parent.name))
    return found


def is_helper(process: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{process}/cmdline").read_text().split("\0")[1:2] == ["helper"]
    return False


def resident(process: int) -> int:
    """Summed over a process and its children, so pages that they share count twice."""
    return sum(status_bytes(one, "VmRSS") for one in [process, *children(process)])


def peak(process: int) -> int:
    """The same for the kernel's high-water marks, which miss no moment as sampling would."""
    return sum(status_bytes(one, "VmHWM") for one in [process, *children(process)])


def encode(body: object) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def head(path: str, length: int) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


class Watched:
    """`plimsoll serve` on a free port of the loopback interface, ready once it is entered."""

    def __init__(
        self,
        binary: Path,
        flags: Sequence[object],
        env: Mapping[str, str] | None = None,
        confine: Callable[[], None] | None = None,
    ) -> None:
        """`confine` runs in the new process before the server does, to put it under a limit."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [str(binary), "serve", *map(str, flags), "--host", "127.0.0.1", "--port", "0"]
        quiet = {"PLIMSOLL_LOG_LEVEL": "info,request=error", **(env or os.environ)}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=quiet, preexec_fn=confine)

    def __enter__(self) -> Self:
        try:
            self.port = int(until(self._ready_port, "the server to start", 3600))
            self.info: dict[str, Any] = json.loads(self.ask("/info")[1])
        except BaseException:
            self.__exit__()
            raise
        self.planned: int = self.info["plan"]["host"]["planned_bytes"]
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def _ready_port(self) -> str | None:
        if self.process.poll() is not None:
            raise Failure(f"the server did not start:\n{self.log}")
        line = re.search(r"ready on http://.*:(\d+)", self.log)
        return line[1] if line else None

    @property
    def log(self) -> str:
        return self._log.read_text()

    def client(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def ask(self, path: str, body: object = None) -> tuple[int, bytes]:
        """The status and the body of the answer to a POST, or with no body to a GET."""
        with closing(self.client()) as client:
            data = None if body is None else encode(body)
            client.request("POST" if data else "GET", path, data)
            response = client.getresponse()
            return response.status, response.read()

    def send(self, data: bytes) -> socket.socket:
        """A new connection that has sent these bytes."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=600)
        connection.sendall(data)
        return connection

    def begin(self, path: str, body: object) -> socket.socket:
        """A new connection that has sent a request, and reads nothing."""
        data = encode(body)
        return self.send(head(path, len(data)) + data)

    def metric(self, name: str) -> float:
        line = re.search(rf"^{name} (.+)$", self.ask("/metrics")[1].decode(), re.M)
        if not line:
            raise Failure(f"/metrics has no {name}")
        return float(line[1])

    def wait_until_idle(self) -> None:
        gauges = ["tgi_queue_size", "plimsoll_cache_pages_used", "plimsoll_body_bytes"]
        until(lambda: not any(map(self.metric, gauges)), "all pages and bytes to be free")
