"""A draft model saves steps, is part of the plan and the archive, and changes no answer."""

import json
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, SMOL, TINY, TINY_T5, events, plimsoll
from deploying import IMAGE, ROLE, last_line, previewed
from enlarged import widened
from test_recovery import kill_engine

FIXTURES = ROOT / "tests/fixtures"
DRAFTED, ACCEPTED = (f"plimsoll_{n}_tokens" for n in ["drafted", "accepted"])
TEXT = "a ship is loaded to the line"
LONG = {"max_new_tokens": 40, "min_new_tokens": 40}
SAMPLED = LONG | {"do_sample": True, "seed": 4}
KINDS = [LONG, SAMPLED, LONG | {"no_repeat_ngram_size": 2}, {"num_beams": 2, "max_new_tokens": 5}]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return {model: widened(model, folder / model.name) for model in (TINY, TINY_T5)}


def answers(server, requests):
    def answer(request):
        return server.answer("/generate", request[0], details=True, **request[1])

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(answer, requests))


def planned(*flags):
    result = plimsoll("plan", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("draft", [TINY, TINY_T5], ids=["decoder", "encoder-decoder"])
def test_answers_are_the_same_alone_in_a_crowd_and_after_a_restart(serve, wide, draft):
    flags = ["--model", wide[draft], "--max-total-tokens", 128, "--max-batch-total-tokens", 256]
    plain, drafting = serve(*flags, "--speculate", 0), serve(*flags, "--draft-model", draft)
    requests = [(text, kind) for text in (TEXT, TEXT + " and more", "tea") for kind in KINDS]
    expected = answers(plain, requests)
    # A sample does not repeat itself, so prompt lookup could not have drafted this much.
    assert answers(drafting, requests[1:2]) == expected[1:2]
    assert drafting.metric(ACCEPTED) == drafting.metric(DRAFTED) >= 20
    assert answers(drafting, requests) == expected
    drafting.wait_until_idle()

    body = {"inputs": TEXT, "parameters": SAMPLED}
    stream = events(drafting.post("/generate_stream", body, stream=True))
    next(stream)
    kill_engine(drafting)
    assert list(stream)[-1]["generated_text"] == expected[1]["generated_text"]
    before = drafting.metric(ACCEPTED)
    assert answers(drafting, requests[1:2]) == expected[1:2]
    assert drafting.metric(ACCEPTED) >= before + 20


def test_it_drafts_for_an_adapter(serve, wide):
    adapter = FIXTURES / "adapters/llama"
    flags = ["--model", wide[TINY], "--lora-adapters", f"a={adapter}"]
    plain, drafting = serve(*flags, "--speculate", 0), serve(*flags, "--draft-model", TINY)
    requests = [(TEXT, SAMPLED | {"adapter_id": "a"}), (TEXT, SAMPLED)]
    expected = answers(plain, requests)
    assert answers(drafting, requests) == expected and expected[0] != expected[1]
    assert drafting.metric(DRAFTED) > drafting.metric(ACCEPTED) > 0


@pytest.mark.parametrize("device", [[], ["--instance", "ml.g5.xlarge"]], ids=["cpu", "gpu"])
def test_the_plan_counts_it(wide, device):
    def parts(*flags):
        plan = planned(*flags, *device, "--dtype", "float16", "--max-batch-total-tokens", 4096)
        return (plan["devices"] or [plan["host"]])[0]["parts"]

    model, draft = parts("--model", wide[TINY]), parts("--model", TINY)
    both = parts("--model", wide[TINY], "--draft-model", TINY)
    for part in ("weights", "cache"):
        assert both[part] == model[part] + draft[part]
    assert both["activations"] > model["activations"]
    assert parts("--model", wide[TINY], "--draft-model", TINY, "--speculate", 0) == model


def test_a_plan_that_fits_only_without_it_says_so():
    flags = ["--model", FIXTURES / "configs/falcon-7b", "--instance", "ml.g5.xlarge"]
    result = plimsoll("plan", *flags, "--draft-model", FIXTURES / "configs/falcon-7b")
    assert result.returncode == 3 and "--speculate 0" in last_line(result)


@pytest.mark.parametrize(
    ("model", "draft", "flags", "cause"),
    [
        (TINY, SMOL, [], "has another vocabulary: it has 49152 tokens"),
        (TINY, FIXTURES / "adapters/llama", [], "the draft model (--draft-model) cannot be"),
        (TINY, TINY, ["--task", "sentence-embeddings"], "does not generate text"),
        (FIXTURES / "tiny-5/qwen3.5", FIXTURES / "tiny-5/qwen3.5", [], "recurrent layers"),
    ],
    ids=["vocabulary", "adapter", "task", "recurrent"],
)
def test_one_that_cannot_work_is_refused(model, draft, flags, cause):
    for command in (["plan"], ["check"], ["run", "a"]):
        result = plimsoll(*command, "--model", model, "--draft-model", draft, *flags)
        assert result.returncode in (1, 2) and cause in last_line(result), result.stderr


def test_a_vocabulary_of_the_same_size_in_another_order_is_refused(tmp_path):
    draft = shutil.copytree(TINY, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    first, second = list(vocabulary)[50:52]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    for command in (["run", "a"], ["pack", "-o", tmp_path / "model.tar.gz"]):
        result = plimsoll(*command, "--model", TINY, "--draft-model", draft)
        assert result.returncode == 2 and "another vocabulary: token 50" in last_line(result)


def test_it_is_packed_and_then_used_unasked(serve, wide, tmp_path):
    archive, again = tmp_path / "model.tar.gz", tmp_path / "again.tar.gz"
    flags = ["--model", wide[TINY], "--draft-model", TINY]
    assert plimsoll("pack", *flags, "-o", archive).returncode == 0
    assert plimsoll("pack", "--model", archive, "-o", again).returncode == 0
    with tarfile.open(again) as files:
        assert "draft-model/model.safetensors" in files.getnames()
    assert planned("--model", again)["host"]["parts"] == planned(*flags)["host"]["parts"]
    assert plimsoll("check", "--model", again).returncode == 0
    server = serve("--model", again)
    answers(server, [(TEXT, SAMPLED)])
    assert server.metric(ACCEPTED) >= 20


def test_a_model_of_a_file_has_its_own(serve, wide, tmp_path):
    shutil.copytree(TINY, tmp_path / "small")
    file, archive = tmp_path / "models.toml", tmp_path / "models.tar.gz"
    file.write_text(f'[wide]\nmodel = "{wide[TINY]}"\ndraft-model = "small"\n')
    assert plimsoll("pack", "--models", file, "-o", archive).returncode == 0
    for source in (file, archive):
        assert "the draft model takes" in plimsoll("plan", "--models", source).stdout
    server = serve("--models", file)
    answers(server, [(TEXT, SAMPLED)])
    assert int(re.search(rf"^{ACCEPTED}\S* (\d+)", server.get("/metrics").text, re.M)[1]) >= 20


def test_a_batch_job_may_gain_one_halfway(wide, tmp_path):
    records = tmp_path / "in.jsonl"
    records.write_text(json.dumps({"inputs": TEXT, "parameters": SAMPLED}) + "\n")

    def run(output, *flags):
        arguments = ["--model", wide[TINY], "--input", records, "--output", tmp_path / output]
        result = plimsoll("batch", *arguments, *flags)
        assert result.returncode == 0, result.stderr
        return (tmp_path / output).read_text()

    expected = run("plain.jsonl", "--speculate", 0)
    # Other settings that could change an answer would be refused for a finished output.
    for output in ("plain.jsonl", "drafted.jsonl"):
        assert run(output, "--draft-model", TINY) == expected


def test_deploy_names_the_commit_of_one_on_the_hub_and_packs_any_other(aws, wide):
    flags = ["--model", SMOL, "--draft-model", SMOL, "--instance", "ml.m5.xlarge", "--dry-run"]
    account = {"PLIMSOLL_IMAGE": IMAGE, "PLIMSOLL_ROLE": ROLE}
    requests, _ = previewed(aws.run("deploy", *flags, "--no-check", **account))
    variables = requests["CreateModel"]["PrimaryContainer"]["Environment"]
    assert variables["PLIMSOLL_DRAFT_MODEL"] == f"{SMOL}@{variables['HF_MODEL_REVISION']}"

    aws.deploy("--model", wide[TINY], "--draft-model", TINY)
    assert "PLIMSOLL_DRAFT_MODEL" not in aws.container()["Environment"]
    names = []
    for stored in aws.bucket.objects.all():
        names.append(stored.key)
        if stored.key.endswith(".tar.gz"):
            with tarfile.open(fileobj=stored.get()["Body"], mode="r|gz") as files:
                names += files.getnames()
    assert any(name.endswith("draft-model/model.safetensors") for name in names)
