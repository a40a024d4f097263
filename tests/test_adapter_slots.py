"""Adapters that share one base and one batch."""

import csv
import io
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from adapting import ADAPTERS, FIXTURES, WEIGHTS, answers, brief, copied, matches, parameters
from conftest import NOTICES, TINY, events, plimsoll, refusal, shared, wait_for
from packing import failure
from watched import children

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
LLAMAS = ["llama", "llama-all"]
TEXT = answers("llama")[1]["inputs"]
SMALL = ["--dtype", "float32", "--max-batch-size", 8]
LONG = {"inputs": TEXT, "parameters": {"min_new_tokens": 400, "max_new_tokens": 400}}


def listed(*names):
    return ["--lora-adapters", ",".join(f"{name}={ADAPTERS / name}" for name in names)]


def ask(server, name, inputs, adapter_id):
    answer = server.answer("/invocations", inputs, **parameters(name), adapter_id=adapter_id)
    return brief(name, answer)


def scored(server, adapter_id, inputs=TEXT, **more):
    """Tokens and their log-probabilities, which show any bit that differs."""
    more = {"max_new_tokens": 8, "details": True, "adapter_id": adapter_id} | more
    return server.answer("/generate", inputs, **more)["details"]["tokens"]


def assert_peft_answers_in_any_mix(server, names):
    cases = [(name, case) for name in names for case in answers(name)]
    alone = [ask(server, name, case["inputs"], name) for name, case in cases]
    for (name, case), answer in zip(cases, alone, strict=True):
        assert matches(answer, case["answer"]), name
    with ThreadPoolExecutor(16) as pool:
        together = pool.map(lambda it: ask(server, it[0], it[1]["inputs"], it[0]), 3 * cases)
        assert list(together) == 3 * alone


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def llama(folder, tmp_path_factory):
    flags = ["--model", TINY, *listed(*LLAMAS), "--max-loras", 2, "--speculate", 2]
    yield from shared(*flags, "--models-dir", folder, TMPDIR=tmp_path_factory.mktemp("copies"))


BASES = [
    ("tiny/qwen2", ["qwen2-lora-bias"], []),
    ("tiny/falcon-40b", ["falcon"], []),
    ("tiny/gpt2", ["gpt2-linear"], []),
    ("tiny/gemma-3", ["gemma-3"], []),
    ("tiny/phi-3", ["phi-3"], []),
    ("tiny/gpt-neox", ["gpt-neox"], []),
    ("tiny/qwen3-moe", ["qwen3-moe"], []),
    ("tiny-5/qwen3.5-moe", ["qwen3.5-5"], []),
    ("tiny/t5-flan", ["t5", "t5-all"], ["--max-loras", 1]),
    ("tiny/bart", ["bart"], []),
    ("tasks/bert", ["bert-features"], ["--task", "feature-extraction"]),
    ("tasks/bert-ranker", ["bert-labels", "bert-ranker"], []),
    ("tasks/roberta", ["roberta-labels"], ["--task", "text-classification"]),
    ("tasks/roberta", ["roberta-entities"], ["--task", "token-classification"]),
]


@pytest.mark.parametrize(("base", "names", "flags"), BASES)
def test_each_family_gives_the_answers_of_peft(serve, base, names, flags):
    server = serve("--model", FIXTURES / base, *SMALL, *listed(*names), *flags)
    assert_peft_answers_in_any_mix(server, names)


