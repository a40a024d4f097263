"""`--models`: several models on one port and under one plan, from the file to an endpoint."""

import io
import json
import os
import re
import shlex
import shutil
import signal
import tarfile
import time
import tomllib
from pathlib import Path

import boto3
import numpy
import openai
import pytest
from adapting import ADAPTERS, answers, parameters
from conftest import CASES, NOTICES, ROOT, TINY, TINY_T5, Server, plimsoll, refusal, wait_for
from deploying import CPU, IMAGE, ROLE, Aws, last_line
from handlers import OWN_MODEL, model_with
from prometheus_client.parser import text_string_to_metric_families
from test_tasks import BY_ID, FIXTURES, near
from watched import MIB, children, is_helper, peak

EMBED = BY_ID["bert sentence-embeddings one"]
RANK = BY_ID["bert-ranker sentence-ranking query"]
# PEFT's answer with an adapter on the tiny Llama.
TUNED = answers("llama")[1]
FEW = {"inputs": "a ship", "parameters": {"max_new_tokens": 4}}
TRIO = f"""
[embed]
model = "{FIXTURES / "bert"}"
task = "sentence-embeddings"

["org/rank.v2"]
model = "{FIXTURES / "bert-ranker"}"
task = "sentence-ranking"

[chat]
model = "{TINY}"
task = "text-generation"
max_concurrent_requests = 1
lora-adapters = {{ tuned = "{ADAPTERS / "llama"}" }}
parameters = {json.dumps(json.dumps(parameters("llama")))}
"""
RANKER = "org/rank.v2"


def written(folder, text=TRIO):
    path = folder / "models.toml"
    path.write_text(text)
    return path


def answer(server, path, body=None, **options):
    response = server.post(path, body, **options)
    assert response.status_code == 200, response.text
    return response.json()


def assert_trio_answers(server):
    for name, case in ("embed", EMBED), (RANKER, RANK):
        reply = server.post("/invocations", case["request"] | {"model": name})
        assert reply.json() == near(case["response"])
        assert "ignored" not in reply.headers.get(NOTICES, "")
    tuned = answer(server, "/invocations", {"model": "tuned", "inputs": TUNED["inputs"]})
    assert tuned == [{"generated_text": TUNED["answer"]}]


def plan(*flags, code=0, **variables):
    result = plimsoll("plan", "--json", *flags, **variables)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def engines(server):
    """Each model's engine, by what the log says."""
    return {name: int(id) for name, id in re.findall(r'name="(.+?)".*process (\d+)', server.log)}


def metric(server, name, model):
    return server.metric(f'{name}{{model="{model}"}}')


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    file = written(tmp_path_factory.mktemp("trio"))
    with Server("--models", file, "--dtype", "float32") as server:
        yield server.ready()


def test_the_manuals_example(serve, tmp_path, monkeypatch):
    page = (ROOT / "docs/several-models.md").read_text()
    written(tmp_path, re.search(r"```toml\n(.*?)```", page, re.S)[1])
    monkeypatch.chdir(tmp_path)
    planned = plan(*re.search(r"^plimsoll plan (.*)", page, re.M)[1].split())
    server = serve(*re.search(r"^plimsoll serve (.*)", page, re.M)[1].split())
    calls = [shlex.split(line) for line in re.findall(r"^curl localhost:8080(.*)", page, re.M)]
    vectors, ranks, chat = (answer(server, path, data=body) for path, _, body in calls)

    pooled = numpy.mean(BY_ID["features-single"]["response"][0], axis=0)
    expected = pooled / numpy.linalg.norm(pooled)
    assert vectors["data"][0]["embedding"] == pytest.approx(expected, abs=1e-4)
    assert [rank["index"] for rank in ranks] == [1, 0]
    assert chat["choices"][0]["message"] == CASES["chat-user"]["response"][0]["generated_text"][1]
    assert (vectors["model"], chat["model"]) == ("embedder", "chat")
    assert server.get("/info").json()["plan"] == planned
    assert peak(server.process.pid) <= planned["host"]["planned_bytes"] <= 2048 * MIB


