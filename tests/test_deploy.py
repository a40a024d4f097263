"""`deploy`. Every request is checked against botocore's model and its signer."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import pytest
from conftest import ROOT, T5, TEA, TEA_ANSWER, TINY_T5, environment, plimsoll, wait_for
from deploying import CPU, GPU, IMAGE, ROLE, error, last_line, previewed, reply, variant
from werkzeug.wrappers import Response

CONFIGS = ROOT / "tests/fixtures/configs"
CREATED = ["CreateModel", "CreateEndpointConfig", "CreateEndpoint"]
DELETED = ["DeleteEndpoint", "DeleteEndpointConfig", "DeleteModel"]


@pytest.fixture
def job(aws):
    records = aws.put("in/prompts.jsonl", '{"inputs": "a"}\n')
    return ["--input", records, "--output", f"s3://{aws.bucket.name}/out"]


def with_handler(folder, text):
    model = shutil.copytree(TINY_T5, folder / "handled")
    (model / "code").mkdir()
    (model / "code/inference.py").write_text(text)
    return model


def large(aws, model, instance, *flags, **options):
    """A dry run on a model's configuration alone."""
    flags = ["--model", CONFIGS / model, "--instance", instance, *flags]
    return aws.deploy(*flags, "--dry-run", "--no-check", **options)


