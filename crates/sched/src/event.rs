//! What the engine says about a job. Events are small and fixed in size, so none allocates.

use serde::{Deserialize, Serialize};

/// The most logits or hidden-state values in one event.
pub const EVENT_VALUES: usize = 16;

/// A job's events are its prompt scores; then, for each sequence that it returns, the tokens and
/// one `Finished`. Beams report nothing but prompt scores until the search is over, then their
/// sequences, best first. Choices are sequences too, in their order. An encoder task reports its head's output and one `Finished`. `Failed`
/// ends a job at any point, and a cancelled job falls silent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The job has left the queue, for the first time.
    Started,
    /// One of the likeliest tokens, best first, for the position of the `PromptScore` that follows.
    PromptAlternative {
        token: u32,
        logprob: f32,
    },
    /// The log-probability of the next prompt token, from the second on.
    PromptScore {
        logprob: f32,
    },
    /// One of the likeliest tokens, best first, for the position of the `Token` that follows.
    Alternative {
        token: u32,
        logprob: f32,
    },
    /// A generated token. An end token is reported too.
    Token {
        token: u32,
        logprob: f32,
    },
    /// The next `count` values of an encoder task's logits or hidden states, which come row by row.
    HeadOutput {
        values: [f32; EVENT_VALUES],
        count: u8,
    },
    Finished {
        reason: Finish,
        /// No sequence follows, and the job is over.
        last: bool,
    },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// The sequence ended with an end (EOS) token, even if that was also the last token allowed.
    EndToken,
    Length,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("the model produced NaN or infinity for this input")]
    NotFinite,
    #[error(
        "the request's rules ban every token; relax its banned words, lengths, penalties or grammar"
    )]
    NoTokenLeft,
    /// The job breaks the engine's bounds. The sender should have called [`crate::Bounds::check`].
    #[error("the request is outside the engine's limits")]
    Invalid,
    #[error("the engine's queue is full")]
    QueueFull,
    /// The scheduler never reports this. The engine's supervisor does, after the engine has died.
    #[error("the engine stopped while running this request")]
    EngineLost,
    /// Nor this: the engine's client does.
    #[error("the adapter could not be loaded; the server's log says why")]
    AdapterLost,
}

impl Finish {
    /// Why a sequence stops, if it does, once it has `generated` tokens and the last is `token`.
    pub fn after(token: u32, generated: usize, end_tokens: &[u32], most: usize) -> Option<Self> {
        if end_tokens.contains(&token) {
            Some(Self::EndToken)
        } else {
            (generated == most).then_some(Self::Length)
        }
    }
}

impl Event {
    /// Whether this is the last event of its job.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Finished { last: true, .. } | Self::Failed(_))
    }
}
