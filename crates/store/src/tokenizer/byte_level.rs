//! Vocabularies that are spelled in bytes: GPT-2's, from `vocab.json` and `merges.txt`, and ByT5's.

use std::collections::HashSet;

use serde_json::{Map, Value};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::class::Class;
use super::settings::Settings;
use super::splitter::Splitter;
use crate::error::{Error, Result, contain};
use crate::whole::{read_json, read_text};
use crate::{Major, Repository};

pub fn convert(repository: &Repository, settings: &Settings) -> Result<Option<Splitter>> {
    let (Some(vocab_path), Some(merges_path)) =
        (repository.file("vocab.json")?, repository.file("merges.txt")?)
    else {
        return Ok(None);
    };
    let ids: Map<String, Value> = read_json(&vocab_path)?;
    let id = |id: Value| u32::try_from(id.as_u64()?).ok();
    let vocab: Option<Vocab> = ids.into_iter().map(|(token, n)| Some((token, id(n)?))).collect();
    let vocab = vocab.ok_or_else(|| Error::file(&vocab_path, "it must map tokens to ids"))?;
    let model = merges(&read_text(&merges_path)?, settings)
        .and_then(|merges| contain(|| BPE::builder().vocab_and_merges(vocab, merges).build()))
        .map_err(|problem| Error::damaged(&merges_path, problem))?;
    Ok(Some(Splitter::library(model)))
}

fn merges(text: &str, settings: &Settings) -> Result<Merges, String> {
    // GPT-2's slow tokenizer takes any first line for a header, and ignores an unfinished last one.
    let is_slow = settings.major == Major::Four && settings.class != Class::Qwen;
    let text = if is_slow { text.rsplit_once('\n').unwrap_or_default().0 } else { text };
    let has_header = is_slow || text.starts_with("#version");
    let mut seen = HashSet::new();
    let lines = text.lines().zip(1..).skip(has_header.into());
    lines
        .filter(|(line, _)| !line.is_empty() && seen.insert(*line))
        .map(|(line, number)| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [left, right] => Ok((left.into(), right.into())),
            _ => Err(format!("line {number} is not a pair of tokens")),
        })
        .collect()
}

/// ByT5's vocabulary, which no file holds: three special tokens, and then the bytes.
pub fn byt5(settings: &Settings) -> Splitter {
    let roles = ["pad_token", "eos_token", "unk_token"];
    let specials = roles.map(|role| settings.token(role).unwrap_or(role).to_owned());
    let mut letters: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    letters.sort_by_key(|letter| bytes(letter));
    let vocab = specials.into_iter().chain(letters).zip(0..).collect();
    Splitter::library(BPE::new(vocab, Vec::new()))
}

/// None if the token is not written in the byte alphabet, as an added token may not be.
///
/// A printable Latin-1 byte stands for itself; the others are numbered in order from U+0100.
pub fn bytes(token: &str) -> Option<Vec<u8>> {
    let byte = |letter: char| match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    };
    token.chars().map(byte).collect()
}
