//! All that passes to and from an engine.

use std::time::Duration;

use sched::{Event, Job, JobId, Load, Loaded};
use serde::{Deserialize, Serialize};

use crate::Fitted;

/// A message to an engine. After any command, a healthy engine reports again by the end of its next
/// step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Submit(JobId, Box<Job>),
    /// The grammar mask for a [`Job::masked`] job's next token: one bit for each token, set if it
    /// is allowed.
    Mask(JobId, Vec<u32>),
    Cancel(JobId),
    /// Loads an adapter into a slot that no unfinished job uses.
    Adapt(Loaded, Box<Fitted>),
    /// Lets the engine buffer its reports for this long, unless a job starts or ends. That saves
    /// time, since the thread that wakes to read them takes a core from the kernels.
    Coalesce(Duration),
    /// Asks for a report, to show that the engine is alive.
    Ping,
}

/// A message from an engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Job(JobId, Event),
    /// Ends each step's events. If `load` has no rows, the engine has just become idle.
    Step {
        load: Load,
        took: Duration,
    },
    /// An adapter could not be loaded, for this reason. What its jobs report is meaningless.
    NotAdapted(Loaded, String),
    /// The engine has failed for this reason, and its unfinished jobs are lost.
    Stopped(String),
}
