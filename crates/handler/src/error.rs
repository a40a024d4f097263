//! Why a handler does not start, and why a request to one fails.

use tasks::ErrorKind;
use wire::{ApiError, Kind};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// Wrong usage.
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    OutOfMemory(String),
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl StartError {
    /// Says what was being done.
    pub(crate) fn during(self, context: &str) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(format!("{context}: {cause}")),
            Self::OutOfMemory(cause) => Self::OutOfMemory(format!("{context}: {cause}")),
            other => other,
        }
    }
}

impl From<tasks::StartError> for StartError {
    fn from(error: tasks::StartError) -> Self {
        match error {
            tasks::StartError::Setting(problem) => Self::Setting(problem),
            other => Self::Failed(other.to_string()),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// The text of an exception, which may quote the request.
    #[error("{0}")]
    Raised(String),
    /// The same, for want of memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// The worker crashed or hung while it ran this request.
    #[error("Worker died: {0}")]
    Died(String),
    /// The engine's refusal, which the hooks did not catch; or there is no worker any more.
    #[error(transparent)]
    Model(#[from] tasks::Error),
}

impl Fault {
    /// Whether another time or another server might answer the same request.
    pub fn is_passing(&self) -> bool {
        let passes = |kind| matches!(kind, ErrorKind::Unavailable | ErrorKind::Overloaded);
        matches!(self, Self::Model(error) if passes(error.kind))
    }
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Raised(text) => {
                Self::new(Kind::Generation, text).logged_as("Python raised an exception")
            }
            Fault::OutOfMemory(text) => {
                Self::new(Kind::Generation, text).logged_as("Python ran out of memory")
            }
            Fault::Died(_) => {
                Self::new(Kind::WorkerDied, fault.to_string()).logged_as("the Python worker died")
            }
            Fault::Model(error) => error.into(),
        }
    }
}
