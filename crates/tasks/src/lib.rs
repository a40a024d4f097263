//! What each task does before and after the model: validation, tokenizing, templates and decoding.
//!
//! A [`Request`] is checked against a [`ModelInfo`], which needs no engine. [`answer`] then runs it
//! on a [`Service`] and gives an [`Answer`] for each input, or [`stream`] an [`Event`] for each token.
//!
//! Dropping a future or a stream cancels its jobs, which is how callers enforce a deadline.
//! Callers also limit how many requests are in progress; the [`Budget`] limits what they hold.

mod adapters;
mod answer;
mod budget;
mod chat;
pub mod cost;
mod decoders;
mod encode;
mod error;
mod files;
mod generate;
mod head;
mod helper;
mod input;
mod labels;
mod list;
mod math;
mod model;
pub mod parameters;
mod parsing;
mod parts;
mod request;
mod sentence_settings;
mod sentence_transformers;
mod service;
mod settings;
mod speech;
mod spell;
mod task;
mod text;
mod transcript;
mod vision;
mod whisper;
mod workers;

pub use adapters::{Adapter, AdapterSettings, Adapters, LoadError};
pub use answer::{
    Answer, Choice, End, Event, Finish, Output, PromptToken, Reason, Sequence, Sink, Span, Spelled,
    Streamed, Summary, TextToken, Token, Update, Usage,
};
pub use budget::{Budget, Lease, Leased, Shortage};
pub use chat::{Delta, Message, ToolCall};
pub use decoders::{File, FileSettings, MediaWork};
pub use encode::{Embed, Encode, Rank};
pub use engine::client::{Isolation, Priority};
pub use engine::{EarlyStopping, FrequencyPenalty, Limits, Load, Purpose};
pub use error::{Error, ErrorKind, StartError};
pub use files::Given;
pub use generate::conversation::{Conversation, minimum_tokens};
pub use generate::prompt::{content, continues, render};
pub use generate::{Generate, UNFINISHED, stream};
pub use helper::Caps;
pub use helper::work::TextWork;
pub use input::{Grammar, Input, Inputs, LongInput, MAX_SEQUENCES, Notices};
pub use list::is_bulk;
pub use model::{Chosen, ModelInfo, choose_task, lack};
pub use parameters::Parameters;
pub use parsing::parsing_cost;
pub use request::{Request, answer, warm_up};
pub use sentence_settings::{Pool, SentenceSettings};
pub use service::Service;
pub use settings::{Compat, Dialect, Settings};
pub use speech::Transcribe;
pub use spell::Spell;
pub use store::python_json;
pub use task::{EncoderTask, Task};
pub use transcript::{Chunk, Segment, Transcript};
