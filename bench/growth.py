"""Measures how a server's time and memory grow with each size that a caller controls.

Prints the table of docs/limits.md, and fails if a limit is not where that says, if a cost grows
faster than its size, or if a refusal is slow. Linux only.
"""

import argparse
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from common import markdown
from watched import MIB, RELEASE, ROOT, Watched, children, encode, peak

KIB = 1 << 10
FIXTURES = ROOT / "tests/fixtures"
# Ten times the size may cost this many times as much, beyond the noise.
MOST_GROWTH = 20
NOISE_SECONDS = 0.02
NOISE_BYTES = 2 * MIB
# A refusal may take this long, or as long as the largest request that is answered.
REFUSAL_SECONDS = 0.25


@dataclass(frozen=True)
class Request:
    body: object
    path: str = "/invocations"
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Size:
    name: str
    flags: tuple[object, ...]
    limit: int
    request: Callable[[int], Request]
    # If not, only the budget for requests bounds it, and `limit` is a size that fits.
    is_stated: bool = True


@dataclass(frozen=True)
class Cost:
    status: int
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds * 1000:,.0f} ms, {self.peak_bytes / MIB:.0f} MiB"


def model(folder: str, task: str, *more: object) -> tuple[object, ...]:
    return "--model", FIXTURES / folder, "--task", task, "--threads", 1, *more


LLAMA = model("tiny/llama-3", "text-generation", "--max-stop-sequences", 1000)
T5 = model("tiny/t5", "summarization", "--max-input-tokens", 32)
CLASSIFIER = model("tasks/bert-ranker", "text-classification")
EMBEDDER = model("tasks/bert", "sentence-embeddings")
NER = model("tasks/bert", "ner")
NER_LABELS = ["O", "B-PER", "I-PER", "I-LOC", "MISC"]
MASKS = model("tasks/bert", "fill-mask")
QUESTIONS = model("tasks/bert-qa", "question-answering")
ZERO_SHOT = model("tasks/bart-nli", "zero-shot-classification")


def ask(inputs: object, **parameters: object) -> Request:
    return Request({"inputs": inputs, "parameters": parameters})


def generate(inputs: object = "a", **parameters: object) -> Request:
    return ask(inputs, **{"max_new_tokens": 1} | parameters)


def exactly(tokens: int, **parameters: object) -> Request:
    return generate(min_new_tokens=tokens, max_new_tokens=tokens, **parameters)


def complete(**body: object) -> Request:
    return Request({"prompt": "a", "max_tokens": 1} | body, "/v1/completions")


def chat(*contents: str) -> Request:
    messages = [{"role": "user", "content": content} for content in contents]
    return Request({"messages": messages, "max_tokens": 1, "truncate": 8}, "/v1/chat/completions")


def typed(content_type: str, text: str) -> Request:
    return Request(text.encode(), headers={"Content-Type": content_type})