class TestEndpoint:
    def test_from_a_hub_id_to_an_answer_and_back(self, aws, serve):
        account = {"PLIMSOLL_IMAGE": IMAGE, "PLIMSOLL_ROLE": ROLE}
        result = aws.run("deploy", "--model", T5, "--instance", CPU, **account)
        assert (result.stdout, aws.changes()) == ("flan-t5-small\n", CREATED)
        container = aws.container()
        assert set(container) == {"Image", "Environment"}
        assert len(container["Environment"]["HF_MODEL_REVISION"]) == 40
        answer = serve(**container["Environment"]).answer("/invocations", TEA)
        assert answer == [{"generated_text": TEA_ANSWER}]
        aws.run("undeploy", "flan-t5-small")
        assert (aws.changes(), aws.left()) == (CREATED + DELETED, [])

    def test_the_container_makes_the_plan_that_was_shown(self, aws, serve, tmp_path):
        flags = [
            "--max-input-tokens",
            100,
            "--quantize",
            "int8",
            "--memory",
            "1GiB",
            "--threads",
            1,
        ]
        here = {"PORT": 3000, "API_KEY": "hush", "HF_HUB_CACHE": tmp_path, "HF_TOKEN": "hush"}
        limits = {"MAX_INPUT_LENGTH": 7, "SM_NUM_GPUS": 1}
        result = aws.deploy(*flags, "--env", "MAX_TOTAL_TOKENS=150", **here, **limits)
        variables = aws.container()["Environment"]
        assert not set(here) & set(variables) and "hush" not in json.dumps(aws.calls)
        assert "API_KEY is not passed on" in result.stderr

        key = aws.container()["ModelDataUrl"].split("/", 3)[3]
        with tarfile.open(fileobj=io.BytesIO(aws.bucket.Object(key).get()["Body"].read())) as tar:
            tar.extractall(tmp_path / "model", filter="data")
        info = serve(SAGEMAKER_BASE_DIR=tmp_path, **variables).get("/info").json()
        ask = ["plan", "--json", "--model", TINY_T5, "--instance", CPU, *flags]
        planned = json.loads(plimsoll(*ask, MAX_TOTAL_TOKENS=150, **limits).stdout)
        assert (info["max_input_tokens"], info["max_total_tokens"]) == (100, 150)
        assert (info["plan"]["limits"], info["dialect"]) == (planned["limits"], "tgi")

    def test_it_takes_every_setting_of_the_server(self):
        def flags(command):
            words = plimsoll(command, "-h").stdout.split()
            return {word.split("[")[0] for word in words if word.startswith("--")}

        assert flags("serve") - flags("deploy") == set()

    def test_asynchronous_on_several_gpus(self, aws):
        flags = ["--async-output", "s3://answers/a", "--count", 3, "--tag", "team=search"]
        aws.deploy("--instance", GPU, *flags, "--max-concurrent-requests", 20)
        [config] = aws.sent("CreateEndpointConfig")
        assert config["AsyncInferenceConfig"] == {
            "OutputConfig": {
                "S3OutputPath": "s3://answers/a/",
                "S3FailurePath": "s3://answers/a/failures/",
            },
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": 20},
        }
        [one] = config["ProductionVariants"]
        assert one["InitialInstanceCount"] == 3 and "gpu" in one["InferenceAmiVersion"]
        assert {"Key": "team", "Value": "search"} in config["Tags"]
        variables = aws.container()["Environment"]
        assert (variables["PLIMSOLL_DEVICE"], variables["PLIMSOLL_DEADLINE"]) == ("cuda", "3590s")

    def test_archives_and_models_on_s3(self, aws, tmp_path):
        archive, folder = tmp_path / "tea.tar.gz", f"s3://{aws.bucket.name}/plain"
        for output in [archive, folder + "/"]:
            aws.run("pack", "--model", TINY_T5, "--output", output)
        assert aws.deploy("--model", archive).stdout == "tea\n"
        url = aws.container()["ModelDataUrl"]
        assert aws.bucket.Object(url.split("/", 3)[3]).get()["Body"].read() == archive.read_bytes()
        files = [one for one in aws.left() if one.startswith("file")]
        aws.deploy("--model", url, "--name", "again")
        assert aws.container()["ModelDataUrl"] == url
        aws.deploy("--model", folder)
        assert aws.container()["ModelDataSource"]["S3DataSource"]["S3Uri"] == folder + "/"
        for name in ["tea", "again", "plain"]:
            assert "files stay at s3://" in aws.run("undeploy", name).stderr
        assert aws.left() == files

    def test_it_waits_through_an_outage(self, aws):
        def describe(_, moto):
            reply = moto()
            if reply.status_code != 200 or not trials:
                return reply
            return trials.pop() or Response(reply.data.replace(b"InService", b"Creating"))

        trials = [None, Response("<html>", 503), error("ThrottlingException", "slow down"), None]
        aws.instead["DescribeEndpoint"] = describe
        log = aws.deploy().stderr
        assert "is Creating, after 0:00" in log and "still waiting" in log and not trials

    @pytest.mark.parametrize("is_packed", [False, True])
    def test_a_handler_that_loads_its_own_model_has_no_plan(self, aws, tmp_path, is_packed):
        model = with_handler(tmp_path, "def model_fn(folder): pass\n")
        if is_packed:
            model = shutil.make_archive(tmp_path / "packed", "gztar", model)
        log = aws.deploy("--model", model, "--memory", "1MB").stderr
        assert "there is no plan" in log and "image `python`" in log and aws.changes() == CREATED

    def test_nor_has_a_model_that_transformers_runs(self, aws, tmp_path):
        model = shutil.copytree(TINY_T5, tmp_path / "other")
        (model / "config.json").write_text('{"model_type": "mamba"}')
        log = aws.deploy("--model", model, "--task", "text-generation").stderr
        assert "there is no plan" in log and "fallback" in log and aws.changes() == CREATED

    def test_hooks_alone_are_planned(self, aws, tmp_path):
        model = with_handler(tmp_path, "def output_fn(answer, accept): pass\n")
        aws.deploy("--model", model, "--memory", "1MB", code=3)


