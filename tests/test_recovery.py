"""The engine's process: its deaths, its replacement, and what callers see of them."""

import json
import os
import re
import shutil
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import soak
from conftest import (
    BINARY,
    ENDLESS,
    ROOT,
    T5,
    TEA,
    TEA_ANSWER,
    TINY_T5,
    environment,
    events,
    plimsoll,
    refusal,
    wait_for,
)
from watched import Watched, children, is_helper, status_bytes

LLAMA = ROOT / "tests/fixtures/tiny/llama-2"
SHORT = {"inputs": "a ship", "parameters": {"max_new_tokens": 4}}


def engine_of(server):
    (engine,) = [it for it in children(server.process.pid) if not is_helper(it)]
    return engine


def kill_engine(server, how=signal.SIGKILL):
    """Returns when the server has noticed."""
    deaths = server.metric("plimsoll_engine_deaths")
    os.kill(engine_of(server), how)
    wait_for(lambda: server.metric("plimsoll_engine_deaths") > deaths)


def ping(server):
    return server.get("/ping").status_code


def wake_ups(process, name=""):
    """How often the threads of that name have slept so far."""
    threads = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/status")]
    named = [status for status in threads if status.startswith(f"Name:\t{name}")]
    assert named
    return sum(int(re.search(r"^voluntary_ctxt_switches:\s+(\d+)", s, re.M)[1]) for s in named)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(LLAMA, tmp_path / "model")


class TestDeaths:
    def test_every_kind_of_request_outlives_three_kills(self, serve):
        server = serve("--model", T5)
        length = {"min_new_tokens": 90, "max_new_tokens": 90, "details": True}
        kinds = [
            ("/generate_stream", {}),
            ("/generate_stream", {"do_sample": True, "seed": 7, "top_n_tokens": 2}),
            ("/generate_stream", {"grammar": {"type": "regex", "value": "([a-z]{1,4} ){200}"}}),
            ("/generate", {"num_beams": 2, "min_new_tokens": 40, "max_new_tokens": 40}),
            ("/generate", {"repetition_penalty": 1.3}),
        ]
        requests = [(path, {"inputs": TEA, "parameters": length | more}) for path, more in kinds]

        def ask(request):
            response = server.post(*request)
            assert response.status_code == 200 and "error_type" not in response.text
            return response.text

        with ThreadPoolExecutor(len(requests)) as pool:
            undisturbed = list(pool.map(ask, requests))
            disturbed = pool.map(ask, requests)
            wait_for(lambda: server.metric("tgi_batch_current_size") == len(requests))
            for how in [signal.SIGKILL, signal.SIGABRT, signal.SIGTERM]:
                server.wait_until_busy()
                kill_engine(server, how)
                assert ping(server) == 200
            assert list(disturbed) == undisturbed
        causes = re.findall(r"the engine died: .*?(SIG\w+).*; [1-5] unfinished", server.log)
        assert causes == ["SIGKILL", "SIGABRT", "SIGTERM"]
        server.wait_until_idle()

    def test_a_frozen_engine_is_replaced(self, serve):
        server = serve("--model", LLAMA)
        usual, frozen = server.post("/generate", SHORT).json(), engine_of(server)
        os.kill(frozen, signal.SIGSTOP)
        assert server.post("/generate", SHORT).json() == usual
        assert "the engine died: it hung" in server.log
        assert engine_of(server) != frozen

    def test_only_the_request_that_brings_it_down_is_failed(self, serve):
        # So slowed, the engine takes many times its timeout over one step of the long input.
        slow = ["--cpu-kernels", "plain", "--threads", 1, "--max-batch-prefill-tokens", 4096]
        server = serve("--model", T5, "--step-timeout", "1s", *slow)
        bystander = {"inputs": TEA, "parameters": {"min_new_tokens": 30, "max_new_tokens": 30}}
        usual = list(events(server.post("/generate_stream", bystander)))
        with ThreadPoolExecutor() as pool:
            stream = events(server.post("/generate_stream", bystander, stream=True))
            first = next(stream)
            poison = pool.submit(server.post, "/generate", {"inputs": "tea " * 4000})
            wait_for(lambda: server.metric("plimsoll_engine_deaths"))
            assert server.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]
            assert [first, *stream] == usual
            assert "only this request" in refusal(poison.result(), 424)
        assert server.log.count("outlasted --step-timeout") == 5
        assert server.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]

    def test_suspects_that_search_do_not_hold_others_up_to_their_end(self, serve):
        server = serve("--model", T5)
        search = ENDLESS | {"parameters": ENDLESS["parameters"] | {"num_beams": 2}}
        with server.begin("/generate", search), server.begin("/generate", search):
            for deaths in (1, 2):
                wait_for(lambda: server.metric("tgi_batch_current_size") >= 2)
                kill_engine(server)
                wait_for(lambda count=deaths: server.log.count("the engine is process") > count)
            assert server.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]
            assert server.metric("tgi_request_success") == 1, "the searches are still running"

    def test_nan_fails_its_request_alone_and_is_no_death(self, serve, model):
        server = serve("--model", model)
        usual = server.post("/generate", SHORT).json()
        token = server.post("/tokenize", {"inputs": "w"}).json()[-1]["id"]
        data = bytearray((model / "model.safetensors").read_bytes())
        (length,) = struct.unpack_from("<Q", data)
        header = json.loads(data[8 : 8 + length])
        (table,) = (tensor for name, tensor in header.items() if "embed_tokens" in name)
        start, end = table["data_offsets"]
        row = 8 + length + start + token * (end - start) // table["shape"][0]
        data[row : row + 4] = b"\xff" * 4
        (model / "model.safetensors").write_bytes(data)

        server = serve("--model", model)
        assert "NaN" in refusal(server.post("/generate", {"inputs": "w"}), 424)
        (event,) = events(server.post("/generate_stream", {"inputs": "w"}))
        assert "NaN" in event["error"]
        assert server.post("/generate", SHORT).json() == usual
        assert server.metric("plimsoll_engine_deaths") == 0


