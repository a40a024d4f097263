//! `sentence-similarity`: the cosine between one text and each of some others.

use std::sync::Arc;

use serde_json::Value;

use super::embed::{embed, fit};
use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Fit, Text};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::math::{dot, normalize};

pub struct Similarity {
    source: Text,
    sentences: Vec<Text>,
    fit: Fit,
}

impl Similarity {
    pub fn read(mut inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let fit = fit(reader)?;
        if !inputs.is_object() {
            return Err(reader.misshapen("inputs", r#"{"source_sentence", "sentences"}"#, &inputs));
        }
        let sentences = reader.texts("sentences", inputs["sentences"].take())?;
        let source = reader.text("source_sentence", inputs["source_sentence"].take())?;
        Ok(Self { source, sentences, fit })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let source = &direction(encoder, self.source, self.fit).await?;
        let compare = |encoder: Arc<Encoder<'a>>, text| async move {
            Ok(Answer::Score(dot(source, &direction(&encoder, text, self.fit).await?)))
        };
        encoder.answer_each(Inputs::list(self.sentences), sink, compare).await
    }
}

async fn direction(encoder: &Encoder<'_>, text: Text, fit: Fit) -> Result<Vec<f32>, Error> {
    let mut vector = embed(encoder, text, fit).await?;
    normalize(&mut vector);
    Ok(vector)
}
