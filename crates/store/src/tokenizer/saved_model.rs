//! The `model` of a `tokenizer.json`.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokenizers::ModelWrapper;
use tokenizers::models::unigram::Unigram;

#[derive(Deserialize)]
struct SavedUnigram<'a> {
    #[serde(borrow)]
    vocab: Vec<(String, &'a RawValue)>,
    unk_id: Option<usize>,
    #[serde(default)]
    byte_fallback: bool,
}

pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<ModelWrapper, D::Error> {
    parse(<&RawValue>::deserialize(input)?.get()).map_err(D::Error::custom)
}

fn parse(text: &str) -> tokenizers::Result<ModelWrapper> {
    let Ok(saved) = serde_json::from_str::<SavedUnigram>(text) else {
        return Ok(serde_json::from_str(text)?);
    };
    let pieces = saved.vocab.into_iter().map(|(piece, text)| Ok((piece, score(text.get())?)));
    let pieces = pieces.collect::<tokenizers::Result<_>>()?;
    Ok(Unigram::from(pieces, saved.unk_id, saved.byte_fallback)?.into())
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
