//! Creates and removes SageMaker endpoints and transform jobs.
//!
//! A [`Deployment`] is plain data, from which come both the calls and their [`preview`]. Its
//! resources share one name and carry a tag of its own, and nothing without that tag is removed.

mod api;
mod calls;
mod container_log;
mod deployment;
mod interrupts;
mod job_files;
mod launch;
mod preview;
mod resource;
mod sizing;
mod undeploy;
mod wait;

pub use deployment::{Deployment, Host, ModelData, Name, OWNER_TAG, Target, Transform, Variable};
use interrupts::Interrupts;
pub use launch::{Patience, launch};
pub use preview::preview;
pub use sizing::{LONGEST_TIMEOUT, TRANSFORM_DISK_BYTES, Timeouts, Workload};
pub use undeploy::undeploy;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

impl From<aws::Error> for Error {
    fn from(error: aws::Error) -> Self {
        Self(error.to_string())
    }
}
