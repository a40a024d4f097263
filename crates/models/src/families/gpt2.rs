//! GPT-2 (Radford et al., 2019): learned positions, and a layer norm before each sublayer.
//! StarCoder (Li et al., 2023) has the same, with one head of keys and values for all queries.

use ir::{Activation, Memory};

use super::{Described, Family};
use crate::Major;
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::tying::embeddings_and_head;

pub const TOKENS: &[(&str, u32)] = &[("bos_token_id", 50_256), ("eos_token_id", 50_256)];

pub const FAMILY: Family = Family::causal(
    &["gpt2"],
    &["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"],
    TOKENS,
    |config, _| describe(config, false),
);

pub const STARCODER: Family =
    Family::causal(&["gpt_bigcode"], &["GPTBigCodeForCausalLM"], TOKENS, |config, _| {
        describe(config, true)
    });

fn describe(config: &Config, is_starcoder: bool) -> Described {
    let tokens = config.size("vocab_size", 50_257, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "n_embd"], 768, most::WIDTH)?;
    let inner = config.size("n_inner", 4 * width, most::WIDTH)?;
    let layers = config.size(["num_hidden_layers", "n_layer"], 12, most::LAYERS)?;
    let mut heads = config.heads(["num_attention_heads", "n_head"], 12, width)?;
    if is_starcoder && config.flag("multi_query", true)? {
        heads.key_value = 1;
    }
    // StarCoder saves each key and value after the queries that share it.
    let groups = if is_starcoder { heads.key_value } else { 1 };
    let shares =
        [heads.query, heads.key_value, heads.key_value].map(|count| count / groups * heads.size);
    let positions =
        config.size(["max_position_embeddings", "n_positions"], 1024, most::POSITIONS)?;
    let activation = config.activation("activation_function", Activation::GeluTanh)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let attend = Attend::scaled(heads, Memory::Own);
    // transformers 4.51.3 ignores the two scaling keys on its default attention path and obeys them
    // on another, so no answer is both that reference's and the one that the model was trained to
    // give.
    let scaling = |key, usual| match config.flag(key, usual)? {
        flag if flag == usual || is_starcoder || config.saved_by() == Major::Five => Ok(flag),
        _ => {
            Err(config.lacking(key, format!("{usual}, in a checkpoint that transformers 4 saved")))
        }
    };
    let scale = if scaling("scale_attn_weights", true)? { attend.scale } else { 1.0 };
    let by_depth = !is_starcoder && scaling("scale_attn_by_inverse_layer_idx", false)?;

    let model = Module::base("transformer");
    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_epsilon", 1e-5)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("wte"), [tokens, width], tied);
    // A few of the last norm's outputs are in the hundreds, and would magnify any quantization
    // error in the head.
    if !is_starcoder {
        net.never_quantize(head);
    }
    let x = net.embed(embeddings, 1.0);
    net.add_positions(x, model.at("wpe"), positions, 0);
    for layer in 0..layers {
        let block = model.at("h").at(layer).biased(true);
        let block = if is_starcoder { block } else { block.transposed() };

        let h = net.norm(x, block.at("ln_1"));
        let h = net.linear(h, &block.at("attn.c_attn").interleaved(groups, shares));
        let scale = if by_depth { scale / (layer + 1) as f32 } else { scale };
        let h = net.self_attention(h, Attend { scale, ..attend });
        net.add(x, h, block.at("attn.c_proj"));

        let h = net.norm(x, block.at("ln_2"));
        let h = net.activate(h, &[block.at("mlp.c_fc").outputs(inner)], activation);
        net.add(x, h, block.at("mlp.c_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("ln_f"), head)), Some(positions)))
}
