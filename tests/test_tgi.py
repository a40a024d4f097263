"""TGI's routes, headers and errors."""

import json
import re

import pytest
from conftest import (
    CASES,
    NOTICES,
    OCEAN,
    OCEAN_ANSWER,
    SMOL,
    TEA,
    TEA_ANSWER,
    TINY,
    events,
    refusal,
)

CHAT = CASES["chat-user"]["request"]["inputs"]


def stream(server, inputs, **parameters):
    body = {"inputs": inputs, "parameters": parameters}
    return list(events(server.post("/generate_stream", body, stream=True)))


def test_details_hold_the_reference_tokens_and_scores(smol):
    case = CASES["fulltext-smol-false"]
    options = {"max_new_tokens": 14, "decoder_input_details": True, "top_n_tokens": 2}
    details = smol.answer("/generate", OCEAN, **options)["details"]
    assert [token["id"] for token in details["tokens"]] == case["token_ids"][0]
    scores = [token["logprob"] for token in details["tokens"]]
    assert scores == pytest.approx(case["logprobs"][0], abs=1e-3)
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert "".join(token["text"] for token in details["prefill"]) == OCEAN
    assert (details["finish_reason"], details["seed"]) == ("length", None)


def test_the_root_answers_a_list_and_repeats_the_prompt(smol):
    for path in ["/", "/invocations"]:
        answer = smol.answer(path, OCEAN, max_new_tokens=14)
        assert answer == [{"generated_text": OCEAN + OCEAN_ANSWER}]


def test_generate_is_tgis_whatever_the_dialect(t5):
    response = t5.post("/generate", {"inputs": TEA, "parameters": {"num_beam": 2}})
    assert response.json() == {"generated_text": TEA_ANSWER}
    assert "`num_beam` was ignored" in response.headers[NOTICES]
    assert "`num_beam` was ignored" in t5.log
    strict = t5.post("/invocations", {"inputs": TEA, "parameters": {"num_beam": 2}})
    assert "Did you mean `num_beams`" in refusal(strict, 400)


def test_headers(t5):
    headers = t5.post("/generate", {"inputs": TEA, "parameters": {}}).headers
    assert headers["x-compute-characters"] == str(len(TEA))
    assert headers["x-generated-tokens"] == str(len(CASES["list-flan"]["token_ids"][0]))
    assert headers["x-prompt-tokens"] == str(len(t5.answer("/tokenize", TEA)))
    parts = [int(headers[f"x-{part}-time"]) for part in ["validation", "queue", "inference"]]
    assert 0 < sum(parts) <= int(headers["x-total-time"]) <= 1000 * float(headers["x-compute-time"])
    assert int(headers["x-time-per-token"]) <= parts[2]
    assert headers["x-compute-type"] == "cpu+optimized"


def test_a_streams_bytes(t5):
    response = t5.post("/generate_stream", {"inputs": TEA, "parameters": {"details": True}})
    assert response.headers["x-accel-buffering"] == "no"
    assert re.fullmatch(r"(data: \{.*\}\n\n)+", response.text)
    *earlier, last = events(response)
    assert [event["index"] for event in [*earlier, last]] == [1, 2, 3, 4, 5]
    assert {(event["generated_text"], event["details"]) for event in earlier} == {(None, None)}
    assert (last["generated_text"], last["details"]["finish_reason"]) == (TEA_ANSWER, "eos_token")


def test_errors_have_tgis_exact_text(smol):
    response = smol.post("/generate", {"inputs": OCEAN, "parameters": {"top_n_tokens": 6}})
    assert "--max-top-n-tokens" in refusal(response, 422)
    expected = "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 6"
    assert (response.json()["error"], response.json()["error_type"]) == (expected, "validation")


