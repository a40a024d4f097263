"""Starting, overload, deadlines, slow clients and stopping."""

import json
import select
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest
import requests
from conftest import (
    ENDLESS,
    T5,
    TEA,
    TEA_ANSWER,
    TINY,
    Server,
    events,
    plimsoll,
    refusal,
    wait_for,
)

# SageMaker's limit for a health check.
PING_SECONDS = 2


def ping(server):
    return requests.get(server.url + "/ping", timeout=PING_SECONDS).status_code


def reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def is_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass
    return True


class TestStarting:
    def test_the_port_is_open_and_says_503_while_loading(self, tmp_path):
        with socket.create_server(("127.0.0.1", 0)) as silent_hub:
            hub = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
            with Server(HF_MODEL_ID=T5, HF_ENDPOINT=hub, HF_HUB_CACHE=tmp_path) as server:
                server.listening()
                assert "loading" in refusal(server.get("/ping"), 503)
                assert server.get("/health").json()["error_type"] == "healthcheck"
                assert "loading" in refusal(server.post("/invocations", {"inputs": TEA}), 503)
                server.process.terminate()
                assert server.process.wait(10) == 0

    @pytest.mark.parametrize("flags", [[], ["--json-output"]])
    def test_a_truncated_file_never_gives_200_and_is_named_last(self, tmp_path, flags):
        model = shutil.copytree(TINY, tmp_path / "model")
        weights = model / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])
        with Server("--model", model, *flags) as server:
            server.listening()
            while server.process.poll() is None:
                with suppress(requests.ConnectionError):
                    assert ping(server) == 503
            assert server.process.returncode == 1
            last = server.log.splitlines()[-1]
        assert "model.safetensors" in (json.loads(last)["message"] if flags else last)

    def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_sought(self, tmp_path):
        shutil.copy(TINY / "config.json", tmp_path)
        result = plimsoll("serve", "--model", tmp_path, "--memory", "10MB", PORT=0)
        assert result.returncode == 3
        assert "does not fit" in result.stderr.splitlines()[-1]

    def test_the_fix_that_is_offered_works(self, serve):
        flags = ["--model", TINY, "--memory", "10MB"]
        last = plimsoll("serve", *flags, PORT=0).stderr.splitlines()[-1]
        for fix in last.split("it fits with ")[1].split(", or "):
            assert serve(*flags, *fix.split()).get("/info").json()["plan"]["fits"]

    def test_the_plan_and_the_dialect_are_logged(self, t5):
        assert "The model fits (float32)" in t5.log
        assert "the dialect is toolkit, because" in t5.log

    def test_a_port_that_is_taken_is_named(self, t5):
        result = plimsoll("serve", "--model", TINY, SAGEMAKER_BIND_TO_PORT=t5.port, PORT=0)
        assert result.returncode == 1 and str(t5.port) in result.stderr.splitlines()[-1]


