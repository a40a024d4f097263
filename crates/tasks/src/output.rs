//! What a request gives back, whole or as a stream.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use serde::Serialize;

use crate::budget::Lease;
use crate::error::Error;
use crate::request::Notices;

/// The result of a [`crate::Request`].
#[derive(Clone, Debug)]
pub struct Generated {
    /// One for each input, in order.
    pub outputs: Vec<Output>,
    pub usage: Usage,
    pub notices: Notices,
}

/// The result of one input.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// `num_return_sequences` of them; best first with beams or `best_of`.
    pub sequences: Vec<Sequence>,
    /// The sequences that `best_of` passed over, best first.
    pub runners_up: Vec<Sequence>,
    /// What the decoder started from: the prompt's tokens, or the start token.
    pub prompt_ids: Vec<u32>,
    /// The same with text and scores. Empty without `decoder_input_details`.
    pub prefill: Vec<PromptToken>,
    pub usage: Usage,
    pub notices: Notices,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    /// The new text alone, without special tokens.
    pub text: String,
    /// An end token is included.
    pub tokens: Vec<Token>,
    pub finish: Finish,
    /// Sent as `seed`, it gives this sequence again. `None` unless sampled.
    pub seed: Option<u64>,
    /// For its tokens.
    pub(crate) _lease: Arc<Lease>,
}

impl Sequence {
    pub fn logprob(&self) -> f64 {
        self.tokens.iter().map(|token| f64::from(token.logprob)).sum()
    }

    /// The product of the tokens' probabilities.
    pub fn confidence(&self) -> f64 {
        self.logprob().exp()
    }
}

/// Serializes as TGI's token.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Token {
    pub id: u32,
    /// Empty while a character is incomplete, and cut at the end of a stop string.
    pub text: String,
    /// Its own, which may be part of a character.
    #[serde(skip)]
    pub bytes: Box<[u8]>,
    pub logprob: f32,
    /// Its text is no part of the sequence's.
    pub special: bool,
    /// The `top_n_tokens` likeliest at this position, best first.
    #[serde(skip)]
    pub top: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PromptToken {
    pub id: u32,
    pub text: String,
    #[serde(skip)]
    pub bytes: Box<[u8]>,
    /// `None` for the first.
    pub logprob: Option<f32>,
    /// As [`Token::top`]. Empty for the first.
    #[serde(skip)]
    pub top: Vec<Token>,
}

/// An item of `/tokenize`'s answer. The offsets count bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TextToken {
    pub id: u32,
    pub text: String,
    pub start: usize,
    pub stop: usize,
}

/// Serializes as TGI's `finish_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Length,
    EosToken,
    StopSequence,
}

/// Sizes and timings. Over several inputs, counts are summed and each time is the longest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Characters of input, before any cut.
    pub input_characters: usize,
    pub input_tokens: usize,
    /// Of the sequences that are returned.
    pub generated_tokens: usize,
    /// The most that a sequence was allowed.
    pub max_new_tokens: usize,
    /// Checking and tokenizing.
    pub validation: Duration,
    /// From then until the engine started on it.
    pub queue: Duration,
    /// From then until its last token.
    pub inference: Duration,
}

impl Usage {
    pub fn merge(&mut self, other: &Usage) {
        self.input_characters += other.input_characters;
        self.input_tokens += other.input_tokens;
        self.generated_tokens += other.generated_tokens;
        self.max_new_tokens = self.max_new_tokens.max(other.max_new_tokens);
        self.validation = self.validation.max(other.validation);
        self.queue = self.queue.max(other.queue);
        self.inference = self.inference.max(other.inference);
    }
}

/// A request that has been validated and is running. Dropping `updates` cancels it.
pub struct Streamed<T> {
    pub notices: Notices,
    /// As far as it is known before the first token.
    pub usage: Usage,
    /// Events, and then either `Done` or one error.
    pub updates: BoxStream<'static, Result<Update<T>, Error>>,
}

#[derive(Clone, Debug)]
pub enum Update<T> {
    Event(T),
    Done(Usage),
}

/// One token of a stream. Events of different choices are interleaved.
#[derive(Clone, Debug)]
pub struct Event {
    /// The input's position times `num_return_sequences`, plus the sequence's.
    pub choice: usize,
    /// The token's position in its sequence, from 1.
    pub index: usize,
    pub token: Token,
    /// What to append to the choice's text. Without `keep_stop`, text that may turn out to be a
    /// stop string is held back.
    pub text: String,
    /// Set on the choice's last token.
    pub end: Option<End>,
}

#[derive(Clone, Debug)]
pub struct End {
    /// As [`Sequence::text`].
    pub text: String,
    pub finish: Finish,
    pub seed: Option<u64>,
    pub confidence: f64,
}
