"""The tasks that generate nothing, and other families' pipelines, against recorded answers."""

import base64
import csv
import io
import json
import os
import re
import shutil
import signal
import struct
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy
import openai
import pytest
from conftest import NOTICES, ROOT, TINY, plimsoll, refusal, wait_for
from handlers import STAND_IN

FIXTURES = ROOT / "tests/fixtures/tasks"
BERT = FIXTURES / "bert"
LARGE = (
    "google-bert/",
    "FacebookAI/",
    "facebook/bart-large",
    "sentence-transformers/para",
    "sentence-transformers/all-mp",
)
LONG = "You may reproduce and distribute copies of the Work. " * 20


def read(name):
    with open(ROOT / f"tests/cases/{name}.jsonl", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def served_as(case):
    return case["model"], case["task"]


CASES = sorted(read("tasks") + read("task-options") + read("tiny-tasks"), key=served_as)
BY_ID = {case["id"]: case for case in CASES}
GROUPS = [
    pytest.param(*key, list(cases), id=" ".join(key), marks=[pytest.mark.full] * large)
    for key, cases in groupby(CASES, served_as)
    for large in [key[0].startswith(LARGE)]
]


def near(expected, tolerance=1e-4):
    """What an answer must equal: the same keys in the same order, and numbers that are close."""
    if isinstance(expected, dict):
        return InOrder({key: near(value, tolerance) for key, value in expected.items()})
    if isinstance(expected, list):
        return [near(item, tolerance) for item in expected]
    return pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected


class InOrder(dict):
    def __eq__(self, other):
        return isinstance(other, dict) and list(self.items()) == list(other.items())


def start(serve, model, task, *flags):
    model = ROOT / model if str(model).startswith("tests/") else model
    return serve("--dtype", "float32", *flags, HF_MODEL_ID=model, HF_TASK=task)


@pytest.mark.parametrize(("model", "task", "cases"), GROUPS)
def test_cases_alone_and_all_at_once(serve, model, task, cases):
    # Without `stride` this pipeline cuts a long text, which we do only when asked.
    flags = ["--long-input", "truncate"] if task == "token-classification" else []
    server = start(serve, model, task, *flags)

    def send(case):
        return server.post("/invocations", case["request"])

    alone = [send(case) for case in cases]
    for case, response in zip(cases, alone, strict=True):
        if case["status"] == 200:
            expected = 200, near(case["response"])
            assert (response.status_code, response.json()) == expected, case["id"]
        else:
            assert refusal(response, 400), case["id"]
    with ThreadPoolExecutor(len(cases)) as pool:
        assert [it.text for it in pool.map(send, cases)] == [it.text for it in alone]
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("name", "gpus", "shards"),
    [
        ("bert text-classification pairs", 2, 1),
        ("roberta fill-mask two", 3, 3),
        ("bert sentence-embeddings list", 1, 1),
        ("bart-nli zero-shot-classification list", 2, 2),
    ],
)
def test_emulated_gpus_give_the_reference_answers(serve, name, gpus, shards):
    case, flags = BY_ID[name], ["--device", f"emulated:{gpus}", "--num-shard", shards]
    server = start(serve, *served_as(case), *flags, "--memory", "8GiB")
    response = server.post("/invocations", case["request"])
    assert response.json() == near(case["response"])
    assert response.headers["x-compute-type"] == "gpu+optimized"


@pytest.mark.parametrize("flags", ["--quantize int8", "--dtype bfloat16"])
def test_a_list_changes_no_bit_of_an_answer(serve, flags):
    server = serve("--model", BERT, "--task", "sentence-embeddings", *flags.split())
    texts = [LONG[index : index + 1 + index % 37] for index in range(300)]
    together = server.answer("/invocations", texts)["embeddings"]
    for index in range(0, 300, 23):
        assert server.answer("/invocations", texts[index])["embeddings"] == together[index]


@pytest.mark.parametrize(
    ("folder", "task"),
    [
        ("bert-qa", "question-answering"),
        ("bert-ranker", "text-classification"),
        ("bart-nli", "text-classification"),
        ("bert", "feature-extraction"),
    ],
)
def test_the_task_is_inferred_and_the_plan_is_the_servers(serve, folder, task):
    flags = ["--model", FIXTURES / folder, "--memory", "1GiB"]
    info = serve(*flags, SM_NUM_GPUS=0).get("/info").json()
    assert (info["task"], info["dialect"]) == (task, "toolkit")
    assert info["plan"] == json.loads(plimsoll("plan", "--json", *flags).stdout)


