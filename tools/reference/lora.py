"""Give the tiny checkpoints LoRA adapters, and record what PEFT computes with each, unmerged.

Every trainable tensor gets noise, since B starts at zero and an untouched adapter passes any test.
Each major version of transformers records the adapters of the checkpoints that it saved.

Usage: python tools/reference/lora.py [NAME ...]
"""

import json
import os
import random
import shutil
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
import transformers
from layouts import Json
from recording import MAJOR, ROOT, rounded, write
from tiny import scored

FIXTURES = ROOT / "tests/fixtures"
OUT = FIXTURES / "adapters"
TEXTS = ["The tea is hot.", "Cows give milk, and hens lay eggs every day."]
NEW_TOKENS = 8
CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass
class Case:
    base: str
    task: str
    options: Json = field(default_factory=dict)
    added_tokens: int = 0
    labels: int | None = None


def causal(base: str, added_tokens: int = 0, **options: Any) -> Case:
    return Case(base, "CAUSAL_LM", options, added_tokens)


def seq2seq(base: str, added_tokens: int = 0, **options: Any) -> Case:
    return Case(base, "SEQ_2_SEQ_LM", options, added_tokens)


ALL: dict[str, Any] = {"target_modules": "all-linear"}
TABLES = ["embed_tokens", "lm_head"]
PATTERNS: dict[str, Any] = {
    "rank_pattern": {"layers.1.self_attn.v_proj": 1, "up_proj|v_proj": 5},
    "alpha_pattern": {"down_proj": 3, "proj": 99},
}
ENCODER = {"target_modules": ["query", "value", "dense"]}
# Those whose names end in -5 are recorded by transformers 5.
CASES = {
    "llama": causal("tiny/llama-3"),
    "llama-all": causal("tiny/llama-3", **ALL, r=3, use_rslora=True, **PATTERNS),
    "llama-dora": causal("tiny/llama-3", **ALL, use_dora=True),
    "llama-embeddings": causal("tiny/llama-3", target_modules=["embed_tokens"], use_dora=True),
    "llama-head": causal("tiny/llama-3", target_modules=["lm_head", "k_proj"]),
    "llama-saved": causal("tiny/llama-3", modules_to_save=["embed_tokens", "norm"]),
    "llama-resized": causal("tiny/llama-3", 3),
    "llama-resized-saved": causal("tiny/llama-3", 3, modules_to_save=TABLES),
    "llama-tokens": causal("tiny/llama-3", trainable_token_indices=[40, 7, 22]),
    "qwen2-biases": causal("tiny/qwen2", lora_bias=True, bias="lora_only"),
    "qwen2-lora-bias": causal("tiny/qwen2", lora_bias=True),
    "falcon": causal("tiny/falcon-40b", **ALL),
    "gpt2": causal("tiny/gpt2", **ALL, use_dora=True, bias="all", fan_in_fan_out=True),
    "gpt2-linear": causal("tiny/gpt2", **ALL, fan_in_fan_out=True),
    "gemma-3": causal("tiny/gemma-3", **ALL),
    "phi-3": causal("tiny/phi-3", **ALL),
    "gpt-neox": causal("tiny/gpt-neox", **ALL),
    "mixtral": causal("tiny/mixtral", **ALL),
    "qwen3-moe": causal("tiny/qwen3-moe", target_modules=["q_proj", "o_proj", "gate"]),
    "t5": seq2seq("tiny/t5-flan"),
    "t5-all": seq2seq("tiny/t5-flan", **ALL),
    "bart": seq2seq("tiny/bart", **ALL),
    "bart-resized": seq2seq("tiny/bart", 2, target_modules=["q_proj", "fc1"]),
    "bert-features": Case("tasks/bert", "FEATURE_EXTRACTION", ENCODER),
    "bert-labels": Case("tasks/bert-ranker", "SEQ_CLS", labels=3),
    "bert-ranker": Case("tasks/bert-ranker", "SEQ_CLS", ENCODER),
    "roberta-labels": Case("tasks/roberta", "SEQ_CLS", labels=4),
    "roberta-entities": Case("tasks/roberta", "TOKEN_CLS", labels=3),
    "llama-tied-5": causal("tiny-5/llama-3", target_modules=TABLES[:1], ensure_weight_tying=True),
    "llama-tied-saved-5": causal(
        "tiny-5/llama-3", modules_to_save=TABLES[:1], ensure_weight_tying=True
    ),
    "qwen3-tokens-5": causal(
        "tiny-5/qwen3", trainable_token_indices={"embed_tokens": [9, 50], "lm_head": [11]}
    ),
    "t5-embeddings-5": seq2seq("tiny-5/t5-flan", target_modules=["embed_tokens", "o"]),
    "gemma-3-images-5": causal("tiny-5/gemma-3-images", target_modules=".*language.*_proj"),
    "qwen3.5-5": causal("tiny-5/qwen3.5-moe", target_modules=".*attn.*proj.*"),
    "t5-resized-5": seq2seq("tiny-5/t5-flan", 2),
    "mbart-embeddings-5": seq2seq("tiny-5/mbart", target_modules=["embed_tokens"]),
}


