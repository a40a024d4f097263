//! gpt-oss (OpenAI, 2025): experts with biases and a clamped gate, attention sinks, and a window in
//! every other layer.

use ir::{Epilogue, Pairs, Vector};

use super::{Described, Family};
use crate::builder::{Builder, Head, Norms};
use crate::config::Config;
use crate::decoder::{SelfAttention, Shape, Usual, window};
use crate::mixture::{ExpertWeights, Mixture};
use crate::module::Module;
use crate::rope::RopeKeys;

pub const FAMILY: Family =
    Family::causal(&["gpt_oss"], &["GptOssForCausalLM"], &[], |config, _| describe(config));

const USUAL: Usual = Usual {
    tokens: 201_088,
    width: 2880,
    inner: 2880,
    layers: 36,
    heads: 64,
    key_value: Some(8),
    head_size: Some(64),
    positions: 131_072,
    is_tied: false,
};

fn describe(config: &Config) -> Described {
    // The gate is what it is, whatever the first says, and the others repeat keys that are read.
    config.pass_over(["hidden_act", "experts_per_token", "initial_context_length"]);
    let shape = Shape::read(config, USUAL)?;
    let mut rope = shape.rope(config, RopeKeys::with_base(150_000.0))?;
    if !config.has(["rope_scaling", "rope_parameters"]) {
        rope.yarn(32.0, 4096, [32.0, 1.0], false);
    }
    let windows =
        shape.windows(config, window(config, Some(128))?, |layer| layer.is_multiple_of(2))?;
    let biased = config.flag("attention_bias", true)?;
    let slope = config.number("swiglu_alpha", 1.702)? as f32;
    let limit = config.number("swiglu_limit", 7.0)? as f32;
    let mixture =
        Mixture::read(config, [128, 4], shape.inner, Epilogue::ClampedGate { slope, limit })?;

    let model = Module::base("model");
    let mut net = Builder::new(Norms::Rms, config.number("rms_norm_eps", 1e-5)?);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let mut attention = SelfAttention { attend: shape.attend(), head_norm: None, rotation };
    for (layer, window) in windows.into_iter().enumerate() {
        let block = model.at("layers").at(layer);

        let module = block.at("self_attn").biased(biased);
        attention.attend.sinks = Some(net.stored(module.tensor("sinks", &[shape.heads.query])));
        let h = net.norm(x, block.at("input_layernorm"));
        let h = attention.with_window(window).run(&mut net, h, &module);
        net.add(x, h, module.at("o_proj"));

        let Mixture { count, inner, .. } = mixture;
        let experts = block.at("mlp.experts").transposed().stacked(count);
        let tensor = experts.tensor("gate_up_proj_bias", &[count, 2 * inner]);
        let up_bias = net.vector(Vector::Unzipped { tensor, columns: 0..inner });
        let down_bias = net.stored(experts.tensor("down_proj_bias", &[count, shape.width]));
        let weights = ExpertWeights {
            gate_up: experts.at("gate_up_proj").alternating(inner),
            down: experts.at("down_proj"),
            biases: Some([up_bias, down_bias]),
        };
        let h = net.norm(x, block.at("post_attention_layernorm"));
        mixture.add(&mut net, x, h, block.at("mlp.router").biased(true), weights);
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}
