"""Measure what request handling adds to a short request.

That is the time a client waits, less the time that the engine spends in the request's steps,
which /metrics reports. So it includes the sockets, HTTP, JSON, tokenizing, decoding, the log
line, and passing messages to and from the engine's process. This needs only the standard library.
"""

import argparse
import re
import socket
import statistics
import sys
import time

from common import machine
from engines import NO_DRAFTS, Settings, serve
from run import add_common_options
from watched import Failure, Watched, encode, head

TARGET_MS = 1.0
WARM_UP = 50
PROMPT = "Translate to German: I like tea."
TOKENS = 4
BODIES: dict[str, dict[str, object]] = {
    "/invocations": {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}},
    "/generate": {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS, "details": True}},
    "/generate_stream": {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}},
    "/v1/completions": {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0},
}


def is_complete(reply: bytes) -> bool:
    headers, _, body = reply.partition(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)\r\n", headers + b"\r\n")
    return len(body) == int(length[1]) > 0 if length else body.endswith(b"0\r\n\r\n")


def round_trip(connection: socket.socket, request: bytes) -> float:
    """Seconds. A bare socket, since an HTTP library in Python takes longer than the server does."""
    reply, began = b"", time.perf_counter()
    connection.sendall(request)
    while True:
        received = connection.recv(1 << 16)
        took = time.perf_counter() - began
        reply += received
        if not received or not reply.startswith(b"HTTP/1.1 200"):
            raise Failure(f"the server answered {reply!r}")
        if is_complete(reply):
            return took


def step_seconds(server: Watched) -> float:
    text = server.ask("/metrics")[1].decode()
    return sum(map(float, re.findall(r"^tgi_batch_forward_duration_sum\S* (.+)$", text, re.M)))


def measure(server: Watched, path: str, count: int) -> tuple[list[float], list[float]]:
    """Milliseconds that each request took in all, and outside the engine's steps."""
    body = encode(BODIES[path])
    request = head(path, len(body)) + body
    totals, edges = [], []
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        before = step_seconds(server)
        for _ in range(WARM_UP + count):
            took = round_trip(connection, request)
            after = step_seconds(server)
            totals.append(1000 * took)
            edges.append(1000 * (took - (after - before)))
            before = after
    return totals[WARM_UP:], edges[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--requests", type=int, default=300, help="for each route")
    options = parser.parse_args()
    print(f"{options.model} in int8 on {machine()}, one request at a time.\n")
    print("| Route | Request, median ms | Overhead, median ms | Overhead, 95th percentile |")
    print("|---|---|---|---|")
    medians = []
    settings = Settings(options.binary, options.threads)
    with serve(options.model, "int8", settings, NO_DRAFTS) as server:
        for path in BODIES:
            totals, edges = measure(server, path, options.requests)
            medians.append(statistics.median(edges))
            figures = statistics.median(totals), medians[-1], statistics.quantiles(edges, n=20)[-1]
            print(f"| `{path}` |", *(f"{figure:.2f} |" for figure in figures))
    if max(medians) >= TARGET_MS:
        raise Failure(f"a median is not under {TARGET_MS} ms")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
