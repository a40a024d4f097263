//! BERT (Devlin et al., 2019): an encoder alone, with learned positions, a layer norm after each
//! sublayer, and a small head for each task. RoBERTa, XLM-RoBERTa, DistilBERT and MPNet differ
//! in their embeddings, and in what they call things.

use ir::{Activation, Index, Memory, Vector};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::position::Buckets;
use crate::tying::Vocabulary;
use crate::{Major, Purpose};

pub const FAMILY: Family = Family {
    name: "bert",
    model_types: &["bert"],
    architectures: &[],
    token_defaults: &[],
    encoder_tasks: &[
        Purpose::Features,
        Purpose::Sequences,
        Purpose::Tokens,
        Purpose::Spans,
        Purpose::Masks,
    ],
    describe: |config, purpose| describe(config, purpose, &BERT),
};

pub const ROBERTA: Family = Family {
    name: "roberta",
    model_types: &["roberta", "xlm-roberta", "camembert"],
    describe: |config, purpose| describe(config, purpose, &FAIRSEQ),
    ..FAMILY
};

pub const DISTILBERT: Family = Family {
    name: "distilbert",
    model_types: &["distilbert"],
    describe: |config, purpose| describe(config, purpose, &DISTILLED),
    ..FAMILY
};

pub const MPNET: Family = Family {
    name: "mpnet",
    model_types: &["mpnet"],
    describe: |config, purpose| describe(config, purpose, &PERMUTED),
    ..FAMILY
};

