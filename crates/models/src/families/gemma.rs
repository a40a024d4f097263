//! Gemma (Gemma Team, 2024): a Llama with scaled embeddings, and norms that scale by `1 + weight`.
//! Gemma 2 adds a norm on each sublayer's result, softcaps and windows. Gemma 3 normalizes heads in
//! place of the softcaps, and rotates otherwise where it has a window.

use ir::{Activation, Extent, Memory, Pairs};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::decoder::{SelfAttention, Shape, Usual, gated, language_model, window};
use crate::rope::RopeKeys;
use crate::{Error, Major, Purpose};

const BIDIRECTIONAL: &str = "use_bidirectional_attention";
const TOKENS: &[(&str, u32)] = &[("pad_token_id", 0), ("eos_token_id", 1), ("bos_token_id", 2)];

pub const FAMILY: Family =
    Family::causal(&["gemma"], &["GemmaForCausalLM"], TOKENS, |config, _| first(config));

pub const GEMMA2: Family =
    Family::causal(&["gemma2"], &["Gemma2ForCausalLM"], TOKENS, |config, _| {
        later(config, false, Memory::Own)
    });

pub const GEMMA3: Family = Family::causal(
    &["gemma3", "gemma3_text"],
    &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    TOKENS,
    |config, purpose| later(config, true, third_memory(config, purpose)?),
);

const USUAL: Usual = Usual {
    tokens: 256_000,
    width: 3072,
    inner: 24_576,
    layers: 28,
    heads: 16,
    key_value: Some(16),
    head_size: Some(256),
    positions: 8192,
    is_tied: true,
};
const USUAL_2: Usual =
    Usual { width: 2304, inner: 9216, layers: 26, heads: 8, key_value: Some(4), ..USUAL };
const USUAL_3: Usual = Usual { tokens: 262_208, positions: 131_072, ..USUAL_2 };

fn first(config: &Config) -> Described {
    config.require(BIDIRECTIONAL, false)?;
    config.pass_over("hidden_activation");
    let shape = Shape::read(config, USUAL)?;
    let rope = shape.rope(config, RopeKeys::USUAL)?;
    let biased = config.flag("attention_bias", false)?;
    // The first checkpoints say `gelu` for its approximation, and version 5 knows it.
    let activation = match (config.text("hidden_act")?, config.saved_by()) {
        (Some("gelu"), Major::Five) => Activation::GeluTanh,
        _ => config.activation("hidden_act", Activation::GeluTanh)?,
    };

    let model = language_model();
    let mut net = Builder::new(Norms::RmsOnePlus, config.number("rms_norm_eps", 1e-6)?);
    let (x, head) =
        shape.embed(&mut net, config, model.at("embed_tokens"), (shape.width as f32).sqrt());
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention = SelfAttention { attend: shape.attend(), head_norm: None, rotation };
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);

        let module = block.at("self_attn").biased(biased);
        let h = net.norm(x, block.at("input_layernorm"));
        let h = attention.run(&mut net, h, &module);
        net.add(x, h, module.at("o_proj"));

        let h = net.norm(x, block.at("post_attention_layernorm"));
        let h = gated(&mut net, h, &block.at("mlp"), shape.inner, activation);
        net.add(x, h, block.at("mlp.down_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm"), head)), Some(rope.positions)))
}

/// EmbeddingGemma is a Gemma 3 that attends in both directions.
fn third_memory(config: &Config, purpose: Purpose) -> Result<Memory, Error> {
    match config.flag(BIDIRECTIONAL, false)? {
        true if purpose == Purpose::Generation => {
            Err(config.lacking(BIDIRECTIONAL, "false, for a model that generates"))
        }
        true => Ok(Memory::Source),
        false => Ok(Memory::Own),
    }
}

fn later(config: &Config, is_third: bool, memory: Memory) -> Described {
    config.require(BIDIRECTIONAL, memory == Memory::Source)?;
    config.pass_over(["hidden_act", "sliding_window_size"]);
    let shape = Shape::read(config, if is_third { USUAL_3 } else { USUAL_2 })?;
    let biased = config.flag("attention_bias", false)?;
    let activation = config.activation("hidden_activation", Activation::GeluTanh)?;
    let cap = |key, usual| {
        Ok::<_, Error>(config.optional(key, (!is_third).then_some(usual))?.map(|it| it as f32))
    };
    let mut attend = Attend::scaled(shape.heads, memory);
    attend.scale = config.number("query_pre_attn_scalar", 256.0)?.powf(-0.5) as f32;
    attend.softcap = cap("attn_logit_softcapping", 50.0)?;
    let (period, rope, local) = if is_third {
        // transformers reads this key, and then leaves the scores as they are.
        config.require_unset("attn_logit_softcapping", "Gemma 3 has no cap on its scores")?;
        let [rope, local] =
            shape.two_ropes(config, ("rope_theta", 1e6), ("rope_local_base_freq", 1e4))?;
        (config.size("sliding_window_pattern", 6, most::LAYERS)?, rope, Some(local))
    } else {
        (2, shape.rope(config, RopeKeys::USUAL)?, None)
    };
    let is_usual = |layer: usize| !(layer + 1).is_multiple_of(period);
    // In both directions, a window has half of its tokens on each side.
    let reach = |window: usize| if memory == Memory::Own { window } else { window / 2 + 1 };
    let windows = shape.windows(config, window(config, Some(4096))?.map(reach), is_usual)?;

    let model = language_model();
    let mut net = Builder::new(Norms::RmsOnePlus, config.number("rms_norm_eps", 1e-6)?);
    let (x, head) =
        shape.embed(&mut net, config, model.at("embed_tokens"), (shape.width as f32).sqrt());
    let global = net.rotation(&rope, Pairs::Halves);
    let local = local.map_or(global, |rope| net.rotation(&rope, Pairs::Halves));
    let head_norm = is_third.then_some(Extent::Shared);
    for (layer, window) in windows.into_iter().enumerate() {
        let block = model.at("layers").at(layer);

        let rotation = Some(if window.is_some() { local } else { global });
        let module = block.at("self_attn").biased(biased);
        let h = net.norm(x, block.at("input_layernorm"));
        let h = SelfAttention { attend, head_norm, rotation }
            .with_window(window)
            .run(&mut net, h, &module);
        net.add_normed(x, h, module.at("o_proj"), block.at("post_attention_layernorm"));

        let h = net.norm(x, block.at("pre_feedforward_layernorm"));
        let h = gated(&mut net, h, &block.at("mlp"), shape.inner, activation);
        net.add_normed(x, h, block.at("mlp.down_proj"), block.at("post_feedforward_layernorm"));
    }
    // In transformers 5 the class that also sees images has a head of its own, with no cap.
    let is_capped =
        config.saved_by() == Major::Four || config.root().text("model_type")? != Some("gemma3");
    let softcap = cap("final_logit_softcapping", 30.0)?.filter(|_| is_capped);
    let head = Head { softcap, ..Head::normed(model.at("norm"), head) };
    // Here the stated limit is already the stretched one.
    Ok((net.finish(x, head), Some(shape.positions)))
}