@pytest.mark.parametrize(
    ("base", "names", "gpus", "shards"),
    [
        pytest.param("tiny/llama-3", LLAMAS, 4, 2, marks=pytest.mark.full),
        ("tasks/bert-ranker", ["bert-labels", "bert-ranker"], 1, 1),
        pytest.param("tiny/qwen2", ["qwen2-lora-bias"], 2, 2, marks=pytest.mark.full),
        pytest.param("tiny/t5-flan", ["t5", "t5-all"], 2, 2, marks=pytest.mark.full),
        pytest.param("tiny/bart", ["bart"], 2, 2, marks=pytest.mark.full),
    ],
)
def test_gpus_give_the_answers_of_peft(serve, base, names, gpus, shards):
    on_gpus = ["--device", f"emulated:{gpus}", "--num-shard", shards, "--memory", "8GiB"]
    on_gpus += ["--max-batch-total-tokens", 512]
    server = serve("--model", FIXTURES / base, *SMALL, *listed(*names), *on_gpus)
    assert_peft_answers_in_any_mix(server, names)


def test_more_adapters_than_slots_and_the_base_keep_their_bits_in_any_mix(llama, folder, serve):
    copied(folder / "third", "llama", lora_alpha=9)
    assert llama.post("/adapters", {"name": "third", "src": "third"}).status_code == 200
    assert_peft_answers_in_any_mix(llama, LLAMAS)
    names = [None, "third", *LLAMAS]
    alone = [scored(llama, name, cache_salt="alone") for name in names]
    assert len({json.dumps(it) for it in alone}) == 4
    assert alone[0] == scored(serve("--model", TINY, "--dtype", "float32"), None)
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda name: scored(llama, name), 6 * names)) == 6 * alone


def test_a_prefix_is_shared_only_within_one_adapter_and_one_salt(llama):
    def reused(adapter_id, **more):
        before = llama.metric("plimsoll_reused_tokens")
        scored(llama, adapter_id, "A prefix of some pages, that no other test sends.", **more)
        llama.wait_until_idle()
        return llama.metric("plimsoll_reused_tokens") > before

    for adapter_id, more in [(None, {}), ("llama", {}), ("llama", {"cache_salt": "a"})]:
        assert [reused(adapter_id, **more), reused(adapter_id, **more)] == [False, True]
    assert not reused("llama", cache_salt="b") and not reused("llama-all")


def test_a_request_chooses_by_parameter_model_or_header(llama):
    expected = answers("llama-all")[1]["answer"]
    body = {"inputs": TEXT, "parameters": parameters("llama") | {"adapter_id": "llama"}}
    chosen = llama.post("/invocations", body, headers={HEADER: "llama-all"})
    assert chosen.json()[0]["generated_text"] == expected
    headers = {HEADER: "llama-all", "Content-Type": "application/jsonlines"}
    lines = llama.post("/invocations", data=2 * (json.dumps(body) + "\n"), headers=headers)
    assert lines.text.count(json.dumps(expected)) == 2

    body = {"prompt": TEXT, "max_tokens": 8, "temperature": 0}
    answer = llama.post("/v1/completions", body | {"model": "llama-all"}).json()
    assert (answer["model"], answer["choices"][0]["text"]) == ("llama-all", expected)
    other = llama.post("/v1/completions", body | {"model": "gpt-4o"})
    assert other.json()["model"] == str(TINY) and "no adapter" in other.headers[NOTICES]
    models = {it["id"]: it.get("parent") for it in llama.get("/v1/models").json()["data"]}
    assert models.items() >= {str(TINY): None, "llama": str(TINY)}.items()


def test_no_place_for_a_choice_is_passed_over(llama):
    expected = answers("llama-all")[1]["answer"]
    body = {"prompt": TEXT, "max_tokens": 8, "temperature": 0}
    body["parameters"] = {"adapter_id": "llama-all"}
    nested = llama.post("/v1/completions", body, headers={HEADER: ""})
    assert nested.json()["choices"][0]["text"] == expected and NOTICES not in nested.headers
    lines = {"Content-Type": "application/jsonlines", HEADER: "nobody"}
    assert (
        "no such adapter" in llama.post("/invocations", data=json.dumps(body), headers=lines).text
    )

    cell = json.dumps(parameters("llama") | {"do_sample": False})
    table = io.StringIO()
    rows = [["inputs", "adapter_id", "parameters"], [TEXT, "llama-all", cell], [TEXT, "", cell]]
    csv.writer(table).writerows(rows)
    answer = llama.post("/invocations", data=table.getvalue(), headers={"Content-Type": "text/csv"})
    assert answer.text.count(json.dumps(expected)) == 1


