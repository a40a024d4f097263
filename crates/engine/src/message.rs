//! All that passes to and from an engine.

use std::time::Duration;

use sched::{Event, Job, JobId, Load};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Submit(JobId, Box<Job>),
    /// The tokens that a [`Job::masked`] job may generate next, one bit each.
    Mask(JobId, Vec<u32>),
    Cancel(JobId),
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
