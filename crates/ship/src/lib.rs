//! Packs a model, and checks what would stop it serving.
//!
//! A [`Package`] chooses a model's files, and a [`Bundle`] streams one or several to an [`Output`].
//! A [`Report`] gathers what the loader's own readers say of a model's outline.

mod check;
mod pack;

pub use check::{Finding, Report};
pub use pack::{Bundle, Output, Package, Packing};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The command needs other flags.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Aws(#[from] aws::Error),
    /// An I/O error, whose message names the file.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

type Result<T> = std::result::Result<T, Error>;
