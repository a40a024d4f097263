"""Light workers: copies of a process that has imported the script, which share its memory."""

from __future__ import annotations

import gc
import io
import os
import signal
import socket
import sys
from contextlib import suppress

from .wire import Wire

PR_SET_PDEATHSIG = 1


def open_files() -> set[str]:
    """Empty where there is no /proc."""
    with suppress(OSError):
        return set(os.listdir("/proc/self/fd"))
    return set()


def is_safe(files_before: set[str]) -> bool:
    """Copies would share a connection or a device that the script has opened, and lack its threads.

    Some libraries stop their threads for a fork, so these are counted after a trial.
    """
    if not files_before or open_files() != files_before or has_python_threads():
        return False
    try:
        if (trial := os.fork()) == 0:
            os._exit(0)
        os.waitpid(trial, 0)
    except OSError:
        return False
    return len(os.listdir("/proc/self/task")) == 1


def has_python_threads() -> bool:
    return len(sys._current_frames()) > 1


def fork(wire: Wire, address: str) -> bool:
    """Whether this is the copy, whose `wire` then leads to `address`."""
    with suppress(ImportError):
        # Once, for all copies.
        import ctypes  # noqa: F401
    # A collection would write to every object, and so copy its page.
    gc.freeze()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)
        connection.connect(address)
        if copy := os.fork():
            # The parent ends a worker's group, with whatever its hooks have started.
            os.setpgid(copy, copy)
            wire.send("forked", process=copy)
            return False
        wire.move_to(connection.fileno())
    settle(wire)
    return True


def settle(wire: Wire) -> None:
    if ctypes := sys.modules.get("ctypes"):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent learns of this process's death from its socket, which no child may hold open.
    nothing = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: wire.move_to(nothing))
    # All copies write to one pipe, so each writes whole lines.
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    # Python's own generator is seeded anew by a fork, but NumPy's is not.
    if random := sys.modules.get("numpy.random"):
        random.seed()


def reap(wire: Wire, copy: int) -> None:
    wire.send("reaped", status=os.waitpid(copy, 0)[1])
