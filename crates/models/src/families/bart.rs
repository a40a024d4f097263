//! BART (Lewis et al., 2019): the original Transformer, with a layer norm after each sublayer,
//! and learned positions. Marian, Pegasus, mBART and M2M100 move the norms or compute the positions.

use ir::{Activation, Heads, Index, MatrixId, Memory, Origin, Value, Vector};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::tying::Vocabulary;
use crate::{Major, Purpose};

pub const FAMILY: Family = Family {
    name: "bart",
    model_types: &["bart"],
    architectures: &["BartForConditionalGeneration", "BartModel"],
    token_defaults: &[
        ("bos_token_id", 0),
        ("pad_token_id", 1),
        ("eos_token_id", 2),
        ("decoder_start_token_id", 2),
        ("forced_eos_token_id", 2),
    ],
    encoder_tasks: &[Purpose::Sequences],
    describe: |config, purpose| {
        describe(config, purpose, Variant { positions: Positions::Learned, norms_first: false })
    },
};

pub const MARIAN: Family = Family {
    name: "marian",
    model_types: &["marian"],
    architectures: &["MarianMTModel", "MarianModel"],
    token_defaults: &[
        ("pad_token_id", 58_100),
        ("eos_token_id", 0),
        ("decoder_start_token_id", 58_100),
        ("forced_eos_token_id", 0),
    ],
    encoder_tasks: &[],
    describe: |config, purpose| {
        describe(config, purpose, Variant { positions: Positions::Sinusoids, norms_first: false })
    },
};

pub const PEGASUS: Family = Family {
    name: "pegasus",
    model_types: &["pegasus"],
    architectures: &["PegasusForConditionalGeneration", "PegasusModel"],
    token_defaults: &[
        ("pad_token_id", 0),
        ("eos_token_id", 1),
        ("decoder_start_token_id", 0),
        ("forced_eos_token_id", 1),
    ],
    encoder_tasks: &[],
    describe: |config, purpose| {
        describe(config, purpose, Variant { positions: Positions::Sinusoids, norms_first: true })
    },
};

pub const MBART: Family = Family {
    name: "mbart",
    model_types: &["mbart"],
    architectures: &["MBartForConditionalGeneration", "MBartModel"],
    token_defaults: &[
        ("bos_token_id", 0),
        ("pad_token_id", 1),
        ("eos_token_id", 2),
        ("forced_eos_token_id", 2),
    ],
    encoder_tasks: &[],
    describe: |config, purpose| {
        describe(config, purpose, Variant { positions: Positions::Learned, norms_first: true })
    },
};

