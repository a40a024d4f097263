//! Finds a model's files and reads them.
//!
//! A [`Repository`] is a folder, or one commit of a Hub model. It gives the configuration, a
//! [`Tokenizer`] and a [`Checkpoint`]. Nothing here writes into a model's folder or runs its code.

mod chat;
mod error;
mod hub;
mod repository;
mod tokenizer;
mod weights;

pub use chat::{Chat, ChatTemplate};
pub use error::Error;
pub use repository::{Repository, Source};
pub use tokenizer::{Decoding, Encoding, Side, StreamDecoder, Tokenizer};
pub use weights::{Checkpoint, TensorId, Weights};