class TestRefusals:
    def test_what_does_not_fit_costs_no_call(self, aws):
        result = aws.deploy(
            "--model", CONFIGS / "llama-2-13b", "--instance", "ml.g5.4xlarge", code=3
        )
        assert "--quantize int8" in result.stderr and (aws.calls, aws.left()) == ([], [])

    def test_nor_does_what_would_not_serve(self, aws, tmp_path):
        model = shutil.copytree(TINY_T5, tmp_path / "wrapper/model")
        wrapped = shutil.make_archive(tmp_path / "wrapped", "gztar", model.parent)
        (model / "tokenizer.json").unlink()
        for broken in [model, wrapped]:
            assert "would not serve" in last_line(aws.deploy("--model", broken, code=1))
        assert (aws.calls, aws.left()) == ([], [])

    @pytest.mark.parametrize(
        ("flags", "words"),
        [
            (["--name", "my_model"], "my-model"),
            (["--instance", "ml.g5.xlarg"], "ml.g5.xlarge"),
            (["--role", "serving"], "arn:aws:iam"),
            (["--bucket", "a b"], "--bucket"),
            (["--multi-model"], "one model"),
            (["--handler", __file__], "pack --code"),
            (["--count", 0], "--count"),
            (["--tag", "plimsoll:deployment=x"], "reserved"),
            (["--env", "hf-hush"], "--env"),
            (["--env", "A=" + "hush" * 300], "1024"),
            (["--startup-timeout", 5000], "3600"),
            (["--input", "s3://a/b"], "--output"),
            (["--input", "s3://a/b", "--output", "s3://a/c", "--count", 101], "100"),
            (["--input", "s3://a/b", "--output", "s3://a/c", "--instance", "p5.48xlarge"], "offer"),
        ],
    )
    def test_wrong_usage(self, aws, flags, words):
        log = aws.deploy(*flags, code=2).stderr
        assert words in log and "hush" not in log and aws.calls == []

    def test_what_is_missing_is_named(self, aws):
        flags = ["deploy", "--model", TINY_T5, "--instance", CPU]
        for flag, value in [("--image", IMAGE), ("--role", ROLE), ("--bucket", "no-such")]:
            assert flag in last_line(aws.run(*flags, code=2))
            flags += [flag, value]
        assert "no such bucket" in last_line(aws.run(*flags, code=1))
        assert "AWS_REGION" in last_line(aws.deploy(code=1, AWS_DEFAULT_REGION=""))
        keyless = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
        assert "no AWS credentials" in last_line(aws.deploy(code=1, **keyless))
        assert aws.changes() == []

    def test_a_name_that_is_taken(self, aws):
        aws.sagemaker.create_model(ModelName="t5", ExecutionRoleArn=ROLE)
        assert "the model t5 already exists" in last_line(aws.deploy(code=1))
        assert aws.left() == ["model t5"]