@pytest.mark.parametrize(
    ("task", "named"),
    [("ner", "ForTokenClassification"), ("summarization", "generates text")],
)
def test_a_task_that_the_checkpoint_has_no_head_for_is_refused(task, named):
    result = plimsoll("run", "--model", FIXTURES / "bert-qa", "--task", task, "a")
    assert result.returncode != 0 and named in result.stderr


BAD = {
    "text-classification": [
        ({"inputs": 3}, "a number"),
        ({"inputs": ["a", None]}, "inputs[1]"),
        ({"inputs": [["a"]]}, "2 texts"),
        ({"inputs": ["a", LONG]}, "at most 50 tokens"),
        ({"inputs": "x " * 100_000}, "Given: over"),
        ({"inputs": "a", "parameters": {"topk": 1}}, "Did you mean `top_k`"),
        ({"inputs": "a", "parameters": {"top_k": -1}}, "`top_k`"),
        ({"inputs": "a", "parameters": {"function_to_apply": "max"}}, "softmax"),
        ({"inputs": "a", "parameters": {"max_length": 1}}, "at most 1 tokens"),
        ({"inputs": ["a"] * 20_000}, "16384"),
        ({"parameters": {}}, "`inputs` is missing"),
    ],
    "token-classification": [
        ({"inputs": LONG, "parameters": {"stride": 46}}, "`stride` must be less than the 46"),
        ({"inputs": LONG * 30, "parameters": {"stride": 45}}, "windows"),
        ({"inputs": "a", "parameters": {"aggregation_strategy": "all"}}, "average"),
    ],
    "question-answering": [
        ({"inputs": "a"}, "question"),
        ({"inputs": {"question": "a"}}, "`context`"),
        ({"question": LONG, "context": "a"}, "leave room"),
        ({"question": "a", "context": LONG, "parameters": {"doc_stride": 99}}, "`doc_stride`"),
        ({"question": "a", "context": "a", "parameters": {"top_k": 0}}, "from 1"),
    ],
    "fill-mask": [
        ({"inputs": "[MASK]", "parameters": {"targets": []}}, "`targets`"),
        ({"inputs": "[MASK]", "parameters": {"targets": [""]}}, "has a token"),
        ({"inputs": LONG + "[MASK]", "parameters": {"truncation": True}}, "truncation keeps"),
        ({"inputs": {"a": 1}}, "an object"),
    ],
    "zero-shot-classification": [
        ({"inputs": "a", "parameters": {"candidate_labels": [[1]]}}, "`candidate_labels`"),
        ({"inputs": "a", "parameters": {"candidate_labels": [LONG]}}, "Shorten the label"),
        ({"inputs": "", "parameters": {"candidate_labels": "a"}}, "empty"),
    ],
    "sentence-similarity": [({"inputs": {"source_sentence": "a"}}, "`sentences`")],
    "sentence-ranking": [
        ({"inputs": "a"}, "pair"),
        ({"inputs": {"query": "a", "texts": ["b"]}}, "one score"),
    ],
}


@pytest.mark.parametrize("task", BAD)
def test_a_bad_request_is_told_what_is_wrong(serve, task):
    server = start(serve, FIXTURES / "bert-qa" if task == "question-answering" else BERT, task)
    for body, named in BAD[task]:
        assert named in refusal(server.post("/invocations", body), 400)
    assert "generates no text" in refusal(server.post("/generate", {"inputs": "a"}), 422)
    for odd in ["\0", "\u200b", " " * 60_000, "🙂\u0301 ﬁ", [], [[]], {}]:
        for inputs in [odd, {"question": odd, "context": odd}, {"query": odd, "texts": [odd]}]:
            assert server.post("/invocations", {"inputs": inputs}).status_code in (200, 400)
    assert "panic" not in server.log and server.get("/ping").status_code == 200
    server.wait_until_idle()


