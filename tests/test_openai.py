"""OpenAI's meaning of each parameter."""

import json

import pytest
from conftest import CASES, NOTICES, OCEAN, OCEAN_ANSWER, TEA, events, refusal

CHAT = CASES["chat-user"]
OCEAN_CASE = CASES["fulltext-smol-false"]


def chat(server, **body):
    usual = {"messages": CHAT["request"]["inputs"], "temperature": 0, "max_tokens": 10}
    return server.post("/v1/chat/completions", usual | body)


def complete(server, **body):
    usual = {"prompt": OCEAN, "temperature": 0, "max_tokens": 14}
    return server.post("/v1/completions", usual | body)


def test_chat_logprobs(smol):
    tokens = chat(smol, logprobs=True, top_logprobs=3).json()["choices"][0]["logprobs"]["content"]
    # The end token is not listed.
    assert [token["logprob"] for token in tokens] == pytest.approx(
        CHAT["logprobs"][0][:-1], abs=1e-3
    )
    assert all(len(token["top_logprobs"]) == 3 for token in tokens)
    assert b"".join(bytes(token["bytes"]) for token in tokens) == b"The capital of France is Paris."


def test_echo_with_logprobs_scores_the_prompt(smol):
    [choice] = complete(smol, echo=True, logprobs=1).json()["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == OCEAN + OCEAN_ANSWER
    assert scores["token_logprobs"][0] is None and scores["text_offset"][-14] == len(OCEAN)
    assert scores["token_logprobs"][-14:] == pytest.approx(OCEAN_CASE["logprobs"][0], abs=1e-3)


def test_sampling_is_the_default_and_a_seed_repeats_it(smol):
    def sample(seed):
        choices = complete(smol, temperature=None, max_tokens=6, n=3, seed=seed).json()["choices"]
        assert [choice["index"] for choice in choices] == [0, 1, 2]
        return [choice["text"] for choice in choices]

    first = sample(-1)
    assert first == sample(-1) != sample(2) and len(set(first)) > 1


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_counts_only_generated_tokens_at_its_full_value(smol, penalty):
    def second_token(**body):
        # " the" is certain as the first token, and is then penalized once.
        body |= {
            "max_tokens": 2,
            "logprobs": 5,
            "logit_bias": {"260": 12},
            "prompt": "the the sea is",
        }
        scores = complete(smol, **body).json()["choices"][0]["logprobs"]
        assert scores["tokens"][0] == " the"
        return scores["top_logprobs"][1]

    plain, penalized = second_token(), second_token(**{penalty: 0.5})
    other = next(token for token in plain if token != " the" and token in penalized)
    change = (penalized[" the"] - penalized[other]) - (plain[" the"] - plain[other])
    assert change == pytest.approx(-0.5, abs=1e-3)


def test_logit_bias_bans_a_token(smol):
    text = complete(smol, logit_bias={"260": -100}, max_tokens=1).json()["choices"][0]["text"]
    assert OCEAN_CASE["token_ids"][0][0] == 260 and not OCEAN_ANSWER.startswith(text + " ")


def test_a_stream_ends_with_usage_and_done(smol):
    response = chat(smol, stream=True, stream_options={"include_usage": True})
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")
    *chunks, last = events(response)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 7 + ["stop"]
    assert {chunk["choices"][0]["delta"]["role"] for chunk in chunks} == {"assistant"}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_response_format(smol):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
    schema |= {"required": ["city"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    [choice] = chat(smol, response_format=wanted, max_tokens=40).json()["choices"]
    assert json.loads(choice["message"]["content"])["city"] in ["Paris", "Rome"]
    [choice] = chat(smol, response_format={"type": "json_object"}).json()["choices"]
    assert choice["message"]["content"].lstrip().startswith("{")
    [choice] = chat(smol, response_format={"type": "text"}).json()["choices"]
    assert choice["message"]["content"] == "The capital of France is Paris."


def test_content_may_be_parts_and_a_developer_is_the_system(smol):
    parts = [{"type": "text", "text": "Be brief."}]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": "Hi"}]
    text = smol.post("/chat_tokenize", {"messages": messages}).json()["templated_text"]
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_what_is_not_supported_says_so(smol):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert "images" in refusal(chat(smol, messages=image), 422)
    assert "`tools`" in refusal(chat(smol, tool_choice="required"), 422)
    assert "`modalities`" in refusal(chat(smol, modalities=["audio"]), 422)
    assert "`max_tokens`" in refusal(chat(smol, max_tokens="5"), 422)
    assert "token ids" in refusal(complete(smol, prompt=[1, 2]), 422)
    assert complete(smol, suffix="x").json()["error_type"] == "suffix not supported"
    assert complete(smol, prompt=["a"] * 5).json()["error_type"] == "batch size exceeded"
    lenient = chat(smol, max_tokens=1, tools=[], user="me", reasoning_effort="low")
    assert lenient.headers[NOTICES].startswith("`reasoning_effort` was ignored")


def test_the_chosen_token_is_one_of_the_top_ones(t5):
    scores = complete(t5, prompt=TEA, logprobs=1).json()["choices"][0]["logprobs"]
    assert [list(top) for top in scores["top_logprobs"]] == [[text] for text in scores["tokens"]]
