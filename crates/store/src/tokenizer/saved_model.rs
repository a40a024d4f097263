//! The `model` of a `tokenizer.json`.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::BPE;

use super::splitter::Splitter;
use super::unigram::Unigram;

#[derive(Deserialize)]
struct SavedUnigram<'a> {
    #[serde(borrow)]
    vocab: Vec<(String, &'a RawValue)>,
    unk_id: Option<usize>,
    #[serde(default)]
    byte_fallback: bool,
}

pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Splitter, D::Error> {
    parse(<&RawValue>::deserialize(input)?.get()).map_err(D::Error::custom)
}

fn parse(text: &str) -> tokenizers::Result<Splitter> {
    let Ok(saved) = serde_json::from_str::<SavedUnigram>(text) else {
        // To find out a model's type, the library copies all of it into a tree, twice.
        return Ok(match serde_json::from_str::<BPE>(text) {
            Ok(model) => Splitter::library(model),
            Err(_) => Splitter::library(serde_json::from_str::<ModelWrapper>(text)?),
        });
    };
    let pieces = saved.vocab.into_iter().map(|(piece, text)| Ok((piece, score(text.get())?)));
    let pieces = pieces.collect::<tokenizers::Result<_>>()?;
    Ok(Splitter::Unigram(Unigram::new(pieces, saved.unk_id, saved.byte_fallback)?))
}

/// Reads a number as the reference does: its digits, divided by a power of ten.
///
/// That can be wrong in the last bit, and the last bit decides between splits that use the same
/// pieces in another order, such as those of `-------`.
fn score(text: &str) -> Result<f64, std::num::ParseFloatError> {
    let exact: f64 = text.parse()?;
    let (whole, fraction) = text.trim_start_matches('-').split_once('.').unwrap_or_default();
    let Ok(digits) = format!("{whole}{fraction}").parse::<u64>() else { return Ok(exact) };
    let power: f64 = format!("1e{}", fraction.len()).parse()?;
    Ok((digits as f64 / power).copysign(exact))
}
