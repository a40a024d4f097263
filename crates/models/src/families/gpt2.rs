//! GPT-2 (Radford et al., 2019): learned positions, and a layer norm before each sublayer.

use ir::{Activation, Memory, NormKind};

use super::{Described, Family};
use crate::Major;
use crate::builder::{Attend, Builder, Head};
use crate::config::{Config, most};
use crate::module::Module;
use crate::tying::embeddings_and_head;

pub const FAMILY: Family = Family {
    name: "gpt2",
    model_types: &["gpt2"],
    architectures: &["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"],
    token_defaults: &[("bos_token_id", 50_256), ("eos_token_id", 50_256)],
    encoder_tasks: &[],
    describe: |config, _| describe(config),
};

fn describe(config: &Config) -> Described {
    let tokens = config.size("vocab_size", 50_257, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "n_embd"], 768, most::WIDTH)?;
    let inner = config.size("n_inner", 4 * width, most::WIDTH)?;
    let layers = config.size(["num_hidden_layers", "n_layer"], 12, most::LAYERS)?;
    let heads = config.heads(["num_attention_heads", "n_head"], 12, width)?;
    let positions =
        config.size(["max_position_embeddings", "n_positions"], 1024, most::POSITIONS)?;
    let activation = config.activation("activation_function", Activation::GeluTanh)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let attend = Attend::scaled(heads, Memory::Own);
    // transformers 4.51.3 ignores the two scaling keys on its default attention path and obeys them
    // on another, so no answer is both that reference's and the one that the model was trained to
    // give.
    let scaling = |key, usual| match config.flag(key, usual)? {
        flag if flag == usual || config.saved_by() == Major::Five => Ok(flag),
        _ => {
            Err(config.lacking(key, format!("{usual}, in a checkpoint that transformers 4 saved")))
        }
    };
    let scale = if scaling("scale_attn_weights", true)? { attend.scale } else { 1.0 };
    let by_depth = scaling("scale_attn_by_inverse_layer_idx", false)?;

    let model = Module::base("transformer");
    let mut net = Builder::new(NormKind::Layer, config.number("layer_norm_epsilon", 1e-5)?);
    let (embeddings, head) =
        embeddings_and_head(&mut net, config, model.at("wte"), [tokens, width], tied);
    // A few of the last norm's outputs are in the hundreds, and would magnify any quantization
    // error in the head.
    net.never_quantize(head);
    let x = net.embed(embeddings, 1.0);
    net.add_positions(x, model.at("wpe"), positions, 0);
    for layer in 0..layers {
        let block = model.at("h").at(layer).biased(true).transposed();

        let h = net.norm(x, block.at("ln_1"));
        let h = net.linear(h, &block.at("attn.c_attn").interleaved(1, [width; 3]));
        let scale = if by_depth { scale / (layer + 1) as f32 } else { scale };
        let h = net.self_attention(h, Attend { scale, ..attend }, layer);
        net.add(x, h, block.at("attn.c_proj"));

        let h = net.norm(x, block.at("ln_2"));
        let h = net.activate(h, block.at("mlp.c_fc").outputs(inner), activation);
        net.add(x, h, block.at("mlp.c_proj"));
    }
    Ok((net.finish(x, Head::normed(model.at("ln_f"), head)), Some(positions)))
}
