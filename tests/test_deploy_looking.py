"""Looking at an endpoint: `status`, `logs` and `invoke`."""

import json
import signal

from conftest import plimsoll
from deploying import (
    ASYNCHRONOUS,
    UPDATE,
    error,
    last,
    last_line,
    reply,
    status,
)
from werkzeug.wrappers import Response


class TestLooking:
    def test_dry_runs_need_no_account(self):
        for command, call in [
            ("status", "DescribeEndpoint"),
            ("logs", "DescribeLogStreams"),
            ("invoke", "InvokeEndpoint"),
        ]:
            result = plimsoll(
                command, "t5", "--dry-run", stdin="a", AWS_EC2_METADATA_DISABLED="true"
            )
            assert result.returncode == 0 and f"# {call}" in result.stdout

    def test_status(self, aws):
        assert status(aws) == [] and "us-east-1" in last_line(aws.run("status", "t5", code=1))
        aws.deploy("--count", 2)
        aws.sagemaker.create_endpoint(EndpointName="b", EndpointConfigName="t5")
        aws.fail(
            "ListEndpoints",
            reply(Endpoints=[], NextToken="a"),
            reply(Endpoints=[{"EndpointName": it} for it in ["b", "t5"]]),
        )
        [found] = status(aws)
        facts = {"name": "t5", "status": "InService", "count": 2, "dollars_per_hour": 0.46}
        assert found.items() >= facts.items() and found["model"] == aws.container()["ModelDataUrl"]
        assert status(aws, "b")[0]["kind"] == "real-time"
        aws.sagemaker.delete_endpoint(EndpointName="t5")
        text = aws.run("status", "t5").stdout
        assert "Removed" in text and f"the model t5, with its files at {found['model']}" in text

    def test_a_failure_shows_no_variables_value(self, aws):
        aws.deploy("--env", "KEY=old-hush")
        aws.failure = "Neither old-hush nor new\nhush is valid"
        aws.deploy(*UPDATE, "--env", "KEY=new\nhush", "--no-wait")
        aws.sagemaker.describe_endpoint(EndpointName="t5")
        hidden = "Neither (hidden) nor (hidden) is valid"
        assert status(aws)[0]["failure"] == hidden and hidden in aws.run("status", "t5").stdout

    def test_logs_of_several_instances_in_order(self, aws):
        assert "no endpoint, job or log" in last_line(aws.run("logs", "t5", code=1))
        aws.deploy()
        assert "no log yet" in aws.run("logs", "t5").stderr
        for stream, line in ["a1", "b2", "a3", "b4"]:
            aws.write_log("Endpoints/t5", stream, f"line {line}\x1b[2J")
        lines = aws.run("logs", "t5", "--lines", 3, "--since", "1h").stdout.splitlines()
        assert lines == ["[b] line 2 [2J", "[a] line 3 [2J", "[b] line 4 [2J"]

    def test_following_gives_each_line_once(self, aws):
        aws.write_log("Endpoints/t5", "a", "one")
        with aws.running("logs", "t5", "--follow") as process:
            assert process.stdout.readline() == "one\n"
            aws.fail("DescribeLogStreams", *[error("ThrottlingException", "Slow down")] * 2)
            aws.write_log("Endpoints/t5", "a", "two")
            aws.write_log("Endpoints/t5", "b", "three")
            assert {process.stdout.readline() for _ in range(2)} == {"[a] two\n", "[b] three\n"}
            aws.write_log("Endpoints/t5", "b", "four")
            assert process.stdout.readline() == "[b] four\n"
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stdout.read()) == (0, "")

    def test_following_a_job_ends_with_it(self, aws):
        job = ["--input", aws.put("in.jsonl", "{}"), "--output", f"s3://{aws.bucket.name}/out"]
        aws.deploy(*job, "--name", "j")
        for stream in ["j/i-1", "j/i-1/data-log", "j2/i-1"]:
            aws.write_log("TransformJobs", stream, f"from {stream}")
        assert aws.run("logs", "j", "-f").stdout == "from j/i-1\n"

    def test_invoke(self, aws):
        aws.deploy()
        aws.instead["InvokeEndpoint"] = lambda request, _: Response(request["Body"])
        parameters = ["--parameters", '{"a": 1, "b": 1}']
        for words, body in [
            (['say "é"'], {"inputs": 'say "é"'}),
            (["42", *parameters], {"inputs": "42", "parameters": {"a": 1, "b": 1}}),
            (
                ['{"inputs": [], "parameters": {"b": 2}}', *parameters],
                {"inputs": [], "parameters": {"a": 1, "b": 2}},
            ),
        ]:
            assert json.loads(aws.run("invoke", "t5", *words).stdout) == body
        assert (
            aws.run("invoke", "t5", "--content-type", "text/csv", stdin="a,b\n").stdout == "a,b\n"
        )
        assert last(aws)["InvokeEndpoint"]["ContentType"] == "text/csv"

    def test_a_request_is_repeated_only_if_it_was_not_begun(self, aws):
        def refusal(kind, status):
            return Response('{"Message": "Too long"}', status, {"x-amzn-ErrorType": f"{kind}:more"})

        aws.fail("InvokeEndpoint", refusal("ThrottlingException", 400), refusal("ModelError", 424))
        assert "Too long (ModelError)" in last_line(aws.run("invoke", "t5", "a", code=1))
        aws.fail("InvokeEndpoint", refusal("InternalFailure", 500))
        aws.run("invoke", "t5", "a", code=1)
        assert len(aws.sent("InvokeEndpoint")) == 3

    def test_an_asynchronous_answer_is_waited_for(self, aws):
        aws.deploy(*ASYNCHRONOUS)
        folder = f"s3://{aws.bucket.name}"
        places = {
            f"X-Amzn-SageMaker-{it}Location": f"{folder}/{it}" for it in ["Output", "Failure"]
        }
        aws.instead["InvokeEndpointAsync"] = lambda *_: Response("{}", 202, places)
        with aws.running("invoke", "t5", "a") as process:
            assert "queued" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 1 and f"{folder}/Output" in process.stderr.read()
        assert last(aws)["InvokeEndpointAsync"]["InvocationTimeoutSeconds"] == 3600
        assert "--input" in last_line(aws.run("invoke", "t5", stdin="a" * 128_000, code=1))
        aws.put("Failure", "Too long")
        assert "Too long" in last_line(aws.run("invoke", "t5", "a", code=1))
        aws.put("Output", "[1]")
        assert aws.run("invoke", "t5", "--input", f"{folder}/in").stdout == "[1]\n"
        assert last(aws)["InvokeEndpointAsync"]["InputLocation"] == f"{folder}/in"
