"""Requests in progress, which take turns.

A worker holds one request, unless --handler-concurrency gives it more. Even then only one runs
Python at any moment, and it gives up its turn only while it waits for the engine. The parent hears
of each turn, and so knows whom to blame for a crash or a hang.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .context import RequestProcessor
from .errors import Refusal
from .wire import Wire

ABANDONED = "the caller has gone"


@dataclass
class Job:
    head: dict[str, Any]
    body: bytes
    request: RequestProcessor
    thread: int | None = None
    is_abandoned: bool = False
    calls: dict[int, Future[bytes]] = field(default_factory=dict)


class Turns:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._turn = threading.Lock()
        self._running: Job | None = None
        self._numbers = itertools.count()
        # Guards the table of jobs, and each one's calls.
        self._books = threading.Lock()
        self._jobs: dict[int, Job] = {}

    def admit(self, head: dict[str, Any], body: bytes) -> Job:
        request = RequestProcessor(dict(head["headers"]), head["request_id"])
        with self._books:
            job = self._jobs[head["id"]] = Job(head, body, request)
        return job

    def request(self) -> RequestProcessor | None:
        """The one whose turn it is."""
        job = self._running
        return job.request if job else None

    @contextmanager
    def run(self, job: Job) -> Iterator[None]:
        job.thread = threading.get_ident()
        self._take(job)
        try:
            yield
        finally:
            self.abandon(job.head["id"])
            self._give_up()

    def call(self, body: bytes) -> bytes:
        """The engine's answer, for the request whose turn it is."""
        job, number = self._running, next(self._numbers)
        if job is None:
            raise RuntimeError("the model can be called only while a hook is running")
        answer: Future[bytes] = Future()
        with self._books:
            if job.is_abandoned:
                raise Refusal(ABANDONED)
            job.calls[number] = answer
        # A thread that a hook has started has no turn of its own to give up.
        yields = job.thread == threading.get_ident()
        self.wire.send("call", body, id=job.head["id"], call=number, yields=yields)
        if not yields:
            return answer.result()
        self._give_up()
        try:
            return answer.result()
        finally:
            self._take(job)

    def deliver(self, head: dict[str, Any], body: bytes) -> None:
        with self._books:
            job = self._jobs.get(head["id"])
            answer = job.calls.pop(head["call"], None) if job else None
        if answer and head["error"] is not None:
            answer.set_exception(Refusal(head["error"]))
        elif answer:
            answer.set_result(body)

    def abandon(self, number: int) -> None:
        with self._books:
            if job := self._jobs.pop(number, None):
                job.is_abandoned = True
                while job.calls:
                    job.calls.popitem()[1].set_exception(Refusal(ABANDONED))

    def _take(self, job: Job) -> None:
        self._turn.acquire()
        self._running = job
        self.wire.send("turn", id=job.head["id"])

    def _give_up(self) -> None:
        self._running = None
        self._turn.release()