/// NLLB has this type too.
pub const M2M100: Family = Family {
    name: "m2m_100",
    model_types: &["m2m_100"],
    architectures: &["M2M100ForConditionalGeneration", "M2M100Model"],
    token_defaults: &[
        ("bos_token_id", 0),
        ("pad_token_id", 1),
        ("eos_token_id", 2),
        ("decoder_start_token_id", 2),
    ],
    encoder_tasks: &[],
    describe: |config, purpose| {
        let pad = config.index("pad_token_id", 1, most::VOCABULARY)?;
        describe(
            config,
            purpose,
            Variant { positions: Positions::Fairseq { pad }, norms_first: true },
        )
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Positions {
    /// With a norm on the embeddings.
    Learned,
    Sinusoids,
    /// Sinusoids that are counted from the id of the padding token.
    Fairseq {
        pad: usize,
    },
}

#[derive(Clone, Copy)]
struct Variant {
    positions: Positions,
    /// Pre-norm: a norm before each sublayer, and one more at the end of a stack. Otherwise a norm
    /// follows each sublayer.
    norms_first: bool,
}

const PROJECTIONS: [&str; 3] = ["q_proj", "k_proj", "v_proj"];
/// Entries that a table of positions starts with and never uses.
const POSITION_OFFSET: usize = 2;

/// The encoder or the decoder.
struct Stack {
    variant: Variant,
    module: Module,
    layers: usize,
    heads: Heads,
    inner: usize,
    activation: Activation,
    positions: usize,
    embedding_scale: f32,
}

fn describe(config: &Config, purpose: Purpose, variant: Variant) -> Described {
    let is_marian = variant.positions == Positions::Sinusoids && !variant.norms_first;
    let is_m2m = matches!(variant.positions, Positions::Fairseq { .. });
    let (tokens, activation) = match () {
        _ if is_m2m => (128_112, Activation::Relu),
        _ if is_marian => (58_101, Activation::Gelu),
        _ => (50_265, Activation::Gelu),
    };
    let tokens = config.size("vocab_size", tokens, most::VOCABULARY)?;
    let is_shared = !is_marian || config.flag("share_encoder_decoder_embeddings", true)?;
    if !is_shared && config.size("decoder_vocab_size", tokens, most::VOCABULARY)? != tokens {
        return Err(config.lacking("decoder_vocab_size", format!("{tokens}, as `vocab_size` is")));
    }
    let width = config.size(["hidden_size", "d_model"], 1024, most::WIDTH)?;
    let scaled = config.flag("scale_embedding", is_m2m)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let labels = (purpose == Purpose::Sequences).then(|| config.labels(3)).transpose()?;
    let model = Module::base("model").biased(true);
    let encoder = Stack {
        variant,
        module: model.at("encoder"),
        layers: match config.saved_by() {
            Major::Four => config.size("encoder_layers", 12, most::LAYERS)?,
            Major::Five => {
                config.size(["num_hidden_layers", "encoder_layers"], 12, most::LAYERS)?
            }
        },
        heads: config.heads(["num_attention_heads", "encoder_attention_heads"], 16, width)?,
        inner: config.size("encoder_ffn_dim", 4096, most::WIDTH)?,
        activation: config.activation("activation_function", activation)?,
        positions: config.size("max_position_embeddings", 1024, most::POSITIONS)?,
        embedding_scale: if scaled { (width as f32).sqrt() } else { 1.0 },
    };
    let decoder = Stack {
        module: model.at("decoder"),
        layers: config.size("decoder_layers", 12, most::LAYERS)?,
        heads: config.heads("decoder_attention_heads", 16, width)?,
        inner: config.size("decoder_ffn_dim", 4096, most::WIDTH)?,
        ..encoder
    };
    let cross = Attend::scaled(decoder.heads, Memory::Source);

    let mut net = Builder::new(Norms::Layer, 1e-5);
    let [source, target] = [&encoder, &decoder].map(|stack| stack.module.at("embed_tokens"));
    let shared =
        if is_shared { model.at("shared").or(&source).or(&target) } else { target.clone() };
    let head = Module::top().at("lm_head");
    let vocabulary = Vocabulary::new(config, [tokens, width], tied, shared, &head);
    let source = match is_shared {
        true => vocabulary.of_stack(&mut net, &source),
        false => vocabulary.alone(&mut net, &source),
    };
    let target = vocabulary.of_stack(&mut net, &target);
    // A classifier has no head over the vocabulary, tied or not.
    let matrix = if labels.is_some() { target } else { vocabulary.head(&mut net, &head) };

    let mut x = encoder.embed(&mut net, source, Memory::Source);
    for layer in 0..encoder.layers {
        x = encoder.self_attention(&mut net, x, Memory::Source, layer);
        x = encoder.feed_forward(&mut net, x, layer);
    }
    if let Some(norm) = encoder.last_norm() {
        x = net.norm(x, norm);
    }
    for layer in 0..decoder.layers {
        let attention = decoder.block(layer).at("encoder_attn");
        let h = net.linear(x, &cross.projections(&attention, PROJECTIONS)[1..]);
        net.store(h, cross, layer);
    }
    net.end_encoder(x);

    let mut x = decoder.embed(&mut net, target, Memory::Own);
    for layer in 0..decoder.layers {
        x = decoder.self_attention(&mut net, x, Memory::Own, layer);
        x = decoder.cross_attention(&mut net, x, cross, layer);
        x = decoder.feed_forward(&mut net, x, layer);
    }
    let bias = (!is_m2m)
        .then(|| Vector::Optional(Module::top().tensor("final_logits_bias", &[1, tokens])));
    let classifier = Module::top().biased(true).at("classification_head");
    let program = match labels {
        None => net.finish(
            x,
            Head { norm: decoder.last_norm().map(|it| (it, 1.0)), matrix, bias, softcap: None },
        ),
        Some(labels) => net.finish_with(x, |net, x| {
            let pool = (classifier.at("dense"), Activation::Tanh);
            net.classify(x, pool, classifier.at("out_proj").outputs(labels))
        }),
    };
    Ok((program, Some(encoder.positions)))
}

impl Stack {
    fn block(&self, layer: usize) -> Module {
        self.module.at("layers").at(layer)
    }

    fn last_norm(&self) -> Option<Module> {
        self.variant.norms_first.then(|| self.module.at("layer_norm"))
    }

    fn embed(&self, net: &mut Builder, table: MatrixId, memory: Memory) -> Value {
        let x = net.embed(table, self.embedding_scale);
        let positions = self.module.at("embed_positions");
        match self.variant.positions {
            Positions::Learned => {
                net.add_positions(x, positions, self.positions, POSITION_OFFSET);
                return net.norm(x, self.module.at("layernorm_embedding"));
            }
            Positions::Sinusoids => {
                net.add_positions(x, positions.computed(Origin::Sinusoids), self.positions, 0)
            }
            Positions::Fairseq { pad } => {
                let table = positions.computed(Origin::FairseqSinusoids { pad });
                let index = match memory {
                    Memory::Source => Index::Unpadded { pad: pad as u32 },
                    Memory::Own => Index::PaddedPosition { pad: pad as u32 },
                };
                net.add_entries(x, table, pad + 1 + self.positions, index);
            }
        }
        x
    }

    fn self_attention(&self, net: &mut Builder, x: Value, memory: Memory, layer: usize) -> Value {
        let block = self.block(layer);
        let attend = Attend::scaled(self.heads, memory);
        let ends = ["self_attn_layer_norm", "self_attn.out_proj"].map(|name| block.at(name));
        net.sublayer(x, self.variant.norms_first, ends, |net, h| {
            let h = net.linear(h, &attend.projections(&block.at("self_attn"), PROJECTIONS));
            net.self_attention(h, attend)
        })
    }

    fn cross_attention(&self, net: &mut Builder, x: Value, attend: Attend, layer: usize) -> Value {
        let block = self.block(layer);
        let ends = ["encoder_attn_layer_norm", "encoder_attn.out_proj"].map(|name| block.at(name));
        net.sublayer(x, self.variant.norms_first, ends, |net, h| {
            let h = net.linear(h, &attend.projections(&block.at("encoder_attn"), PROJECTIONS)[..1]);
            net.attention(h, attend, layer)
        })
    }

    fn feed_forward(&self, net: &mut Builder, x: Value, layer: usize) -> Value {
        let block = self.block(layer);
        net.sublayer(
            x,
            self.variant.norms_first,
            ["final_layer_norm", "fc2"].map(|name| block.at(name)),
            |net, h| net.activate(h, &[block.at("fc1").outputs(self.inner)], self.activation),
        )
    }
}
