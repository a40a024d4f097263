//! ModernBERT (Warner et al., 2024): an encoder with rotary embeddings, gated layers and a norm before
//! each sublayer. Most layers see only the tokens nearby, and rotate otherwise.

use ir::{Activation, Mean, Memory, Op, Pairs, Vector};

use super::{Described, Family, bert};
use crate::Purpose;
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::decoder::{SelfAttention, Shape, Usual};
use crate::module::Module;
use crate::tying::Vocabulary;

pub const FAMILY: Family =
    Family { name: "modernbert", model_types: &["modernbert"], describe, ..bert::FAMILY };

const USUAL: Usual = Usual {
    tokens: 50_368,
    width: 768,
    inner: 1152,
    layers: 22,
    heads: 12,
    key_value: None,
    head_size: None,
    positions: 8192,
    is_tied: true,
};

fn describe(config: &Config, purpose: Purpose) -> Described {
    config.require_unset("rope_scaling", "ModernBERT's rotation is not stretched")?;
    config.pass_over(["layer_norm_eps", "sparse_prediction", "sparse_pred_ignore_index"]);
    let shape = Shape::read(config, USUAL)?;
    let Shape { tokens, width, inner, .. } = shape;
    let activation = config.activation("hidden_activation", Activation::Gelu)?;
    let has_attention_bias = config.flag("attention_bias", false)?;
    let has_mlp_bias = config.flag("mlp_bias", false)?;
    let global = ("global_rope_theta", 160_000.0);
    // A null means that the two kinds of layer rotate alike.
    let local = if config.is_null("local_rope_theta") { global } else { ("local_rope_theta", 1e4) };
    let ropes = shape.two_ropes(config, global, local)?;
    let period = config.size("global_attn_every_n_layers", 3, most::LAYERS)?;
    let window = config.size("local_attention", 128, most::POSITIONS)? / 2 + 1;
    let windows = shape.windows(config, Some(window), |layer| !layer.is_multiple_of(period))?;

    let model = Module::base("model");
    let top = Module::top();
    let norms =
        if config.flag("norm_bias", false)? { Norms::Layer } else { Norms::LayerWithoutShift };
    let mut net = Builder::new(norms, config.number("norm_eps", 1e-5)?);
    let words = model.at("embeddings.tok_embeddings");
    let output = top.at("decoder");
    let vocabulary = Vocabulary::new(config, [tokens, width], shape.is_tied, words, &output);
    let words = vocabulary.embeddings(&mut net);
    let x = net.embed(words, 1.0);
    let x = net.norm(x, model.at("embeddings.norm"));
    let [global, local] = ropes.map(|rope| net.rotation(&rope, Pairs::Halves));
    let attend = Attend::scaled(shape.heads, Memory::Source);
    for (layer, window) in windows.into_iter().enumerate() {
        let block = model.at("layers").at(layer);

        let module = block.at("attn").biased(has_attention_bias);
        let rotation = Some(if window.is_some() { local } else { global });
        let h = if layer == 0 { x } else { net.norm(x, block.at("attn_norm")) };
        let h = net.linear(h, &module.at("Wqkv").interleaved(1, [width; 3]));
        let attention = SelfAttention { attend, head_norm: None, rotation }.with_window(window);
        let h = attention.run_projected(&mut net, h, &module);
        net.add(x, h, module.at("Wo"));

        let module = block.at("mlp").biased(has_mlp_bias);
        let h = net.norm(x, block.at("mlp_norm"));
        let h = net.gate(h, module.at("Wi").interleaved(1, [inner; 2]), activation);
        net.add(x, h, module.at("Wo"));
    }
    let mut x = net.norm(x, model.at("final_norm"));

    let is_mean = config.choice("classifier_pooling", &[("cls", false), ("mean", true)])?;
    if purpose == Purpose::Sequences && is_mean == Some(true) {
        let output = net.value(width);
        net.push(Op::Mean(Mean { input: x, skipped: 0, output }));
        x = output;
    }
    let dense = top.at("head.dense").biased(config.flag("classifier_bias", false)?);
    let activation = config.activation("classifier_activation", Activation::Gelu)?;
    let bias = config.flag("decoder_bias", true)?.then(|| output.tensor("bias", &[tokens]));
    let labels = if purpose.has_labels() { config.labels(2)? } else { 2 };
    let program = net.finish_with(x, |net, x| {
        if purpose == Purpose::Features {
            return x;
        }
        let h = net.activate(x, &[dense.outputs(width)], activation);
        let h = net.norm(h, top.at("head.norm"));
        if purpose.has_classifier() {
            return net.scores(h, &[top.at("classifier").biased(true).outputs(labels)]);
        }
        let matrix = vocabulary.head(net, &output);
        net.logits(h, matrix, bias.map(|bias| Vector::Stored(vec![(bias, 0..tokens)])), None)
    });
    Ok((program, Some(shape.positions)))
}