struct Variant {
    base: &'static str,
    /// Positions are counted from the one after the padding token's id, which for MPNet is fixed.
    skips_positions: bool,
    has_segments: bool,
    has_relative_bias: bool,
    /// Whether `layer_norm_eps` is read. DistilBERT's is fixed.
    has_epsilon: bool,
    usual_layers: usize,
    /// The configuration's keys for the feed-forward layer's width and for its activation.
    keys: [&'static str; 2],
    blocks: &'static str,
    projections: [&'static str; 3],
    /// The names of the attention sublayer's output projection and of its norm. `feed_forward` has
    /// the same two for the MLP.
    attention: [&'static str; 2],
    feed_forward: [&'static str; 2],
    up: &'static str,
    /// The layer that pools a sequence, its activation, and the projection to labels.
    classifier: (&'static str, Activation, &'static str),
    /// The names in the masked-LM head: a layer, its norm, the output matrix and its bias.
    predictor: [&'static str; 4],
}

const BERT: Variant = Variant {
    base: "bert",
    skips_positions: false,
    has_segments: true,
    has_relative_bias: false,
    has_epsilon: true,
    usual_layers: 12,
    keys: ["intermediate_size", "hidden_act"],
    blocks: "encoder.layer",
    projections: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention: ["attention.output.dense", "attention.output.LayerNorm"],
    feed_forward: ["output.dense", "output.LayerNorm"],
    up: "intermediate.dense",
    classifier: ("bert.pooler.dense", Activation::Tanh, "classifier"),
    predictor: [
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions",
    ],
};

const FAIRSEQ: Variant = Variant {
    base: "roberta",
    skips_positions: true,
    classifier: ("classifier.dense", Activation::Tanh, "classifier.out_proj"),
    predictor: ["lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"],
    ..BERT
};

const DISTILLED: Variant = Variant {
    base: "distilbert",
    has_segments: false,
    has_epsilon: false,
    usual_layers: 6,
    keys: ["hidden_dim", "activation"],
    blocks: "transformer.layer",
    projections: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention: ["attention.out_lin", "sa_layer_norm"],
    feed_forward: ["ffn.lin2", "output_layer_norm"],
    up: "ffn.lin1",
    classifier: ("pre_classifier", Activation::Relu, "classifier"),
    predictor: ["vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"],
    ..BERT
};

const PERMUTED: Variant = Variant {
    base: "mpnet",
    has_segments: false,
    has_relative_bias: true,
    projections: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    attention: ["attention.attn.o", "attention.LayerNorm"],
    ..FAIRSEQ
};

fn describe(config: &Config, purpose: Purpose, variant: &Variant) -> Described {
    config.require_unset("is_decoder", "it is not supported")?;
    // transformers 5 has only absolute positions, and ignores the key.
    if config.saved_by() == Major::Four {
        config.choice("position_embedding_type", &[("absolute", ())])?;
    }
    let usual_tokens = match config.text("model_type")? {
        Some("roberta") => 50_265,
        Some("mpnet") => 30_527,
        _ => 30_522,
    };
    let tokens = config.size("vocab_size", usual_tokens, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "dim"], 768, most::WIDTH)?;
    let inner = config.size(variant.keys[0], 3072, most::WIDTH)?;
    let layers =
        config.size(["num_hidden_layers", "n_layers"], variant.usual_layers, most::LAYERS)?;
    let heads = config.heads(["num_attention_heads", "n_heads"], 12, width)?;
    let activation = config.activation(variant.keys[1], Activation::Gelu)?;
    let entries = config.size("max_position_embeddings", 512, most::POSITIONS)?;
    let pad = match (variant.skips_positions, variant.has_relative_bias) {
        (false, _) => None,
        (true, false) => Some(config.index("pad_token_id", 1, tokens)?),
        (true, true) => Some(1),
    };
    let skipped = pad.map_or(0, |pad| pad + 1);
    let Some(positions @ 1..) = entries.checked_sub(skipped) else {
        return Err(config.refuse("max_position_embeddings", format!("over {skipped}")));
    };
    let tied = config.flag("tie_word_embeddings", true)?;

    let top = Module::top().biased(true);
    let model = Module::base(variant.base).biased(true);
    let [transform, norm, output, output_bias] = variant.predictor.map(|name| top.at(name));
    let epsilon = if variant.has_epsilon { config.number("layer_norm_eps", 1e-12)? } else { 1e-12 };
    let mut net = Builder::new(Norms::Layer, epsilon);
    let mut attend = Attend::scaled(heads, Memory::Source);
    if variant.has_relative_bias {
        let table = model.at("encoder.relative_attention_bias");
        if config.size("relative_attention_num_buckets", 32, most::DISTANCE)? != 32 {
            return Err(config.lacking("relative_attention_num_buckets", "32"));
        }
        attend.bias = Buckets::USUAL.bias(&mut net, table, heads.query, Memory::Source);
    }

    let embeddings = model.at("embeddings");
    let words = embeddings.at("word_embeddings");
    let vocabulary = Vocabulary::new(config, [tokens, width], tied, words, &output);
    let words = vocabulary.embeddings(&mut net);
    let mut x = net.embed(words, 1.0);
    if variant.has_segments {
        let types = config.size("type_vocab_size", 2, most::VOCABULARY)?;
        net.add_segments(x, embeddings.at("token_type_embeddings"), types);
    }
    let table = embeddings.at("position_embeddings");
    match pad {
        Some(pad) => net.add_entries(x, table, entries, Index::Unpadded { pad: pad as u32 }),
        None => net.add_positions(x, table, entries, 0),
    }
    x = net.norm(x, embeddings.at("LayerNorm"));
    for layer in 0..layers {
        let block = model.at(variant.blocks).at(layer);

        let h = net.linear(x, &attend.projections(&block, variant.projections));
        let h = net.self_attention(h, attend);
        net.add(x, h, block.at(variant.attention[0]));
        x = net.norm(x, block.at(variant.attention[1]));

        let h = net.activate(x, &[block.at(variant.up).outputs(inner)], activation);
        net.add(x, h, block.at(variant.feed_forward[0]));
        x = net.norm(x, block.at(variant.feed_forward[1]));
    }

    let labels = if purpose.has_labels() { config.labels(2)? } else { 0 };
    let program = net.finish_with(x, |net, x| match purpose {
        Purpose::Generation | Purpose::Features => x,
        Purpose::Sequences => {
            let (pool, activation, classifier) = variant.classifier;
            net.classify(x, (top.at(pool), activation), top.at(classifier).outputs(labels))
        }
        Purpose::Tokens => net.scores(x, &[top.at("classifier").outputs(labels)]),
        Purpose::Spans => net.scores(x, &[top.at("qa_outputs").outputs(2)]),
        Purpose::Masks => {
            // fairseq's head has its own activation, whatever the layers have.
            let activation = if variant.skips_positions { Activation::Gelu } else { activation };
            let h = net.activate(x, &[transform.outputs(width)], activation);
            let h = net.norm(h, norm);
            let matrix = vocabulary.head(net, &output);
            // A checkpoint may hold two biases that differ. Version 5 takes the output matrix's
            // own, and so does RoBERTa in version 4.
            let is_roberta = variant.base == "roberta";
            let bias = match is_roberta || config.saved_by() == Major::Five {
                true => output.clone().or(&output_bias),
                false => output_bias.or(&output),
            };
            let bias = bias.tensor("bias", &[tokens]);
            net.logits(h, matrix, Some(Vector::Stored(vec![(bias, 0..tokens)])), None)
        }
    });
    Ok((program, Some(positions)))
}
