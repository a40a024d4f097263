"""A tiny chat model that says what a test chooses, and templates in each family's syntax.

Its weights are all zero, so that it has no opinion, and `sequence_bias` spells out each reply.
Where it has none to give, it picks at random among the tokens that a grammar allows.
"""

import json
import re
import struct
from dataclasses import dataclass

END = "<|eot|>"
ASSISTANT = "<|assistant|>"
# Marks that are special tokens, as in the real models. `<tool_call>` and `<think>` are text.
SPECIAL = [
    *[END, ASSISTANT, "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    *["<|python_tag|>", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    *["<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|start|>"],
    *["<|end|>", "<|call|>"],
]
# Lets a model that picks at random end its free text.
ENDINGS = ["</think>", "\n</parameter>", "<tool_call>"]
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
BYTES = {byte: chr(byte) for byte in PRINTABLE} | {b: chr(256 + n) for n, b in enumerate(OTHERS)}


def template(call=None, calls=None, opening="", note=""):
    """`call` writes `f`, and `calls` all of `m.tool_calls`. With neither, calls are not shown."""
    if call:
        calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        "{% if tools %}Tools: {{ tools | tojson }}" + note + "{% endif %}"
        "{% for m in messages %}"
        "{{ '" + ASSISTANT + "' if m.role == 'assistant' else m.role + ': ' }}{{ m.content + '' }}"
        "{% if 'tool_calls' in m %}" + (calls or "") + "{% endif %}" + END + "{% endfor %}"
        "{% if add_generation_prompt %}" + ASSISTANT + opening + "{% endif %}"
    )


@dataclass
class Family:
    template: str
    # What the model writes for `weather` in CITY for 2 days, and around and between such calls.
    call: str
    around: tuple = ("", "", "")

    def says(self, *cities):
        before, between, after = self.around
        return before + between.join(self.call.replace("CITY", city) for city in cities) + after


ARGUMENTS = '{"city": "CITY", "days": 2}'
OBJECT = '{"name": "weather", "arguments": ' + ARGUMENTS + "}"
WRITE_OBJECT = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
WRITE_ARGUMENTS = "{{ f.arguments | tojson }}"
ONLY_ONE = "{{ raise_exception('one call') if not loop.first }}"
NINE = "{{ raise_exception('nine characters') if c.id | length != 9 }}"
HERMES = "{{ '\n' if not loop.first }}<tool_call>\n" + WRITE_OBJECT + "\n</tool_call>"
GEMMA_VALUE = """{{ '<|"|>' + v + '<|"|>' if v is string else v }}"""

FAMILIES = {
    "hermes": Family(
        template(HERMES, note=" Reason within <think></think>."),
        f"<tool_call>\n{OBJECT}\n</tool_call>",
        ("", "\n", ""),
    ),
    "qwen3-coder": Family(
        template(
            "{{ '\n' if not loop.first }}<tool_call>\n<function={{ f.name }}>\n"
            "{% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>"
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\nCITY\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        ("", "\n", ""),
    ),
    "llama": Family(
        template(ONLY_ONE + "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
        OBJECT.replace("arguments", "parameters"),
        ("", "; ", ""),
    ),
    "nemo": Family(
        template(
            NINE
            + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
            + WRITE_OBJECT
            + "{{ ']' if loop.last }}"
        ),
        OBJECT,
        ("[TOOL_CALLS][", ", ", "]"),
    ),
    "mistral": Family(
        template(NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]" + WRITE_ARGUMENTS, note=" [THINK]"),
        "[TOOL_CALLS]weather[ARGS]" + ARGUMENTS,
    ),
    "granite": Family(
        template(note=" Reply with <|tool_call|> and a list."),
        OBJECT,
        ("<|tool_call|>[", ", ", "]"),
    ),
    "smollm3": Family(
        template(note=" Reply within <tool_call></tool_call>."),
        f"<tool_call>\n{OBJECT}\n</tool_call>",
        ("", "\n", ""),
    ),
    "gpt-oss": Family(
        template(
            ONLY_ONE
            + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
            + WRITE_ARGUMENTS
        ),
        " to=functions.weather<|channel|>commentary json<|message|>" + ARGUMENTS,
        ("", "<|end|><|start|>assistant", ""),
    ),
    "gemma": Family(
        template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | dictsort %}"
            "{{ ',' if not loop.first }}{{ k }}:" + GEMMA_VALUE + "{% endfor %}}<tool_call|>",
            note=" <|channel>",
        ),
        '<|tool_call>call:weather{city:<|"|>CITY<|"|>,days:2}<tool_call|>',
    ),
    # Like Gemma 2's, it knows neither tools nor their role.
    "none": Family(
        "{% for m in messages %}{{ raise_exception('no such role') if m.role == 'tool' }}"
        "{{ '"
        + ASSISTANT
        + "' if m.role == 'assistant' else m.role + ': ' }}{{ m.content }}"
        + END
        + "{% endfor %}"
        + ASSISTANT,
        '{"function": {"_name": "weather", ' + ARGUMENTS[1:] + "}",
    ),
}


def pieces(text, size=None):
    """Special tokens, and between them runs of `size` characters, or single bytes."""
    found = []
    for part in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text):
        if part in SPECIAL:
            found.append(part)
        elif size:
            runs = (part[at : at + size] for at in range(0, len(part), size))
            found += ["".join(BYTES[byte] for byte in run.encode()) for run in runs]
        else:
            found += [BYTES[byte] for byte in part.encode()]
    return found


def write_model(folder, chat_template, replies, ending=END + ASSISTANT):
    """Gives the model's flags. Each reply is to the messages that end with its key, after which
    the template writes `ending`."""
    scripts = [(pieces(key + ending), [*pieces(it, 5), END]) for key, it in replies.items()]
    words = [*SPECIAL, *BYTES.values(), *(pieces(it, 99)[0] for it in ENDINGS)]
    words += [word for _, reply in scripts for word in reply]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(words))}
    bias = [
        [[vocabulary[word] for word in prompt + reply[:count]], 50.0]
        for prompt, reply in scripts
        for count in range(1, len(reply) + 1)
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": vocabulary[it], "content": it, "special": True} | flags for it in SPECIAL
            ],
            "pre_tokenizer": level,
            "decoder": level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END,
            "chat_template": chat_template,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(vocabulary),
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_attention_heads": 1,
            "num_hidden_layers": 1,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
            "eos_token_id": 0,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    write_zeros(folder / "model.safetensors", len(vocabulary))
    parameters = json.dumps({"sequence_bias": bias}, separators=(",", ":"))
    return ["--model", folder, "--threads", 1, "--max-batch-size", 8, "--parameters", parameters]


def write_zeros(path, vocabulary):
    layer = "model.layers.0"
    shapes = {"model.embed_tokens": [vocabulary, 16], "model.norm": [16]}
    shapes |= {f"{layer}.{name}_layernorm": [16] for name in ["input", "post_attention"]}
    shapes |= {f"{layer}.self_attn.{name}_proj": [16, 16] for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": [16, 16] for name in ["gate", "up", "down"]}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * shape[0] * (shape[1:] or [1])[0]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))


def token_id(folder, text):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return vocabulary[pieces(text, 99)[0]]