class TestChoosing:
    def test_each_model_answers_as_the_reference_does(self, trio):
        assert_trio_answers(trio)

    def test_every_way_to_name_a_model(self, trio):
        body, expected = RANK["request"], near(RANK["response"])
        assert answer(trio, "/models/org%2Frank.v2/invoke", body) == expected
        assert answer(trio, "/invocations", body["inputs"] | {"model": RANKER}) == expected
        client = boto3.client("sagemaker-runtime", endpoint_url=trio.url)
        for naming in {"TargetModel": RANKER}, {"CustomAttributes": f"trace=1; model={RANKER}"}:
            reply = client.invoke_endpoint(EndpointName="any", Body=json.dumps(body), **naming)
            assert json.load(reply["Body"]) == expected
        headers = {"Content-Type": "text/plain", NOTICES: "model=embed"}
        text = answer(trio, "/invocations", data=EMBED["request"]["inputs"], headers=headers)
        assert text == near(EMBED["response"])

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_a_name_is_found_in_any_encoding_and_beside_nan(self, trio, encoding):
        body = json.dumps({"options": float("nan")} | EMBED["request"] | {"model": "embed"})
        assert answer(trio, "/invocations", data=body.encode(encoding)) == near(EMBED["response"])

    def test_a_route_with_one_suitable_model_needs_no_name(self, trio):
        client = openai.OpenAI(base_url=f"{trio.url}/v1", api_key="none")
        assert [it.id for it in client.models.list()] == ["embed", RANKER, "chat", "tuned"]
        vectors = client.embeddings.create(model="dummy", input=EMBED["request"]["inputs"])
        assert vectors.data[0].embedding == near(EMBED["response"]["embeddings"])
        for path in "/v1/completions", "/invocations":
            assert answer(trio, path, {"prompt": "a ship", "max_tokens": 2})["model"] == "chat"
        assert [it["name"] for it in trio.get("/adapters").json()["adapters"]] == ["tuned"]

    def test_a_doubtful_request_is_refused_with_the_names(self, trio):
        names = f"`embed`, `{RANKER}`, `chat`"
        assert names in refusal(trio.post("/invocations", FEW), 400)
        assert names in refusal(trio.send("a ship", "text/plain"), 400)
        assert names in refusal(trio.post("/invocations", data='["chat"]'), 400)
        for path in "/generate", "/v1/embeddings", "/invocations":
            assert names in refusal(trio.post(path, FEW | {"model": "hush"}), 404)
        assert names in refusal(trio.post("/models/hush/invoke", FEW), 404)
        assert "hush" not in trio.log
        both = trio.post("/models/chat/invoke", FEW | {"model": "embed"})
        assert "`embed`, `chat`" in refusal(both, 400)
        assert "string" in refusal(trio.post("/generate", FEW | {"model": 5}), 400)
        assert "generates no text" in refusal(trio.post("/generate", FEW | {"model": "embed"}), 422)
        refusal(trio.post("/models", {"model_name": "new", "url": str(TINY)}), 405)
        taken = trio.post("/adapters", {"name": "Embed", "src": str(ADAPTERS / "llama")})
        assert "a model's" in refusal(taken, 400)

    def test_the_lines_of_a_body_go_to_one_model(self, trio):
        line = json.dumps(EMBED["request"] | {"model": "embed"})
        reply = trio.send(f"{line}\n{line}\n", "application/jsonlines")
        assert list(map(json.loads, reply.text.splitlines())) == [near(EMBED["response"])] * 2
        mixed = f"{line}\n{json.dumps(FEW | {'model': 'chat'})}\n"
        for content_type in "application/jsonlines", "application/json":
            assert "`embed`, `chat`" in refusal(trio.send(mixed, content_type), 400)

    def test_a_job_gets_a_line_for_each_record_that_finds_no_model(self, serve, tmp_path):
        server = serve("--models", written(tmp_path), SAGEMAKER_BATCH="true")
        for content_type, count in ("application/json", 1), ("application/jsonlines", 3):
            reply = server.send('{"inputs": "a", "model": "other"}\n' * count, content_type)
            lines = [json.loads(line) for line in reply.text.splitlines()]
            assert (reply.status_code, len(lines)) == (200, count)
            assert all("`embed`" in line["error"] for line in lines)


