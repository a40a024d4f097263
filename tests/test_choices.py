"""`choices`: whole labels are scored as transformers scores them, on every route."""

import json
import math

import openai
import pytest
from conftest import NOTICES, ROOT, SMOL, T5, events, plimsoll, refusal

CASES = json.loads((ROOT / "tests/cases/choices.json").read_text())["cases"]
NEWS, _, CHAT = CASES[:3]


def check(choices, case):
    scores = [it["score"] for it in choices]
    assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1)
    expected = dict(zip(case["choices"], case["log_scores"], strict=True))
    assert {it["label"]: math.log(it["score"]) for it in choices} == pytest.approx(
        expected, abs=5e-4
    )
    return choices[0]["label"]


@pytest.mark.parametrize("case", CASES[3:], ids=lambda case: case["model"].rpartition("/")[2])
def test_scores_are_the_references_however_many_are_scored_at_once(case):
    def answer(*flags):
        flags = ["--model", ROOT / case["model"], "--dtype", "float32", "--raw", "--json", *flags]
        result = plimsoll("run", *flags, "--choices", ",".join(case["choices"]), case["inputs"])
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)[0]

    together = answer()
    assert together["generated_text"] == check(together["choices"], case)
    assert answer("--max-batch-size", 1, "--prefix-caching=false") == together


@pytest.mark.parametrize("case", CASES[:3], ids=["t5", "text", "chat"])
def test_the_containers_routes(case, request):
    server = request.getfixturevalue({T5: "t5", SMOL: "smol"}[case["model"]])
    [answer] = server.answer("/invocations", case["inputs"], choices=case["choices"])
    assert list(answer) == ["generated_text", "choices"]
    assert answer["generated_text"] == check(answer["choices"], case)
    assert server.answer("/generate", case["inputs"], choices=case["choices"]) == answer
    body = {
        "inputs": case["inputs"],
        "parameters": {"choices": case["choices"], "confidence": True},
    }
    *earlier, last = events(server.post("/generate_stream", body, stream=True))
    assert last.items() >= answer.items() and not any("choices" in event for event in earlier)
    assert last["confidence_score"] == answer["choices"][0]["score"]


def test_openais_routes(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0)
    extra = {"model": "any", "extra_body": {"choices": CHAT["choices"]}}
    [whole] = client.chat.completions.create(messages=CHAT["inputs"], **extra).choices
    best = check(whole.choices, CHAT)
    assert (whole.message.content, whole.finish_reason) == (best, "stop")
    chunks = client.chat.completions.create(messages=CHAT["inputs"], stream=True, **extra)
    chunks = [chunk.choices[0] for chunk in chunks]
    assert "".join(it.delta.content or "" for it in chunks) == best
    assert chunks[-1].choices == whole.choices
    response = client.responses.create(input=CHAT["inputs"], **extra)
    assert (response.output_text, response.choices) == (best, whole.choices)
    text = CASES[1]
    extra["extra_body"] = {"choices": text["choices"]}
    [completion] = client.completions.create(prompt=text["inputs"], **extra).choices
    assert completion.text == check(completion.choices, text)


def test_what_cannot_apply_is_refused_or_named(t5):
    def post(**parameters):
        return t5.post("/invocations", {"inputs": NEWS["inputs"], "parameters": parameters})

    for parameters, problem in [
        ({"choices": "a"}, "a list of 2 to 512 texts"),
        ({"choices": ["a", " "]}, "choice 1 is empty"),
        ({"choices": ["a", "b", "a"]}, "choices 0 and 2 are the same tokens"),
        ({"choices": ["茶", "水"]}, "the same tokens"),
        ({"choices": [f"{n} " + "tea " * 20 for n in range(500)]}, "at most 4096 tokens"),
        ({"choices": ["a", "b"], "grammar": {"type": "regex", "value": "a"}}, "cannot be combined"),
    ]:
        assert problem in refusal(post(**parameters), 400)
    tuned = post(choices=NEWS["choices"], temperature=0.1, num_beams=4, max_new_tokens=1)
    check(tuned.json()[0]["choices"], NEWS)
    assert "`temperature` was ignored" in tuned.headers[NOTICES]


def test_a_model_that_splits_its_answers_another_way_is_refused(serve):
    marian = serve("--model", ROOT / "tests/fixtures/tasks/marian")
    response = marian.post("/invocations", {"inputs": "a", "parameters": {"choices": ["a", "b"]}})
    assert "a tokenizer of their own" in refusal(response, 400)
