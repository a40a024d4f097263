//! Chooses the files that a tokenizer comes from, and puts its stages together.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
};

use super::class::Class;
use super::settings::{self, Settings};
use super::specials::Specials;
use super::splitter::{Backend, Splitter};
use super::stages::Stages;
use super::{byte_level, frame, marian, saved_model, sentencepiece, word_piece};
use crate::error::{Error, Result, contain};
use crate::whole::{self, read_json};
use crate::{Major, Repository};

const FILE: &str = "tokenizer.json";

/// A `tokenizer.json`.
struct Saved {
    model: Box<RawValue>,
    rest: Map<String, Value>,
}

impl Saved {
    /// The model is left as text, and only it may have very many values.
    fn read(path: &Path) -> Result<Self> {
        let damaged =
            |problem: String| Error::file(path, format!("not the JSON expected: {problem}"));
        let mut parts: BTreeMap<String, Box<RawValue>> = read_json(path)?;
        let model = parts.remove("model").ok_or_else(|| damaged("missing field `model`".into()))?;
        let texts = parts.values().map(|part| part.get().as_bytes());
        whole::LIST.check_values(texts).map_err(|problem| Error::file(path, problem))?;
        let parse = |(key, part): (_, Box<RawValue>)| match serde_json::from_str(part.get()) {
            Ok(value) => Ok((key, value)),
            Err(error) => Err(damaged(error.to_string())),
        };
        Ok(Self { model, rest: parts.into_iter().map(parse).collect::<Result<_>>()? })
    }
}

pub struct Pipeline {
    model: Splitter,
    pub stages: Stages,
    /// The post-processor of `tokenizer.json`. None if the tokenizer was converted from other
    /// files.
    post_processor: Option<Value>,
    /// The added tokens that it has before the settings add theirs.
    registered: Vec<AddedToken>,
    /// The control and user-defined pieces of the SentencePiece model that it comes from.
    reserved: Option<Vec<AddedToken>>,
}

/// A tokenizer that is ready to use.
pub struct Assembled {
    pub backend: Backend,
    pub trims_offsets: bool,
    pub template_variables: Map<String, Value>,
}

impl Pipeline {
    /// Reads `tokenizer.json`, or converts the files of the class's slow tokenizer.
    pub fn read(repository: &Repository, settings: &mut Settings) -> Result<Self> {
        let Some(path) = repository.file(FILE)? else {
            let (converted, files) = Self::convert(repository, settings)?;
            return converted.ok_or_else(|| match files {
                Some(files) => repository.lacks(format!("tokenizer ({FILE}, or {files})")),
                None => repository.lacks(FILE),
            });
        };
        let saved = Saved::read(&path)?;
        let added = saved.rest.get("added_tokens").and_then(Value::as_array);
        settings.declare(added.map_or(&[], Vec::as_slice));

        let mut prefers_slow = settings.flag("from_slow") == Some(true);
        if let (Major::Four, Class::T5 | Class::Llama) = (settings.major, settings.class) {
            // These two pass a null on to their slow tokenizers, and prefer those if it is not null.
            prefers_slow |=
                settings.config.entry("add_prefix_space").or_insert(Value::Null).is_boolean();
        }
        let is_slow = settings.class.is_slow() || settings.class == Class::Siglip;
        if (is_slow || prefers_slow && settings.major == Major::Four)
            && let (Some(converted), _) = Self::convert(repository, settings)?
        {
            return Ok(converted);
        }
        Self::from_saved(repository, &path, saved, settings)
    }

    pub fn empty() -> Self {
        let model = Splitter::library(BPE::default());
        Self {
            model,
            stages: Stages::default(),
            post_processor: None,
            registered: Vec::new(),
            reserved: None,
        }
    }

