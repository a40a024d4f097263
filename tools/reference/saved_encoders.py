"""Every encoder family and head, and sentence-transformers' layouts, as the libraries save them.

`task_models.py` runs this. Each version of transformers has a folder of its own, which holds the
checkpoints and, in cases.jsonl, what that version answers from them.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import record
import torch
import transformers
from recording import MAJOR, ROOT
from sentence_transformers import CrossEncoder, SentenceTransformer, models

Json = dict[str, Any]
# A task and a request for it.
Case = tuple[str, Json]

OUT = ROOT / f"crates/tasks/tests/fixtures/{MAJOR}"
VOCABULARIES = ROOT / "crates/store/tests/fixtures/tokenizers"
WORDS = {"vocab.txt": "vocab.txt"}
BYTES = {"vocab.json": "vocab.json", "merges.txt": "merges.txt"}
PIECES = {"sentencepiece.bpe.model": "fairseq.model"}
WIDTH = 6
LONGEST = 32
SIZES: Json = {
    "hidden_size": WIDTH,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": LONGEST + 2,
}
USUAL: Json = SIZES | {"intermediate_size": 7}
FAIRSEQ: Json = USUAL | {"type_vocab_size": 1}
BART: Json = {
    "d_model": WIDTH,
    "max_position_embeddings": LONGEST,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 7}.items()
    },
}
FAMILIES = {
    "bert": (WORDS, USUAL),
    "distilbert": (WORDS, SIZES | {"hidden_dim": 7}),
    "roberta": (BYTES, FAIRSEQ),
    "xlm-roberta": (PIECES, FAIRSEQ),
    "camembert": (PIECES, FAIRSEQ),
    "mpnet": (WORDS, USUAL),
    "bart": (BYTES, BART),
}
NLI = ["entailment", "neutral", "contradiction"]
TAGS = ["O", "B-PER", "I-PER"]

TEXT = " The Work is owned, by Zoë. "
LONG = "You may reproduce and distribute copies of the Work or Derivative Works in any medium. " * 2
PAIR = {"text": "the Work", "text_pair": "any Source"}
CLASSES: list[Case] = [
    ("text-classification", {"inputs": [{"text": TEXT}, PAIR], "parameters": {"top_k": None}}),
    ("zero-shot-classification", {"inputs": TEXT, "parameters": {"candidate_labels": "a, the"}}),
]
VECTORS: list[Case] = [("sentence-embeddings", {"inputs": [TEXT, LONG, ""]})]
SCORES: list[Case] = [("sentence-ranking", {"inputs": [[TEXT, " of you"], [LONG, TEXT]]})]
RANKS: list[Case] = [("sentence-ranking", {"inputs": {"query": "the", "texts": [TEXT, LONG]}})]
FEATURES: list[Case] = [("feature-extraction", {"inputs": "The Work"})]


def randomize(module: Any) -> Any:
    for parameter in module.parameters():
        parameter.normal_(std=0.7)
    return module


def tokenizer_of(family: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for file, source in FAMILIES[family][0].items():
            shutil.copy(VOCABULARIES / source, Path(folder, file))
        transformers.AutoConfig.for_model(family).save_pretrained(folder)
        cased = {"do_lower_case": False} if family == "bert" else {}
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, model_max_length=LONGEST, **cased
        )
        tokenizer.save_pretrained(OUT / family)
    return transformers.AutoTokenizer.from_pretrained(OUT / family)


def save(name: str, family: str, head: str, labels: list[Any] | None = None, **keys: Any) -> str:
    tokenizer = tokenizer_of(family)
    torch.manual_seed(sum(name.encode()))
    if labels:
        keys["id2label"] = dict(enumerate(labels))
        keys["label2id"] = {label: index for index, label in enumerate(labels)}
    size = max(tokenizer.get_vocab().values()) + 1
    config = transformers.AutoConfig.for_model(
        family, vocab_size=size, **FAMILIES[family][1], **keys
    )
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    randomize(model).save_pretrained(OUT / name)
    tokenizer.save_pretrained(OUT / name)
    return name


def heads() -> Iterator[tuple[str, list[Case]]]:
    for family in FAMILIES:
        yield save(f"{family}-nli", family, "ForSequenceClassification", NLI), CLASSES
        if family == "bart":
            shutil.rmtree(OUT / family)
            continue
        yield save(family, family, ""), FEATURES + VECTORS
        tags = [
            ("token-classification", {"inputs": TEXT, "parameters": {"ignore_labels": []}}),
            ("token-classification", {"inputs": LONG, "parameters": windows()}),
        ]
        yield save(f"{family}-ner", family, "ForTokenClassification", TAGS), tags
        asked = {"question": "the?", "context": TEXT.strip()}
        answer = {"inputs": asked, "parameters": {"align_to_words": False}}
        yield save(f"{family}-qa", family, "ForQuestionAnswering"), [("question-answering", answer)]
        masked = {
            "inputs": f"The {tokenizer_of(family).mask_token} is.",
            "parameters": {"top_k": 2},
        }
        yield save(f"{family}-mlm", family, "ForMaskedLM"), [("fill-mask", masked)]
    for kind in ("regression", "multi_label_classification"):
        name = save(f"bert-{kind[:5]}", "bert", "ForSequenceClassification", NLI, problem_type=kind)
        yield name, CLASSES[:1]


def windows() -> Json:
    """The windows that a long text is read in when the request does not say."""
    return {"stride": (LONGEST - 2) // 2, "aggregation_strategy": "simple"}


def put(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def edit(path: Path, **keys: Any) -> None:
    put(path, json.loads(path.read_text()) | keys)


def embedder(name: str, first: Any, *rest: Any, **options: Any) -> str:
    torch.manual_seed(sum(name.encode()))
    model = SentenceTransformer(modules=[first, *map(randomize, rest)], device="cpu", **options)
    model.save(str(OUT / name), create_model_card=False)
    return name


def transformer(family: str, **options: Any) -> Any:
    return models.Transformer(str(OUT / family), **options)


def every_mode(but: str = "", **options: Any) -> Any:
    modes = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    flags = {f"pooling_mode_{mode}": mode != but for mode in modes.split()}
    return models.Pooling(WIDTH, **flags, **options)


def to_old_layout(folder: Path) -> None:
    """As versions before 2.0 saved a model, which no later one can."""
    inner = folder / "0_Transformer"
    inner.mkdir()
    for file in sorted(folder.iterdir()):
        if file.is_file() and file.name not in (
            "modules.json",
            "config_sentence_transformers.json",
        ):
            file.rename(inner / file.name.replace("sentence_bert", "sentence_distilbert"))
    first, *rest = json.loads((folder / "modules.json").read_text())
    put(folder / "modules.json", [first | {"path": inner.name}, *rest])
    put(folder / "config.json", {"__version__": "1.2.1"})


def embedders() -> Iterator[tuple[str, list[Case]]]:
    mean = models.Pooling(WIDTH)
    prompt = {"prompts": {"query": "the Work: "}, "default_prompt_name": "query"}
    activations = [torch.nn.GELU(), torch.nn.SiLU(), torch.nn.LeakyReLU(), torch.nn.Sigmoid()]
    layers = [
        models.Dense(6 * WIDTH, 5, bias=False, activation_function=torch.nn.Identity()),
        models.Dropout(),
        models.LayerNorm(5),
        *(models.Dense(5, 5, activation_function=it) for it in activations),
        models.Normalize(),
    ]
    short = transformer("roberta", max_seq_length=20)
    similar = {"inputs": {"source_sentence": TEXT, "sentences": [LONG, "of"]}}
    name = embedder("st-layers", short, every_mode(), *layers, **prompt)
    yield name, [*VECTORS, ("sentence-similarity", similar)]
    # In version 4, taking the maximum overwrites the skipped token that `cls` has just taken.
    pooling = every_mode(but="max_tokens" if MAJOR == 4 else "", include_prompt=False)
    yield embedder("st-no-prompt", short, pooling, **prompt), VECTORS
    yield embedder("st-lowercase", transformer("roberta", do_lower_case=True), mean), VECTORS

    cut = transformer("distilbert", max_seq_length=9)
    name = embedder("st-old-layout", cut, models.Pooling(WIDTH, "cls"), models.Dense(WIDTH, 4))
    to_old_layout(OUT / name)
    yield name, VECTORS

    name = embedder("st-tokenizer-args", transformer("bert", max_seq_length=20), mean)
    arguments = {"do_lower_case": True, "truncation_side": "left", "model_max_length": 12}
    edit(OUT / name / "sentence_bert_config.json", tokenizer_args=arguments)
    yield name, VECTORS + FEATURES
    if MAJOR == 5:
        residuals = [models.Dense(WIDTH, width, use_residual=True) for width in (WIDTH, 4)]
        yield embedder("st-residual", transformer("bert"), mean, *residuals), VECTORS
        first = transformer("bert", processing_kwargs={"text": {"max_length": 7}})
        reordered = models.Pooling(WIDTH, ["max", "cls"])
        name = embedder("st-truncated", first, reordered, models.Normalize(), truncate_dim=8)
        yield name, [*VECTORS, ("sentence-similarity", similar)]


def rankers() -> Iterator[tuple[str, list[Case]]]:
    one = save("roberta-ranker", "roberta", "ForSequenceClassification", ["LABEL_0"])
    yield one, SCORES
    prompt = {"prompts": {"query": "the "}, "default_prompt_name": "query"} if MAJOR == 5 else {}
    for name, base, options in [
        ("ce-identity", one, {"activation_fn": torch.nn.Identity()}),
        ("ce-tanh", one, {"activation_fn": torch.nn.Tanh(), "max_length": 20, **prompt}),
        ("ce-softmax", "bert-nli", {"activation_fn": torch.nn.Softmax(dim=1)}),
    ]:
        model = CrossEncoder(str(OUT / base), device="cpu", **options)
        model.save(str(OUT / name))
        (OUT / name / "README.md").unlink(missing_ok=True)
        yield name, SCORES + RANKS * (base == one)


def link_copies() -> None:
    """Tokenizers and weights recur, so each later copy becomes a link to the first."""
    firsts: dict[bytes, Path] = {}
    for file in sorted(path for path in OUT.rglob("*") if path.is_file()):
        first = firsts.setdefault(file.read_bytes(), file)
        if first != file and file.stat().st_size > 1000:
            file.unlink()
            file.symlink_to(os.path.relpath(first, file.parent))


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    lines = []
    for name, cases in [*heads(), *embedders(), *rankers()]:
        for task, request in cases:
            recorded = record.answer(record.load(str(OUT / name), task), request)
            if recorded["status"] != 200:
                raise SystemExit(f"{name} fails at {task}: {recorded['response']}")
            case = {"model": name, "task": task, "request": request}
            response = json.dumps(recorded["response"])
            case["response"] = json.loads(response, parse_float=lambda it: round(float(it), 6))
            lines.append(json.dumps(case, ensure_ascii=False) + "\n")
    link_copies()
    (OUT / "cases.jsonl").write_text("".join(lines), encoding="utf-8")
    print(OUT.relative_to(ROOT), len(lines), "cases")
