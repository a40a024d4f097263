//! OPT (Zhang et al., 2022): BART's decoder by itself. The 350M model has narrow embeddings, and its
//! norms after its sublayers.

use ir::{Activation, Memory, Value};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::decoder::SelfAttention;
use crate::module::Module;
use crate::tying::embeddings_and_head;

pub const FAMILY: Family = Family::causal(
    &["opt"],
    &["OPTForCausalLM"],
    &[("pad_token_id", 1), ("bos_token_id", 2), ("eos_token_id", 2)],
    |config, _| describe(config),
);

fn describe(config: &Config) -> Described {
    config.require("layer_norm_elementwise_affine", true)?;
    let tokens = config.size("vocab_size", 50_272, most::VOCABULARY)?;
    let width = config.size("hidden_size", 768, most::WIDTH)?;
    let narrow = config.size("word_embed_proj_dim", width, most::WIDTH)?;
    let inner = config.size("ffn_dim", 3072, most::WIDTH)?;
    let layers = config.size("num_hidden_layers", 12, most::LAYERS)?;
    let attend = Attend::scaled(config.heads("num_attention_heads", 12, width)?, Memory::Own);
    let positions = config.size("max_position_embeddings", 2048, most::POSITIONS)?;
    let activation = config.activation("activation_function", Activation::Relu)?;
    let biased = config.flag("enable_bias", true)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let norms_first = config.flag("do_layer_norm_before", true)?;
    let has_last_norm = norms_first && !config.flag("_remove_final_layer_norm", false)?;

    let model = Module::base("model").at("decoder");
    let project = |net: &mut Builder, x: Value, name: &str, outputs: usize| {
        if narrow == width { x } else { net.linear(x, &[model.at(name).outputs(outputs)]) }
    };
    let mut net = Builder::new(Norms::Layer, 1e-5);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("embed_tokens"), [tokens, narrow], tied);
    let mut x = net.embed(embeddings, 1.0);
    x = project(&mut net, x, "project_in", width);
    net.add_positions(x, model.at("embed_positions"), positions, 2);
    let attention = SelfAttention { attend, head_norm: None, rotation: None };
    for layer in 0..layers {
        let block = model.at("layers").at(layer).biased(biased);
        let ends = ["self_attn_layer_norm", "self_attn.out_proj"].map(|name| block.at(name));
        x = net
            .sublayer(x, norms_first, ends, |net, h| attention.run(net, h, &block.at("self_attn")));
        let ends = ["final_layer_norm", "fc2"].map(|name| block.at(name));
        x = net.sublayer(x, norms_first, ends, |net, h| {
            net.activate(h, &[block.at("fc1").outputs(inner)], activation)
        });
    }
    let program = net.finish_with(x, |net, x| {
        let x = if has_last_norm { net.norm(x, model.at("final_layer_norm")) } else { x };
        let x = project(net, x, "project_out", narrow);
        net.logits(x, head, None, None)
    });
    Ok((program, Some(positions)))
}
