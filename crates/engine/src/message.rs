//! All that passes to and from an engine.

use std::time::Duration;

use sched::{Event, Job, JobId, Load};
use serde::{Deserialize, Serialize};

/// Whatever the command, an engine that works reports again when its next step is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Submit(JobId, Box<Job>),
    /// The tokens that a [`Job::masked`] job may generate next, one bit each.
    Mask(JobId, Vec<u32>),
    Cancel(JobId),
    /// From now on, reports may be gathered for this long, unless a job starts or ends. Whoever
    /// is woken to read them takes a core from the kernels.
    Gather(Duration),
    /// Asks only for a sign of life.
    Ping,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Job(JobId, Event),
    /// Follows each step's events. With no rows in `load`, the engine has just become idle.
    Step {
        load: Load,
        took: Duration,
    },
    /// The engine has failed for this reason, and its unfinished jobs are lost.
    Stopped(String),
}
