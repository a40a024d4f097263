//! Why a job stops. A record's own failure is no error here, but a line of the output.

use std::fmt::Display;

use serde_json::{Map, Value};
pub(crate) use wire::text::excerpt;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The command needs another flag.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    /// A server has come to serve another model than the one that the job's answers are from.
    #[error("{0}")]
    OtherModel(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Adds the name of the file that this error is about.
    pub(crate) fn within(self, name: impl Display) -> Self {
        match self {
            Self::Usage(problem) => Self::Usage(format!("{name}: {problem}")),
            other => Self::Failed(format!("{name}: {other}")),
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

/// The first of the things that decide a job's output to have changed, for a message.
pub(crate) fn difference(old: &Map<String, Value>, new: &Map<String, Value>) -> Option<String> {
    let show = |value: Option<&Value>| match value {
        None | Some(Value::Null) => "unset".to_owned(),
        Some(value) => excerpt(&value.to_string(), 200),
    };
    let name = old.keys().chain(new.keys()).find(|name| old.get(*name) != new.get(*name))?;
    Some(format!("{name} has changed, from {} to {}", show(old.get(name)), show(new.get(name))))
}
