"""`plimsoll batch` with --url and --endpoint."""

import json
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from batching import (
    TINY_JOB,
    batch,
    cause,
    parse_lines,
    prompts,
    running,
    saved,
    while_running,
    write_lines,
)
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from conftest import DUMMY_AWS, TINY_T5, Server

PARAMETERS = TINY_JOB[-2:]


@pytest.fixture
def source(tmp_path):
    cut = {"inputs": "abcdef", "parameters": {"truncate": 3}}
    return write_lines(tmp_path / "in.jsonl", [*prompts(150), "too long " * 1000, cut])


def endpoint(url):
    return DUMMY_AWS | {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": url}


@contextmanager
def mock(reply, info=None):
    """The address of a server whose `reply(body, request)` gives a status, a body and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.data = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(*reply(json.loads(self.data), self))

        def do_GET(self):
            self.answer(200 if info else 404, info)

        def answer(self, status, body, *headers):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body, indent=2).encode())

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

    with Listener(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def echo(body):
    return 200, [{"generated_text": body["inputs"]}]


def model_error(status, message):
    body = {"Message": "…", "OriginalStatusCode": status, "OriginalMessage": json.dumps(message)}
    return 424, body, ("x-amzn-ErrorType", "ModelError")


def texts(result):
    lines = parse_lines(result.stdout)
    return [line["output"][0]["generated_text"] if "output" in line else line for line in lines]


def test_a_busy_server_and_an_endpoint_give_the_engines_bytes(serve, source):
    local = batch(source, "-", *TINY_JOB, code=4)
    server = serve("--model", TINY_T5, "--threads", 1, MAX_CONCURRENT_REQUESTS=4)
    remote = batch(source, "-", *PARAMETERS, "--url", server.url, code=4)
    assert (remote.stdout, cause(remote)) == (local.stdout, cause(local))
    assert 0 < server.metric('tgi_request_failure{err="overloaded"}') < 152
    sagemaker = batch(source, "-", *PARAMETERS, "--endpoint", "any", code=4, **endpoint(server.url))
    assert sagemaker.stdout == local.stdout


@pytest.mark.parametrize("seconds", [0.5, pytest.param(600, marks=pytest.mark.full)])
def test_an_outage_is_ridden_out(tmp_path, seconds):
    source, output = write_lines(tmp_path / "in.jsonl", prompts(600)), tmp_path / "out"
    flags = ["--model", TINY_T5, "--threads", 1]
    with Server(*flags) as first:
        remote = [*PARAMETERS, "--url", first.ready().url, "--max-concurrent-requests", 2]
        with running(source, output, *remote) as job:
            while_running(job, lambda: first.metric("tgi_request_success") > 5)
            first.process.kill()
            time.sleep(seconds)
            assert saved(output) < 600
            with Server(*flags, PORT=first.port):
                assert job.wait(120) == 0, job.stderr.read()
    assert output.read_text() == batch(source, "-", *TINY_JOB).stdout


def test_a_longer_outage_stops_the_job_and_spoils_no_record(tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", prompts(30)), tmp_path / "out"
    budget = [10]

    def reply(body, _):
        budget[0] -= 1
        return echo(body) if budget[0] >= 0 else (502, "Bad Gateway")

    with mock(reply) as url:
        flags = ["--url", url, "--patience", "1s"]
        assert "--patience" in cause(batch(source, output, *flags, code=1))
        budget[0] = 20
        batch(source, output, *flags)
    assert [
        one["output"][0]["generated_text"] for one in parse_lines(output.read_text())
    ] == prompts(30)


def test_the_status_inside_a_model_error_decides():
    first_replies = {
        "busy": model_error(429, {"error": "Model is overloaded"}),
        "crashed": model_error(0, ""),
        "throttled": (400, {"message": "Rate"}, ("x-amzn-ErrorType", "ThrottlingException")),
        "refused": model_error(422, {"error": "Input validation error: no"}),
    }
    stdin = "\n".join(first_replies)
    with mock(lambda body, _: first_replies.pop(body["inputs"], echo(body))) as url:
        result = batch("-", "-", "--endpoint", "e", stdin=stdin, code=4, **endpoint(url))
    refused = {"index": 3, "error": {"message": "line 4: Input validation error: no"}}
    assert texts(result) == ["busy", "crashed", "throttled", refused]


def test_a_record_that_always_fails_the_server_becomes_an_error():
    with mock(lambda body, _: (500, "boom") if body["inputs"] == "poison" else echo(body)) as url:
        first, bad, last = texts(batch("-", "-", "--url", url, stdin="a\npoison\nb", code=4))
    assert (first, last) == ("a", "b") and "status 500" in bad["error"]["message"]


def test_the_toolkit_which_takes_no_seed_gets_none():
    def reply(body, _):
        unused = {"message": "The following `model_kwargs` are not used by the model: ['seed']"}
        return (400, unused) if "seed" in body["parameters"] else echo(body)

    with mock(reply) as url:
        result = batch("-", "-", "--url", url, "--model", "any", stdin="a\nb\nc")
    assert texts(result) == ["a", "b", "c"]
    assert "takes no `seed`" in result.stderr and "--model has no effect" in result.stderr


def test_an_endpoint_is_signed_for_as_botocore_would(tmp_path):
    def reply(body, request):
        _, _, names, signature = request.headers["Authorization"].replace(",", "").split()
        names = names.split("=")[1].split(";")
        headers = {name: request.headers[name] for name in names}
        ours = AWSRequest("POST", f"http://{headers['host']}{request.path}", headers, request.data)
        ours.context["timestamp"] = headers["x-amz-date"]
        signer = SigV4Auth(Credentials("me", "hush", "token"), "sagemaker", "eu-west-1")
        text = signer.string_to_sign(ours, signer.canonical_request(ours))
        is_right = signature == f"Signature={signer.signature(text, ours)}"
        return echo(body) if is_right and headers["x-amz-security-token"] == "token" else (403, "")

    (tmp_path / "config").write_text(
        "[default]\nregion=us-east-1\n[profile work]\nregion = eu-west-1"
    )
    keys = "aws_access_key_id = me\naws_secret_access_key = hush\naws_session_token = token"
    (tmp_path / "credentials").write_text(f"[work]\n{keys}\n[other]\naws_access_key_id = you\n")
    files = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    with mock(reply) as url:
        variables = {name: tmp_path / file for name, file in files.items()}
        variables |= {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
        # Were the guard to fail, the search for credentials would still stay on this machine.
        variables |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url}
        flags = ["--endpoint", "my-model", "--log-level", "trace"]
        result = batch("-", "-", *flags, stdin="é", AWS_PROFILE="work", **variables)
        assert texts(result) == ["é"] and "hush" not in result.stderr
        assert "no AWS credentials" in cause(
            batch("-", "-", *flags, stdin="a", code=1, **variables)
        )


def test_a_profile_may_name_a_process_whose_credentials_are_renewed(tmp_path):
    keys = {"Version": 1, "AccessKeyId": "KEY%s", "SecretAccessKey": "hush"}
    keys |= {"SessionToken": "token", "Expiration": "2001-01-01T00:00:00Z"}
    (tmp_path / "keys").write_text(f"printf '{json.dumps(keys)}' $$")
    profile = f"[default]\nregion = eu-west-1\ncredential_process = sh {tmp_path}/keys\n"
    (tmp_path / "config").write_text(profile)
    signers = set()

    def reply(body, request):
        signers.add(request.headers["Authorization"].split("=")[1].split("/")[0])
        return echo(body)

    with mock(reply) as url:
        variables = {"AWS_CONFIG_FILE": tmp_path / "config", "AWS_EC2_METADATA_DISABLED": "true"}
        variables |= {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none", "AWS_ENDPOINT_URL": url}
        flags = ["--endpoint", "my-model", "--log-level", "trace"]
        result = batch("-", "-", *flags, stdin="a\nb", **variables)
        assert texts(result) == ["a", "b"] and "hush" not in result.stderr
        assert len(signers) == 2 and all(key.startswith("KEY") for key in signers)
        (tmp_path / "keys").write_text("echo the session has ended >&2; exit 1")
        assert "session has ended" in cause(batch("-", "-", *flags, stdin="a", code=1, **variables))


def test_a_wrong_key_or_name_stops_the_job_at_once(serve):
    server = serve("--model", TINY_T5, API_KEY="open-sesame")
    assert "status 401" in cause(batch("-", "-", "--url", server.url, stdin="a", code=1))
    assert texts(batch("-", "-", "--url", server.url, stdin="a", PLIMSOLL_API_KEY="open-sesame"))
    unknown = 400, {"Message": "Endpoint e not found"}, ("x-amzn-ErrorType", "ValidationError")
    with mock(lambda *_: unknown) as url:
        result = batch("-", "-", "--endpoint", "e", stdin="a", code=1, **endpoint(url))
    assert "Endpoint e not found" in cause(result)


def test_only_a_key_that_is_meant_for_it_is_sent():
    def reply(_, request):
        return 200, [{"generated_text": request.headers.get("Authorization", "none")}]

    foreign = {"API_KEY": "other", "HF_TOKEN": "hub", "OPENAI_API_KEY": "third"}
    with mock(reply) as url:
        job = ["-", "-", "--url", url]
        result = batch(*job, stdin="a", **foreign)
        assert texts(result) == ["none"] and "API_KEY is not sent" in result.stderr
        assert texts(batch(*job, "--api-key", "k", stdin="a", **foreign)) == ["Bearer k"]
        assert texts(batch(*job, stdin="a", PLIMSOLL_API_KEY="k", **foreign)) == ["Bearer k"]


def test_a_refusal_that_speaks_of_a_seed_fails_only_its_record():
    def reply(body, _):
        if "bird" in body["inputs"]:
            return 400, {"message": f"cannot take {body['inputs']}"}
        return 200, [{"generated_text": "seed" in body["parameters"]}]

    with mock(reply) as url:
        flags = ["--url", url, "--max-concurrent-requests", 1]
        bad, *good = texts(batch("-", "-", *flags, stdin="bird seed\na\nb", code=4))
    assert "bird seed" in bad["error"]["message"] and good == [True, True]


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"Message": "Request 1 has oversize body."}, ("x-amzn-ErrorType", "ValidationError")),
        (400, {"Message": "Not that one"}, ("x-amzn-ErrorType", "ValidationError")),
        (413, "HTTP content length exceeded 5246976 bytes."),
    ],
)
def test_a_record_that_sagemaker_refuses_fails_alone(refusal):
    with mock(lambda body, _: refusal if body["inputs"] == "large" else echo(body)) as url:
        flags = ["--endpoint", "e", "--max-concurrent-requests", 1]
        bad, good = texts(batch("-", "-", *flags, stdin="large\na", code=4, **endpoint(url)))
    assert "error" in bad and good == "a"


@pytest.mark.full
def test_records_that_bring_the_server_down_fail_no_others():
    down_until = [0.0]

    def reply(body, _):
        if body["inputs"].startswith("poison"):
            down_until[0] = time.monotonic() + 0.03
        time.sleep(0.01)
        return (502, "Bad Gateway") if time.monotonic() < down_until[0] else echo(body)

    records = [f"poison {n}" if n % 10 == 3 else f"record {n}" for n in range(30)]
    with mock(reply) as url:
        answers = texts(batch("-", "-", "--url", url, stdin="\n".join(records), code=4))
    assert [it for it in answers if isinstance(it, str)] == [it for it in records if "rec" in it]


def test_a_server_that_is_not_ours_is_known_by_its_info(tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", prompts(20)), tmp_path / "out"
    info, budget = {"model_id": "a/b", "model_sha": "1"}, [10]

    def reply(*_):
        budget[0] -= 1
        info["model_sha"] = "1" if budget[0] >= 0 else "2"
        return 200, [{"generated_text": info["model_sha"]}]

    with mock(reply, info) as url:
        assert "model_sha has changed" in cause(batch(source, output, "--url", url, code=1))
        assert "another job" in cause(batch(source, output, "--url", url, code=1))
        info["model_sha"], budget[0] = "1", 20
        batch(source, output, "--url", url)
    assert {it["output"][0]["generated_text"] for it in parse_lines(output.read_text())} == {"1"}


@pytest.mark.parametrize("is_endpoint", [pytest.param(False, marks=pytest.mark.full), True])
def test_other_weights_at_the_same_path_stop_the_job(tmp_path, is_endpoint):
    source, output = write_lines(tmp_path / "in.jsonl", prompts(120)), tmp_path / "out"
    model = shutil.copytree(TINY_T5, tmp_path / "model")
    weights = model / "model.safetensors"
    original, flags = weights.read_bytes(), ["--model", model, "--threads", 1]
    with Server(*flags) as first:
        url = first.ready().url
        target = ["--endpoint", "e"] if is_endpoint else ["--url", url]
        remote = [*PARAMETERS, *target, "--max-concurrent-requests", 2]
        with running(source, output, *remote, **endpoint(url)) as job:
            while_running(job, lambda: first.metric("tgi_request_success") > 5)
            first.process.kill()
            weights.write_bytes(original[:-4] + bytes(4))
            with Server(*flags, PORT=first.port):
                assert job.wait(120) == 1 and "another model" in job.stderr.read()
                refused = batch(source, output, *remote, code=1, **endpoint(url))
                assert "fingerprint" in cause(refused)
    weights.write_bytes(original)
    with Server(*flags, PORT=first.port):
        batch(source, output, *remote, **endpoint(url))
    assert output.read_text() == batch(source, "-", *TINY_JOB).stdout