def test_records_and_hooks_take_the_choice_beside_the_inputs(tmp_path):
    choices = [{"adapter_id": "llama"}, {"adapters": ["llama-all"]}, {"adapter_id": "nobody"}]
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"inputs": TEXT} | it) + "\n" for it in choices))
    hooked = shutil.copytree(TINY, tmp_path / "hooked")
    (hooked / "code").mkdir()
    (hooked / "code/inference.py").write_text(
        "import json\ndef output_fn(prediction, accept):\n    return json.dumps(prediction)\n"
    )
    flags = [*SMALL, *listed(*LLAMAS)]
    flags += ["--parameters", json.dumps(parameters("llama") | {"do_sample": False})]
    for model in [TINY, hooked]:
        output = tmp_path / f"{model.name}.jsonl"
        plimsoll("batch", "--raw", "--model", model, *flags, "--input", source, "--output", output)
        *lines, unknown = map(json.loads, output.read_text().splitlines())
        texts = [brief("llama", line["output"]) for line in lines]
        assert texts == [answers(name)[1]["answer"] for name in LLAMAS]
        assert "nobody" in str(unknown["error"])
    chat = {"messages": [{"role": "user", "content": "Hi"}], "adapter_id": "nobody"}
    assert "nobody" in failure(plimsoll("run", json.dumps(chat), "--model", TINY))


def test_a_salt_beside_the_inputs_shares_no_prefix(llama):
    body = {"inputs": "Another prefix of some pages, that only this test sends."}
    body["parameters"] = {"max_new_tokens": 1}
    before = llama.metric("plimsoll_reused_tokens")
    for salt in "ab":
        assert llama.post("/generate", body | {"cache_salt": salt}).status_code == 200
        llama.wait_until_idle()
    assert llama.metric("plimsoll_reused_tokens") == before


def test_an_unknown_adapter_never_gets_the_bases_answer(llama, tiny_bart):
    for server, status in [(llama, 422), (tiny_bart, 400)]:
        for body, headers in [
            ({"inputs": "a", "parameters": {"adapter_id": "nobody"}}, {}),
            ({"inputs": "a", "adapters": ["nobody"]}, {}),
            ({"prompt": "a", "adapter_id": "nobody"}, {}),
            ({"inputs": "a"}, {HEADER: "nobody"}),
        ]:
            assert "nobody" in refusal(server.post("/invocations", body, headers=headers), status)


def test_adapters_come_and_go_while_requests_run_and_outlive_the_engine(llama, folder):
    def text(adapter_id):
        return ask(llama, "llama", TEXT, adapter_id)

    path = copied(folder / "live", "llama")
    assert llama.post("/adapters", params={"name": "live", "src": path}).status_code == 200
    assert llama.get("/adapters/live").json() == [{"name": "live", "src": str(path), "pin": False}]
    refusal(llama.post("/adapters", {"name": "live", "src": str(path)}), 409)
    long = LONG | {"parameters": LONG["parameters"] | {"adapter_id": "live"}}
    whole = llama.post("/generate", long).json()["generated_text"]
    stream = events(llama.post("/generate_stream", long, stream=True))
    next(stream)

    shutil.rmtree(path)
    copied(path, "llama-all")
    order = {"lora_name": "live", "lora_path": str(path)}
    assert llama.post("/v1/load_lora_adapter", order).status_code == 400
    assert llama.post("/v1/load_lora_adapter", order | {"load_inplace": True}).status_code == 200
    (path / WEIGHTS).write_text("the next version, half written")
    deaths = llama.metric("plimsoll_engine_deaths")
    for child in children(llama.process.pid):
        if b"engine" in Path(f"/proc/{child}/cmdline").read_bytes():
            os.kill(child, signal.SIGKILL)
    wait_for(lambda: llama.metric("plimsoll_engine_deaths") > deaths)
    assert text("live") == answers("llama-all")[1]["answer"]
    assert text("llama") == answers("llama")[1]["answer"]

    assert requests.delete(llama.url + "/adapters/live", timeout=60).status_code == 200
    assert list(stream)[-1]["generated_text"] == whole
    refusal(llama.post("/v1/unload_lora_adapter", {"lora_name": "live"}), 404)
    assert llama.post("/v1/completions", {"model": "live", "prompt": "a"}).status_code == 422


