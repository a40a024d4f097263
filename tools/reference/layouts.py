"""Tiny versions of every supported layout. Sizes are awkward, and few settings are defaults."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    model_type: str
    config: Json
    dtype: str = "bfloat16"
    generations: int = 12
    # Save the base model alone, so that names lack their prefix and the head is missing.
    headless: bool = False
    # Scale the feed-forward outputs until they pass the range of float16.
    overflowing: bool = False
    # Search with `renormalize_logits`, as Marian's checkpoints ask.
    renormalizes: bool = False
    # Changes to the saved config.json, for spellings that the reference cannot read. None deletes.
    respelled: Json = field(default_factory=dict)
    # Changes to the saved config.json that the reference does read, as PEFT makes when it merges.
    edited: Json = field(default_factory=dict)
    # Tied tables that the file holds again, with other values, as after training them untied.
    apart: tuple[str, ...] = ()
    # The versions of transformers that can save it.
    majors: tuple[int, ...] = (4, 5)
    # The keys of a model that also sees images. `config` is then its `text_config`.
    multimodal: Json | None = None
    # Attend in plain PyTorch, since transformers' default leaves out softcaps and sinks.
    eager: bool = False
    # Generate each token from the whole sequence, as LongRoPE's frequencies depend on its length.
    uncached: bool = False
    # How many of the first generations have no beams.
    greedy: int = 0


T5: Json = {
    "d_model": 22,
    "d_kv": 7,
    "d_ff": 37,
    "num_heads": 3,
    "num_layers": 2,
    "decoder_start_token_id": 0,
}
FLAN: Json = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BART: Json = {
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 41,
    "decoder_ffn_dim": 41,
    "max_position_embeddings": 320,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": 1,
}
LLAMA: Json = {
    "hidden_size": 30,
    "intermediate_size": 43,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 512,
}
LLAMA3_ROPE: Json = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
FALCON: Json = {"num_hidden_layers": 2}
FALCON_7B: Json = FALCON | {"hidden_size": 30, "num_attention_heads": 5}
FALCON_40B: Json = FALCON | {
    "hidden_size": 24,
    "num_attention_heads": 6,
    "num_kv_heads": 2,
    "new_decoder_architecture": True,
}
FALCON_RW: Json = FALCON | {
    "hidden_size": 25,
    "num_attention_heads": 5,
    "alibi": True,
    "bias": True,
    "multi_query": False,
    "parallel_attn": False,
}
REFINED_WEB: Json = {"architectures": ["RWForCausalLM"], "n_layer": 2} | dict.fromkeys(
    [
        "activation",
        "ffn_hidden_size",
        "max_position_embeddings",
        "new_decoder_architecture",
        "num_attention_heads",
        "num_hidden_layers",
        "num_kv_heads",
        "num_ln_in_parallel_attn",
        "rope_theta",
    ]
)
GPT2: Json = {"n_embd": 27, "n_head": 3, "n_layer": 2, "n_positions": 320}
ONE_LAYER: Json = {"num_layers": 1}
SHALLOW_BART: Json = BART | {"encoder_layers": 1, "decoder_layers": 1}
HEAD = ("lm_head.weight",)
GROUPED: Json = LLAMA | {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWED: Json = GROUPED | {"sliding_window": 11}
YARN: Json = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA_2: Json = WINDOWED | {"head_dim": 14, "query_pre_attn_scalar": 9}
GEMMA_3: Json = GEMMA_2 | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_theta": 3000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SIGLIP: Json = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1} | {
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
QWEN_VISION: Json = {"hidden_size": 8, "intermediate_size": 4, "depth": 1, "num_heads": 1} | {
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
GRANITE: Json = GROUPED | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
QWEN_EXPERTS: Json = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 13}
HYBRID: Json = GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
SPARSE_HYBRID: Json = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 17}
NEOX: Json = LLAMA | {"hidden_size": 32, "num_attention_heads": 2}
OPT: Json = {"hidden_size": 24, "ffn_dim": 41, "num_hidden_layers": 2, "num_attention_heads": 4}
MPT: Json = {"d_model": 24, "n_heads": 6, "n_layers": 2, "max_seq_len": 320}


def decoder(model_type: str, config: Json, greedy: int = 1, **others: Any) -> Layout:
    """The search is the same for every family, so a few generations do."""
    return Layout(model_type, config, generations=4, greedy=greedy, **others)


LAYOUTS = {
    "t5": Layout("t5", T5, dtype="float32"),
    "t5-flan": Layout("t5", FLAN | {"num_decoder_layers": 3}, generations=90),
    "t5-ul2": Layout(
        "t5",
        T5
        | {"d_model": 10, "d_kv": 256, "num_heads": 2, "num_layers": 1}
        | {"feed_forward_proj": "gated-silu"},
    ),
    "t5-buckets": Layout(
        "t5",
        FLAN
        | {"num_layers": 3, "num_decoder_layers": 1, "layer_norm_epsilon": 0.01}
        | {"relative_attention_num_buckets": 14, "relative_attention_max_distance": 45},
    ),
    "t5-overflow": Layout("t5", FLAN, dtype="float16", overflowing=True),
    "bart": Layout("bart", BART, dtype="float32", generations=90),
    "bart-headless": Layout("bart", BART | {"decoder_layers": 1}, dtype="float16", headless=True),
    "bart-uneven": Layout(
        "bart",
        BART
        | {"encoder_layers": 1, "decoder_layers": 3, "decoder_ffn_dim": 19}
        | {"encoder_attention_heads": 4, "decoder_attention_heads": 3}
        | {"scale_embedding": True, "activation_function": "relu"},
    ),
    "mt5": Layout("mt5", T5 | {"num_decoder_layers": 1}),
    "marian": Layout(
        "marian",
        BART | {"activation_function": "swish", "scale_embedding": True, "decoder_layers": 1},
        generations=24,
        renormalizes=True,
    ),
    "marian-unshared": Layout(
        "marian", SHALLOW_BART | {"share_encoder_decoder_embeddings": False}, generations=2
    ),
    "pegasus": Layout(
        "pegasus",
        BART | {"d_model": 21, "encoder_attention_heads": 3, "decoder_attention_heads": 1},
        dtype="float32",
    ),
    "mbart": Layout("mbart", BART | {"scale_embedding": True}),
    "mistral": Layout("mistral", LLAMA | {"num_key_value_heads": 1, "sliding_window": 19}),
    "qwen2": Layout("qwen2", LLAMA | {"num_key_value_heads": 3, "tie_word_embeddings": True}),
    "qwen3": Layout("qwen3", LLAMA | {"num_key_value_heads": 1, "head_dim": 18}),
    "llama-2": Layout("llama", LLAMA | {"rms_norm_eps": 1e-5}, dtype="float16", generations=90),
    "llama-3": Layout(
        "llama",
        LLAMA
        | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 18}
        | {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "llama-linear": Layout(
        "llama",
        LLAMA
        | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
        | {"max_position_embeddings": 128, "rope_scaling": {"type": "linear", "factor": 3.0}},
        respelled={"rope_scaling": {"type": "linear", "factor": 3.0}},
    ),
    "falcon-7b": Layout("falcon", FALCON_7B),
    "falcon-7b-old": Layout(
        "falcon",
        FALCON_7B,
        respelled=REFINED_WEB | {"model_type": "RefinedWebModel", "n_head": 5},
        majors=(4,),
    ),
    "falcon-40b": Layout("falcon", FALCON_40B),
    "falcon-40b-old": Layout(
        "falcon",
        FALCON_40B,
        respelled=REFINED_WEB
        | {"model_type": "RefinedWeb", "n_head": 6, "n_head_kv": 2, "multi_query": None},
        majors=(4,),
    ),
    "falcon-11b": Layout(
        "falcon",
        FALCON_40B
        | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 53, "rope_theta": 500042.0}
        | {"tie_word_embeddings": False},
    ),
    "falcon-rw": Layout("falcon", FALCON_RW, majors=(4,)),
    # Version 5 wants heads of an even size, even where nothing rotates.
    "falcon-rw-even": Layout("falcon", FALCON_RW | {"hidden_size": 30}, majors=(5,)),
    "falcon-alibi": Layout("falcon", FALCON_40B | {"alibi": True, "bias": True}),
    "gpt2": Layout("gpt2", GPT2, dtype="float32", headless=True, generations=50),
    "gpt2-untied": Layout(
        "gpt2", GPT2 | {"n_inner": 35, "activation_function": "gelu", "tie_word_embeddings": False}
    ),
    "gpt2-scaled": Layout(
        "gpt2",
        GPT2 | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        majors=(5,),
    ),
    # What the two versions read differently.
    "t5-head-apart": Layout("t5", FLAN | ONE_LAYER, apart=HEAD, majors=(5,)),
    "t5-all-apart": Layout(
        "t5",
        T5 | ONE_LAYER,
        generations=2,
        apart=(*HEAD, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    ),
    "t5-merged": Layout(
        "t5",
        T5 | ONE_LAYER,
        generations=2,
        edited={"tie_word_embeddings": False},
        apart=(*HEAD, "encoder.embed_tokens.weight"),
        majors=(5,),
    ),
    "mt5-head-apart": Layout("mt5", T5 | ONE_LAYER, apart=HEAD, majors=(5,)),
    "mt5-tied": Layout("mt5", T5 | ONE_LAYER | {"tie_word_embeddings": True}, generations=2),
    "bart-head-apart": Layout("bart", SHALLOW_BART, generations=2, apart=HEAD),
    # Version 4 cannot load this back: it leaves both stacks' embeddings random.
    "bart-untied": Layout(
        "bart", SHALLOW_BART | {"tie_word_embeddings": False}, generations=2, majors=(5,)
    ),
    # Its sinusoids are saved, and so rounded.
    "pegasus-untied": Layout(
        "pegasus", SHALLOW_BART | {"tie_word_embeddings": False}, generations=2
    ),
    "llama-head-apart": Layout(
        "llama",
        LLAMA
        | {"num_hidden_layers": 1, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 70.0}},
        generations=2,
        apart=HEAD,
    ),
}
LAYOUTS |= {
    "llama-yarn": decoder("llama", GROUPED | {"rope_scaling": YARN | {"beta_fast": 9.0}}),
    "qwen2-windows": decoder(
        "qwen2",
        WINDOWED | {"use_sliding_window": True, "max_window_layers": 1, "rope_scaling": YARN},
        majors=(5,),
    ),
    "gemma": decoder("gemma", GROUPED | {"head_dim": 14}),
    "gemma-2": decoder(
        "gemma2",
        GEMMA_2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
        eager=True,
        uncached=True,
    ),
    "gemma-3": decoder("gemma3_text", GEMMA_3, eager=True, uncached=True),
    "gemma-3-images": decoder(
        "gemma3",
        GEMMA_3,
        multimodal={"vision_config": SIGLIP, "mm_tokens_per_image": 1},
        eager=True,
        uncached=True,
    ),
    "phi-3": decoder("phi3", WINDOWED),
    "phi-4-long": decoder(
        "phi3",
        GROUPED
        | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 18}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.5, 2.0],
                "long_factor": [3.0, 7.0, 20.0],
            }
        },
        uncached=True,
    ),
    "mixtral": decoder("mixtral", GROUPED | {"num_local_experts": 4}),
    "qwen3-moe": decoder(
        "qwen3_moe",
        GROUPED | QWEN_EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 12},
    ),
    "granite-moe": decoder("granitemoe", GRANITE | {"num_local_experts": 5}),
    "gpt-oss": decoder(
        "gpt_oss",
        WINDOWED
        | {"head_dim": 12, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"intermediate_size": 22, "rope_scaling": YARN | {"truncate": False}},
        eager=True,
        majors=(5,),
    ),
    "granite": decoder("granite", GRANITE),
    "smollm3": decoder("smollm3", GROUPED | {"no_rope_layer_interval": 2}, majors=(5,)),
    "olmo-2": decoder("olmo2", GROUPED),
    "gpt-neox": decoder("gpt_neox", NEOX),
    "gpt-neox-serial": decoder("gpt_neox", NEOX | {"use_parallel_residual": False}),
    "phi-2": decoder("phi", NEOX),
    "gpt-j": decoder("gptj", GPT2 | {"n_embd": 28, "n_head": 2, "rotary_dim": 6}),
    "cohere": decoder("cohere", GROUPED | {"use_qk_norm": True, "logit_scale": 0.7}),
    "starcoder": decoder("gpt_bigcode", GPT2),
    "starcoder-heads": decoder("gpt_bigcode", GPT2 | {"multi_query": False}),
    "starcoder-2": decoder("starcoder2", WINDOWED),
    "opt": decoder("opt", OPT | {"max_position_embeddings": 320}),
    "opt-350m": decoder(
        "opt",
        OPT
        | {"max_position_embeddings": 320, "do_layer_norm_before": False}
        | {"word_embed_proj_dim": 14},
    ),
    "bloom": decoder("bloom", {"hidden_size": 30, "n_head": 6, "n_layer": 2}),
    "mpt": decoder("mpt", MPT | {"attn_config": {"clip_qkv": 1.5}}),
    "m2m-100": decoder("m2m_100", BART | {"forced_eos_token_id": None}),
    "qwen3-next": decoder("qwen3_next", SPARSE_HYBRID, greedy=4, majors=(5,)),
    "qwen3.5": decoder(
        "qwen3_5", HYBRID, multimodal={"vision_config": QWEN_VISION}, greedy=4, majors=(5,)
    ),
    "qwen3.5-moe": decoder("qwen3_5_moe_text", SPARSE_HYBRID, greedy=4, majors=(5,)),
}