class TestFailures:
    @pytest.mark.parametrize("operation", CREATED)
    def test_a_refused_call_leaves_nothing(self, aws, operation):
        aws.instead[operation] = lambda *_: error("ResourceLimitExceeded", "The limit is 0.")
        line = last_line(aws.deploy(code=1))
        assert f"{operation} failed: The limit is 0" in line and aws.left() == []

    def test_the_reason_and_the_containers_last_words(self, aws):
        group = {"logGroupName": "/aws/sagemaker/Endpoints/t5"}
        stream = group | {"logStreamName": "AllTraffic/i-1"}
        aws.logs.create_log_group(**group)
        aws.logs.create_log_stream(**stream)
        now = int(time.time() * 1000)
        lines = [(now - 60_000, "an earlier endpoint"), (now + 60_000, "error: no CUDA\x1b[2J")]
        events = [{"timestamp": at, "message": text} for at, text in lines]
        aws.logs.put_log_events(**stream, logEvents=events)
        failure = {"FailureReason": "It did not pass the ping.", "CreationTime": now / 1000}
        aws.describes("Endpoint", EndpointStatus="Failed", **failure)
        result = aws.deploy(code=1)
        assert "did not pass the ping" in last_line(result) and "no CUDA" in last_line(result)
        assert "earlier" not in result.stderr and "\x1b" not in result.stderr
        assert (aws.changes()[2:], aws.left()) == (CREATED + DELETED, [])

    def test_empty_pages_do_not_lose_them(self, aws):
        aws.describes("Endpoint", EndpointStatus="Failed")
        stream = {"logStreamName": "AllTraffic/i-1"}
        aws.fail(
            "DescribeLogStreams", reply(logStreams=[], nextToken="a"), reply(logStreams=[stream])
        )
        pages = {
            None: ([], "b/1"),
            "b/1": (["last"], "b/2"),
            "b/2": ([], "b/3"),
            "b/3": (["first"], "b/3"),
        }

        def events(request, _):
            lines, token = pages[request.get("nextToken")]
            return reply(events=[{"message": line} for line in lines], nextBackwardToken=token)

        aws.instead["GetLogEvents"] = events
        assert re.findall("said: (.*)", aws.deploy(code=1).stderr) == ["first", "last"]

    @pytest.mark.parametrize("code", ["ExpiredTokenException", "AccessDeniedException", "Novel"])
    @pytest.mark.parametrize("kind", ["Endpoint", "TransformJob"])
    def test_a_poll_that_is_refused_removes_nothing(self, aws, job, kind, code):
        aws.fail(f"Describe{kind}", None, error(code, "No"))
        flags = ["--name", "t5", "--region", "us-east-1", *(job if kind == "TransformJob" else [])]
        line = last_line(aws.deploy(*flags, code=1))
        assert all(change.startswith("Create") for change in aws.changes())
        for words in [code, "t5 (charged for)", "the upload s3://", "status t5 --region us-east-1"]:
            assert words in line

    def test_nor_does_one_that_does_not_find_the_endpoint_yet(self, aws):
        aws.fail("DescribeEndpoint", None, error("ValidationException", "Could not find endpoint"))
        assert aws.deploy().stdout == "t5\n" and aws.changes() == CREATED

    def test_what_cannot_be_shown_to_be_ours_stays(self, aws):
        aws.describes("Endpoint", EndpointStatus="Failed")
        aws.fail("ListTags", error("ExpiredTokenException", "No"))
        assert "the endpoint t5 (charged for)" in last_line(aws.deploy(code=1))
        assert aws.changes() == CREATED

    def test_a_lost_reply_is_no_failure(self, aws):
        def create(_, moto):
            if len(aws.sent("CreateEndpoint")) > 1:
                return error("ValidationException", "Cannot create already existing endpoint")
            return moto() and Response(status=500)

        aws.instead["CreateEndpoint"] = create
        assert aws.deploy().stdout == "t5\n" and "endpoint t5" in aws.left()

    @pytest.mark.parametrize("status", [400, 500])
    def test_whoever_took_the_name_meanwhile_keeps_it(self, aws, status):
        def create(request, moto):
            if not request.get("Tags"):
                return moto()
            aws.sagemaker.create_model(ModelName="t5", ExecutionRoleArn=ROLE)
            return error("Refused", "Cannot create already existing model", status)

        aws.instead["CreateModel"] = create
        aws.deploy(code=1)
        assert aws.left() == ["model t5"]

    def test_what_cannot_be_removed_is_named(self, aws):
        aws.describes("Endpoint", EndpointStatus="Failed")
        aws.instead["DeleteEndpoint"] = lambda *_: error("AccessDeniedException", "No")
        assert "run `plimsoll undeploy t5`" in last_line(aws.deploy(code=1))
        assert aws.left()[:3] == ["endpoint t5", "config t5", "model t5"]

    @pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
    def test_an_interrupt_waits_until_the_endpoint_can_be_removed(self, aws, stop):
        aws.describes("Endpoint", EndpointStatus="Creating")
        aws.instead["DeleteEndpoint"] = lambda *_: error("ValidationException", "In progress")
        with aws.deploying() as process:
            wait_for(lambda: aws.sent("CreateEndpoint"))
            process.send_signal(stop)
            wait_for(lambda: len(aws.sent("DeleteEndpoint")) > 1)
            assert not aws.sent("DeleteEndpointConfig")
            aws.instead.clear()
            assert process.wait(30) == 1 and "interrupted" in process.stderr.readlines()[-1]
        assert aws.left() == []

    def test_a_second_interrupt_leaves_it_to_undeploy(self, aws):
        aws.describes("Endpoint", EndpointStatus="Creating")
        aws.instead["DeleteEndpoint"] = lambda *_: error("ValidationException", "In progress")
        with aws.deploying() as process:
            for operation in ["CreateEndpoint", "DeleteEndpoint"]:
                wait_for(lambda operation=operation: aws.sent(operation))
                process.send_signal(signal.SIGINT)
            assert process.wait(30) == 1 and "undeploy t5" in process.stderr.readlines()[-1]

    def test_an_interrupt_during_the_upload(self, aws):
        def interrupt(request):
            if "uploads" in request.args and request.method == "POST":
                process.send_signal(signal.SIGINT)
                time.sleep(0.1)

        aws.instead["s3"] = interrupt
        with aws.deploying() as process:
            assert process.wait(30) == 1
        assert (aws.changes(), aws.left(), [*aws.bucket.multipart_uploads.all()]) == ([], [], [])

    def test_secrets_reach_the_container_and_no_output(self, aws):
        flags = ["deploy", "--model", T5, "--instance", CPU, "--image", IMAGE, "--role", ROLE]
        flags += ["--env", "KEY=hush-1", "--env", "BARE", "--log-level", "trace", "--offline"]
        flags += ["--no-check", "--env", "HF_TOKEN", "--env", "OTLP_ENDPOINT"]
        secrets = {"BARE": "hush-2", "HF_TOKEN": "hush-3", "OTLP_ENDPOINT": "http://a:hush@b"}
        plimsoll("plan", "--model", T5)
        aws.instead["CreateModel"] = lambda body, _: error("ValidationException", f"Bad: {body}")
        for result in [aws.run(*flags, code=1, **secrets), aws.run(*flags, "--dry-run", **secrets)]:
            output = result.stdout + result.stderr
            assert "(hidden)" in output and "hush" not in output
        assert aws.container()["Environment"].items() >= (secrets | {"KEY": "hush-1"}).items()


