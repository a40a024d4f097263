"""Record transformers' scores of the choices in a small multiple-choice task.

Usage: python tools/reference/harness.py
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).resolve().parents[2] / "tests/harness/questions.jsonl"
# The right choice is first. After the last question, the model's next token is its end token.
QUESTIONS = {
    "The capital of France is": ["Paris", "Rome", "a small fishing village"],
    "One, two, three, four,": ["five, six", "five, nine", "ten"],
    "At the café we ate a crab 🦀 and then another": ["🦀", "🦞", "piano"],
    "<|im_start|>user\nName France's capital.<|im_end|>\n<|im_start|>assistant\nThe capital of": [
        "France is Paris.",
        "Spain is Madrid.",
    ],
}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()

    def score(question: str, choice: str) -> tuple[float, bool]:
        """The choice's log-likelihood, and whether greedy search would write it."""
        start = len(tokenizer.encode(question))
        ids = torch.tensor(tokenizer.encode(f"{question} {choice}"))
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        total = logprobs.gather(1, ids[start:, None]).sum().item()
        return round(total, 5), logprobs.argmax(-1).equal(ids[start:])

    with OUTPUT.open("w") as output:
        for question, choices in QUESTIONS.items():
            scores = [score(question, choice) for choice in choices]
            row = {"question": question, "choices": choices, "answer": 0}
            row |= {"logprobs": [it for it, _ in scores], "greedy": [it for _, it in scores]}
            print(json.dumps(row, ensure_ascii=False), file=output)


if __name__ == "__main__":
    main()