def load_base(case: Case) -> Any:
    options: Json = (
        {"num_labels": case.labels, "ignore_mismatched_sizes": True} if case.labels else {}
    )
    options |= {"experts_implementation": "eager"} if MAJOR == 5 else {}
    auto = getattr(transformers, CLASSES[case.task])
    model = auto.from_pretrained(FIXTURES / case.base, torch_dtype=torch.float32, **options)
    if case.added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + case.added_tokens)
    return model


def answer(model: Any, tokenizer: Any, task: str, text: str) -> Any:
    """What /invocations should give for a text, in brief."""
    ids = tokenizer(text, return_tensors="pt").input_ids
    if task == "SEQ_CLS":
        logits = model(input_ids=ids).logits[0]
        return rounded(logits.softmax(-1) if len(logits) > 1 else logits.sigmoid())
    if task == "TOKEN_CLS":
        return rounded(model(input_ids=ids).logits[0, 1:-1].softmax(-1).max(-1).values)
    if task == "FEATURE_EXTRACTION":
        return rounded(model(input_ids=ids).last_hidden_state[0, -1])
    options = {"max_new_tokens": NEW_TOKENS, "num_beams": 1, "do_sample": False, "use_cache": False}
    tokens = model.generate(input_ids=ids, **options)[0]
    new = tokens[1:] if task == "SEQ_2_SEQ_LM" else tokens[ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def record(name: str) -> None:
    case, folder = CASES[name], OUT / name
    rng = random.Random(name)
    torch.manual_seed(rng.getrandbits(32))
    shutil.rmtree(folder, ignore_errors=True)
    config = peft.LoraConfig(task_type=case.task, **{"r": 2, "lora_alpha": 3} | case.options)
    model = peft.get_peft_model(load_base(case), config)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    path = folder / "adapter_config.json"
    base = os.path.relpath(FIXTURES / case.base, folder)
    saved = json.loads(path.read_text()) | {"base_model_name_or_path": base}
    path.write_text(json.dumps(saved) + "\n")

    model = peft.PeftModel.from_pretrained(load_base(case), folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / case.base)
    answers = [{"inputs": it, "answer": answer(model, tokenizer, case.task, it)} for it in TEXTS]
    scores = [scored(model, random.Random(name), 17, 33)] if case.task.endswith("LM") else []
    plain = load_base(case).eval()
    if scores:
        before = scored(plain, random.Random(name), 17, 33)["logprobs"]
        assert max(abs(a - b) for a, b in zip(before, scores[0]["logprobs"], strict=True)) > 0.05
    else:
        assert answer(plain, tokenizer, case.task, TEXTS[0]) != answers[0]["answer"]
    write(folder / "expected.json", {"scored": scores, "generated": [], "answers": answers})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with torch.no_grad():
        for case_name in sys.argv[1:] or CASES:
            if case_name.endswith("-5") == (MAJOR == 5):
                record(case_name)
