//! Phi-3 (Abdin et al., 2024) and Phi-4: a Llama with fused projections, which may rotate only a part
//! of each head.

use ir::{Activation, Pairs};

use super::llama;
use super::{Described, Family};
use crate::builder::{Builder, Head, Norms};
use crate::config::Config;
use crate::decoder::{SelfAttention, Shape, Usual, window};
use crate::module::Module;
use crate::rope::{RopeKeys, SHARE, Scaling};

pub const FAMILY: Family = Family::causal(
    &["phi3"],
    &["Phi3ForCausalLM"],
    &[("bos_token_id", 1), ("eos_token_id", 32_000), ("pad_token_id", 32_000)],
    |config, _| describe(config),
);

const USUAL: Usual =
    Usual { tokens: 32_064, width: 3072, inner: 8192, positions: 4096, ..llama::USUAL };

const ROPE: RopeKeys = RopeKeys {
    share: Some((SHARE, 1.0)),
    // The first checkpoints have other names for LongRoPE.
    scalings: &[
        ("default", Scaling::None),
        ("longrope", Scaling::LongRope),
        ("su", Scaling::LongRope),
        ("yarn", Scaling::LongRope),
    ],
    original: Some(4096),
    ..RopeKeys::USUAL
};

fn describe(config: &Config) -> Described {
    config.pass_over("original_max_position_embeddings");
    ["attention_bias", "mlp_bias", "lm_head_bias"]
        .into_iter()
        .try_for_each(|key| config.require(key, false))?;
    let shape = Shape::read(config, USUAL)?;
    let rope = shape.rope(config, ROPE)?;
    let activation = config.activation("hidden_act", Activation::Silu)?;
    let window = window(config, None)?;
    let heads = shape.heads;
    let shares = [heads.query, heads.key_value, heads.key_value].map(|count| count * heads.size);

    let model = Module::base("model");
    let mut net = Builder::new(Norms::Rms, config.number("rms_norm_eps", 1e-5)?);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention =
        SelfAttention { attend: shape.attend(), head_norm: None, rotation }.with_window(window);
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);

        let h = net.norm(x, block.at("input_layernorm"));
        let h = net.linear(h, &block.at("self_attn.qkv_proj").interleaved(1, shares));
        let h = attention.run_projected(&mut net, h, &block);
        net.add(x, h, block.at("self_attn.o_proj"));

        let h = net.norm(x, block.at("post_attention_layernorm"));
        let h =
            net.gate(h, block.at("mlp.gate_up_proj").interleaved(1, [shape.inner; 2]), activation);
        net.add(x, h, block.at("mlp.down_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}
