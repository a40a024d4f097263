"""The heaviest legal load: whatever takes the most memory, each kind up to its limit.

The engine's memory is all resident from the start, so this need not wait for long answers.
"""

import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from watched import Failure, Watched, head

# An answer, or a refusal that names a limit.
EXPECTED = {200, 400, 413, 422, 424, 429}
HEADER_BYTES = 15_000
SPARE_CONNECTIONS = 384
# Every byte is a word, which is the worst that a tokenizer can be given.
DENSE = "a.1," * 16_384


def body(inputs: object, **parameters: object) -> dict[str, object]:
    return {"inputs": inputs, "parameters": {"max_new_tokens": 1} | parameters}


def check(server: Watched, path: str, request: object) -> None:
    status, answer = server.ask(path, request)
    if status not in EXPECTED:
        raise Failure(f"{path} answered {status}: {answer[:300]!r}")


def greedy_requests(server: Watched) -> Iterator[tuple[str, object]]:
    """Each takes far more memory than its own size. They also leave the heap in pieces."""
    limit = server.info["payload_limit"] - 1000
    for share in [1, 2, 4, 8]:
        text = "word " * (limit // share // 5)
        yield "/generate", body(text, truncate=4, return_full_text=True)
        yield "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
    for share in [64, 100, 128]:
        yield "/generate", body("a") | {"unknown": [[0]] * (limit // share // 4)}
        yield "/generate", body("a") | {"unknown": ["a"] * (limit // share)}
    yield "/tokenize", {"inputs": DENSE * 4}
    yield "/generate", body("a", bad_words_ids=[[5]] * 4096)
    for pattern in ["(a|b)*a(a|b){20}", "[a-z ]{0,3000}", "(.{0,40}[aeiou]){9}"]:
        yield "/generate", body("a", grammar={"type": "regex", "value": pattern}, max_new_tokens=4)


def fill_the_helpers(server: Watched) -> None:
    """A grammar that passes every cap, one that nearly fills the slow helper, and one for the
    quick helper. A helper that has died has no high-water mark, so those that live come last."""
    for repeats in [32_000, 4000, 1500]:
        grammar = {"type": "regex", "value": r"\w" * repeats}
        check(server, "/generate", body("a", grammar=grammar))


def fill_the_queue(server: Watched, stack: ExitStack) -> None:
    """Requests of the longest input, and lists of the most inputs, that nobody reads."""
    longest, total = server.info["max_input_tokens"], server.info["max_total_tokens"]
    new = min(total - longest, server.info["plan"]["limits"]["max_output_tokens"])
    long = body(DENSE[: 2 * longest], truncate=longest, max_new_tokens=new, top_n_tokens=5)
    places = server.info["max_concurrent_requests"] - 4
    for index in range(places):
        request = ("/", body(["a"] * 2000)) if index % 32 == 31 else ("/generate_stream", long)
        stack.enter_context(server.begin(*request))


def fill_the_budget(server: Watched, stack: ExitStack) -> None:
    """Bodies that stop just short of their end, in ever smaller sizes."""
    # A body of a declared length might wait its turn instead.
    start = b"POST /generate HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    size = server.info["payload_limit"]
    while size > 400_000:
        for _ in range(2):
            connection = stack.enter_context(server.send(start + b"%x\r\n" % size))
            connection.sendall(b" " * (size - 1))
        size //= 2


def fill_the_connections(server: Watched, stack: ExitStack) -> None:
    """Each sends the longest headers, and then waits to send its body."""
    padding = b"".join(b"X-%d: %s\r\n" % (n, b"x" * (HEADER_BYTES // 90 - 8)) for n in range(90))
    for _ in range(SPARE_CONNECTIONS + server.info["max_queued_requests"] - 24):
        stack.enter_context(server.send(head("/generate", 9)[:-2] + padding + b"\r\n"))


def apply(server: Watched) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for request in greedy_requests(server):
        check(server, *request)
    fill_the_helpers(server)
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        fill_the_queue(server, stack)
        fill_the_budget(server, stack)
        # These are tokenized, and then refused instead of waiting for the engine.
        bodies = [body(DENSE[:size], max_new_tokens=10**8) for size in [None, 8000, 8000] * 2]
        list(pool.map(lambda request: check(server, "/generate", request), bodies))
        fill_the_connections(server, stack)
        if server.ask("/ping")[0] != 200:
            raise Failure("/ping failed under load")
    server.wait_until_idle()
    status, answer = server.ask("/generate", body("a"))
    if status != 200 or server.metric("plimsoll_engine_deaths"):
        raise Failure(f"after the load, the engine has died or the answer is {answer!r}")
