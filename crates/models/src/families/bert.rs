//! BERT (Devlin et al., 2019): an encoder alone, with learned positions, a layer norm after each
//! sublayer, and a small head for each task. RoBERTa, XLM-RoBERTa, DistilBERT and MPNet differ
//! in their embeddings, and in what they call things. ELECTRA and ALBERT widen narrow embeddings, and
//! ALBERT's layers share their weights.

use ir::{Activation, Index, Memory};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::heads::{EncoderHeads, output_bias};
use crate::module::Module;
use crate::position::Buckets;
use crate::tying::Vocabulary;
use crate::{Error, Major, Purpose};

pub const FAMILY: Family = Family {
    name: "bert",
    model_types: &["bert"],
    architectures: &[],
    token_defaults: &[],
    other_purposes: &[
        Purpose::Features,
        Purpose::Sequences,
        Purpose::Tokens,
        Purpose::Spans,
        Purpose::Masks,
        Purpose::Sparse,
    ],
    media: None,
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

pub const ELECTRA: Family = Family {
    name: "electra",
    model_types: &["electra"],
    describe: |config, purpose| describe(config, purpose, &DISCRIMINATOR),
    ..FAMILY
};

pub const ALBERT: Family = Family {
    name: "albert",
    model_types: &["albert"],
    describe: |config, purpose| describe(config, purpose, &LITE),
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
    /// The layer that widens the embeddings, if they have a width of their own.
    widening: Option<&'static str>,
    /// The defaults of the width, the feed-forward layer's width, the layers and the heads.
    usual: [usize; 4],
    usual_activation: Activation,
    /// The activation of the masked-LM head, if it is not that of the layers.
    head_activation: Option<Activation>,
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
    widening: None,
    usual: [768, 3072, 12, 12],
    usual_activation: Activation::Gelu,
    head_activation: None,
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
    head_activation: Some(Activation::Gelu),
    classifier: ("classifier.dense", Activation::Tanh, "classifier.out_proj"),
    predictor: ["lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"],
    ..BERT
};

const DISTILLED: Variant = Variant {
    base: "distilbert",
    has_segments: false,
    has_epsilon: false,
    usual: [768, 3072, 6, 12],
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

const DISCRIMINATOR: Variant = Variant {
    base: "electra",
    widening: Some("embeddings_project"),
    usual: [256, 1024, 12, 4],
    head_activation: Some(Activation::Gelu),
    classifier: ("classifier.dense", Activation::Gelu, "classifier.out_proj"),
    predictor: [
        "generator_predictions.dense",
        "generator_predictions.LayerNorm",
        "generator_lm_head",
        "generator_lm_head",
    ],
    ..BERT
};

const LITE: Variant = Variant {
    base: "albert",
    widening: Some("encoder.embedding_hidden_mapping_in"),
    usual: [4096, 16_384, 12, 64],
    usual_activation: Activation::GeluTanh,
    blocks: "encoder.albert_layer_groups",
    projections: ["attention.query", "attention.key", "attention.value"],
    attention: ["attention.dense", "attention.LayerNorm"],
    feed_forward: ["ffn_output", "full_layer_layer_norm"],
    up: "ffn",
    classifier: ("albert.pooler", Activation::Tanh, "classifier"),
    predictor: ["predictions.dense", "predictions.LayerNorm", "predictions.decoder", "predictions"],
    ..BERT
};

/// ALBERT's blocks in the order that they run. Each of its layers is one of a few groups of them.
fn shared_blocks(config: &Config, groups: &Module, layers: usize) -> Result<Vec<Module>, Error> {
    let count = config.size("num_hidden_groups", 1, most::LAYERS)?;
    let each = config.size("inner_group_num", 1, most::LAYERS / layers)?;
    let group = |layer| (layer as f64 / (layers as f64 / count as f64)) as usize;
    let block = |at: usize| groups.at(group(at / each)).at("albert_layers").at(at % each);
    Ok((0..layers * each).map(block).collect())
}

fn describe(config: &Config, purpose: Purpose, variant: &Variant) -> Described {
    config.require_unset("is_decoder", "it is not supported")?;
    // transformers 5 has only absolute positions, and ignores the key.
    if config.saved_by() == Major::Four {
        config.choice("position_embedding_type", &[("absolute", ())])?;
    }
    let usual_tokens = match config.text("model_type")? {
        Some("roberta") => 50_265,
        Some("mpnet") => 30_527,
        Some("albert") => 30_000,
        _ => 30_522,
    };
    let tokens = config.size("vocab_size", usual_tokens, most::VOCABULARY)?;
    let [width, inner, layers, heads] = variant.usual;
    let width = config.size(["hidden_size", "dim"], width, most::WIDTH)?;
    let narrow =
        variant.widening.map_or(Ok(width), |_| config.size("embedding_size", 128, most::WIDTH))?;
    let inner = config.size(variant.keys[0], inner, most::WIDTH)?;
    let layers = config.size(["num_hidden_layers", "n_layers"], layers, most::LAYERS)?;
    let heads = config.heads(["num_attention_heads", "n_heads"], heads, width)?;
    let activation = config.activation(variant.keys[1], variant.usual_activation)?;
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
    let [transform, norm, output, head] = variant.predictor.map(|name| top.at(name));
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
    let vocabulary = Vocabulary::new(config, [tokens, narrow], tied, words, &output);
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
    net.shares_matrices = variant.base == "albert";
    if let Some(layer) = variant.widening.filter(|_| narrow != width || net.shares_matrices) {
        x = net.linear(x, &[model.at(layer).outputs(width)]);
    }
    let blocks = match net.shares_matrices {
        true => shared_blocks(config, &model.at(variant.blocks), layers)?,
        false => (0..layers).map(|layer| model.at(variant.blocks).at(layer)).collect(),
    };
    for block in blocks {
        let h = net.linear(x, &attend.projections(&block, variant.projections));
        let h = net.self_attention(h, attend);
        net.add(x, h, block.at(variant.attention[0]));
        x = net.norm(x, block.at(variant.attention[1]));

        let h = net.activate(x, &[block.at(variant.up).outputs(inner)], activation);
        net.add(x, h, block.at(variant.feed_forward[0]));
        x = net.norm(x, block.at(variant.feed_forward[1]));
    }

    let (pool, pool_activation, labels) = variant.classifier;
    let heads = EncoderHeads {
        pool: (top.at(pool), pool_activation),
        labels: top.at(labels),
        transform: (transform, variant.head_activation.unwrap_or(activation)),
        norm,
        // RoBERTa and ALBERT take the output matrix's own in version 4 too.
        output_bias: match variant.base {
            "roberta" | "albert" => output.clone().or(&head),
            _ => output_bias(config, &output, head),
        },
        output,
    };
    Ok((heads.finish(net, x, config, purpose, &vocabulary)?, Some(positions)))
}
