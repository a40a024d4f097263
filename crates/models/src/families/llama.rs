//! Llama (Touvron et al., 2023): RMS norms, rotary embeddings, grouped queries, gated layers.

use ir::{Activation, Heads, Memory, NormKind};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head};
use crate::config::{Config, most};
use crate::module::Module;
use crate::position::Rope;

pub const FAMILY: Family = Family {
    name: "llama",
    model_types: &["llama"],
    architectures: &["LlamaForCausalLM", "LLaMAForCausalLM"],
    token_defaults: &[("bos_token_id", 1), ("eos_token_id", 2)],
    describe,
};

fn describe(config: &Config) -> Described {
    let tokens = config.size("vocab_size", 32_000, most::VOCABULARY)?;
    let width = config.size("hidden_size", 4096, most::WIDTH)?;
    let inner = config.size("intermediate_size", 11_008, most::WIDTH)?;
    let layers = config.size("num_hidden_layers", 32, most::LAYERS)?;
    let query = config.size("num_attention_heads", 32, most::HEADS)?;
    let key_value = config.divisor("num_key_value_heads", query, query)?;
    let size = config.size("head_dim", width / query, most::HEAD_SIZE)?;
    let positions = config.size("max_position_embeddings", 2048, most::POSITIONS)?;
    let rope = Rope::read(config, size, ["head_dim", "num_attention_heads"], positions)?;
    let activation = config.activation("hidden_act", Activation::Silu)?;
    let attention_bias = config.flag("attention_bias", false)?;
    let mlp_bias = config.flag("mlp_bias", false)?;
    let tied = config.flag("tie_word_embeddings", false)?;
    let attend = Attend::scaled(Heads { query, key_value, size }, Memory::Own);

    let model = Module::base("model");
    let mut net = Builder::new(NormKind::Rms, config.number("rms_norm_eps", 1e-6)?);
    let (embeddings, head) = net.vocabulary(model.at("embed_tokens"), [tokens, width], tied);
    let x = net.embed(embeddings, 1.0);
    let angles = net.angles(rope.frequencies);
    for layer in 0..layers {
        let block = model.at("layers").at(layer);

        let attention = block.at("self_attn").biased(attention_bias);
        let h = net.norm(x, block.at("input_layernorm"));
        let h = net.linear(h, &attend.projections(&attention, ["q_proj", "k_proj", "v_proj"]));
        net.rotate(h, attend.heads, angles);
        let h = net.self_attention(h, attend, layer);
        net.add(x, h, attention.at("o_proj"));

        let mlp = block.at("mlp").biased(mlp_bias);
        let h = net.norm(x, block.at("post_attention_layernorm"));
        let h =
            net.gate(h, ["gate_proj", "up_proj"].map(|up| mlp.at(up).outputs(inner)), activation);
        net.add(x, h, mlp.at("down_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}