class TestLivingTogether:
    def test_a_full_queue_refuses_only_its_own_model(self, trio):
        engine = engines(trio)["chat"]
        os.kill(engine, signal.SIGSTOP)
        try:
            with trio.begin("/generate", FEW):
                wait_for(lambda: trio.metric("plimsoll_body_bytes"))
                assert answer(trio, "/v1/embeddings", {"input": "a"})["model"] == "embed"
                refusal(trio.post("/generate", FEW), 429)
        finally:
            os.kill(engine, signal.SIGCONT)
        wait_for(lambda: trio.post("/generate", FEW).ok)

    def test_an_idle_engine_takes_no_processor_time(self, trio):
        def nanoseconds():
            threads = Path(f"/proc/{engines(trio)['chat']}/task").glob("*/schedstat")
            return sum(int(path.read_text().split()[0]) for path in threads)

        def is_asleep_while_another_works():
            before = nanoseconds()
            for _ in range(5):
                answer(trio, "/v1/embeddings", {"input": "a"})
                time.sleep(0.02)
            return nanoseconds() == before

        answer(trio, "/generate", FEW)
        assert nanoseconds()
        wait_for(is_asleep_while_another_works, 10)

    def test_metrics_and_info_tell_the_models_apart(self, trio):
        before = [metric(trio, "tgi_request_success", name) for name in ["embed", "chat"]]
        answer(trio, "/v1/embeddings", {"input": "a"})
        wait_for(lambda: metric(trio, "tgi_request_success", "embed") == before[0] + 1)
        assert metric(trio, "tgi_request_success", "chat") == before[1]
        names = [it.name for it in text_string_to_metric_families(trio.get("/metrics").text)]
        assert len(names) == len(set(names)) and trio.metric("plimsoll_models") == 3
        described = trio.get("/info").json()["models"]
        assert [(it["name"], it["task"], it["max_concurrent_requests"]) for it in described] == [
            ("embed", "sentence-embeddings", 128),
            (RANKER, "sentence-ranking", 128),
            ("chat", "text-generation", 1),
        ]
        assert trio.get("/models/chat").json() == {"modelName": "chat", "modelUrl": str(TINY)}
        assert 'data-model="chat"' in trio.get("/ui").text
        assert 'data-model="embed"' in trio.get("/ui?model=embed").text

    def test_one_that_dies_leaves_the_others_answering_and_comes_back(self, serve, tmp_path):
        weights = {name: tmp_path / name / "model.safetensors" for name in "ab"}
        for name in weights:
            shutil.copytree(TINY_T5, tmp_path / name)
        server = serve("--models", written(tmp_path, '[a]\nmodel = "a"\n[b]\nmodel = "./b"'))
        expected = answer(server, "/models/a/invoke", FEW)

        def bring_down(name):
            weights[name].rename(tmp_path / f"{name}.kept")
            os.kill(engines(server)[name], signal.SIGKILL)
            wait_for(lambda: not metric(server, "plimsoll_model_up", name))

        bring_down("a")
        refusal(server.post("/models/a/invoke", FEW), 503)
        assert answer(server, "/models/b/invoke", FEW) == expected
        assert server.get("/ping").status_code == 200
        assert [bool(it["outage"]) for it in server.get("/info").json()["models"]] == [True, False]
        bring_down("b")
        assert server.get("/ping").status_code == 503

        (tmp_path / "a.kept").rename(weights["a"])
        wait_for(lambda: metric(server, "plimsoll_model_up", "a"))
        assert answer(server, "/models/a/invoke", FEW) == expected
        server.process.terminate()
        assert server.process.wait(20) == 0

    @pytest.mark.full
    def test_restarts_go_on_where_a_lone_model_would_end_the_server(self, serve, tmp_path):
        weights = shutil.copytree(TINY_T5, tmp_path / "a") / "model.safetensors"
        server = serve("--models", written(tmp_path, '[a]\nmodel = "a"'))
        kept = weights.rename(tmp_path / "kept")
        os.kill(engines(server)["a"], signal.SIGKILL)
        wait_for(lambda: "(32 in a row)" in server.log, 200)
        kept.rename(weights)
        wait_for(lambda: server.post("/generate", FEW).ok)

    def test_python_is_measured_and_the_engine_has_the_rest(self, serve, tmp_path):
        model_with(tmp_path / "own", OWN_MODEL, base=None)
        file = written(tmp_path, f'[own]\nmodel = "own"\n[t5]\nmodel = "{TINY_T5}"')
        assert plan("--models", file, code=1)["fits"] is None
        server = serve("--models", file)
        assert answer(server, "/invocations", {"model": "own", "inputs": "a"})["upper"] == "A"
        assert server.post("/generate", FEW).ok
        planned = server.get("/info").json()["plan"]
        assert [it["name"] for it in planned["models"]] == ["t5"] and planned["python_bytes"] > MIB

    def test_gpus_are_shared_out(self, serve, tmp_path):
        text = TRIO.replace("[embed]", '[embed]\ndevice = "cpu"')
        text = text.replace("[chat]", '[chat]\ndevice = "cuda:1"\nmax-batch-size = 4')
        small = ["--dtype", "float32", "--max-batch-total-tokens", 256]
        flags = ["--models", written(tmp_path, text), "--device", "emulated:2", *small]
        server = serve(*flags)
        shares = server.get("/info").json()["plan"]["models"]
        assert [share["gpus"] for share in shares] == [[], [0], [1]]
        assert len([it for it in children(server.process.pid) if not is_helper(it)]) == 3
        assert_trio_answers(server)


