"""moto on loopback, behind the checks that AWS would make, and with what moto lacks."""

import json
import math
import re
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import boto3
import botocore.session
import moto.backends
from botocore import xform_name
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.validate import validate_parameters
from conftest import BINARY, DUMMY_AWS, TINY, TINY_T5, environment, plimsoll
from moto.core import DEFAULT_ACCOUNT_ID
from moto.sagemaker.models import FakeEndpointConfig, sagemaker_backends
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

IMAGE = "registry.example/plimsoll:cpu"
ROLE = "arn:aws:iam::123456789012:role/serving"
CPU = "ml.m5.xlarge"
GPU = "ml.g4dn.xlarge"
UPDATE = ["--name", "t5", "--update", "--model", TINY]
ASYNCHRONOUS = ["--async-output", "s3://answers/a"]

NAMES = ["sagemaker", "sagemaker-runtime", "logs", "application-autoscaling", "cloudwatch"]
MODELS = {name: botocore.session.get_session().get_service_model(name) for name in NAMES}
SERVICES = {model.metadata.get("targetPrefix", name): name for name, model in MODELS.items()}
INVOCATIONS = {"invocations": "InvokeEndpoint", "async-invocations": "InvokeEndpointAsync"}
# Java's classes, as Python has them.
CLASSES = {
    r"\uD800\uDC00-\uDBFF\uDFFF": r"\U00010000-\U0010FFFF",
    r"[\p{Print}]": "[ -~]",
    r"\p{Print}": "[ -~]",
    r"\p{ASCII}": r"[\x00-\x7f]",
    r"\p{L}": r"\w",
    r"\p{N}": r"\d",
    r"\p{Z}": " ",
}
# moto's list of types is years old. Ours are checked against botocore's.
FakeEndpointConfig.validate_instance_type = lambda *_: None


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
        pattern = limits["pattern"]
        for java, python in CLASSES.items():
            pattern = pattern.replace(java, python)
        assert re.fullmatch(pattern, value), (shape, value)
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


def check_signature(request, service, region):
    scope, names, signature = re.findall(r"=([^,]+)", request.headers["Authorization"])
    headers = {name: request.headers[name] for name in names.split(";")}
    signed = AWSRequest("POST", request.url, headers, request.get_data())
    signed.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials("dummy", "dummy"), MODELS[service].signing_name, region)
    assert scope == signer.scope(signed)
    text = signer.string_to_sign(signed, signer.canonical_request(signed))
    assert signature == signer.signature(text, signed)


def invocation(request):
    """The operation and the parameters of a call to SageMaker's runtime."""
    _, _, name, route = request.path.split("/")
    parameters = {"EndpointName": name} | ({"Body": request.data} if request.data else {})
    shape = MODELS["sagemaker-runtime"].operation_model(INVOCATIONS[route]).input_shape
    unknown = {name.lower() for name, _ in request.headers if "sagemaker" in name.lower()}
    for field, member in shape.members.items():
        header = member.serialization.get("name", "")
        if member.serialization.get("location") == "header" and header in request.headers:
            kind = int if member.type_name == "integer" else str
            parameters[field] = kind(request.headers[header])
            unknown.discard(header.lower())
    return INVOCATIONS[route], parameters | dict.fromkeys(unknown)


def reply(**fields):
    return Response(json.dumps(fields))


