"""The Kubernetes examples, run with no cluster. tools/check-image.sh runs the images."""

import json
import os
import subprocess

import yaml
from conftest import BINARY, ROOT, TINY_T5, environment, plimsoll


def example(name):
    """Its specification, and its one container."""
    first = next(yaml.safe_load_all((ROOT / "kubernetes" / name).read_text()))
    [container] = first["spec"]["template"]["spec"]["containers"]
    return first["spec"], container


def test_the_deployments_model_fits_its_limit_and_its_probes_pass(serve):
    _, container = example("deployment.yaml")
    variables = {one["name"]: one["value"] for one in container["env"] if "value" in one}
    memory = container["resources"]["limits"]["memory"]
    assert plimsoll("plan", "--memory", memory, **variables).returncode == 0
    server = serve("--model", TINY_T5)
    for probe in ["startup", "readiness", "liveness"]:
        assert server.get(container[f"{probe}Probe"]["httpGet"]["path"]).status_code == 200


def test_a_restricted_namespace_admits_both():
    """The controls of Kubernetes' `restricted` Pod Security Standard."""
    for name in ["deployment.yaml", "job.yaml"]:
        specification, container = example(name)
        pod = specification["template"]["spec"]
        security = pod["securityContext"] | container["securityContext"]
        assert security["runAsNonRoot"] and security["runAsUser"] != 0
        assert security["seccompProfile"] == {"type": "RuntimeDefault"}
        assert security["capabilities"] == {"drop": ["ALL"]}
        assert security["allowPrivilegeEscalation"] is False and "privileged" not in security
        assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod)
        assert all(set(volume) == {"name", "emptyDir"} for volume in pod["volumes"])


def test_the_jobs_pods_answer_every_record_once(tmp_path):
    job, container = example("job.yaml")
    arguments = [one.replace("s3://YOUR_BUCKET", str(tmp_path)) for one in container["args"]]
    records = ['{"inputs": "a"}'] * 8 + ["{broken"]
    (tmp_path / "prompts.jsonl").write_text("\n".join(records))
    (tmp_path / "plimsoll").symlink_to(BINARY)

    def pod(index, *flags):
        variables = {"JOB_COMPLETION_INDEX": index, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [*container["command"], *arguments, f"--model={TINY_T5}", *flags]
        return subprocess.run(command, env=environment(variables)).returncode

    assert pod(0, "--memory=1MB") in job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
    assert {pod(index) for index in range(job["completions"])} == {0}
    merged = plimsoll("batch", "merge", "--output", "-", tmp_path / "part-{shard}.jsonl").stdout
    assert [json.loads(line)["index"] for line in merged.splitlines()] == [*range(len(records))]
