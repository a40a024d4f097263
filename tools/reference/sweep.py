"""A seeded sweep of the greedy and beam options of `generate`."""

import random
import string
from typing import Any
from unittest import mock

import torch
import transformers
from layouts import Json, Layout
from recording import MAJOR, rounded

# Rankings closer than this could fall either way with another order of summation.
GREEDY_MARGIN = 1e-3
RELATIVE_BEAM_MARGIN = 3e-5
# Beam search marks what it has ruled out by adding -1e9.
RULED_OUT = -1e7


def generations(model: Any, tokenizer: Any, rng: random.Random, layout: Layout) -> list[Json]:
    start = [getattr(model.config, "decoder_start_token_id", None)]
    # Every option comes from the case, and none from the checkpoint.
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=start[0]
    )
    # Version 5 sizes a T5's cache by its encoder, and fails on a deeper decoder.
    if layout.uncached or (MAJOR == 5 and model.config.model_type == "t5"):
        model.generation_config.use_cache = False
    cases: list[Json] = []
    # The versions search alike, so fewer cases do for the second.
    while len(cases) < (layout.generations if MAJOR == 4 else max(2, layout.generations // 4)):
        text = "".join(rng.choices(string.ascii_letters, k=rng.choice([1, 2, 5, 14, 16, 23, 40])))
        ids = tokenizer(text).input_ids
        source, prompt = (ids, start) if model.config.is_encoder_decoder else ([], ids)
        unruled = model.generate(torch.tensor([ids]), max_new_tokens=12)[0, len(prompt) :].tolist()
        options = (
            lengths(rng, len(prompt))
            | (beams(rng) if len(cases) >= layout.greedy else {})
            | rules(rng, unruled)
        )
        if layout.renormalizes:
            options["renormalize_logits"] = True
        forced = {options.get("forced_bos_token_id"), options.get("forced_eos_token_id")}
        if MAJOR == 5 and forced & set(options.get("suppress_tokens", ())):
            continue  # Version 5 refuses to force a token that it must suppress.
        if sequences := generate(model, ids, len(prompt), options):
            case = {"inputs": text, "source": source, "prompt": prompt, "options": options}
            cases.append(case | {"sequences": sequences})
    return cases


def lengths(rng: random.Random, prompt: int) -> Json:
    most = rng.choice([1, 2, 5, 9, 14, 18, 24, 35])
    least = rng.randint(1, most)
    maxima = [{"max_new_tokens": most}, {"max_length": prompt + most}]
    minima = [{}, {}, {}, {"min_new_tokens": least}, {"min_length": prompt + least}]
    return rng.choice(maxima) | rng.choice(minima)


def beams(rng: random.Random) -> Json:
    width = rng.choice([1, 1, 1, 2, 2, 3, 4, 4, 7])
    if width == 1:
        return {}
    return {
        "num_beams": width,
        "num_return_sequences": rng.randint(1, width),
        "length_penalty": rng.choice([-1.0, 0.0, 0.6, 1.0, 1.0, 2.0]),
        "early_stopping": rng.choice([False, True, "never"]),
    }


def rules(rng: random.Random, unruled: list[int]) -> Json:
    """Rules about tokens that the model generates without them, so that they make a difference."""
    # transformers refuses to bias token 0.
    likely = [token or 5 for token in unruled]

    def tokens(most: int) -> list[int]:
        return sorted(set(rng.choices(likely, k=rng.randint(1, most))))

    def phrases() -> list[list[int]]:
        found = {tuple(likely[at : at + rng.randint(1, 3)]) for at in rng.sample(range(8), 3)}
        return [list(phrase) for phrase in sorted(found)]

    choices = {
        "repetition_penalty": rng.choice([0.7, 1.2, 2.5]),
        "encoder_repetition_penalty": rng.choice([0.6, 1.5, 3.0]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "encoder_no_repeat_ngram_size": rng.randint(1, 2),
        "bad_words_ids": phrases(),
        "sequence_bias": [[phrase, rng.choice([-3.0, -0.5, 1.5])] for phrase in phrases()],
        "forced_bos_token_id": rng.randrange(100),
        "forced_eos_token_id": rng.choice([1, *likely]),
        "exponential_decay_length_penalty": [rng.randint(0, 6), rng.choice([0.9, 1.1, 1.5])],
        "suppress_tokens": tokens(3),
        "begin_suppress_tokens": sorted({likely[0], *tokens(2)}),
    }
    chosen = rng.sample(sorted(choices), rng.choice([0, 1, 1, 2, 2, 3, 5]))
    return {"eos_token_id": rng.choice([[1], tokens(1), tokens(1), tokens(4)])} | {
        name: choices[name] for name in chosen
    }


def generate(model: Any, ids: list[int], prompt: int, options: Json) -> list[Json] | None:
    """Return each sequence, or None if the result hangs on a near tie or is degenerate."""
    inputs = torch.tensor([ids])
    with mock.patch("torch.topk", wraps=torch.topk) as topk:
        output = model.generate(inputs, **options, return_dict_in_generate=True, output_scores=True)
    scores = torch.cat(output.scores)
    if scores.isnan().any():
        return None
    generated = output.sequences[:, prompt:]
    if "num_beams" not in options:
        best = scores.topk(2).values
        if not (best[:, 0] - best[:, 1] > GREEDY_MARGIN).all():
            return None
        logprobs = scores.log_softmax(-1).gather(1, generated.T)[:, 0]
        return [{"tokens": generated[0].tolist(), "logprobs": rounded(logprobs)}]

    # Routers of experts call it too, but only the search names `k`.
    rankings = [call for call in topk.call_args_list if "k" in call.kwargs]
    is_close = any(has_near_tie(call.args[0], call.kwargs["k"]) for call in rankings)
    if is_close or output.sequences_scores.min() < RULED_OUT:
        return None
    logprobs = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    counts = (output.beam_indices >= 0).sum(1).tolist()
    return [
        {"tokens": generated[beam, :count].tolist(), "logprobs": rounded(logprobs[beam, :count])}
        for beam, count in enumerate(counts)
    ]


def has_near_tie(scores: Any, taken: int) -> bool:
    best = scores[0].sort(descending=True).values[: taken + 1]
    best = best[best > RULED_OUT]
    return bool((best[:-1] - best[1:] <= RELATIVE_BEAM_MARGIN * best[1:].abs()).any())
