"""moto's SageMaker, S3 and logs on loopback, behind the checks that AWS would make."""

import json
import re
import subprocess
import threading
import uuid
from contextlib import contextmanager

import boto3
import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.validate import validate_parameters
from conftest import BINARY, DUMMY_AWS, TINY_T5, environment, plimsoll
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

IMAGE = "registry.example/plimsoll:cpu"
ROLE = "arn:aws:iam::123456789012:role/serving"
CPU = "ml.m5.xlarge"
# One of the few types with a GPU that moto knows.
GPU = "ml.g4dn.xlarge"

SERVICES = {"SageMaker": "sagemaker", "Logs_20140328": "logs"}
MODELS = {
    name: botocore.session.get_session().get_service_model(name) for name in SERVICES.values()
}


def validate(service, operation, request):
    shape = MODELS[service].operation_model(operation).input_shape
    validate_parameters(request, shape)
    check_constraints(request, shape)


def check_constraints(value, shape):
    """Those that botocore leaves to the service: maxima, patterns and enumerations."""
    limits = shape.metadata
    if "max" in limits:
        assert (value if isinstance(value, int | float) else len(value)) <= limits["max"], shape
    assert value in limits.get("enum", [value]), (shape, value)
    if "pattern" in limits:
        pattern = limits["pattern"].replace(r"\p{L}", r"\w").replace(r"\p{N}", r"\d")
        assert re.fullmatch(pattern.replace(r"\p{Z}", " "), value), (shape, value)
    if shape.type_name == "structure":
        for name, member in value.items():
            check_constraints(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            check_constraints(item, shape.member)
    elif shape.type_name == "map":
        for key, item in value.items():
            check_constraints(key, shape.key)
            check_constraints(item, shape.value)


def check_signature(request, service):
    scope, names, signature = re.findall(r"=([^,]+)", request.headers["Authorization"])
    headers = {name: request.headers[name] for name in names.split(";")}
    signed = AWSRequest("POST", request.url, headers, request.get_data())
    signed.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials("dummy", "dummy"), service, "us-east-1")
    assert scope == signer.scope(signed)
    text = signer.string_to_sign(signed, signer.canonical_request(signed))
    assert signature == signer.signature(text, signed)


def error(code, message, status=400):
    return Response(json.dumps({"__type": code, "message": message}), status)


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Aws:
    """`instead[OPERATION](request, moto)` answers in moto's place; `moto()` is moto's answer."""

    def __init__(self):
        self.apps = {name: create_backend_app(name) for name in ["s3", *SERVICES.values()]}
        self.instead, self.calls, self.faults = {}, [], []
        app = Request.application(self.answer)
        self.server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.sagemaker = boto3.client("sagemaker", endpoint_url=self.url)
        self.logs = boto3.client("logs", endpoint_url=self.url)
        self.s3 = boto3.resource("s3", endpoint_url=self.url)
        self.variables = DUMMY_AWS | {"AWS_ENDPOINT_URL": self.url, "AWS_MAX_ATTEMPTS": 2}

    def reset(self):
        from moto.logs.models import logs_backends
        from moto.sagemaker.models import sagemaker_backends

        for backends in [logs_backends, sagemaker_backends]:
            backends["123456789012"].reset()
        self.instead, self.calls, self.faults = {}, [], []
        self.bucket = self.s3.create_bucket(Bucket=str(uuid.uuid4()))

    def answer(self, request):
        target, _, operation = request.headers.get("X-Amz-Target", "").partition(".")
        service = SERVICES.get(target, "s3")
        if service == "s3":
            return self.instead.get("s3", lambda *_: None)(request) or self.apps["s3"]
        body = json.loads(request.get_data())
        try:
            check_signature(request, service)
            validate(service, operation, body)
        except Exception as fault:
            self.faults.append(fault)
        self.calls.append((operation, body))

        def moto():
            client = self.apps[service].test_client()
            return client.post("/", data=request.get_data(), headers=list(request.headers))

        return self.instead.get(operation, lambda _, moto: moto())(body, moto)

    def describes(self, kind, **fields):
        """Changes these fields in what moto says of an endpoint or job."""

        def changed(_, moto):
            reply = moto()
            is_found = reply.status_code == 200
            return Response(json.dumps(json.loads(reply.data) | fields)) if is_found else reply

        self.instead[f"Describe{kind}"] = changed

    def sent(self, operation):
        return [body for name, body in self.calls if name == operation]

    def changes(self):
        return [name for name, _ in self.calls if re.match("Create|Delete|Stop", name)]

    def container(self):
        return self.sent("CreateModel")[-1]["PrimaryContainer"]

    def left(self):
        """All that exists, as `kind name`."""
        from moto.sagemaker.models import sagemaker_backends

        state = sagemaker_backends["123456789012"]["us-east-1"]
        kinds = {"endpoint": state.endpoints, "config": state.endpoint_configs}
        kinds |= {"model": state._models, "file": [one.key for one in self.bucket.objects.all()]}
        return [f"{kind} {name}" for kind, names in kinds.items() for name in names]

    def put(self, key, body):
        self.bucket.put_object(Key=key, Body=body)
        return f"s3://{self.bucket.name}/{key}"

    def _flags(self, flags):
        account = ["--image", IMAGE, "--role", ROLE, "--bucket", self.bucket.name]
        return ["deploy", "--model", TINY_T5, "--instance", CPU, *account, *flags]

    def run(self, *arguments, code=0, **variables):
        result = plimsoll(*arguments, **self.variables | variables)
        assert result.returncode == code, result.stderr
        return result

    def deploy(self, *flags, **options):
        """The tiny T5, which is named t5, unless the flags say otherwise."""
        return self.run(*self._flags(flags), **options)

    @contextmanager
    def deploying(self, *flags):
        command, env = [BINARY, *map(str, self._flags(flags))], environment(self.variables)
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def last_line(result):
    return result.stderr.splitlines()[-1]


def previewed(result):
    """The requests of a dry run by their operations, and its script."""
    calls, script = result.stdout.split("# The same in Python")
    found = re.findall(r"^# (Create\w+)\n(.*?^\})", calls, re.M | re.S)
    requests = {operation: json.loads(text) for operation, text in found}
    for operation, request in requests.items():
        validate("sagemaker", operation, request)
    return requests, script.split("\n", 1)[1]
