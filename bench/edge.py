"""Measure what the edge adds to a short request.

That is the time a client waits, less the time that the engine spends in the request's steps,
which /metrics reports. So it includes the sockets, HTTP, JSON, tokenizing, decoding, the log
line, and waking the engine's thread. This needs only the standard library.
"""

import argparse
import json
import re
import socket
import statistics
import sys
import time
from pathlib import Path

from common import HERE, cpu_info
from engines import HTTP, Failure, await_health, process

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
    head, _, body = reply.partition(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)\r\n", head + b"\r\n")
    return len(body) == int(length[1]) > 0 if length else body.endswith(b"0\r\n\r\n")


def round_trip(connection: socket.socket, request: bytes) -> float:
    """Seconds. A bare socket, since an HTTP library in Python takes longer than the edge does."""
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


def step_seconds(url: str) -> float:
    with HTTP.open(f"{url}/metrics") as response:
        text = response.read().decode()
    return sum(map(float, re.findall(r"^tgi_batch_forward_duration_sum\S* (.+)$", text, re.M)))


def measure(port: int, path: str, count: int) -> tuple[list[float], list[float]]:
    """Milliseconds that each request took in all, and outside the engine's steps."""
    body, url = json.dumps(BODIES[path]), f"http://127.0.0.1:{port}"
    request = f"POST {path} HTTP/1.1\r\nHost: edge\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    totals, edges = [], []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        before = step_seconds(url)
        for _ in range(WARM_UP + count):
            took = round_trip(connection, request.encode())
            after = step_seconds(url)
            totals.append(1000 * took)
            edges.append(1000 * (took - (after - before)))
            before = after
    return totals[WARM_UP:], edges[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target/release/plimsoll")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--requests", type=int, default=300, help="for each route")
    options = parser.parse_args()
    if not options.binary.is_file():
        raise Failure(f"{options.binary} is missing: run `cargo build --release`")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(options.binary.resolve()), "serve", "--model", options.model]
    command += ["--quantize", "int8", "--port", str(port)]

    print(f"{options.model} in int8 on {cpu_info('model name')}, one request at a time.\n")
    print("| Route | Request, median ms | Edge, median ms | Edge, 95th percentile |")
    print("|---|---|---|---|")
    medians = []
    with process(command, {}) as server:
        await_health(server, f"http://127.0.0.1:{port}")
        for path in BODIES:
            totals, edges = measure(port, path, options.requests)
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
