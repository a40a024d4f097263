"""Reusing prefixes and speculating save work, and change no token and no score."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import CASES, SMOL, T5, TINY, Server, events, plimsoll

REUSED, DRAFTED, ACCEPTED = (f"plimsoll_{n}_tokens" for n in ["reused", "drafted", "accepted"])
PAGE = 16
NOTICE = "The library will be closed on Monday while the heating is repaired. "
# A model goes on with this by copying it.
REPEATED = f"{NOTICE}Books that are due can be returned on Tuesday.\n" * 2 + "The library"


@pytest.fixture(scope="module")
def plain():
    with Server("--quantize", "int8", HF_MODEL_ID=SMOL, PREFIX_CACHING=0, SPECULATE=0) as server:
        yield server.ready()
        assert [server.metric(name) for name in (REUSED, DRAFTED)] == [0, 0]


@pytest.fixture(scope="module")
def thrifty():
    with Server("--quantize", "int8", HF_MODEL_ID=SMOL) as server:
        yield server.ready()
        server.wait_until_idle()


def generate(server, inputs, **parameters):
    return server.answer("/generate", inputs, **{"details": True, "max_new_tokens": 4} | parameters)


def whole_pages(server, text):
    """The tokens of a prompt that another request can leave for it."""
    return (len(server.answer("/tokenize", text)) - 1) // PAGE * PAGE


def test_a_second_request_reuses_the_whole_pages_of_the_first(plain, thrifty):
    prompt = "Notice one. " + NOTICE * 4
    expected, before = generate(plain, prompt), thrifty.metric(REUSED)
    assert generate(thrifty, prompt) == expected
    thrifty.wait_until_idle()
    assert thrifty.metric(REUSED) == before
    assert generate(thrifty, prompt) == expected
    assert thrifty.metric(REUSED) - before == whole_pages(thrifty, prompt) >= 3 * PAGE


def test_a_prompt_in_the_cache_is_still_scored(plain, thrifty):
    prompt = "Notice two. " + NOTICE * 3
    expected = generate(plain, prompt, decoder_input_details=True)
    assert len(expected["details"]["prefill"]) > 2 * PAGE
    for _ in range(2):
        assert generate(thrifty, prompt, decoder_input_details=True) == expected


def test_best_of_computes_its_prompt_once(plain, thrifty):
    prompt, before = "Notice three. " + NOTICE * 3, thrifty.metric(REUSED)
    details = generate(thrifty, prompt, best_of=2, do_sample=True)["details"]
    assert thrifty.metric(REUSED) - before == whole_pages(thrifty, prompt) > 0
    for sample in [details, *details["best_of_sequences"]]:
        alone = generate(plain, prompt, do_sample=True, seed=sample["seed"])
        assert alone["details"]["tokens"] == sample["tokens"]


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"top_n_tokens": 3},
        {"stop": ["heating"]},
        {"do_sample": True, "seed": 5, "temperature": 0.8, "top_p": 0.9},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "min_new_tokens": 20},
        {"no_repeat_ngram_size": 8},
    ],
    ids=str,
)
def test_drafts_are_accepted_and_change_nothing(plain, thrifty, parameters):
    parameters, before = parameters | {"max_new_tokens": 24}, thrifty.metric(ACCEPTED)
    assert generate(thrifty, REPEATED, **parameters) == generate(plain, REPEATED, **parameters)
    assert before < thrifty.metric(ACCEPTED) <= thrifty.metric(DRAFTED)


def test_a_stream_still_has_an_event_for_each_token(plain, thrifty):
    body = {"inputs": REPEATED, "parameters": {"max_new_tokens": 24, "stop": ["Books"]}}
    streams = [
        list(events(s.post("/generate_stream", body, stream=True))) for s in (plain, thrifty)
    ]
    assert streams[0] == streams[1] and streams[0][-1]["generated_text"].endswith("Books")


def test_a_grammar_is_kept(plain, thrifty):
    grammar = {"type": "regex", "value": " will be closed on Friday"}
    answers = [generate(s, REPEATED, grammar=grammar, max_new_tokens=12) for s in (plain, thrifty)]
    assert answers[0] == answers[1] and answers[0]["generated_text"] == grammar["value"]


@pytest.mark.parametrize(
    ("model", "task"), [(T5, "text2text-generation"), (SMOL, "text-generation")]
)
def test_speculation_gives_the_reference_answers(serve, model, task):
    server = serve("--dtype", "float32", "--speculate", 8, HF_MODEL_ID=model, HF_TASK=task)
    for case in CASES.values():
        is_short = len(str(case["request"])) < 1000
        if (case["model"], case["task"], case["status"]) == (model, task, 200) and is_short:
            assert server.post("/invocations", case["request"]).json() == case["response"]
    assert server.metric(ACCEPTED) > 0


def test_a_crowd_in_a_small_cache_gets_the_answers_of_a_plain_server(serve):
    limits = ["--model", TINY, "--max-total-tokens", 256, "--max-batch-total-tokens", 400]
    plain = serve(*limits, "--prefix-caching=false", "--speculate", 0)
    servers = plain, serve(*limits, "--speculate", 6)
    prompts = [f"{NOTICE * (index % 3)}{index % 5}" for index in range(24)]

    def answers(server):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda text: generate(server, text, max_new_tokens=100), prompts))

    assert answers(servers[0]) == answers(servers[1])
    assert servers[1].metric(REUSED) > 0 and servers[1].metric(DRAFTED) > 0
    servers[1].wait_until_idle()


@pytest.mark.parametrize(("name", "value"), [("SPECULATE", "-1"), ("PREFIX_CACHING", "maybe")])
def test_a_bad_value_stops_the_start(name, value):
    result = plimsoll("serve", "--model", TINY, **{name: value})
    assert result.returncode == 2 and f"{name} cannot be `{value}`" in result.stderr
