"""What a neighbour under `--models` costs a model: when it is idle, and when it is busy."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import ROOT, machine, markdown
from watched import MIB, RELEASE, Failure, Watched, peak

TEXT = "The ship is loaded up to the line that is painted on its hull. " * 4
TOKENS = {"min_new_tokens": 16, "max_new_tokens": 16}
# Each model's Hub id and flags in the manual's example, and the request that keeps it busy.
MODELS = {
    "chat": (
        ["HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32"],
        ("/generate", {"inputs": "The ship", "parameters": TOKENS}),
    ),
    "embedder": (
        ["sentence-transformers/all-MiniLM-L6-v2", "--task", "sentence-embeddings"],
        ("/v1/embeddings", {"input": [TEXT] * 8}),
    ),
}


def example() -> str:
    page = (ROOT / "docs/several-models.md").read_text()
    return page.split("```toml")[1].split("```")[0]


def rate(server: Watched, name: str, seconds: float) -> float:
    """Requests a second, sent one after another."""
    started, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < seconds:
        status, answer = server.ask(*MODELS[name][1])
        if status != 200:
            raise Failure(f"{name} answered {status}: {answer[:300]!r}")
        count += 1
    return count / elapsed


def share(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return f"{statistics.median(ordered):.2f} ({ordered[0]:.2f} to {ordered[-1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    seconds = options.seconds
    with tempfile.NamedTemporaryFile("w") as file:
        print(example(), file=file, flush=True)
        with (
            Watched(options.binary, ["--models", file.name]) as joint,
            Watched(options.binary, ["--model", *MODELS["chat"][0]]) as chat,
            Watched(options.binary, ["--model", *MODELS["embedder"][0]]) as embedder,
            ThreadPoolExecutor(len(MODELS)) as pool,
        ):
            rounds: dict[str, list[list[float]]] = {name: [] for name in MODELS}
            for _ in range(options.rounds):
                for name, own in zip(MODELS, [chat, embedder], strict=True):
                    rounds[name].append([rate(own, name, seconds), rate(joint, name, seconds)])
                together = pool.map(lambda name: rate(joint, name, seconds), MODELS)
                for name, busy in zip(MODELS, together, strict=True):
                    rounds[name][-1].append(busy)
            used = peak(joint.process.pid)

    rows = [["Model", "Alone, requests a second", "Beside idle models", "Both busy"]]
    for name, rates in rounds.items():
        alone = statistics.median(it[0] for it in rates)
        shares = [share(it[column] / it[0] for it in rates) for column in (1, 2)]
        rows.append([name, f"{alone:.1f}", *shares])
    print(f"{machine()}\n\n{markdown(rows)}\n")
    print(f"The peak was {used // MIB} MiB of {joint.planned // MIB} MiB planned.")


if __name__ == "__main__":
    main()
