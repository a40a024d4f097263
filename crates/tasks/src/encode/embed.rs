//! `sentence-embeddings`: a vector for each text, as sentence-transformers gives it.

use std::sync::Arc;

use serde_json::Value;

use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Fit, Text, Tokens};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::head::no_embeddings;
use crate::input::{Inputs, LongInput};
use crate::math::normalize;
use crate::model::ModelInfo;
use crate::task::EncoderTask;

pub struct Embed {
    inputs: Inputs<Text>,
    fit: Fit,
    /// How many of a vector's first elements are kept.
    dimensions: usize,
}

impl Embed {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        Ok(Self { fit: fit(reader)?, inputs: reader.text_inputs(inputs)?, dimensions: usize::MAX })
    }

    /// As in OpenAI's API, a text over the limit is refused, unless `long_input` or else the
    /// operator says to cut it.
    pub fn new(
        model: &ModelInfo,
        texts: Vec<String>,
        dimensions: Option<usize>,
        long_input: Option<LongInput>,
    ) -> Result<Self, Error> {
        model.head()?;
        if !model.task.embeds() {
            return Err(Error::invalid(no_embeddings(&model.task)));
        }
        let fit = Fit::choose(model.long_input(long_input), Fit::Refuse(max_length(model)?))?;
        let width = model.modules()?.width;
        match dimensions.unwrap_or(width) {
            dimensions @ 1.. if dimensions <= width => Ok(Self {
                inputs: Inputs::list(texts.into_iter().map(Text::new).collect()),
                fit,
                dimensions,
            }),
            given => Err(Error::invalid(format!(
                "`dimensions` must be from 1 to {width}. Given: {given}"
            ))),
        }
    }

    pub fn count(&self) -> usize {
        self.inputs.items.len()
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let Self { inputs, fit, dimensions } = self;
        let answer = |encoder: Arc<Encoder<'a>>, text| async move {
            let mut vector = embed(&encoder, text, fit).await?;
            if dimensions < vector.len() {
                vector.truncate(dimensions);
                if encoder.service.model.modules()?.normalizes() {
                    normalize(&mut vector);
                }
            }
            Ok(Answer::Vector(vector))
        };
        encoder.answer_each(inputs, sink, answer).await
    }
}

/// The most tokens that sentence-transformers would give the model.
fn max_length(model: &ModelInfo) -> Result<usize, Error> {
    Ok(model.modules()?.preprocessing.max_length.unwrap_or(model.usual_length(EncoderTask::Embed)))
}

/// The sentence tasks take only `long_input`. Without it they cut, as sentence-transformers does.
pub fn fit(reader: &mut Reader) -> Result<Fit, Error> {
    Fit::choose(reader.long_input()?, Fit::Cut(max_length(reader.model)?))
}

/// A text's tokens after the modules' preprocessing. `is_first` is false for the second of a pair.
pub async fn tokens(encoder: &Encoder<'_>, text: Text, is_first: bool) -> Result<Tokens, Error> {
    let model = &encoder.service.model;
    // Preprocessing copies the text.
    let _copy = encoder.borrow(text.len())?;
    let text = model.modules()?.preprocessing.apply(Arc::unwrap_or_clone(text), is_first);
    encoder.tokens(text.into(), model.limits.max_input_tokens).await
}

pub async fn embed(encoder: &Encoder<'_>, text: Text, fit: Fit) -> Result<Vec<f32>, Error> {
    let modules = encoder.service.model.modules()?;
    let encoded = encoder.fit(&tokens(encoder, text, true).await?, None, fit)?;
    let rows = modules.rows(encoded.ids.len());
    if modules.is_slow() {
        return encoder
            .digest(encoded, rows, 0, |model, _, rows| Ok(model.modules()?.finish(&rows)))
            .await;
    }
    Ok(modules.finish(&encoder.outputs(&encoded, rows).await?.0))
}