class TestOverload:
    def test_five_hundred_connections_half_of_which_leave(self, serve):
        t5 = serve("--model", T5, "--compat", "tgi")
        with ExitStack() as stack:
            connections = [stack.enter_context(t5.begin("/generate", ENDLESS)) for _ in range(500)]
            time.sleep(0.1)
            for connection in connections[::2]:
                connection.close()
            assert ping(t5) == 200
            # Of those that stay, at most 128 are running. The rest must have been told at once.
            staying = connections[1::2]
            wait_for(lambda: len(answered(staying)) >= len(staying) - 128, PING_SECONDS)
            refused = [reply(connection) for connection in answered(staying)]
            assert {response.status for response in refused} == {429}
            assert int(refused[0].headers["Retry-After"]) >= 1
            assert json.load(refused[0])["error"] == "Model is overloaded"
            assert ping(t5) == 200
        t5.wait_until_idle()
        assert t5.metric('tgi_request_failure{err="dropped"}') >= 128

    def test_a_burst_waits_in_a_bounded_queue(self, t5):
        with ExitStack() as stack:
            busy = [stack.enter_context(t5.begin("/generate", ENDLESS)) for _ in range(128)]
            t5.wait_until_busy()
            body = {"prompt": TEA, "max_tokens": 1}
            burst = [stack.enter_context(t5.begin("/v1/completions", body)) for _ in range(300)]
            wait_for(lambda: len(answered(burst)) >= 300 - 256)
            assert ping(t5) == 200
            for connection in busy:
                connection.close()
            statuses = [reply(connection).status for connection in burst]
        assert set(statuses) == {200, 429} and statuses.count(200) >= 256

    def test_on_sagemaker_a_burst_waits_instead(self, serve):
        server = serve("--model", T5, SAGEMAKER_REGION="us-east-1")
        info = server.get("/info").json()
        assert (info["deadline_seconds"], info["stream_deadline_seconds"]) == (58, 470)
        with ExitStack() as stack:
            busy = [stack.enter_context(server.begin("/generate", ENDLESS)) for _ in range(128)]
            waiting = [stack.enter_context(server.begin("/", {"inputs": TEA})) for _ in range(100)]
            wait_for(lambda: server.metric("tgi_queue_size") >= 100)
            for connection in busy:
                connection.close()
            for connection in waiting:
                assert json.load(reply(connection)) == [{"generated_text": TEA_ANSWER}]

    def test_bodies_share_a_budget_and_small_requests_still_get_in(self, serve):
        server = serve("--model", TINY, "--payload-limit", "8MB")
        head = b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 8000000\r\n\r\n"
        with ExitStack() as stack:
            for held in [1, 2]:
                stack.enter_context(server.connect()).sendall(head + b" " * 7_999_000)
                wait_for(lambda held=held: server.metric("plimsoll_body_bytes") > held * 7_999_000)
            assert "memory" in refusal(server.post("/", data=b" " * 7_000_000), 429)
            assert server.answer("/", "a", max_new_tokens=1)
        server.wait_until_idle()

    def test_on_sagemaker_large_bodies_take_turns(self, serve):
        server = serve("--model", TINY, SAGEMAKER_MAX_PAYLOAD_IN_MB=6)
        body = {"inputs": "a", "parameters": {"max_new_tokens": 1}, "padding": "x" * 5_000_000}
        with ThreadPoolExecutor(8) as pool:
            statuses = pool.map(lambda _: server.post("/", body).status_code, range(8))
        assert set(statuses) == {200}

    def test_on_sagemaker_a_stalled_upload_loses_its_turn(self, serve):
        server = serve("--model", TINY, "--platform", "sagemaker", "--stall-timeout", "1h")
        body = {"inputs": "a", "parameters": {"max_new_tokens": 1}, "padding": "x" * 70_000}
        with server.connect() as stalled:
            stalled.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 26214400\r\n\r\n{")
            wait_for(lambda: server.metric("plimsoll_body_bytes"))
            assert server.post("/", body).status_code == 200
            assert not select.select([stalled], [], [], 0)[0], "the upload is still awaited"

    def test_a_stream_stops_when_its_reader_leaves(self, t5):
        with t5.post("/generate_stream", ENDLESS, stream=True) as response:
            next(events(response))
        t5.wait_until_idle()


class TestDeadlines:
    def test_late_work_ends_and_a_short_request_is_served(self, serve):
        server = serve("--model", T5, SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS=2)
        with ThreadPoolExecutor(20) as pool:
            late = list(pool.map(lambda _: server.post("/invocations", ENDLESS), range(20)))
        assert all("2s deadline" in refusal(response, 504) for response in late)
        assert server.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]
        server.wait_until_idle()

    def test_a_late_stream_ends_with_the_reason(self, serve):
        server = serve("--model", T5, "--stream-deadline", "1")
        *tokens, last = events(server.post("/generate_stream", ENDLESS))
        assert tokens and last["error_type"] == "deadline" and "--stream-deadline" in last["error"]
        body = {"prompt": TEA, "stream": True, "logit_bias": {"1": -100}}
        *_, last = events(server.post("/v1/completions", body))
        assert last["error"]["http_status_code"] == 504


class TestSlowClients:
    @pytest.fixture
    def impatient(self, serve):
        return serve("--model", TINY, "--idle-timeout", "500ms", "--stall-timeout", "500ms")

    @pytest.mark.parametrize("sent", [b"", b"POST /generate HTTP/1.1\r\nHo"])
    def test_a_connection_without_a_request_is_closed(self, impatient, sent):
        with impatient.connect() as connection:
            connection.sendall(sent)
            assert is_closed(connection)

    def test_a_body_that_trickles_gets_408(self, impatient):
        with impatient.connect() as connection:
            connection.sendall(
                b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n"
            )
            for _ in range(2):
                connection.sendall(b" ")
                time.sleep(0.2)
            assert reply(connection).status == 408

    def test_a_reader_that_stops_loses_its_memory(self, impatient):
        # The answer echoes the input, and is more than the sockets' buffers hold.
        parameters = {"truncate": 4, "max_new_tokens": 1, "return_full_text": True}
        with impatient.begin("/generate", {"inputs": "a " * 8_000_000, "parameters": parameters}):
            wait_for(lambda: impatient.metric("tgi_request_success") == 1)
            impatient.wait_until_idle()

    def test_idle_connections_cannot_keep_a_health_check_out(self, serve):
        server = serve("--model", TINY, "--max-connections", 20, MAX_CONCURRENT_REQUESTS=4)
        with ExitStack() as stack:
            idle = [stack.enter_context(server.connect()) for _ in range(40)]
            assert ping(server) == 200
            assert all(map(is_closed, idle[:20]))


class TestStopping:
    def test_requests_in_progress_finish(self, serve):
        server = serve("--model", T5)
        body = {"inputs": TEA, "parameters": {"min_new_tokens": 200, "max_new_tokens": 200}}
        with server.begin("/generate", body) as whole, server.connect() as idle:
            stream = events(server.post("/generate_stream", body, stream=True))
            next(stream)
            server.process.send_signal(signal.SIGTERM)
            assert is_closed(idle)
            with pytest.raises(requests.ConnectionError):
                ping(server)
            assert list(stream)[-1]["generated_text"] == json.load(reply(whole))["generated_text"]
            assert server.process.wait(30) == 0

    def test_those_that_take_too_long_are_told(self, serve):
        server = serve("--model", T5, GRACEFUL_TERMINATION_TIMEOUT=1)
        with server.begin("/generate", ENDLESS) as connection:
            server.wait_until_busy()
            server.process.send_signal(signal.SIGTERM)
            response = reply(connection)
            assert response.status == 503 and "shut down" in json.load(response)["message"]
        assert server.process.wait(30) == 0
