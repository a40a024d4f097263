//! `sentence-similarity`: the cosine between one text and each of some others.

use serde_json::Value;

use super::embed::{embed, fit};
use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::Fit;
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::math::{dot, normalize};

pub struct Similarity {
    source: String,
    sentences: Vec<String>,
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

    pub async fn answer(self, encoder: &Encoder<'_>, sink: Sink<'_>) -> Result<(), Error> {
        let direction = |text| async move {
            let mut vector = embed(encoder, text, self.fit).await?;
            normalize(&mut vector);
            Ok::<_, Error>(vector)
        };
        let source = &direction(self.source).await?;
        let compare = |text| async move { Ok(Answer::Score(dot(source, &direction(text).await?))) };
        encoder.answer_each(Inputs::list(self.sentences), sink, compare).await
    }
}