def test_a_cut_is_always_noticed(serve):
    case = BY_ID["bert text-classification cut"]
    server = start(serve, BERT, "text-classification", "--long-input", "truncate")
    assert "truncated to 48" in server.post("/invocations", case["request"]).headers[NOTICES]
    assert "truncated to 50" in server.post("/invocations", {"inputs": LONG}).headers[NOTICES]
    assert NOTICES not in server.post("/invocations", {"inputs": "a"}).headers


def test_an_engine_that_dies_loses_no_reading(serve):
    server = start(serve, BERT, "sentence-embeddings")
    texts = [LONG[index % 50 :][:30] for index in range(4000)]
    expected = server.answer("/invocations", texts[:50])["embeddings"] * 80
    with ThreadPoolExecutor(1) as pool:
        steps = server.metric('tgi_batch_inference_count{method="prefill"}')
        running = pool.submit(server.answer, "/invocations", texts)
        wait_for(lambda: server.metric('tgi_batch_inference_count{method="prefill"}') > steps)
        os.kill(int(re.search(r"the engine is process (\d+)", server.log)[1]), signal.SIGKILL)
        assert running.result()["embeddings"] == expected
    assert "the engine died" in server.log


def test_openais_embeddings(serve):
    case = BY_ID["bert sentence-embeddings list"]
    texts, expected = case["request"]["inputs"], case["response"]["embeddings"]
    server = start(serve, BERT, "feature-extraction")
    # The library asks for base64.
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
    with pytest.raises(openai.APIStatusError, match="at most 20 tokens"):
        client.embeddings.create(model="any", input=texts)
    reply = client.embeddings.create(model="any", input=texts, extra_body={"truncate": True})
    assert [(it.index, it.embedding) for it in reply.data] == list(enumerate(near(expected)))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens > len(texts)

    def embed(**body):
        return server.post("/v1/embeddings", {"input": texts[0], "long_input": "truncate"} | body)

    assert embed().json()["data"][0]["embedding"] == near(expected[0])
    short = base64.b64decode(
        embed(dimensions=2, encoding_format="base64").json()["data"][0]["embedding"]
    )
    length = abs(complex(*expected[0][:2]))
    assert list(struct.unpack("<2f", short)) == near([it / length for it in expected[0][:2]], 1e-3)
    assert "truncated to 20" in embed(input=LONG).headers[NOTICES]
    assert "`long_input`" in refusal(embed(long_input="cut"), 422)
    assert "from 1 to 7" in refusal(embed(dimensions=8), 422)
    assert "check_embedding_ctx_length" in refusal(embed(input=[[1, 2]]), 422)
    generator = serve("--model", TINY)
    assert "gives no embeddings" in refusal(generator.post("/v1/embeddings", {"input": "a"}), 422)


def test_a_module_that_we_lack_stops_only_embeddings(serve, tmp_path):
    folder = shutil.copytree(BERT, tmp_path / "model")
    (folder / "modules.json").write_text('[{"path": "1", "type": "custom.Whitening"}]')
    result = plimsoll("run", "--model", folder, "--task", "sentence-embeddings", "a")
    assert result.returncode == 1 and "custom.Whitening" in result.stderr
    server = start(serve, folder, "feature-extraction")
    assert "custom.Whitening" in refusal(server.post("/v1/embeddings", {"input": "a"}), 422)


