//! `sparse-embeddings`: SPLADE's weight for each token of the vocabulary, most of which are zero.

use std::sync::Arc;

use serde_json::Value;

use super::embed::{Subject, embed, subjects};
use super::encoder::Encoder;
use super::reader::Reader;
use super::sentences::Sentences;
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;

pub struct Sparse {
    inputs: Inputs<Subject>,
    sentences: Sentences,
}

impl Sparse {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        Ok(Self { sentences: Sentences::read(reader)?, inputs: subjects(inputs, reader)? })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let sentences = &self.sentences;
        let answer = |encoder: Arc<Encoder<'a>>, subject| async move {
            let weights = embed(&encoder, sentences, subject, false).await?;
            Ok(Answer::Sparse((0..).zip(weights).filter(|it| it.1 != 0.0).collect()))
        };
        encoder.answer_each(self.inputs, sink, answer).await
    }
}
