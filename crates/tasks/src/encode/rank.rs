//! `sentence-ranking`: a cross-encoder's scores for pairs, or texts in order of their scores.

use std::sync::Arc;

use engine::Rows;
use serde_json::Value;

use super::classify::{FUNCTIONS, Squash, pair};
use super::encoder::Encoder;
use super::reader::Reader;
use super::sentences::Sentences;
use super::tokens::{Text, Tokens};
use crate::answer::{Answer, Sink};
use crate::error::Error;
use crate::input::Inputs;
use crate::math::ranked;

pub enum Rank {
    Pairs { pairs: Inputs<(Text, Text)>, scoring: Scoring },
    Query { query: Text, texts: Vec<Text>, shows_texts: bool, shown: usize, scoring: Scoring },
}

pub struct Scoring {
    sentences: Sentences,
    /// In place of the model's own activation.
    squash: Option<Squash>,
}

/// The first text of one or many pairs. A template takes the pair whole, and without one it is
/// tokenized once.
enum First {
    Text(Text),
    Tokens(Tokens),
}

impl Rank {
    pub fn read(mut inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        let squash = reader.choice("function_to_apply", &FUNCTIONS)?;
        let scoring = Scoring { sentences: Sentences::read(reader)?, squash };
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
            return Ok(Self::Pairs { pairs, scoring });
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
            shown: reader.count("top_k", usize::MAX)?.unwrap_or(usize::MAX),
            scoring,
        })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        match self {
            Self::Pairs { pairs, ref scoring } => {
                let answer = |encoder: Arc<Encoder<'a>>, (first, second)| async move {
                    let first = scoring.first(&encoder, first).await?;
                    let scores = scoring.score(&encoder, &first, second).await?;
                    Ok(if let [score] = scores[..] {
                        Answer::Score(score)
                    } else {
                        Answer::Vector(scores)
                    })
                };
                encoder.answer_each(pairs, sink, answer).await
            }
            Self::Query { query, mut texts, shows_texts, shown, ref scoring } => {
                let query = &scoring.first(encoder, query).await?;
                let mut scores = vec![0.0; texts.len()];
                let judge = |encoder: Arc<Encoder<'a>>, text| async move {
                    scoring.score(&encoder, query, text).await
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
                    Answer::List(ranked(&scores, shown).into_iter().map(answer).collect()),
                )
            }
        }
    }
}

impl Scoring {
    async fn first(&self, encoder: &Encoder<'_>, text: Text) -> Result<First, Error> {
        Ok(match encoder.service.model.modules()?.template {
            Some(_) => First::Text(text),
            None => First::Tokens(self.sentences.tokens(encoder, text, true).await?),
        })
    }

    async fn score(
        &self,
        encoder: &Encoder<'_>,
        first: &First,
        second: Text,
    ) -> Result<Vec<f32>, Error> {
        let (modules, sentences) = (encoder.service.model.modules()?, &self.sentences);
        let encoded = match (first, &modules.template) {
            (First::Text(first), Some(template)) => {
                sentences.through(template, encoder, &[first, &second]).await?
            }
            (First::Tokens(first), _) => encoder.fit(
                first,
                Some(&sentences.tokens(encoder, second, false).await?),
                sentences.fit,
            )?,
            (First::Text(_), None) => unreachable!("only a template leaves it as a text"),
        };
        let mut logits = match &modules.verdicts {
            Some(tokens) => {
                let (logits, _held) =
                    encoder.outputs(&encoded, Rows::Columns(tokens.clone())).await?;
                vec![logits[0] - logits.get(1).unwrap_or(&0.0)]
            }
            None => encoder.logits(encoded).await?,
        };
        let Some(squash) = self.squash else { return Ok(modules.finish(&logits, 0, false)) };
        squash(&mut logits);
        Ok(logits)
    }
}