def test_a_model_that_begins_with_another_module_is_the_fallbacks(tmp_path):
    module = {"path": "", "type": "sentence_transformers.models.StaticEmbedding"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    result = plimsoll("run", "--model", tmp_path, "--fallback", "never", "a")
    assert result.returncode == 1 and "--fallback is never" in result.stderr
    assert "StaticEmbedding" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--dtype", "float32"]])
def test_the_old_layout_is_packed_whole(tmp_path, flags):
    saved, archive = ROOT / "crates/tasks/tests/fixtures/4", tmp_path / "model.tar.gz"
    cases = map(json.loads, (saved / "cases.jsonl").read_text(encoding="utf-8").splitlines())
    case = next(case for case in cases if case["model"] == "st-old-layout")
    folder = shutil.copytree(saved / case["model"], tmp_path / "model")
    result = plimsoll("pack", "--model", folder, "--output", archive, *flags)
    assert result.returncode == 0, result.stderr
    with tarfile.open(archive) as packed:
        files = {str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file()}
        assert {it.name for it in packed if it.isfile()} == files
    served = ["--model", archive, "--task", case["task"], "--dtype", "float32"]
    result = plimsoll("run", *served, case["request"]["inputs"][1])
    assert json.loads(result.stdout)["embeddings"] == near(case["response"]["embeddings"][1])


def test_questions_as_csv_from_the_command_line_and_in_a_batch(serve, tmp_path):
    case = BY_ID["bert-qa question-answering one"]
    asked, expected = case["request"]["inputs"], near(case["response"])
    flags = ["--model", FIXTURES / "bert-qa", "--dtype", "float32"]
    table = "question,context\n" + '{question},"{context}"\n'.format(**asked) * 2
    assert serve(*flags).send(table, "text/csv").json() == [expected] * 2
    assert json.loads(plimsoll("run", *flags, json.dumps(asked)).stdout) == expected

    (tmp_path / "in.csv").write_text(table, encoding="utf-8")
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(asked)}\n{json.dumps(case['request'])}\n")
    for name in ["in.csv", "in.jsonl"]:
        output = tmp_path / f"{name}.out.jsonl"
        result = plimsoll("batch", *flags, "--input", tmp_path / name, "--output", output)
        assert result.returncode == 0, result.stderr
        lines = output.read_text(encoding="utf-8").splitlines()
        assert [json.loads(line)["output"] for line in lines] == [expected] * 2


def batch_outputs(flags, path, text):
    path.write_text(text, encoding="utf-8")
    result = plimsoll("batch", *flags, "--input", path, "--output", "-")
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["output"] for line in result.stdout.splitlines()]


def flags_of(case):
    return ["--model", ROOT / case["model"], "--task", case["task"], "--dtype", "float32"]


TINY_CASES = [case for case in read("tiny-tasks") if case["status"] == 200]


@pytest.mark.parametrize(
    "case",
    {
        case["task"]: case
        for case in TINY_CASES
        if "/bert" in case["model"]
        and case["request"].get("parameters")
        and isinstance(case["request"].get("inputs"), str)
    }.values(),
    ids=lambda case: case["id"],
)
def test_the_operators_parameters_are_the_tasks_own(case, tmp_path):
    inputs, parameters = case["request"]["inputs"], json.dumps(case["request"]["parameters"])
    flags, expected = [*flags_of(case), "--parameters", parameters], near(case["response"])
    assert json.loads(plimsoll("run", *flags, inputs).stdout) == expected
    assert batch_outputs(flags, tmp_path / "in.jsonl", json.dumps(inputs)) == [expected]


def test_the_operators_slip_stops_the_start():
    flags = ["--model", BERT, "--task", "text-classification", "--parameters", '{"topk": 1}']
    result = plimsoll("serve", *flags, PORT=0)
    assert result.returncode == 2 and "Did you mean `top_k`" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "case",
    {
        (case["task"], *case["request"]["inputs"]): case
        for case in TINY_CASES
        if isinstance(case["request"].get("inputs"), dict)
        and len(case["request"]["inputs"]) > 1
        and "parameters" not in case["request"]
    }.values(),
    ids=lambda case: case["id"],
)
def test_no_part_of_an_input_is_dropped(serve, case, tmp_path):
    parts, flags, expected = case["request"]["inputs"], flags_of(case), near(case["response"])
    for text in map(json.dumps, [parts, case["request"]]):
        assert json.loads(plimsoll("run", *flags, text).stdout) == expected
    assert batch_outputs(flags, tmp_path / "in.jsonl", json.dumps(parts | {"id": 1})) == [expected]
    response = serve(*flags).post("/invocations", {"inputs": parts | {"top_k": 3}})
    assert response.json() == expected and "`top_k` was ignored" in response.headers[NOTICES]


def test_pairs_as_csv(serve, tmp_path):
    flags = ["--model", BERT, "--task", "text-classification"]
    server, table = serve(*flags), "text_pair,text\ntea,a\ncoffee,a\n"
    pairs = [{"text": "a", "text_pair": second} for second in ["tea", "coffee"]]
    expected = server.answer("/invocations", pairs)
    assert expected[0] != expected[1]
    assert server.send(table, "text/csv").json() == expected
    assert batch_outputs(flags, tmp_path / "in.csv", table) == expected


def test_a_conversation_needs_no_inputs_key(serve):
    server, few = start(serve, TINY, "conversational"), {"max_new_tokens": 3, "do_sample": False}
    bare = server.post("/invocations", {"text": "a", "parameters": few})
    assert bare.json() == server.answer("/invocations", {"text": "a"}, **few)


