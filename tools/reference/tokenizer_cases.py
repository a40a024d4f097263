"""Record what AutoTokenizer does with tiny vocabularies and Hub models.

Usage: python tools/reference/tokenizer_cases.py [--new], with transformers 4 and then with 5

With --new, the vocabularies and the cases that are recorded already stay as they are.

Each class is recorded from files written here, and as save_pretrained leaves it. 5 also loads
what 4 saved, since it rebuilds a tokenizer whenever the model beside it is its own.
"""

import gzip
import json
import random
import shutil
import sys
import tempfile
import unicodedata
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import sentencepiece
import transformers
from huggingface_hub import hf_hub_download
from recording import MAJOR
from tokenizer_vocabularies import MARKED, train
from tokenizer_vocabularies import OUT as OUT

TRUNCATE_TO = 5
GAP = "<FILL_ME>"
CLEAN_UP_ANYWAY = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"

TEXTS = [
    "",
    " ",
    "The License, of the Work.",
    "  two  spaces   ",
    "line\n\n\ttab\r\n    indent 12345",
    "naïve ﬁ Ａ\u00a0e\u0301 日本 🙂",
    "nul\0 \ufffd Ã© \u200b▁x",
    "it 's , is n't it ? ' a ' .",
    "a</s>b <s> c <unk> d</s> e",
    "------- 1111111 .......",
    "<extra_id_0> or <extra_id_1>x <pad> <mask> y",
    "<|endoftext|> a <|im_start|>b <new> c<tool>d [PAD] <user>e<user>",
    "の\u3000<mask> " + unicodedata.normalize("NFD", MARKED),
    ">>fra<< of a >> b << [MASK] </s>",
]
# Its mark has no composed form, so it outlasts NFC.
LOOSE_MARK = "x\u0301x 11"
GAPS = [f"a = {GAP}\nb = 2", f"{GAP} the", f"the {GAP}", f" the <s>{GAP}the"]


@dataclass
class Case:
    name: str
    # Files to copy, by name: a fixture, or "OWNER/MODEL:FILE" from the Hub.
    copy: dict[str, str]
    # Files to write, by name: text, or JSON. A "model" that is text is that of such a source.
    write: dict[str, Any] = field(default_factory=dict)


def tiny(name: str, kind: str, files: dict[str, str], **config: Any) -> Case:
    if kind == "llama":
        # 5 does not assume it.
        config.setdefault("tokenizer_class", "LlamaTokenizer")
    return Case(name, files, {"config.json": {"model_type": kind}, "tokenizer_config.json": config})


def hub(model: str, *files: str, **config: Any) -> Case:
    copy = {file: f"{model}:{file}" for file in ("config.json", *files)}
    name = " ".join([model, *files, *config])
    return Case(name, copy, {"tokenizer_config.json": config} if config else {})


def with_files(case: Case, **files: Any) -> Case:
    case.write.update({f"{name}.json": content for name, content in files.items()})
    return case


def token(content: str, **flags: bool | str) -> dict[str, Any]:
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, **plain, **flags}


T5 = {"spiece.model": "unigram.model"}
LLAMA = {"tokenizer.model": "bpe.model"}
BYTES = {"vocab.json": "vocab.json", "merges.txt": "merges.txt"}
WORDS = {"vocab.txt": "vocab.txt"}
FAIRSEQ = {"sentencepiece.bpe.model": "fairseq.model"}
LLAMA_JSON = {"tokenizer.json": "llama.json"}
PADDED_JSON = {"tokenizer.json": "padded.json"}
MARKS = {"sentencepiece.bpe.model": "marks.model"}

