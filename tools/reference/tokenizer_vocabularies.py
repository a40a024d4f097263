"""Train the tiny vocabularies that tokenizers are tested with, on this project's licence."""

import contextlib
import io
import string
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

import sentencepiece
from recording import ROOT
from tokenizers import ByteLevelBPETokenizer

OUT = ROOT / "crates/store/tests/fixtures/tokenizers"
CORPUS = ROOT / "LICENSE"
MARKED = "Tôi muốn uống"

# Few, since SentencePiece's own take 230 kB. The rule for "ô" starts the rule for "ố".
RULES = {unicodedata.normalize("NFD", letter): letter for letter in "ôốé"} | {
    "ﬁ": "fi",
    "\u00a0": " ",
    "\n": " ",
    "\t": " ",
    "\u200b": "",
}


def spell_rules() -> str:
    def codes(text: str) -> str:
        return " ".join(f"{ord(letter):X}" for letter in text)

    return "".join(f"{codes(old)}\t{codes(new)}\n" for old, new in RULES.items())


def train() -> None:
    lines = [line.rstrip() for line in CORPUS.read_text().splitlines() if line.strip()]

    def train_pieces(name: str, more: tuple[str, ...] = (), **options: Any) -> None:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*lines, *more]), model_writer=model, minloglevel=2, **options
        )
        (OUT / name).write_bytes(model.getvalue())

    train_pieces(
        "unigram.model",
        vocab_size=200,
        normalization_rule_name="identity",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    train_pieces(
        "bpe.model",
        model_type="bpe",
        vocab_size=560,
        normalization_rule_name="identity",
        byte_fallback=True,
        split_digits=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<user>"],
    )
    train_pieces("fairseq.model", vocab_size=200, normalization_rule_name="identity")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("rules.tsv").write_text(spell_rules())
        train_pieces(
            "marks.model", (MARKED,) * 50, vocab_size=200, normalization_rule_tsv="rules.tsv"
        )
    words = sorted({word for line in lines[:30] for word in line.split() if word.isalpha()})
    letters = [mark + letter for mark in ("", "##") for letter in string.printable[:94]]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *words, "##ing", "##ed"]
    (OUT / "vocab.txt").write_text("".join(f"{piece}\n" for piece in dict.fromkeys(pieces)))
    byte_level = ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    byte_level.train_from_iterator(lines, 400, special_tokens=specials, show_progress=False)
    byte_level.save_model(str(OUT))
