//! Turns a model's configuration into a program.
//!
//! Each family is one file that says what transformers computes, and under which names a
//! checkpoint keeps the weights. None knows of devices, precisions or memory.

mod account;
mod builder;
mod config;
mod decoder;
mod families;
mod heads;
mod media;
mod mixture;
mod module;
mod position;
mod purpose;
mod rope;
mod scheme;
mod slots;
mod tying;
mod vision;

use std::collections::BTreeSet;

use ir::{Float, Program};
use reference::Major;
use serde_json::Value;

use crate::config::Config;
use crate::families::{FAMILIES, Family, MULTIMODAL};
pub use crate::media::Media;
pub use crate::purpose::Purpose;
pub use crate::scheme::{Method, Scheme, Zeros};
pub use crate::slots::Slots;

/// Everything that `config.json` says about how to run a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub family: &'static str,
    pub purpose: Purpose,
    /// Whether its family is one of decoders, whose last token stands for a whole input.
    pub is_decoder: bool,
    pub program: Program,
    /// The longest sequence of tokens, of the encoder and of the decoder alike, if there is a limit.
    pub positions: Option<usize>,
    pub media: Option<Media>,
    /// The dtype that the checkpoint was saved in.
    pub float: Float,
    /// Set if the checkpoint is already quantized.
    pub scheme: Option<Scheme>,
    /// Token ids, such as `eos_token_id`, that apply where the configuration has no such key.
    pub token_defaults: Vec<(&'static str, u32)>,
    /// Keys that the program does not depend on, less those that are known to change nothing.
    pub unused_keys: Vec<String>,
}

/// A checkpoint, as far as it is known before its weights are read.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    pub config: &'a Value,
    /// The names of its tensors. Only they show which embeddings transformers 5 leaves untied, so a
    /// program built without them is good for planning but not for serving. Among them is
    /// `MODULE.adapted.weight` for each table that an adapter changes without those tied to it.
    pub tensors: Option<&'a BTreeSet<String>>,
    /// The quantized tensors whose levels cannot be kept, as when an adapter changes them.
    pub decoded: Option<&'a BTreeSet<String>>,
    /// The room for the adapters that are to be served beside it.
    pub slots: Option<Slots>,
    /// The height and the width that its processor gives an image.
    pub image_size: Option<[usize; 2]>,
}

impl<'a> From<&'a Value> for Saved<'a> {
    fn from(config: &'a Value) -> Self {
        Self { config, tensors: None, decoded: None, slots: None, image_size: None }
    }
}

impl Model {
    pub fn is_encoder_decoder(&self) -> bool {
        self.program.encoder.is_some()
    }

    /// Whether the model runs an encoder task, such as classification or embedding. It then returns
    /// logits or hidden states for its input, and generates no text.
    pub fn is_encoder_task(&self) -> bool {
        !matches!(self.purpose, Purpose::Generation | Purpose::Transcription)
    }

    /// Whether it needs a tokenizer.
    pub fn takes_text(&self) -> bool {
        !matches!(self.purpose, Purpose::Images | Purpose::ImageFeatures)
    }

    /// Whether it generates text from text.
    pub fn takes_prompts(&self) -> bool {
        self.purpose == Purpose::Generation
    }
}

/// Why a configuration cannot be run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{key}` in config.json is {value}, but must be {expected}")]
pub struct Error {
    pub key: String,
    pub value: String,
    pub expected: String,
    /// The file is valid, but describes a model that the engine does not support. The fallback may
    /// serve it.
    pub is_lacking: bool,
}

/// Describes the model whose `config.json` this is, with the head that it was saved with.
pub fn describe(config: &Value) -> Result<Model, Error> {
    describe_for(config, None)
}

/// Like [`describe`], with the head for `purpose` if that is given.
pub fn describe_for<'a>(
    saved: impl Into<Saved<'a>>,
    purpose: Option<Purpose>,
) -> Result<Model, Error> {
    let saved = saved.into();
    let config = Config::new(saved);
    let family = family(&config)?;
    let purpose = Purpose::choose(&config, family, purpose)?;
    let is_multimodal = config.text("model_type")?.is_some_and(|it| MULTIMODAL.contains(&it));
    let text = if is_multimodal { config.object("text_config")? } else { None };
    let parts = || [&config].into_iter().chain(&text);
    parts().try_for_each(account::refuse_unsupported)?;
    let own = text.as_ref().unwrap_or(&config);
    let (mut program, positions) = (family.describe)(own, purpose)?;
    if family.is_decoder() && purpose != Purpose::Generation {
        program = heads::of_decoder(program, own, purpose)?;
    }
    let scheme = Scheme::read(&config)?;
    scheme.iter().for_each(|scheme| scheme.mark(&mut program, saved));
    if let Some(slots) = saved.slots {
        // An adapter's low-rank product could not reach what is computed from a layer as it loads.
        if family.media.is_some() || family.name == "deberta-v2" {
            let expected = "one that has slots for adapters; serve each adapter as --model instead";
            return Err(config.refuse("model_type", expected));
        }
        slots.add_to(&mut program, purpose);
    }
    let of_text = ["bos_token_id", "eos_token_id", "pad_token_id"]
        .into_iter()
        .filter_map(|key| Some((key, text.as_ref()?.value(key)?.as_u64()?.try_into().ok()?)));
    let model = Model {
        family: family.name,
        purpose,
        is_decoder: family.is_decoder(),
        program,
        positions,
        media: family.media.map(|read| read(own)).transpose()?,
        float: float(if config.has(["torch_dtype", "dtype"]) { &config } else { own })?,
        scheme,
        token_defaults: family.token_defaults.iter().copied().chain(of_text).collect(),
        unused_keys: Vec::new(),
    };
    account::refuse_other_masks(own, &model)?;
    let mut unused_keys = Vec::from_iter(parts().flat_map(account::unused_keys));
    // Only `--kv-cache-dtype` rounds the cache.
    if config.value("quantization_config").is_some_and(|it| it["kv_cache_scheme"].is_object()) {
        unused_keys.push("quantization_config.kv_cache_scheme".into());
    }
    Ok(Model { unused_keys, ..model })
}

fn float(config: &Config) -> Result<Float, Error> {
    let key = match config.saved_by() {
        Major::Four => ["torch_dtype", "dtype"],
        Major::Five => ["dtype", "torch_dtype"],
    };
    let floats = [
        ("float32", Float::Float32),
        ("bfloat16", Float::Bfloat16),
        ("float16", Float::Float16),
        ("float64", Float::Float32),
    ];
    let float =
        config.choice(key, &floats).map_err(|error| Error { is_lacking: false, ..error })?;
    Ok(float.unwrap_or(Float::Float32))
}

fn family(config: &Config) -> Result<&'static Family, Error> {
    let types: Vec<_> = FAMILIES
        .iter()
        .flat_map(|family| family.model_types.iter().map(move |&name| (name, family)))
        .collect();
    config.required_choice("model_type", &types)
}
