"""An endpoint after its first day: updates, autoscaling and privacy."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from conftest import ROOT, T5, TINY, TINY_T5, environment, wait_for
from deploying import (
    ASYNCHRONOUS,
    CPU,
    GPU,
    IMAGE,
    ROLE,
    UPDATE,
    error,
    last,
    last_line,
    previewed,
    reply,
    status,
    variant,
)
from werkzeug.wrappers import Response

RANGE = ["--min-count", 2, "--max-count", 5]
PRIVATE = ["--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1"]
PRIVATE += ["--network-isolation", "--kms-key", "alias/ours"]
VARIANT = "endpoint/t5/variant/AllTraffic"
ADAPTER = ROOT / "tests/fixtures/adapters/llama"
FIRST = ["endpoint t5", "config t5", "model t5"]


def resources(aws):
    return [one for one in aws.left() if not one.startswith("file")]


def serving(aws, name="t5"):
    return aws.state.endpoints[name].endpoint_config_name


def denied(*_):
    return error("AccessDeniedException", "No")


def target(aws):
    policy = aws.policies()["plimsoll-requests"]
    return policy["TargetTrackingScalingPolicyConfiguration"]["TargetValue"]


def users_tags(tags):
    return {it["Key"]: it["Value"] for it in tags if not it["Key"].startswith("plimsoll:")}


def test_the_walk_through(aws, serve, tmp_path):
    """Its commands as they are written. Tiny models stand in wherever weights are read."""
    page = (ROOT / "docs/deploy.md").read_text().split("\n## ")[1].replace("\\\n", "")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^plimsoll .*", page, re.M)]
    assert [command[0] for command in commands] == [
        *["plan", "run", "pack", "check", "deploy", "invoke", "status", "logs"],
        *["pack", "deploy", "invoke", "undeploy"],
    ]
    for flag in ["--platform linux/amd64", "--provenance=false", "oci-mediatypes=false"]:
        assert flag in page

    def container(request, _):
        model = aws.state._models[serving(aws, "flan")].primary_container
        server = serve("--model", model["ModelDataUrl"], **model["Environment"] | variables)
        answer = server.send(request["Body"], request["ContentType"], request["Accept"])
        aws.write_log("Endpoints/flan", "AllTraffic/i-1", *server.log.splitlines())
        served.append((model["ModelDataUrl"], answer.json()))
        return Response(answer.content, answer.status_code)

    aws.instead["InvokeEndpoint"], served, said = container, [], {}
    variables = aws.variables | {"PLIMSOLL_CACHE_DIR": tmp_path}
    for verb, *words in commands:
        models = {} if verb == "plan" else {T5: TINY_T5, "google/flan-t5-base": TINY_T5}
        words = [models.get(it, it.replace("YOUR_BUCKET", aws.bucket.name)) for it in words]
        here = variables | {"PLIMSOLL_IMAGE": IMAGE, "PLIMSOLL_ROLE": ROLE}
        said[verb] = aws.run(verb, *words, **aws.variables if verb == "plan" else here).stdout

    rows = [line.split() for line in said["plan"].splitlines() if line.startswith("ml.")]
    [shown] = re.findall(r"^(ml\..*)", page, re.M)[:1]
    assert shown.split() in rows
    chosen = aws.sent("CreateEndpointConfig")[0]["ProductionVariants"][0]["InstanceType"]
    [row] = [row for row in rows if row[0] == chosen]
    flags = row[next(at for at, word in enumerate(row) if word.startswith("--")) :]
    assert " ".join(flags) in " ".join(commands[4]) and chosen in said["status"]
    assert "listening on" in said["logs"] and json.loads(said["invoke"]) == served[1][1]
    assert served[0][0] != served[1][0]
    assert (resources(aws), aws.targets()) == ([], {})


class TestRunTwice:
    def test_the_same_command_finds_its_own_work(self, aws, tmp_path):
        model = shutil.copytree(TINY_T5, tmp_path / "t5")
        aws.fail("DescribeEndpoint", None, error("ExpiredTokenException", "No"))
        assert "the same command" in last_line(aws.deploy("--model", model, *RANGE, code=1))
        before = aws.left()
        assert aws.deploy("--model", model, *RANGE).stdout == "t5\n"
        assert (aws.left(), aws.targets()) == (before, {VARIANT: (2, 5)})

        assert "--update" in last_line(aws.deploy("--model", model, "--quantize", "int8", code=1))
        (model / "generation_config.json").write_text("{}")
        assert "--update" in last_line(aws.deploy("--model", model, *RANGE, code=1))

    def test_so_does_one_for_several_models(self, aws, tmp_path):
        model = shutil.copytree(TINY_T5, tmp_path / "t5")
        file = tmp_path / "both.toml"
        file.write_text(f'[a]\nmodel = "t5"\n[b]\nmodel = "{TINY}"\n')
        flags = ["deploy", "--models", file, "--instance", CPU, *RANGE, "--image", IMAGE]
        flags += ["--role", ROLE, "--bucket", aws.bucket.name]
        aws.fail("RegisterScalableTarget", denied())
        assert "the same command" in last_line(aws.run(*flags, code=1))
        assert aws.run(*flags).stdout == "both\n" and list(aws.targets().values()) == [(2, 5)]

        text = file.read_text()
        file.write_text(text + "max-total-tokens = 64\n")
        assert "--update" in last_line(aws.run(*flags, code=1))
        file.write_text(text)
        aws.run(*flags)
        (model / "generation_config.json").write_text("{}")
        assert "--update" in last_line(aws.run(*flags, code=1))
        assert len(aws.sent("CreateModel")) == 1

    @pytest.mark.parametrize("is_merged", [True, False])
    def test_and_one_for_an_adapter_that_lies_apart_from_its_base(self, aws, tmp_path, is_merged):
        base = shutil.copytree(TINY, tmp_path / "base")
        adapter = shutil.copytree(ADAPTER, tmp_path / "adapter")
        merged = ["--model", adapter, "--base-model", base]
        flags = merged if is_merged else ["--model", base, "--lora-adapters", f"a={adapter}"]
        for name, changed in [("a", base / "config.json"), ("b", adapter / "adapter_config.json")]:
            for _ in range(2):
                aws.deploy(*flags, "--name", name)
            changed.write_text(changed.read_text() + "\n")
            assert "--update" in last_line(aws.deploy(*flags, "--name", name, code=1))
        assert len(aws.sent("CreateModel")) == 2

    def test_and_after_undeploy_with_no_right_to_jobs(self, aws):
        aws.instead["ListTransformJobs"] = aws.instead["DescribeTransformJob"] = denied
        for _ in range(2):
            aws.deploy()
            aws.run("undeploy", "t5")
            assert resources(aws) == []

    def test_there_is_room_for_49_tags(self, aws):
        tags = [f"--tag=a{number}=b" for number in range(49)]
        aws.deploy(*tags)
        assert "the most is 48" in last_line(aws.deploy(*tags, "--update", code=2))
        assert "51 tags" in last_line(aws.deploy("--tag", "b=c", "--update", code=1))
        aws.deploy("--tag", "a0=c", "--update")
        assert len(users_tags(aws.state.endpoints["t5"].tags)) == 49


@pytest.mark.parametrize(
    ("listing", "words"),
    [("ListTransformJobs", "the endpoint b uses it"), ("ListEndpoints", "ListEndpoints failed")],
)
def test_a_denied_listing_is_no_proof_that_nothing_is_in_use(aws, listing, words):
    def create(_, moto):
        aws.state.create_endpoint("b", "t5", [])
        return moto()

    aws.instead |= {listing: denied, "CreateEndpoint": create}
    aws.describes("Endpoint", EndpointStatus="Failed")
    assert words in last_line(aws.deploy(code=1))
    assert aws.left()[:3] == ["endpoint b", "config t5", "model t5"] and len(aws.left()) == 4


class TestUpdate:
    def test_the_old_model_goes_only_once_the_new_one_serves(self, aws):
        aws.deploy("--count", 3)
        for _ in range(2):
            aws.calls.clear()
            assert aws.deploy(*UPDATE).stdout == "t5\n"
            assert aws.changes() == [
                *["CreateModel", "CreateEndpointConfig", "UpdateEndpoint"],
                *["DeleteEndpointConfig", "DeleteModel"],
            ]
            new = aws.sent("CreateModel")[0]["ModelName"]
            assert resources(aws) == ["endpoint t5", f"config {new}", f"model {new}"]
            assert serving(aws) == new and variant(last(aws))["InitialInstanceCount"] == 3
        aws.run("undeploy", "t5")
        assert resources(aws) == []

    def test_namesakes_are_left_alone(self, aws):
        names = ["a" * 63, "a" * 62 + "b", "a" * 54 + "-0123abcd"]
        for name in names:
            aws.deploy("--name", name)
        aws.deploy(*UPDATE, "--name", names[1])
        aws.sagemaker.delete_endpoint(EndpointName=names[1])
        aws.sagemaker.delete_endpoint(EndpointName=names[2])
        others = [one for one in resources(aws) if names[0] not in one]
        aws.deploy(*UPDATE, "--name", names[0])
        aws.run("undeploy", names[0])
        assert resources(aws) == others and len(others) == 4

    def test_a_failed_one_leaves_the_old_model_serving(self, aws):
        aws.deploy()
        before = aws.left()
        aws.write_log("Endpoints/t5", "AllTraffic/old", "a request")
        aws.failure = "It did not pass the ping."

        def update(_, moto):
            aws.write_log("Endpoints/t5", "AllTraffic/new", "error: no CUDA")
            aws.write_log("Endpoints/t5", "AllTraffic/old", "another request")
            return moto()

        aws.instead["UpdateEndpoint"] = update
        line = last_line(aws.deploy(*UPDATE, code=1))
        assert all(
            it in line for it in ["did not pass the ping", "no CUDA", "serves the old model"]
        )
        assert (aws.left(), serving(aws)) == (before, "t5")
        assert status(aws, "t5")[0]["failure"] == aws.failure

    @pytest.mark.parametrize("operation", ["CreateModel", "CreateEndpointConfig", "UpdateEndpoint"])
    def test_so_does_a_refused_call(self, aws, operation):
        aws.deploy()
        before = aws.left()
        aws.fail(operation, error("ResourceLimitExceeded", "The limit is 1."))
        assert "The limit is 1" in last_line(aws.deploy(*UPDATE, code=1))
        assert (aws.left(), serving(aws)) == (before, "t5")

    def test_throttling_a_lost_reply_and_a_stale_answer_are_no_failure(self, aws):
        aws.deploy()
        stale = Response(json.dumps(aws.state.describe_endpoint("t5"), default=lambda _: 0))

        def update(_, moto):
            if len(aws.sent("UpdateEndpoint")) > 1:
                return moto()
            aws.fail("DescribeEndpoint", stale, *[error("ThrottlingException", "Slow down")] * 3)
            return moto() and Response(status=500)

        aws.fail("DescribeEndpoint", stale, stale)
        aws.instead["UpdateEndpoint"] = update
        aws.deploy(*UPDATE)
        assert serving(aws) != "t5" and len(resources(aws)) == 3

    @pytest.mark.parametrize("seen_first", [0, 1])
    @pytest.mark.parametrize("meanwhile", [None, "Scaling found no capacity"])
    def test_nor_is_what_an_endpoint_shows_from_before_the_call(self, aws, seen_first, meanwhile):
        """Autoscaling changes an endpoint's time, and may leave a reason, during the upload."""
        aws.deploy()
        stale = json.loads(json.dumps(aws.state.describe_endpoint("t5"), default=lambda _: 0))
        stale["LastModifiedTime"] = time.time()

        def create(_, moto):
            aws.state.endpoints["t5"].failure_reason = meanwhile
            return moto()

        def update(_, moto):
            updating = reply(**stale | {"EndpointStatus": "Updating"})
            old = stale | ({"FailureReason": meanwhile} if meanwhile and not seen_first else {})
            aws.fail("DescribeEndpoint", *[updating] * seen_first, reply(**old), reply(**old))
            return moto()

        aws.instead |= {"CreateModel": create, "UpdateEndpoint": update}
        aws.deploy(*UPDATE)
        new = serving(aws)
        assert new != "t5" and resources(aws) == ["endpoint t5", f"config {new}", f"model {new}"]

    def test_the_same_failure_twice_is_seen_twice(self, aws):
        aws.deploy()
        aws.failure = "No capacity"
        for _ in range(2):
            assert "failed: No capacity" in last_line(aws.deploy(*UPDATE, code=1))
        assert resources(aws) == FIRST

    def test_tags_are_kept_and_set(self, aws):
        aws.deploy("--tag", "team=a", "--tag", "stage=test")
        for flags, team in [
            ([], "a"),
            (["--tag=team=b"], "b"),
            (["--tag=team=c", "--no-wait"], "c"),
        ]:
            aws.deploy(*UPDATE, *flags)
            created = [last(aws)[it]["Tags"] for it in ["CreateModel", "CreateEndpointConfig"]]
            for tags in [*created, aws.state.endpoints["t5"].tags]:
                assert users_tags(tags) == {"team": team, "stage": "test"}
                assert len({it["Key"] for it in tags}) == len(tags)
        aws.instead["AddTags"] = denied
        assert "keeps its old tags" in last_line(aws.deploy(*UPDATE, "--tag=team=d", code=1))
        assert len(resources(aws)) == 3

    @pytest.mark.parametrize("cause", ["interrupted", "ExpiredTokenException"])
    def test_one_that_is_cut_short_is_named_and_seen_through(self, aws, cause):
        aws.deploy()
        aws.is_slow = True
        with aws.deploying(*UPDATE) as process:
            wait_for(lambda: aws.sent("UpdateEndpoint"))
            if cause == "interrupted":
                process.send_signal(signal.SIGINT)
            else:
                aws.fail("DescribeEndpoint", error(cause, "No"))
            assert process.wait(30) == 1
            line = process.stderr.readlines()[-1]
        new = aws.sent("UpdateEndpoint")[0]["EndpointConfigName"]
        assert all(it in line for it in [cause, f"the model {new}", "the upload", "status t5"])
        assert len(resources(aws)) == 5 and status(aws)[0]["pending_configuration"] == new

        aws.calls.clear()
        with aws.deploying(*UPDATE) as process:
            wait_for(lambda: len(aws.sent("DescribeEndpoint")) > 1)
            aws.is_slow = False
            assert process.wait(30) == 0
        assert (aws.changes(), serving(aws)) == (["DeleteEndpointConfig", "DeleteModel"], new)

    def test_nothing_is_removed_while_both_models_may_serve(self, aws):
        aws.deploy()

        def update(_, moto):
            aws.describes("Endpoint", EndpointStatus="UpdateRollbackFailed")
            return moto()

        aws.instead["UpdateEndpoint"] = update
        assert "UpdateRollbackFailed" in last_line(aws.deploy(*UPDATE, code=1))
        assert len(resources(aws)) == 5

    def test_what_another_endpoint_uses_stays(self, aws):
        aws.deploy()
        aws.sagemaker.create_endpoint(EndpointName="b", EndpointConfigName="t5")
        aws.deploy(*UPDATE)
        assert {"config t5", "model t5"} < set(aws.left())
        assert "did not make it" in last_line(aws.deploy(*UPDATE, "--name", "b", code=1))

    def test_refusals_change_nothing(self, aws):
        assert "no endpoint t5" in last_line(aws.deploy(*UPDATE, code=1))
        aws.deploy(*ASYNCHRONOUS)
        aws.calls.clear()
        assert "t5 is asynchronous" in last_line(aws.deploy(*UPDATE, code=1))
        aws.describes("Endpoint", EndpointStatus="Failed")
        assert "is Failed" in last_line(aws.deploy(*UPDATE, *ASYNCHRONOUS, code=1))
        assert aws.changes() == []


