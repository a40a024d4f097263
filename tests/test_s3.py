"""S3's odd keys, broken and slow transfers, signatures and certificates, on loopback."""

import hashlib
import io
import re
import ssl
import subprocess
import threading
import time

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from buckets import Bucket, Quiet
from conftest import plimsoll
from moto.server import create_backend_app
from packing import (
    WEIGHTS,
    answer,
    copy_model,
    failure,
    files_in,
    noise,
    packed,
    safetensors,
    take_tensors,
    tar,
    write,
)
from werkzeug.serving import make_server


@pytest.fixture
def s3(tmp_path):
    with Bucket() as s3:
        s3.variables["HF_HUB_CACHE"] = tmp_path / "cache"
        yield s3


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "model")


def body_of(request):
    body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    request["wsgi.input"] = io.BytesIO(body)
    return body


def has_botocores_signature(request):
    names, signature = re.search(
        r"SignedHeaders=(.*), Signature=(.*)", request["HTTP_AUTHORIZATION"]
    ).groups()
    headers = {name: request["HTTP_" + name.upper().replace("-", "_")] for name in names.split(";")}
    url = f"http://{request['HTTP_HOST']}{request['RAW_URI']}"
    theirs = AWSRequest(request["REQUEST_METHOD"], url, headers)
    theirs.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials("dummy", "dummy"), "s3", "us-east-1")
    text = signer.string_to_sign(theirs, signer.canonical_request(theirs))
    payload = hashlib.sha256(body_of(request)).hexdigest()
    return (signature, headers["x-amz-content-sha256"]) == (signer.signature(text, theirs), payload)


def test_a_key_is_taken_as_it_is_and_signed_as_botocore_signs_it(s3, model, tmp_path):
    verdicts = []
    odd = {"a b+c%2F&é=?#*~": b"1", "Icon\r": b"2"}
    for name, data in (files_in(model) | odd).items():
        s3.put(f"in//{name}", data)

    def verify(request, answer):
        verdicts.append(has_botocores_signature(request))
        return answer()

    s3.relay = verify
    assert answer(s3.url("in"), **s3.variables) == answer(model)
    [config] = (tmp_path / "cache").rglob("config.json")
    assert files_in(config.parent) == files_in(model) | odd
    for _ in range(2):
        packed(model, s3.url("out//é +/"), **s3.variables)
    assert all(verdicts) and len(verdicts) > 20
    s3.relay = lambda _, answer: answer()
    assert {f"out//é +/{name}" for name in files_in(model)} < set(s3.names())


def test_a_download_goes_on_from_where_it_broke_unless_the_object_changed(s3, model):
    data = tar(model).read_bytes()
    piece = len(data) // 5 + 1
    requests, between = [], []

    def cut(request, answer):
        if request["REQUEST_METHOD"] != "GET":
            yield from answer()
            return
        requests.append((request.get("HTTP_RANGE"), request.get("HTTP_IF_MATCH")))
        body = b"".join(answer())
        for act in between:
            act()
        yield body[:piece]

    url = s3.put("a", data)
    tag = s3.bucket.Object("a").e_tag
    s3.relay = cut
    assert answer(url, **s3.variables) == answer(model)
    assert requests == [(None, None)] + [(f"bytes={n * piece}-", tag) for n in range(1, 5)]
    between.append(lambda: s3.put("b", data + b"\0"))
    result = plimsoll("run", "a", "--model", s3.put("b", data), **s3.variables)
    assert "changed while it was being read" in failure(result)


@pytest.mark.full
def test_an_upload_on_a_slow_line_is_sent_once(s3, model):
    write(model, {WEIGHTS: safetensors(take_tensors(model) | noise(7))})
    parts = []

    def crawl(request, answer):
        if "partNumber" in request["QUERY_STRING"]:
            parts.append(body := io.BytesIO())
            while left := int(request["CONTENT_LENGTH"]) - body.tell():
                body.write(request["wsgi.input"].read(min(left, 8 << 10)))
                time.sleep(0.1)
            request["wsgi.input"] = io.BytesIO(body.getvalue())
        return answer()

    s3.relay = crawl
    packed(model, s3.url("a"), **s3.variables)
    assert [part.getvalue() for part in parts] == [s3.bucket.Object("a").get()["Body"].read()]


def certificate(folder, name, *flags):
    """A certificate and its key, in one file."""
    path = folder / f"{name}.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout -"
    path.write_bytes(subprocess.check_output([*command.split(), "-subj", f"/CN={name}", *flags]))
    return path


def test_a_ca_bundle_is_found_where_botocore_looks(s3, model, tmp_path):
    ours, other = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate(tmp_path, "host", "-CA", ours, *extensions.split()))
    variables = {name: value for name, value in s3.variables.items() if "ACCESS_KEY" not in name}
    servers = []
    for service in "s3", "sts":
        app = create_backend_app(service)
        server = make_server("127.0.0.1", 0, app, True, request_handler=Quiet, ssl_context=context)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables[f"AWS_ENDPOINT_URL_{service.upper()}"] = f"https://127.0.0.1:{server.server_port}"
        servers.append(server)
    role = "role_arn = arn:aws:iam::123456789012:role/work\nsource_profile = base\n"
    (config := tmp_path / "config").write_text(
        "[profile base]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"
        f"[default]\n{role}[profile trusting]\n{role}ca_bundle = {ours}\n"
    )
    url = s3.put("a", tar(model).read_bytes())

    def plan(**more):
        return plimsoll("plan", "--model", url, **variables | {"AWS_CONFIG_FILE": config} | more)

    assert plan(REQUESTS_CA_BUNDLE=ours).returncode == 0
    assert plan(AWS_CA_BUNDLE=ours, REQUESTS_CA_BUNDLE=other).returncode == 0
    assert plan(AWS_PROFILE="trusting", REQUESTS_CA_BUNDLE=other).returncode == 0
    cause = failure(plan(AWS_PROFILE="base", AWS_CA_BUNDLE=other, SSL_CERT_FILE=ours))
    assert "certificate" in cause and "AWS_CA_BUNDLE" in cause
    for path in tmp_path / "absent", config:
        assert f'AWS_CA_BUNDLE is "{path}"' in failure(plan(AWS_CA_BUNDLE=path))

    hub = {"HF_ENDPOINT": variables["AWS_ENDPOINT_URL_S3"], "HF_HUB_CACHE": tmp_path}
    assert "404" in failure(plimsoll("plan", "--model", "no/model", REQUESTS_CA_BUNDLE=ours, **hub))
    for server in servers:
        server.shutdown()
