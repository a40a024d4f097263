"""What holds for a request in every format and on every route: `--parameters`, stops and NaN."""

import json
import math

import pytest
from batching import batch, parse_lines, write_lines
from conftest import TINY, events, plimsoll, refusal, shared, wait_for
from handlers import model_with

JSON, LINES = "application/json", "application/jsonlines"
# The biases make TINY write `a`, then the special token `<s>`, then `b`, and so on.
A, B = (json.loads((TINY / "tokenizer.json").read_text())["model"]["vocab"][it] for it in "ab")
START = 3
CYCLE = {
    "sequence_bias": [[[A], 100], [[A, START], 200], [[START, B], 200]],
    "max_new_tokens": 7,
    "return_full_text": False,
    "do_sample": False,
}
WHOLE = "ababa"
SHOWS = """
    def model_fn(folder):
        return None

    def predict_fn(data, model):
        if data["inputs"] == "raise":
            raise ValueError("no order for " + data["customer"])
        return {key: repr(value) for key, value in data.items()}
"""


@pytest.fixture(scope="module")
def cycling():
    yield from shared("--model", TINY, "--parameters", json.dumps(CYCLE))


@pytest.fixture(scope="module")
def showing(tmp_path_factory):
    model = model_with(tmp_path_factory.mktemp("shows") / "model", SHOWS, None)
    yield from shared("--model", model, "--parameters", '{"a": 1, "b": 2}')


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def completions(server, **options):
    """The text, whole and streamed."""
    body = {"prompt": "x", **options}
    [whole] = server.post("/v1/completions", body).json()["choices"]
    chunks = events(server.post("/v1/completions", body | {"stream": True}, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["text"]
    return whole["text"], whole["finish_reason"]


class TestDefaultParameters:
    @pytest.mark.parametrize("content_type", [JSON, LINES])
    def test_they_lie_beneath_each_records_own(self, cycling, content_type):
        own = [{"max_new_tokens": 1}, {"max_new_tokens": None}]
        records = ["x", {"inputs": "x"}, *({"inputs": "x", "parameters": it} for it in own)]
        answers = parse_lines(cycling.send(lines(*records), content_type).text)
        assert [it[0]["generated_text"] for it in answers] == [WHOLE, WHOLE, "a", WHOLE]

    def test_every_route_has_them(self, cycling):
        body, answer = {"inputs": "x"}, {"generated_text": WHOLE}
        assert cycling.post("/invocations", body).json() == [answer]
        assert cycling.post("/generate", body).json() == answer
        assert cycling.post("/vertex", {"instances": [body]}).json() == {"predictions": [WHOLE]}
        assert completions(cycling) == (WHOLE, "length")
        assert completions(cycling, max_tokens=1) == ("a", "length")

    def test_a_handler_gets_them(self, showing):
        record = {"inputs": "x", "parameters": {"b": 3}}
        for content_type in JSON, LINES:
            seen = showing.send(lines(record), content_type).json()
            assert seen["parameters"] == repr({"a": 1, "b": 3})


class TestStops:
    @pytest.mark.parametrize(
        ("stop", "kept", "dropped"),
        [
            ({"stop": ["<s>"]}, "a", "a"),
            ({"stop_strings": "<s>"}, "a", "a"),
            ({"stop_sequences": ["<s>"], "stop": []}, "a", "a"),
            ({"stop": ["a<s>b"]}, "ab", ""),
            ({"stop_token_ids": [START]}, "a", "a"),
            ({"stop_token_ids": [B]}, "ab", "a"),
        ],
    )
    def test_a_special_token_or_an_id_stops_every_route(self, cycling, stop, kept, dropped):
        [answer] = cycling.answer("/invocations", "x", details=True, **stop)
        assert answer["generated_text"] == kept
        assert answer["details"]["finish_reason"] == "stop_sequence"
        stream = cycling.post("/generate_stream", {"inputs": "x", "parameters": stop}, stream=True)
        assert [*events(stream)][-1]["generated_text"] == kept
        assert completions(cycling, **stop) == (dropped, "stop")

    def test_a_part_of_a_special_tokens_name_is_only_text(self, cycling):
        assert completions(cycling, stop="s") == (WHOLE, "length")
        assert completions(cycling, stop="<s>c") == (WHOLE, "length")

    def test_an_id_beyond_the_vocabulary_is_refused(self, cycling):
        reply = cycling.post("/v1/completions", {"prompt": "x", "stop_token_ids": [10**6]})
        assert "stop_token_ids" in refusal(reply, 422)

    def test_run_stops_too(self):
        flags = ["--model", TINY, "--task", "text-generation", "--parameters"]
        assert plimsoll("run", *flags, json.dumps(CYCLE | {"stop": "<s>"}), "x").stdout == "a\n"


class TestPythonsWordsForNumbers:
    RECORD = {"inputs": "x", "rating": math.nan, "range": [-math.inf, math.inf]}

    def test_they_may_stand_beside_the_input(self, cycling):
        answer = [{"generated_text": WHOLE}]
        assert cycling.send(json.dumps(self.RECORD), JSON).json() == answer
        for content_type in JSON, LINES:
            reply = cycling.send(lines(self.RECORD, self.RECORD), content_type)
            assert parse_lines(reply.text) == [answer, answer]

    @pytest.mark.parametrize(
        "name", ["inputs", "temperature", "max_new_tokens", "length_penalty", "stop", "do_sample"]
    )
    def test_they_are_refused_where_a_value_is_needed(self, cycling, name):
        body = {"inputs": "x"} if name != "inputs" else {"inputs": math.nan}
        body["parameters"] = {name: math.nan} if name != "inputs" else {}
        message = refusal(cycling.send(json.dumps(body), JSON), 422)
        assert f"`{name}` must be" in message and "Given: NaN" in message

    def test_a_handler_sees_floats(self, showing):
        for content_type in JSON, LINES:
            seen = showing.send(lines(self.RECORD), content_type).json()
            assert (seen["rating"], seen["range"]) == ("nan", "[-inf, inf]")

    def test_batch_reads_them(self, tmp_path):
        stopped = self.RECORD | {"id": math.nan, "parameters": {"stop": "<s>"}}
        source = write_lines(tmp_path / "in.jsonl", [self.RECORD, stopped, {"inputs": math.nan}])
        flags = ["--model", TINY, "--parameters", json.dumps(CYCLE)]
        *good, bad = parse_lines(batch(source, "-", *flags, code=4).stdout)
        assert [it["output"][0]["generated_text"] for it in good] == [WHOLE, "a"]
        assert "id" not in good[1] and "`inputs` is NaN" in bad["error"]["message"]


def test_a_handlers_exception_goes_to_the_caller_and_not_to_the_request_log(showing):
    reply = showing.post("/invocations", {"inputs": "raise", "customer": "Ada"})
    assert refusal(reply, 400) == "no order for Ada"
    request_id = reply.headers["x-request-id"]
    [line] = wait_for(lambda: [it for it in showing.log.splitlines() if f"id={request_id}" in it])
    assert "Python raised an exception" in line and "Ada" not in line
