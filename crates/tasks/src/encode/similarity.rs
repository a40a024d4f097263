//! `sentence-similarity`: the cosine between one text and each of some others.

use std::sync::Arc;

use serde_json::Value;

use super::embed::{Subject, embed, subject};
use super::encoder::Encoder;
use super::reader::Reader;
use super::sentences::Sentences;
use super::tokens::Text;
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::math::{dot, normalize};

pub struct Similarity {
    source: Subject,
    others: Vec<Text>,
    pub(super) sentences: Sentences,
}

impl Similarity {
    pub fn read(mut inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let sentences = Sentences::read(reader)?;
        if !inputs.is_object() {
            return Err(reader.misshapen("inputs", r#"{"source_sentence", "sentences"}"#, &inputs));
        }
        let others = reader.texts("sentences", inputs["sentences"].take())?;
        let source = subject("source_sentence", inputs["source_sentence"].take(), reader)?;
        Ok(Self { source, others, sentences })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let sentences = &self.sentences;
        let source = &direction(encoder, sentences, self.source).await?;
        let compare = |encoder: Arc<Encoder<'a>>, text| async move {
            Ok(Answer::Score(dot(
                source,
                &direction(&encoder, sentences, Subject::Text(text)).await?,
            )))
        };
        encoder.answer_each(Inputs::list(self.others), sink, compare).await
    }
}

async fn direction(
    encoder: &Encoder<'_>,
    sentences: &Sentences,
    subject: Subject,
) -> Result<Vec<f32>, Error> {
    let mut vector = embed(encoder, sentences, subject, false).await?;
    normalize(&mut vector);
    Ok(vector)
}
