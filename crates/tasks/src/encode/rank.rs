//! `sentence-ranking`: a cross-encoder's scores for pairs, or texts in order of their scores.

use std::sync::Arc;

use serde_json::Value;

use super::classify::pair;
use super::embed::{fit, tokens};
use super::encoder::Encoder;
use super::reader::Reader;
use super::tokens::{Fit, Text, Tokens};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::math::ranked;

pub enum Rank {
    Pairs { pairs: Inputs<(Text, Text)>, fit: Fit },
    Query { query: Text, texts: Vec<Text>, shows_texts: bool, fit: Fit },
}

impl Rank {
    pub fn read(mut inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let fit = fit(reader)?;
        if inputs.get("query").is_none() {
            let pairs = inputs.get_mut("sentences").map(Value::take).unwrap_or(inputs);
            let read =
                |input| match pair(reader, input)? {
                    (first, Some(second)) => Ok((first, second)),
                    _ => Err(Error::invalid("each input must be a pair of texts")
                        .fix(reader.task.example())),
                };
            let pairs = if pairs[0].is_string() {
                Inputs::one(read(pairs)?)
            } else {
                reader.inputs(pairs, read)?
            };
            return Ok(Self::Pairs { pairs, fit });
        }
        if let labels @ 2.. = reader.labels.names.len() {
            return Err(Error::invalid(format!(
                "ranking needs a model with one score, and this has {labels}"
            ))
            .fix("Send pairs instead."));
        }
        let shows_texts = match &inputs["return_documents"] {
            Value::Null => false,
            flag => flag
                .as_bool()
                .ok_or_else(|| reader.misshapen("return_documents", "a boolean", flag))?,
        };
        let texts = reader.texts("texts", inputs["texts"].take())?;
        Ok(Self::Query {
            query: reader.text("query", inputs["query"].take())?,
            texts,
            shows_texts,
            fit,
        })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        match self {
            Self::Pairs { pairs, fit } => {
                let answer = |encoder: Arc<Encoder<'a>>, (first, second)| async move {
                    let first = tokens(&encoder, first, true).await?;
                    let scores = score(&encoder, &first, second, fit).await?;
                    Ok(if let [score] = scores[..] {
                        Answer::Score(score)
                    } else {
                        Answer::Vector(scores)
                    })
                };
                encoder.answer_each(pairs, sink, answer).await
            }
            Self::Query { query, mut texts, shows_texts, fit } => {
                let query = &tokens(encoder, query, true).await?;
                let mut scores = vec![0.0; texts.len()];
                let judge = |encoder: Arc<Encoder<'a>>, text| async move {
                    score(&encoder, query, text, fit).await
                };
                let keep = |index: usize, own: Vec<f32>| {
                    scores[index] = own[0];
                    Ok(())
                };
                encoder.each(Inputs::list(texts.clone()), judge, keep).await?;
                let answer = |index: usize| {
                    let text = shows_texts
                        .then(|| Arc::unwrap_or_clone(std::mem::take(&mut texts[index])));
                    Answer::Ranked { index, score: scores[index], text }
                };
                encoder.deliver(
                    sink,
                    None,
                    Answer::List(ranked(&scores, usize::MAX).into_iter().map(answer).collect()),
                )
            }
        }
    }
}

async fn score(
    encoder: &Encoder<'_>,
    first: &Tokens,
    second: Text,
    fit: Fit,
) -> Result<Vec<f32>, Error> {
    let encoded = encoder.fit(first, Some(&tokens(encoder, second, false).await?), fit)?;
    Ok(encoder.service.model.modules()?.finish(&encoder.logits(encoded).await?))
}
