//! StarCoder 2 (Lozhkov et al., 2024): a Mistral with layer norms, biases and no gate.

use ir::{Activation, Pairs};

use super::{Described, Family, gpt2};
use crate::builder::{Builder, Head, Norms};
use crate::config::Config;
use crate::decoder::{SelfAttention, Shape, Usual, window};
use crate::module::Module;
use crate::rope::RopeKeys;

pub const FAMILY: Family =
    Family::causal(&["starcoder2"], &["Starcoder2ForCausalLM"], gpt2::TOKENS, |config, _| {
        describe(config)
    });

const USUAL: Usual = Usual {
    tokens: 49_152,
    width: 3072,
    inner: 12_288,
    layers: 30,
    heads: 24,
    key_value: Some(2),
    head_size: None,
    positions: 4096,
    is_tied: true,
};

fn describe(config: &Config) -> Described {
    config.require("mlp_type", "default")?;
    config.require("norm_type", "layer_norm")?;
    let shape = Shape::read(config, USUAL)?;
    let rope = shape.rope(config, RopeKeys::USUAL)?;
    let activation = config.activation("hidden_act", Activation::GeluTanh)?;
    let biased = config.flag("use_bias", true)?;
    let window = window(config, None)?;

    let model = Module::base("model").biased(biased);
    let mut net = Builder::new(Norms::Layer, config.number("norm_epsilon", 1e-5)?);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention =
        SelfAttention { attend: shape.attend(), head_norm: None, rotation }.with_window(window);
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);

        let h = net.norm(x, block.at("input_layernorm"));
        let h = attention.run(&mut net, h, &block.at("self_attn"));
        net.add(x, h, block.at("self_attn.o_proj"));

        let h = net.norm(x, block.at("post_attention_layernorm"));
        let h = net.activate(h, &[block.at("mlp.c_fc").outputs(shape.inner)], activation);
        net.add(x, h, block.at("mlp.c_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}
