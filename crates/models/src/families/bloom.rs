//! BLOOM (BigScience, 2022) and MPT: GPT-2's layers, with ALiBi in place of learned positions.

use ir::{Activation, Memory};

use super::{Described, Family, llama};
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::position::alibi;
use crate::tying::embeddings_and_head;

pub const FAMILY: Family =
    Family::causal(&["bloom"], &["BloomForCausalLM", "BloomModel"], llama::TOKENS, |config, _| {
        bloom(config)
    });

pub const MPT: Family = Family::causal(&["mpt"], &["MptForCausalLM"], &[], |config, _| mpt(config));

fn bloom(config: &Config) -> Described {
    // With this, transformers leaves out two biases.
    if config.size("pretraining_tp", 1, usize::MAX)? > 1 {
        config.require("slow_but_exact", false)?;
    }
    config.pass_over(["slow_but_exact", "n_inner", "seq_length", "offset_alibi"]);
    let tokens = config.size("vocab_size", 250_880, most::VOCABULARY)?;
    let width = config.size(["n_embed", "hidden_size"], 64, most::WIDTH / 4)?;
    let layers = config.size(["num_hidden_layers", "n_layer"], 2, most::LAYERS)?;
    let heads = config.heads(["num_attention_heads", "n_head"], 8, width)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let adds_to_norm = config.flag("apply_residual_connection_post_layernorm", false)?;

    let model = Module::base("transformer").biased(true);
    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_epsilon", 1e-5)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("word_embeddings"), [tokens, width], tied);
    let attend =
        Attend { bias: alibi(&mut net, heads.query), ..Attend::scaled(heads, Memory::Own) };
    let mut x = net.embed(embeddings, 1.0);
    x = net.norm(x, model.at("word_embeddings_layernorm"));
    for layer in 0..layers {
        let block = model.at("h").at(layer);

        let h = net.norm(x, block.at("input_layernorm"));
        x = if adds_to_norm { h } else { x };
        let fused =
            block.at("self_attention.query_key_value").interleaved(heads.query, [heads.size; 3]);
        let h = net.linear(h, &fused);
        let h = net.self_attention(h, attend);
        net.add(x, h, block.at("self_attention.dense"));

        let h = net.norm(x, block.at("post_attention_layernorm"));
        x = if adds_to_norm { h } else { x };
        let h = net.activate(
            h,
            &[block.at("mlp.dense_h_to_4h").outputs(4 * width)],
            Activation::GeluTanh,
        );
        net.add(x, h, block.at("mlp.dense_4h_to_h"));
    }
    Ok((net.finish(x, Head::normed(model.at("ln_f"), head)), None))
}

fn mpt(config: &Config) -> Described {
    // transformers reads these and passes over them, so it would not compute the model that was trained.
    config.require("expansion_ratio", 4)?;
    config.require("no_bias", true)?;
    config.require_unset("logit_scale", "it is not supported")?;
    config.choice("norm_type", &[("low_precision_layernorm", ()), ("layernorm", ())])?;
    config.pass_over([
        "learned_pos_emb",
        "embedding_fraction",
        "init_device",
        "init_config",
        "verbose",
    ]);
    let tokens = config.size("vocab_size", 50_368, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "d_model"], 2048, most::WIDTH / 4)?;
    let layers = config.size(["num_hidden_layers", "n_layers"], 24, most::LAYERS)?;
    let heads = config.heads(["num_attention_heads", "n_heads"], 16, width)?;
    let positions = config.size("max_seq_len", 2048, most::POSITIONS)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let mut attend = Attend::scaled(heads, Memory::Own);
    let mut clip = None;
    if let Some(attention) = config.object("attn_config")? {
        attention.require("attn_type", "multihead_attention")?;
        attention.require("alibi", true)?;
        attention.require("alibi_bias_max", 8)?;
        attention.require("qk_ln", false)?;
        attention.require("prefix_lm", false)?;
        attend.scale = attention.number("softmax_scale", f64::from(attend.scale))? as f32;
        clip = attention.optional("clip_qkv", None)?.map(|limit| Activation::Clamp(limit as f32));
    }

    let model = Module::base("transformer");
    let mut net =
        Builder::new(Norms::LayerWithoutShift, config.number("layer_norm_epsilon", 1e-5)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("wte"), [tokens, width], tied);
    attend.bias = alibi(&mut net, heads.query);
    let x = net.embed(embeddings, 1.0);
    for layer in 0..layers {
        let block = model.at("blocks").at(layer);

        let h = net.norm(x, block.at("norm_1"));
        let fused = block.at("attn.Wqkv").interleaved(1, [width; 3]);
        let h = match clip {
            Some(clip) => net.activate(h, &fused, clip),
            None => net.linear(h, &fused),
        };
        let h = net.self_attention(h, attend);
        net.add(x, h, block.at("attn.out_proj"));

        let h = net.norm(x, block.at("norm_2"));
        let h = net.activate(h, &[block.at("ffn.up_proj").outputs(4 * width)], Activation::Gelu);
        net.add(x, h, block.at("ffn.down_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("norm_f"), head)), Some(positions)))
}
