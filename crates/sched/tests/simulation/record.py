"""Runs transformers' `generate` on the hash model of model.rs, with random rules and beams.

With transformers 4.51.3 installed: python record.py 300 > recorded.jsonl
"""

import json
import random
import sys

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

WORD = (1 << 64) - 1
EARLY_STOPPING = {"Eager": True, "Heuristic": False, "Never": "never"}
RENAMED = {
    "bad_words": "bad_words_ids",
    "forced_second": "forced_bos_token_id",
    "forced_last": "forced_eos_token_id",
}


def mix(state, value):
    bits = ((state ^ value) + 1) * 0x9E3779B97F4A7C15 & WORD
    bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9 & WORD
    return (bits << 31 | bits >> 33) & WORD


def digest(source, tokens):
    state = 0
    for position, token in enumerate(tokens):
        state = mix(state, mix(mix(source, position), token))
    return state


class Encoder(torch.nn.Module):
    def forward(self, input_ids, **_):
        return BaseModelOutput(last_hidden_state=input_ids)


class HashModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, vocabulary, has_encoder):
        config = transformers.PretrainedConfig(is_encoder_decoder=has_encoder)
        config.vocab_size = vocabulary
        super().__init__(config)
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def get_encoder(self):
        return Encoder()

    def forward(
        self, input_ids=None, attention_mask=None, decoder_input_ids=None, encoder_outputs=None, **_
    ):
        if encoder_outputs is None:
            rows = [([], history) for history in input_ids.tolist()]
        else:
            rows = zip(encoder_outputs[0].tolist(), decoder_input_ids.tolist(), strict=True)
        states = [digest(digest(0, source), history) for source, history in rows]
        tokens = range(self.config.vocab_size)
        logits = [[[(mix(state, t) >> 44) / (1 << 17) - 4 for t in tokens]] for state in states]
        return Seq2SeqLMOutput(logits=torch.tensor(logits))


def draw_job(rng, vocabulary):
    def tokens(least, most):
        return [rng.randrange(1, vocabulary) for _ in range(rng.randint(least, most))]

    ends = tokens(0, 2)
    rules = {
        "sequence_bias": [[tokens(1, 2), rng.choice([-1.3, 0.7, 2.1])] for _ in range(6)],
        "encoder_repetition_penalty": rng.choice([0.7, 1.6]),
        "repetition_penalty": rng.choice([0.8, 1.3, 2.5]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "encoder_no_repeat_ngram_size": rng.randint(1, 3),
        "bad_words": [tokens(2, 3) for _ in range(5)] + [ends[:1] or tokens(1, 1)],
        "forced_second": tokens(1, 1)[0],
        "forced_last": (ends + tokens(1, 1))[0],
        "exponential_decay_length_penalty": [rng.randint(0, 8), 1.25],
        "suppress_tokens": tokens(1, 2),
        "begin_suppress_tokens": tokens(1, 3),
    }
    if not ends:
        del rules["exponential_decay_length_penalty"]
    job = {
        "source": rng.choice([[], tokens(1, 10)]),
        "prompt": tokens(1, rng.choice([1, 6])),
        "max_new_tokens": rng.randint(1, 20),
        "min_new_tokens": rng.choice([0, 0, 3, 8]),
        "end_tokens": ends,
        "rules": {name: value for name, value in rules.items() if rng.random() < 0.2},
    }
    if rng.random() < 0.7:
        width = rng.randint(2, 5)
        job["beams"] = {
            "width": width,
            "returned": rng.randint(1, width),
            "length_penalty": rng.choice([1.0, 1.0, 2.0, 0.6, 0.0, -1.0]),
            "early_stopping": rng.choice(list(EARLY_STOPPING)),
        }
    return job


def generate(job, vocabulary):
    options = {RENAMED.get(name, name): value for name, value in job["rules"].items()}
    if beams := job.get("beams"):
        options["num_beams"] = beams["width"]
        options["num_return_sequences"] = beams["returned"]
        options["length_penalty"] = beams["length_penalty"]
        options["early_stopping"] = EARLY_STOPPING[beams["early_stopping"]]
    if job["source"]:
        options["decoder_input_ids"] = torch.tensor([job["prompt"]])
        options["decoder_start_token_id"] = job["prompt"][0]
    model = HashModel(vocabulary, has_encoder=bool(job["source"]))
    output = model.generate(
        torch.tensor([job["source"] or job["prompt"]]),
        max_new_tokens=job["max_new_tokens"],
        min_new_tokens=job["min_new_tokens"],
        eos_token_id=job["end_tokens"] or None,
        pad_token_id=0,
        use_cache=False,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    return model, output


def record(job, vocabulary):
    """The job's sequences, or None where transformers returns filler or works with NaN."""
    model, output = generate(job, vocabulary)
    scores = torch.stack(output.scores)
    if scores.isnan().any() or scores.flatten(1).isinf().all(dim=1).any():
        return None
    indices = output.get("beam_indices")
    if indices is not None and output.sequences_scores.min() < -1e5:
        return None
    logprobs = model.compute_transition_scores(
        output.sequences, output.scores, indices, normalize_logits=indices is None
    )
    sequences = []
    for row, tokens in enumerate(output.sequences[:, len(job["prompt"]) :].tolist()):
        length = len(tokens) if indices is None else int((indices[row] >= 0).sum())
        sequences.append([tokens[:length], round(logprobs[row].sum().item(), 4)])
    return sequences


def main(count):
    assert transformers.__version__ == "4.51.3"
    transformers.logging.set_verbosity_error()
    rng = random.Random(0)
    while count:
        vocabulary = rng.choice([6, 10, 20])
        job = draw_job(rng, vocabulary)
        if sequences := record(job, vocabulary):
            case = {"vocabulary": vocabulary, "job": job, "sequences": sequences}
            print(json.dumps(case, separators=(",", ":")))
            count -= 1


if __name__ == "__main__":
    main(int(sys.argv[1]))
