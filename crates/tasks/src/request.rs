//! The one request type onto which every protocol is an adapter.

use std::str::FromStr;

use serde_json::Value;

use crate::parameters::Parameters;
use crate::settings::Dialect;

/// The most sequences that one input may ask for.
pub const MAX_SEQUENCES: usize = 64;

/// What a caller asks for. The service validates it before anything reaches the engine.
#[derive(Clone, Debug)]
pub struct Request {
    /// Each is answered on its own, with the same parameters.
    pub inputs: Vec<Input>,
    pub parameters: Parameters,
    /// OpenAI's routes take [`Dialect::Tgi`], with `do_sample` set.
    pub dialect: Dialect,
    /// Whether the text ends with the stop string (both containers) or before it (OpenAI).
    pub keep_stop: bool,
    /// Whether OpenAI's limits apply in place of TGI's.
    pub openai: bool,
    /// Whether no token is wanted, as when a prompt is only scored. Not for a stream.
    pub prompt_only: bool,
    /// What the adapter has to tell the caller. The results carry these, and the service's own.
    pub notices: Notices,
}

impl Request {
    pub fn new(dialect: Dialect, inputs: Vec<Input>, parameters: Parameters) -> Self {
        Self {
            inputs,
            parameters,
            dialect,
            keep_stop: true,
            openai: false,
            prompt_only: false,
            notices: Notices::default(),
        }
    }
}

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
        self.push(format!("`{parameter}` was ignored: {reason}"));
    }

    pub(crate) fn is_full(&self) -> bool {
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
