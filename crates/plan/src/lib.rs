//! Decides whether a program fits, and gives every buffer its place.
//!
//! Planning needs neither weights nor a device, and the engine takes memory from the plan and
//! from nowhere else, so a prediction cannot drift from what runs.

mod allowance;
mod bytes;
mod display;
mod fit;
mod fixes;
mod layout;
mod limits;
mod memory;
mod wishes;

use ir::{Float, Layout, Precision, Program, Sizes};
use sched::Bounds;
use serde::Serialize;

pub use bytes::Bytes;
pub use fixes::Fix;
pub use layout::lay_out;
pub use limits::{Conflict, Limits};
pub use memory::{Memory, Parts};
pub use wishes::{Quantize, Wishes};

/// The model to be planned for.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub program: &'a Program,
    /// The longest sequence that the model can take, if there is a limit.
    pub positions: Option<usize>,
    /// The checkpoint's precision.
    pub float: Float,
    /// Cache that the model's default beam search needs beyond a greedy one's, in tokens.
    pub beam_tokens: usize,
}

/// The machine to be planned for.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub memory: usize,
    pub sizes: &'a dyn Fn(Precision) -> Box<dyn Sizes>,
}

/// If the model does not fit, this describes the smallest plan that the wishes allow.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub fits: bool,
    pub precision: Precision,
    pub host: Memory,
    /// The GPUs.
    pub devices: Vec<Memory>,
    pub limits: Limits,
    /// Where the plan gives less than was asked for, or than is usual, and why.
    pub notes: Vec<String>,
    pub fixes: Vec<Fix>,
    #[serde(skip)]
    pub bounds: Bounds,
    #[serde(skip)]
    pub layout: Layout,
}

pub fn plan(subject: Subject, wishes: &Wishes, host: Host) -> Result<Plan, Conflict> {
    let mut plan = fit::fit(subject, wishes, host)?;
    if !plan.fits {
        plan.fixes = fixes::find(subject, wishes, host, &plan);
    }
    Ok(plan)
}
