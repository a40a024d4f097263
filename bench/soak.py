"""Send a server mixed requests while killing its engine, and check that nobody can tell.

No request may be lost, every valid answer must equal the one that it got alone, and memory must
stay flat and within the plan. It needs only the standard library.
"""

import argparse
import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from watched import MIB, RELEASE, ROOT, Failure, Watched, encode, head, peak, resident, until

# How many of a hundred requests are of each kind.
MIX = {
    "greedy": 16,
    "long": 1,
    "sampled": 12,
    "beams": 12,
    "stream": 20,
    "list": 4,
    "grammar": 5,
    "invalid": 10,
    "over-long": 10,
    "cancelled": 10,
}
STATUS = {"invalid": {400, 422}, "over-long": {422}}
# What memory may gain after the first quarter of the run, as the heap settles.
DRIFT = 8 * MIB
GRAMMARS = [
    {"type": "regex", "value": "[a-z]{3,12}"},
    {"type": "json", "value": {"type": "object", "properties": {"a": {"type": "boolean"}}}},
]
WORDS = re.findall(r"\w+", "the sea is wide and a ship rides low when it is loaded to the line")


@dataclass(frozen=True)
class Request:
    kind: str
    path: str
    body: bytes


@dataclass
class Report:
    kinds: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    kills: int = 0
    peak: int = 0
    # Resident memory after each quarter of the run, with the server idle.
    quarters: list[int] = field(default_factory=list)


def invent(kind: str, rng: random.Random, longest_input: int) -> Request:
    def text() -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))

    path = "/generate_stream" if kind in ("stream", "cancelled") else "/generate"
    inputs: object = text()
    parameters: dict[str, object] = {"max_new_tokens": rng.randint(1, 24), "details": True}
    if kind == "sampled" or (kind == "stream" and rng.random() < 0.5):
        parameters |= {"do_sample": True, "seed": rng.getrandbits(32), "top_p": 0.9}
        parameters |= {"repetition_penalty": 1.2, "top_n_tokens": rng.randint(0, 2)}
    match kind:
        case "greedy":
            parameters |= rng.choice([{}, {"stop": ["e"]}, {"decoder_input_details": True}])
        case "beams":
            parameters |= {"num_beams": rng.randint(2, 4), "no_repeat_ngram_size": 2}
        case "list":
            inputs = [text() for _ in range(rng.randint(2, 8))]
        case "grammar":
            parameters["grammar"] = rng.choice(GRAMMARS)
        case "long":
            inputs = " ".join(rng.choices(WORDS, k=80))
        case "cancelled":
            parameters |= {"min_new_tokens": 100, "max_new_tokens": 100}
        case "over-long":
            inputs = "a. " * longest_input
        case "invalid":
            parameters |= rng.choice([{"top_p": 7}, {"bad_words_ids": [[10**8]]}, {"seed": "a"}])
    body = encode({"inputs": inputs, "parameters": parameters})
    return Request(kind, path, body[:-2] if kind == "invalid" and rng.random() < 0.3 else body)


