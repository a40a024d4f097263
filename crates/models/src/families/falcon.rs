//! Falcon (Almazrouei et al., 2023): few key-value heads, and attention beside the MLP.
//!
//! The first uploads have other keys and model types: `RefinedWeb` for the 40B layout, and
//! `RefinedWebModel` for the rest.

use ir::{Activation, Heads, Memory, Pairs};

use super::{Described, Family};
use crate::Error;
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::position::rounded_alibi;
use crate::rope::{Rope, RopeKeys};
use crate::tying::embeddings_and_head;

pub const FAMILY: Family = Family {
    name: "falcon",
    model_types: &["falcon", "RefinedWeb", "RefinedWebModel"],
    architectures: &["FalconForCausalLM", "RWForCausalLM"],
    token_defaults: &[("bos_token_id", 11), ("eos_token_id", 11)],
    other_purposes: &[],
    media: None,
    describe: |config, _| describe(config),
};

const HEADS: [&str; 2] = ["num_attention_heads", "n_head"];
const KEY_VALUE_HEADS: [&str; 2] = ["num_kv_heads", "n_head_kv"];

#[derive(Clone, Copy)]
enum Block {
    /// The MLP follows attention, as in Falcon-RW.
    Serial,
    /// Attention and the MLP read the same norm, as in Falcon-7B.
    Parallel,
    /// Attention and the MLP each read a norm of their own, as in Falcon-40B.
    ParallelTwoNorms,
}

fn describe(config: &Config) -> Described {
    // Falcon's repositories still carry the code that became transformers' own class.
    config.pass_over("auto_map");
    let tokens = config.size("vocab_size", 65_024, most::VOCABULARY)?;
    let width = config.size(["n_embed", "hidden_size"], 4544, most::WIDTH)?;
    let inner = config.size("ffn_hidden_size", 4 * width, most::WIDTH)?;
    let layers = config.size(["num_hidden_layers", "n_layer"], 32, most::LAYERS)?;
    let (kind, heads) = layout(config, width)?;
    let mut positions = config.size("max_position_embeddings", 2048, most::POSITIONS)?;
    let activation = config.activation("activation", Activation::Gelu)?;
    let biased = config.flag("bias", false)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let mut attend = Attend::scaled(heads, Memory::Own);

    let model = Module::base("transformer");
    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_epsilon", 1e-5)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("word_embeddings"), [tokens, width], tied);
    let x = net.embed(embeddings, 1.0);
    let rotation = if config.flag("alibi", false)? {
        // Every Falcon is saved with these keys, even one that uses ALiBi.
        config.pass_over(["rope_theta", "rope_parameters"]);
        attend.bias = rounded_alibi(&mut net, heads.query);
        None
    } else {
        let rope = Rope::read(config, RopeKeys::USUAL, heads.size, positions)?;
        positions = rope.positions;
        Some(net.rotation(&rope, Pairs::Halves))
    };
    for layer in 0..layers {
        let block = model.at("h").at(layer).biased(biased);
        let (normed, beside) = match kind {
            Block::Serial => (net.norm(x, block.at("input_layernorm")), None),
            Block::Parallel => {
                let normed = net.norm(x, block.at("input_layernorm"));
                (normed, Some(normed))
            }
            Block::ParallelTwoNorms => {
                (net.norm(x, block.at("ln_attn")), Some(net.norm(x, block.at("ln_mlp"))))
            }
        };

        // Each key and value is saved after the queries that share it.
        let shares = [heads.group() * heads.size, heads.size, heads.size];
        let fused = block.at("self_attention.query_key_value").interleaved(heads.key_value, shares);
        let h = net.linear(normed, &fused);
        if let Some(rotation) = rotation {
            net.rotate(h, heads, rotation);
        }
        let h = net.self_attention(h, attend);
        net.add(x, h, block.at("self_attention.dense"));

        let h = beside.unwrap_or_else(|| net.norm(x, block.at("post_attention_layernorm")));
        let h = net.activate(h, &[block.at("mlp.dense_h_to_4h").outputs(inner)], activation);
        net.add(x, h, block.at("mlp.dense_4h_to_h"));
    }
    Ok((net.finish(x, Head::normed(model.at("ln_f"), head)), Some(positions)))
}

fn layout(config: &Config, width: usize) -> Result<(Block, Heads), Error> {
    let model_type = config.text("model_type")?;
    let grouped = config.flag("new_decoder_architecture", model_type == Some("RefinedWeb"))?;
    let parallel = config.flag("parallel_attn", model_type != Some("RefinedWebModel"))?;
    let multi_query = config.flag("multi_query", model_type == Some("falcon"))?;
    let norms = config.size("num_ln_in_parallel_attn", if grouped { 2 } else { 1 }, 2)?;
    let block = match (grouped, parallel, norms) {
        (false, false, _) => Block::Serial,
        (_, true, 1) => Block::Parallel,
        (true, true, _) => Block::ParallelTwoNorms,
        (true, false, _) => {
            return Err(config.refuse("parallel_attn", "true with `new_decoder_architecture`"));
        }
        (false, true, _) => {
            let expected = "1 without `new_decoder_architecture`";
            return Err(config.refuse("num_ln_in_parallel_attn", expected));
        }
    };

    let heads = config.heads(HEADS, 71, width)?;
    if multi_query && !grouped {
        config.pass_over(KEY_VALUE_HEADS);
        return Ok((block, Heads { key_value: 1, ..heads }));
    }
    let key_value = config.divisor(KEY_VALUE_HEADS, heads.query, heads.query)?;
    if !grouped && key_value != heads.query {
        let expected = format!("{} without `new_decoder_architecture`", heads.query);
        return Err(config.refuse(KEY_VALUE_HEADS, expected));
    }
    Ok((block, Heads { key_value, ..heads }))
}