def test_the_container_gets_no_more_memory_than_was_planned(aws):
    assert "is 64.0 GiB" in last_line(aws.deploy(PLIMSOLL_MEMORY="64GiB", code=2))
    unknown = ["--instance", "ml.g9.xlarge", "--memory", "64GiB"]
    assert "--gpu-memory" in last_line(aws.deploy(*unknown, code=2)) and aws.changes() == []


def test_a_handler_gets_the_files_and_the_token_that_are_named(aws, tmp_path):
    model = with_handler(tmp_path, "def model_fn(folder): pass")
    (model / "model.onnx").write_text("x")
    result = aws.deploy("--model", model, "--keep", "model.onnx", "--env", "HF_TOKEN=hush")
    assert aws.container()["Environment"]["HF_TOKEN"] == "hush" and "hush" not in result.stderr
    [upload] = aws.bucket.objects.all()
    with tarfile.open(fileobj=io.BytesIO(upload.get()["Body"].read())) as archive:
        assert "model.onnx" in archive.getnames()


def test_a_training_folder_is_not_uploaded_whole(aws, tmp_path):
    model = with_handler(tmp_path, "def output_fn(answer, accept): pass")
    (model / "credentials.json").write_text("hush")
    for flags in [["--dry-run"], []]:
        assert "credentials.json" in aws.deploy("--model", model, *flags).stderr
    [upload] = aws.bucket.objects.all()
    with tarfile.open(fileobj=io.BytesIO(upload.get()["Body"].read())) as archive:
        assert "credentials.json" not in archive.getnames()


