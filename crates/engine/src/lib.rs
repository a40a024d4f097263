//! Loads a plan and runs steps, speaking only in messages.
//!
//! [`prepare`] makes a [`Blueprint`] from `config.json` and a few [`Facts`]. An [`Engine`] loads
//! it, on a thread or in a child process, and from then on takes [`Command`]s and gives
//! [`Report`]s, which hold token ids, logits and hidden states, but no text.

mod blueprint;
mod cgroup;
pub mod client;
mod device;
mod draft;
mod error;
mod handle;
mod host;
mod known_answer;
mod merge;
mod message;
pub mod os;
mod process;
mod quantized;
mod rehearsal;
mod replicas;
mod runner;
mod slots;
mod weights;

pub use blueprint::{Blueprint, Facts, Options, prepare};
pub use cpu::Isa;
pub use device::{Device, Gpus};
pub use draft::{Draft, Pair};
pub use error::Error;
pub use handle::Engine;
pub use host::free_memory;
pub use ir::{Float, Fp8, MAX_CANDIDATES, Precision, Quantization, Sampling};
pub use message::{Command, Report};
pub use models::{Media, Model, Purpose, Slots, describe};
pub use plan::{Bytes, CODE_BYTES, JointPlan, Limits, ModelSpec, Plan, Quantize, Requested};
pub use process::{CHECK_INTERVAL, CHILD_COMMAND, Launch, helper, serve_parent};
pub use runner::{Pipeline, Runner};
pub use sched::{
    Beams, Bounds, Choices, Detection, EVENT_VALUES, EarlyStopping, EncodeParams, Event, Failure,
    Finish, FrequencyPenalty, Job, JobId, Load, Loaded, MAX_BEAMS, MAX_END_TOKENS, MAX_RULE_TOKENS,
    Refusal, Rows, Rules, Scope, Timestamps, Watermark,
};
pub use slots::{Fitted, SlotRules};
pub use weights::{Tensors, audit};
