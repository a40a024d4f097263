"""What is particular to windows, experts and recurrent layers, through the binary.

The engine's `reference` test holds every tiny checkpoint to transformers, alone and in a batch.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, events, plimsoll, refusal
from test_recovery import kill_engine

TINY = ROOT / "tests/fixtures/tiny-5"
with open(ROOT / "tests/cases/families.jsonl", encoding="utf-8") as lines:
    CASES = [json.loads(line) for line in lines]
PROMPTS = ["the sea", "a ship is loaded to the line " * 3, "tea", "one two three"]
LONG = {"min_new_tokens": 150, "max_new_tokens": 150, "details": True}


@pytest.mark.full
@pytest.mark.parametrize("model", sorted({case["model"] for case in CASES}))
def test_a_real_checkpoint_gives_the_recorded_tokens(serve, model):
    server = serve("--model", model, "--dtype", "float32", "--max-total-tokens", 1024)
    cases = [case for case in CASES if case["model"] == model]

    def tokens(case):
        inputs, parameters = case["request"].values()
        return server.answer("/generate", inputs, details=True, **parameters)["details"]["tokens"]

    with ThreadPoolExecutor(len(cases)) as pool:
        for case, found in zip(cases, pool.map(tokens, cases), strict=True):
            assert [[it["id"] for it in found]] == case["token_ids"], case["id"]
            logprobs = [it["logprob"] for it in found]
            assert logprobs == pytest.approx(case["logprobs"][0], abs=5e-3), case["id"]


@pytest.mark.parametrize("model", ["gemma-3", "phi-4-long", "qwen3-next"])
def test_a_sequence_outlives_a_full_cache_and_a_dead_engine(serve, model):
    server = serve("--model", TINY / model, "--max-total-tokens", 256)
    alone = [server.answer("/generate", it, **LONG)["details"]["tokens"] for it in PROMPTS]
    small = serve("--model", TINY / model, "--max-total-tokens", 256, MAX_BATCH_TOTAL_TOKENS=256)

    def streamed(prompt):
        body, found = {"inputs": prompt, "parameters": LONG}, []
        for event in events(small.post("/generate_stream", body, stream=True)):
            found.append(event["token"])
            if prompt == PROMPTS[0] and len(found) == 1:
                kill_engine(small)
        return found

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(streamed, PROMPTS)) == alone
    small.wait_until_idle()


def test_what_recurrent_layers_rule_out_is_named(serve):
    model = TINY / "qwen3.5"
    planned = plimsoll("plan", "--model", model, "--speculate", 2)
    assert "no beam search, speculation or prefix caching" in planned.stdout
    server = serve("--model", model, "--speculate", 2)
    body = {"inputs": "a", "parameters": {"num_beams": 2}}
    assert "recurrent" in refusal(server.post("/generate", body), 422)
    # A repeated prompt, which would be both reused and drafted from.
    usual = serve("--model", model).answer("/generate", PROMPTS[1], **LONG)
    assert [server.answer("/generate", PROMPTS[1], **LONG) for _ in range(2)] == [usual] * 2


@pytest.mark.parametrize("cache", ["fp8", "fp8_e5m2"])
def test_an_8_bit_cache_is_used_only_when_asked_for(serve, cache):
    def first(server):
        tokens = server.answer("/generate", PROMPTS[1], **LONG)["details"]["tokens"]
        return tokens[0]["logprob"], server.get("/info").json()["plan"]["host"]["parts"]["cache"]

    flags = ["--model", TINY / "llama-3", "--dtype", "float32", "--max-batch-total-tokens", 512]
    exact, large = first(serve(*flags))
    rounded, small = first(serve(*flags, KV_CACHE_DTYPE=cache))
    assert small == pytest.approx(large / 4, rel=0.1)
    assert 0 < abs(rounded - exact) < 1


def test_a_translator_of_many_languages_must_be_told_one(serve):
    server = serve("--model", ROOT / "tests/fixtures/tasks/mbart-50", "--task", "translation")
    assert "`tgt_lang`" in refusal(server.post("/invocations", {"inputs": "a ship"}), 400)