class TestSecrets:
    @pytest.fixture
    def deploy(self, aws, tmp_path):
        """From a Hub where some/gated needs a token, and some/public does not."""

        def hub(request):
            if "gated" in request.path and request.headers.get("Authorization") != "Bearer hush":
                return Response(status=401, headers={"X-Error-Code": "GatedRepo"})
            file = TINY_T5 / request.path.rsplit("/", 1)[1]
            if not file.is_file():
                return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
            return Response(
                file.read_bytes(), headers={"ETag": file.name, "X-Repo-Commit": "a" * 40}
            )

        def deploy(name, *flags, **variables):
            account = ["--instance", CPU, "--image", IMAGE, "--role", ROLE]
            here = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_ENDPOINT": aws.url}
            return aws.run(
                "deploy", "--model", f"some/{name}", *account, *flags, **here | variables
            )

        aws.instead["s3"] = lambda request: "/some/" in request.path and hub(request)
        return deploy

    def test_those_that_are_merely_exported_stay_here(self, aws, deploy):
        secrets = dict.fromkeys(["HF_TOKEN", "HF_API_TOKEN", "PLIMSOLL_HF_TOKEN"], "hush")
        secrets["HF_ENDPOINT"] = aws.url.replace("//", "//me:hush@")
        secrets["OTLP_ENDPOINT"] = f"{aws.url}/?key=hush"
        log = deploy("public", **secrets).stderr
        assert "hush" not in json.dumps(aws.calls) + log and "--env OTLP_ENDPOINT" in log
        assert aws.container()["Environment"]["HF_ENDPOINT"] == aws.url

    def test_a_gated_model_says_how_its_token_can_go(self, aws, deploy):
        line = last_line(deploy("gated", code=2, HF_TOKEN="hush"))
        assert "--bucket" in line and "--env HF_TOKEN" in line and aws.calls == []
        for name, flags in [("a", ["--env", "HF_TOKEN"]), ("b", ["--hf-token", "hush"])]:
            deploy("gated", "--name", name, *flags, HF_TOKEN="hush")
            assert aws.container()["Environment"]["HF_TOKEN"] == "hush"

    def test_a_gated_model_that_only_a_saved_login_opens(self, aws, deploy, tmp_path):
        (tmp_path / "token").write_text("hush")
        assert "--hf-token" in last_line(deploy("gated", code=2))
        deploy("gated", "--bucket", aws.bucket.name)
        assert "ModelDataUrl" in aws.container() and "hush" not in json.dumps(aws.calls)


