"""A handler that loads its own model: one load, honest health, and replacement."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from batching import batch, parse_lines, write_lines
from conftest import ERROR_KEYS, Server, refusal, wait_for
from handlers import FEW, OWN_MODEL, model_with
from watched import children


@pytest.fixture
def model(tmp_path):
    return model_with(tmp_path / "model", OWN_MODEL, None)


def loads(model):
    return list(map(int, (model / "loads").read_text().split()))


def ask(server, text, **parameters):
    return server.post("/invocations", {"inputs": text, "parameters": parameters})


def is_gone(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_loads_once_and_before_ping_says_200(model):
    (model / "wait").touch()
    with Server("--model", model, "--device", "emulated:4", "--quantize", "int8") as server:
        server.listening()
        wait_for((model / "loads").exists)
        assert server.get("/ping").status_code == ask(server, "a").status_code == 503
        (model / "wait").unlink()
        server.ready()
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda text: ask(server, text).json(), "abcdefgh"))
        assert "".join(answer["upper"] for answer in answers) == "ABCDEFGH"
        assert loads(model) == children(server.process.pid) == [answers[0]["pid"]]
        info = server.get("/info").json()
        assert (info["serving"]["memory_guarantee"], info["plan"]) == (False, None)
        assert "outside the memory guarantee" in server.log
        assert "--quantize has no effect" in server.log
        assert "/invocations" in refusal(server.post("/generate", {"inputs": "a"}), 404)
    # The server was killed outright.
    wait_for(lambda: is_gone(loads(model)[0]))


def test_workers_are_started_when_asked_for(serve, model):
    server = serve("--model", model, SAGEMAKER_MODEL_SERVER_WORKERS=2)
    assert len(loads(model)) == 2
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda text: ask(server, text, sleep=0.5).json(), "ab")
    assert {answer["pid"] for answer in answers} == set(loads(model))


@pytest.mark.parametrize(
    ("text", "sleep", "status", "words"),
    [
        ("crash", 0.2, 500, "SIGABRT"),
        ("cuda", 0.2, 400, "device-side assert"),
        ("hang", 600, 500, "--handler-timeout"),
    ],
)
def test_the_worker_is_replaced_and_only_the_culprit_fails(
    serve, model, text, sleep, status, words
):
    server = serve("--model", model, "--handler-timeout", "1s")
    with ThreadPoolExecutor(5) as pool:
        culprit = pool.submit(ask, server, text, sleep=sleep)
        wait_for(lambda: f"working on {text}" in server.log)
        others = list(pool.map(lambda text: ask(server, text).json(), "abcd"))
    assert words in refusal(culprit.result(), status)
    first, second = loads(model)
    assert others == [{"upper": text, "pid": second} for text in "ABCD"]
    assert is_gone(first) and server.metric("plimsoll_python_deaths") == 1


def test_an_ordinary_exception_replaces_nothing(serve, model):
    server = serve("--model", model)
    assert refusal(ask(server, "raise CUDA error"), 400) == "raise CUDA error"
    assert "out of memory" in refusal(ask(server, "greedy"), 400)
    assert ask(server, "a").json()["pid"] == loads(model)[0]
    wait_for(lambda: "inference.py" in server.log.partition("Traceback")[2])


def test_health_is_honest_while_restarts_fail(serve, model):
    server = serve("--model", model)
    (model / "fail").touch()
    ask(server, "crash")
    wait_for(lambda: server.get("/ping").status_code == 503)
    assert "the weights are gone" in server.log
    (model / "fail").unlink()
    wait_for(lambda: server.get("/ping").status_code == 200)
    assert ask(server, "a").json()["upper"] == "A"


@pytest.mark.parametrize("name", ["head.pt", "code/inference.py"])
def test_a_new_worker_loads_nothing_that_has_changed(serve, model, name):
    (model / "head.pt").write_text("weights")
    server, text = serve("--model", model), (model / name).read_text()
    (model / name).write_text(text[:-1] + " ")
    ask(server, "crash")
    wait_for(lambda: f"{name}: it has changed" in server.log)
    assert len(loads(model)) == 1
    (model / name).write_text(text)
    assert ask(server, "a").json()["upper"] == "A"


def test_a_stopped_worker_counts_as_hung(serve, model):
    server = serve("--model", model, "--handler-timeout", "500ms")
    os.kill(loads(model)[0], signal.SIGSTOP)
    assert ask(server, "a").json()["pid"] == loads(model)[1]


def test_a_crash_in_one_hook_loses_no_request_that_waits_for_the_engine(serve, tmp_path):
    script = """
        import os
        def predict_fn(data, model):
            return model(data["inputs"], **data["parameters"]) if data["inputs"] else os._exit(1)
    """
    server = serve("--model", model_with(tmp_path / "model", script))
    long = {"min_new_tokens": 2000, "max_new_tokens": 2000}
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(ask, server, text, **long) for text in "abc"]
        server.wait_until_busy()
        assert "exit status: 1" in refusal(ask(server, "", **FEW), 500)
    assert [set(it.result().json()[0]) for it in waiting] == [{"generated_text"}] * 3
    assert server.metric("plimsoll_engine_deaths") == 0


def test_the_queue_is_bounded_and_sigterm_lets_it_drain(serve, model):
    server = serve("--model", model, "--max-concurrent-requests", 3, "--max-queued-requests", 0)
    with ThreadPoolExecutor(3) as pool:
        admitted = [pool.submit(ask, server, text, sleep=0.5) for text in "abc"]
        wait_for(lambda: server.metric("tgi_queue_size") == 2)
        refused = ask(server, "d")
        assert (refused.status_code, set(refused.json())) == (429, ERROR_KEYS)
        assert server.get("/ping").status_code == 200
        server.process.terminate()
    assert [it.result().json()["upper"] for it in admitted] == list("ABC")
    assert server.process.wait(10) == 0 and is_gone(loads(model)[0])


def test_a_batch_job_outlives_a_record_that_crashes(model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["a", "crash", "raise", "d"])
    lines = parse_lines(batch(source, "-", "--model", model, code=4).stdout)
    assert [line.get("output", {}).get("upper") for line in lines] == ["A", None, None, "D"]
    assert "Worker died" in lines[1]["error"]["message"]