class TestAutoscaling:
    def test_it_follows_open_requests_and_ends_with_the_endpoint(self, aws):
        aws.deploy(*RANGE, "--target-requests", 7)
        [policy] = aws.policies().values()
        tracking = policy["TargetTrackingScalingPolicyConfiguration"]
        assert tracking["TargetValue"] == 7 and "ConcurrentRequests" in json.dumps(tracking)
        assert variant(last(aws))["InitialInstanceCount"] == 2
        assert f"2 x {CPU} (2 to 5)" in aws.run("status").stdout
        assert "the autoscaling of t5" in aws.run("undeploy", "t5", "--dry-run").stdout
        assert aws.targets() == {VARIANT: (2, 5)}
        aws.run("undeploy", "t5")
        assert aws.targets() == {}

    def test_an_asynchronous_endpoint_wakes_from_zero(self, aws):
        aws.deploy(*ASYNCHRONOUS, "--min-count", 0, "--max-count", 2)
        [alarm] = aws.sent("PutMetricAlarm")
        assert alarm["MetricName"] == "HasBacklogWithoutCapacity"
        assert alarm["AlarmActions"] == [aws.policies()["plimsoll-wake"]["PolicyARN"]]
        aws.run("undeploy", "t5")
        assert aws.sent("DeleteAlarms") == [{"AlarmNames": [alarm["AlarmName"]]}]

    def test_its_failure_spares_the_endpoint(self, aws):
        aws.fail("RegisterScalableTarget", error("AccessDeniedException", "No"))
        assert "is charged for, but does not scale" in last_line(aws.deploy(*RANGE, code=1))
        assert resources(aws) == FIRST

    @pytest.mark.parametrize("failure", [None, "No capacity"])
    def test_it_outlasts_an_update_to_another_type(self, aws, failure):
        aws.deploy(*RANGE, "--target-requests", 7)
        aws.failure = failure
        aws.deploy(*UPDATE, "--instance", GPU, code=int(bool(failure)))
        [policy] = aws.policies().values()
        assert aws.sent("DeregisterScalableTarget") and aws.targets() == {VARIANT: (2, 5)}
        assert policy["TargetTrackingScalingPolicyConfiguration"]["TargetValue"] == 7

    def test_an_update_keeps_what_no_flag_sets(self, aws):
        aws.deploy(*RANGE, "--target-requests", 40)
        for flags, counts, requests in [
            (["--max-count", 8], (2, 8), 40),
            (["--max-count", 8, "--count", 4, "--target-requests", 9], (2, 8), 9),
            (["--min-count", 1, "--max-count", 6, "--instance", GPU], (1, 6), 9),
        ]:
            aws.deploy(*UPDATE, *flags)
            assert (aws.targets(), target(aws)) == ({VARIANT: counts}, requests)

    def test_even_a_minimum_of_zero(self, aws):
        aws.deploy(*ASYNCHRONOUS, "--min-count", 0, "--max-count", 2)
        aws.deploy(*UPDATE, *ASYNCHRONOUS, "--max-count", 4)
        assert aws.targets() == {VARIANT: (0, 4)}

    def test_an_update_at_odds_with_it_is_refused(self, aws):
        aws.deploy(*RANGE)
        aws.calls.clear()
        for flags, words in [
            (["--count", 6], "--count is 6, and the endpoint scales from 2 to 5"),
            (["--count", 1], "--count is 1, and the endpoint scales from 2 to 5"),
            (["--max-count", 1], "--max-count is 1, and the endpoint's minimum is 2"),
            (["--max-count", 4, "--count", 1], "--count is 1, and the endpoint's minimum is 2"),
        ]:
            assert words in last_line(aws.deploy(*UPDATE, *flags, code=2))
        aws.fail("DescribeScalableTargets", denied())
        assert "give --min-count" in last_line(aws.deploy(*UPDATE, "--max-count", 8, code=1))
        assert aws.changes() == []
        aws.deploy(*UPDATE, "--count", 5)
        assert variant(last(aws))["InitialInstanceCount"] == 5

    @pytest.mark.parametrize("has_ended", [False, True])
    @pytest.mark.parametrize(("flags", "most"), [([], 5), (["--max-count", 8], 8)])
    def test_a_change_of_type_that_is_cut_short_says_how_to_restore_it(
        self, aws, has_ended, flags, most
    ):
        aws.deploy(*RANGE, "--target-requests", 7)
        flags = [*UPDATE, "--instance", GPU, *flags]

        def update(_, moto):
            aws.fail("DescribeEndpoint", error("ExpiredTokenException", "No"))
            return moto()

        aws.instead["UpdateEndpoint"] = update
        line = last_line(aws.deploy(*flags, code=1))
        assert aws.targets() == {} and "the same command" not in line
        aws.instead.clear()
        if has_ended:
            aws.sagemaker.describe_endpoint(EndpointName="t5")
        aws.deploy(*flags, *line.split("run this again with ")[1].split())
        assert (aws.targets(), target(aws)) == ({VARIANT: (2, most)}, 7)
        assert len(resources(aws)) == 3

    def test_anothers_policy_is_never_dropped(self, aws):
        aws.deploy(*RANGE)
        aws.scaling.put_scaling_policy(**aws.sent("PutScalingPolicy")[0] | {"PolicyName": "mine"})
        assert "did not make" in last_line(aws.deploy(*UPDATE, "--instance", GPU, code=1))
        aws.deploy(*UPDATE)
        assert "mine" in aws.policies() and not aws.sent("DeregisterScalableTarget")


