//! T5 (Raffel et al., 2020) and its successors v1.1, FLAN-T5, UL2 and mT5: RMS norms, no biases,
//! and unscaled attention with a learned bias for each relative position.

use ir::{Activation, Heads, Memory, Value};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{ACTIVATIONS, Config, look_up, most, names};
use crate::module::Module;
use crate::position::Buckets;
use crate::tying::Vocabulary;
use crate::{Error, Major};

pub const FAMILY: Family = Family {
    name: "t5",
    model_types: &["t5"],
    architectures: &["T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"],
    token_defaults: &[("pad_token_id", 0), ("eos_token_id", 1), ("decoder_start_token_id", 0)],
    other_purposes: &[],
    media: None,
    describe: |config, _| describe(config, Defaults::T5),
};

pub const MT5: Family = Family {
    name: "mt5",
    model_types: &["mt5"],
    architectures: &["MT5ForConditionalGeneration", "T5ForConditionalGeneration", "MT5Model"],
    describe: |config, _| describe(config, Defaults::MT5),
    ..FAMILY
};

/// The defaults for keys that are absent. They are all that tells mT5 from T5.
struct Defaults {
    tokens: usize,
    layers: usize,
    heads: usize,
    inner: usize,
    feed_forward: &'static str,
    tied: bool,
}

impl Defaults {
    const T5: Self =
        Self { tokens: 32_128, layers: 6, heads: 8, inner: 2048, feed_forward: "relu", tied: true };
    const MT5: Self = Self {
        tokens: 250_112,
        layers: 8,
        heads: 6,
        inner: 1024,
        feed_forward: "gated-gelu",
        tied: false,
    };
}

const PROJECTIONS: [&str; 3] = ["q", "k", "v"];

fn describe(config: &Config, usual: Defaults) -> Described {
    let tokens = config.size("vocab_size", usual.tokens, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "d_model"], 512, most::WIDTH)?;
    let encoder_layers =
        config.size(["num_hidden_layers", "num_layers"], usual.layers, most::LAYERS)?;
    let decoder_layers = config.size("num_decoder_layers", encoder_layers, most::LAYERS)?;
    let count = config.size(["num_attention_heads", "num_heads"], usual.heads, most::HEADS)?;
    let size = config.size(["head_dim", "d_kv"], 64, most::HEAD_SIZE)?;
    let buckets = Buckets::read(config)?;
    let feed_forward = FeedForward::read(config, &usual)?;
    let says_tied = config.flag("tie_word_embeddings", usual.tied)?;
    // In transformers 4, a T5 scales its last output exactly if it is tied. In 5 every T5 is tied,
    // unless its head was saved apart. There `scale_decoder_outputs` decides the scaling, and mT5
    // never scales.
    let (tied, scaled) = match config.saved_by() {
        Major::Four => (says_tied, says_tied),
        Major::Five if usual.tied => (true, config.flag("scale_decoder_outputs", says_tied)?),
        Major::Five => (true, false),
    };
    let heads = Heads { query: count, key_value: count, size };
    let cross = Attend { scale: 1.0, ..Attend::scaled(heads, Memory::Source) };

    let model = Module::top().or(&Module::top().at("transformer"));
    let (encoder, decoder) = (model.at("encoder"), model.at("decoder"));
    let sublayer = |stack: &Module, layer, index| stack.at(format!("block.{layer}.layer.{index}"));
    // A stack's first layer holds the bias for all of them.
    let relative = |net: &mut Builder, stack, memory| {
        let table = sublayer(stack, 0, 0).at("SelfAttention.relative_attention_bias");
        Attend { memory, bias: buckets.bias(net, table, count, memory), ..cross }
    };
    let mut net = Builder::new(Norms::Rms, config.number("layer_norm_epsilon", 1e-6)?);
    let shared = model.at("shared").or(&encoder.at("embed_tokens")).or(&decoder.at("embed_tokens"));
    let head = Module::top().at("lm_head");
    let vocabulary = Vocabulary::new(config, [tokens, width], tied, shared, &head);
    let [source, target] = [&encoder, &decoder].map(|stack| match tied {
        true => vocabulary.of_stack(&mut net, &stack.at("embed_tokens")),
        false => vocabulary.shared_by(&mut net, &stack.at("embed_tokens")),
    });
    // An unscaled T5 nearly always has a head of its own, so a plan must leave room for one.
    let matrix = match tied && !scaled && config.tensors().is_none() {
        true => vocabulary.apart(&mut net, &head),
        false => vocabulary.head(&mut net, &head),
    };

    let attend = relative(&mut net, &encoder, Memory::Source);
    let x = net.embed(source, 1.0);
    for layer in 0..encoder_layers {
        self_attention(&mut net, x, sublayer(&encoder, layer, 0), attend);
        feed_forward.add(&mut net, x, sublayer(&encoder, layer, 1));
    }
    let encoded = net.norm(x, encoder.at("final_layer_norm"));
    for layer in 0..decoder_layers {
        let attention = sublayer(&decoder, layer, 1).at("EncDecAttention");
        let h = net.linear(encoded, &cross.projections(&attention, PROJECTIONS)[1..]);
        net.store(h, cross, layer);
    }
    net.end_encoder(encoded);

    let attend = relative(&mut net, &decoder, Memory::Own);
    let x = net.embed(target, 1.0);
    for layer in 0..decoder_layers {
        self_attention(&mut net, x, sublayer(&decoder, layer, 0), attend);
        cross_attention(&mut net, x, sublayer(&decoder, layer, 1), cross, layer);
        feed_forward.add(&mut net, x, sublayer(&decoder, layer, 2));
    }
    let gain = if scaled { (width as f64).powf(-0.5) as f32 } else { 1.0 };
    let norm = Some((decoder.at("final_layer_norm"), gain));
    Ok((net.finish(x, Head { norm, matrix, bias: None, softcap: None }), None))
}

