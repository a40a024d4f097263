"""`undeploy` removes only what `deploy` made and nothing else uses."""

import pytest
from deploying import ROLE, error, last_line, reply, variant


class TestUndeploy:
    def test_only_what_deploy_made(self, aws):
        aws.deploy("--name", "a")
        aws.sagemaker.create_endpoint(EndpointName="b", EndpointConfigName="a")
        before = aws.left()
        assert "did not make it" in last_line(aws.run("undeploy", "b", code=1))
        assert "us-east-1" in last_line(aws.run("undeploy", "c", code=1))
        assert aws.left() == before
        aws.sagemaker.delete_endpoint(EndpointName="b")
        assert aws.run("undeploy", "a", "--dry-run").stdout.count("would remove") == 3
        assert aws.left() == [one for one in before if one != "endpoint b"]

    def test_what_another_endpoint_uses_stays(self, aws):
        aws.deploy("--name", "a")
        aws.sagemaker.create_endpoint(EndpointName="b", EndpointConfigName="a")
        assert aws.run("undeploy", "a", "--dry-run").stdout == "would remove the endpoint a\n"
        empty = reply(Endpoints=[], NextToken="more")
        rest = reply(Endpoints=[{"EndpointName": "b"}])
        aws.fail("ListEndpoints", empty, error("ThrottlingException", "Slow down"), rest)
        assert "the model a stays: the endpoint b uses it" in aws.run("undeploy", "a").stderr
        assert aws.left()[:3] == ["endpoint b", "config a", "model a"]

        shared = [variant({"CreateEndpointConfig": aws.sent("CreateEndpointConfig")[0]})]
        aws.sagemaker.create_endpoint_config(EndpointConfigName="c", ProductionVariants=shared)
        aws.sagemaker.update_endpoint(EndpointName="b", EndpointConfigName="c")
        aws.is_slow = True
        aws.run("undeploy", "a")
        assert aws.left()[:4] == ["endpoint b", "config a", "config c", "model a"]
        aws.is_slow = False
        aws.sagemaker.describe_endpoint(EndpointName="b")
        aws.run("undeploy", "a")
        assert aws.left()[:3] == ["endpoint b", "config c", "model a"]

    @pytest.mark.parametrize(("code", "exit"), [("AccessDeniedException", 0), ("ExpiredToken", 1)])
    def test_so_does_what_may_be_in_use(self, aws, code, exit):
        aws.deploy()
        aws.fail("ListEndpoints", error(code, "No"))
        assert code in aws.run("undeploy", "t5", code=exit).stderr
        assert aws.left()[:2] == ["config t5", "model t5"]

    def test_what_a_killed_run_left(self, aws):
        aws.deploy()
        aws.sagemaker.delete_endpoint(EndpointName="t5")
        aws.sagemaker.create_model(ModelName="t5", ExecutionRoleArn=ROLE)
        assert "the model t5 has no tag" in aws.run("undeploy", "t5").stderr
        assert [one for one in aws.left() if not one.startswith("file")] == ["model t5"]
