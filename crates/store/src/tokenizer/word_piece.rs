//! The vocabulary of BERT and MPNet, from `vocab.txt`.

use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;

use super::settings::Settings;
use super::splitter::Splitter;
use crate::error::{Error, Result, contain};
use crate::whole::read_text;
use crate::{Major, Repository};

pub fn convert(repository: &Repository, settings: &mut Settings) -> Result<Option<Splitter>> {
    let Some(path) = repository.file("vocab.txt")? else { return Ok(None) };
    let is_four = settings.major == Major::Four;
    if is_four {
        // The slow tokenizer's default, which the converted one inherits.
        settings.config.entry("clean_up_tokenization_spaces").or_insert(true.into());
    }
    let token = |line: &str| String::from(if is_four { line } else { line.trim_end() });
    let vocab = read_text(&path)?.lines().map(token).zip(0..).collect();
    contain(|| model(vocab, settings)).map(Some).map_err(|problem| Error::damaged(&path, problem))
}

pub fn model(vocab: Vocab, settings: &Settings) -> tokenizers::Result<Splitter> {
    let unknown = settings.token("unk_token").filter(|token| vocab.contains_key(*token));
    let unknown = unknown.ok_or("it lacks the tokenizer's unk_token")?;
    Ok(Splitter::library(WordPiece::builder().unk_token(unknown.into()).vocab(vocab).build()?))
}
