"""Whether an engine's rounding leaves its generated answers fit to compare with."""

from dataclasses import replace

from common import Workload, asking, markdown, remembered, workloads
from engines import PRECISIONS, Settings, label, start

PROMPTS, TOKENS, AT_ONCE = 16, 16, 8
# An engine that chooses float32's token less often than this is ruined.
LEAST_AGREEMENT = 0.8


def probe(model: str) -> Workload:
    """The shortest prompts of the model's batch, or of t5-batch if it has none."""
    known = workloads()
    batches = [each for each in known.values() if each.model == model and each.concurrency > 1]
    texts = sorted((it["inputs"] for it in [*batches, known["t5-batch"]][0].requests), key=len)
    greedy = {"num_beams": 1, "no_repeat_ngram_size": 0}
    requests = [asking(text, TOKENS, **greedy) for text in texts[:PROMPTS]]
    return Workload("probe", model, AT_ONCE, 0, requests)


def answers(name: str, model: str, settings: Settings) -> list[list[int]]:
    asked = probe(model)

    def generate() -> list[list[int]]:
        with start(name, asked, settings) as engine:
            return engine.generate(asked.requests)

    # Plimsoll's rounding changes with its kernels, but its float32 is held to transformers'.
    if name.startswith("plimsoll:") and name != "plimsoll:float32":
        return generate()
    question = [name, model, asked.requests, settings.isa, settings.openvino_config]
    return remembered("answers", question, generate)


def same_share(rows: list[list[int]], exact: list[list[int]]) -> float:
    """How often a token is the exact one, where all before it were."""
    outcomes = []
    for row, wanted in zip(rows, exact, strict=True):
        for token, right in zip(row, wanted, strict=True):
            outcomes.append(token == right)
            if token != right:
                break
    return sum(outcomes) / len(outcomes)


def agreement(name: str, model: str, settings: Settings) -> float:
    exact = answers("plimsoll:float32", model, replace(settings, isa=""))
    return same_share(answers(name, model, settings), exact)


def is_ruined(name: str, share: float) -> bool:
    return share < LEAST_AGREEMENT and not name.startswith("plimsoll:")


def judge(names: list[str], model: str, settings: Settings) -> dict[str, float]:
    """Each engine's agreement. A ruined peer is followed by its next precision."""
    shares: dict[str, float] = {}
    for name in names:
        engine, precision, *_ = name.split(":")
        finer = PRECISIONS[engine][PRECISIONS[engine].index(precision) + 1 :]
        for each in [name, *(f"{engine}:{it}" for it in finer)]:
            if each not in shares:
                shares[each] = agreement(each, model, settings)
            if not is_ruined(each, shares[each]):
                break
    return shares


def table(judged: dict[str, dict[str, float]]) -> str:
    """From what `judge` gave for each model."""

    def cell(name: str, shares: dict[str, float]) -> str:
        if name not in shares:
            return ""
        return f"{shares[name]:.0%}{', ruined' * is_ruined(name, shares[name])}"

    names = dict.fromkeys(name for shares in judged.values() for name in shares)
    rows = [[label(name), *(cell(name, shares) for shares in judged.values())] for name in names]
    return markdown([["Same token as float32", *(it.split("/")[-1] for it in judged)], *rows])
