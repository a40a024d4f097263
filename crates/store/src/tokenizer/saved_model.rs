//! The `model` of a `tokenizer.json`.

use std::num::ParseFloatError;

use serde::Deserialize;
use serde_json::value::RawValue;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{Model, ModelWrapper, Result};

use super::class::Class;
use super::settings::Settings;
use super::splitter::Splitter;
use super::unigram::Unigram;
use super::word_piece;

#[derive(Deserialize)]
struct SavedUnigram<'a> {
    #[serde(borrow)]
    vocab: Vec<(String, &'a RawValue)>,
    unk_id: Option<usize>,
    #[serde(default)]
    byte_fallback: bool,
}

impl SavedUnigram<'_> {
    fn pieces(self, score: fn(&str) -> Score) -> Result<Vec<(String, f64)>> {
        self.vocab.into_iter().map(|(piece, text)| Ok((piece, score(text.get())?))).collect()
    }
}

type Score = std::result::Result<f64, ParseFloatError>;

/// The model as it was saved.
pub fn parse(text: &str) -> Result<Splitter> {
    let Ok(saved) = serde_json::from_str::<SavedUnigram>(text) else {
        // To find out a model's type, the library copies all of it into a tree, twice.
        return Ok(match serde_json::from_str::<BPE>(text) {
            Ok(model) => Splitter::library(model),
            Err(_) => Splitter::library(serde_json::from_str::<ModelWrapper>(text)?),
        });
    };
    let SavedUnigram { unk_id, byte_fallback, .. } = saved;
    Ok(Splitter::Unigram(Unigram::new(saved.pieces(inexact_score)?, unk_id, byte_fallback)?))
}

/// The model as transformers 5 builds it: of the class's own type and options, with only the saved
/// vocabulary.
pub fn rebuild(text: &str, settings: &Settings) -> Result<Splitter> {
    let vocabulary = |model: Splitter| Vocab::from_iter(model.get_vocab());
    match settings.class {
        Class::Bert | Class::DistilBert | Class::Mpnet => {
            word_piece::model(vocabulary(parse(text)?), settings)
        }
        Class::Llama
        | Class::CodeLlama
        | Class::Gemma
        | Class::Gpt2
        | Class::GptNeox
        | Class::Qwen
        | Class::Qwen35
        | Class::Cohere
        | Class::Nllb
        | Class::Roberta => {
            let model = serde_json::from_str::<BPE>(text).or_else(|_| {
                BPE::builder().vocab_and_merges(vocabulary(parse(text)?), Vec::new()).build()
            });
            Ok(bpe_of_class(model?, settings))
        }
        _ => {
            let saved: SavedUnigram = serde_json::from_str(text)
                .map_err(|_| "its `tokenizer_class` needs a vocabulary of the type Unigram")?;
            unigram_of_class(saved.pieces(str::parse)?, settings)
        }
    }
}

/// Applies the options that transformers 5 gives a class's BPE model.
pub fn bpe_of_class(mut model: BPE, settings: &Settings) -> Splitter {
    let has_unknown = matches!(settings.class, Class::CodeLlama | Class::Gemma | Class::Nllb);
    let has_pieces = has_unknown || settings.class == Class::Llama;
    model.unk_token = settings.token("unk_token").filter(|_| has_unknown).map(String::from);
    model.fuse_unk = has_pieces;
    model.byte_fallback = has_pieces && settings.class != Class::Nllb;
    model.dropout = None;
    model.ignore_merges = false;
    model.continuing_subword_prefix = None;
    model.end_of_word_suffix = None;
    Splitter::library(model)
}

/// Builds a Unigram model, with the unknown token at the id that transformers 5 assumes for the
/// class.
pub fn unigram_of_class(pieces: Vec<(String, f64)>, settings: &Settings) -> Result<Splitter> {
    let is_unknown = |(piece, _): &(String, f64)| Some(&**piece) == settings.token("unk_token");
    let unknown = match settings.class {
        Class::T5 => 2,
        Class::Albert => 1,
        Class::Deberta => {
            let given = settings.config.get("unk_id").and_then(|id| id.as_u64());
            pieces.iter().position(is_unknown).unwrap_or(given.unwrap_or(1) as usize)
        }
        Class::Camembert | Class::Pegasus | Class::Siglip => {
            pieces.iter().position(is_unknown).unwrap_or(0)
        }
        _ => 3,
    };
    Ok(Splitter::Unigram(Unigram::new(pieces, Some(unknown), false)?))
}

/// Reads a number as the library does: its digits, divided by a power of ten.
///
/// That can be wrong in the last bit, and the last bit decides between splits that use the same
/// pieces in another order, such as those of `-------`.
fn inexact_score(text: &str) -> Score {
    let exact: f64 = text.parse()?;
    let (whole, fraction) = text.trim_start_matches('-').split_once('.').unwrap_or_default();
    let Ok(digits) = format!("{whole}{fraction}").parse::<u64>() else { return Ok(exact) };
    let power: f64 = format!("1e{}", fraction.len()).parse()?;
    Ok((digits as f64 / power).copysign(exact))
}
