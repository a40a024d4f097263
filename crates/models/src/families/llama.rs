//! Llama (Touvron et al., 2023): RMS norms, rotary embeddings, grouped queries, gated layers.
//! Mistral, Qwen2 and Qwen3 each add one thing to its attention.

use ir::{Activation, Heads, Memory, NormKind};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head};
use crate::config::{Config, most};
use crate::module::Module;
use crate::position::Rope;
use crate::tying::embeddings_and_head;

pub const FAMILY: Family = Family {
    name: "llama",
    model_types: &["llama"],
    architectures: &["LlamaForCausalLM", "LLaMAForCausalLM"],
    token_defaults: &[("bos_token_id", 1), ("eos_token_id", 2)],
    encoder_tasks: &[],
    describe: |config, _| describe(config, Variant::Llama),
};

pub const MISTRAL: Family = Family {
    name: "mistral",
    model_types: &["mistral"],
    architectures: &["MistralForCausalLM"],
    describe: |config, _| describe(config, Variant::Mistral),
    ..FAMILY
};

pub const QWEN2: Family = Family {
    name: "qwen2",
    model_types: &["qwen2"],
    architectures: &["Qwen2ForCausalLM"],
    token_defaults: &[],
    encoder_tasks: &[],
    describe: |config, _| describe(config, Variant::Qwen2),
};

pub const QWEN3: Family = Family {
    name: "qwen3",
    model_types: &["qwen3"],
    architectures: &["Qwen3ForCausalLM"],
    describe: |config, _| describe(config, Variant::Qwen3),
    ..QWEN2
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Variant {
    Llama,
    /// Sliding-window attention: a token sees only the latest tokens before it.
    Mistral,
    /// Queries, keys and values have biases.
    Qwen2,
    /// Each head of the queries and the keys is normalized.
    Qwen3,
}

fn describe(config: &Config, variant: Variant) -> Described {
    let is_qwen = matches!(variant, Variant::Qwen2 | Variant::Qwen3);
    // Where `layer_types` is given, that says which layers have a window.
    if config.flag("use_sliding_window", false)? && is_qwen && !config.has("layer_types") {
        config.require_unset("use_sliding_window", "a window on some layers is not supported")?;
    }
    // The defaults of each variant's configuration class in transformers.
    let (tokens, inner, positions, key_value) = match variant {
        Variant::Llama => (32_000, 11_008, 2048, None),
        Variant::Mistral => (32_000, 14_336, 131_072, Some(8)),
        Variant::Qwen2 | Variant::Qwen3 => (151_936, 22_016, 32_768, Some(32)),
    };
    let tokens = config.size("vocab_size", tokens, most::VOCABULARY)?;
    let width = config.size("hidden_size", 4096, most::WIDTH)?;
    let inner = config.size("intermediate_size", inner, most::WIDTH)?;
    let layers = config.size("num_hidden_layers", 32, most::LAYERS)?;
    let query = config.size("num_attention_heads", 32, most::HEADS)?;
    let key_value = key_value.filter(|_| !config.is_null("num_key_value_heads")).unwrap_or(query);
    let key_value = config.divisor("num_key_value_heads", key_value, query)?;
    let size = config.size(
        "head_dim",
        if variant == Variant::Qwen3 { 128 } else { width / query },
        most::HEAD_SIZE,
    )?;
    let positions = config.size("max_position_embeddings", positions, most::POSITIONS)?;
    let rope = Rope::read(config, size, ["head_dim", "num_attention_heads"], positions)?;
    let activation = config.activation("hidden_act", Activation::Silu)?;
    let attention_bias = matches!(variant, Variant::Llama | Variant::Qwen3)
        && config.flag("attention_bias", false)?;
    let mlp_bias = variant == Variant::Llama && config.flag("mlp_bias", false)?;
    let tied = config.flag("tie_word_embeddings", false)?;
    let mut attend = Attend::scaled(Heads { query, key_value, size }, Memory::Own);

    let model = Module::base("model");
    let mut net = Builder::new(NormKind::Rms, config.number("rms_norm_eps", 1e-6)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("embed_tokens"), [tokens, width], tied);
    let positions = rope.positions;
    if variant == Variant::Mistral && !config.is_null("sliding_window") {
        attend.window = Some(config.size("sliding_window", 4096, most::POSITIONS)?);
    }
    let x = net.embed(embeddings, 1.0);
    let angles = net.angles(rope.frequencies);
    for layer in 0..layers {
        let block = model.at("layers").at(layer);

        let attention = block.at("self_attn").biased(attention_bias);
        let h = net.norm(x, block.at("input_layernorm"));
        let inputs = attention.clone().biased(attention_bias || variant == Variant::Qwen2);
        let h = net.linear(h, &attend.projections(&inputs, ["q_proj", "k_proj", "v_proj"]));
        if variant == Variant::Qwen3 {
            net.norm_heads(h, attend.heads, [attention.at("q_norm"), attention.at("k_norm")]);
        }
        net.rotate(h, attend.heads, angles);
        let h = net.self_attention(h, attend, layer);
        net.add(x, h, attention.at("o_proj"));

        let mlp = block.at("mlp").biased(mlp_bias);
        let h = net.norm(x, block.at("post_attention_layernorm"));
        let h =
            net.gate(h, ["gate_proj", "up_proj"].map(|up| mlp.at(up).outputs(inner)), activation);
        net.add(x, h, mlp.at("down_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(positions)))
}
