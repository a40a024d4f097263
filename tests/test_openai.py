"""OpenAI's meaning of each parameter."""

import json
import re
from pathlib import Path

import pydantic
import pytest
from conftest import CASES, NOTICES, OCEAN, OCEAN_ANSWER, TEA, TINY, events, refusal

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
    roles = [chunk["choices"][0]["delta"].get("role") for chunk in chunks]
    assert roles == ["assistant"] + [None] * 7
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
    assert "token ids" in refusal(complete(smol, prompt=[1, "a"]), 422)
    assert complete(smol, suffix="x").json()["error_type"] == "suffix not supported"
    assert complete(smol, prompt=["a"] * 2049).json()["error_type"] == "batch size exceeded"
    lenient = chat(smol, max_tokens=1, tools=[], user="me", reasoning_effort="low")
    assert lenient.headers[NOTICES].startswith("`reasoning_effort` was ignored")


def test_the_chosen_token_is_one_of_the_top_ones(t5):
    scores = complete(t5, prompt=TEA, logprobs=1).json()["choices"][0]["logprobs"]
    assert [list(top) for top in scores["top_logprobs"]] == [[text] for text in scores["tokens"]]


def only_choice(response):
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    return choice


def test_tgis_clients_get_the_role_in_every_chunk(smol):
    import huggingface_hub
    import text_generation

    asked = {"messages": CHAT["request"]["inputs"], "temperature": 0, "max_tokens": 3}
    for chunks in [
        text_generation.Client(smol.url).chat(**asked, stream=True),
        huggingface_hub.InferenceClient(smol.url).chat_completion(**asked, stream=True),
    ]:
        assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] * 3


def test_an_error_is_an_object_unless_the_client_may_be_tgis(smol):
    def error(agent):
        body = {"messages": [], "stream": True}
        return smol.post("/v1/chat/completions", body, headers={"User-Agent": agent}).json()[
            "error"
        ]

    for agent in ["Go-http-client/1.1", "node", "OpenAI/Python 1.0"]:
        assert "at least one message" in error(agent)["message"]
    for agent in ["python-requests/2.32", "Python/3.11 aiohttp/3.9", "unknown/None; hf_hub/1.0"]:
        assert error(agent).startswith("Input validation error")


def test_token_ids_are_a_prompt(smol):
    ids = [token["id"] for token in smol.post("/tokenize", {"inputs": OCEAN}).json()]
    assert only_choice(complete(smol, prompt=ids, echo=True))["text"] == OCEAN + OCEAN_ANSWER
    cut = complete(smol, prompt=[[5, 6, *ids], ids], truncate=len(ids))
    assert [choice["text"] for choice in cut.json()["choices"]] == [OCEAN_ANSWER] * 2
    assert "truncated" in cut.headers[NOTICES]
    assert "1000000" in refusal(complete(smol, prompt=[10**6]), 422)
    assert "Given: 9000" in refusal(complete(smol, prompt=[5] * 9000), 422)
    for wrong in [[], [[]], [-1], [1.5], 7]:
        assert "`prompt`" in refusal(complete(smol, prompt=wrong), 422)


def test_a_prompt_can_be_scored_with_no_new_token(smol):
    body = {"prompt": OCEAN + OCEAN_ANSWER, "echo": True, "logprobs": 2, "max_tokens": 0}
    response = complete(smol, **body)
    choice = only_choice(response)
    assert (choice["text"], choice["finish_reason"]) == (body["prompt"], "length")
    assert response.json()["usage"]["completion_tokens"] == 0
    scores = choice["logprobs"]
    assert scores["token_logprobs"][-14:] == pytest.approx(OCEAN_CASE["logprobs"][0], abs=1e-3)
    first, *tops = scores["top_logprobs"]
    assert first is None and all(len(top) in (2, 3) for top in tops)
    # The answer was greedy.
    assert [max(top, key=top.get) for top in tops[-14:]] == scores["tokens"][-14:]
    assert [chunk["choices"] for chunk in events(complete(smol, **body, stream=True))] == [[choice]]


def test_an_echo_keeps_the_end_token_and_counts_characters(smol):
    body = {"prompt": "Café 🦀 is", "echo": True, "logprobs": 1, "logit_bias": {"2": 100}}
    choice = only_choice(complete(smol, **body))
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], "".join(tokens)) == ("Café 🦀 is", "Café 🦀 is<|im_end|>")
    assert offsets == [len("".join(tokens[:at])) for at in range(len(tokens))]


def test_each_token_has_its_own_bytes_and_its_offset(smol):
    text = "é🦀\u2028\u2029\x85."
    body = {"guided_choice": [text], "logprobs": True, "max_tokens": 30}
    tokens = only_choice(chat(smol, **body))["logprobs"]["content"]
    assert b"".join(bytes(token["bytes"]) for token in tokens) == text.encode()
    assert all(token["bytes"] for token in tokens)
    response = chat(smol, **body, stream=True)
    parts = [chunk["choices"][0] for chunk in events(response)]
    assert [token for part in parts for token in part["logprobs"]["content"]] == tokens
    assert "".join(part["delta"]["content"] for part in parts) == text
    assert not re.search("[\u2028\u2029\x85]", response.content.decode())

    whole = only_choice(complete(smol, **body))["logprobs"]["text_offset"]
    parts = [chunk["choices"][0] for chunk in events(complete(smol, **body, stream=True))]
    assert [at for part in parts for at in part["logprobs"]["text_offset"]] == whole
    assert whole[-1] == len(text) - 1


