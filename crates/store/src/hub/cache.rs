//! One model's folder in the cache, laid out and locked as Python does it:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION            holds a commit
//!                    /snapshots/COMMIT/FILE    links to a blob
//!                    /blobs/ETAG               the bytes; ETAG.*.incomplete while they arrive
//!                    /.no_exist/COMMIT/FILE    the commit has no such file
//! .locks/models--OWNER--NAME/ETAG.lock
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::client::Entry;
use super::is_commit;
use super::partial::Partial;
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, model: &str) -> Self {
        let root = std::path::absolute(root).unwrap_or_else(|_| root.into());
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.path("snapshots", commit, file)).filter(|path| path.is_file())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.path(".no_exist", commit, file).is_file()
    }

    pub fn note_commit(&self, revision: &str, commit: &str) {
        if self.commit(revision).as_deref() != Some(commit) {
            note(&self.folder.join("refs").join(revision), commit);
        }
    }

    pub fn note_absent(&self, commit: &str, file: &str) {
        note(&self.path(".no_exist", commit, file), "");
    }

    /// Adds a file. Unless its blob is already here, `complete` must append what that still lacks.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        Entry { etag, size, .. }: &Entry,
        unwritable: impl Fn(io::Error) -> Error,
        complete: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        let _lock = self.lock(file, etag).map_err(&unwritable)?;
        let blob = self.folder.join("blobs").join(etag);
        let is_here = || blob.metadata().is_ok_and(|it| size.is_none_or(|size| it.len() == size));
        if !is_here() {
            let mut partial = Partial::begin(&blob).map_err(&unwritable)?;
            complete(&mut partial.file)?;
            // Where locks hold nobody, another process may have finished first, and be reading it.
            if is_here() {
                partial.discard()
            } else {
                partial.publish(&blob).map_err(&unwritable)?
            }
        }
        match self.file(commit, file) {
            Some(path) => Ok(path),
            None => self.link(commit, file, &blob).map_err(unwritable),
        }
    }

    fn lock(&self, file: &str, etag: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = File::options().create(true).append(true).open(path)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock()?;
        }
        Ok(lock)
    }

    fn link(&self, commit: &str, file: &str, blob: &Path) -> io::Result<PathBuf> {
        let path = self.path("snapshots", commit, file);
        create_parent(&path)?;
        if path.is_symlink() && !path.exists() {
            fs::remove_file(&path)?;
        }
        // A relative link survives when the cache is moved or mounted elsewhere.
        let up = PathBuf::from("../".repeat(1 + file.split('/').count()));
        let target = up.join(blob.strip_prefix(&self.folder).unwrap_or(blob));
        // Another process may have made the link, or the file system may have no links.
        if std::os::unix::fs::symlink(target, &path).is_err() && !path.is_file() {
            fs::rename(blob, &path)?;
        }
        Ok(path)
    }

    fn path(&self, kind: &str, commit: &str, file: &str) -> PathBuf {
        self.folder.join(kind).join(commit).join(file)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Writes a small bookkeeping file. These only help later runs, so a read-only cache is no error.
fn note(path: &Path, text: &str) {
    if let Err(error) = create_parent(path).and_then(|()| fs::write(path, text)) {
        tracing::debug!("cannot write {}: {error}", path.display());
    }
}