# The cases that are also recorded as save_pretrained leaves them.
SAVED = [
    *["t5 few sentinels", "byt5", "llama", "llama no prefix", "llama companions", "code llama"],
    *["gemma", "mistral", "gpt2", "gpt2 prefix", "gpt-neox", "qwen2", "falcon", "bart prefix"],
    *["roberta", "bert added", "distilbert", "mpnet", "plain encoder", "xlm-roberta marks"],
    *["camembert", "mbart", "mbart-50", "pegasus", "marian", "marian separate"],
    *["opt first release", "gemma3 roles", "cohere prefix", "bloom prefix", "phi3 stated"],
    *["granite stated", "qwen3_5 stated", "m2m100"],
]
PUBLISHED = [
    "google/flan-t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "facebook/bart-large-cnn",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
SCRATCH = tempfile.TemporaryDirectory()
# The cases that are not recorded again, by name.
KEPT: dict[str, Any] = {}


def marian(name: str, source: str, **config: Any) -> Case:
    """Its vocabulary lacks some of the source's pieces, and numbers the rest anew."""
    model = sentencepiece.SentencePieceProcessor(str(OUT / source))
    pieces = sorted({model.id_to_piece(id) for id in range(3, len(model))} - {"▁of", "y"})
    case = tiny(name, "marian", {"source.spm": source, "target.spm": source}, **config)
    orders = {"vocab": pieces} | ({"target_vocab": pieces[::-1]} if config else {})
    for file, order in orders.items():
        vocabulary = ["</s>", "<unk>", ">>fra<<", *order, "<pad>"]
        case.write[f"{file}.json"] = {piece: id for id, piece in enumerate(vocabulary)}
    return case


def marian_of(model: str) -> Case:
    """With SentencePiece's full map of characters, and splits that tie in float32."""
    source = sentencepiece.SentencePieceProcessor(hf_hub_download(model, "spiece.model"))
    pieces = {piece for text in TEXTS for piece in source.encode(text, out_type=str)}
    vocabulary = dict.fromkeys(["</s>", "<unk>", *sorted(pieces), "<pad>"])
    files = dict.fromkeys(["source.spm", "target.spm"], f"{model}:spiece.model")
    case = tiny(f"{model} as marian", "marian", files)
    return with_files(case, vocab={piece: id for id, piece in enumerate(vocabulary)})


def of_class(name: str, kind: str, files: dict[str, str], prefix: str, **config: Any) -> Case:
    return tiny(name, kind, files, tokenizer_class=f"{prefix}Tokenizer", **config)


def m2m100(name: str, source: str, **config: Any) -> Case:
    """Its vocabulary lacks some of the source's pieces, and has others."""
    model = sentencepiece.SentencePieceProcessor(str(OUT / source))
    pieces = sorted({model.id_to_piece(id) for id in range(3, len(model))} - {"▁of", "y"})
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *pieces, *(f"▁new{n}" for n in range(60))]
    case = tiny(name, "m2m_100", {"sentencepiece.bpe.model": source}, **config)
    return with_files(case, vocab={piece: id for id, piece in enumerate(vocabulary)})


def joining(name: str, kind: str, **config: Any) -> Case:
    """Its merges join digits, and a letter to a mark, unless the class splits them first."""
    saved = json.loads((OUT / "padded.json").read_text())
    model = saved["model"]
    for pair in [["1", "1"], ["x", "Ì"]]:
        model["vocab"].setdefault("".join(pair), len(model["vocab"]))
        model["merges"].append(pair)
    step = saved["pre_tokenizer"] | {"add_prefix_space": False}
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [step]}
    return with_files(tiny(name, kind, {}, **config), tokenizer=saved)


