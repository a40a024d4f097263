"""Build the tiny random checkpoints of the tasks that generate nothing, and of the translators.

Run it under each version of transformers. Both save and record those of `saved_encoders.py`.
Version 4 also builds the ones here, which tests/cases/tiny-tasks.jsonl is recorded from. Each has
its family's own kind of tokenizer, with no tokenizer.json. An encoder has several heads at once.

Usage: python tools/reference/task_models.py
"""

import json
import shutil
from pathlib import Path
from typing import Any

import saved_encoders
import sentencepiece
import torch
import transformers
from layouts import BART, Json
from recording import MAJOR, ROOT
from safetensors.torch import save_file
from tiny import random_tensor
from tokenizer_cases import BYTES, FAIRSEQ, T5, WORDS
from tokenizer_cases import OUT as VOCABULARIES

OUT = ROOT / "tests/fixtures/tasks"
HEADS = ["SequenceClassification", "TokenClassification", "MaskedLM"]
LONGEST = 48


def labelled(*names: str) -> Json:
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


ENCODER: Json = labelled("O", "B-PER", "I-PER", "I-LOC", "MISC") | {
    "hidden_size": 18,
    "intermediate_size": 29,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "max_position_embeddings": LONGEST + 2,
}
ROBERTA: Json = ENCODER | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
TRANSLATOR: Json = BART | {"d_model": 12, "max_position_embeddings": 64, "scale_embedding": True}
FAIRSEQ_ENDS: Json = {"decoder_start_token_id": 2, "forced_eos_token_id": 2}
NLI: Json = labelled("Entailment", "neutral", "contradiction")


def begin(name: str, files: dict[str, str], **tokenizer: Any) -> Path:
    folder = OUT / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(sum(name.encode()))
    for file, source in files.items():
        shutil.copy(VOCABULARIES / source, folder / file)
    put(folder / "tokenizer_config.json", {"model_max_length": LONGEST} | tokenizer)
    return folder


def put(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


def save(folder: Path, model_type: str, keys: Json, heads: list[str]) -> None:
    put(folder / "config.json", {"model_type": model_type})
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    config = transformers.AutoConfig.for_model(model_type, vocab_size=size, **keys)
    tensors = {}
    for head in heads:
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                tensors[name] = 1.5 * random_tensor(name, tensor.shape, config).to(torch.bfloat16)
    config.architectures = [type(model).__name__] if len(heads) == 1 else None
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def add_modules(folder: Path) -> None:
    """Every kind of pooling side by side, then two dense layers."""
    kinds = ["Transformer", "Pooling", "Dense", "Dense", "Normalize"]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": n, "name": str(n), "path": paths[n], "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    put(folder / "modules.json", modules)
    put(folder / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    put(folder / "config_sentence_transformers.json", prompts)
    modes = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    flags = {f"pooling_mode_{mode}": True for mode in modes.split()}
    put(folder / paths[1] / "config.json", {"word_embedding_dimension": 18} | flags)
    layers = [(108, 9, True, "activation.Tanh"), (9, 7, False, "linear.Identity")]
    for path, (inputs, outputs, bias, activation) in zip(paths[2:], layers, strict=False):
        sizes = {"in_features": inputs, "out_features": outputs, "bias": bias}
        put(
            folder / path / "config.json",
            sizes | {"activation_function": f"torch.nn.modules.{activation}"},
        )
        tensors = {"linear.weight": torch.randn(outputs, inputs) / inputs}
        tensors |= {"linear.bias": torch.randn(outputs)} if bias else {}
        save_file(tensors, folder / path / "model.safetensors")


def marian() -> None:
    """Its vocabulary lacks some of the source's pieces, and numbers the rest anew."""
    folder = begin("marian", {"source.spm": "fairseq.model", "target.spm": "unigram.model"})
    models = [sentencepiece.SentencePieceProcessor(str(it)) for it in sorted(folder.glob("*.spm"))]
    pieces = {model.id_to_piece(id) for model in models for id in range(3, len(model))}
    vocabulary = ["</s>", "<unk>", ">>fra<<", *sorted(pieces - {"▁of", "y"}), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({it: id for id, it in enumerate(vocabulary)}))
    pad = len(vocabulary) - 1
    ends = {"pad_token_id": pad, "decoder_start_token_id": pad, "forced_eos_token_id": 0}
    save(folder, "marian", TRANSLATOR | ends, ["Seq2SeqLM"])
    search = {"num_beams": 3, "bad_words_ids": [[pad]], "renormalize_logits": True}
    put(folder / "generation_config.json", ends | search | {"eos_token_id": 0, "max_length": 12})


def main() -> None:
    save(begin("bert", WORDS, do_lower_case=False), "bert", ENCODER, HEADS)
    add_modules(OUT / "bert")
    save(begin("roberta", BYTES), "roberta", ROBERTA, HEADS)
    save(begin("xlm-roberta", FAIRSEQ, truncation_side="left"), "xlm-roberta", ROBERTA, HEADS)
    for kind, keys, files in [("bert", ENCODER, WORDS), ("roberta", ROBERTA, BYTES)]:
        save(begin(f"{kind}-qa", files), kind, keys | labelled("a", "b"), ["QuestionAnswering"])
    mpnet = begin("mpnet", WORDS, tokenizer_class="DistilBertTokenizer")
    save(mpnet, "mpnet", ENCODER, HEADS)
    ranker = ENCODER | labelled("LABEL_0") | {"hidden_act": "relu"}
    save(begin("bert-ranker", WORDS), "bert", ranker, HEADS[:1])
    save(begin("bart-nli", BYTES), "bart", BART | NLI | FAIRSEQ_ENDS, HEADS[:1])
    save(begin("mbart", FAIRSEQ), "mbart", TRANSLATOR | FAIRSEQ_ENDS, ["Seq2SeqLM"])
    many = begin("mbart-50", FAIRSEQ, tokenizer_class="MBart50Tokenizer")
    save(many, "mbart", TRANSLATOR | FAIRSEQ_ENDS, ["Seq2SeqLM"])
    save(begin("pegasus", T5), "pegasus", TRANSLATOR | {"decoder_start_token_id": 0}, ["Seq2SeqLM"])
    marian()


if __name__ == "__main__":
    with torch.no_grad():
        saved_encoders.main()
        if MAJOR == 4:
            main()
