"""Serves the tiny checkpoints on a device, and holds their answers to those of transformers.

In float32 every token must be the recorded one. In 16 bits a near tie may go the other way, so an
answer is followed until it does. Other flags go to `serve`. It needs only Python's own library.
"""

import argparse
import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from time import sleep
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
# Of a layout that both versions of transformers have saved, this has the older.
MODELS = {
    it.name: it for kind in ["tiny-5", "tiny", "quantized"] for it in (FIXTURES / kind).iterdir()
}
# How far a log-probability may be from the recorded one.
TOLERANCES = {"float32": 1e-3, "float16": 0.1}
# These get slots for adapters, whose kernels the known-answer check then tries.
WITH_SLOTS = {"qwen2", "t5-ul2"}
SERVERS = 4
REQUESTS = 8
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Case = dict[str, Any]


class Failure(Exception):
    pass


def is_ready(url: str) -> bool:
    try:
        DIRECT.open(f"{url}/ping").close()
    except OSError:
        return False
    return True


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """The address of a server that is ready."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        log: list[str] = []
        reader = Thread(target=log.extend, args=[server.stderr])
        reader.start()
        try:
            while server.poll() is None:
                port = re.search(r"listening on http://.*?:(\d+);", "".join(log))
                if port and is_ready(url := f"http://127.0.0.1:{port[1]}"):
                    yield url
                    return
                sleep(0.02)
        finally:
            server.kill()
            reader.join()
        raise Failure(f"it did not start: {''.join(log[-3:]).strip()}")


def distance(url: str, case: Case, is_exact: bool) -> float:
    """The largest error in a log-probability of one answer."""
    body = {"inputs": case["inputs"], "parameters": case["options"] | {"details": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/generate", json.dumps(body).encode(), headers)
    try:
        with DIRECT.open(request) as response:
            tokens = json.load(response)["details"]["tokens"]
    except urllib.error.HTTPError as error:
        raise Failure(f"{case['inputs']!r} got {error.code}: {error.read().decode()}") from None
    [expected] = case["sequences"]
    ids = [token["id"] for token in tokens]
    if is_exact and ids != expected["tokens"]:
        raise Failure(f"{case['inputs']!r} gave {ids}, and not {expected['tokens']}")
    largest = 0.0
    for token, recorded, logprob in zip(
        tokens, expected["tokens"], expected["logprobs"], strict=False
    ):
        largest = max(largest, abs(token["logprob"] - logprob))
        if token["id"] != recorded:
            break
    return largest


def comparable(model: str, dtype: str) -> list[Case]:
    recorded = json.loads((MODELS[model] / "expected.json").read_text())["generated"]
    cases = [case for case in recorded if "inputs" in case and len(case["sequences"]) == 1]
    # Beams that part at a near tie need not even begin alike.
    return [case for case in cases if dtype == "float32" or "num_beams" not in case["options"]]


def check(command: list[str], model: str, dtype: str, most: int | None) -> tuple[int, float]:
    """How many answers were compared, and the largest error."""
    is_exact = dtype == "float32"
    cases = comparable(model, dtype)[:most]
    flags = ["--model", str(MODELS[model]), "--dtype", dtype]
    flags += ["--enable-lora"] if model in WITH_SLOTS else []
    with serving(command + flags) as url, ThreadPoolExecutor(REQUESTS) as pool:
        largest = max(pool.map(lambda case: distance(url, case, is_exact), cases))
    if largest > TOLERANCES[dtype]:
        raise Failure(f"it is off by {largest:.1e}, and {TOLERANCES[dtype]} is allowed")
    return len(cases), largest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default="target/release/plimsoll")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--models", nargs="+", default=sorted(MODELS))
    parser.add_argument("--answers", type=int, help="the most for each model and precision")
    options, flags = parser.parse_known_args()
    command = [options.binary, "serve", "--device", options.device, "--port", "0"]
    # With a small cache, several servers share a GPU.
    command += ["--max-total-tokens", "112", "--max-batch-total-tokens", "2048", *flags]

    runs = [(model, dtype) for model in options.models for dtype in TOLERANCES]
    runs = [run for run in runs if comparable(*run)]
    answers = failures = 0
    with ThreadPoolExecutor(SERVERS) as pool:
        checks = [pool.submit(check, command, *run, options.answers) for run in runs]
        for (model, dtype), checked in zip(runs, checks, strict=True):
            try:
                count, largest = checked.result()
                answers += count
                verdict = f"ok, {count} answers off by at most {largest:.1e}"
            except (Failure, OSError) as failure:
                failures += 1
                verdict = f"FAILED: {failure}"
            print(f"{model:18}{dtype:9}{verdict}", flush=True)
    print(f"{len(runs) - failures} of {len(runs)} servers passed, with {answers} answers.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
