"""Starts the real binary, and shares a few servers between the tests of each worker."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import requests

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("PLIMSOLL_BINARY") or ROOT / "target/debug/plimsoll").resolve()

T5 = "google/flan-t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BART = "facebook/bart-large-cnn"
# Random weights: for tests that need a server at once, and no sense from it.
TINY = ROOT / "tests/fixtures/tiny/llama-3"
TINY_T5 = ROOT / "tests/fixtures/tiny/t5"
TINY_BART = ROOT / "tests/fixtures/tiny/bart"

ERROR_KEYS = {"code", "type", "message", "error", "error_type"}
NOTICES = "X-Amzn-SageMaker-Custom-Attributes"

with open(ROOT / "tests/cases/generation.jsonl", encoding="utf-8") as lines:
    CASES = {case["id"]: case for case in map(json.loads, lines)}

# Inputs that the reference has answered on T5, with its answers.
TEA, COWS = CASES["list-flan"]["request"]["inputs"][:2]
TEA_ANSWER, COWS_ANSWER = (item["generated_text"] for item in CASES["list-flan"]["response"][:2])
# The same for SMOL, whose answer here has 14 tokens.
OCEAN = CASES["fulltext-smol-false"]["request"]["inputs"]
OCEAN_ANSWER = CASES["fulltext-smol-false"]["response"][0]["generated_text"]
# On T5 this runs for much longer than any test waits.
ENDLESS = {"inputs": TEA, "parameters": {"min_new_tokens": 4000, "max_new_tokens": 4000}}

DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
os.environ |= DUMMY_AWS | {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"])),
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run soaks and the largest models")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "full" in item.keywords and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))


def environment(variables):
    """What downloads need and `variables`, so that no setting leaks in from outside."""
    needed = re.compile(r"PATH|HOME|XDG_.*|SSL_.*|.*_PROXY|HF_(HOME|ENDPOINT|HUB_.*)", re.I)
    kept = {name: value for name, value in os.environ.items() if needed.fullmatch(name)}
    return kept | {name: str(value) for name, value in variables.items()}


def plimsoll(*arguments, stdin="", **variables):
    """Runs a command to its end."""
    command = [BINARY, *map(str, arguments)]
    env = environment(variables)
    return subprocess.run(
        command, input=stdin, env=env, capture_output=True, text=True, timeout=600
    )


def wait_for(condition, seconds=30):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def events(response):
    """The JSON events of a stream, as they arrive."""
    assert response.headers["content-type"] == "text/event-stream", response.text
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def refusal(response, status):
    """The message of an error, once its status and its keys are checked."""
    assert response.status_code == status, response.text
    assert set(response.json()) == ERROR_KEYS
    assert response.json()["code"] == status
    return response.json()["message"]


def folder_of(model):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


class Server:
    """`plimsoll serve` on a free port of the loopback interface. Keywords are its variables."""

    def __init__(self, *flags, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            env = environment({"PORT": 0} | variables)
            self.process = subprocess.Popen(
                [BINARY, "serve", *map(str, flags)], stderr=log, env=env
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def _while_running(self, condition, seconds):
        def check():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.log
            return value

        return wait_for(check, seconds)

    def listening(self):
        line = self._while_running(
            lambda: re.search(r"listening on http://.*?:(\d+);", self.log), 30
        )
        self.port = int(line[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def ready(self):
        self.listening()

        def is_ready():
            # A start that fails closes the port, and then the log says why.
            with suppress(requests.ConnectionError):
                return self.get("/ping").status_code == 200

        self._while_running(is_ready, 600)
        return self

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=300, **options)

    def answer(self, path, inputs, **parameters):
        response = self.post(path, {"inputs": inputs, "parameters": parameters})
        assert response.status_code == 200, response.text
        return response.json()

    def send(self, data, content_type, accept=None):
        """Posts bytes or text to /invocations."""
        data = data.encode() if isinstance(data, str) else data
        headers = {"Content-Type": content_type, "Accept": accept}
        return self.post("/invocations", data=data, headers=headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def begin(self, path, body):
        """A connection that has sent a whole request, and read nothing."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection = self.connect()
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name):
        """One sample, named with its labels."""
        return float(re.search(rf"^{re.escape(name)} (.+)$", self.get("/metrics").text, re.M)[1])

    def wait_until_busy(self):
        wait_for(lambda: self.metric("tgi_batch_current_size"))

    def wait_until_idle(self):
        gauges = ["tgi_queue_size", "plimsoll_cache_pages_used", "plimsoll_body_bytes"]
        wait_for(lambda: not any(map(self.metric, gauges)), 10)


@pytest.fixture
def serve():
    """Starts servers that are ready, and ends them with the test."""
    with ExitStack() as stack:
        yield lambda *flags, **variables: stack.enter_context(Server(*flags, **variables)).ready()


@pytest.fixture(scope="session")
def shared_aws():
    from deploying import Aws

    aws = Aws()
    yield aws
    aws.server.shutdown()


@pytest.fixture
def aws(shared_aws):
    """An empty account. Whatever a test sends it must be a request that AWS would take."""
    shared_aws.reset()
    yield shared_aws
    assert shared_aws.faults == []


def shared(*flags, **variables):
    with Server("--dtype", "float32", *flags, **variables) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def shared_t5():
    yield from shared(HF_MODEL_ID=T5)


@pytest.fixture(scope="session")
def shared_smol():
    yield from shared(HF_MODEL_ID=SMOL, SM_NUM_GPUS=1)


@pytest.fixture(scope="session")
def bart():
    """Only for tests that are marked `full`: it is 1.6 GB."""
    yield from shared(HF_MODEL_ID=BART, HF_TASK="summarization")


@pytest.fixture(scope="session")
def tiny_bart():
    yield from shared(HF_MODEL_ID=TINY_BART, HF_TASK="summarization")


@pytest.fixture
def t5(shared_t5):
    """In the toolkit's dialect. Whatever a test does, it must answer as usual afterwards."""
    yield shared_t5
    assert shared_t5.get("/ping").status_code == 200
    assert shared_t5.answer("/invocations", TEA) == [{"generated_text": TEA_ANSWER}]


@pytest.fixture
def smol(shared_smol):
    """In TGI's dialect, with the same check afterwards."""
    yield shared_smol
    assert shared_smol.get("/ping").status_code == 200
    answer = shared_smol.answer("/generate", OCEAN, max_new_tokens=3)
    assert answer["generated_text"] == "".join(re.findall(r" \w+", OCEAN_ANSWER)[:3])