def families() -> list[Case]:
    """Each model type with no class, and with the one that its published checkpoints state."""
    pieces = {
        **dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "Gemma"),
        **dict.fromkeys(["phi3", "mixtral"], "Llama"),
    }
    byte_level = {
        **dict.fromkeys(["gptj", "gpt_bigcode", "starcoder2", "opt", "olmo2"], "GPT2"),
        **dict.fromkeys(["granite", "granitemoe"], "GPT2"),
        **dict.fromkeys(["gpt_neox", "mpt"], "GPTNeoX"),
        **dict.fromkeys(["gpt_oss", "smollm3"], "PreTrained"),
        **dict.fromkeys(["qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_text"], "Qwen2"),
        **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], "Qwen2"),
        **{"phi": "CodeGen", "cohere": "Cohere", "bloom": "Bloom"},
    }
    only_in_5 = ("granite", "gpt_oss", "smollm3", "qwen3_next", "qwen3_5")
    found = []
    for kind, prefix in (pieces | byte_level).items():
        configs = {f"{kind} stated": {"tokenizer_class": f"{prefix}TokenizerFast"}}
        if MAJOR == 5 or not kind.startswith(only_in_5):
            configs[f"{kind} of no class"] = {}
        for name, config in configs.items():
            found.append(
                tiny(name, kind, LLAMA_JSON, **config)
                if kind in pieces
                else joining(name, kind, **config)
            )
    opt = {
        f"{role}_token": token(content, normalized=True)
        for role, content in [("bos", "</s>"), ("eos", "</s>"), ("unk", "</s>"), ("pad", "<pad>")]
    }
    typed = {role: {"__type": "AddedToken", **value} for role, value in opt.items()}
    images = {"boi_token": "<new>", "image_token": "<tool>"}
    gemma3 = {"extra_special_tokens": images, "processor_class": "Gemma3Processor", **images}
    codes = sys.modules[transformers.M2M100Tokenizer.__module__].FAIRSEQ_LANGUAGE_CODES["m2m100"]
    listed = {"additional_special_tokens": [f"__{code}__" for code in codes]}
    return [
        *found,
        with_files(
            tiny("opt first release", "opt", BYTES, add_bos_token=True, **typed),
            special_tokens_map=opt,
        ),
        tiny("gemma3 roles", "gemma3", LLAMA_JSON, **gemma3),
        joining("cohere prefix", "cohere", add_prefix_space=True, add_eos_token=True),
        joining("bloom prefix", "bloom", add_prefix_space=True),
        *([tiny("cohere merges", "cohere", BYTES, add_bos_token=True)] if MAJOR == 5 else []),
        with_files(m2m100("m2m100", "marks.model", src_lang=None), special_tokens_map=listed),
        m2m100("m2m100 bpe", "bpe.model", src_lang="fr", **listed),
        m2m100("m2m100 wmt21", "marks.model", src_lang="de", language_codes="wmt21"),
    ]


def nllb() -> list[Case]:
    """As 4 saves it, since we read only its tokenizer.json."""
    file = "sentencepiece.bpe.model"
    legacy = {"legacy_behaviour": True, "src_lang": "fra_Latn"}
    plain = save(of_class("nllb", "m2m_100", {file: "bpe.model"}, "Nllb"))
    marks = save(of_class("nllb legacy", "m2m_100", MARKS, "Nllb", **legacy))
    # Published checkpoints are older than added_tokens_decoder.
    config = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": None}
    first = Case("nllb first release", {}, plain.write | {"tokenizer_config.json": config})
    return [plain, marks, first]


def save_fast_tokenizers() -> None:
    llama = load(tiny("", "llama", LLAMA)).backend_tokenizer
    llama.save(str(OUT / "llama.json"), pretty=False)
    padded = load(tiny("", "gpt2", BYTES, add_prefix_space=True)).backend_tokenizer
    padded.enable_padding(length=64, pad_token="<pad>", pad_id=1)
    padded.enable_truncation(3, direction="left")
    padded.save(str(OUT / "padded.json"), pretty=False)


