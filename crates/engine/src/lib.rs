//! Loads a plan and runs steps, speaking only in messages.
//!
//! [`prepare`] makes a [`Blueprint`] from `config.json` alone. [`Engine::start`] loads it, and from
//! then on takes [`Command`]s and gives [`Report`]s, which hold token ids and numbers but no text.

mod blueprint;
mod error;
mod host;
mod message;
mod runner;
mod thread;
mod weights;

pub use blueprint::{Blueprint, Options, prepare};
pub use cpu::Isa;
pub use error::Error;
pub use ir::{Float, MAX_CANDIDATES, Precision, Quantization, Sampling};
pub use message::{Command, Report};
pub use models::Model;
pub use plan::{Bytes, Limits, Plan, Quantize, Wishes};
pub use runner::Runner;
pub use sched::{
    Beams, Bounds, EarlyStopping, Event, Failure, Finish, FrequencyPenalty, Job, JobId, Load,
    MAX_BEAMS, MAX_END_TOKENS, MAX_RULE_TOKENS, Refusal, Rules,
};
pub use thread::Engine;
pub use weights::Tensors;
