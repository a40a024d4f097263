//! Decides what each step computes.

mod bounds;
mod event;
mod job;

pub use bounds::{Bounds, Refusal};
pub use event::{Event, Failure, Finish};
pub use job::{
    Beams, EarlyStopping, FrequencyPenalty, Job, JobId, MAX_BEAMS, MAX_END_TOKENS, MAX_RULE_TOKENS,
    Rules,
};