class TestRestarts:
    def test_ping_says_503_while_they_keep_failing(self, serve, model):
        server = serve("--model", model)
        usual = server.post("/generate", SHORT).json()
        hidden = model.rename(model.with_name("hidden"))
        with ThreadPoolExecutor() as pool:
            os.kill(engine_of(server), signal.SIGSTOP)
            waiting = pool.submit(server.post, "/generate", SHORT)
            wait_for(lambda: server.metric("plimsoll_body_bytes"))
            kill_engine(server)
            wait_for(lambda: ping(server) == 503)
            assert "keeps failing" in refusal(server.post("/generate", SHORT), 503)
            assert re.search(r"failed to start.*model\.safetensors", server.log)
            # The weights are all that a new engine reads: it gets its plan from the front.
            model.mkdir()
            shutil.copy(hidden / "model.safetensors", tmp := model / "partial")
            tmp.rename(model / "model.safetensors")
            assert waiting.result().json() == usual
        assert ping(server) == 200

    def test_other_weights_are_never_loaded_in_their_place(self, serve, model):
        server = serve("--model", model)
        usual, weights = server.post("/generate", SHORT).json(), model / "model.safetensors"
        data = weights.read_bytes()
        before = weights.stat()
        with weights.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes([data[-4] ^ 1]))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        kill_engine(server)
        wait_for(lambda: ping(server) == 503)
        assert re.search(r"model\.safetensors.*has changed", server.log)
        weights.write_bytes(data)
        wait_for(lambda: ping(server) == 200)
        assert server.post("/generate", SHORT).json() == usual

    def test_ping_says_503_once_one_outlasts_the_deadline(self, serve, model):
        server = serve("--model", model, "--deadline", "2s")
        weights = model / "model.safetensors"
        kept = weights.rename(model / "kept")
        # Opening a pipe that has no writer takes for ever.
        os.mkfifo(weights)
        kill_engine(server)
        assert ping(server) == 200
        assert "2s deadline" in refusal(server.post("/generate", SHORT), 504)
        assert "restarting" in refusal(server.get("/ping"), 503)
        kept.replace(weights)
        os.kill(engine_of(server), signal.SIGKILL)
        wait_for(lambda: ping(server) == 200)
        assert server.post("/generate", SHORT).status_code == 200


class TestTheChild:
    @pytest.mark.parametrize("frozen", [False, True])
    def test_it_dies_with_a_parent_that_is_killed(self, serve, frozen):
        server = serve("--model", LLAMA)
        engine = engine_of(server)
        if frozen:
            os.kill(engine, signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: not status_bytes(engine, "VmRSS"), 5)

    def test_it_is_gone_before_a_parent_that_is_stopped(self, serve):
        server = serve("--model", LLAMA)
        engine = engine_of(server)
        assert os.getpgid(engine) != os.getpgid(server.process.pid), "Ctrl-C would reach it"
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert not Path(f"/proc/{engine}").exists() and "died" not in server.log

    def test_it_cannot_be_run_by_hand(self):
        result = plimsoll("engine")
        assert result.returncode == 2 and "serve" in result.stderr
        assert "engine" not in plimsoll("--help").stdout

    def test_the_front_sleeps_through_most_tokens_and_everything_sleeps_when_idle(self, serve):
        server = serve("--model", TINY_T5)
        front, engine = server.process.pid, engine_of(server)
        before = wake_ups(front, "reports")
        server.answer("/generate", "a", min_new_tokens=1000, max_new_tokens=1000)
        assert wake_ups(front, "reports") - before < 200

        def sleeps():
            before = wake_ups(front) + wake_ups(engine)
            time.sleep(1.2)
            return wake_ups(front) + wake_ups(engine) == before

        wait_for(sleeps)


class TestFairness:
    def test_a_huge_list_starves_neither_a_short_request_nor_a_short_list(self, t5):
        huge = ENDLESS | {"inputs": [TEA] * 10_000}
        with ExitStack() as stack:
            stack.enter_context(t5.begin("/invocations", huge))
            wait_for(lambda: t5.metric("tgi_batch_current_size") >= 90)
            assert t5.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]
            assert t5.answer("/invocations", [TEA] * 3) == [{"generated_text": TEA_ANSWER}] * 3
        t5.wait_until_idle()

    def test_lists_take_turns(self, serve):
        server = serve("--model", TINY_T5)
        body = {
            "inputs": ["a"] * 16_000,
            "parameters": {"min_new_tokens": 50, "max_new_tokens": 50},
        }
        with server.begin("/invocations", body):
            server.wait_until_busy()
            assert len(server.answer("/invocations", ["a"] * 40, max_new_tokens=2)) == 40
            assert server.metric("tgi_request_success") == 1, "the long list is still running"


@pytest.mark.parametrize(
    ("model", "requests", "kills"),
    [
        (LLAMA, 2000, 5),
        (TINY_T5, 1000, 3),
        pytest.param(LLAMA, 50_000, 20, marks=pytest.mark.full),
    ],
    ids=["decoder", "encoder-decoder", "long"],
)
def test_soak(model, requests, kills):
    with Watched(BINARY, ["--model", model, "--max-input-tokens", 400], environment({})) as server:
        report = soak.Soak(server, requests, kills, seed=1).run(concurrency=32)
    assert report.problems == []
    assert (report.kinds.total(), report.kills) == (requests, kills)
    assert set(report.kinds) == set(soak.MIX)
