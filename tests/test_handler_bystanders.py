"""A request that crashes, hangs or spins in a handler fails alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from batching import batch, parse_lines, write_lines
from conftest import wait_for
from handlers import model_with

HOOKS = """
    import json, os, re, socket, time

    def misbehave(text, hook):
        if text.endswith(hook):
            print("misbehaving")
            while text.startswith("spin"):
                pass
            if text.startswith("regex"):
                # This holds the interpreter's lock.
                re.match("(a+)+b", "a" * 99)
            if text.startswith("slow"):
                return time.sleep(1.5)
            os._exit(3)

    def predict_fn(data, model):
        misbehave(data["inputs"], "before")
        while model and model("a", max_new_tokens=2) and data["inputs"] == "loop":
            print("misbehaving")
        return data["inputs"]

    def output_fn(text, accept):
        misbehave(text, "after")
        return json.dumps(text)
"""
OWN_MODEL = HOOKS + "\n    def model_fn(folder): pass"
SHARED = ["--handler-concurrency", 8]
DEADLINE = ["--deadline", "4s"]


def ask(server, text):
    return server.post("/invocations", {"inputs": text})


@pytest.mark.parametrize(
    ("script", "flags", "texts"),
    [
        (HOOKS, [], ["spin before"]),
        (HOOKS, SHARED, ["regex after"]),
        (OWN_MODEL, [], ["spin after"]),
        pytest.param(HOOKS, ["--handler-workers", 1], ["loop"], marks=pytest.mark.full),
        pytest.param(OWN_MODEL, [], ["spin before"] * 3, marks=pytest.mark.full),
    ],
    ids=["light", "shared", "own model", "loop", "several"],
)
def test_the_neighbours_of_a_request_that_spins_are_answered(serve, tmp_path, script, flags, texts):
    deadline = ["--deadline", f"{6 * len(texts)}s"]
    server = serve("--model", model_with(tmp_path / "model", script), *deadline, *flags)
    with ThreadPoolExecutor(8) as pool:
        culprits = [pool.submit(ask, server, text) for text in texts]
        wait_for(lambda: "misbehaving" in server.log)
        assert list(pool.map(lambda text: ask(server, text).json(), "abcd")) == list("abcd")
        assert not any(culprit.done() for culprit in culprits)
        assert server.get("/ping").status_code == 200
        server.process.kill()


def test_with_no_room_for_a_stand_in_a_worker_is_taken_from_a_caller_who_left(serve, tmp_path):
    takes_a_port = """
    def model_fn(folder):
        global port
        port = socket.socket(socket.AF_UNIX)
        port.bind(f"\\0bystanders-{os.getppid()}")
    """
    model = model_with(tmp_path / "model", HOOKS + takes_a_port)
    server = serve("--model", model, "--deadline", "6s", "--handler-timeout", "1h")
    with pytest.raises(requests.Timeout):
        requests.post(f"{server.url}/invocations", json={"inputs": "spin before"}, timeout=0.3)
    assert ask(server, "a").json() == "a"
    assert "caller had gone" in server.log


def test_a_request_that_is_only_slow_is_answered_too(serve, tmp_path):
    server = serve("--model", model_with(tmp_path / "model", OWN_MODEL), *DEADLINE)
    with ThreadPoolExecutor(2) as pool:
        texts = ["slow before", "a"]
        assert list(pool.map(lambda text: ask(server, text).json(), texts)) == texts
    assert server.metric("plimsoll_python_deaths") == 0


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (OWN_MODEL, DEADLINE),
        # A shared worker starts three times here: twice for the crash, and once as a stand-in.
        pytest.param(HOOKS, [*SHARED, "--deadline", "12s"], marks=pytest.mark.full),
    ],
    ids=["own model", "shared"],
)
def test_the_lines_after_one_that_spins_are_answered(serve, tmp_path, script, flags):
    server = serve("--model", model_with(tmp_path / "model", script), *flags)
    texts = ["a", "crash after", "spin before", *map(str, range(40))]
    body = "".join(json.dumps({"inputs": text}) + "\n" for text in texts)
    reply = server.post(
        "/invocations", data=body, headers={"Content-Type": "application/jsonlines"}
    )
    first, crashed, late, *rest = parse_lines(reply.text)
    assert [first, *rest] == ["a", *texts[3:]]
    assert "Worker died" in crashed["error"] and "deadline" in late["error"]


@pytest.mark.parametrize(
    "flags", [[], pytest.param(SHARED, marks=pytest.mark.full)], ids=["light", "shared"]
)
def test_only_the_records_that_crash_or_spin_are_errors(tmp_path, flags):
    bad = {n: "crash after" if n % 40 == 7 else "crash before" for n in range(7, 200, 20)}
    bad[100] = "spin after"
    source = write_lines(tmp_path / "in.jsonl", [bad.get(n, str(n)) for n in range(200)])
    model = model_with(tmp_path / "model", HOOKS)
    result = batch(source, "-", "--model", model, "--handler-timeout", "1s", *flags, code=4)
    outputs = [line.get("output") for line in parse_lines(result.stdout)]
    assert outputs == [None if n in bad else str(n) for n in range(200)]


def test_a_record_that_calls_the_model_for_ever_is_an_error(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["a", "loop", "b"])
    flags = ["--model", model_with(tmp_path / "model", HOOKS), "--handler-workers", 1]
    result = batch(source, "-", *flags, "--handler-timeout", "1s", code=4)
    first, looped, last = parse_lines(result.stdout)
    assert (first["output"], last["output"]) == ("a", "b")
    assert "has called the model" in looped["error"]["message"]
