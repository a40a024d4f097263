"""Record transformers' scores of whole labels, each from one pass over its prompt and itself.

Usage: python tools/reference/choices.py
"""

from typing import Any

import torch
import transformers
from layouts import Json
from recording import ROOT, rounded, write

TOPICS = ["sport", "business", "science and technology", "world politics", "the arts", "health"]
NEWS = "The striker scored twice in the last ten minutes.\nWhat is the topic of this news?"
# More than are scored at once, of many lengths, and some the start of others.
MANY = [
    " ".join(["ab", "cd", "ef"][n % 3] + "x" * (n // 3) for _ in range(n % 2 + 1))
    for n in range(20)
]
LONG = "one two three four five six"
CASES: list[tuple[str, Any, list[str]]] = [
    ("google/flan-t5-small", NEWS, TOPICS),
    (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "The capital of France is",
        [" Paris", " Rome", " Paris."],
    ),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": NEWS}], TOPICS),
    *((f"tests/fixtures/tiny/{name}", LONG, MANY) for name in ("bart", "t5", "llama-3", "gemma-3")),
]


def record(name: str, inputs: Any, choices: list[str]) -> Json:
    path = ROOT / name if name.startswith("tests/") else name
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    has_encoder = transformers.AutoConfig.from_pretrained(path).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(path, torch_dtype=torch.float32)
    if isinstance(inputs, str):
        prompt = tokenizer.encode(inputs)
    else:
        prompt = tokenizer.apply_chat_template(inputs, add_generation_prompt=True)

    def logprob(choice: str) -> Any:
        label = [*tokenizer.encode(choice, add_special_tokens=False), tokenizer.eos_token_id]
        if has_encoder:
            label = tokenizer(text_target=choice).input_ids
            logits = model(torch.tensor([prompt]), labels=torch.tensor([label])).logits[0]
        else:
            logits = model(torch.tensor([prompt + label])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1).gather(1, torch.tensor(label)[:, None]).double().sum()

    logs = torch.stack([logprob(choice) for choice in choices]).log_softmax(0)
    return {"model": name, "inputs": inputs, "choices": choices, "log_scores": rounded(logs)}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    write(ROOT / "tests/cases/choices.json", {"cases": [record(*case) for case in CASES]})
