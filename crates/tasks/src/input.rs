//! The parts that requests of several kinds share.

use std::str::FromStr;

use serde_json::Value;

use crate::error::Error;

/// The most sequences that one input may ask for.
pub const MAX_SEQUENCES: usize = 64;

/// One input, or a list of them. Each is answered on its own, with the same parameters.
#[derive(Clone, Debug)]
pub struct Inputs<T> {
    pub items: Vec<T>,
    /// A list of one is still a list.
    pub is_list: bool,
}

impl<T> Inputs<T> {
    pub fn one(item: T) -> Self {
        Self { items: vec![item], is_list: false }
    }

    pub fn list(items: Vec<T>) -> Self {
        Self { items, is_list: true }
    }

    /// Reads the items of a JSON list, and says which of them is wrong.
    pub fn read(
        items: Vec<Value>,
        read: impl Fn(Value) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let items = items
            .into_iter()
            .enumerate()
            .map(|(index, item)| read(item).map_err(|error| error.at(index)));
        items.collect::<Result<_, _>>().map(Self::list)
    }
}

/// What a text is generated from.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Text(String),
    /// The model gets these ids as they are, with no prefix or special token added.
    Tokens(Vec<u32>),
    /// Objects with `role` and `content`, for the model's chat template. Content is a string or a
    /// list of `{"type": "text", "text": …}` parts. A last message from the assistant is
    /// continued unless `continue_final_message` is false.
    Chat(Vec<Value>),
}

/// What every generated text must match.
#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// A JSON schema. `{"type": "object"}` is any object. Unless `strict`, a keyword that cannot be
    /// enforced draws a notice instead of a refusal.
    Json {
        schema: Value,
        strict: bool,
    },
    Regex(String),
    /// Lark that defines `answer`, and may use each of the parts as `part0`, `part1` and so on.
    Rules {
        lark: String,
        parts: Vec<Grammar>,
    },
}

/// What to do with an input that is over the limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LongInput {
    /// The task's own way: most refuse, some read windows, and some cut as their library does.
    #[default]
    Auto,
    Refuse,
    /// Keep the start of an encoder's input, or the end of a prompt.
    Truncate,
    /// Summarize or translate it in pieces.
    Chunk,
}

impl FromStr for LongInput {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "refuse" => Ok(Self::Refuse),
            "truncate" => Ok(Self::Truncate),
            "chunk" => Ok(Self::Chunk),
            _ => Err(format!("`{name}` is not one of auto, refuse, truncate and chunk")),
        }
    }
}

/// Things that a caller should know about a successful answer: input was cut, a parameter was
/// ignored. Few, short and distinct. They may quote a parameter's name, but never an input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notices(Vec<String>);

impl Notices {
    const MOST: usize = 8;

    pub fn push(&mut self, notice: impl Into<String>) {
        let notice = notice.into();
        if !self.is_full() && !self.0.contains(&notice) {
            self.0.push(notice);
        }
    }

    pub fn ignored(&mut self, parameter: &str, reason: &str) {
        if !self.is_full() {
            self.push(format!("`{parameter}` was ignored: {reason}"));
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= Self::MOST
    }

    /// The later notices are about the input, and matter more than a ninth ignored name.
    pub fn merge(&mut self, later: Notices) {
        for notice in later.0 {
            if !self.0.contains(&notice) {
                self.0.truncate(Self::MOST - 1);
                self.0.push(notice);
            }
        }
    }
}

impl std::ops::Deref for Notices {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}
