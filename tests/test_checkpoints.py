"""Checkpoints as trainers leave them: nothing that changes an answer is passed over, and `check`
passes exactly those that `serve` can answer from."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from conftest import ROOT, TINY, Server, plimsoll, wait_for
from packing import (
    POINTER,
    WEIGHTS,
    answer,
    copy_model,
    edit,
    failure,
    hub,
    safetensors,
    take_tensors,
    tar,
    write,
)

FIXTURES = ROOT / "tests/fixtures"
CONFIG, GENERATION = "config.json", "generation_config.json"
ADAPTER = {"adapter_config.json": json.dumps({"base_model_name_or_path": "some/base"})}
TOOLKIT = ["--task", "text-generation"]
BODIES = {
    "question-answering": {"inputs": {"question": "the", "context": "the a"}},
    "sentence-similarity": {"inputs": {"source_sentence": "a", "sentences": ["a"]}},
    "sentence-ranking": {"inputs": [["a", "the"]]},
}


def keys(file, **changes):
    return lambda folder: edit(folder / file, **changes)


def files(contents):
    return lambda folder: write(folder, contents)


def without(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def tensors(change):
    return lambda folder: write(folder, {WEIGHTS: safetensors(change(take_tensors(folder)))})


def prefixed(prefix):
    return tensors(lambda all: {prefix + name: tensor for name, tensor in all.items()})


def also(name, *shape):
    return tensors(lambda all: all | {name: np.ones(shape, np.float32)})


def made(folder, fixture, *changes):
    copy_model(folder, FIXTURES / fixture)
    for change in changes:
        change(folder)
    return folder


LLAMA, GPT2, BART, BERT = "tiny/llama-3", "tiny/gpt2", "tiny/bart", "tasks/bert-ranker"
NAMED_FOR_MASKS = keys(CONFIG, architectures=["BertForMaskedLM"])
# A fixture, what is done to it, flags, and a word of the refusal, or None if it must be served.
VARIANTS = [
    (LLAMA, [files(ADAPTER)], ["--fallback", "always"], "peft_type"),
    (LLAMA, [also("model.layers.0.mlp.up_proj.lora_A.default.weight", 2, 30)], [], "lora_A"),
    (LLAMA, [prefixed("policy.net.")], [], "prefix `policy.net.`"),
    (LLAMA, [keys(CONFIG, transformers_weights="other.safetensors")], [], "other.safetensors"),
    (LLAMA, [keys(CONFIG, num_hidden_layers=3)], [], "layers.2"),
    (LLAMA, [keys(CONFIG, is_causal=False)], [], "is_causal"),
    (LLAMA, [keys(CONFIG, model_type="olmo3")], [], "olmo3"),
    (LLAMA, [keys(CONFIG, auto_map={"AutoModelForCausalLM": "a.B"})], [], None),
    (
        LLAMA,
        [keys(CONFIG, auto_map={"AutoModelForCausalLM": "a.B"})],
        ["--trust-remote-code"],
        "code",
    ),
    (LLAMA, [files({WEIGHTS: POINTER})], [], "Git LFS"),
    (LLAMA, [lambda folder: os.truncate(folder / WEIGHTS, 9000)], [], "truncated"),
    (LLAMA, [without("tokenizer.json")], [], "tokenizer"),
    (LLAMA, [files({GENERATION: "[]"})], [], GENERATION),
    (LLAMA, [keys(GENERATION, eos_token_id="</s>")], [], "eos_token_id"),
    (LLAMA, [keys(GENERATION, eos_token_id=list(range(99)))], [], "end tokens"),
    (LLAMA, [keys(GENERATION, guidance_scale=3)], TOOLKIT, "guidance_scale"),
    (LLAMA, [keys(GENERATION, guidance_scale=3)], ["--compat", "tgi"], None),
    (LLAMA, [keys(GENERATION, penalty_alpha=0.6, top_k=4)], TOOLKIT, "penalty_alpha"),
    (LLAMA, [keys(GENERATION, num_beams="4")], TOOLKIT, "num_beams"),
    (LLAMA, [keys(GENERATION, num_return_sequences=2)], TOOLKIT, "num_return_sequences"),
    (LLAMA, [], ["--task", "summarization"], None),
    (LLAMA, [], ["--edge-memory", "1KiB"], "--edge-memory"),
    (GPT2, [keys(CONFIG, eos_token_id=50256, bos_token_id=50256)], [], None),
    (GPT2, [files({GENERATION: '{"eos_token_id": [-1, 50256]}'})], TOOLKIT, None),
    (BART, [keys(GENERATION, decoder_start_token_id=500)], [], "500"),
    (BART, [keys(GENERATION, forced_eos_token_id=[5, 6])], [], "several last tokens"),
    (BART, [also("final_logits_bias", 1, 7)], [], "final_logits_bias"),
    (BERT, [NAMED_FOR_MASKS], ["--task", "text-classification"], None),
    (BERT, [NAMED_FOR_MASKS], [], "lacks the head"),
    (BERT, [], ["--task", "question-answering"], "ForQuestionAnswering"),
    (BERT, [], ["--parameters", '{"function_to_apply": "tanh"}'], "function_to_apply"),
]


def served(flags, task):
    """None if a server becomes ready and answers, and else its last words."""
    with Server(*flags, "--threads", 1, PLIMSOLL_PYTHON="/nowhere") as server:

        def is_settled():
            return server.process.poll() is not None or "ready on" in server.log

        wait_for(is_settled, 120)
        if server.process.poll() is not None:
            return server.log.splitlines()[-1]
        server.listening()
        body = BODIES.get(task, {"inputs": "a"})
        if task == "fill-mask":
            body = {"inputs": "a [MASK] <mask>"}
        try:
            response = server.post("/invocations", body)
        except requests.ConnectionError as error:
            return str(error)
        return None if response.status_code == 200 else response.text


def verdicts(case):
    """What `check` and `serve` each hold against a model, and the word that they must."""
    folder, flags, word = case
    flags = ["--model", folder, "--max-batch-size", 4, *flags]
    result = plimsoll("check", "--json", *flags, PLIMSOLL_PYTHON="/nowhere")
    report = json.loads(result.stdout)
    assert report["ok"] == (result.returncode == 0)
    problems = " ".join(f"{it['message']}; {it['fix']}" for it in report["problems"]) or None
    task = (report["served_as"] or "").rpartition(" ")[2]
    return case, problems, served(flags, task), word


def test_check_passes_exactly_what_serve_answers_from(tmp_path):
    sets = [path for path in FIXTURES.iterdir() if path.name.startswith(("tiny", "tasks"))]
    cases = [(config.parent, [], None) for it in sets for config in it.glob("*/config.json")]
    assert len(cases) > 75
    cases += [(folder, [], "") for folder in (FIXTURES / "configs").iterdir()]
    for index, (fixture, changes, flags, word) in enumerate(VARIANTS):
        cases.append((made(tmp_path / str(index), fixture, *changes), flags, word))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(verdicts, cases))

    def is_right(refusal, word):
        return refusal is None if word is None else refusal is not None and word in refusal

    wrong = [it for it in results if not (is_right(it[1], it[3]) and is_right(it[2], it[3]))]
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    "change",
    [
        prefixed("_orig_mod."),
        prefixed("module._orig_mod."),
        prefixed("base_model."),
        prefixed("base_model.model."),
        keys(CONFIG, architectures=["FSDPLlamaForCausalLM"]),
        keys(GENERATION, begin_suppress_tokens=[50256], bad_words_ids=[[4, 50256]]),
        # transformers reads neither of these.
        keys(GENERATION, presence_penalty=2, stop=["a", "b", "c"], return_full_text=False),
        lambda folder: (
            (folder / WEIGHTS).rename(folder / "own.safetensors"),
            edit(folder / CONFIG, transformers_weights="own.safetensors"),
        ),
    ],
)
def test_what_changes_nothing_gives_the_same_answer(tmp_path, change):
    assert answer(made(tmp_path / "model", LLAMA, change), *TOOLKIT) == answer(TINY, *TOOLKIT)


def test_what_nothing_uses_is_named(tmp_path, serve):
    changes = [keys(CONFIG, mine=1), keys(GENERATION, yours=1), also("v_head.weight", 1, 30)]
    folder = made(tmp_path / "model", LLAMA, *changes, also("model.rotary_emb.inv_freq", 9))
    expected = [
        "nothing uses `mine` in config.json",
        "nothing uses `yours` in generation_config.json",
        "nothing uses `v_head.weight` in the weights",
    ]
    report = json.loads(plimsoll("check", "--json", "--model", tar(folder)).stdout)
    assert report["ok"] and [note["message"] for note in report["notes"]] == expected
    log = serve("--model", folder).log
    assert all(sentence in log for sentence in expected), log


def test_barts_first_checkpoints_force_their_start_token(tmp_path):
    def answer_with(name, **changes):
        return answer(made(tmp_path / name, BART, without(GENERATION), keys(CONFIG, **changes)))

    old = answer_with("old", force_bos_token_to_be_generated=True)
    assert old == answer_with("new", forced_bos_token_id=3) != answer_with("neither")


def test_a_decoder_starts_from_the_generation_files_own_token(tmp_path):
    def answer_with(name, **ids):
        return answer(made(tmp_path / name, "tiny/t5", files({GENERATION: json.dumps(ids)})))

    from_bos = answer_with("bos", bos_token_id=7)
    assert from_bos == answer_with("start", decoder_start_token_id=7) != answer_with("neither")


def test_a_head_that_is_saved_apart_is_planned_and_served_from_anywhere(tmp_path):
    folder = made(tmp_path / "model", "tiny-5/llama-head-apart")

    def plan(model, **variables):
        result = plimsoll("plan", "--json", "--model", model, "--memory", "1GiB", **variables)
        return json.loads(result.stdout)

    with hub(folder) as variables:
        assert plan("owner/model", **variables) == plan(folder) == plan(tar(folder))
        assert not list(variables["HF_HUB_CACHE"].rglob(WEIGHTS))
        assert answer("owner/model", **variables) == answer(folder)
    packed = tmp_path / "packed.tar.gz"
    assert plimsoll("pack", "--model", folder, "-o", packed).returncode == 0
    assert answer(packed) == answer(folder)
    apart = plan(folder)
    edit(folder / CONFIG, transformers_version="4.51.3", rope_theta=70.0)
    assert plan(folder) != apart


def test_a_t5_that_peft_merged_answers_from_its_own_tables(tmp_path):
    merged = FIXTURES / "tiny-5/t5-merged"
    tied = made(tmp_path / "model", "tiny-5/t5-merged", keys(CONFIG, tie_word_embeddings=True))
    assert answer(merged) == answer(tied)


def test_a_plans_page_is_never_written_over_a_model(tmp_path):
    folder = made(tmp_path / "model", LLAMA)
    assert "no page" in failure(plimsoll("plan", "--model", folder, "--html", folder / WEIGHTS), 2)
    assert (folder / WEIGHTS).read_bytes() == (TINY / WEIGHTS).read_bytes()
