//! SageMaker endpoints and transform jobs, from their creation to their removal.
//!
//! A [`Deployment`] is plain data, from which come both the calls and their [`preview`]. Its
//! resources carry a tag of its own. Nothing is removed unless it has that tag and is known to be
//! out of use, and whatever is left behind is named.

mod api;
mod calls;
mod capacity;
mod container_log;
mod deployment;
mod interrupts;
mod invoke;
mod job_files;
mod launch;
mod ledger;
mod patch;
mod preview;
mod resource;
mod revisions;
mod scaling;
mod sizing;
mod status;
mod undeploy;
mod update;
mod users;
mod wait;

pub use capacity::{ServerlessSize, live_scaling, serverless_size};
pub use container_log::LogQuery;
pub use deployment::{
    CONTENTS_TAG, Deployment, ENDPOINT_TAG, Host, MOST_TAGS, ModelData, Name, OWNER_TAG, Privacy,
    Target, Transform, Variable,
};
use interrupts::Interrupts;
pub use invoke::{Body, Invocation};
pub use launch::{Patience, launch};
pub use patch::Patch;
pub use preview::preview;
pub use scaling::{LiveScaling, Scaling};
pub use sizing::{
    LONGEST_TIMEOUT, MOST_JOB_INSTANCES, SERVERLESS_DISK_BYTES, TRANSFORM_DISK_BYTES, Timeouts,
    Workload,
};
pub use status::{Status, preview_status, status};
pub use undeploy::undeploy;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Adds a sentence.
    fn and(self, sentence: impl std::fmt::Display) -> Self {
        Self(format!("{}. {sentence}", self.0.trim_end_matches('.')))
    }
}

impl From<aws::Error> for Error {
    fn from(error: aws::Error) -> Self {
        Self(error.to_string())
    }
}
