//! `sentence-embeddings`: a vector for each text, as sentence-transformers gives it. CLIP and SigLIP
//! give one for an image too.

use std::sync::Arc;

use engine::Rows;
use serde_json::Value;

use super::encoder::{EncodedInput, Encoder};
use super::reader::Reader;
use super::sentences::Sentences;
use super::tokens::{Fit, Text};
use super::{images, zero_shot_image};
use crate::answer::{Answer, Sink};
use crate::decoders::File;
use crate::error::Error;
use crate::head::no_embeddings;
use crate::input::{Inputs, LongInput};
use crate::math::normalize;
use crate::model::ModelInfo;
use crate::parameters::value::FromJson;
use crate::settings::Compat;

#[derive(Clone)]
pub enum Subject {
    Text(Text),
    /// The model gets these ids as they are, with no prompt or special token added.
    Tokens(Arc<Vec<u32>>),
    Image(File),
}

pub struct Embed {
    inputs: Inputs<Subject>,
    pub(super) sentences: Sentences,
    /// How many of a vector's first elements are kept.
    dimensions: usize,
    /// Whether a vector has the length 1. `None` leaves that to the model's modules.
    normalizes: Option<bool>,
    /// Whether each token gets a vector, and nothing is pooled.
    is_by_token: bool,
}

impl Embed {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let outputs = [("sentence_embedding", false), ("token_embeddings", true)];
        let is_by_token = reader.choice("output_value", &outputs)?.unwrap_or(false);
        if is_by_token && reader.head.vision.is_some() {
            return Err(Error::invalid(
                "this model gives one vector for a text, and none for a token",
            ));
        }
        Ok(Self {
            sentences: Sentences::read(reader)?,
            dimensions: dimensions(reader.model, reader.take("dimensions")?)?,
            normalizes: reader.take("normalize")?.or(reader.take("normalize_embeddings")?),
            inputs: subjects(inputs, reader)?,
            is_by_token,
        })
    }

    /// As in OpenAI's API, a text over the limit is refused, unless `long_input` or else the
    /// operator says to cut it. TEI cuts it, and normalizes every vector.
    pub fn new(
        model: &ModelInfo,
        texts: Vec<String>,
        asked_dimensions: Option<usize>,
        long_input: Option<LongInput>,
    ) -> Result<Self, Error> {
        model.head()?;
        if !model.task.embeds() {
            return Err(Error::invalid(no_embeddings(&model.task)));
        }
        let is_tei = model.settings.compat == Compat::Tei;
        let (prompt, usual) =
            (model.modules()?.prompt_named(None)?, if is_tei { Fit::Cut } else { Fit::Refuse });
        Ok(Self {
            sentences: Sentences::new(model, prompt, model.long_input(long_input), usual)?,
            dimensions: dimensions(model, asked_dimensions)?,
            normalizes: is_tei.then_some(true),
            inputs: Inputs::list(
                texts.into_iter().map(|text| Subject::Text(text.into())).collect(),
            ),
            is_by_token: false,
        })
    }

    pub fn count(&self) -> usize {
        self.inputs.items.len()
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let Self { inputs, ref sentences, dimensions, normalizes, is_by_token } = self;
        let answer = |encoder: Arc<Encoder<'a>>, subject| async move {
            if is_by_token {
                let encoded = encode(&encoder, sentences, subject).await?;
                let (values, _held) = encoder.outputs(&encoded, Rows::All).await?;
                return Ok(Answer::HiddenStates {
                    width: values.len() / encoded.ids.len(),
                    values,
                });
            }
            let mut vector = embed(&encoder, sentences, subject, normalizes.is_some()).await?;
            let is_cut = dimensions < vector.len();
            vector.truncate(dimensions);
            if normalizes.unwrap_or(is_cut && encoder.service.model.modules()?.normalizes()) {
                normalize(&mut vector);
            }
            Ok(Answer::Vector(vector))
        };
        encoder.answer_each(inputs, sink, answer).await
    }
}

fn dimensions(model: &ModelInfo, asked: Option<usize>) -> Result<usize, Error> {
    let width = model.modules()?.width;
    match asked.unwrap_or(width) {
        dimensions @ 1.. if dimensions <= width => Ok(dimensions),
        given => {
            Err(Error::invalid(format!("`dimensions` must be from 1 to {width}. Given: {given}")))
        }
    }
}

/// One subject, or a list of them.
pub fn subjects(inputs: Value, reader: &mut Reader) -> Result<Inputs<Subject>, Error> {
    match reader.attached() {
        Some(file) => Ok(Inputs::one(Subject::Image(file))),
        None if inputs[0].is_u64() => subject("inputs", inputs, reader).map(Inputs::one),
        None => reader.inputs(inputs, |input| subject("inputs", input, reader)),
    }
}

pub fn subject(name: &str, mut input: Value, reader: &Reader) -> Result<Subject, Error> {
    if reader.head.vision.is_some() {
        let is_url = input.as_str().is_some_and(|text| text.starts_with("data:image/"));
        if let Some(image) = if is_url { Some(&mut input) } else { input.get_mut("image") } {
            return File::read(image.take(), reader.model.settings.files).map(Subject::Image);
        }
    }
    match input[0].is_u64().then(|| Vec::<u32>::from_json(&input)).flatten() {
        Some(ids) => Ok(Subject::Tokens(ids.into())),
        None => reader.text(name, input).map(Subject::Text),
    }
}

async fn encode(
    encoder: &Encoder<'_>,
    sentences: &Sentences,
    subject: Subject,
) -> Result<EncodedInput, Error> {
    match subject {
        Subject::Text(text) => sentences.encode(encoder, text).await,
        Subject::Tokens(ids) => encoder.fit_as_they_are(&encoder.given(&ids)?, &[], sentences.fit),
        Subject::Image(_) => Err(Error::invalid("an image has no tokens")),
    }
}

/// If `is_raw`, a `Normalize` that ends the modules is left out.
pub async fn embed(
    encoder: &Encoder<'_>,
    sentences: &Sentences,
    subject: Subject,
    is_raw: bool,
) -> Result<Vec<f32>, Error> {
    if let Subject::Image(file) = &subject {
        return images::rows(encoder, file, Rows::At(vec![0])).await;
    }
    let no_prompt = Default::default();
    let prompt = if matches!(subject, Subject::Text(_)) { &sentences.prompt } else { &no_prompt };
    let encoded = encode(encoder, sentences, subject).await?;
    if let Some(contrast) = encoder.head.vision.as_ref().and_then(|it| it.contrast.as_ref()) {
        return zero_shot_image::embed_text(encoder, contrast, encoded).await;
    }
    let (modules, skipped) = (encoder.service.model.modules()?, prompt.skipped);
    let rows = modules.rows(encoded.ids.len(), prompt, sentences.as_tei);
    if modules.is_slow(&rows) {
        let finish = move |model: &ModelInfo, _: &_, rows: Vec<f32>| {
            Ok(model.modules()?.finish(&rows, skipped, is_raw))
        };
        return encoder.digest(encoded, rows, 0, finish).await;
    }
    Ok(modules.finish(&encoder.outputs(&encoded, rows).await?.0, skipped, is_raw))
}
