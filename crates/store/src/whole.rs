//! The files of a model that are read whole, and how large each may be.
//!
//! Parsed JSON can take a hundred times its text, and some of it is read before there is a plan.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result, contain};
use crate::python_json;

#[derive(Clone, Copy)]
pub struct Limit {
    pub mebibytes: u64,
    /// The most values, if the file is JSON.
    values: usize,
}

/// A classifier with 20,000 labels has 40,000 values in its `config.json`.
const SETTINGS: Limit = Limit { mebibytes: 8, values: 250_000 };
/// Lists of tokens or tensors. A speech model may add 65,000 tokens, of eight values each.
pub const LIST: Limit = Limit { mebibytes: 32, values: 1_000_000 };
/// Gemma's `tokenizer.json` has 33 MB and under two million values.
const TOKENIZER: Limit = Limit { mebibytes: 64, values: 4_000_000 };
/// The largest SentencePiece models and lists of words have about 5 MB.
const VOCABULARY: Limit = Limit { mebibytes: 16, ..LIST };
const TEMPLATE: Limit = Limit { mebibytes: 1, ..SETTINGS };

impl Limit {
    fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let lists = ["tokenizer_config.json", "tokens.json", "tokens_map.json", "vocab.json"];
        match name.rsplit('.').next() {
            _ if name == "tokenizer.json" => TOKENIZER,
            _ if name.contains(".index.") || lists.iter().any(|it| name.ends_with(it)) => LIST,
            Some("json") => SETTINGS,
            Some("jinja") => TEMPLATE,
            _ => VOCABULARY,
        }
    }

    /// Refuses JSON texts that have too many values in all.
    pub fn check_values<'a>(self, texts: impl IntoIterator<Item = &'a [u8]>) -> Result<(), String> {
        let values: usize = texts.into_iter().map(python_json::count_values).sum();
        if values <= self.values {
            return Ok(());
        }
        let most = self.values;
        Err(format!("it has {values} JSON values, and the limit is {most}; {FIX}"))
    }
}

const FIX: &str = "remove what the model does not need";

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let Limit { mebibytes, .. } = Limit::of(path);
    let unreadable = |error| Error::file(path, error);
    let file = File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    if length > mebibytes << 20 {
        let problem = format!("it has {length} bytes, and the limit is {mebibytes} MiB; {FIX}");
        return Err(Error::file(path, problem));
    }
    let mut bytes = Vec::with_capacity(length as usize);
    file.take(length).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_bytes(path)?);
    text.map_err(|error| Error::file(path, format!("it is not valid UTF-8: {error}")))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    let (json, _) = encoding_rs::UTF_8.decode_with_bom_removal(text.as_bytes());
    let json = json.as_bytes();
    Limit::of(path).check_values([json]).map_err(|problem| Error::file(path, problem))?;
    contain(|| python_json::from_slice(json))
        .map_err(|problem| Error::damaged(path, format!("not the JSON expected: {problem}")))
}