def test_openais_limits_apply_unless_the_operator_set_one(smol, serve):
    body = {"prompt": ["a"] * 6, "stop": list("vwxyz"), "logprobs": 20, "top_k": -1}
    choices = complete(smol, **body, max_tokens=1).json()["choices"]
    assert [len(choice["logprobs"]["top_logprobs"][0]) for choice in choices] == [20] * 6
    assert "<= 20" in refusal(complete(smol, logprobs=21), 422)
    tgi = {"inputs": "a", "parameters": {"stop": body["stop"]}}
    assert "up to 4" in refusal(smol.post("/generate", tgi), 422)

    flags = ["--max-stop-sequences", "--max-top-n-tokens", "--max-client-batch-size"]
    strict = serve("--model", TINY, *[f"{flag}=4" for flag in flags])
    for flag, name in zip(flags, ["stop", "logprobs", "prompt"], strict=True):
        assert flag in refusal(complete(strict, **{name: body[name]}), 422)


def test_null_content_is_empty(smol):
    def answer(content):
        turns = [("user", "Hi"), ("assistant", content), ("user", "Hello?")]
        messages = [{"role": role, "content": text} for role, text in turns]
        return only_choice(chat(smol, messages=messages, max_tokens=2, logprobs=True))

    assert answer(None) == answer("")


def test_what_a_schema_cannot_enforce_is_a_notice_unless_it_is_strict(smol):
    class Upload(pydantic.BaseModel):
        path: Path
        key: pydantic.SecretStr
        id: pydantic.UUID4
        tags: set[int]
        sizes: dict[pydantic.constr(max_length=3), int]

    def ask(strict):
        named = {"name": "upload", "schema": Upload.model_json_schema(), "strict": strict}
        return chat(smol, response_format={"type": "json_schema", "json_schema": named})

    response = ask(False)
    assert only_choice(response)["message"]["content"].replace(" ", "").startswith('{"path":"')
    for name in ["path", "password", "uuid4", "uniqueItems", "propertyNames"]:
        assert name in response.headers[NOTICES]
    assert "grammar is not valid" in refusal(ask(True), 422)


def test_vllms_grammars_are_obeyed_or_refused(smol):
    odd = ["a.b (c)|d", "x/y\\z\n"]
    for kind, value, allowed in [
        ("choice", odd[:1], odd[:1]),
        ("choice", odd[1:], odd[1:]),
        ("choice", ["red", "green"], ["red", "green"]),
        ("regex", "[ab]7", ["a7", "b7"]),
        ("json", {"enum": [12, 34]}, ["12", "34"]),
        ("json", '{"const": true}', ["true"]),
    ]:
        for body in [{f"guided_{kind}": value}, {"structured_outputs": {kind: value}}]:
            assert only_choice(complete(smol, **body))["text"] in allowed
    assert smol.answer("/generate", OCEAN, guided_choice=["red"])["generated_text"] == "red"
    for body in [
        {"guided_grammar": "root ::= 'a'"},
        {"guided_choice": []},
        {"structured_outputs": {"grammar": "root ::= 'a'"}},
        {"structured_outputs": {"regex": "a", "choice": ["b"]}},
        {"guided_regex": "a", "response_format": {"type": "json_object"}},
        {"use_beam_search": True},
    ]:
        assert list(body)[-1] in refusal(complete(smol, **body), 422)


def test_vllms_ways_to_end(smol):
    ends_at_once = {"logit_bias": {"2": 100}, "max_tokens": 3}
    for body, count in [({}, 1), ({"min_tokens": 1}, 2), ({"ignore_eos": True}, 3)]:
        assert complete(smol, **ends_at_once, **body).json()["usage"]["completion_tokens"] == count
    kept = complete(smol, stop="the", include_stop_str_in_output=True)
    assert only_choice(kept)["text"] == " the"


def test_a_truncated_prompts_tokens_are_found_at_its_end(smol):
    body = {"prompt": "The cat sat on the mat", "echo": True, "logprobs": 0, "max_tokens": 0}
    response = smol.post("/v1/completions", body | {"truncate_prompt_tokens": 3})
    scores = response.json()["choices"][0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == ([" on", " the", " mat"], [11, 14, 18])


def test_a_prompt_is_truncated_to_what_fits(serve):
    server = serve("--model", TINY, "--max-input-tokens", 9)
    body = {"prompt": "a" * 99, "max_tokens": 1, "truncate_prompt_tokens": -1}
    assert server.post("/v1/completions", body).json()["usage"]["prompt_tokens"] == 9


def test_a_grammar_ends_even_if_the_end_token_is_ignored(smol):
    body = {"prompt": "Say yes.", "guided_choice": ["yes"], "ignore_eos": True}
    assert smol.post("/v1/completions", body).json()["choices"][0]["text"] == "yes"