class TestTransform:
    def test_earlier_answers_are_replaced_only_by_force(self, aws, job):
        aws.put("in/more/b.jsonl", "{}")
        aws.put("out/other.jsonl.out", "earlier")
        folder = [*job, "--input", f"s3://{aws.bucket.name}/in"]
        aws.deploy(*folder)
        for flags, key in [(folder, "out/more/b.jsonl.out"), (job, "out/prompts.jsonl.out")]:
            earlier = aws.put(key, "earlier")
            aws.calls.clear()
            line = last_line(aws.deploy(*flags, code=1))
            assert f"{earlier} already exists" in line and "--force" in line and not aws.changes()
        aws.deploy(*job, "--force")
        assert aws.sent("CreateTransformJob")

    def test_a_job_runs_and_leaves_only_its_answers(self, aws, job):
        name = aws.deploy(*job, "--instance", GPU, "--parameters", '{"max_length": 9}').stdout
        [request] = aws.sent("CreateTransformJob")
        assert name == request["TransformJobName"] + "\n"
        assert request["TransformInput"]["ContentType"] == "application/jsonlines"
        assert request["TransformInput"]["SplitType"] == "Line"
        assert request["TransformOutput"]["AssembleWith"] == "Line"
        assert request["TransformResources"]["TransformAmiVersion"].endswith("535")
        assert aws.container()["Environment"]["PLIMSOLL_PARAMETERS"] == '{"max_length": 9}'
        assert aws.left() == ["file in/prompts.jsonl"]

    def test_a_folder_is_taken_for_the_kind_of_its_files(self, aws, job):
        folder = aws.put("sheets/a.csv.gz", "x").removesuffix("/a.csv.gz")
        aws.put("sheets/_SUCCESS", "")
        aws.deploy(*job, "--input", folder)
        sent = aws.sent("CreateTransformJob")[0]["TransformInput"]
        assert sent["DataSource"]["S3DataSource"]["S3Uri"] == folder + "/"
        assert (sent["ContentType"], sent["CompressionType"]) == ("text/csv", "Gzip")

    def test_csv_needs_a_handler_that_can_read_a_piece_of_it(self, aws, job, tmp_path):
        model = with_handler(tmp_path, "def predict_fn(data, model): pass")
        flags = [*job, "--model", model, "--content-type", "text/csv"]
        assert "input_fn" in last_line(aws.deploy(*flags, code=2))

    def test_a_failed_job(self, aws, job):
        aws.describes("TransformJob", TransformJobStatus="Failed", FailureReason="Bad object")
        assert "Bad object" in last_line(aws.deploy(*job, code=1))
        assert aws.left() == ["file in/prompts.jsonl"]

    def test_undeploy_stops_one(self, aws, job):
        aws.describes("TransformJob", TransformJobStatus="InProgress")
        aws.instead["StopTransformJob"] = lambda *_: Response()
        aws.run("undeploy", "--name", aws.deploy(*job, "--no-wait").stdout.strip())
        assert aws.changes()[-2:] == ["StopTransformJob", "DeleteModel"]

    def test_input_is_looked_at_first(self, aws, job):
        absent = aws.deploy(*job, "--input", f"s3://{aws.bucket.name}/typo", code=1)
        assert "holds no file" in last_line(absent) and aws.changes() == []
        assert "there are 1 for 4" in aws.deploy(*job, "--count", 4).stderr

    def test_the_input_is_a_key_prefix(self, aws, job):
        prefix = aws.put("data/part-0.csv", "x").removesuffix("0.csv")
        aws.put("data/part-1.csv", "x")
        aws.put("data/other.jsonl", "larger")
        aws.put("out/other.jsonl.out", "earlier")
        assert "there are 2 for 3" in aws.deploy(*job, "--input", prefix, "--count", 3).stderr
        sent = aws.sent("CreateTransformJob")[0]["TransformInput"]
        assert (sent["DataSource"]["S3DataSource"]["S3Uri"], sent["ContentType"]) == (
            prefix,
            "text/csv",
        )
        earlier = aws.put("out/part-1.csv.out", "earlier")
        assert earlier in last_line(aws.deploy(*job, "--input", prefix, code=1))

    def test_so_it_is_refused_if_it_would_take_in_more(self, aws, job):
        stray = aws.put("in/prompts.jsonl.out", "{}")
        folder = f"s3://{aws.bucket.name}/in/"
        for flags in [[], ["--input", folder, "--output", folder, "--force"]]:
            line = last_line(aws.deploy(*job, *flags, code=1))
            assert "key prefix" in line and stray in line and aws.changes() == []

    def test_a_model_that_is_too_large_for_the_disk(self, aws, job):
        flags = [*job, "--quantize", "int8"]
        result = large(aws, "flan-t5-xxl", "ml.m5.4xlarge", *flags, code=3)
        assert "45 GB" in last_line(result) and "--dtype bfloat16" in last_line(result)
        result = large(aws, "flan-t5-xxl", "ml.g4dn.12xlarge", *flags)
        assert "own disk" in result.stderr
        assert "ModelDataUrl" in previewed(result)[0]["CreateModel"]["PrimaryContainer"]


