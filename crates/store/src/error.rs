use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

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
        const POINTER: &[u8] = b"version https://git-lfs";
        let mut start = [0; POINTER.len()];
        match File::open(path).and_then(|mut file| file.read_exact(&mut start)) {
            Ok(()) if start == POINTER => Self::file(
                path,
                "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
            ),
            _ => Self::file(path, problem),
        }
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