def cases() -> list[Case]:
    declared = {
        "1": token("<s>", special=True, normalized=True),
        "2": token("</s>", special=True, rstrip=True),
        "3": token("<user>", special=False, normalized=True),
        "560": token("<new>", special=False, normalized=True),
        "561": token("<tool>", special=True, lstrip=True),
    }
    first_release = {
        f"{role}_token": {"__type": "AddedToken", **token(content, normalized=True)}
        for role, content in [("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>")]
    }
    special_map = {"pad_token": "[PAD]", "additional_special_tokens": ["<tool>"]}
    fast = "PreTrainedTokenizerFast"
    saved = ("tokenizer.json", "tokenizer_config.json")
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    aliases = [
        *(of_class(name, "bert", WORDS, name) for name in ["ConvBert", "Electra", "MobileBert"]),
        *(of_class(name, "bart", BYTES, name) for name in ["LED", "Longformer"]),
        of_class("MT5", "mt5", T5, "MT5", extra_ids=0),
        of_class("CodeGen", "gpt2", BYTES, "CodeGen"),
    ]
    shared = [
        tiny("t5", "t5", T5),
        tiny("t5 few sentinels", "t5", T5, extra_ids=2, legacy=False, model_max_length=512),
        tiny("t5 no prefix", "t5", T5, add_prefix_space=False, truncation_side="left"),
        tiny("t5 more specials", "t5", T5, additional_special_tokens=["<new>"], extra_ids=3),
        tiny("llama", "llama", LLAMA, model_max_length=1e30),
        tiny("llama not legacy", "llama", LLAMA, legacy=False, add_eos_token=True),
        tiny("llama no prefix", "llama", LLAMA, add_prefix_space=False, add_bos_token=False),
        tiny("llama null prefix", "llama", LLAMA, add_prefix_space=None, legacy=False),
        tiny("llama declared", "llama", LLAMA, added_tokens_decoder=declared, pad_token="[PAD]"),
        tiny("llama first release", "llama", LLAMA, pad_token=None, **first_release),
        with_files(
            tiny("llama companions", "llama", LLAMA),
            special_tokens_map=special_map,
            added_tokens={"[PAD]": 560, "<new>": 561, "<tool>": 562},
        ),
        tiny("llama json", "llama", LLAMA_JSON, add_bos_token=False, add_eos_token=True),
        tiny("llama json first release", "llama", LLAMA_JSON, **first_release),
        tiny("llama json declared", "llama", LLAMA_JSON, added_tokens_decoder=declared),
        tiny("llama json ignores legacy", "llama", LLAMA | LLAMA_JSON, legacy=False),
        tiny("llama json set aside", "llama", LLAMA | LLAMA_JSON, add_prefix_space=False),
        tiny("llama json plain", "llama", LLAMA_JSON, tokenizer_class=fast, add_eos_token=True),
        tiny("gpt2", "gpt2", BYTES, clean_up_tokenization_spaces=True, max_len=77),
        tiny("gpt2 prefix", "gpt2", BYTES, add_prefix_space=True, add_bos_token=True),
        tiny("gpt2 padded", "gpt2", PADDED_JSON, extra_special_tokens={"tool_token": "<tool>"}),
        tiny("bart", "bart", BYTES),
        tiny("bart prefix", "bart", BYTES, add_prefix_space=True, trim_offsets=False),
        with_files(
            tiny("falcon", "falcon", PADDED_JSON, eos_token="<|endoftext|>"),
            special_tokens_map=special_map | {"bos_token": token("<new>", lstrip=True)},
        ),
        tiny("bert", "bert", WORDS),
        tiny("bert cased", "distilbert", WORDS, do_lower_case=False, tokenize_chinese_chars=False),
        tiny("bert stripped", "bert", WORDS, do_lower_case=False, strip_accents=True),
        tiny("roberta", "roberta", BYTES),
        tiny("xlm-roberta", "xlm-roberta", FAIRSEQ),
        tiny("mbart", "mbart", FAIRSEQ, src_lang="de_DE"),
        tiny("mbart-50", "mbart", FAIRSEQ, tokenizer_class="MBart50Tokenizer"),
        tiny("pegasus", "pegasus", T5),
        tiny(
            "pegasus offset",
            "pegasus",
            T5,
            offset=5,
            mask_token="<mask_2>",
            mask_token_sent="<mask_1>",
        ),
        tiny("t5 marks", "t5", {"spiece.model": "marks.model"}, extra_ids=2),
        tiny("xlm-roberta marks", "xlm-roberta", MARKS),
        tiny("xlm-roberta no prefix", "xlm-roberta", MARKS, add_prefix_space=False),
        tiny("mbart marks", "mbart", MARKS),
        of_class("mbart-50 marks", "mbart", MARKS, "MBart50"),
        tiny("camembert", "camembert", MARKS),
        tiny("llama from slow", "llama", LLAMA | LLAMA_JSON, from_slow=True, legacy=False),
        tiny(
            "llama own roles", "llama", LLAMA_JSON, tool_token="<tool>", split_special_tokens=True
        ),
        tiny("llama of no class", "llama", LLAMA_JSON, tokenizer_class=None, add_bos_token=False),
        of_class("llama in name only", "llama", PADDED_JSON, "Llama", **roles),
        of_class("code llama", "llama", LLAMA, "CodeLlama"),
        of_class("code llama json", "llama", LLAMA_JSON, "CodeLlama", add_eos_token=True),
        of_class("gemma", "llama", LLAMA_JSON, "Gemma"),
        of_class("mistral", "mistral", LLAMA_JSON, "Llama", add_bos_token=False, **roles),
        of_class("gpt-neox", "llama", PADDED_JSON, "GPTNeoX", add_bos_token=True),
        tiny("qwen2", "qwen2", BYTES, additional_special_tokens=["<|im_start|>"]),
        tiny("qwen2 called plain", "qwen2", PADDED_JSON, tokenizer_class=fast),
        tiny(
            "qwen3",
            "qwen3",
            PADDED_JSON,
            eos_token=token("<tool>", lstrip=True, __type="AddedToken"),
        ),
        tiny("gpt2 tidy", "gpt2", BYTES, **{CLEAN_UP_ANYWAY: True}),
        tiny("roberta prefix", "roberta", BYTES, add_prefix_space=True),
        with_files(tiny("bert added", "bert", WORDS), added_tokens={"License": 400, "<new>": 401}),
        of_class("distilbert", "bert", WORDS, "DistilBert"),
        tiny("mpnet", "mpnet", WORDS),
        tiny("plain encoder", "bert", LLAMA_JSON, tokenizer_class=fast, **roles),
        of_class("byt5", "t5", {}, "ByT5", extra_ids=3),
        with_files(
            of_class("byt5 added", "t5", {}, "ByT5", extra_ids=0), added_tokens={"<new>": 259}
        ),
        marian("marian", "marks.model"),
        marian("marian bpe", "bpe.model"),
        marian("marian separate", "marks.model", separate_vocabs=True),
        marian_of("google/flan-t5-small"),
        *aliases,
        *families(),
    ]
    if MAJOR == 5:
        # 5 has no MT5Tokenizer.
        return [case for case in shared if case.name != "MT5"]
    return [
        *shared,
        hub("distilbert/distilbert-base-cased-distilled-squad", *saved),
        hub("dslim/bert-base-NER", "vocab.txt", "tokenizer_config.json", "special_tokens_map.json"),
        hub("FacebookAI/xlm-roberta-base", *saved),
        hub("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
        hub("google/flan-t5-small", *saved, "special_tokens_map.json"),
        hub("google/flan-t5-small", "spiece.model", "tokenizer_config.json"),
        hub("google-t5/t5-small", *saved),
        hub("facebook/bart-large-cnn", "tokenizer.json"),
        hub("facebook/bart-large-cnn", "vocab.json", "merges.txt"),
        hub("openai-community/gpt2", *saved),
        hub("openai-community/gpt2", "vocab.json", "merges.txt"),
        hub("HuggingFaceTB/SmolLM2-135M-Instruct", *saved, "special_tokens_map.json"),
    ]


def saved_cases(given: list[Case]) -> list[Case]:
    """Every class as this version saves it, and the published models that users save most."""
    cases = [save(case) for case in given if case.name in SAVED]
    if MAJOR == 4:
        # One of the classes that we read only from a tokenizer.json that 4 saved.
        return [*cases, save(of_class("barthez", "mbart", MARKS, "Barthez")), *nllb()]
    older = read_recorded(4)
    cases += [
        Case(f"{case['name']} by 4", case["copy"], case["write"])
        for case in older
        if (case["name"].removesuffix(" saved") in SAVED and case["name"] not in SAVED)
        or case["name"].startswith("nllb")
    ]
    cases += [save(case) for case in cases if case.name == "nllb saved by 4"]
    cases.append(save(of_class("MT5", "mt5", T5, "T5", extra_ids=2)))
    cases[-1].write["tokenizer_config.json"]["tokenizer_class"] = "MT5Tokenizer"
    return cases + [save(Case(model, {}), model) for model in PUBLISHED]


def recorded(major: int) -> Path:
    return OUT / f"cases-{major}.jsonl.gz"


def read_recorded(major: int) -> list[Any]:
    return [json.loads(line) for line in gzip.decompress(recorded(major).read_bytes()).splitlines()]


def load(case: Case) -> Any:
    def locate(source: str) -> Path:
        model, _, file = source.rpartition(":")
        return Path(hf_hub_download(model, file)) if model else OUT / file

    config = case.write.get("config.json") or json.loads(
        locate(case.copy["config.json"]).read_text()
    )
    if MAJOR == 5:
        case.copy.pop("config.json", None)
        version = {"transformers_version": transformers.__version__}
        case.write["config.json"] = {"model_type": config["model_type"]} | version
    # The folder outlives this call, since saving copies a SentencePiece model from it.
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    for name, source in case.copy.items():
        shutil.copy(locate(source), folder / name)
    for name, content in case.write.items():
        if name == "tokenizer.json" and isinstance(content["model"], str):
            content = content | {"model": json.loads(locate(content["model"]).read_text())["model"]}
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return transformers.AutoTokenizer.from_pretrained(folder)


def save(case: Case, model: str | None = None) -> Case:
    if kept := KEPT.get(f"{case.name} saved"):
        return Case(kept["name"], kept["copy"], kept["write"])
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model) if model else load(case)
    tokenizer.save_pretrained(folder)
    saved = Case(f"{case.name} saved", {})
    for path in sorted(folder.iterdir()):
        if path.name in case.copy and path.name != "tokenizer.json":
            saved.copy[path.name] = case.copy[path.name]
        else:
            text = path.read_text()
            saved.write[path.name] = json.loads(text) if path.suffix == ".json" else text
    if model:
        # Too large to keep, and 5 takes nothing from it but the vocabulary, which is the Hub's.
        saved.write["tokenizer.json"]["model"] = f"{model}:tokenizer.json"
        saved.copy["config.json"] = f"{model}:config.json"
    else:
        saved.write["config.json"] = case.write["config.json"]
    return saved


