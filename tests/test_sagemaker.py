"""SageMaker's container contract: formats, records and batch transform; the toolkit's routes."""

import csv
import io
import json

import pytest
from conftest import (
    COWS,
    COWS_ANSWER,
    ENDLESS,
    ERROR_KEYS,
    NOTICES,
    T5,
    TEA,
    TEA_ANSWER,
    TINY,
    Server,
    refusal,
    shared,
)

JSON, LINES, CSV, TEXT = "application/json", "application/jsonlines", "text/csv", "text/plain"
BOTH = [{"generated_text": TEA_ANSWER}, {"generated_text": COWS_ANSWER}]
TEA_LINE, COWS_LINE = (json.dumps({"inputs": text}) for text in [TEA, COWS])


def json_lines(response):
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


@pytest.fixture(scope="module")
def job():
    yield from shared("--deadline", "5", HF_MODEL_ID=T5, SAGEMAKER_BATCH="True")


@pytest.mark.parametrize(
    "content_type",
    [None, "Application/JSON; charset=utf-8", "application/octet-stream", "application/ld+json"],
)
def test_json_under_any_of_its_names(t5, content_type):
    response = t5.send(TEA_LINE + "\n", content_type, "application/json, text/plain")
    assert response.text == '[{"generated_text":"Ich like tea."}]'
    assert response.headers["content-type"] == JSON


def test_other_types_are_refused_by_name(t5, smol):
    assert "image/png" in refusal(t5.send(b"\x89PNG", "image/png"), 400)
    assert "image/png" in refusal(smol.send(b"\x89PNG", "image/png"), 415)
    assert "application/x-npy" in refusal(t5.send(TEA_LINE, JSON, "application/x-npy"), 400)


@pytest.mark.parametrize("content_type", [LINES, JSON])
def test_a_malformed_line_fails_alone(t5, content_type):
    response = t5.send(f'{TEA_LINE}\n{{"inputs": \n{COWS_LINE}\n', content_type)
    first, second, third = json_lines(response)
    assert first + third == BOTH
    assert set(second) == ERROR_KEYS and second["message"].startswith("line 2: ")
    assert response.headers[NOTICES] == "1 of 3 records failed"


def test_each_kind_of_bad_line_has_its_own_answer(t5):
    too_long = json.dumps({"inputs": "word " * 5000})
    lines = [b"", b"\xff", b"[1]", too_long.encode(), json.dumps(TEA).encode()]
    *errors, last = json_lines(t5.send(b"\r\n".join(lines), LINES))
    assert [error["message"][:7] for error in errors] == [f"line {n}:" for n in range(1, 5)]
    assert last == BOTH[:1]


@pytest.mark.parametrize(
    "body",
    [
        f"inputs\n{TEA}\n{COWS}".encode(),
        f"id,inputs\r\n1,{TEA}\r\n\r\n2,{COWS}\r\n,\r\n".encode("utf-8-sig"),
        f'Prompts\nInputs;id\n"{TEA}";1\n{COWS};2\n'.encode(),
        f"id\tinputs\n1\t{TEA}\n2\t{COWS}\n".encode("utf-16"),
        f"{TEA}\n{COWS}\n".encode(),
    ],
)
def test_csv_however_it_was_saved(t5, body):
    assert t5.send(body, CSV).json() == BOTH


def test_csv_that_is_ambiguous_names_the_line(t5):
    assert "line 1: " in refusal(t5.send("1,first\n2,second\n", CSV), 400)
    assert "line 3: " in refusal(t5.send("id,inputs\n1,a\n2,b, c\n", CSV), 400)
    assert "charset=" in refusal(t5.send(b"inputs\ncaf\xe9\n", CSV), 400)
    western = t5.send(b"inputs\ncaf\xe9\n", "text/csv; charset=windows-1252")
    assert western.json() == t5.answer("/invocations", ["café"])


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (CSV, f"generated_text\r\n{TEA_ANSWER}\r\n{COWS_ANSWER}\r\n"),
        (TEXT, f"{TEA_ANSWER}\n{COWS_ANSWER}"),
        (LINES, "".join(json.dumps(one, separators=",:") + "\n" for one in BOTH)),
    ],
)
def test_a_list_in_each_format(t5, accept, expected):
    response = t5.send(json.dumps({"inputs": [TEA, COWS]}), JSON, accept)
    assert (response.headers["content-type"].split(";")[0], response.text) == (accept, expected)


