//! Whisper (Radford et al., 2022): mBART's layers, on a log-mel spectrogram that two convolutions have
//! halved in length.

use ir::{Activation, Epilogue, Formula, Memory, Piece, Value, Vector};

use super::bart::Stack;
use super::{Described, Family};
use crate::builder::{Builder, Head, Norms, whole};
use crate::config::{Config, most};
use crate::module::Module;
use crate::tying::Vocabulary;
use crate::{Error, Media, Purpose};

pub const FAMILY: Family = Family {
    name: "whisper",
    model_types: &["whisper"],
    architectures: &[],
    token_defaults: &[("eos_token_id", 50_256), ("decoder_start_token_id", 50_257)],
    other_purposes: &[Purpose::Transcription],
    media: Some(|config| sizes(config).map(|[bins, rows]| Media::Audio { bins, rows })),
    describe,
};

const MOST_BINS: usize = 512;

fn sizes(config: &Config) -> Result<[usize; 2], Error> {
    let bins = config.size("num_mel_bins", 80, MOST_BINS)?;
    Ok([bins, config.size("max_source_positions", 1500, most::MEDIA_ROWS)?])
}

fn describe(config: &Config, _: Purpose) -> Described {
    // transformers reads this key, and then leaves the embeddings as they are.
    config.pass_over("scale_embedding");
    let [bins, rows] = sizes(config)?;
    let tokens = config.size("vocab_size", 51_865, most::VOCABULARY)?;
    let width = config.size("d_model", 384, most::WIDTH)?;
    let positions = config.size("max_target_positions", 448, most::POSITIONS)?;
    let model = Module::base("model").biased(true);
    let encoder = Stack {
        module: model.at("encoder"),
        layers: config.size("encoder_layers", 4, most::LAYERS)?,
        heads: config.heads("encoder_attention_heads", 6, width)?,
        inner: config.size("encoder_ffn_dim", 1536, most::WIDTH)?,
        activation: config.activation("activation_function", Activation::Gelu)?,
        norms_first: true,
        has_key_bias: false,
    };
    let decoder = Stack {
        module: model.at("decoder"),
        layers: config.size("decoder_layers", 4, most::LAYERS)?,
        heads: config.heads("decoder_attention_heads", 6, width)?,
        inner: config.size("decoder_ffn_dim", 1536, most::WIDTH)?,
        ..encoder
    };

    let mut net = Builder::new(Norms::Layer, 1e-5);
    let x = convolve(&mut net, &encoder.module, bins, width);
    net.add_positions(x, encoder.module.at("embed_positions"), rows, 0);
    encoder.encode(&mut net, x, &decoder);

    let head = Module::top().at("proj_out");
    let tied = config.flag("tie_word_embeddings", true)?;
    let words = decoder.module.at("embed_tokens");
    let vocabulary = Vocabulary::new(config, [tokens, width], tied, words, &head);
    let words = vocabulary.embeddings(&mut net);
    let x = net.embed(words, 1.0);
    net.add_positions(x, decoder.module.at("embed_positions"), positions, 0);
    let x = decoder.run(&mut net, x, Memory::Own);
    let head = Head::normed(decoder.module.at("layer_norm"), vocabulary.head(&mut net, &head));
    Ok((net.finish(x, head), Some(positions)))
}

/// Both convolutions have three taps. A row has two frames, so it takes the first convolution twice,
/// side by side, and the second, whose stride is two, once.
fn convolve(net: &mut Builder, encoder: &Module, bins: usize, width: usize) -> Value {
    let gelu = Epilogue::Activate(Activation::Gelu);
    let [first, second] = ["conv1", "conv2"].map(|name| encoder.at(name));
    let taps = |layer: &Module, channels, frames: usize, shift| {
        let weight = layer.tensor("weight", &[width, channels, 3]);
        Piece::derived(weight, [width, frames * channels], Formula::Taps { shift })
    };

    let x = net.input(2 * bins);
    let x = net.unfold(x, bins, 4 * bins);
    let bias = Vector::Stored(whole([(); 2].map(|()| first.tensor("bias", &[width]))));
    let x =
        net.product(x, [0, 1].map(|it| taps(&first, bins, 4, it)).into(), Some(bias), gelu, None);
    let x = net.unfold(x, width, 3 * width);
    net.product(x, vec![taps(&second, width, 3, 0)], Some(second.bias(width)), gelu, None)
}
