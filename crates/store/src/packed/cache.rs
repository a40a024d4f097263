//! Where unpacked models are kept for the next run:
//!
//! ```text
//! unpacked-1/PLACE/lock            held while a model is looked for or unpacked
//!                 /partial/        one that is being unpacked
//!                 /VERSION/        a whole one, which those who use it hold a shared lock on
//! ```
//!
//! PLACE and VERSION are hashes. A new version displaces those of its place that nobody uses.
//! Only its owner may enter a copy, since the archive or the bucket may have been private.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const LAYOUT: &str = "unpacked-1";
/// The version of the unpacking rules, which is hashed into VERSION. Raise it when an archive would
/// unpack differently, to displace earlier copies.
const RULES: u32 = 2;

pub fn find_or_fill(
    unpack_root: &Path,
    place: &str,
    version: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let unwritable = |error: io::Error| {
        let fix = "set HF_HOME to a writable folder with room for the model";
        Error::file(unpack_root, format!("cannot unpack a model here: {error}; {fix}"))
    };
    let place =
        std::path::absolute(unpack_root).map_err(unwritable)?.join(LAYOUT).join(hash(place));
    let whole = place.join(hash(&format!("{RULES} {version}")));
    let partial = place.join("partial");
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
        DirBuilder::new().mode(0o700).create(&partial).map_err(unwritable)?;
        let filled = fill(&partial).and_then(|()| fs::rename(&partial, &whole).map_err(unwritable));
        filled.inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
    }
    // An engine may be restarted at any time, so the lock is held until the process ends.
    if let Ok(folder) = File::open(&whole) {
        let _ = folder.lock_shared();
        std::mem::forget(folder);
    }
    Ok(whole)
}

fn hash(text: &str) -> String {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn lock(place: &Path) -> io::Result<File> {
    fs::create_dir_all(place)?;
    let lock = File::options().create(true).append(true).open(place.join("lock"))?;
    if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
        tracing::info!("waiting for another process that is unpacking this model");
        lock.lock()?;
    }
    Ok(lock)
}

/// Removes older versions, and what a killed run left.
fn clear(place: &Path) -> io::Result<()> {
    for entry in fs::read_dir(place)? {
        let path = entry?.path();
        let is_in_use = || {
            matches!(
                File::open(&path).map(|it| it.try_lock()),
                Ok(Err(fs::TryLockError::WouldBlock))
            )
        };
        if path.is_dir() && !is_in_use() {
            fs::remove_dir_all(&path)?;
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
        assert!(copy.join("new").is_file() && !earlier.exists());
    }
}