def prose(size: int) -> str:
    return ("The work is done. " * (size // 18 + 1))[:size]


def keys(count: int, value: object = 0, stem: str = "key") -> dict[str, object]:
    return {f"{stem}{number}": value for number in range(count)}


def nested(depth: int) -> Request:
    return Request(b'{"inputs": "a", "other": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}")


def regex(pattern: str) -> Request:
    return generate(grammar={"type": "regex", "value": pattern})


def schema(properties: int) -> Request:
    fields = keys(properties, {"type": "integer"})
    value = {"properties": fields, "required": list(fields)}
    return generate(grammar={"type": "json", "value": value})


def question(context: str, **parameters: object) -> Request:
    return ask({"question": "a", "context": context}, **parameters)


# fmt: off
SIZES = [
    Size("Bytes of a body", LLAMA, 25 * MIB,
         lambda n: generate(prose(n - 120), truncate=8, return_full_text=False)),
    Size("Bytes of headers", LLAMA, 16 * KIB,
         lambda n: Request(generate().body, headers={"X-Padding": "x" * (n - 200)})),
    Size("Levels of JSON", CLASSIFIER, 127, nested),
    Size("Unknown keys of a body", LLAMA, 100_000,
         lambda n: Request({"inputs": "a"} | keys(n)), is_stated=False),
    Size("Unknown parameters", EMBEDDER, 100_000, lambda n: ask("a", **keys(n)), is_stated=False),
    Size("Inputs in a list", EMBEDDER, 16_384, lambda n: ask(["a"] * n)),
    Size("Bytes of a list's answer", LLAMA, 16 * MIB,
         lambda n: generate(["a" * (n // 64 - 40)] * 8, truncate=1, num_return_sequences=8,
                            do_sample=True)),
    Size("Lines of JSON Lines", CLASSIFIER, 20_000,
         lambda n: typed("application/jsonlines", '"a"\n' * n), is_stated=False),
    Size("Malformed lines", CLASSIFIER, 50_000,
         lambda n: typed("application/jsonlines", "{\n" * n), is_stated=False),
    Size("Rows of CSV", CLASSIFIER, 16_384, lambda n: typed("text/csv", "inputs\n" + "a\n" * n)),
    Size("Columns of CSV", CLASSIFIER, 30_000,
         lambda n: typed("text/csv", f"inputs{',' * n}\na{',' * n}\n"), is_stated=False),
    Size("Bytes of a row", CLASSIFIER + ("--long-input", "truncate"), 4 * MIB,
         lambda n: typed("text/csv", f"inputs\n{prose(n)}\n")),
    Size("Input tokens", LLAMA, 511, lambda n: generate("a" * (n - 1))),
    Size("New tokens", LLAMA, 510, exactly),
    Size("`num_return_sequences`", LLAMA, 64,
         lambda n: exactly(32, do_sample=True, num_return_sequences=n)),
    Size("`num_beams`", LLAMA, 16, lambda n: exactly(32, num_beams=n)),
    Size("Stop strings of 8 KiB, if 1,000 are allowed", LLAMA, 1000,
         lambda n: exactly(500, stop=[f"{number:a>8192}" for number in range(n)])),
    Size("Bytes of a stop string", LLAMA, 8 * KIB, lambda n: exactly(500, stop="ab" * (n // 2))),
    Size("`stop_token_ids`", LLAMA, 256, lambda n: generate(stop_token_ids=[5] * n)),
    Size("Banned and biased token ids", LLAMA, 4096,
         lambda n: exactly(32, bad_words_ids=[[5]] * n)),
    Size("Bytes of a text to chunk, in pieces of 32 tokens", T5, 4096 * 31,
         lambda n: generate(prose(n), long_input="chunk", prefix="")),
    Size("Bytes for `/tokenize`", LLAMA, 256 * KIB,
         lambda n: Request({"inputs": prose(n)}, "/tokenize")),
    Size("Prompts of a completion", LLAMA, 2048, lambda n: complete(prompt=["a"] * n)),
    Size("Sequences in a stream", LLAMA, 128, lambda n: complete(prompt=["a"] * n, stream=True)),
    Size("`top_logprobs`", LLAMA, 20, lambda n: complete(logprobs=n, max_tokens=99, min_tokens=99)),
    Size("Messages of a chat", LLAMA, 10_000, lambda n: chat(*["a"] * n), is_stated=False),
    Size("Bytes of a chat", LLAMA, 2 * MIB, lambda n: chat(prose(n)), is_stated=False),
    Size("Bytes of a grammar", LLAMA, 64 * KIB, lambda n: regex("a" * n)),
    Size("Optional parts of a grammar", LLAMA, 2048, lambda n: regex("ab?" * n)),
    Size("Properties of a schema", LLAMA, 1000, schema, is_stated=False),
    Size("Windows of a text", NER, 16_384,
         lambda n: ask("a " * (n + 45), stride=45, ignore_labels=NER_LABELS)),
    Size("Bytes of a context", QUESTIONS, 256 * KIB, lambda n: question(prose(n)), is_stated=False),
    Size("`ignore_labels`", NER, 100_000,
         lambda n: ask(prose(4000), ignore_labels=list(keys(n))), is_stated=False),
    Size("Answers to a question", QUESTIONS, 1024, lambda n: question(prose(4000), top_k=n)),
    Size("`targets`", MASKS, 4096, lambda n: ask("[MASK]", targets=list(keys(n)))),
    Size("`candidate_labels`", ZERO_SHOT, 1024, lambda n: ask("a", candidate_labels=list(keys(n)))),
]
# fmt: on


def processor_seconds(process: int) -> float:
    """Summed over a process and its living children."""
    seconds = 0.0
    for one in [process, *children(process)]:
        # This is the clock that clock_getcpuclockid(3) gives, which Python lacks.
        with suppress(OSError):
            seconds += time.clock_gettime(~one << 3 | 2)
    return seconds


def measure(binary: Path, size: Size, count: int) -> Cost:
    """On a new server, since one that has run holds freed memory that would hide the peak."""
    request = size.request(count)
    body = encode(request.body)
    with Watched(binary, size.flags) as server, closing(server.client()) as client:
        process = server.process.pid
        seconds = processor_seconds(process)
        idle_bytes = peak(process)
        # The server does not wait for the end of a body that is far over its limit.
        with suppress(BrokenPipeError, ConnectionResetError):
            client.request("POST", request.path, body, dict(request.headers))
        response = client.getresponse()
        response.read()
        return Cost(
            response.status, processor_seconds(process) - seconds, peak(process) - idle_bytes
        )


def faults(tenth: Cost, full: Cost, beyond: list[Cost]) -> list[str]:
    checks = {
        "it is refused within its limit": tenth.status != 200 or full.status != 200,
        "it is not refused past its limit": any(not 400 <= it.status < 500 for it in beyond),
        "its time grows too fast": full.seconds > MOST_GROWTH * max(tenth.seconds, NOISE_SECONDS),
        "its memory grows too fast": full.peak_bytes
        > MOST_GROWTH * max(tenth.peak_bytes, NOISE_BYTES),
        "its refusal is slow": any(
            it.seconds > max(REFUSAL_SECONDS, 1.5 * full.seconds) for it in beyond
        ),
    }
    return [fault for fault, is_so in checks.items() if is_so]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE)
    parser.add_argument("words", nargs="*", help="measure only the sizes whose names hold one")
    options = parser.parse_args()
    rows = [["Size", "Limit", "A tenth", "At the limit", "Just past it", "Four times it"]]
    is_sound = True
    for size in SIZES:
        if options.words and not any(word in size.name for word in options.words):
            continue
        counts = [-(-size.limit // 10), size.limit]
        if size.is_stated:
            counts += [size.limit + size.limit // 50 + 1, 4 * size.limit]
        tenth, full, *beyond = costs = [measure(options.binary, size, it) for it in counts]
        limit = f"{size.limit:,}" if size.is_stated else f"({size.limit:,})"
        rows.append([size.name, limit, *map(str, costs), *[""] * (4 - len(costs))])
        for fault in faults(tenth, full, beyond):
            is_sound = False
            print(f"{size.name}: {fault}: {costs}", file=sys.stderr)
    print(markdown(rows))
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
