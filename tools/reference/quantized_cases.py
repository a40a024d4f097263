"""The tiny quantized checkpoints. Most tie their head, and some are narrow, to stay small."""

from dataclasses import dataclass

from layouts import Json, Layout


@dataclass(frozen=True)
class Case:
    # A module of `quantizers`, and the keywords of its `write`.
    quantizer: str
    options: Json
    layout: Layout


# The version of transformers that each quantizer runs on, and the type of the model that it gets.
QUANTIZERS = {
    "autogptq": (4, "float16"),
    "autoawq": (4, "float16"),
    "compressed": (5, "bfloat16"),
    "gptq_v2": (4, "float16"),
    "bnb": (5, "float16"),
    "fp8": (5, "bfloat16"),
    "mxfp4": (5, "bfloat16"),
}
LLAMA: Json = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
NARROW: Json = LLAMA | {"hidden_size": 64, "intermediate_size": 128}
UNTIED: Json = {"tie_word_embeddings": False}
EXPERTS: Json = NARROW | {"num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS: Json = EXPERTS | {
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "sliding_window": 19,
    "max_position_embeddings": 131_072,
}
GPT2: Json = {"n_embd": 64, "n_head": 1, "n_layer": 1, "n_positions": 112}
INT4: Json = {"num_bits": 4, "strategy": "group"}


def case(quantizer: str, config: Json, model_type: str = "llama", **options: object) -> Case:
    major, dtype = QUANTIZERS[quantizer]
    layout = Layout(model_type, config, dtype=dtype, generations=2, greedy=1, majors=(major,))
    return Case(quantizer, options, layout)


CASES = {
    "gptq": case("autogptq", LLAMA | UNTIED, group_size=128),
    "gptq-v2": case("gptq_v2", LLAMA, group_size=64, sym=False),
    "gptq-act-order": case("autogptq", LLAMA, group_size=64, desc_act=True),
    "gptq-scattered": case("autogptq", LLAMA, group_size=64, desc_act=True, scattered=True),
    "gptq-8": case("autogptq", NARROW, bits=8, group_size=32),
    "gptq-3": case("autogptq", LLAMA, bits=3, group_size=-1),
    "gptq-asymmetric": case("autogptq", LLAMA, bits=2, group_size=64, sym=False),
    "gptq-old": case("autogptq", NARROW, group_size=64, old=True),
    "gptq-experts": case("autogptq", EXPERTS, "mixtral", group_size=32, desc_act=True),
    "awq": case("autoawq", LLAMA, group_size=64),
    "awq-32": case("autoawq", NARROW | UNTIED, group_size=32),
    "w4a16": case("compressed", NARROW, weights=INT4 | {"group_size": 32}),
    "w4a16-asymmetric": case(
        "compressed",
        LLAMA,
        weights=INT4 | {"group_size": 64, "symmetric": False},
        ignore=["re:.*o_proj"],
    ),
    "w4a16-act-order": case(
        "compressed", LLAMA, weights=INT4 | {"group_size": 64, "actorder": "group"}
    ),
    "w8a8": case("compressed", NARROW, preset="W8A8"),
    "fp8-channels": case("compressed", NARROW, preset="FP8_DYNAMIC"),
    "fp8-tensor": case("compressed", NARROW, preset="FP8"),
    # Both sizes pass one block, so that a grid of scales has rows and columns to confuse.
    "fp8-blocks": case("fp8", LLAMA | {"hidden_size": 192, "intermediate_size": 192}),
    "bnb-8": case("bnb", NARROW, load_in_8bit=True),
    "bnb-nf4": case("bnb", NARROW, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    # The feed-forward matrices are large enough for two nested blocks.
    "bnb-nf4-nested": case(
        "bnb", LLAMA, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bnb-fp4": case("bnb", NARROW, load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "bnb-gpt2": case("bnb", GPT2, "gpt2", load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "mxfp4": case("mxfp4", GPT_OSS, "gpt_oss"),
}
