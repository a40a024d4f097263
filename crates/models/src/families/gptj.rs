//! GPT-J (Wang and Komatsuzaki, 2021), and GPT-NeoX and Phi-2 after it: attention beside the MLP, layer
//! norms, and rotation of only a part of each head.

use ir::{Activation, Memory, Pairs, Vector};

use super::{Described, Family, gpt2, llama};
use crate::builder::{Attend, Builder, Head, Norms, whole};
use crate::config::{Config, most};
use crate::decoder::{SelfAttention, Shape, Usual};
use crate::module::Module;
use crate::rope::{Rope, RopeKeys, SHARE};
use crate::tying::embeddings_and_head;

pub const FAMILY: Family =
    Family::causal(&["gptj"], &["GPTJForCausalLM"], gpt2::TOKENS, |config, _| gptj(config));

pub const NEOX: Family = Family::causal(
    &["gpt_neox"],
    &["GPTNeoXForCausalLM"],
    &[("bos_token_id", 0), ("eos_token_id", 2)],
    |config, _| neox(config),
);

pub const PHI: Family =
    Family::causal(&["phi"], &["PhiForCausalLM"], llama::TOKENS, |config, _| phi(config));

fn head_bias(tokens: usize) -> Option<Vector> {
    Some(Vector::Stored(whole([Module::top().tensor("lm_head.bias", &[tokens])])))
}

fn gptj(config: &Config) -> Described {
    config.require("rotary", true)?;
    config.require("scale_attn_weights", true)?;
    let tokens = config.size("vocab_size", 50_400, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "n_embd"], 4096, most::WIDTH)?;
    let inner = config.size("n_inner", 4 * width, most::WIDTH)?;
    let layers = config.size(["num_hidden_layers", "n_layer"], 28, most::LAYERS)?;
    let heads = config.heads(["num_attention_heads", "n_head"], 16, width)?;
    let positions =
        config.size(["max_position_embeddings", "n_positions"], 2048, most::POSITIONS)?;
    let activation = config.activation("activation_function", Activation::GeluTanh)?;
    let tied = config.flag("tie_word_embeddings", false)?;
    let rotated = config.size("rotary_dim", 64, heads.size)?;
    if !rotated.is_multiple_of(2) || config.is_null("rotary_dim") {
        return Err(config.refuse("rotary_dim", "an even number"));
    }

    let model = Module::base("transformer");
    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_epsilon", 1e-5)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("wte"), [tokens, width], tied);
    let x = net.embed(embeddings, 1.0);
    let rotation =
        Some(net.rotation(&Rope::plain(10_000.0, rotated, positions), Pairs::Neighbours));
    let attention =
        SelfAttention { attend: Attend::scaled(heads, Memory::Own), head_norm: None, rotation };
    for layer in 0..layers {
        let block = model.at("h").at(layer);
        let normed = net.norm(x, block.at("ln_1"));

        let h = attention.run(&mut net, normed, &block.at("attn"));
        net.add(x, h, block.at("attn.out_proj"));

        let mlp = block.at("mlp").biased(true);
        let h = net.activate(normed, &[mlp.at("fc_in").outputs(inner)], activation);
        net.add(x, h, mlp.at("fc_out"));
    }
    let head = Head { bias: head_bias(tokens), ..Head::normed(model.at("ln_f"), head) };
    Ok((net.finish(x, head), Some(positions)))
}

fn neox(config: &Config) -> Described {
    // Version 4 saves these beside the keys that it reads them from.
    config.pass_over(["rope_theta", SHARE]);
    let usual =
        Usual { tokens: 50_432, width: 6144, inner: 24_576, layers: 44, heads: 64, ..llama::USUAL };
    let mut shape = Shape::read(config, usual)?;
    shape.heads = config.heads("num_attention_heads", usual.heads, shape.width)?;
    let keys = RopeKeys {
        base: ("rotary_emb_base", 1e4),
        share: Some(("rotary_pct", 0.25)),
        ..RopeKeys::USUAL
    };
    let rope = shape.rope(config, keys)?;
    let activation = config.activation("hidden_act", Activation::Gelu)?;
    let biased = config.flag("attention_bias", true)?;
    let is_parallel = config.flag("use_parallel_residual", true)?;

    let model = Module::base("gpt_neox").biased(true);
    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_eps", 1e-5)?);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_in"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention = SelfAttention { attend: shape.attend(), head_norm: None, rotation };
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);
        let second_norm = |net: &mut Builder| net.norm(x, block.at("post_attention_layernorm"));
        let beside = is_parallel.then(|| second_norm(&mut net));

        let module = block.at("attention").biased(biased);
        let fused =
            module.at("query_key_value").interleaved(shape.heads.query, [shape.heads.size; 3]);
        let h = net.norm(x, block.at("input_layernorm"));
        let h = net.linear(h, &fused);
        let h = attention.run_projected(&mut net, h, &module);
        net.add(x, h, module.at("dense"));

        let h = beside.unwrap_or_else(|| second_norm(&mut net));
        let h = net.activate(h, &[block.at("mlp.dense_h_to_4h").outputs(shape.inner)], activation);
        net.add(x, h, block.at("mlp.dense_4h_to_h"));
    }
    Ok((net.finish(x, Head::normed(model.at("final_layer_norm"), head)), Some(rope.positions)))
}

fn phi(config: &Config) -> Described {
    config.require("qk_layernorm", false)?;
    let shape = Shape::read(
        config,
        Usual { tokens: 51_200, width: 2048, inner: 8192, layers: 24, ..llama::USUAL },
    )?;
    let rope = shape.rope(config, RopeKeys { share: Some((SHARE, 0.5)), ..RopeKeys::USUAL })?;
    let activation = config.activation("hidden_act", Activation::GeluTanh)?;

    let model = Module::base("model").biased(true);
    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_eps", 1e-5)?);
    let (x, head) = shape.embed(&mut net, config, model.at("embed_tokens"), 1.0);
    let rotation = Some(net.rotation(&rope, Pairs::Halves));
    let attention = SelfAttention { attend: shape.attend(), head_norm: None, rotation };
    for layer in 0..shape.layers {
        let block = model.at("layers").at(layer);
        let normed = net.norm(x, block.at("input_layernorm"));

        let h = attention.run(&mut net, normed, &block.at("self_attn"));
        net.add(x, h, block.at("self_attn.dense"));

        let h = net.activate(normed, &[block.at("mlp.fc1").outputs(shape.inner)], activation);
        net.add(x, h, block.at("mlp.fc2"));
    }
    let head =
        Head { bias: head_bias(shape.tokens), ..Head::normed(model.at("final_layernorm"), head) };
    Ok((net.finish(x, head), Some(rope.positions)))
}
