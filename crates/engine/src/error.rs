//! Why an engine cannot start.

use plan::Plan;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] models::Error),
    #[error(transparent)]
    Conflict(#[from] plan::Conflict),
    #[error("--threads is {0}, but must be from 1 to {most}", most = crate::host::MAX_THREADS)]
    Threads(usize),
    #[error("--cpu-kernels is `{given}`, but this processor has only {available}")]
    Kernels { given: String, available: String },
    #[error("the machine's memory could not be read ({0}); set --memory")]
    UnknownMemory(String),
    #[error("{0}")]
    DoesNotFit(Box<Plan>),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Load(#[from] cpu::LoadError),
    #[error(transparent)]
    LoadOnGpu(#[from] cuda::LoadError),
    /// A GPU failed its known-answer check, and would fail it again.
    #[error("{0}")]
    WrongAnswer(String),
    #[error("the engine could not be started: {0}")]
    Spawn(std::io::Error),
    /// An error from the engine's process, which sends only its message.
    #[error("{0}")]
    Child(String),
    #[error("this command is for `serve` to run, as its child")]
    NoParent,
}

impl Error {
    pub fn does_not_fit(&self) -> bool {
        matches!(self, Self::DoesNotFit(_))
    }

    /// Whether the settings are at fault, not the model or the machine.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Conflict(_) | Self::Threads(_) | Self::Kernels { .. } | Self::NoParent)
    }
}
