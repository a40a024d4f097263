"""Build and record tiny checkpoints of the newer encoders, and of decoders that embed or rank.

Run it under each version of transformers. Usage: python tools/reference/retrieval_models.py
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sentence_transformers as sentences
import torch
import transformers
from layouts import Json
from pipelines import begin, case, pipeline, save, tokenizer_of
from recording import MAJOR, write
from task_models import labelled
from tokenizer_cases import BYTES, T5, WORDS

TEXTS = [
    "The ship is loaded to the line.",
    "tea",
    "  Où est   le ``port'', 12,5 km?\n",
    "A pilot climbs a ladder and speaks with the captain. The water is deep enough until noon.",
]
LONG = " ".join(TEXTS * 4)
SIZES: Json = labelled("O", "B-PER") | {
    "hidden_size": 16,
    "intermediate_size": 23,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 128,
}
DECODER: Json = SIZES | {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
TASKS = {
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "MaskedLM": "fill-mask",
}
ALL = list(TASKS)
RELATIVE: Json = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "pooler_hidden_size": 16,
}
V3: Json = RELATIVE | {
    "position_buckets": 8,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
V2: Json = RELATIVE | {"max_relative_positions": 9, "conv_kernel_size": 3, "type_vocab_size": 2}
PIECES = {"spm.model": "unigram.model"}
WORD_PIECE: Json = {"tokenizer_class": "BertTokenizer"}
WITHOUT_TYPES: Json = WORD_PIECE | {"model_input_names": ["input_ids", "attention_mask"]}
MODERN: Json = {"local_attention": 6, "global_attn_every_n_layers": 2, "reference_compile": False}
BYTE_LEVEL: Json = {"tokenizer_class": "Qwen2Tokenizer"}
CHAT = "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}\n{% endfor %}So: "

# Each has its version, name, type, keys, heads, vocabulary and the settings of its tokenizer.
ENCODERS: list[tuple[int, str, str, Json, list[str], dict[str, str], Json]] = [
    (
        4,
        "modernbert",
        "modernbert",
        MODERN | {"classifier_pooling": "mean"},
        ALL,
        WORDS,
        WITHOUT_TYPES,
    ),
    (
        5,
        "modernbert",
        "modernbert",
        MODERN | {"attention_bias": True, "norm_bias": True},
        ALL,
        WORDS,
        WITHOUT_TYPES,
    ),
    (4, "deberta-v3", "deberta-v2", V3, ALL, PIECES, {}),
    (5, "deberta-v3", "deberta-v2", V3 | {"legacy": False}, ALL, PIECES, {}),
    (4, "deberta-v2", "deberta-v2", V2, ALL, PIECES, {"do_lower_case": True}),
    (4, "electra", "electra", {"embedding_size": 10}, ALL, WORDS, {}),
    (4, "albert", "albert", {"embedding_size": 10}, ALL, T5, {}),
    (
        5,
        "albert",
        "albert",
        {"num_hidden_groups": 2, "inner_group_num": 2, "embedding_size": 10},
        ALL,
        T5,
        {"cls_token": "<pad>", "sep_token": "</s>"},
    ),
    (5, "nomic", "nomic_bert", {}, [*ALL[:2], ALL[3]], WORDS, WORD_PIECE),
    (5, "gte", "gte", {"type_vocab_size": 2}, [*ALL[:2], ALL[3]], WORDS, WORD_PIECE),
    (4, "qwen3-heads", "qwen3", DECODER, ALL[:2], BYTES, BYTE_LEVEL),
    (4, "qwen3-qa", "qwen3", DECODER, ALL[2:3], BYTES, BYTE_LEVEL),
    (5, "llama-heads", "llama", DECODER, ALL[:1], BYTES, BYTE_LEVEL),
]


def build(folder: Path, model_type: str, keys: Json, classes: list[str]) -> None:
    tokenizer = tokenizer_of(folder, model_type)
    roles = ["pad", "bos", "eos"] + ["cls", "sep"] * (model_type == "modernbert")
    tokens = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in roles}
    keys = SIZES | tokens | keys | {"vocab_size": max(tokenizer.get_vocab().values()) + 1}
    save(folder, transformers.AutoConfig.for_model(model_type, **keys), classes)


def heads(folder: Path, names: list[str]) -> Iterator[Json]:
    task = "feature-extraction"
    if len(names) > 1:
        yield case(task, TEXTS[0], pipeline(task, folder)(TEXTS[0]))
    # Version 5 has no pipeline for questions.
    for task in (TASKS[name] for name in names if MAJOR == 4 or name != "QuestionAnswering"):
        answer = pipeline(task, folder)
        if task == "text-classification":
            for text in [*TEXTS, {"text": TEXTS[0], "text_pair": TEXTS[1]}]:
                yield case(task, text, answer(text, top_k=None), top_k=None)
        elif task == "token-classification":
            yield case(task, TEXTS[0], answer(TEXTS[0], ignore_labels=[]), ignore_labels=[])
        elif task == "question-answering":
            inputs = {"question": "Who speaks?", "context": TEXTS[3]}
            yield case(
                task,
                inputs,
                answer(**inputs, max_seq_len=128, doc_stride=8),
                max_seq_len=128,
                doc_stride=8,
            )
        else:
            text = f"The {answer.tokenizer.mask_token} is loaded."
            yield case(task, text, answer(text, top_k=3), top_k=3)


def resave(model: Any, folder: Path) -> None:
    """Leaves the folder as sentence-transformers saves it, with no card and the same weights."""
    weights = (folder / "model.safetensors").read_bytes()
    shutil.rmtree(folder)
    model.save_pretrained(str(folder), create_model_card=False)
    (folder / "model.safetensors").write_bytes(weights)


def embedder(name: str, model_type: str, keys: Json, pooling: str, **tokenizer: Any) -> None:
    folder = begin(name, BYTES, **BYTE_LEVEL, model_max_length=64, **tokenizer)
    build(folder, model_type, keys, ["AutoModel"])
    modules = sentences.models if MAJOR == 4 else sentences.sentence_transformer.modules
    layers = [
        modules.Transformer(str(folder)),
        modules.Pooling(16, pooling, include_prompt=pooling != "mean"),
        *([modules.Dense(16, 12, bias=False)] if pooling == "mean" else []),
        modules.Normalize(),
    ]
    prompts = {"query": "Find this: ", "passage": "A text: "}
    resave(sentences.SentenceTransformer(modules=layers, prompts=prompts), folder)
    model = sentences.SentenceTransformer(str(folder))
    cases = [
        case("sentence-embeddings", text, {"embeddings": model.encode(text, **it)}, **it)
        for text in [*TEXTS, LONG]
        for it in [{}, {"prompt_name": "query"}, {"prompt": "Say "}]
    ]
    write(folder / "recorded.json", {"cases": cases})


def ranker(name: str, is_saved: bool) -> None:
    folder = begin(name, BYTES, **BYTE_LEVEL, model_max_length=96, chat_template=CHAT)
    tokenizer = tokenizer_of(folder, "qwen3")
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    build(folder, "qwen3", DECODER, ["AutoModelForCausalLM"])
    if is_saved:
        prompt = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
        resave(sentences.CrossEncoder(str(folder), **prompt), folder)
    model = sentences.CrossEncoder(str(folder))
    pairs = [[TEXTS[0], text] for text in [*TEXTS, LONG]]
    cases = [case("sentence-ranking", it, {"scores": model.predict(it)}) for it in pairs]
    write(folder / "recorded.json", {"cases": cases})


def splade() -> None:
    folder = begin("splade", WORDS, model_max_length=64)
    build(folder, "bert", {}, ["AutoModelForMaskedLM"])
    resave(sentences.SparseEncoder(str(folder)), folder)
    model = sentences.SparseEncoder(str(folder))
    cases = []
    for text in [TEXTS[1], LONG]:
        weights = model.encode(text, convert_to_sparse_tensor=False).tolist()
        found = [{"index": at, "value": value} for at, value in enumerate(weights) if value]
        cases.append(case("sparse-embeddings", text, {"embeddings": found}))
    write(folder / "recorded.json", {"cases": cases})


def main() -> None:
    for major, name, model_type, keys, names, files, tokenizer in ENCODERS:
        if major == MAJOR:
            folder = begin(name, files, model_max_length=128, **tokenizer)
            build(folder, model_type, keys, [f"AutoModelFor{name}" for name in names])
            write(folder / "recorded.json", {"cases": list(heads(folder, names))})
    embedder("qwen3-embedder", "qwen3", DECODER, "lasttoken", chat_template=CHAT)
    if MAJOR == 4:
        return
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    gemma = {"use_bidirectional_attention": True, "sliding_window": 6, "layer_types": kinds}
    embedder("embedding-gemma", "gemma3_text", DECODER | gemma, "mean")
    ranker("qwen3-ranker", is_saved=True)
    ranker("qwen3-bare-ranker", is_saved=False)
    splade()


if __name__ == "__main__":
    with torch.no_grad():
        main()
