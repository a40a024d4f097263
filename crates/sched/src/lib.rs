//! The continuous-batching scheduler, which decides what each step computes. A state machine with
//! no tensor, clock or I/O.
//!
//! A [`Job`] waits in the `queue` until `admission` gives it `buffers` for its sequences, and
//! `pages` of the KV cache (vLLM's blocks) for its tokens. It is then a `group` of one `sequence`,
//! or of one for each beam. There are no separate prefill and decode phases: each sequence has
//! tokens computed and tokens wanted, and `batch` spends a step's rows closing the gap, which gives
//! chunked prefill. Where a gap closes, `picks` and `edits` say how to choose the next token, and
//! `output`, `beams` and `choices` act on the candidates that come back. Jobs go in order of arrival, except
//! where `priority` lets a short one through. Layers with a sliding `window` have a pool of their own.
//!
//! Two things save work and change no answer. `prefix_cache` skips tokens whose pages the `index`
//! has already, and `draft` does speculative decoding with the tokens that `prompt_lookup`
//! or a `draft_model` predicts, as far as their `cost` and each job's `lead` allow.
//!
//! An encoder task, such as classification, needs only the queue: `encoder_task` runs each input
//! whole, in one step.

mod admission;
mod batch;
mod beams;
mod bounds;
mod buffers;
mod choices;
mod cost;
mod draft;
mod draft_model;
mod edits;
mod encoder_task;
mod event;
mod free;
mod group;
mod index;
mod job;
mod lead;
mod output;
mod pages;
mod picks;
mod prefix_cache;
mod priority;
mod prompt_lookup;
mod proposals;
mod queue;
mod scheduler;
mod sequence;
mod speech;
mod token_sums;
mod watermark;
mod window;

pub use bounds::{Bounds, Layers, Refusal};
pub use cost::StepCost;
pub use draft_model::DraftModel;
pub use event::{EVENT_VALUES, Event, Failure, Finish};
pub use job::{
    Beams, Choices, EarlyStopping, EncodeParams, FrequencyPenalty, Job, JobId, Loaded, MAX_BEAMS,
    MAX_END_TOKENS, MAX_RULE_TOKENS, Rows, Rules, Scope,
};
pub use picks::stream;
pub use priority::SHORT_JOBS;
pub use scheduler::{Load, Scheduler};
pub use speech::{Detection, Timestamps};
pub use watermark::Watermark;