def error(code, message, status=400):
    return Response(json.dumps({"__type": code, "message": message}), status)


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Aws:
    """`instead[OPERATION](request, moto)` answers in moto's place; `moto()` is moto's answer."""

    def __init__(self):
        self.apps = {name: create_backend_app(name) for name in ["s3", *NAMES]}
        app = Request.application(self.answer)
        self.server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.sagemaker = boto3.client("sagemaker", endpoint_url=self.url)
        self.logs = boto3.client("logs", endpoint_url=self.url)
        self.scaling = boto3.client("application-autoscaling", endpoint_url=self.url)
        self.s3 = boto3.resource("s3", endpoint_url=self.url)
        self.variables = DUMMY_AWS | {"AWS_ENDPOINT_URL": self.url, "AWS_MAX_ATTEMPTS": 2}

    def reset(self):
        for name in NAMES:
            moto.backends.get_backend(name)[DEFAULT_ACCOUNT_ID].reset()
        self.instead, self.calls, self.faults = {}, [], []
        self.region = "us-east-1"
        # Why an update fails, and whether it may end yet.
        self.failure, self.is_slow = None, False
        self._pending, self._isolated = {}, set()
        self.bucket = self.s3.create_bucket(Bucket=str(uuid.uuid4()))

    @property
    def state(self):
        return sagemaker_backends[DEFAULT_ACCOUNT_ID][self.region]

    def answer(self, request):
        target, _, operation = request.headers.get("X-Amz-Target", "").partition(".")
        if request.path.startswith("/endpoints/"):
            service = "sagemaker-runtime"
            operation, body = invocation(request)
        elif target:
            service = SERVICES[target]
            body = json.loads(request.get_data())
        else:
            return self.instead.get("s3", lambda *_: None)(request) or self.apps["s3"]
        try:
            check_signature(request, service, self.region)
            validate(service, operation, body)
            version = MODELS[service].metadata.get("jsonVersion")
            assert not target or request.content_type == f"application/x-amz-json-{version}"
        except Exception as fault:
            self.faults.append(fault)
        self.calls.append((operation, body))

        def plain():
            client = self.apps[service].test_client()
            return client.post(request.path, data=request.get_data(), headers=list(request.headers))

        def amended():
            return getattr(self, f"_{xform_name(operation)}", lambda *_: plain())(body, plain)

        return self.instead.get(operation, lambda _, moto: moto())(body, amended)

    def _update_endpoint(self, request, _):
        """moto has no such call. The refusals are those of SageMaker's guide."""
        name, new = request["EndpointName"], request["EndpointConfigName"]
        endpoint = self.state.endpoints[name]
        configs = [self.state.endpoint_configs[it] for it in [endpoint.endpoint_config_name, new]]
        types = {config.production_variants[0].get("InstanceType") for config in configs}
        if name in self._pending:
            return error("ValidationException", "Cannot update in-progress endpoint")
        if len(types) > 1 and self.targets():
            return error("ValidationException", "The variant must be deregistered")
        self._pending[name] = new
        endpoint.endpoint_status = "Updating"
        return reply(EndpointArn=endpoint.arn)

    def _describe_endpoint(self, request, moto):
        """An update is seen in progress at least once."""
        answer, name = moto(), request["EndpointName"]
        if name not in self._pending or answer.status_code != 200:
            return answer
        endpoint, new = self.state.endpoints[name], self._pending[name]
        if not self.is_slow:
            del self._pending[name]
            endpoint.endpoint_status, endpoint.failure_reason = "InService", self.failure
            if not self.failure:
                self.state.create_endpoint(name, new, endpoint.tags)
        return reply(
            **json.loads(answer.data), PendingDeploymentSummary={"EndpointConfigName": new}
        )

    def _add_tags(self, request, moto):
        """moto would keep a key's old value beside the new."""
        self.state.delete_tags(request["ResourceArn"], [tag["Key"] for tag in request["Tags"]])
        return moto()

    def _create_model(self, request, moto):
        if request.get("EnableNetworkIsolation"):
            self._isolated.add(request["ModelName"])
        return moto()

    def _describe_model(self, request, moto):
        answer = moto()
        if answer.status_code != 200 or request["ModelName"] not in self._isolated:
            return answer
        return reply(**json.loads(answer.data) | {"EnableNetworkIsolation": True})

    def _register_scalable_target(self, request, moto):
        endpoint = self.state.endpoints[request["ResourceId"].split("/")[1]]
        is_ready = endpoint.endpoint_status == "InService"
        return moto() if is_ready else error("ValidationException", "It is not in service")

    def _deregister_scalable_target(self, _, moto):
        self._scaling().policies.clear()
        return moto()

    def _scaling(self):
        return moto.backends.get_backend("application-autoscaling")[DEFAULT_ACCOUNT_ID][self.region]

    def targets(self):
        """The fewest and the most instances of each variant that scales."""
        targets = self._scaling().describe_scalable_targets("sagemaker", None, None)
        return {it.resource_id: (it.min_capacity, it.max_capacity) for it in targets}

    def policies(self):
        found = self.scaling.describe_scaling_policies(ServiceNamespace="sagemaker")
        return {policy["PolicyName"]: policy for policy in found["ScalingPolicies"]}

    def fail(self, operation, *answers):
        """The next calls get these answers, with None for the usual one."""
        answers = list(answers)
        self.instead[operation] = lambda _, moto: (answers and answers.pop(0)) or moto()

    def write_log(self, group, stream, *lines):
        where = {"logGroupName": f"/aws/sagemaker/{group}"}
        with suppress(self.logs.exceptions.ResourceAlreadyExistsException):
            self.logs.create_log_group(**where)
        with suppress(self.logs.exceptions.ResourceAlreadyExistsException):
            self.logs.create_log_stream(**where, logStreamName=stream)
        events = [{"timestamp": math.ceil(time.time() * 1000), "message": it} for it in lines]
        self.logs.put_log_events(**where, logStreamName=stream, logEvents=events)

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
        return [name for name, _ in self.calls if re.match("Create|Update|Delete|Stop", name)]

    def container(self):
        return self.sent("CreateModel")[-1]["PrimaryContainer"]

    def left(self):
        """All that exists, as `kind name`."""
        state = self.state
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

    def deploying(self, *flags):
        return self.running(*self._flags(flags))

    @contextmanager
    def running(self, *arguments):
        command, env = [BINARY, *map(str, arguments)], environment(self.variables)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


def variant(requests):
    return requests["CreateEndpointConfig"]["ProductionVariants"][0]


def last(aws):
    """The latest request of each operation."""
    return dict(aws.calls)


def status(aws, *name):
    return json.loads(aws.run("status", "--json", *name).stdout)["deployments"]


def last_line(result):
    return result.stderr.splitlines()[-1]


def previewed(result):
    """The requests of a dry run by their operations, and its script."""
    calls, script = result.stdout.split("# The same in Python")
    found = re.findall(r"^# (\w+)\n(\{.*?^\})", calls, re.M | re.S)
    requests = {operation: json.loads(text) for operation, text in found}
    for operation, request in requests.items():
        [service] = [name for name in NAMES if operation in MODELS[name].operation_names]
        validate(service, operation, request)
    return requests, script.split("\n", 1)[1]
