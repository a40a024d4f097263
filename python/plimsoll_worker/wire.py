"""Frames to and from the parent: two lengths, a head in JSON, and a body."""

from __future__ import annotations

import json
import os
import struct
import threading
from typing import Any

LENGTHS = struct.Struct("<II")
# The parent takes a longer body for a broken frame.
MOST_BODY_BYTES = 256 << 20
MOST_HEAD_BYTES = 1 << 20


class Wire:
    """Takes over standard input, which is a socket, so that a handler cannot read from it."""

    def __init__(self) -> None:
        self._reader = os.fdopen(os.dup(0), "rb")
        self._writer = os.fdopen(os.dup(0), "wb")
        self._writing = threading.Lock()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)

    def move_to(self, descriptor: int) -> None:
        """Goes on with another socket. Nothing of the old one may be left unread."""
        for file in self._reader, self._writer:
            os.dup2(descriptor, file.fileno(), inheritable=False)

    def receive(self) -> tuple[dict[str, Any], bytes]:
        head, body = LENGTHS.unpack(self._read(LENGTHS.size))
        return json.loads(self._read(head)), self._read(body)

    def send(self, kind: str, body: bytes = b"", **fields: object) -> None:
        # A lone surrogate in a message is no JSON to the parent.
        head = json.dumps({"type": kind, **fields}, ensure_ascii=False).encode(errors="replace")
        for name, part, most in ("headers", head, MOST_HEAD_BYTES), ("body", body, MOST_BODY_BYTES):
            if len(part) > most:
                raise ValueError(f"{len(part)} bytes of {name} are over the limit of {most}")
        with self._writing:
            self._writer.write(LENGTHS.pack(len(head), len(body)) + head)
            self._writer.write(body)
            self._writer.flush()

    def _read(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            os._exit(0)
        return data
