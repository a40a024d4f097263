//! Tiny models that between them use every operation but the adapters', in sizes that fit no tile.

use engine::{Float, Options, Quantization, Quantize, Requested};
use ir::Split;
use serde_json::{Value, json};

/// More than the threads of a pick.
pub const VOCABULARY: usize = 301;
/// Enough rows for the largest matrix kernel, and for two pages to each warp of attention.
const LONGEST_INPUT: usize = 131;
/// Enough rows to be sent in slices. A quick run leaves the larger kernels to whole models.
const SPLIT_INPUT: usize = 35;

pub struct Case {
    pub name: String,
    pub config: Value,
    pub options: Options,
    pub longest_input: usize,
    /// The most that a log-probability may differ from the plain interpreter's.
    pub tolerance: f32,
}

const PRECISIONS: [(Float, Option<Quantization>, f32); 5] = [
    (Float::Float32, None, 1e-4),
    (Float::Float16, None, 0.02),
    (Float::Bfloat16, None, 0.08),
    (Float::Float16, Some(Quantization::Int8), 0.08),
    (Float::Float16, Some(Quantization::Int4), 0.08),
];

const PLACEMENTS: [(usize, Split); 5] = [
    (1, Split::Whole),
    (2, Split::TensorParallel),
    (2, Split::Layers),
    (4, Split::TensorParallel),
    (4, Split::Layers),
];

