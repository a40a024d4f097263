use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) const LFS_POINTER: &[u8] = b"version https://git-lfs";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A file is unreadable, damaged or not what the model needs.
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// The model, or a part of it, cannot be found or used.
    #[error("{0}")]
    Model(String),
    /// One text or conversation was refused. The tokenizer still works.
    #[error("{0}")]
    Input(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    /// A file that does not parse. The commonest cause is a clone made without Git LFS.
    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::pointer(path).unwrap_or_else(|| Self::file(path, problem))
    }

    /// The error for a file that is a Git LFS pointer, if it is one.
    pub fn pointer(path: &Path) -> Option<Self> {
        let mut start = [0; LFS_POINTER.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).ok()?;
        let problem =
            "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";
        (start == LFS_POINTER).then(|| Self::file(path, problem))
    }
}

impl From<aws::Error> for Error {
    fn from(error: aws::Error) -> Self {
        Self::Model(error.to_string())
    }
}

/// Something wrong with how a model was packed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{problem}; {fix}")]
pub struct Flaw {
    pub problem: String,
    pub fix: String,
    /// Whether it stops us loading the model. If not, it still stops SageMaker or another
    /// container.
    pub is_fatal: bool,
}

impl Flaw {
    pub(crate) fn tolerated(problem: String, fix: &str) -> Self {
        Self { problem, fix: fix.into(), is_fatal: false }
    }

    pub(crate) fn fatal(problem: String, fix: &str) -> Self {
        Self { problem, fix: fix.into(), is_fatal: true }
    }
}

/// The first few of a list, for a message.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(5).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Runs a library that panics on some inputs, and gives the panic's message as an error.
pub(crate) fn contain<T, E: Display>(work: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(panic) => Err(match panic.downcast::<String>() {
            Ok(message) => *message,
            Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"internal error").to_string(),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::contain;

    #[test]
    fn a_panic_becomes_an_error() {
        let index = std::hint::black_box(7);
        assert_eq!(contain::<(), String>(|| panic!("plain")), Err("plain".into()));
        assert_eq!(contain::<(), String>(|| panic!("index {index}")), Err("index 7".into()));
    }
}