    fn from_saved(
        repository: &Repository,
        path: &Path,
        Saved { model, mut rest }: Saved,
        settings: &mut Settings,
    ) -> Result<Self> {
        let mut take = |key| rest.remove(key).unwrap_or_default();
        // Saved padding and truncation are never applied; they only supply these two defaults.
        let takes_pad = matches!(
            (settings.class, settings.major),
            (Class::Llama | Class::CodeLlama | Class::Plain, _)
                | (Class::Gpt2 | Class::Cohere, Major::Four)
        );
        for (key, value, is_taken) in [
            ("pad_token", &take("padding")["pad_token"], takes_pad),
            ("truncation_side", &take("truncation")["direction"], true),
        ] {
            if value.is_string() && is_taken {
                settings.config.entry(key).or_insert_with(|| value.clone());
            }
        }
        let mut stages = Stages {
            normalizer: take("normalizer"),
            pre_tokenizer: take("pre_tokenizer"),
            decoder: take("decoder"),
        };
        let post_processor = take("post_processor");
        let added = take("added_tokens");
        let mut registered: Vec<_> =
            added.as_array().into_iter().flatten().filter_map(settings::parse).collect();
        repository.account().add_unused(FILE, rest.keys().filter(|key| *key != "version"));

        // Many checkpoints call a byte-level tokenizer Llama's, and 5 sees through that.
        let is_byte_level = [&stages.pre_tokenizer, &stages.decoder, &post_processor]
            .iter()
            .any(|stage| stage.to_string().contains(r#""ByteLevel""#));
        if is_byte_level && (settings.class, settings.major) == (Class::Llama, Major::Five) {
            settings.class = Class::Plain;
        }
        // Marian or M2M100 without its own files, which transformers cannot load.
        if settings.class.is_slow() {
            settings.class = Class::Plain;
        }

        let is_rebuilt = settings.major == Major::Five && settings.class != Class::Plain;
        let model = contain(|| match is_rebuilt {
            true => saved_model::rebuild(model.get(), settings),
            false => saved_model::parse(model.get()),
        });
        let model = model.map_err(|problem| Error::file(path, format!("`model`: {problem}")))?;
        if is_rebuilt {
            stages = Stages::of_class(settings, stages.charsmap());
            registered.clear();
        } else if settings.major == Major::Four {
            stages.amend(settings);
        }
        Ok(Self { model, stages, post_processor: Some(post_processor), registered, reserved: None })
    }

    /// The tokenizer if its files are there, and their names if the class has any.
    fn convert(
        repository: &Repository,
        settings: &mut Settings,
    ) -> Result<(Option<Self>, Option<&'static str>)> {
        let mut charsmap = None;
        let mut reserved = None;
        let (model, files) = match settings.class {
            class if let Some(file) = class.sentencepiece_file() => {
                let path = repository.file(file)?;
                let converted = path.map(|path| sentencepiece::convert(&path, settings));
                let model = converted.transpose()?.map(|converted| {
                    charsmap = converted.charsmap;
                    reserved = Some(converted.reserved);
                    converted.model
                });
                (model, Some(file))
            }
            Class::Roberta | Class::Gpt2 | Class::Qwen | Class::Cohere => {
                (byte_level::convert(repository, settings)?, Some("vocab.json with merges.txt"))
            }
            Class::Bert | Class::DistilBert | Class::Mpnet => {
                (word_piece::convert(repository, settings)?, Some("vocab.txt"))
            }
            Class::Marian => (
                marian::convert(repository, settings, "source.spm")?,
                Some("source.spm with vocab.json"),
            ),
            Class::M2m100 => {
                let model = marian::convert(repository, settings, "sentencepiece.bpe.model")?;
                (model, Some("sentencepiece.bpe.model with vocab.json"))
            }
            Class::Byt5 => (Some(byte_level::byt5(settings)), None),
            _ => (None, None),
        };
        let registered = reserved.clone().filter(|_| settings.major == Major::Four);
        let pipeline = model.map(|model| Self {
            model,
            stages: Stages::of_class(settings, charsmap),
            post_processor: None,
            registered: registered.unwrap_or_default(),
            reserved,
        });
        Ok((pipeline, files))
    }

    pub fn assemble(self, settings: &Settings) -> tokenizers::Result<Assembled> {
        let Self { model, stages, post_processor, registered, reserved } = self;
        let mut backend = Backend::new(model);
        backend.with_normalizer(stage::<NormalizerWrapper>(&stages.normalizer)?)?;
        backend.with_pre_tokenizer(stage::<PreTokenizerWrapper>(&stages.pre_tokenizer)?);
        backend.with_decoder(stage::<DecoderWrapper>(&stages.decoder)?);
        backend.set_encode_special_tokens(settings.flag("split_special_tokens") == Some(true));

        let mut specials = Specials::new(settings, reserved.as_deref());
        if post_processor.is_none() {
            specials.adopt_slow_flags();
        }
        let more = specials.to_add(&registered);
        backend.add_tokens(registered.into_iter().chain(more))?;

        let post_processor = frame::post_processor(settings, &backend, post_processor)?;
        backend.with_post_processor(stage::<PostProcessorWrapper>(&post_processor)?);
        Ok(Assembled {
            backend,
            trims_offsets: frame::trims_offsets(&post_processor),
            template_variables: specials.template_variables(),
        })
    }
}

fn stage<T: DeserializeOwned>(value: &Value) -> serde_json::Result<Option<T>> {
    // Some stages borrow from the text they are parsed from.
    serde_json::from_str(&value.to_string())
}