/// Each has at least as many layers as there are `devices`, and heads that they divide.
fn models(devices: usize) -> [(&'static str, Value); 15] {
    let layers = devices.max(2);
    [
        (
            "llama",
            json!({"model_type": "llama", "hidden_size": 72, "intermediate_size": 330,
                "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 12,
                "num_hidden_layers": layers, "attention_bias": true, "mlp_bias": true}),
        ),
        (
            "llama-128",
            json!({"model_type": "llama", "hidden_size": 64, "intermediate_size": 64,
                "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128,
                "num_hidden_layers": 1}),
        ),
        ("gpt2", json!({"model_type": "gpt2", "n_embd": 36, "n_head": 4, "n_layer": layers})),
        (
            "falcon-alibi",
            json!({"model_type": "falcon", "hidden_size": 60, "num_attention_heads": 20,
                "ffn_hidden_size": 50, "num_hidden_layers": layers, "alibi": true}),
        ),
        (
            "falcon",
            json!({"model_type": "falcon", "hidden_size": 48, "num_attention_heads": 8,
                "num_kv_heads": 4, "new_decoder_architecture": true, "bias": true,
                "ffn_hidden_size": 70, "num_hidden_layers": layers}),
        ),
        (
            "t5",
            json!({"model_type": "t5", "d_model": 40, "d_ff": 52, "num_heads": 4, "d_kv": 10,
                "num_layers": 3, "num_decoder_layers": layers, "tie_word_embeddings": false,
                "feed_forward_proj": "gated-gelu", "relative_attention_max_distance": 40}),
        ),
        (
            "t5-wide-heads",
            json!({"model_type": "t5", "d_model": 16, "d_ff": 1400, "num_heads": 1, "d_kv": 256,
                "num_layers": 1, "tie_word_embeddings": false}),
        ),
        (
            "bart",
            json!({"model_type": "bart", "d_model": 32, "encoder_layers": 2,
                "decoder_layers": layers, "encoder_attention_heads": 4, "encoder_ffn_dim": 40,
                "decoder_attention_heads": 8, "decoder_ffn_dim": 44}),
        ),
        (
            "mistral",
            json!({"model_type": "mistral", "hidden_size": 40, "intermediate_size": 40,
                "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": layers,
                "sliding_window": 21}),
        ),
        (
            "qwen3",
            json!({"model_type": "qwen3", "hidden_size": 24, "intermediate_size": 40, "head_dim": 38,
                "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}),
        ),
        // Its norms add 1 to their random weights, which a large epsilon makes up for.
        (
            "gemma2",
            json!({"model_type": "gemma2", "hidden_size": 28, "intermediate_size": 40, "head_dim": 10,
                "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers,
                "sliding_window": 21, "query_pre_attn_scalar": 10, "attn_logit_softcapping": 2,
                "final_logit_softcapping": 2, "rms_norm_eps": 4}),
        ),
        // Every token has every expert, since a little rounding could change a choice.
        (
            "gpt-oss",
            json!({"model_type": "gpt_oss", "hidden_size": 24, "intermediate_size": 20, "head_dim": 8,
                "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": layers,
                "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 21}),
        ),
        // So do these. The epsilon also keeps the norm of a head whose output is near zero from
        // magnifying its rounding.
        (
            "qwen3.5",
            json!({"model_type": "qwen3_5_text", "hidden_size": 24, "intermediate_size": 20, "head_dim": 16,
                "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": layers,
                "full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 4,
                "linear_key_head_dim": 10, "linear_value_head_dim": 6, "rms_norm_eps": 1}),
        ),
        (
            "bert",
            json!({"model_type": "bert", "hidden_size": 40, "intermediate_size": 52, "num_labels": 19,
                "num_attention_heads": 4, "num_hidden_layers": 2,
                "architectures": ["BertForSequenceClassification"]}),
        ),
        (
            "bart-labels",
            json!({"model_type": "bart", "d_model": 16, "encoder_layers": 1, "encoder_ffn_dim": 20,
                "decoder_layers": layers, "encoder_attention_heads": 4, "decoder_ffn_dim": 20,
                "decoder_attention_heads": 4, "architectures": ["BartForSequenceClassification"]}),
        ),
    ]
}

/// Every model in every precision and placement that the devices have and the wishes allow.
pub fn all(options: &Options, is_quick: bool) -> Vec<Case> {
    let gpus = &options.gpus.described;
    let requested = &options.requested;
    let has_bfloat16 = gpus.iter().all(|gpu| gpu.capability >= cuda::BFLOAT16_CAPABILITY);
    let precisions =
        PRECISIONS.into_iter().filter(|&(float, quantization, _)| match requested.quantize {
            Quantize::To(to) => quantization == Some(to),
            _ if requested.dtype.is_some() => {
                requested.dtype == Some(float) && quantization.is_none()
            }
            _ => has_bfloat16 || float != Float::Bfloat16,
        });
    let precisions: Vec<_> = precisions.collect();
    let placements = PLACEMENTS.into_iter().filter(|&(shards, _)| shards <= gpus.len().max(1));
    let mut cases = Vec::new();
    for (turn, (shards, split)) in placements.enumerate() {
        let longest_input = if is_quick && shards > 1 { SPLIT_INPUT } else { LONGEST_INPUT };
        for (index, (model, mut config)) in models(shards).into_iter().enumerate() {
            config["vocab_size"] = VOCABULARY.into();
            // These two have one layer, and are there for the size of their heads.
            let is_too_small = ["t5-wide-heads", "llama-128"].contains(&model) && shards > 1;
            // An encoder alone has one layer of cache, so it is never split by layers.
            let is_too_small = is_too_small || (model, split) == ("bert", Split::Layers);
            let is_due = |at: usize| !is_quick || at == (turn + index) % precisions.len();
            for (at, &(float, quantization, tolerance)) in precisions.iter().enumerate() {
                if is_too_small || !is_due(at) {
                    continue;
                }
                let mut options = options.clone();
                options.gpus.described.truncate(shards);
                options.requested = Requested {
                    dtype: Some(float),
                    quantize: quantization.map_or(Quantize::Never, Quantize::To),
                    shards: Some(shards),
                    split: Some(split),
                    max_total_tokens: Some(longest_input + 16),
                    max_batch_total_tokens: Some(3 * LONGEST_INPUT),
                    max_batch_prefill_tokens: Some(2 * longest_input),
                    ..Requested::default()
                };
                let precision = quantization.map_or(float.to_string(), |to| to.to_string());
                let placement = match split {
                    Split::Whole => "whole".into(),
                    Split::TensorParallel => format!("tensor/{shards}"),
                    Split::Layers => format!("layers/{shards}"),
                };
                let name = format!("{model:14}{precision:10}{placement:8}");
                // A CPU rounds a quantized product's inputs to 8 bits too.
                let slack = if gpus.is_empty() && quantization.is_some() { 2.0 } else { 1.0 };
                let tolerance = slack * tolerance;
                cases.push(Case {
                    name,
                    config: config.clone(),
                    options,
                    longest_input,
                    tolerance,
                });
            }
        }
    }
    cases
}