def encoding(tokenizer: Any, text: str) -> dict[str, Any]:
    found = {"text": text, "ids": tokenizer(text)["input_ids"]}
    found["bare"] = tokenizer.encode(text, add_special_tokens=False)
    # Around a gap, offsets count from the start of each half.
    if GAP in text:
        return found
    found["truncated"] = tokenizer.encode(text, truncation=True, max_length=TRUNCATE_TO)
    if not tokenizer.is_fast:
        return found
    full = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True)
    return found | {
        "offsets": [[len(text[:at].encode()) for at in span] for span in full["offset_mapping"]],
        "added": [at for at, added in enumerate(full["special_tokens_mask"]) if added],
    }


def decoding(tokenizer: Any, ids: list[int]) -> dict[str, Any]:
    def decode(skip: bool, clean: bool) -> Any:
        return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=clean)

    found = {"ids": ids, "plain": decode(True, False), "tidy": decode(True, True)}
    # No answer shows the special tokens of Marian or M2M100.
    if hasattr(tokenizer, "spm_source") or hasattr(tokenizer, "spm_file"):
        return found
    return found | {"whole": decode(False, False)}


def languages(tokenizer: Any) -> dict[str, Any]:
    """The ids that translation gives to each `tgt_lang`, and to the saved `src_lang`."""
    if isinstance(tokenizer, transformers.M2M100Tokenizer):
        ids = tokenizer.lang_code_to_id
    elif type(tokenizer).__name__.startswith("Nllb"):
        codes = sys.modules[type(tokenizer).__module__].FAIRSEQ_LANGUAGE_CODES
        ids = {code: tokenizer.convert_tokens_to_ids(code) for code in codes}
    else:
        return {}
    return {"languages": ids, "language": ids[tokenizer.src_lang]}


