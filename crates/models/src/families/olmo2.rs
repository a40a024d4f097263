//! OLMo 2 (OLMo Team, 2024): a Llama whose norms follow its sublayers, and that normalizes all queries
//! together and all keys together.

use ir::{Activation, Extent, Pairs};

use super::llama;
use super::{Described, Family};
use crate::builder::{Builder, Head, Norms};
use crate::config::Config;
use crate::decoder::{SelfAttention, Shape, Usual, gated};
use crate::module::Module;
use crate::rope::RopeKeys;

pub const FAMILY: Family = Family::causal(
    &["olmo2"],
    &["Olmo2ForCausalLM"],
    &[("pad_token_id", 1), ("eos_token_id", 50_279)],
    |config, _| describe(config),
);

fn describe(config: &Config) -> Described {
    let shape = Shape::read(config, Usual { tokens: 50_304, ..llama::USUAL })?;
    let rope = shape.rope(config, RopeKeys::USUAL)?;
    let activation = config.activation("hidden_act", Activation::Silu)?;
    let biased = config.flag("attention_bias", false)?;

    let model = Module::base("model");
    let mut net = Builder::new(Norms::Rms, config.number("rms_norm_eps", 1e-5)?);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention =
        SelfAttention { attend: shape.attend(), head_norm: Some(Extent::Together), rotation };
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);

        let module = block.at("self_attn").biased(biased);
        let h = attention.run(&mut net, x, &module);
        net.add_normed(x, h, module.at("o_proj"), block.at("post_attention_layernorm"));

        let h = gated(&mut net, x, &block.at("mlp"), shape.inner, activation);
        net.add_normed(x, h, block.at("mlp.down_proj"), block.at("post_feedforward_layernorm"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}
