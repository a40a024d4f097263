"""Requests that have brought other servers down, or been mishandled in silence."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import (
    CASES,
    COWS,
    NOTICES,
    OCEAN,
    OCEAN_ANSWER,
    TEA,
    TEA_ANSWER,
    TINY_T5,
    events,
    refusal,
)

JSON = "application/json"


def test_filters_together_always_leave_a_token(smol):
    filters = {"typical_p": 0.999, "top_k": 100, "top_p": 0.95, "temperature": 0.7}

    def sample(seed):
        return smol.answer("/generate", OCEAN, seed=seed, max_new_tokens=4, **filters)

    with ThreadPoolExecutor(50) as pool:
        answers = [answer["generated_text"] for answer in pool.map(sample, range(50))]
    assert len(set(answers)) > 1
    assert sample(7)["generated_text"] == answers[7]


def test_token_ids_outside_the_vocabulary_spare_a_stream_beside_them(smol):
    body = {"inputs": OCEAN, "parameters": {"max_new_tokens": 14}}
    stream = smol.post("/generate_stream", body, stream=True)
    for token in [999999, -1, "cat"]:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {token: 5}}
        assert "logit_bias" in refusal(smol.post("/v1/chat/completions", chat), 422)
        banned = {"inputs": OCEAN, "parameters": {"bad_words_ids": [[token]]}}
        assert "bad_words_ids" in refusal(smol.post("/invocations", banned), 422)
    assert list(events(stream))[-1]["generated_text"] == OCEAN_ANSWER


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-4}, {"temperature": 1e-10}, {"temperature": 0}, {"top_p": 1e-9}]
)
def test_extreme_sampling_is_greedy(t5, extreme):
    assert t5.answer("/generate", TEA, do_sample=True, **extreme) == {"generated_text": TEA_ANSWER}


def chain(length, link):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": links | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("kind", "value", "status"),
    [
        ("json", chain(300, lambda link: link), 200),
        ("json", chain(2000, lambda link: link), 422),
        ("json", chain(1000, lambda link: {"allOf": [link, {"type": "null"}]}), 422),
        ("json", chain(190, lambda link: {"anyOf": [link, {"type": "null"}]}), 200),
        ("json", chain(240, lambda link: {"type": "array", "items": link}), 200),
        ("json", {"$ref": "#"}, 422),
        ("regex", "a?" * 30_000, 422),
        ("json", {"type": "string", "pattern": "(a|)" * 15_000}, 422),
        ("regex", "(" * 20_000 + ")" * 20_000, 422),
    ],
    ids=range(9),
)
def test_deep_grammars_are_answered_or_refused(smol, kind, value, status):
    parameters = {"max_new_tokens": 1, "grammar": {"type": kind, "value": value}}
    response = smol.post("/generate", {"inputs": TEA, "parameters": parameters})
    assert response.status_code == status, response.text


def test_empty_inputs(t5):
    assert t5.answer("/invocations", []) == []
    assert t5.answer("/invocations", "") == CASES["empty-flan"]["response"]
    assert t5.answer("/invocations", [""]) == CASES["empty-flan"]["response"]
    assert "`inputs`" in refusal(t5.post("/invocations", {"inputs": None}), 400)
    assert "empty" in refusal(t5.post("/invocations"), 400)
    assert "cannot be empty" in refusal(t5.post("/generate", {"inputs": ""}), 422)
    assert "JSON" in refusal(t5.post("/generate"), 400)


@pytest.mark.parametrize("server", ["t5", "smol"])
@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("cafÃ© â€œquotedâ€\ufffd".encode(), 200),
        (b"a\\u0000b", 200),
        (b"\\ud83d alone", 400),
        (b"caf\xe9 \xff\xfe", 400),
        (b"raw \x00", 400),
    ],
)
def test_odd_text(server, text, status, request):
    body = b'{"inputs": "%s", "parameters": {"max_new_tokens": 2}}' % text
    assert request.getfixturevalue(server).send(body, JSON).status_code == status


@pytest.mark.parametrize("body", ['"hello"', '["hello"]', '{"inputs": "abc', "[" * 5000, "NaN"])
def test_bodies_that_are_no_request(t5, body):
    assert refusal(t5.send(body, JSON), 400)


@pytest.mark.parametrize("name", ["max_new_tokens", "max_tokens"])
def test_options_outside_parameters_are_flagged(t5, name):
    response = t5.post("/invocations", {"inputs": "Hello", name: 100})
    assert response.status_code == 200
    assert f"`{name}` was ignored" in response.headers[NOTICES]


def test_a_name_cannot_break_out_of_the_notice_header(t5):
    parameters = {"max_new_tokens": 1, "é\r\nSet-Cookie: x=1": 1}
    response = t5.post("/generate", {"inputs": TEA, "parameters": parameters})
    assert "Set-Cookie" not in response.headers and "Set-Cookie" in response.headers[NOTICES]


def test_a_list_of_ten_thousand_is_answered_in_order(serve):
    server = serve("--model", TINY_T5)
    texts = ["a cat", "the dog barks", "zebra", "once more", "why"]
    options = {"max_new_tokens": 2, "confidence": True}
    alone = [server.answer("/invocations", text, **options)[0] for text in texts]
    assert len({json.dumps(answer) for answer in alone}) == len(texts)
    assert server.answer("/invocations", texts * 2000, **options) == alone * 2000
    assert "16384" in refusal(server.post("/invocations", {"inputs": texts * 4000}), 400)
    server.wait_until_idle()


def test_a_huge_list_does_not_starve_a_short_request(t5):
    with t5.begin("/invocations", {"inputs": [COWS] * 16_000}):
        t5.wait_until_busy()
        assert t5.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]
        assert t5.metric("plimsoll_body_bytes") > 0, "the list is still running"
    t5.wait_until_idle()


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_is_the_setting(serve, chunked):
    server = serve("--model", TINY_T5, PAYLOAD_LIMIT=8_000_000)

    def send(size):
        body = b'{"inputs": "a", "padding": "%s"}' % (b"x" * size)
        pieces = (body[start : start + 65536] for start in range(0, len(body), 65536))
        return server.post("/invocations", data=pieces if chunked else body)

    assert send(5_000_000).status_code == 200
    assert "8000000" in refusal(send(9_000_000), 413)
    assert "8000000" in refusal(send(40_000_000), 413)
    server.wait_until_idle()


def test_the_default_body_limit_is_sagemakers(t5):
    body = json.dumps({"inputs": TEA, "padding": ""}).encode()
    body = body[:-2] + b"x" * (25 * 2**20 - len(body)) + body[-2:]
    assert t5.send(body, JSON).json() == [{"generated_text": TEA_ANSWER}]
    assert str(25 * 2**20) in refusal(t5.send(body + b" ", JSON), 413)


def test_json_that_would_swell_when_parsed_is_refused(t5):
    body = b'{"inputs": "a", "padding": [%s0]}' % (b"0," * 2_000_000)
    assert "--edge-memory" in refusal(t5.send(body, JSON), 413)


@pytest.mark.parametrize(
    ("server", "limit", "token"),
    [("tiny_bart", 320, "a"), pytest.param("bart", 1024, " sea", marks=pytest.mark.full)],
    ids=["tiny", "large"],
)
class TestLengthOnBart:
    """Its tokenizer states no limit, so the limit must come from the model's positions."""

    @pytest.fixture
    def summarize(self, request, server, token):
        bart = request.getfixturevalue(server)

        def summarize(tokens, **parameters):
            parameters |= {"max_length": 5, "min_length": 1, "num_beams": 1}
            # Two tokens are special, and the large model's prefix gives the first word its space.
            text = (token * (tokens - 2)).lstrip()
            return bart.post("/invocations", {"inputs": text, "parameters": parameters})

        return summarize

    def test_the_limit_itself_is_answered_whole(self, summarize, limit):
        response = summarize(limit)
        assert response.headers["x-prompt-tokens"] == str(limit)
        assert NOTICES not in response.headers

    @pytest.mark.parametrize("excess", [1, 2000])
    def test_more_is_refused_with_the_count_the_limit_and_the_options(
        self, summarize, limit, excess
    ):
        message = refusal(summarize(limit + excess), 400)
        for word in [str(limit + excess), str(limit), "truncation", "chunk"]:
            assert word in message

    @pytest.mark.parametrize("excess", [1, 2000])
    def test_truncation_cuts_to_the_limit_and_says_so(self, summarize, limit, excess):
        response = summarize(limit + excess, truncation=True)
        assert response.headers["x-prompt-tokens"] == str(limit)
        assert "truncated" in response.headers[NOTICES]
