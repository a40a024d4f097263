//! Everything between a parsed JSON body and the engine: validation, tokenizing, templates,
//! decoding and the shapes of answers.
//!
//! A [`Service`] has two levels. Every protocol ends up at the lower one.
//!
//! | Level | In | Whole | Streamed |
//! |---|---|---|---|
//! | The containers' JSON | [`Service::parse`] gives a [`Call`] | [`Service::answer`], [`Service::answer_each`] | [`Service::answer_stream`] |
//! | Typed | [`Request`] | [`Service::generate`] | [`Service::stream`] |
//!
//! Dropping a future or a stream cancels its jobs, which is how callers enforce a deadline.
//! Callers also limit how many requests are in progress; the service limits what each may hold.

mod answer;
mod body;
mod budget;
mod check;
mod chunk;
mod conversation;
mod cost;
mod defaults;
mod error;
mod foreign;
mod generate;
mod grammar;
mod guided;
mod json;
mod layering;
mod length;
mod list;
mod options;
mod output;
mod parameters;
mod parsing;
mod parts;
mod prompt;
mod reading;
mod request;
mod results;
mod schema_depth;
mod sequence;
mod service;
mod settings;
mod stop;
mod task;
mod text;
mod workers;

pub use answer::Answer;
pub use body::{Call, Route};
pub use budget::{Budget, Lease, Shortage};
pub use engine::client::Isolation;
pub use engine::{EarlyStopping, FrequencyPenalty, Limits, Load};
pub use error::{Error, ErrorKind, StartError};
pub use foreign::resembles_parameter;
pub use guided::is_guided;
pub use layering::{layered, with_defaults};
pub use output::{
    End, Event, Finish, Generated, Output, PromptToken, Sequence, Streamed, TextToken, Token,
    Update, Usage,
};
pub use parameters::Parameters;
pub use parsing::parsing_cost;
pub use reading::Embeddings;
pub use request::{Grammar, Input, LongInput, MAX_SEQUENCES, Notices, Request};
pub use results::{cell, result_text, results};
pub use service::{Service, choose_task, lack};
pub use settings::{Compat, Dialect, Settings};
pub use store::python_json;
pub use task::{Reading, Task};
