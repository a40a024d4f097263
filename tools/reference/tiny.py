"""Build tiny random checkpoints, and record what transformers computes from each in float32.

Each major version of transformers saves and records a set of its own.

Usage: python tools/reference/tiny.py [NAME ...]
"""

import copy
import json
import random
import shutil
import string
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from layouts import LAYOUTS, Json, Layout
from recording import MAJOR, ROOT, rounded, write
from safetensors.torch import load_file, save_file
from sweep import generations

OUT = ROOT / "tests/fixtures" / {4: "tiny", 5: "tiny-5"}[MAJOR]
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
TOKENS = [*SPECIAL.values(), *string.ascii_letters, *string.digits, *string.punctuation, *" \n\t"]
TEMPLATES = {"t5": "$A </s>", "bart": "<s> $A </s>", "llama": "<s> $A"}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Lengths of the encoder's and the decoder's input. The longest pass T5's last bucket, and
# position 256, from which ALiBi rounds.
LENGTHS = [(300, 300), (17, 33), (1, 1)]


def build_tokenizer(model_type: str) -> Any:
    """One token for each character."""
    ids = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        TEMPLATES.get(model_type, "$A"), special_tokens=[(t, ids[t]) for t in ("<s>", "</s>")]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=CHAT_TEMPLATE if model_type == "llama" else None,
        **SPECIAL,
    )


def random_tensor(name: str, shape: Any, config: Any) -> Any:
    """Weights under which every part of a model moves its output."""
    normal = torch.randn(shape)
    if name.endswith(("bias", "sinks")):
        return 0.3 * normal
    if len(shape) == 1 or name.endswith("_norm.weight"):
        # Mixed signs keep a tied model from only ever predicting the token that it was given.
        return normal.sign() * (0.5 + torch.rand(shape))
    if "relative_attention_bias" in name:
        return normal
    if shape[0] == len(TOKENS):
        scales = getattr(config, "scale_decoder_outputs", getattr(config, "tie_word_embeddings", 0))
        is_scaled_down = config.model_type == "t5" and scales
        return 2 * normal if is_scaled_down else 2 * normal / shape[1] ** 0.5
    if name.endswith("Attention.q.weight"):
        normal /= config.d_kv**0.5
    return normal / shape[0 if ".c_" in name and config.model_type == "gpt2" else -1] ** 0.5


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_checkpoint(layout: Layout, folder: Path) -> Any:
    """Save a checkpoint, and return it as transformers loads it."""
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "vocab_size": len(TOKENS)}
    keys = ids | copy.deepcopy(layout.config)
    if layout.multimodal:
        keys = {"text_config": keys} | layout.multimodal
    config = transformers.AutoConfig.for_model(layout.model_type, **keys)
    model = auto_class(config).from_config(config)
    logits_bias = [pair for pair in model.named_buffers() if pair[0] == "final_logits_bias"]
    # Sinusoids are parameters too, which are never trained.
    trained = [pair for pair in model.named_parameters() if pair[1].requires_grad]
    for name, tensor in [*trained, *logits_bias]:
        tensor.copy_(random_tensor(name, tensor.shape, config))
        if layout.overflowing and name.endswith("wo.weight"):
            tensor *= 60_000
    model.to(getattr(torch, layout.dtype))
    (model.base_model if layout.headless else model).save_pretrained(folder)
    if layout.apart:
        tensors, like = load_file(folder / "model.safetensors"), model.get_input_embeddings().weight
        for name in layout.apart:
            tensors[name] = random_tensor(name, like.shape, config).to(like.dtype)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | layout.edited))
    how = {"attn_implementation": "eager"} if layout.eager else {}
    if MAJOR == 5:
        # The default wants sizes that are multiples of four.
        how["experts_implementation"] = "eager"
    loaded = auto_class(config).from_pretrained(folder, torch_dtype=torch.float32, **how)

    if layout.multimodal:
        loaded.config.vocab_size = len(TOKENS)  # Version 4 looks for it there, to score beams.

    saved = json.loads(path.read_text()) | layout.respelled
    deleted = {key for key, value in layout.respelled.items() if value is None}
    path.write_text(json.dumps({k: saved[k] for k in sorted(saved.keys() - deleted)}, indent=2))
    return loaded


def scored(model: Any, rng: random.Random, source_length: int, prompt_length: int) -> Json:
    """The log-probability of each token of a random prompt, and of every token after it."""
    source = rng.choices(range(len(TOKENS)), k=source_length * model.config.is_encoder_decoder)
    prompt = rng.choices(range(len(TOKENS)), k=prompt_length)
    if model.config.model_type == "m2m_100":
        # Its positions pass over padding only in a whole pass, and not a token at a time.
        prompt = [token or 2 for token in prompt]
    inputs = {"input_ids": source, "decoder_input_ids": prompt} if source else {"input_ids": prompt}
    tensors = {key: torch.tensor([ids]) for key, ids in inputs.items()}
    logits = model(**tensors, use_cache=False).logits[0]
    logprobs = logits.log_softmax(-1)
    return {
        "source": source,
        "prompt": prompt,
        "logprobs": rounded(logprobs[range(prompt_length - 1), prompt[1:]]),
        "next": rounded(logprobs[-1]),
    }


def check_overflow(model: Any) -> None:
    ids = torch.arange(len(TOKENS))[None]
    output = model(input_ids=ids, decoder_input_ids=ids, output_hidden_states=True)
    for states in (output.encoder_hidden_states, output.decoder_hidden_states):
        assert 65_504 < torch.stack(states).abs().max() < float("inf")


def record(name: str) -> None:
    layout, folder = LAYOUTS[name], OUT / name
    rng = random.Random(name)
    torch.manual_seed(rng.getrandbits(32))
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer = build_tokenizer(layout.model_type)
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str())
    model = build_checkpoint(layout, folder)
    if layout.overflowing:
        check_overflow(model)
    expected = {
        "scored": [scored(model, rng, *lengths) for lengths in LENGTHS],
        "generated": generations(model, tokenizer, rng, layout),
    }
    write(folder / "expected.json", expected)


# Version 4's StarCoder compiles its softmax with this, which PyTorch no longer has.
vars(torch.jit).setdefault("script", lambda function: function)

if __name__ == "__main__":
    with torch.no_grad():
        for layout_name in sys.argv[1:] or LAYOUTS:
            if MAJOR in LAYOUTS[layout_name].majors:
                record(layout_name)
