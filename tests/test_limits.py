"""A request never overloads itself, a refusal is quick, and nothing outside holds the server up."""

import io
import json
import os
import re
import resource
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import numpy
import pytest
import requests
from conftest import BINARY, ROOT, TINY, TINY_T5, environment, refusal, shared, wait_for

TASKS = ROOT / "tests/fixtures/tasks"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LINES = "application/jsonlines"
# This leaves the least budget for requests, 12 MiB.
TIGHT = ["--edge-memory", "60MiB"]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def ner():
    yield from shared("--model", TASKS / "bert", "--task", "ner", *TIGHT)


class TestOneRequest:
    # Its tokens take a quarter of the budget.
    LONG = "a" + " " * 200_000 + "b c"

    def test_inputs_that_fit_only_one_at_a_time_are_answered(self, ner):
        alone = ner.post("/", {"inputs": self.LONG})
        listed = ner.post("/", {"inputs": [self.LONG] * 6})
        assert listed.json() == [alone.json()] * 6
        for count in ["x-prompt-tokens", "x-compute-characters"]:
            assert int(listed.headers[count]) == 6 * int(alone.headers[count])
        assert ner.send(lines([self.LONG] * 6), LINES).text == (alone.text + "\n") * 6

    def test_a_record_that_does_not_fit_alone_fails_alone(self, ner):
        first, second = ner.send(lines(["a b " * 250_000, "a"]), LINES).text.splitlines()
        assert "--edge-memory" in json.loads(first)["message"]
        assert json.loads(second) == ner.post("/", {"inputs": "a"}).json()

    def test_a_bodys_answers_may_fill_the_budget_and_no_more(self, serve):
        server = serve("--model", TINY, "--compat", "toolkit", *TIGHT)
        echoed = {"max_new_tokens": 1, "truncate": 1, "do_sample": True, "num_return_sequences": 16}
        record = {"inputs": "a" * 8000, "parameters": echoed}
        answers = server.send(lines([record] * 60), LINES).text.splitlines()
        assert [len(json.loads(answer)) for answer in answers] == [16] * 60
        assert "fewer records" in refusal(server.send(lines([record] * 120), LINES), 413)
        server.wait_until_idle()

    @pytest.mark.full
    def test_4000_lines_are_embedded(self, serve):
        server = serve("--model", MINILM, "--task", "sentence-embeddings")
        answers = server.send(lines(["a"] * 4000), LINES).text.splitlines()
        assert answers == [server.post("/", {"inputs": "a"}).text] * 4000
        assert "16777216 bytes" in refusal(server.post("/", {"inputs": ["a"] * 4000}), 400)

    @pytest.mark.full
    def test_long_texts_features_come_as_numpy(self, serve):
        server = serve("--model", MINILM, "--task", "feature-extraction")
        body = json.dumps({"inputs": ["a " * 462] * 2})
        response = server.send(body, "application/json", "application/x-npy")
        assert numpy.load(io.BytesIO(response.content)).shape == (2, 1, 464, 384)


class TestRefusals:
    def test_no_more_is_tokenized_than_the_windows_can_hold(self, ner):
        body = {"inputs": "a " * 100_000, "parameters": {"stride": 45}}
        over = re.search(r"16384 windows. Given: over (\d+)", refusal(ner.post("/", body), 400))
        assert int(over[1]) < 50_000

    def test_a_text_too_long_to_chunk_is_refused_by_its_size(self, tiny_bart):
        body = {"inputs": "A cat sat. " * 500_000, "parameters": {"long_input": "chunk"}}
        message = refusal(tiny_bart.post("/", body), 400)
        assert re.search(r"at most \d+ bytes .* Given: 5500000", message)


def test_a_late_record_of_a_job_is_an_error_line(serve):
    server = serve("--model", TINY_T5, "--deadline", "60ms", SAGEMAKER_BATCH="true")
    endless = {"min_new_tokens": 4000, "max_new_tokens": 4000, "num_beams": 3}
    response = server.post("/invocations", {"inputs": "a", "parameters": endless})
    assert (response.status_code, response.json()["error_type"]) == (200, "deadline")


@contextmanager
def piped(*flags, **options):
    """A server whose log is read only until it is ready, and its port."""
    command = [BINARY, "serve", "--model", TINY, *flags]
    env = environment({"PORT": 0})
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, **options) as process:
        try:
            ready = next(line for line in process.stderr if b"ready on" in line)
            yield process, int(ready.rpartition(b":")[2])
        finally:
            process.kill()


def test_idle_connections_cannot_use_up_the_open_files():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with piped(preexec_fn=limit_files) as (_, port), ExitStack() as stack:
        idle = [socket.create_connection(("127.0.0.1", port), timeout=30) for _ in range(150)]
        for connection in idle:
            stack.enter_context(connection)
        info = requests.get(f"http://127.0.0.1:{port}/info", timeout=30).json()
        assert info["max_concurrent_requests"] < 64
        assert all(connection.recv(1) == b"" for connection in idle[: 150 - 64])


def test_a_connection_that_loads_a_model_is_not_idle(serve, tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    began, may_end = tmp_path / "began", tmp_path / "may-end"
    (model / "code").mkdir()
    (model / "code/inference.py").write_text(
        f"import os, time\nopen({str(began)!r}, 'w')\n"
        f"while not os.path.exists({str(may_end)!r}): time.sleep(0.01)\n"
    )
    limits = ["--max-connections", 4, "--max-concurrent-requests", 1]
    server = serve("--multi-model", "--models-dir", tmp_path, *limits)
    with ExitStack() as stack:
        order = {"model_name": "a", "url": str(model)}
        loading = stack.enter_context(server.begin("/models", order))
        wait_for(began.exists)
        idle = [stack.enter_context(server.connect()) for _ in range(8)]
        assert idle[0].recv(1) == b""
        may_end.touch()
        assert loading.recv(12) == b"HTTP/1.1 200"


def test_a_log_that_nobody_reads_is_dropped_and_counted(tmp_path):
    script = tmp_path / "inference.py"
    script.write_text("def predict_fn(data, model):\n    print('x' * 2_000_000)\n    return 1\n")
    with piped("--handler", script) as (process, port):
        url = f"http://127.0.0.1:{port}"
        for _ in range(2):
            assert requests.post(url, json={"inputs": "a"}, timeout=30).json() == 1
        counted = re.compile(r"^plimsoll_dropped_log_lines [1-9]", re.M)
        wait_for(lambda: counted.search(requests.get(url + "/metrics", timeout=30).text))
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize("arguments", [["run"], ["batch", "--input", "-", "--output", "-"]])
def test_other_commands_end_though_nobody_reads_their_log(tmp_path, arguments):
    script = tmp_path / "inference.py"
    script.write_text("def predict_fn(data, model):\n    print('x' * 2_000_000)\n    return 77\n")
    command = [BINARY, *arguments, "--model", TINY, "--handler", script]
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as log:
        pipes = {"input": b'"a"', "stdout": subprocess.PIPE, "stderr": log}
        assert b"77" in subprocess.run(command, **pipes, env=environment({}), timeout=60).stdout