class TestPlanning:
    def test_a_shortfall_is_refused_and_its_fix_is_just_enough(self, serve, tmp_path):
        flags = ["--models", written(tmp_path), "--dtype", "float32"]
        short = plan(*flags, "--memory", "100MiB", code=3)
        result = plimsoll("serve", *flags, "--memory", "100MiB", PORT=0)
        fix = short["fixes"][-1]["flags"]
        assert result.returncode == 3 and last_line(result).endswith(" ".join(fix))
        assert not plan(*flags, "--memory", f"{int(fix[1][:-3]) - 1}MiB", code=3)["fits"]

        server = serve(*flags, *fix)
        assert_trio_answers(server)
        planned = server.get("/info").json()["plan"]
        assert planned == plan(*flags, *fix)
        parts = sum(share["plan"]["host"]["planned_bytes"] for share in planned["models"])
        assert parts + planned["request_bytes"] == planned["host"]["planned_bytes"]
        assert peak(server.process.pid) <= planned["host"]["planned_bytes"]

    def test_instances(self, tmp_path):
        large = f'[large]\nmodel = "{ROOT}/tests/fixtures/configs/llama-2-13b"\n'
        flags = ["--models", written(tmp_path, large + TRIO), "--instance"]
        short = plan(*flags, "ml.g5.2xlarge", code=3)
        assert short["fixes"][0]["summary"] == 'set quantize = "int8" for large'
        roomy = plan(*flags, "ml.g5.12xlarge")
        assert all(it["planned_bytes"] <= it["capacity_bytes"] for it in roomy["devices"])
        assert len(roomy["models"][0]["gpus"]) == 2
        listed = plimsoll("plan", *flags, "all").stdout
        assert "ml.g5.12xlarge " in listed and "ml.g5.2xlarge " not in listed


class TestTheFile:
    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_as_windows_saves_it(self, tmp_path, encoding):
        shutil.copytree(TINY, tmp_path / "é, b")
        text = 'version = 1\n[a]\nmodel = "é, b"\nmax_total_tokens = 99\n[b]\nmodel = "./é, b"\n'
        (tmp_path / "my.toml").write_text(text, encoding, newline="\r\n")
        shares = plan("--models", tmp_path / "my.toml", "--max-total-tokens", 50)["models"]
        assert [it["plan"]["limits"]["max_total_tokens"] for it in shares] == [99, 50]

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("", "0 models"),
            ("version = 2\n[a]\nMODEL", "`version` must be 1"),
            ("port = 1\n[a]\nMODEL", '"port" is no model\'s table'),
            ("[a]\ntask = 'ner'", "[a] has no `model`"),
            ("[a]\nMODEL\nmax-totl-tokens = 9", "the nearest is `max-total-tokens`"),
            ("[a]\nMODEL\nmemory = '1GB'", "`memory` in [a] is not for one model"),
            ("[a]\nMODEL\nhf-token = 'hush'", "as --hf-token"),
            ("[a]\nMODEL\nhf-token = 'hush", "line 3 is not TOML"),
            ("[a]\nMODEL\ndtype = 'f8'", "`dtype` in [a] cannot be `f8`"),
            ("[a]\nMODEL\nthreads = [1]", "takes a string"),
            ("[a]\nMODEL\nparameters.top_p = nan", "nan"),
            ("[a]\nMODEL\nmax-loras = 1\nmax_loras = 1", "twice"),
            ("[a]\nMODEL\nmax-total-tokens = 999999", "the model `a`: --max-total-tokens"),
            ("[a]\nMODEL\ndevice = 'cuda'", "the server uses no GPU"),
            ("[a]\nMODEL\n[A]\nMODEL", "too alike"),
            ("[qwen2.5]\nMODEL", '["qwen2.5"]'),
            ("['../a']\nMODEL", "cannot be a model's name"),
            ("[a]\nmodel = 'tests/fixtures/tiny/t5'", "in the working folder"),
            ("[a]\nMODEL\nparameters = " + "{a = " * 9999, "not TOML"),
        ],
        ids=lambda text: text[:30],
    )
    def test_a_mistake_is_named(self, tmp_path, monkeypatch, text, words):
        monkeypatch.chdir(ROOT)
        file = written(tmp_path, text.replace("MODEL", f'model = "{TINY}"'))
        result = plimsoll("plan", "--models", file, "--device", "cpu")
        assert result.returncode == 2 and words in last_line(result), result.stderr
        assert "hush" not in result.stderr

    def test_settings_for_one_model_are_not_ignored_in_silence(self, tmp_path):
        flags = ["plan", "--models", written(tmp_path)]
        for other in ["--model", TINY], ["--task", "ner"], ["--multi-model"], ["--html", "a.html"]:
            result = plimsoll(*flags, *other)
            assert result.returncode == 2 and other[0] in last_line(result)
        result = plimsoll(*flags, HF_TASK="ner")
        assert result.returncode == 0 and "HF_TASK has no effect" in result.stderr
        assert "--models" in last_line(plimsoll("run", "--model", tmp_path, "a ship"))

    def test_a_model_may_have_a_file_of_that_name(self, tmp_path):
        written(shutil.copytree(TINY, tmp_path / "model"))
        assert "limits" in plan("--model", tmp_path / "model")


