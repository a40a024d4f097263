//! Decodes images and recordings into the numbers that a model takes, as transformers' processors do.
//!
//! A decoder's memory and time depend on the file, so callers run this in a capped process.

pub mod audio;
mod codec;
pub mod image;
mod length;
mod mel;
mod resize;

use serde::{Deserialize, Serialize};

pub use crate::mel::Spectrogram;

/// Why a file gives no numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    /// Its format is not one that is read.
    Unknown,
    /// The decoder's reason, or ours, as a clause.
    Undecodable(String),
    /// It has this height and width, which are more pixels than were allowed.
    TooLarge([usize; 2]),
    /// It lasts longer than was allowed: for so many seconds, if its header says.
    TooLong(Option<f64>),
}

fn undecodable(error: impl ToString) -> Refusal {
    Refusal::Undecodable(error.to_string())
}

/// A setting of a processor that cannot be obeyed.
#[derive(Debug)]
pub struct Unsupported {
    pub key: &'static str,
    pub expected: String,
}

fn unsupported(key: &'static str, expected: impl Into<String>) -> Unsupported {
    Unsupported { key, expected: expected.into() }
}