def test_a_window_is_lowered_to_the_limit_with_its_stride(serve):
    server = start(serve, FIXTURES / "bert-qa", "question-answering")
    asked = {"question": "a", "context": LONG}
    response = server.post("/invocations", {"inputs": asked, "parameters": {"max_seq_len": 384}})
    assert "lowered to the limit of 50" in response.headers[NOTICES]
    assert response.json() == server.answer("/invocations", asked, max_seq_len=50)


def test_features_as_numpy(serve):
    server = start(serve, BERT, "feature-extraction")

    def ask(inputs):
        return server.send(json.dumps({"inputs": inputs}), "application/json", "application/x-npy")

    for inputs in "a tea", ["a", "a"]:
        array = numpy.load(io.BytesIO(ask(inputs).content))
        assert array.tolist() == server.answer("/invocations", inputs)
    assert "one length" in refusal(ask(["a", "a a"]), 400)


def test_every_answer_has_a_form_in_text_and_in_lines(serve):
    def ask(server, inputs, accept):
        return server.send(json.dumps({"inputs": inputs}), "application/json", accept).text

    server = start(serve, BERT, "feature-extraction")
    features = server.answer("/invocations", "a")
    assert json.loads(ask(server, "a", "text/plain")) == features
    assert (
        json.loads(next(csv.DictReader(ask(server, "a", "text/csv").splitlines()))["output"])
        == features
    )
    body = {"input": ["a", "b"]}
    assert server.post("/invocations", body).json() == server.post("/v1/embeddings", body).json()
    server = start(serve, BERT, "sentence-embeddings")
    vectors = server.answer("/invocations", ["a", "b"])
    assert json.loads(ask(server, ["a", "b"], "application/jsonlines")) == vectors

    case = BY_ID["bert-qa question-answering one"]
    server, asked = start(serve, *served_as(case)), case["request"]["inputs"]
    assert ask(server, asked, "text/plain") == case["response"]["answer"]
    twice = asked | {"question": [asked["question"]] * 2}
    for inputs in [[asked] * 2, twice, twice | {"context": [asked["context"]] * 2}]:
        lines = ask(server, inputs, "application/jsonlines").splitlines()
        assert list(map(json.loads, lines)) == [near(case["response"])] * 2
    # This pipeline passes over names that it does not know.
    response = server.post("/invocations", {"inputs": asked, "parameters": {"top_kk": 2}})
    assert response.json() == near(case["response"]) and "`top_k`" in response.headers[NOTICES]


@pytest.mark.parametrize(
    ("file", "changes", "flags", "why"),
    [
        ("config.json", {"model_type": None, "architectures": ["BertModel"]}, [], None),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, [], None),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, ["--trust-remote-code"], "code"),
        ("tokenizer_config.json", {"tokenizer_class": "BertweetTokenizer"}, [], "Bertweet"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, [], "median"),
    ],
)
def test_what_only_transformers_has_goes_to_the_fallback(tmp_path, file, changes, flags, why):
    folder = shutil.copytree(BERT, tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    flags = ["--model", folder, "--task", "sentence-embeddings", *flags]
    result = plimsoll("check", "--json", *flags, **STAND_IN)
    serving = json.loads(result.stdout)["serving"]
    assert (result.returncode, serving["mode"]) == (0, "fallback" if why else "native")
    assert (why or "engine") in serving["summary"]


def test_check_judges_a_fallbacks_task_and_a_misplaced_handler(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "inference.py").write_text("def model_fn(folder): pass")
    result = plimsoll("check", "--model", folder, "--task", "image-classification")
    assert result.returncode == 1 and "does not suit LlamaForCausalLM" in result.stdout
    assert "inference.py defines model_fn, but is not run" in result.stdout


def test_a_chat_template_takes_more_variables(serve, tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} {{ enable_thinking }}")
    server, body = serve("--model", folder), {"messages": [{"role": "user", "content": "a"}]}

    def render(**variables):
        return server.post("/chat_tokenize", body | {"chat_template_kwargs": variables})

    assert render(enable_thinking=False, messages=[]).json()["templated_text"] == "a False"
    assert "1024 bytes" in refusal(render(long="a" * 1024), 422)
