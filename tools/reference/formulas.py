"""Record transformers' position constants at real sizes, and what its sampling filters keep.

Usage: python tools/reference/formulas.py
"""

import random
from typing import Any

import torch
import transformers
from layouts import LLAMA3_ROPE, Json
from recording import ROOT, rounded, write
from transformers.models.falcon.modeling_falcon import build_alibi_tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.t5.modeling_t5 import T5Attention

BUCKETS = [(32, 128), (32, 256), (32, 64), (64, 128), (64, 512), (128, 2048), (18, 81), (4, 3)]
ROPES: list[Json] = [
    {"head_dim": 128},
    {"head_dim": 64, "rope_theta": 100_000},
    {"head_dim": 100, "rope_scaling": {"rope_type": "linear", "factor": 2.5}},
    {
        "head_dim": 128,
        "rope_theta": 500_000.0,
        "max_position_embeddings": 131_072,
        "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 8192},
    },
]
# In the order that `generate` applies them.
FILTERS: dict[str, tuple[Any, list[float]]] = {
    "top_k": (transformers.TopKLogitsWarper, [1, 2, 7, 30, 500]),
    "top_p": (transformers.TopPLogitsWarper, [0.0, 0.1, 0.5, 0.9, 0.99]),
    "min_p": (transformers.MinPLogitsWarper, [0.01, 0.2, 0.9]),
    "typical_p": (transformers.TypicalLogitsWarper, [0.05, 0.4, 0.95]),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, [0.002, 0.03, 0.9]),
    "eta_cutoff": (transformers.EtaLogitsWarper, [0.002, 0.05, 0.9]),
}


def buckets(count: int, reach: int) -> Json:
    """Each offset at which a new bucket begins, with that bucket."""

    def steps(bidirectional: bool) -> list[tuple[int, int]]:
        offsets = range(-2 * reach, 2 * reach)
        found = T5Attention._relative_position_bucket(
            torch.tensor(offsets), bidirectional, count, reach
        ).tolist()
        pairs = zip(offsets, found, [None, *found], strict=False)
        return [(offset, bucket) for offset, bucket, before in pairs if bucket != before]

    return {"count": count, "reach": reach, "encoder": steps(True), "decoder": steps(False)}


def slopes(heads: int) -> Json:
    bias = build_alibi_tensor(torch.ones(1, 2, dtype=torch.long), heads, torch.float32)
    return {"slopes": bias[:, 0, 1].tolist()}


def frequencies(config: Json) -> Json:
    embedding = LlamaRotaryEmbedding(transformers.LlamaConfig(**config))
    return {"config": config, "frequencies": embedding.inv_freq.tolist()}


def filtered(rng: random.Random, rows: list[list[float]]) -> Json:
    row, keep = rng.randrange(len(rows)), rng.choice([1, 1, 2, 4])
    # Only beams spare more than one token.
    beam = keep > 1
    banned = rng.sample(range(len(rows[row])), rng.choice([0, 0, 9, len(rows[row]) - 2]))
    sampling: Json = {"temperature": rng.choice([0.3, 0.8, 1.0, 1.7]), "keep": keep}
    scores = torch.tensor([rows[row]])
    scores = scores.log_softmax(-1) if beam else scores
    scores[0, banned] = -torch.inf
    scores = transformers.TemperatureLogitsWarper(sampling["temperature"])(None, scores)
    chosen = rng.sample(list(FILTERS), rng.choice([1, 1, 2, 3, 6]))
    for name, (warper, values) in FILTERS.items():
        if name in chosen:
            sampling[name] = rng.choice(values)
            scores = warper(sampling[name], min_tokens_to_keep=keep)(None, scores)
    logprobs = scores[0] if beam else scores[0].log_softmax(-1)
    kept = logprobs.isfinite().nonzero()[:, 0]
    case = {"row": row, "beam": beam, "banned": banned, "sampling": sampling}
    return case | {"kept": kept.tolist(), "logprobs": rounded(logprobs[kept])}


def main() -> None:
    positions = {
        "buckets": [buckets(*sizes) for sizes in BUCKETS],
        "alibi": [slopes(heads) for heads in (1, 2, 5, 12, 32, 64, 71, 128)],
        "rope": [frequencies(config) for config in ROPES],
    }
    write(ROOT / "crates/models/tests/positions.json", positions)

    torch.manual_seed(0)
    rng = random.Random(0)
    rows = [rounded(spread * torch.randn(45)) for spread in (0.3, 1.0, 2.0, 5.0)]
    filters = {
        "rows": [{"logits": row} for row in rows],
        "cases": [filtered(rng, rows) for _ in range(240)],
    }
    write(ROOT / "crates/plain/tests/filters.json", filters)


if __name__ == "__main__":
    main()