class Client:
    """A connection that reads only an answer's status and body.

    `http.client` would spend longer on the headers than the server spends on the request.
    """

    def __init__(self, server: Watched) -> None:
        self.server = server
        self.socket = server.send(b"")
        self.reader = self.socket.makefile("rb")

    def exchange(self, request: Request) -> tuple[int, bytes]:
        self.socket.sendall(head(request.path, len(request.body)) + request.body)
        status = int(self.reader.readline()[9:12])
        length = None
        while (line := self.reader.readline()).strip():
            if line.startswith(b"content-length:"):
                length = int(line[15:])
        if length is not None:
            return status, self.reader.read(length)
        chunks = []
        while size := int(self.reader.readline(), 16):
            chunks.append(self.reader.read(size + 2)[:-2])
        self.reader.readline()
        return status, b"".join(chunks)

    def reconnect(self) -> None:
        self.close()
        self.socket = self.server.send(b"")
        self.reader = self.socket.makefile("rb")

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Soak:
    def __init__(self, server: Watched, requests: int, kills: int, seed: int) -> None:
        self.server, self.report, self.lock = server, Report(), threading.Lock()
        rng, longest = random.Random(seed), server.info["max_input_tokens"]
        distinct = max(1, min(4, requests // 1000))
        kinds = [kind for kind, share in MIX.items() for _ in range(share * distinct)]
        self.corpus = [invent(kind, rng, longest) for kind in kinds]
        self.script = rng.choices(self.corpus, k=requests)
        self.kill_at = set(rng.sample(range(requests), kills))
        self.solo: dict[Request, tuple[int, bytes]] = {}
        self.killed: set[str] = set()

    def run(self, concurrency: int) -> Report:
        self.record_solo_answers()
        report, count, process = self.report, len(self.script), self.server.process.pid
        for quarter in range(4):
            turns = iter(range(count * quarter // 4, count * (quarter + 1) // 4))
            with ThreadPoolExecutor(concurrency) as pool:
                list(pool.map(self.work, [turns] * concurrency))
            # This waits for the next engine, if the last was killed at the very end.
            self.server.ask("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}})
            self.server.wait_until_idle()
            report.quarters.append(resident(process))
        report.peak = max(report.peak, peak(process))
        deaths = self.server.metric("plimsoll_engine_deaths")
        checks = {
            f"{deaths:.0f} engines died of {report.kills} kills": deaths == report.kills,
            "memory passed the plan": report.peak <= self.server.planned,
            "memory grew": report.quarters[-1] - report.quarters[0] <= DRIFT,
        }
        report.problems += [problem for problem, is_well in checks.items() if not is_well]
        return report

    def record_solo_answers(self) -> None:
        with closing(Client(self.server)) as client:
            for request in self.corpus:
                if request.kind == "cancelled":
                    continue
                status, answer = self.solo[request] = client.exchange(request)
                if status not in STATUS.get(request.kind, {200}) or (
                    status == 200 and b'"error_type"' in answer
                ):
                    raise Failure(f"alone, {request.body[:200]!r} got {status}: {answer!r}")

    def work(self, turns: Iterator[int]) -> None:
        with closing(Client(self.server)) as client:
            for turn in turns:
                if turn in self.kill_at:
                    self.kill()
                request = self.script[turn]
                problem = self.send(client, request, turn)
                with self.lock:
                    self.report.kinds[request.kind] += 1
                    self.report.problems += [f"{request.kind} {turn}: {problem}"] if problem else []

    def send(self, client: Client, request: Request, turn: int) -> str | None:
        """What went wrong, if anything did."""
        try:
            if request.kind == "cancelled":
                with self.server.begin(request.path, request.body) as connection:
                    # Leave at once, after the headers, or after a token.
                    for _ in range(turn % 3):
                        connection.recv(4096)
                return None
            answer, solo = client.exchange(request), self.solo[request]
        except (OSError, ValueError) as error:
            client.reconnect()
            return f"lost: {error!r}"
        return None if answer == solo else f"got {answer!r}, but alone {solo!r}"

    def kill(self) -> None:
        def engines() -> set[str]:
            return set(re.findall(r"the engine is process (\d+)", self.server.log)) - self.killed

        with self.lock:
            engine = until(engines, "a new engine", 3600).pop()
            self.report.peak = max(self.report.peak, peak(self.server.process.pid))
            os.kill(int(engine), signal.SIGKILL)
            self.killed.add(engine)
            self.report.kills += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE)
    parser.add_argument("--model", default=str(ROOT / "tests/fixtures/tiny/llama-2"))
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*", help="for `plimsoll serve`, after --")
    arguments = parser.parse_args()
    if not 0 <= arguments.kills <= arguments.requests or arguments.concurrency < 1:
        parser.error("--kills must be from 0 to --requests, and --concurrency at least 1")
    with Watched(arguments.binary, ["--model", arguments.model, *arguments.flags]) as server:
        began = time.monotonic()
        soak = Soak(server, arguments.requests, arguments.kills, arguments.seed)
        report = soak.run(arguments.concurrency)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in report.kinds.most_common())
    quarters = ", ".join(f"{size / MIB:.1f}" for size in report.quarters)
    print(f"{report.kinds.total():,} requests in {time.monotonic() - began:.0f} s: {kinds}")
    print(f"{report.kills} kills, {len(report.problems)} problems")
    print(f"MiB after each quarter: {quarters}")
    print(f"MiB at the peak: {report.peak / MIB:.1f} of {server.planned / MIB:.1f} planned")
    print(*report.problems[:10], sep="\n", end="\n" if report.problems else "")
    return int(bool(report.problems))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"error: {failure}")