class TestShipping:
    def test_what_is_packed_serves_with_no_flag(self, serve, tmp_path):
        archive = tmp_path / "model.tar.gz"
        result = plimsoll("pack", "--models", written(tmp_path), "--output", archive)
        assert result.returncode == 0, result.stderr
        with tarfile.open(archive) as tar:
            tar.extractall(tmp_path / "ml/model", filter="data")
        text = (tmp_path / "ml/model/models.toml").read_text()
        assert tomllib.loads(text)["version"] == 1 and str(ROOT) not in text
        assert_trio_answers(serve("--dtype", "float32", SAGEMAKER_BASE_DIR=tmp_path / "ml"))
        cache = {"HF_HUB_CACHE": tmp_path / "cache"}
        assert_trio_answers(serve("--dtype", "float32", "--model", archive, **cache))
        again = plimsoll("pack", "--model", archive, "-o", tmp_path / "again.tar.gz", **cache)
        assert (tmp_path / "again.tar.gz").read_bytes() == archive.read_bytes(), again.stderr

    def test_packing_never_replaces_the_file(self, tmp_path):
        file = written(tmp_path)
        for output in file, f"{tmp_path}/":
            result = plimsoll("pack", "--models", file, "--output", output, "--force")
            assert result.returncode == 2 and file.read_text() == TRIO

    def test_check_names_the_model_at_fault(self, tmp_path):
        result = plimsoll("check", "--models", written(tmp_path), "--instance", CPU)
        assert result.returncode == 0 and result.stdout.count("ok: ") == 3, result.stderr
        assert plimsoll("check", "--model", tmp_path, "--memory", "100MiB").returncode == 3
        broken = shutil.copytree(TINY_T5, tmp_path / "broken")
        os.truncate(broken / "model.safetensors", 1000)
        file = written(tmp_path, TRIO + '[t5]\nmodel = "broken"')
        found = json.loads(plimsoll("check", "--models", file, "--json").stdout)
        assert [it["ok"] for it in found["models"]] == [True, True, True, False]
        assert found["problems"][0]["message"].startswith("t5: ")

    def test_deploy_uploads_what_the_container_serves(self, serve, tmp_path):
        aws = Aws()
        try:
            aws.reset()
            account = ["--image", IMAGE, "--role", ROLE, "--bucket", aws.bucket.name]
            flags = ["deploy", "--instance", CPU, *account, "--dtype", "float32"]
            aws.run(*flags, "--models", written(tmp_path), "--memory", "100MiB", code=3)
            job = ["--input", "s3://data/in.csv", "--output", "s3://data/out", "--dry-run"]
            assert "JSON Lines" in last_line(aws.run(*flags, "--model", tmp_path, *job, code=2))
            assert not aws.changes()
            aws.run(*flags, "--models", written(tmp_path), "--name", "first")
            container = aws.container()
            (upload,) = aws.bucket.objects.all()
            data = upload.get()["Body"].read()
            aws.run(*flags, "--models", container["ModelDataUrl"], "--name", "second")
            assert aws.container() == container and not aws.faults
        finally:
            aws.server.shutdown()
        assert container["Environment"] == {"PLIMSOLL_DTYPE": "float32"}
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            tar.extractall(tmp_path / "ml/model", filter="data")
        assert_trio_answers(serve(SAGEMAKER_BASE_DIR=tmp_path / "ml", **container["Environment"]))