class TestDryRun:
    def test_it_needs_no_account_and_prints_what_is_sent(self, aws):
        assert previewed(plimsoll("deploy", "--model", TINY_T5, "--instance", CPU, "--dry-run"))
        requests, _ = previewed(aws.deploy("--dry-run"))
        assert (aws.calls, aws.left()) == ([], [])
        aws.deploy()
        ids = [
            one["Tags"][0]["Value"] for one in [requests["CreateModel"], *aws.sent("CreateModel")]
        ]
        sent = {operation: aws.sent(operation)[0] for operation in CREATED}
        assert json.dumps(requests).replace(*ids) == json.dumps(sent)

    def test_timeouts_and_the_disk_grow_with_the_model(self, aws):
        small = variant(previewed(aws.deploy("--dry-run"))[0])
        requests, _ = previewed(large(aws, "llama-2-13b", "ml.r7i.2xlarge"))
        for timeout in ["ModelDataDownload", "ContainerStartupHealthCheck"]:
            field = f"{timeout}TimeoutInSeconds"
            assert 480 <= small[field] < variant(requests)[field]
        assert "VolumeSizeInGB" not in small and variant(requests)["VolumeSizeInGB"] > 52
        assert "ModelDataSource" in requests["CreateModel"]["PrimaryContainer"]
        on_gpus = variant(previewed(large(aws, "falcon-40b", "ml.g5.12xlarge"))[0])
        assert "VolumeSizeInGB" not in on_gpus and "InferenceAmiVersion" not in small

    @pytest.mark.parametrize(
        ("family", "image"),
        [
            ("g6e.xlarge", "3-1"),
            ("g7.2xlarge", "4-1"),
            ("g7e.2xlarge", "4-1"),
            ("p5.4xlarge", "3-1"),
            ("p6-b200.48xlarge", "4-1"),
        ],
    )
    def test_blackwell_gets_driver_580(self, aws, job, family, image):
        flags = ["--dry-run", "--instance", f"ml.{family}"]
        assert variant(previewed(aws.deploy(*flags))[0])["InferenceAmiVersion"].endswith(image)
        if family == "g7.2xlarge":
            request = previewed(aws.deploy(*flags, *job))[0]["CreateTransformJob"]
            assert request["TransformResources"]["TransformAmiVersion"].endswith("580")

    def test_weights_that_python_could_not_load(self, aws, tmp_path):
        python = ["--fallback", "always", "--task", "text-generation"]
        for instance in ["ml.g5.xlarge", "ml.g5.48xlarge", "ml.m5.4xlarge"]:
            result = large(aws, "mixtral-8x7b", instance, *python, "--dtype", "bfloat16", code=3)
            assert "87.0 GiB of weights" in last_line(result)
        large(aws, "mixtral-8x7b", "ml.g5.xlarge", *python, "--force")
        # The fallback widens 16 bits, unless it is told not to.
        assert "--dtype" in last_line(large(aws, "llama-3-8b", "ml.g5.xlarge", *python, code=3))
        large(aws, "llama-3-8b", "ml.g5.xlarge", *python, "--dtype", "bfloat16")

        model = with_handler(tmp_path, "def model_fn(folder): pass")
        os.truncate(model / "model.safetensors", 87 << 30)
        assert "87.0 GiB" in last_line(large(aws, model, "ml.g5.xlarge", code=3))
        large(aws, model, "ml.g5.48xlarge")

    def test_an_instance_that_is_not_in_the_table(self, aws):
        result = aws.deploy("--dry-run", "--instance", "ml.t2.medium", "--memory", "3GiB")
        assert variant(previewed(result)[0])["InstanceType"] == "ml.t2.medium"

    def test_the_script_makes_the_same_requests(self, aws, job):
        odd = ["--env", "KEY=hush", "--otlp-service-name", "a\"\\\n'é", "--tag", "a=b c"]
        kinds = [["--instance", GPU], ["--async-output", "s3://a/b", "--count", 2], job]
        results = [
            aws.deploy("--dry-run", "--name", f"n{n}", *odd, *it) for n, it in enumerate(kinds)
        ]
        previews = [previewed(result) for result in results]
        scripts = "".join(script for _, script in previews)
        assert "hush" not in scripts
        assert set(re.findall(r"^(?:import|from) (\w+)", scripts, re.M)) == {"os", "boto3"}
        region = {"AWS_REGION": "us-east-1", "AWS_DEFAULT_REGION": "eu-west-1"}
        variables = environment(aws.variables | region | {"KEY": "hush"})
        subprocess.run([sys.executable, "-c", scripts], env=variables, check=True)
        shown = [pair for requests, _ in previews for pair in requests.items()]
        sent = [call for call in aws.calls if call[0].startswith("Create")]
        assert json.dumps(sent) == json.dumps(shown).replace("(hidden)", "hush")
        assert len(aws.sent("DescribeEndpoint") + aws.sent("DescribeTransformJob")) == 3
