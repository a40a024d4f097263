"""The `plimsoll` process that holds a model, and the flags that it is given."""

import json
import os
import signal
import subprocess
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from .records import plain

# The start-up log would drown a notebook's own output.
QUIET = {"log_level": "warn"}


class Error(RuntimeError):
    """A call failed as a whole. `code` is the exit code that the command line would give."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def binary() -> Path:
    """The one that the wheel installed, whether or not its folder is on PATH."""
    files = metadata.files("plimsoll-server") or []
    for file in files:
        if file.name == "plimsoll":
            return Path(file.locate()).resolve()
    raise FileNotFoundError("plimsoll-server is installed without its binary; install it again")


def flags(settings: Mapping[str, object]) -> list[str]:
    """`max_batch_size=4` is `--max-batch-size=4`. None is unset."""

    def text(value: object) -> str:
        is_json = isinstance(value, bool | dict | list | tuple)
        return json.dumps(value, default=plain) if is_json else str(value)

    given = {name: value for name, value in settings.items() if value is not None}
    return [f"--{name.replace('_', '-')}={text(value)}" for name, value in given.items()]


class Child:
    """`plimsoll jobs`. It ends when its standard input closes, or this process dies."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        # The binary's flags would show a token to every user of the machine.
        logging = {name: settings[name] for name in ("log_level", "threads") if name in settings}
        self._log = TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [binary(), "jobs", *flags(QUIET | logging)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            encoding="utf-8",
            # Its own group, so that it can be ended with all that it has started.
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, os.getpid(), self._process, self._log)

    @property
    def log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def call(self, words: list[str], progress: Callable[[int, int], None]) -> Any:
        """Runs `batch` with these flags. Anything but its own error, an interrupt too, ends it."""
        try:
            reply = self._exchange(words, progress)
        except BaseException:
            self.close()
            raise
        if "error" in reply:
            raise Error(reply["error"], reply["code"])
        return reply["result"]

    def _exchange(self, words: list[str], progress: Callable[[int, int], None]) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(words), file=self._process.stdin, flush=True)
        for reply in map(json.loads, self._process.stdout):
            if "progress" not in reply:
                return reply
            progress(*reply["progress"])
        code = self._process.wait()
        last = self.log.strip().rpartition("\n")[2].removeprefix("error: ")
        raise Error(f"plimsoll ended with {code}: {last}", max(code, 1))


def _end(owner: int, process: "subprocess.Popen[str]", log: IO[bytes]) -> None:
    # A forked copy of this process must leave the model to the original.
    if os.getpid() != owner:
        return
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    process.stdout.close()
    log.close()
