//! Nomic (Nussbaum et al., 2024) and GTE (Zhang et al., 2024): BERT with rotary embeddings and gated
//! layers. Their first checkpoints came with code of their own, whose keys are read here too.

use ir::{Activation, Heads, Memory, Pairs};

use super::{Described, Family, bert};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::decoder::SelfAttention;
use crate::heads::{EncoderHeads, output_bias};
use crate::module::{Module, Projection};
use crate::rope::{Rope, RopeKeys, power};
use crate::tying::Vocabulary;
use crate::{Error, Purpose};

pub const NOMIC: Family = Family {
    name: "nomic_bert",
    model_types: &["nomic_bert"],
    other_purposes: &[
        Purpose::Features,
        Purpose::Sequences,
        Purpose::Tokens,
        Purpose::Masks,
        Purpose::Sparse,
    ],
    describe: nomic,
    ..bert::FAMILY
};

/// The code of GTE's first checkpoints answers questions too.
pub const GTE: Family =
    Family { name: "gte", model_types: &["gte", "new"], describe: gte, ..bert::FAMILY };

/// What the two differ in.
struct Variant<'a> {
    model: Module,
    tokens: usize,
    positions: usize,
    types: usize,
    activation: Activation,
    rope: Rope,
    embedding_norm: &'a str,
    blocks: &'a str,
    /// The layers of a block, given its module and the MLP's inner width.
    layers: &'a dyn Fn(&Module, usize) -> Layers,
    heads: EncoderHeads,
}

struct Layers {
    qkv: Module,
    gate_up: [Projection; 2],
    /// The last projection of each sublayer, and the norm after it.
    attention: [Module; 2],
    mlp: [Module; 2],
}

fn attention_heads(config: &Config) -> Result<Heads, Error> {
    let width = config.size(["hidden_size", "n_embd"], 768, most::WIDTH)?;
    let heads = config.heads(["num_attention_heads", "n_head"], 12, width)?;
    config.require("head_dim", heads.size).map(|()| heads)
}

fn nomic(config: &Config, purpose: Purpose) -> Described {
    for key in [
        "causal",
        "prenorm",
        "parallel_block",
        "use_rms_norm",
        "rotary_emb_interleaved",
        "qkv_proj_bias",
        "mlp_fc1_bias",
        "mlp_fc2_bias",
    ] {
        config.require(key, false)?;
    }
    config.require("rotary_emb_fraction", 1)?;
    config.require("moe_every_n_layers", 0)?;
    config.require("activation_function", "swiglu")?;
    config.require_unset("rotary_emb_scale_base", "xPos is not supported")?;
    // Its own code stretches the rotation only beyond the length that it was trained on.
    config.pass_over("rotary_scaling_factor");
    let positions = ["max_position_embeddings", "max_trained_positions"];
    let positions = config.size(positions, 2048, most::POSITIONS)?;
    let base = config.number("rotary_emb_base", 1000.0)?;
    let size = attention_heads(config)?.size;
    let activation = config.activation("hidden_act", Activation::Silu)?;
    let model = Module::base("nomic_bert").or(&Module::top().at("bert"));
    let top = Module::top().biased(true);
    let head = top.at("cls.predictions");
    let variant = Variant {
        tokens: config.size("vocab_size", 30_528, most::VOCABULARY)?,
        positions,
        types: config.index("type_vocab_size", 2, most::VOCABULARY)?,
        activation,
        rope: Rope::read(config, RopeKeys::with_base(base), size, positions)?,
        embedding_norm: "emb_ln",
        blocks: "encoder.layers",
        layers: &|block, inner| Layers {
            qkv: block.at("attn.Wqkv"),
            gate_up: ["mlp.fc12", "mlp.fc11"].map(|name| block.at(name).outputs(inner)),
            attention: ["attn.out_proj", "norm1"].map(|name| block.at(name)),
            mlp: ["mlp.fc2", "norm2"].map(|name| block.at(name)),
        },
        heads: EncoderHeads {
            pool: (model.at("pooler.dense").biased(true), Activation::Tanh),
            labels: top.at("classifier"),
            transform: (head.at("transform.dense"), activation),
            norm: head.at("transform.layer_norm"),
            output: head.at("decoder"),
            output_bias: head.at("decoder").or(&head),
        },
        model,
    };
    describe(config, purpose, variant)
}

