//! Cohere's Command R: a Llama with attention beside the MLP, layer norms, and scaled logits.

use ir::{Activation, Extent, Pairs};

use super::llama;
use super::{Described, Family};
use crate::Major;
use crate::builder::{Builder, Head, Norms};
use crate::config::Config;
use crate::decoder::{SelfAttention, Shape, Usual, gated};
use crate::module::Module;
use crate::rope::RopeKeys;

pub const FAMILY: Family = Family::causal(
    &["cohere"],
    &["CohereForCausalLM"],
    &[("pad_token_id", 0), ("bos_token_id", 5), ("eos_token_id", 255_001)],
    |config, _| describe(config),
);

const USUAL: Usual = Usual {
    tokens: 256_000,
    width: 8192,
    inner: 22_528,
    layers: 40,
    heads: 64,
    positions: 8192,
    is_tied: true,
    ..llama::USUAL
};

fn describe(config: &Config) -> Described {
    config.pass_over("model_max_length");
    let shape = Shape::read(config, USUAL)?;
    let base = if config.saved_by() == Major::Five { 500_000.0 } else { 10_000.0 };
    let rope = shape.rope(config, RopeKeys::with_base(base))?;
    let activation = config.activation("hidden_act", Activation::Silu)?;
    let biased = config.flag("attention_bias", false)?;
    let head_norm = config.flag("use_qk_norm", false)?.then_some(Extent::Head);

    let model = Module::base("model");
    let mut net = Builder::new(Norms::LayerWithoutShift, config.number("layer_norm_eps", 1e-5)?);
    let (x, matrix) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Neighbours));
    let attention = SelfAttention { attend: shape.attend(), head_norm, rotation };
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);
        let normed = net.norm(x, block.at("input_layernorm"));

        let module = block.at("self_attn").biased(biased);
        let h = attention.run(&mut net, normed, &module);
        net.add(x, h, module.at("o_proj"));

        let h = gated(&mut net, normed, &block.at("mlp"), shape.inner, activation);
        net.add(x, h, block.at("mlp.down_proj"));
    }
    let norm = Some((model.at("norm"), config.number("logit_scale", 0.0625)? as f32));
    Ok((net.finish(x, Head { norm, matrix, bias: None, softcap: None }), Some(rope.positions)))
}
