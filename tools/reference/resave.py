"""Load published models, save them again, and record what the library answers from the copies.

Usage: python tools/reference/resave.py FOLDER

Each model gets a folder of its own there, and the requests and answers go into cases.json.
"""

import json
import sys
from pathlib import Path

import sentence_transformers
import torch
import transformers
from layouts import Json

ARTICLE = (
    "The harbour ferry will run every 20 minutes from 3 May, the council said on Friday. Fares stay"
    " at £2.50, and children travel free.  A second boat, built in 1987, joins the route in June"
    " after a refit that cost 140,000 pounds. Residents had asked for later sailings for years."
)
PROMPTS = ["Translate to German: I like tea.", "What is 1234 + 5678?\n\n  Answer:", ARTICLE]
NEW_TOKENS = 60
GENERATORS = {
    "google/flan-t5-small": "text2text-generation",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "text-generation",
    "facebook/bart-large-cnn": "summarization",
}


def generator(name: str, task: str, folder: Path) -> list[Json]:
    is_decoder = task == "text-generation"
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSeq2SeqLM
    auto.from_pretrained(name).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    model = auto.from_pretrained(folder, torch_dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    key = "summary_text" if task == "summarization" else "generated_text"
    parameters = {"max_new_tokens": NEW_TOKENS} | (
        {"return_full_text": False} if is_decoder else {}
    )
    # Version 5 has no pipeline for these tasks. That of 4 put this before every input.
    prefix = getattr(model.config, "prefix", None) or ""
    cases = []
    for prompt in PROMPTS:
        ids = tokenizer(prefix + prompt, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=NEW_TOKENS)[0, ids.shape[1] * is_decoder :]
        text = tokenizer.decode(
            output, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        request = {
            "inputs": prompt,
            "parameters": parameters | {"clean_up_tokenization_spaces": False},
        }
        cases.append({"request": request, "response": [{key: text}]})
    return cases


def embedder(name: str, folder: Path) -> list[Json]:
    sentence_transformers.SentenceTransformer(name).save(str(folder))
    vectors = sentence_transformers.SentenceTransformer(str(folder)).encode(PROMPTS)
    return [{"request": {"inputs": PROMPTS}, "response": {"embeddings": vectors.tolist()}}]


def ranker(name: str, folder: Path) -> list[Json]:
    sentence_transformers.CrossEncoder(name).save(str(folder))
    pairs = [["When does the ferry leave?", text] for text in ["A cat sleeps.", ARTICLE]]
    scores = sentence_transformers.CrossEncoder(str(folder)).predict(pairs)
    return [{"request": {"inputs": pairs}, "response": {"scores": scores.tolist()}}]


def main(out: Path) -> None:
    models: list[Json] = []
    others = {
        "sentence-transformers/all-MiniLM-L6-v2": "sentence-embeddings",
        "cross-encoder/ms-marco-MiniLM-L6-v2": "sentence-ranking",
    }
    for name, task in (GENERATORS | others).items():
        folder = out / name.split("/")[1]
        if name in GENERATORS:
            cases = generator(name, task, folder)
        else:
            cases = (embedder if task == "sentence-embeddings" else ranker)(name, folder)
        models.append({"folder": folder.name, "task": task, "cases": cases})
    (out / "cases.json").write_text(json.dumps(models))


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