def record(case: Case) -> dict[str, Any]:
    tokenizer = load(case)
    encodings = [encoding(tokenizer, text) for text in TEXTS]
    if "tokenizer.json" in case.write:
        encodings.append(encoding(tokenizer, LOOSE_MARK))
    spoken = languages(tokenizer)
    # M2M100's languages have ids even if its vocabulary does not list them.
    size = max([*tokenizer.get_vocab().values(), *spoken.get("languages", {}).values()]) + 1
    chance = random.Random(case.name)
    sequences = [one["ids"] for one in encodings[3:]]
    beyond = [size + 5] if tokenizer.is_fast else []
    sequences += [[chance.randrange(size) for _ in range(9)] + [*beyond, 7] for _ in range(2)]
    longest = tokenizer.model_max_length
    pair = tokenizer("a", "b")
    facts = {
        "size": size,
        "bos": tokenizer.bos_token_id,
        "eos": tokenizer.eos_token_id,
        "pad": tokenizer.pad_token_id,
        "special": [
            at for at in sorted(tokenizer.added_tokens_decoder) if is_skipped(tokenizer, at)
        ],
        "model_max_length": int(longest) if longest < 1e20 else None,
        "truncates_left": tokenizer.truncation_side == "left",
        "cleans_up": tokenizer.clean_up_tokenization_spaces,
        "pair": pair["input_ids"],
        "second_segment": sum(pair.get("token_type_ids", [])),
        **spoken,
    }
    if hasattr(tokenizer, "fill_token"):
        # It takes a pair for the two sides of a gap, but no task gives it one.
        del facts["pair"], facts["second_segment"]
        # Filling a gap leaves transformers' tokenizer changed, so each text gets a new one.
        encodings += [
            encoding(load(case), text) | {"bare": load(case).encode(text, add_special_tokens=False)}
            for text in GAPS
        ]
    return asdict(case) | {
        "facts": facts,
        "truncate_to": TRUNCATE_TO,
        "encodings": encodings,
        "decodings": [decoding(tokenizer, ids) for ids in sequences],
    }


def is_skipped(tokenizer: Any, id: int) -> bool:
    return not tokenizer.decode([id], skip_special_tokens=True)


def main() -> None:
    if sys.argv[1:] == ["--new"]:
        KEPT.update({case["name"]: case for case in read_recorded(MAJOR)})
    elif MAJOR == 4:
        OUT.mkdir(parents=True, exist_ok=True)
        train()
        save_fast_tokenizers()
    given = cases()
    records = [KEPT.get(case.name) or record(case) for case in given + saved_cases(given)]
    lines = "".join(json.dumps(one, separators=(",", ":")) + "\n" for one in records)
    recorded(MAJOR).write_bytes(gzip.compress(lines.encode(), mtime=0))
    print(recorded(MAJOR).name, len(records))


if __name__ == "__main__":
    main()
