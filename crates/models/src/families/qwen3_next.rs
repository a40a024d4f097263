//! Qwen3-Next and Qwen3.5: hybrids. Most layers have linear attention, whose state does not grow, and
//! the rest have Qwen3's with a gate. Qwen3.5 saves its projections otherwise, and may have no experts.

use ir::{
    Activation, Convolve, DeltaHeads, DeltaRule, Epilogue, Extent, Heads, MOST_TAPS, NormHeads,
    NormKind, Op, Pairs, Value,
};

use super::mixtral::{QWEN_NAMES, sparse_layers};
use super::{Described, Family};
use crate::Error;
use crate::builder::{Builder, Head, Norms};
use crate::config::{Config, most};
use crate::decoder::{SelfAttention, Shape, Usual, gated, language_model};
use crate::mixture::Mixture;
use crate::module::Module;
use crate::rope::{RopeKeys, SHARE};

pub const FAMILY: Family =
    Family::causal(&["qwen3_next"], &["Qwen3NextForCausalLM"], &[], |config, _| {
        describe(config, Variant::Next)
    });

pub const QWEN3_5: Family = Family::causal(
    &["qwen3_5", "qwen3_5_text"],
    &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    &[],
    |config, _| describe(config, Variant::Dense),
);

pub const QWEN3_5_MOE: Family = Family::causal(
    &["qwen3_5_moe", "qwen3_5_moe_text"],
    &["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
    &[],
    |config, _| describe(config, Variant::Sparse),
);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Variant {
    Next,
    /// Qwen3.5, without experts and with them.
    Dense,
    Sparse,
}

const NEXT: Usual = Usual {
    tokens: 151_936,
    width: 2048,
    inner: 5632,
    layers: 48,
    heads: 16,
    key_value: Some(2),
    head_size: Some(256),
    positions: 32_768,
    is_tied: false,
};
const SPARSE: Usual = Usual { tokens: 248_320, layers: 40, ..NEXT };
const DENSE: Usual = Usual { width: 4096, inner: 12_288, layers: 32, key_value: Some(4), ..SPARSE };

fn describe(config: &Config, variant: Variant) -> Described {
    config.require("attn_output_gate", true)?;
    config.require("use_sliding_window", false)?;
    let (usual, experts) = match variant {
        Variant::Next => (NEXT, Some([512, 10])),
        Variant::Dense => (DENSE, None),
        Variant::Sparse => (SPARSE, Some([256, 8])),
    };
    let shape = Shape::read(config, usual)?;
    let rope = shape.rope(config, RopeKeys { share: Some((SHARE, 0.25)), ..RopeKeys::USUAL })?;
    let biased = config.flag("attention_bias", false)?;
    let epsilon = config.number("rms_norm_eps", 1e-6)?;
    // The convolution has the same activation, and only this one.
    let silu =
        config.choice("hidden_act", &[("silu", Activation::Silu)])?.unwrap_or(Activation::Silu);
    let interval = config.size("full_attention_interval", 4, most::LAYERS)?;
    let are_linear = shape
        .layer_types(config, "linear_attention", |layer| !(layer + 1).is_multiple_of(interval))?;
    let linear = LinearAttention::read(config, variant, epsilon)?;
    let inner = config.size("moe_intermediate_size", 512, most::WIDTH)?;
    let shared_inner = config.size("shared_expert_intermediate_size", 512, most::WIDTH)?;
    let mut mixture = experts
        .map(|usual| Mixture::read(config, usual, inner, Epilogue::Gate(silu)))
        .transpose()?;
    if let Some(mixture) = mixture.as_mut().filter(|_| variant == Variant::Next) {
        mixture.renormalizes = config.flag("norm_topk_prob", true)?;
    }
    let is_sparse = sparse_layers(config)?;

    let model = language_model();
    let mut net = Builder::new(Norms::RmsOnePlus, epsilon);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention =
        SelfAttention { attend: shape.attend(), head_norm: Some(Extent::Shared), rotation };
    for (layer, is_linear) in are_linear.into_iter().enumerate() {
        let block = model.at("layers").at(layer);

        let h = net.norm(x, block.at("input_layernorm"));
        if is_linear {
            linear.add(&mut net, x, h, &block.at("linear_attn"));
        } else {
            add_gated_attention(&mut net, x, h, &attention, &block.at("self_attn").biased(biased));
        }

        let h = net.norm(x, block.at("post_attention_layernorm"));
        let mlp = block.at("mlp");
        let Some(mixture) = mixture.filter(|_| variant == Variant::Sparse || is_sparse(layer))
        else {
            let h = gated(&mut net, h, &mlp, shape.inner, silu);
            net.add(x, h, mlp.at("down_proj"));
            continue;
        };
        // The shared expert's gate is one number, so it may come before the last projection.
        let shared = gated(&mut net, h, &mlp.at("shared_expert"), shared_inner, silu);
        net.multiply(shared, h, mlp.at("shared_expert_gate").outputs(1), Activation::Sigmoid);
        net.add(x, shared, mlp.at("shared_expert.down_proj"));
        mixture.add(
            &mut net,
            x,
            h,
            mlp.at("gate"),
            mixture.weights(config, &mlp.at("experts"), QWEN_NAMES),
        );
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}

fn add_gated_attention(
    net: &mut Builder,
    x: Value,
    input: Value,
    attention: &SelfAttention,
    module: &Module,
) {
    let Heads { query, key_value, size } = attention.attend.heads;
    let [queries, gate] = module.at("q_proj").interleaved(query, [size; 2]);
    let [keys, values] = ["k_proj", "v_proj"].map(|name| module.at(name).outputs(key_value * size));
    let h = net.linear(input, &[queries, keys, values]);
    let h = attention.run_projected(net, h, module);
    net.multiply(h, input, gate, Activation::Sigmoid);
    net.add(x, h, module.at("o_proj"));
}

/// Gated DeltaNet (Yang et al., 2024).
struct LinearAttention {
    variant: Variant,
    heads: DeltaHeads,
    taps: usize,
    epsilon: f32,
}

impl LinearAttention {
    fn read(config: &Config, variant: Variant, epsilon: f64) -> Result<Self, Error> {
        let values = config.size("linear_num_value_heads", 32, most::HEADS)?;
        let heads = DeltaHeads {
            keys: config.divisor("linear_num_key_heads", 16, values)?,
            key_size: config.size("linear_key_head_dim", 128, DeltaRule::MOST_KEY_SIZE)?,
            values,
            value_size: config.size("linear_value_head_dim", 128, most::HEAD_SIZE)?,
        };
        let taps = config.size("linear_conv_kernel_dim", 4, MOST_TAPS)?;
        Ok(Self { variant, heads, taps, epsilon: epsilon as f32 })
    }

    fn add(&self, net: &mut Builder, x: Value, input: Value, module: &Module) {
        let Self { variant, heads, taps, epsilon } = *self;
        let DeltaHeads { keys, key_size, values, value_size } = heads;
        let (fused, z, gates) = if variant == Variant::Next {
            let group = values / keys;
            let shares = [key_size, key_size, group * value_size, group * value_size];
            let [q, k, v, z] = module.at("in_proj_qkvz").interleaved(keys, shares);
            ([q, k, v], z, module.at("in_proj_ba").interleaved(keys, [group; 2]))
        } else {
            let fused = module.at("in_proj_qkv").interleaved(1, heads.widths());
            let gates = ["in_proj_b", "in_proj_a"].map(|name| module.at(name).outputs(values));
            (fused, module.at("in_proj_z").outputs(values * value_size), gates)
        };
        let projected = net.linear(input, &fused);
        let width = net.width(projected);
        let weights = net.stored(module.tensor("conv1d.weight", &[width, 1, taps]));
        let mixed = net.value(width);
        net.push(Op::Convolve(Convolve { input: projected, weights, taps, output: mixed }));

        let gates = net.scores(input, &gates);
        let [rates, shifts] =
            ["A_log", "dt_bias"].map(|name| net.stored(module.tensor(name, &[values])));
        let value = net.value(values * value_size);
        net.push(Op::DeltaRule(DeltaRule {
            input: mixed,
            gates,
            rates,
            shifts,
            heads,
            output: value,
        }));

        // Unlike the model's other norms, this one scales by its weights as they are.
        let scales = net.stored(module.tensor("norm.weight", &[value_size]));
        let heads = Heads { query: values, key_value: 0, size: value_size };
        net.push(Op::NormHeads(NormHeads {
            kind: NormKind::Rms,
            value,
            heads,
            extent: Extent::Shared,
            scales,
            epsilon,
        }));
        net.multiply(value, input, z, Activation::Silu);
        net.add(x, value, module.at("out_proj"));
    }
}
