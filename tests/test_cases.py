"""The toolkit's recorded answers, through /invocations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BART, CASES, NOTICES, TINY_BART, folder_of, refusal

GROUPS = [
    pytest.param(model, task, marks=[pytest.mark.full] if model == BART else [])
    for model, task in sorted({(case["model"], case["task"]) for case in CASES.values()})
]
# The toolkit's failure here was a bug: it did not know the model's length.
MENDED = "truncation-bart-true"


def check(case, response):
    if case["id"] == MENDED:
        assert response.status_code == 200 and "truncated" in response.headers[NOTICES]
    elif case["status"] == 200:
        assert (response.status_code, response.json()) == (200, case["response"]), case["id"]
    else:
        assert refusal(response, 400), case["id"]


@pytest.mark.parametrize(("model", "task"), GROUPS)
def test_cases_all_at_once(model, task, serve, request):
    """`recorded.rs`, among the tests of `tasks`, also sends each of them alone."""
    if model == BART:
        server = request.getfixturevalue("bart")
    else:
        server = serve("--dtype", "float32", HF_MODEL_ID=model, HF_TASK=task)
    cases = [case for case in CASES.values() if (case["model"], case["task"]) == (model, task)]

    def send(case):
        return server.post("/invocations", case["request"])

    with ThreadPoolExecutor(len(cases)) as pool:
        for case, response in zip(cases, pool.map(send, cases), strict=True):
            check(case, response)


def test_a_tiny_bart_with_no_task_gives_its_summary_as_generated_text(serve, tiny_bart):
    [summary] = tiny_bart.answer("/invocations", "the sea", min_new_tokens=4)
    server = serve("--model", TINY_BART, "--dtype", "float32")
    answer = server.answer("/invocations", "the sea", min_new_tokens=4)
    assert answer == [{"generated_text": summary["summary_text"]}] and summary["summary_text"]


@pytest.mark.full
def test_bart_from_a_folder_with_no_task(serve):
    case = CASES["defaults-bart"]
    server = serve("--model", folder_of(BART), "--dtype", "float32")
    summary = case["response"][0]["summary_text"]
    assert server.post("/invocations", case["request"]).json() == [{"generated_text": summary}]


def test_confidence_is_the_same_alone_or_in_a_list(t5):
    case = CASES["confidence-single"]
    text = case["request"]["inputs"]
    [alone] = t5.answer("/invocations", text, confidence=True)
    others = CASES["confidence-batch"]["request"]["inputs"]
    assert t5.answer("/invocations", [text, *others], confidence=True)[0] == alone
    assert alone["confidence_score"] == pytest.approx(
        case["confidence"][0]["confidence_score"], abs=1e-4
    )
