"""SageMaker's contract for a multi-model endpoint, and the memory behind it."""

import gzip
import json
import os
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
import requests
from conftest import T5, TEA, TEA_ANSWER, TINY, TINY_T5, folder_of, refusal, wait_for
from handlers import FEW, OWN_MODEL, RESNET, STAND_IN, configured, model_with
from watched import MIB, children, resident


@pytest.fixture
def several(serve):
    usual = {"SAGEMAKER_MULTI_MODEL": "true", "PLIMSOLL_MODELS_DIR": "/"}
    return lambda *flags, **variables: serve(*flags, **usual | variables)


def load(server, name, url, **options):
    return server.post("/models", {"model_name": name, "url": str(url)}, **options)


def unload(server, name):
    return requests.delete(f"{server.url}/models/{name}", timeout=60)


def memory(server):
    return server.get("/info").json()["memory"]


def test_the_contract(several, serve):
    server = several(HF_TASK="text2text-generation")
    assert server.get("/models").json() == {"models": []}
    for name in "b", "a":
        assert load(server, name, TINY_T5).status_code == 200
    refusal(load(server, "a", TINY_T5), 409)
    entries = [{"modelName": name, "modelUrl": str(TINY_T5)} for name in "ab"]
    assert server.get("/models").json() == {"models": entries}
    assert server.get("/models/b").json() == entries[1]
    first = server.get("/models?limit=1").json()
    rest = server.get("/models", params={"next_page_token": first.pop("nextPageToken")}).json()
    assert [first, rest] == [{"models": [entry]} for entry in entries]

    alone = serve("--model", TINY_T5)
    expected = alone.answer("/invocations", "a ship", **FEW)
    assert server.answer("/models/a/invoke", "a ship", **FEW) == expected
    client = boto3.client("sagemaker-runtime", endpoint_url=server.url)
    body = json.dumps({"inputs": "a ship", "parameters": FEW})
    reply = client.invoke_endpoint(EndpointName="any", TargetModel="b", Body=body)
    assert json.load(reply["Body"]) == expected
    assert "/models/NAME/invoke" in refusal(server.post("/invocations", {"inputs": "a"}), 404)

    assert unload(server, "a").status_code == 200
    for reply in unload(server, "a"), server.get("/models/a"), server.post("/models/a/invoke", {}):
        refusal(reply, 404)
    assert server.answer("/models/b/invoke", "a ship", **FEW) == expected
    assert server.metric("plimsoll_models") == 1
    assert "--multi-model" in refusal(load(alone, "a", TINY), 405)


def test_a_load_that_fails_leaves_nothing_behind(several, tmp_path):
    server = several()
    before, cut = memory(server), model_with(tmp_path / "out-of-memory")
    (cut / "model.safetensors").write_bytes((TINY_T5 / "model.safetensors").read_bytes()[:5000])
    broken = model_with(tmp_path / "broken", "def model_fn(d): return 1 / 0")
    assert "model.safetensors" in refusal(load(server, "a", cut), 400)
    assert "ZeroDivisionError" in refusal(load(server, "a", broken), 400)
    assert "config.json" in refusal(load(server, "a", model_with(tmp_path / "e", None, None)), 400)
    refusal(load(server, "a", "some/hub-id"), 404)
    for body in {"url": str(TINY)}, {"model_name": "", "url": str(TINY)}, []:
        refusal(server.post("/models", body), 400)
    assert (children(server.process.pid), memory(server)) == ([], before)
    assert server.get("/ping").status_code == load(server, "a", TINY).status_code == 200


def test_an_archives_copy_goes_with_its_last_model(several, tmp_path):
    cache = tmp_path / "cache"
    server = several("--cache-dir", cache, "--max-unpacked-size", 1 << 49)

    def held():
        folder = f"/proc/{server.process.pid}/fd"
        targets = [os.path.realpath(f"{folder}/{number}") for number in os.listdir(folder)]
        return [*cache.glob("plimsoll/*/*"), *(it for it in targets if str(cache) in it)]

    archive = shutil.make_archive(tmp_path / "sound", "gztar", TINY_T5)
    assert load(server, "a", archive).status_code == load(server, "b", archive).status_code == 200
    assert unload(server, "a").status_code == 200
    assert len(list(cache.rglob("model.safetensors"))) == 1
    assert unload(server, "b").status_code == 200
    assert held() == []

    (broken := model_with(tmp_path / "broken") / "model.safetensors").write_bytes(b"")
    refusal(load(server, "a", shutil.make_archive(broken.parent, "gztar", broken.parent)), 400)
    assert held() == []
    larger_than_the_disk = tarfile.TarInfo("model.safetensors")
    larger_than_the_disk.size = 1 << 48
    (tmp_path / "vast.tar.gz").write_bytes(gzip.compress(larger_than_the_disk.tobuf()))
    assert "no space left" in refusal(load(server, "a", tmp_path / "vast.tar.gz"), 507)
    filling = model_with(
        tmp_path / "filling", "def model_fn(d): open('/dev/full', 'wb', 0).write(b'a')"
    )
    assert "No space left" in refusal(load(server, "a", filling), 507)


