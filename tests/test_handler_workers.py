"""Hooks on the engine: a worker holds one request, and light workers keep the batch full."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from conftest import refusal, wait_for
from handlers import FEW, model_with

KEEPS_STATE = """
    import json, os

    def input_fn(body, content_type):
        global order
        data = json.loads(body)
        order = data.pop("order")
        return data

    def output_fn(prediction, accept):
        return {"order": order, "pid": os.getpid(), "parent": os.getppid()}
"""
LONG = {"min_new_tokens": 600, "max_new_tokens": 600}


def order(server, number, parameters=LONG):
    body = {"inputs": "a", "order": number, "parameters": parameters}
    return server.post("/invocations", body).json()


def twelve_at_once(server):
    with ThreadPoolExecutor(12) as pool:
        return list(pool.map(lambda number: order(server, number), range(12)))


def spread_over(server, workers):
    """Twelve answers from that many workers, which take time to start. Each must be its own."""

    def wave():
        answers = twelve_at_once(server)
        assert [answer["order"] for answer in answers] == list(range(12))
        return len(values(answers, "pid")) >= workers and answers

    return wait_for(wave)


def values(answers, key):
    return {answer[key] for answer in answers}


@pytest.mark.parametrize(
    ("opening", "is_forked"),
    [
        ("", True),
        # Copies would share the connection, or lack the thread.
        ("import socket; connection = socket.socket()", False),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99]).start()", False),
    ],
)
def test_each_caller_gets_its_own_state(serve, tmp_path, opening, is_forked):
    server = serve("--model", model_with(tmp_path / "model", f"    {opening}{KEEPS_STATE}"))
    answers = spread_over(server, 6 if is_forked else 2)
    assert (values(answers, "parent") != {server.process.pid}) == is_forked
    workers = psutil.Process(server.process.pid).children(recursive=True)
    server.process.kill()
    wait_for(lambda: not any(map(is_running, workers)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_stay_within_their_memory(serve, tmp_path):
    hook = "\n    def predict_fn(data, model):\n        global kept; kept = b'k' * (24 << 20)"
    script = KEEPS_STATE + hook + "\n        return model('a', max_new_tokens=99)"
    server = serve("--model", model_with(tmp_path / "model", script), "--memory", "1GiB")
    # A sixteenth of the memory holds two.
    wait_for(lambda: spread_over(server, 2) and "they may have 64" in server.log)
    assert len(values(twelve_at_once(server), "pid")) <= 2


def test_a_number_of_workers_is_kept_and_sharing_is_asked_for(serve, tmp_path):
    model = model_with(tmp_path / "model", KEEPS_STATE)
    alone = twelve_at_once(serve("--model", model, SAGEMAKER_MODEL_SERVER_WORKERS=1))
    assert (len(values(alone, "pid")), len(values(alone, "order"))) == (1, 12)
    shared = twelve_at_once(serve("--model", model, "--handler-concurrency", 12))
    assert len(values(shared, "pid")) == 1 and len(values(shared, "order")) < 12


def test_workers_are_replaced_when_the_process_that_forks_them_dies(serve, tmp_path):
    server = serve("--model", model_with(tmp_path / "model", KEEPS_STATE))
    os.kill(order(server, 1, FEW)["parent"], signal.SIGKILL)
    wait_for(lambda: server.metric("plimsoll_python_deaths"))
    answer = order(server, 2, FEW)
    assert (answer["order"], answer["parent"]) == (2, server.process.pid)


def test_an_exceptions_text_reaches_the_caller_and_not_the_log(serve, tmp_path):
    script = """
        import threading

        def predict_fn(data, model):
            thread = threading.Thread(target=int, args=[data["inputs"]])
            thread.start()
            thread.join()
            try:
                return {}[data["inputs"]]
            except KeyError as error:
                raise LookupError(f"no customer {data['inputs']}") from error
    """
    server = serve("--model", model_with(tmp_path / "model", script))
    assert "Ada Byron" in refusal(server.post("/invocations", {"inputs": "Ada Byron"}), 400)
    wait_for(lambda: "LookupError (" in server.log)
    assert "ValueError (" in server.log and "KeyError (" in server.log
    assert "inference.py" in server.log and "Ada" not in server.log
