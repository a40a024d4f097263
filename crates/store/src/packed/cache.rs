//! Where unpacked models are kept for the next run:
//!
//! ```text
//! unpacked-1/PLACE/lock            held while a model is looked for or unpacked
//!                 /partial-*/      one that is being unpacked
//!                 /VERSION/        a whole one, which those who use it hold a shared lock on
//! ```
//!
//! PLACE and VERSION are hashes. A new version displaces those of its place that nobody uses.
//! Only its owner may enter a copy, since the archive or the bucket may have been private.

use std::fs::{self, File, Permissions, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::unfinished;
use crate::error::{Error, Result};

const LAYOUT: &str = "unpacked-1";
/// The version of the unpacking rules, which is hashed into VERSION. Raise it when an archive would
/// unpack differently, to displace earlier copies.
const RULES: u32 = 3;
const LOCK: &str = "lock";

/// A whole copy, which nobody displaces while this is alive.
pub struct Unpacked {
    path: PathBuf,
    /// The folder, with a shared lock on it.
    held: File,
}

impl Unpacked {
    /// Holds the copy until the process ends, since an engine may be restarted at any time.
    pub fn keep(self) -> PathBuf {
        std::mem::forget(self.held);
        self.path
    }

    pub fn discard_on_drop(self) -> Discarded {
        Discarded(self)
    }
}

/// A copy that is removed when this is dropped, unless somebody else uses it.
pub struct Discarded(Unpacked);

impl Discarded {
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    fn remove(&self) -> io::Result<()> {
        self.0.held.unlock()?;
        let place = self.path().parent().expect("a version is in its place");
        let _lock = lock(place)?;
        clear(place)?;
        if fs::read_dir(place)?.count() == 1 {
            fs::remove_file(place.join(LOCK))?;
            // This fails if another process has come meanwhile.
            let _ = fs::remove_dir(place);
        }
        Ok(())
    }
}

impl Drop for Discarded {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            tracing::warn!("the unpacked copy in {} remains: {error}", self.path().display());
        }
    }
}

pub fn find_or_fill(
    unpack_root: &Path,
    place: &str,
    version: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<Unpacked> {
    let unwritable = |error: io::Error| {
        let fix = "set HF_HOME to a writable folder with room for the model";
        Error::file(unpack_root, format!("cannot unpack a model here: {error}; {fix}"))
    };
    let place =
        std::path::absolute(unpack_root).map_err(unwritable)?.join(LAYOUT).join(hash(place));
    let whole = place.join(hash(&format!("{RULES} {version}")));
    let is_usable = || whole.read_dir().is_ok();
    // A cache that was filled earlier may be read-only now.
    let _lock = lock(&place).map(Some).or_else(|error| match is_usable() {
        true => Ok(None),
        false => Err(unwritable(error)),
    })?;
    if is_usable() {
        tracing::info!("using the copy that was unpacked earlier, in {}", whole.display());
    } else {
        clear(&place).map_err(unwritable)?;
        let partial = partial(&place).map_err(unwritable)?;
        let begun = File::open(&partial).map_err(unwritable)?;
        let filled = unfinished::while_filling(partial.path(), || {
            fill(partial.path())?;
            publish(partial.path(), &begun, &whole).map_err(unwritable)
        });
        // Where locks hold nobody, another process may have finished first.
        if !is_usable() {
            filled?;
        }
    }
    let held = File::open(&whole).map_err(unwritable)?;
    let _ = held.lock_shared();
    Ok(Unpacked { path: whole, held })
}

/// An empty folder whose name no other process uses.
fn partial(place: &Path) -> io::Result<TempDir> {
    let private = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix("partial-").permissions(private).tempdir_in(place)
}

/// Renames the folder that was begun as `begun`. If another machine has cleared it away, later
/// files have made a new one, which lacks the earlier files.
fn publish(partial: &Path, begun: &File, whole: &Path) -> io::Result<()> {
    let _kept = unfinished::keep();
    if partial.metadata()?.ino() != begun.metadata()?.ino() {
        return Err(io::Error::other("another process removed it, so locks do not work here"));
    }
    fs::rename(partial, whole)
}

fn hash(text: &str) -> String {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn lock(place: &Path) -> io::Result<File> {
    loop {
        fs::create_dir_all(place)?;
        let lock = open_lock(place)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another process that is unpacking this model");
            lock.lock()?;
        }
        // Its last holder may have removed the place.
        if lock.metadata()?.nlink() > 0 {
            return Ok(lock);
        }
    }
}

fn open_lock(place: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(place.join(LOCK))
}

fn is_locked(file: io::Result<File>) -> bool {
    matches!(file.map(|it| it.try_lock()), Ok(Err(TryLockError::WouldBlock)))
}

/// Removes the versions that nobody uses, and what a killed run left. The caller holds the lock.
fn clear(place: &Path) -> io::Result<()> {
    // Some network file systems grant every lock, so that nothing shows what is in use.
    if !is_locked(open_lock(place)) {
        return Ok(());
    }
    for entry in fs::read_dir(place)?.collect::<io::Result<Vec<_>>>()? {
        let path = entry.path();
        if path.is_dir() && !is_locked(File::open(&path)) {
            // Half a copy must not be left under the name of a whole one.
            let doomed = place.join("partial");
            if path != doomed {
                let _ = fs::remove_dir_all(&doomed);
                fs::rename(&path, &doomed)?;
            }
            fs::remove_dir_all(doomed)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_was_unpacked_by_other_rules_is_displaced() {
        let unpack_root = tempfile::tempdir().unwrap();
        let earlier = unpack_root.path().join(LAYOUT).join(hash("place")).join(hash("version"));
        fs::create_dir_all(&earlier).unwrap();
        let fill =
            |folder: &Path| fs::write(folder.join("new"), "").map_err(|e| Error::file(folder, e));
        let copy = find_or_fill(unpack_root.path(), "place", "version", fill).unwrap();
        assert!(copy.path.join("new").is_file() && !earlier.exists());
    }

    #[test]
    fn a_copy_that_lost_its_first_files_is_not_published() {
        let unpack_root = tempfile::tempdir().unwrap();
        let interfere = |folder: &Path| {
            let remade = fs::remove_dir(folder).and_then(|()| fs::create_dir(folder));
            remade.map_err(|error| Error::file(folder, error))
        };
        let error = find_or_fill(unpack_root.path(), "place", "version", interfere).err().unwrap();
        assert!(error.to_string().contains("locks do not work here"));
    }
}