fn self_attention(net: &mut Builder, x: Value, sublayer: Module, attend: Attend) {
    let attention = sublayer.at("SelfAttention");
    let h = net.norm(x, sublayer.at("layer_norm"));
    let h = net.linear(h, &attend.projections(&attention, PROJECTIONS));
    let h = net.self_attention(h, attend);
    net.add(x, h, attention.at("o"));
}

fn cross_attention(net: &mut Builder, x: Value, sublayer: Module, attend: Attend, layer: usize) {
    let attention = sublayer.at("EncDecAttention");
    let h = net.norm(x, sublayer.at("layer_norm"));
    let h = net.linear(h, &attend.projections(&attention, PROJECTIONS)[..1]);
    let h = net.attention(h, attend, layer);
    net.add(x, h, attention.at("o"));
}

struct FeedForward {
    inner: usize,
    gated: bool,
    activation: Activation,
}

impl FeedForward {
    fn read(config: &Config, usual: &Defaults) -> Result<Self, Error> {
        let kind = config.text("feed_forward_proj")?.unwrap_or(usual.feed_forward);
        let name = match kind {
            "gated-gelu" => "gelu_new",
            _ => kind.strip_prefix("gated-").unwrap_or(kind),
        };
        let Some(activation) = look_up(name, ACTIVATIONS) else {
            let expected = format!("{}, alone or after `gated-`", names(ACTIVATIONS));
            return Err(config.lacking("feed_forward_proj", expected));
        };
        Ok(Self {
            inner: config.size("d_ff", usual.inner, most::WIDTH)?,
            gated: config.flag("is_gated_act", kind.starts_with("gated-"))?,
            activation: config.activation("dense_act_fn", activation)?,
        })
    }

    fn add(&self, net: &mut Builder, x: Value, sublayer: Module) {
        let dense = sublayer.at("DenseReluDense");
        let up = |name| dense.at(name).outputs(self.inner);
        let h = net.norm(x, sublayer.at("layer_norm"));
        let h = if self.gated {
            net.gate(h, [up("wi_0"), up("wi_1")], self.activation)
        } else {
            net.activate(h, &[up("wi")], self.activation)
        };
        net.add(x, h, dense.at("wo"));
    }
}