def test_a_callers_path_stays_in_the_folder(llama, folder, tiny_bart):
    (folder / "door").symlink_to(ADAPTERS / "llama")
    for src in [ADAPTERS / "llama", "../llama", "door", "s3://bucket/llama"]:
        assert "--models-dir" in refusal(
            llama.post("/adapters", {"name": "a", "src": str(src)}), 403
        )
    refusal(llama.post("/adapters", {"name": "a", "src": "some/hub-id"}), 404)
    refusal(llama.post("/adapters", {"name": "a"}), 400)
    assert "--enable-lora" in refusal(tiny_bart.post("/adapters", {"name": "a", "src": "a"}), 405)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama-dora", ["DoRA", "--model"]),
        ("llama-head", ["lm_head", "--model"]),
        ("llama-saved", ["embed_tokens", "--model"]),
        ("llama-tokens", ["embed_tokens", "--model"]),
        ("falcon", ["transformer.h.0", "lacks"]),
        ("bert-labels", ["SEQ_CLS", "--task"]),
    ],
)
def test_what_a_slot_cannot_hold_is_refused_by_name(llama, folder, name, words):
    copied(folder / name, name)
    message = refusal(llama.post("/adapters", {"name": name, "src": name}), 424)
    assert all(word in message for word in words), message
    assert words[1] in plimsoll("check", "--model", TINY, *listed(name)).stdout


def test_a_base_without_the_classifier_does_not_answer():
    flags = ["--model", FIXTURES / "tasks/roberta-qa", "--task", "text-classification"]
    flags += listed("roberta-labels")
    assert "adapter_id" in failure(plimsoll("run", "a", *flags))
    chosen = json.dumps({"adapter_id": "roberta-labels", "top_k": None})
    assert len(json.loads(plimsoll("run", "a", *flags, "--parameters", chosen).stdout)) == 4


def test_an_adapter_whose_file_has_changed_fails_alone(serve, tmp_path):
    path = copied(tmp_path / "adapter", "llama")
    server = serve("--model", TINY, "--lora-adapters", f"a={path}")
    shutil.copy(ADAPTERS / "llama-all" / WEIGHTS, path)
    body = {"inputs": TEXT, "parameters": {"adapter_id": "a"}}
    assert "could not be loaded" in refusal(server.post("/generate", body), 424)
    assert scored(server, None)


def test_slots_are_in_the_plan_and_packed_adapters_are_served(tmp_path):
    def weights(*flags):
        plan = json.loads(plimsoll("plan", "--json", *flags).stdout)
        return plan["host"]["parts"]["weights"]

    none, one, two = (weights("--model", TINY, "--max-loras", count) for count in range(3))
    assert none < one < two
    archive = tmp_path / "model.tar.gz"
    assert plimsoll("pack", "--model", TINY, *listed(*LLAMAS), "-o", archive).returncode == 0
    assert weights("--model", archive) == weights("--model", TINY, *listed(*LLAMAS))
    chosen = json.dumps(parameters("llama") | {"adapter_id": "llama-all"})
    result = plimsoll(
        "run", TEXT, "--raw", "--model", archive, "--dtype", "float32", "--parameters", chosen
    )
    assert result.stdout == answers("llama-all")[1]["answer"] + "\n"
