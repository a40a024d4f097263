//! Why a job stops. A record's own failure is no error here, but a line of the output.

use std::fmt::Display;

pub(crate) use wire::text::excerpt;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The command needs another flag.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Adds the name of the file that this error is about.
    pub(crate) fn within(self, name: impl Display) -> Self {
        match self {
            Self::Usage(problem) => Self::Usage(format!("{name}: {problem}")),
            Self::Failed(problem) => Self::Failed(format!("{name}: {problem}")),
        }
    }

    pub(crate) fn cannot(verb: &str, name: impl Display, cause: impl Display) -> Self {
        Self::Failed(format!("cannot {verb} {name}: {cause}"))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<aws::Error> for Error {
    fn from(error: aws::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