def test_only_the_models_folder_is_loaded_from(several, tmp_path):
    folder, ran = tmp_path / "models", tmp_path / "ran"
    inside = model_with(folder / "0a1b/model")
    outside = model_with(tmp_path / "outside", f"open({str(ran)!r}, 'w')")
    archive = shutil.make_archive(tmp_path / "outside", "gztar", outside)
    (folder / "link").symlink_to(outside)
    server = several(PLIMSOLL_MODELS_DIR="", SAGEMAKER_BASE_DIR=tmp_path)
    for url in outside, archive, folder / "../outside", folder / "link", folder, "s3://a/b":
        assert "--models-dir" in refusal(load(server, "a", url), 403)
    assert not ran.exists()
    assert load(server, "a", inside).status_code == 200
    assert load(server, "b", "0a1b/model").status_code == 200


def test_the_memory_that_a_507_asks_for_is_enough(several):
    empty = memory(several())["host"]["server_bytes"]
    advice = refusal(load(several("--memory", empty + 40 * MIB), "a", TINY), 507)
    enough = re.search(r"--memory (\w+)", advice)[1]
    assert load(several("--memory", enough), "a", TINY).status_code == 200


def test_507_until_another_is_unloaded_and_its_memory_returned(several):
    model, limit = folder_of(T5), 1500 * MIB
    server = several("--memory", limit, "--dtype", "float32")
    empty, before = resident(server.process.pid), memory(server)
    with ThreadPoolExecutor(3) as pool:
        replies = dict(zip("abc", pool.map(lambda it: load(server, it, model), "abc"), strict=True))
    [refused] = [name for name, reply in replies.items() if reply.status_code != 200]
    assert "unload another" in refusal(replies.pop(refused), 507)
    first, second = replies
    assert server.answer(f"/models/{first}/invoke", TEA) == [{"generated_text": TEA_ANSWER}]
    plans = [it["plan"] for it in server.get("/info").json()["models"]]
    assert plans[0] == plans[1], "a plan does not depend on what was loaded before"
    full = resident(server.process.pid)
    assert 2 * plans[0]["host"]["parts"]["weights"] < full - empty
    assert full <= limit - memory(server)["host"]["left_bytes"]

    assert unload(server, first).status_code == 200
    assert resident(server.process.pid) < full - plans[0]["host"]["parts"]["weights"]
    assert load(server, refused, model).status_code == 200
    assert server.answer(f"/models/{refused}/invoke", TEA) == [{"generated_text": TEA_ANSWER}]
    assert unload(server, second).status_code == unload(server, refused).status_code == 200
    assert (children(server.process.pid), memory(server)) == ([], before)
    # What stays is the program's own code, now that it has been run.
    assert resident(server.process.pid) < empty + 24 * MIB


def test_each_model_goes_to_the_emptiest_gpu(several):
    limits = ["--max-total-tokens", 32, "--max-batch-total-tokens", 64, "--max-batch-size", 2]
    server = several("--device", "emulated:2", "--gpu-memory", "1GiB", "--memory", "16GiB", *limits)
    assert load(server, "a", TINY).status_code == load(server, "b", TINY_T5).status_code == 200
    assert "GPU" in refusal(load(server, "c", TINY), 507)

    def places():
        return [list(map(bool, it["gpu_bytes"])) for it in server.get("/info").json()["models"]]

    assert places() == [[True, False], [False, True]]
    assert unload(server, "b").status_code == load(server, "c", TINY).status_code == 200
    assert places() == [[True, False], [False, True]]
    assert server.answer("/models/c/invoke", "a", **FEW)


def test_python_counts_for_what_it_holds(several, tmp_path):
    server = several("--memory", "500MiB", **STAND_IN)
    heavy = "def model_fn(d):\n  weights = b'w' * (200 << 20)\n  return lambda text: [len(weights)]"
    heavy = model_with(tmp_path / "heavy", heavy, None)
    assert load(server, "heavy", heavy).status_code == 200
    refusal(load(server, "again", heavy), 507)
    assert load(server, "resnet", configured(tmp_path / "resnet", RESNET)).status_code == 200
    assert len(children(server.process.pid)) == 2
    assert server.answer("/models/heavy/invoke", "a") == [200 * MIB]
    assert server.answer("/models/resnet/invoke", [])[0]["task"] == "image-classification"
    assert unload(server, "heavy").status_code == load(server, "again", heavy).status_code == 200


def test_unloading_waits_for_requests_and_needs_the_key(several, tmp_path):
    model, server = model_with(tmp_path / "model", OWN_MODEL, None), several()
    load(server, "a", model)
    refusal(server.post("/models/a/invoke", {"inputs": "greedy"}), 507)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.answer, "/models/a/invoke", "slow", sleep=0.5)
        wait_for(lambda: "working on slow" in server.log)
        assert unload(server, "a").status_code == 200
    assert (slow.result()["upper"], children(server.process.pid)) == ("SLOW", [])
    guarded = several(API_KEY="key")
    assert load(guarded, "a", model).status_code == unload(guarded, "a").status_code == 401
    assert load(guarded, "a", model, headers={"Authorization": "Bearer key"}).status_code == 200