fn gte(config: &Config, purpose: Purpose) -> Described {
    config.require("position_embedding_type", "rope")?;
    config.require("layer_norm_type", "layer_norm")?;
    config.require("pack_qkv", true)?;
    config.require("logn_attention_scale", false)?;
    let positions = config.size("max_position_embeddings", 8192, most::POSITIONS)?;
    let model = Module::base("gte").or(&Module::top().at("new")).biased(true);
    let top = Module::top().biased(true);
    let head = top.at("lm_head");
    let variant = Variant {
        tokens: config.size("vocab_size", 250_048, most::VOCABULARY)?,
        positions,
        types: config.index("type_vocab_size", 1, most::VOCABULARY)?,
        activation: config.activation("hidden_act", Activation::Gelu)?,
        rope: gte_rope(config, positions)?,
        embedding_norm: "embeddings.LayerNorm",
        blocks: "encoder.layer",
        layers: &|block, inner| {
            let [up, gate] = block.at("mlp.up_gate_proj").biased(false).interleaved(1, [inner; 2]);
            Layers {
                qkv: block.at("attention.qkv_proj"),
                gate_up: [gate, up],
                attention: ["attention.o_proj", "attn_ln"].map(|name| block.at(name)),
                mlp: ["mlp.down_proj", "mlp_ln"].map(|name| block.at(name)),
            }
        },
        heads: EncoderHeads {
            pool: (model.at("pooler.dense"), Activation::Tanh),
            labels: top.at("classifier"),
            transform: (head.at("dense"), Activation::Gelu),
            norm: head.at("norm"),
            output: head.at("decoder"),
            output_bias: output_bias(config, &head.at("decoder"), head.clone()),
        },
        model,
    };
    describe(config, purpose, variant)
}

/// GTE's own code has a scaling, `ntk`, that multiplies the base and slows every wave a little.
fn gte_rope(config: &Config, positions: usize) -> Result<Rope, Error> {
    let size = attention_heads(config)?.size;
    let base = if config.text("model_type")? == Some("new") { 10_000.0 } else { 160_000.0 };
    let scaling = config.object("rope_scaling")?;
    let Some(ntk) = scaling.filter(|it| it.value("type").is_some_and(|kind| kind == "ntk")) else {
        return Rope::read(config, RopeKeys::with_base(base), size, positions);
    };
    ntk.require_unset("mixed_b", "it is not supported")?;
    let factor = ntk.number("factor", None)?;
    let base = config.number("rope_theta", base)?;
    Rope::read_from(config, None, RopeKeys::USUAL, size, positions)?;
    let mut rope = Rope::plain(base * factor, size, positions);
    let slowing = power(factor as f32, 2.0 / size as f32);
    rope.frequencies.iter_mut().for_each(|frequency| *frequency /= slowing);
    Ok(rope)
}

fn describe(config: &Config, purpose: Purpose, variant: Variant) -> Described {
    let Variant { model, tokens, positions, types, activation, .. } = variant;
    let heads = attention_heads(config)?;
    let width = heads.query * heads.size;
    let inner = config.size(["intermediate_size", "n_inner"], 3072, most::WIDTH)?;
    let layers = config.size(["num_hidden_layers", "n_layer"], 12, most::LAYERS)?;
    let tied = config.flag("tie_word_embeddings", true)?;

    let epsilon = config.number(["layer_norm_eps", "layer_norm_epsilon"], 1e-12)?;
    let mut net = Builder::new(Norms::Layer, epsilon);
    let words = model.at("embeddings.word_embeddings");
    let vocabulary = Vocabulary::new(config, [tokens, width], tied, words, &variant.heads.output);
    let words = vocabulary.embeddings(&mut net);
    let mut x = net.embed(words, 1.0);
    if types > 0 {
        net.add_segments(x, model.at("embeddings.token_type_embeddings"), types);
    }
    x = net.norm(x, model.at(variant.embedding_norm));
    let rotation = Some(net.rotation(&variant.rope, Pairs::Halves));
    let attend = Attend::scaled(heads, Memory::Source);
    for layer in 0..layers {
        let block = model.at(variant.blocks).at(layer);
        let Layers { qkv, gate_up, attention: [out, first], mlp: [down, second] } =
            (variant.layers)(&block, inner);
        x = net.sublayer(x, false, [first, out], |net, h| {
            let h = net.linear(h, &qkv.interleaved(1, [width; 3]));
            SelfAttention { attend, head_norm: None, rotation }.run_projected(net, h, &block)
        });
        x = net.sublayer(x, false, [second, down], |net, h| net.gate(h, gate_up, activation));
    }
    Ok((variant.heads.finish(net, x, config, purpose, &vocabulary)?, Some(positions)))
}