@pytest.mark.parametrize("stop", ["Pacif", "ic Oc", "ean, whi", " the"])
def test_a_stop_string_need_not_end_with_a_token(smol, stop):
    before = OCEAN_ANSWER[: OCEAN_ANSWER.index(stop)]
    options = {"stop": [stop], "max_new_tokens": 14}
    whole = smol.answer("/generate", OCEAN, details=True, **options)
    assert whole["generated_text"] == before + stop
    assert whole["details"]["finish_reason"] == "stop_sequence"
    assert (
        "".join(event["token"]["text"] for event in stream(smol, OCEAN, **options)) == before + stop
    )

    body = {"prompt": OCEAN, "stop": stop, "max_tokens": 14, "temperature": 0}
    [choice] = smol.post("/v1/completions", body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (before, "stop")
    chunks = events(smol.post("/v1/completions", body | {"stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == before


def test_characters_that_span_tokens_stream_whole(smol):
    text = "🎉🦀 好"
    options = {"grammar": {"type": "regex", "value": text}, "max_new_tokens": 20}
    tokens = [event["token"] for event in stream(smol, "Celebrate: ", **options)]
    assert "" in [token["text"] for token in tokens], "some token is part of a character"
    assert "".join(token["text"] for token in tokens if not token["special"]) == text
    assert smol.answer("/generate", "Celebrate: ", **options)["generated_text"] == text


def test_best_of_and_truncate(smol):
    options = {"best_of": 2, "do_sample": True, "max_new_tokens": 3, "details": True}
    assert len(smol.answer("/generate", OCEAN, **options)["details"]["best_of_sequences"]) == 1
    tokens = len(smol.answer("/tokenize", OCEAN))
    cut = smol.answer("/generate", "Ignore this.\n" + OCEAN, truncate=tokens, max_new_tokens=14)
    assert cut["generated_text"] == OCEAN_ANSWER


def test_tokenize_gives_byte_offsets(smol):
    text = "Où est Orléans"
    tokens = smol.answer("/tokenize", text)
    assert b"".join(text.encode()[t["start"] : t["stop"]] for t in tokens).decode() == text
    assert "one text" in refusal(smol.post("/tokenize", {"inputs": ["a", "b"]}), 422)


def test_chat_tokenize(smol, t5):
    answer = smol.post("/chat_tokenize", {"messages": CHAT}).json()
    assert answer["templated_text"].endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    usage = smol.post("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1}).json()["usage"]
    assert len(answer["tokenize_response"]) == usage["prompt_tokens"]
    assert t5.post("/chat_tokenize", {"messages": CHAT}).json()["error_type"] == "template_error"


def test_invocations_take_openais_bodies_too(smol):
    chat = smol.post("/invocations", {"messages": CHAT, "max_tokens": 1}).json()
    assert chat["object"] == "chat.completion"
    completion = smol.post("/invocations", {"prompt": OCEAN, "max_tokens": 14, "temperature": 0})
    assert completion.json()["choices"][0]["text"] == OCEAN_ANSWER


def test_vertex(t5):
    body = {"instances": [{"inputs": TEA, "parameters": {}}] * 2}
    assert t5.post("/vertex", body).json() == {"predictions": [TEA_ANSWER] * 2}


def test_info(smol):
    info = smol.get("/info").json()
    assert (info["model_id"], info["max_concurrent_requests"]) == (SMOL, 128)
    assert re.fullmatch("[0-9a-f]{40}", info["model_sha"])
    assert info["plan"]["fits"] and info["plan"]["limits"]["max_total_tokens"] == 8192
    assert info["max_total_tokens"] == 8192


def test_health_has_no_body(smol):
    for path in ["/", "/health", "/ping"]:
        response = smol.get(path)
        assert (response.status_code, response.content) == (200, b"")


def test_unknown_routes_and_methods_get_json(t5):
    assert "/docs" in refusal(t5.post("/v2/generate", data=b"x" * 5_000_000), 404)
    assert "GET" in refusal(t5.get("/generate"), 405)
    assert "/generate_stream" in t5.get("/api-doc/openapi.json").json()["paths"]


def test_the_api_key_guards_every_route_that_reads_a_body(serve):
    server = serve("--model", TINY, "--log-level", "trace", API_KEY="open-sesame")
    body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    paths = "/ /generate /generate_stream /invocations /tokenize /chat_tokenize /vertex /predict"
    for path in [*paths.split(), "/v1/completions", "/v1/chat/completions", "/predictions/model"]:
        for wrong in [None, "Bearer open", "Bearer open-sesame2", "Basic open-sesame"]:
            assert refusal(server.post(path, body, headers={"Authorization": wrong}), 401)
    assert server.post("/endpoints/any/invocations", body).json()["OriginalStatusCode"] == 401
    assert server.post("/", body, headers={"Authorization": "bearer open-sesame"}).ok
    assert server.get("/health").ok
    assert "open-sesame" not in server.log + json.dumps(server.get("/info").json())