def test_plain_text_in_and_out(t5):
    assert t5.send(TEA + "\n", TEXT).json() == BOTH[:1]
    assert t5.send(TEA, TEXT, TEXT).text == TEA_ANSWER
    assert json_lines(t5.send(f"{TEA}\n{COWS}", TEXT, LINES)) == [BOTH[:1], BOTH[1:]]


def test_text_that_is_not_ascii_reaches_a_client_intact(t5):
    body = {"inputs": "Greet.", "parameters": {"grammar": {"type": "regex", "value": "Grüße"}}}
    assert t5.send(json.dumps(body), JSON, TEXT).text.strip() == "Grüße"


def test_the_toolkits_routes(t5):
    for path in ["/predictions/model", "/models/model/invoke", "/model/predict", "/predict", "/"]:
        assert t5.answer(path, TEA) == BOTH[:1]
    [model] = t5.get("/models").json()["models"]
    assert t5.answer(f"/predictions/{model['modelName']}", TEA) == BOTH[:1]
    assert t5.get("/models/model").json() == model
    assert t5.post("/predictions/other", {"inputs": TEA}).json()["type"] == "ModelNotFoundException"
    assert t5.post("/ping").json() == {"status": "Healthy"}


class TestBatchTransform:
    @pytest.mark.parametrize("accept", [JSON, LINES, CSV, TEXT])
    @pytest.mark.parametrize(
        ("content_type", "lines"),
        [
            (JSON, [TEA_LINE, "{", "", COWS_LINE]),
            (LINES, [TEA_LINE, "{", "", COWS_LINE]),
            (CSV, [TEA, '"open', "", COWS]),
            (TEXT, [TEA, "word " * 5000, "", COWS]),
        ],
    )
    def test_one_line_out_for_each_line_in(self, job, content_type, lines, accept):
        def transform(lines):
            response = job.send("".join(line + "\n" for line in lines), content_type, accept)
            assert response.status_code == 200, response.text
            return response.text.splitlines()

        together = transform(lines)
        apart = [output for line in lines for output in transform([line])]
        for first, second, third, fourth in [together, apart]:
            assert TEA_ANSWER in first and COWS_ANSWER in fourth
            assert "error" in second and "error" in third

    def test_a_line_break_in_an_answer_stays_inside_its_line(self, serve):
        parameters = {"grammar": {"type": "regex", "value": "a\nb"}, "return_full_text": False}
        server = serve("--model", TINY, "--parameters", json.dumps(parameters), SAGEMAKER_BATCH="1")
        for accept in [CSV, TEXT]:
            assert server.send("x\ny\n", CSV, accept).text == "a\\nb\na\\nb\n"

    def test_a_header_is_answered_by_a_header(self, job):
        response = job.send(f"id,inputs\n1,{TEA}\n2,{COWS}\n", CSV, CSV)
        assert list(csv.DictReader(io.StringIO(response.text))) == BOTH

    def test_the_deadline_keeps_the_records_that_finished(self, job):
        endless = ENDLESS | {"parameters": ENDLESS["parameters"] | {"num_beams": 4}}
        done, late = json_lines(job.send(f"{TEA_LINE}\n{json.dumps(endless)}\n", LINES))
        assert done == BOTH[:1] and late["error_type"] == "deadline"
        job.wait_until_idle()

    @pytest.mark.parametrize(
        ("variables", "expected"),
        [
            ({}, (16, "SINGLE_RECORD", 6)),
            ({"SAGEMAKER_BATCH_STRATEGY": "MULTI_RECORD"}, (1, "MULTI_RECORD", 1)),
            ({"SAGEMAKER_MAX_PAYLOAD_IN_MB": 20}, (5, "SINGLE_RECORD", 20)),
            ({"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": 50}, (50, "SINGLE_RECORD", 2)),
            ({"MAX_CONCURRENT_REQUESTS": 4}, (4, "SINGLE_RECORD", 6)),
        ],
    )
    def test_execution_parameters(self, variables, expected):
        with Server("--model", TINY, SAGEMAKER_BATCH="true", **variables) as server:
            answer = server.ready().get("/execution-parameters").json()
        names = ["MaxConcurrentTransforms", "BatchStrategy", "MaxPayloadInMB"]
        assert answer == dict(zip(names, expected, strict=True))