class TestKinds:
    def test_asynchronous_bodies_take_the_memory_that_is_spare(self, aws, serve):
        assert "after 900 s" in aws.deploy(*ASYNCHRONOUS).stderr
        assert aws.container()["Environment"]["PLIMSOLL_PAYLOAD_LIMIT"] == "1024MiB"
        aws.deploy(*ASYNCHRONOUS, "--name", "small", "--memory", "600MiB")
        server = serve("--model", TINY_T5, **aws.container()["Environment"])
        body = '{"inputs": "a"}' + " " * (30 << 20)
        assert server.send(body, "application/json").status_code == 200

    def test_serverless(self, aws):
        flags = ["deploy", "--serverless", "--image", IMAGE, "--role", ROLE, "--model", TINY_T5]
        flags += ["--bucket", aws.bucket.name]
        aws.run(*flags, "--memory", "1500MiB", "--max-concurrency", 9)
        config = {"MemorySizeInMB": 2048, "MaxConcurrency": 9}
        names = {"VariantName": "AllTraffic", "ModelName": "t5"}
        assert variant(last(aws)) == names | {"ServerlessConfig": config}
        for more, change in [
            ([], {}),
            (["--max-concurrency", 3], {"MaxConcurrency": 3}),
            (["--memory", "1GiB"], {"MemorySizeInMB": 1024}),
        ]:
            aws.run(*flags, "--update", *more)
            config |= change
            assert variant(last(aws))["ServerlessConfig"] == config
        # The plan is for the memory that is kept.
        roomy = ["--payload-limit", "500MiB"]
        aws.run(*flags, *roomy, "--update", code=3)
        aws.run(*flags, *roomy, "--name", "new")
        usual = {"MemorySizeInMB": 6144, "MaxConcurrency": 5}
        assert variant(last(aws))["ServerlessConfig"] == usual
        assert status(aws)[0]["kind"] == "serverless"
        for more in [["--memory", "7GiB"], ["--instance", CPU], RANGE, PRIVATE, ASYNCHRONOUS]:
            aws.run(*flags, *more, code=2)
        large = ["--model", ROOT / "tests/fixtures/configs/flan-t5-xl", "--no-check"]
        assert "disk has 5 GB" in last_line(aws.run(*flags, *large, "--quantize", "int8", code=3))

    def test_privacy_reaches_every_call_and_outlasts_an_update(self, aws):
        for flags in [PRIVATE, UPDATE]:
            aws.deploy(*ASYNCHRONOUS, *flags)
            model, config = last(aws)["CreateModel"], last(aws)["CreateEndpointConfig"]
            vpc = {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}
            assert (model["VpcConfig"], model["EnableNetworkIsolation"]) == (vpc, True)
            upload = aws.bucket.Object(aws.container()["ModelDataUrl"].split("/", 3)[3])
            answers = config["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"]
            assert config["KmsKeyId"] == answers == upload.ssekms_key_id == "alias/ours"

    @pytest.mark.parametrize("key", [None, "alias/new"])
    def test_a_key_that_is_patched_away_is_used_nowhere(self, aws, key):
        aws.deploy(*ASYNCHRONOUS, *PRIVATE)
        patch = json.dumps({"CreateEndpointConfig": {"KmsKeyId": key}})
        aws.deploy(*UPDATE, *ASYNCHRONOUS, "--patch", patch)
        config = last(aws)["CreateEndpointConfig"]
        upload = aws.bucket.Object(aws.container()["ModelDataUrl"].split("/", 3)[3])
        answers = config["AsyncInferenceConfig"]["OutputConfig"].get("KmsKeyId")
        assert config.get("KmsKeyId") == answers == upload.ssekms_key_id == key

    def test_a_private_job(self, aws):
        job = ["--input", "s3://a/b", "--output", "s3://a/c", "--dry-run", *PRIVATE]
        for instance, volume in [(CPU, "alias/ours"), (GPU, None)]:
            request = previewed(aws.deploy(*job, "--instance", instance))[0]["CreateTransformJob"]
            assert request["TransformOutput"]["KmsKeyId"] == "alias/ours"
            assert request["TransformResources"].get("VolumeKmsKeyId") == volume

    def test_an_isolated_container_is_not_sent_to_the_hub(self, aws):
        flags = ["--model", T5, "--instance", CPU, "--network-isolation", "--dry-run", "--no-check"]
        assert "--bucket" in last_line(aws.run("deploy", *flags, code=2))

    def test_another_region(self, aws):
        aws.region, region = "eu-west-1", ["--region", "eu-west-1"]
        assert "undeploy t5 --region eu-west-1" in last_line(aws.deploy(*region))
        assert resources(aws) == FIRST and status(aws, *region)[0]["name"] == "t5"
        aws.run("undeploy", "t5", PLIMSOLL_REGION="eu-west-1")
        assert resources(aws) == []

    def test_a_patch_and_the_dry_runs_script(self, aws):
        config = {"ProductionVariants": [{"EnableSSMAccess": True, "RoutingConfig": None}]}
        patches = [
            {"CreateEndpointConfig": config},
            {"UpdateEndpoint": {"RetainDeploymentConfig": False}},
        ]
        flags = [*UPDATE, *ASYNCHRONOUS, *PRIVATE, "--min-count", 0, "--max-count", 2]
        flags += [f"--patch={json.dumps(patch)}" for patch in patches]
        requests, script = previewed(aws.deploy(*flags, "--dry-run"))
        assert aws.calls == [] and requests["UpdateEndpoint"]["RetainDeploymentConfig"] is False
        assert variant(requests)["EnableSSMAccess"] and variant(requests)["InstanceType"] == CPU

        aws.deploy(*ASYNCHRONOUS, "--patch", json.dumps(patches[0]))
        assert variant(last(aws))["EnableSSMAccess"]
        # The waiter would sleep for 30 s if it saw the update in progress.
        aws.instead["UpdateEndpoint"] = lambda _, moto: [
            moto(),
            aws.sagemaker.describe_endpoint(EndpointName="t5"),
        ][0]
        subprocess.run([sys.executable, "-c", script], env=environment(aws.variables), check=True)
        arn = aws.policies()["plimsoll-wake"]["PolicyARN"]
        requests["PutMetricAlarm"]["AlarmActions"] = [arn]
        assert requests.items() <= last(aws).items()

    @pytest.mark.parametrize(
        ("flags", "words"),
        [
            (["--min-count", 3, "--max-count", 2], "--max-count is 2"),
            (["--min-count", 0, "--max-count", 2], "--async-output"),
            (["--min-count", 1], "--max-count"),
            ([*RANGE, "--count", 6], "--count is 6"),
            ([*RANGE, "--no-wait"], "--no-wait"),
            (["--max-concurrency", 3], "--max-concurrency"),
            (["--subnet", "subnet-1"], "--security-group"),
            (["--subnet", "a", "--security-group", "a,b,c,d,e,f"], "takes 5"),
            (["--kms-key", "a b"], "--kms-key"),
            (["--region", "example.com/"], "us-east-1"),
            (["--update", "--input", "s3://a/b", "--output", "s3://a/c"], "--update"),
            (["--patch", '{"KmsKeyId": "a"}'], "object of calls"),
            (["--patch", '{"CreateModel": {"print()": 1}}'], "object of calls"),
            (["--patch", '{"UpdateEndpoint": {}}'], "CreateEndpointConfig, CreateEndpoint"),
            (["--patch", '{"CreateEndpoint": {"Tags": []}}'], "--tag"),
            (["--patch", '{"CreateModel": {"ModelName": "b"}}'], "--name"),
        ],
    )
    def test_wrong_usage(self, aws, flags, words):
        assert words in aws.deploy(*flags, code=2).stderr and aws.calls == []
