//! `fill-mask`.

use std::collections::BTreeSet;
use std::sync::Arc;

use engine::Rows;
use serde_json::Value;
use store::{Decoding, Tokenizer};

use super::encoder::Encoder;
use super::reader::{Reader, unwrapped};
use super::tokens::{Fit, Text};
use crate::answer::{Answer, Sink};
use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::input::Inputs;
use crate::math::{ranked, softmax};
use crate::model::ModelInfo;
use crate::text::{Keep, WindowedTokenizer};

const MAX_TARGETS: usize = 4096;

#[derive(Clone)]
struct Guesses {
    count: usize,
    /// The only tokens to consider.
    targets: Option<Arc<[u32]>>,
}

pub struct FillMask {
    inputs: Inputs<Text>,
    count: usize,
    /// The only words to consider.
    targets: Option<Vec<String>>,
    fit: Fit,
}

impl FillMask {
    pub fn read(inputs: Value, reader: &mut Reader) -> Result<Self, Error> {
        reader.unnest("tokenizer_kwargs")?;
        let count = reader.count("top_k", usize::MAX)?.unwrap_or(5);
        let targets = reader.take("targets")?;
        let fit = reader.fit()?;
        Ok(Self { inputs: reader.text_inputs(unwrapped(inputs))?, count, targets, fit })
    }

    pub async fn answer<'a>(self, encoder: &Encoder<'a>, sink: Sink<'_>) -> Result<(), Error> {
        let Self { inputs, count, targets, fit } = self;
        let targets = match targets {
            Some(words) => {
                let bytes = words.iter().map(String::len).sum();
                let ids = move |model: &ModelInfo| target_ids(&model.tokenizer, &words);
                Some(encoder.service.work_on(bytes, ids).await?)
            }
            None => None,
        };
        let guesses = &Guesses { count, targets };
        let tokenizer = &encoder.service.model.tokenizer;
        let mask = tokenizer.named("mask_token");
        let word = &mask.and_then(|id| tokenizer.id_to_token(id)).unwrap_or_default();
        let fill = |encoder: Arc<Encoder<'a>>, text: Text| async move {
            let is_written = text.contains(word);
            let encoded = encoder.encode(text, None, fit).await?;
            let masks: Vec<_> =
                (0..encoded.ids.len()).filter(|&at| Some(encoded.ids[at]) == mask).collect();
            if masks.is_empty() {
                let error = Error::invalid(format!("No mask_token ({word}) found on the input"));
                return Err(error.fix(match is_written {
                    true => {
                        format!(
                            "Move it into the {} tokens that truncation keeps.",
                            encoded.ids.len()
                        )
                    }
                    false => format!("Write {word} where the word goes."),
                }));
            }
            let guesses = guesses.clone();
            let lease = encoder.lease();
            // Each guess is decoded with the whole text.
            let effort = count.saturating_mul(masks.len() * encoded.ids.len());
            let filled = encoder.digest(
                encoded,
                Rows::At(masks.clone()),
                effort,
                move |model, encoded, outputs| {
                    guesses.fill(&model.tokenizer, &encoded.ids, &masks, outputs, lease)
                },
            );
            filled.await
        };
        encoder.answer_each(inputs, sink, fill).await
    }
}

/// A word that is not a token is cut to one.
fn target_ids(text: &WindowedTokenizer, words: &[String]) -> Result<Arc<[u32]>, Error> {
    if !(1..=MAX_TARGETS).contains(&words.len()) {
        let problem = format!("`targets` must be 1 to {MAX_TARGETS} words. Given: {}", words.len());
        return Err(Error::invalid(problem));
    }
    let mut ids = BTreeSet::new();
    for word in words {
        let word = &word[..word.floor_char_boundary(256)];
        let pieces = text.ids(word)?;
        let piece = if text.kept_side() == Keep::End { pieces.last() } else { pieces.first() };
        ids.extend(text.token_to_id(word).or(piece.copied()));
    }
    if ids.is_empty() {
        return Err(Error::invalid("none of `targets` has a token").fix("Give at least one word."));
    }
    Ok(ids.into_iter().collect())
}

impl Guesses {
    fn fill(
        &self,
        tokenizer: &Tokenizer,
        ids: &[u32],
        masks: &[usize],
        mut outputs: Vec<f32>,
        mut lease: Lease,
    ) -> Result<Answer, Error> {
        let decode = |ids: &[u32], skip_special_tokens| {
            let clean_up_tokenization_spaces = tokenizer.clean_up_tokenization_spaces();
            tokenizer.decode(ids, Decoding { skip_special_tokens, clean_up_tokenization_spaces })
        };
        let (width, pad, mut lists) =
            (outputs.len() / masks.len(), tokenizer.pad_token_id(), Vec::new());
        // Taken at once, so that an answer which cannot be written is not made first.
        let entries = self.count.min(self.targets.as_ref().map_or(width, |it| it.len()));
        lease.extend(masks.len() * entries * cost::result(decode(ids, masks.len() == 1)?.len()))?;
        for (&mask, scores) in masks.iter().zip(outputs.chunks_mut(width)) {
            softmax(scores);
            let mut entries = Vec::new();
            for token in self.likeliest(scores) {
                let filled =
                    ids.iter().enumerate().map(|(at, &id)| if at == mask { token } else { id });
                let sequence = decode(
                    &filled.filter(|&id| Some(id) != pad).collect::<Vec<_>>(),
                    masks.len() == 1,
                )?;
                let (score, word) = (scores[token as usize], decode(&[token], false)?);
                entries.push(Answer::Filled { score, token, word, text: sequence });
            }
            lists.push(Answer::List(entries));
        }
        Ok(if lists.len() == 1 { lists.remove(0) } else { Answer::List(lists) })
    }

    fn likeliest(&self, scores: &[f32]) -> Vec<u32> {
        let Some(targets) = &self.targets else {
            return ranked(scores, self.count).into_iter().map(|token| token as u32).collect();
        };
        let (known, scores): (Vec<u32>, Vec<f32>) =
            targets.iter().filter_map(|&id| Some((id, *scores.get(id as usize)?))).unzip();
        ranked(&scores, self.count).into_iter().map(|at| known[at]).collect()
    }
}
