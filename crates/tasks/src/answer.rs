//! What a request gives back, whole or as a stream.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use serde::Serialize;
use serde_json::Value;

use crate::budget::{Lease, Leased};
use crate::chat::{Delta, Message, ToolCall};
use crate::error::Error;
use crate::input::{Input, Notices};
use crate::transcript::Transcript;

/// The answer to one input. A protocol writes it and drops it before the next is made.
#[derive(Debug)]
pub enum Answer {
    Texts(Box<Output>),
    /// Every turn so far, the last response being the new one.
    Conversation {
        inputs: Vec<String>,
        responses: Vec<String>,
    },
    /// The text that the model would get, and its tokens.
    Tokens {
        text: String,
        tokens: Vec<TextToken>,
    },
    /// A label is as `id2label` has it, which may be a number.
    Label {
        label: Value,
        score: f32,
    },
    /// Candidate labels for a text, best first.
    Labels {
        text: Arc<String>,
        labels: Vec<Value>,
        scores: Vec<f32>,
    },
    /// With its position if it is one token, and not a group of them.
    Entity {
        label: Value,
        span: Span,
        token: Option<usize>,
    },
    Span(Span),
    /// A token for a mask, and the whole text with that token in its place.
    Filled {
        score: f32,
        token: u32,
        word: String,
        text: String,
    },
    /// One of the texts that were ranked, by its position in the request.
    Ranked {
        index: usize,
        score: f32,
        text: Option<String>,
    },
    Score(f32),
    Vector(Vec<f32>),
    /// The elements that are not zero, each with its index.
    Sparse(Vec<(u32, f32)>),
    Transcript(Box<Transcript>),
    Spelled(Vec<Spelled>),
    Text(String),
    /// A row of `width` values for each token.
    HiddenStates {
        values: Vec<f32>,
        width: usize,
    },
    List(Vec<Answer>),
}

/// Takes each answer as soon as it is ready, so in any order. An answer to an item of a list comes
/// with that item's position.
pub type Sink<'a> = &'a mut (dyn FnMut(Option<usize>, &Answer) -> Result<(), Error> + Send);

/// What is known of a request once its last answer has been given.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub usage: Usage,
    pub notices: Notices,
}

impl Summary {
    pub fn merge(&mut self, other: &Summary) {
        self.usage.merge(&other.usage);
        self.notices.merge(other.notices.clone());
    }
}

/// A scored part of an input.
#[derive(Debug)]
pub struct Span {
    pub score: f32,
    pub text: String,
    /// Counted in characters, as Python counts.
    pub start: usize,
    pub end: usize,
}

/// The texts that were generated from one input.
#[derive(Debug, Default)]
pub struct Output {
    /// The input, if the request asked to have it repeated.
    pub echo: Option<Leased<Input>>,
    /// Whether one sequence was asked for. A beam search may find fewer than were.
    pub is_single: bool,
    /// What transformers would pad the shorter sequences with.
    pub pad_id: i64,
    /// `num_return_sequences` sequences, best first with beams or `best_of`.
    pub sequences: Vec<Sequence>,
    /// The sequences that `best_of` passed over, best first.
    pub runners_up: Vec<Sequence>,
    /// What the decoder started from: the prompt's tokens, or the start token.
    pub prompt_ids: Vec<u32>,
    /// The tokens of `prompt_ids`, with text and scores. Empty without `decoder_input_details`.
    pub prefill: Vec<PromptToken>,
    pub summary: Summary,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    /// The new text alone, without special tokens, and without what is in `message`.
    pub text: String,
    /// A chat's reasoning and calls.
    pub message: Message,
    /// An end token is included.
    pub tokens: Vec<Token>,
    /// The request's `choices`, likeliest first.
    pub choices: Vec<Choice>,
    pub finish: Finish,
    /// Sent as `seed`, it gives this sequence again. `None` unless sampled.
    pub seed: Option<u64>,
    /// The memory of its tokens and text.
    pub(crate) _lease: Arc<Lease>,
}

impl Sequence {
    /// For an answer that has room only for a text: the content, and a line of JSON for each call.
    pub fn as_text(&self) -> String {
        let call = |ToolCall { name, arguments, .. }: &ToolCall| {
            let arguments = arguments.replace(['\r', '\n'], " ");
            format!(r#"{{"name": {}, "arguments": {arguments}}}"#, Value::from(&**name))
        };
        let content = Some(self.text.clone()).filter(|text| !text.is_empty());
        Vec::from_iter(content.into_iter().chain(self.message.calls.iter().map(call))).join("\n")
    }

    pub fn logprob(&self) -> f64 {
        self.tokens.iter().map(|token| f64::from(token.logprob)).sum()
    }

    /// The product of the tokens' probabilities, or the score of the choice that it is.
    pub fn confidence(&self) -> f64 {
        self.choices.first().map_or_else(|| self.logprob().exp(), |choice| choice.score)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Choice {
    pub label: String,
    /// Its probability, given that the answer is one of the choices.
    pub score: f64,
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

/// A token as TEI lists it. The offsets count bytes, and a token that was added has none.
#[derive(Debug, Serialize)]
pub struct Spelled {
    pub id: u32,
    pub text: String,
    pub special: bool,
    pub start: Option<usize>,
    pub stop: Option<usize>,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Finish {
    pub reason: Reason,
    /// Whether it has all the tokens that it was allowed, whatever the reason.
    pub is_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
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
    /// The tokens of the sequences that are returned.
    pub generated_tokens: usize,
    /// The most that a sequence was allowed.
    pub max_new_tokens: usize,
    /// The time spent checking and tokenizing.
    pub validation: Duration,
    /// The time from validation until the engine started on it.
    pub queue: Duration,
    /// The time from the engine's start until the last token.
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
    /// As far as it is known before the first token.
    pub summary: Summary,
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
    /// What to append to the choice. Text that may turn out to be a mark is held back, and so,
    /// without `keep_stop`, is what may be a stop string.
    pub deltas: Vec<Delta>,
    /// Set on the choice's last token.
    pub end: Option<End>,
}

#[derive(Clone, Debug)]
pub struct End {
    /// As [`Sequence::text`].
    pub text: String,
    pub message: Message,
    pub choices: Vec<Choice>,
    pub finish: Finish,
    pub seed: Option<u64>,
    pub confidence: f64,
}
