//! BART (Lewis et al., 2019): the original Transformer, with a layer norm after each sublayer,
//! and learned positions. Marian, Pegasus, mBART and M2M100 move the norms or compute the positions.

use ir::{Activation, Heads, Index, MatrixId, Memory, Origin, Value, Vector};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::module::{Module, Projection};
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
    other_purposes: &[Purpose::Sequences],
    media: None,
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
    other_purposes: &[],
    media: None,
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
    other_purposes: &[],
    media: None,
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
    other_purposes: &[],
    media: None,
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
    other_purposes: &[],
    media: None,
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

/// Entries that a table of positions starts with and never uses.
const POSITION_OFFSET: usize = 2;

/// The layers of the encoder or of the decoder.
pub struct Stack {
    pub module: Module,
    pub layers: usize,
    pub heads: Heads,
    pub inner: usize,
    pub activation: Activation,
    pub norms_first: bool,
    pub has_key_bias: bool,
}

/// What both stacks start from.
struct Embeddings {
    positions: Positions,
    count: usize,
    scale: f32,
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
        norms_first: variant.norms_first,
        has_key_bias: true,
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
    };
    let embeddings = Embeddings {
        positions: variant.positions,
        count: config.size("max_position_embeddings", 1024, most::POSITIONS)?,
        scale: if scaled { (width as f32).sqrt() } else { 1.0 },
    };
    let decoder = Stack {
        module: model.at("decoder"),
        layers: config.size("decoder_layers", 12, most::LAYERS)?,
        heads: config.heads("decoder_attention_heads", 16, width)?,
        inner: config.size("decoder_ffn_dim", 4096, most::WIDTH)?,
        ..encoder
    };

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

    let x = embeddings.run(&mut net, &encoder.module, source, Memory::Source);
    encoder.encode(&mut net, x, &decoder);
    let x = embeddings.run(&mut net, &decoder.module, target, Memory::Own);
    let x = decoder.run(&mut net, x, Memory::Own);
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
    Ok((program, Some(embeddings.count)))
}

impl Embeddings {
    fn run(&self, net: &mut Builder, stack: &Module, table: MatrixId, memory: Memory) -> Value {
        let x = net.embed(table, self.scale);
        let positions = stack.at("embed_positions");
        match self.positions {
            Positions::Learned => {
                net.add_positions(x, positions, self.count, POSITION_OFFSET);
                return net.norm(x, stack.at("layernorm_embedding"));
            }
            Positions::Sinusoids => {
                net.add_positions(x, positions.computed(Origin::Sinusoids), self.count, 0)
            }
            Positions::Fairseq { pad } => {
                let table = positions.computed(Origin::FairseqSinusoids { pad });
                let index = match memory {
                    Memory::Source => Index::Unpadded { pad: pad as u32 },
                    Memory::Own => Index::PaddedPosition { pad: pad as u32 },
                };
                net.add_entries(x, table, pad + 1 + self.count, index);
            }
        }
        x
    }
}

impl Stack {
    /// Runs as the encoder, and caches its result for each layer of the `decoder`.
    pub fn encode(&self, net: &mut Builder, x: Value, decoder: &Self) {
        let mut x = self.run(net, x, Memory::Source);
        if let Some(norm) = self.last_norm() {
            x = net.norm(x, norm);
        }
        let cross = Attend::scaled(decoder.heads, Memory::Source);
        for layer in 0..decoder.layers {
            let h = net.linear(x, &decoder.projections(layer, "encoder_attn")[1..]);
            net.store(h, cross, layer);
        }
        net.end_encoder(x);
    }

    /// The layers. Over their own memory they are the decoder's, and attend to the encoder too.
    pub fn run(&self, net: &mut Builder, mut x: Value, memory: Memory) -> Value {
        for layer in 0..self.layers {
            let block = self.module.at("layers").at(layer);
            let ends = |names: [&str; 2]| names.map(|name| block.at(name));
            x = net.sublayer(
                x,
                self.norms_first,
                ends(["self_attn_layer_norm", "self_attn.out_proj"]),
                |net, h| {
                    let h = net.linear(h, &self.projections(layer, "self_attn"));
                    net.self_attention(h, Attend::scaled(self.heads, memory))
                },
            );
            if memory == Memory::Own {
                let ends = ends(["encoder_attn_layer_norm", "encoder_attn.out_proj"]);
                x = net.sublayer(x, self.norms_first, ends, |net, h| {
                    let h = net.linear(h, &self.projections(layer, "encoder_attn")[..1]);
                    net.attention(h, Attend::scaled(self.heads, Memory::Source), layer)
                });
            }
            x = net.sublayer(x, self.norms_first, ends(["final_layer_norm", "fc2"]), |net, h| {
                net.activate(h, &[block.at("fc1").outputs(self.inner)], self.activation)
            });
        }
        x
    }

    fn last_norm(&self) -> Option<Module> {
        self.norms_first.then(|| self.module.at("layer_norm"))
    }

    fn projections(&self, layer: usize, attention: &str) -> [Projection; 3] {
        let module = self.module.at("layers").at(layer).at(attention);
        [("q_proj", true), ("k_proj", self.has_key_bias), ("v_proj", true)].map(|(name, biased)| {
            module.at(name).biased(biased).outputs(self.heads.query * self.heads.size)
        })
    }
}
