//! Telling a file from another that has taken its place, without delaying the first start.
//!
//! Any write changes a file's stamp, since no program can set the time of the last change. So does
//! putting the same bytes back, which a checksum tells apart. That is taken after the start.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::Checkpoint;
use crate::error::{Error, Result};

const BLOCK_BYTES: usize = 128 << 10;
/// A file this small may have been written twice within one tick of the clock, and is quick to read.
const SMALL_BYTES: u64 = 64 << 20;

/// What shows whether a file has changed: its metadata, and in time its checksum. Clones share the
/// checksum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Stamp, Option<u32>)", into = "(Stamp, Option<u32>)")]
pub struct Fingerprint {
    stamp: Stamp,
    checksum: Arc<OnceLock<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    length: u64,
    /// The modification time, in seconds and nanoseconds.
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let it = file.metadata()?;
        Ok(Self {
            inode: it.ino(),
            length: it.len(),
            modified: (it.mtime(), it.mtime_nsec()),
            changed: (it.ctime(), it.ctime_nsec()),
        })
    }
}

impl Fingerprint {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok((Stamp::of(file)?, None).into())
    }

    /// Fails unless `file` holds what it held at first.
    pub fn verify(&self, path: &Path, file: &File) -> Result<()> {
        if self.matches(file).map_err(|error| Error::file(path, error))? {
            return Ok(());
        }
        Err(Error::file(
            path,
            "it has changed since it was first read; put it back, or start again",
        ))
    }

    fn matches(&self, file: &File) -> io::Result<bool> {
        let stamp = Stamp::of(file)?;
        Ok(match self.checksum.get() {
            Some(&known) if stamp != self.stamp || stamp.length <= SMALL_BYTES => {
                stamp.length == self.stamp.length && checksum(file, || true)? == Some(known)
            }
            _ => stamp == self.stamp,
        })
    }

    /// Computes the file's checksum. It gives up if the file has changed, or once this is the last
    /// clone.
    fn take_checksum(&self, path: &Path) -> io::Result<()> {
        let file = File::open(path)?;
        let is_wanted = || Arc::strong_count(&self.checksum) > 1;
        if self.checksum.get().is_none()
            && let Some(checksum) = checksum(&file, is_wanted)?
            && Stamp::of(&file)? == self.stamp
        {
            self.checksum.get_or_init(|| checksum);
        }
        Ok(())
    }
}

fn checksum(file: &File, is_wanted: impl Fn() -> bool) -> io::Result<Option<u32>> {
    let mut hasher = crc32fast::Hasher::new();
    let mut block = vec![0; BLOCK_BYTES];
    let mut position = 0;
    while is_wanted() {
        match file.read_at(&mut block, position)? {
            0 => return Ok(Some(hasher.finalize())),
            count => {
                hasher.update(&block[..count]);
                position += count as u64;
            }
        }
    }
    Ok(None)
}

impl Checkpoint {
    /// Computes the files' checksums on a thread of its own. Until that is done, a file that is
    /// merely touched or copied over counts as changed.
    pub fn take_checksums(&self) {
        self.adapter.iter().for_each(|adapter| adapter.weights.take_checksums());
        let Self { files, fingerprints, .. } = self.clone();
        let take = move || {
            for (path, fingerprint) in files.iter().zip(&fingerprints) {
                // Without a checksum, the stamp decides.
                let _ = fingerprint.take_checksum(path);
            }
        };
        let _ = std::thread::Builder::new().name("checksums".into()).spawn(take);
    }

    /// Describes what each file held at first: by its length and checksum, which a copy shares. A
    /// file that has changed before its checksum was taken is described by its stamp, which nothing
    /// shares.
    pub fn contents(&self) -> Vec<String> {
        let describe = |(path, fingerprint): (&PathBuf, &Fingerprint)| {
            // The clone shows that the checksum is still wanted.
            let _ = fingerprint.clone().take_checksum(path);
            match fingerprint.checksum.get() {
                Some(checksum) => format!("{} {checksum:08x}", fingerprint.stamp.length),
                None => serde_json::json!(fingerprint.stamp).to_string(),
            }
        };
        self.files.iter().zip(&self.fingerprints).map(describe).collect()
    }

    /// Fails if a file has changed. [`Self::open`] does this too.
    pub fn verify(&self) -> Result<()> {
        self.adapter.iter().try_for_each(|adapter| adapter.weights.verify())?;
        self.files.iter().zip(&self.fingerprints).try_for_each(|(path, fingerprint)| {
            fingerprint.verify(path, &File::open(path).map_err(|error| Error::file(path, error))?)
        })
    }
}

impl From<(Stamp, Option<u32>)> for Fingerprint {
    fn from((stamp, checksum): (Stamp, Option<u32>)) -> Self {
        Self { stamp, checksum: Arc::new(checksum.map_or_else(OnceLock::new, OnceLock::from)) }
    }
}

impl From<Fingerprint> for (Stamp, Option<u32>) {
    fn from(fingerprint: Fingerprint) -> Self {
        (fingerprint.stamp, fingerprint.checksum.get().copied())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn one_changed_byte_is_noticed_and_the_same_bytes_are_known() {
        for length in [1000, SMALL_BYTES + 1] {
            let named = tempfile::NamedTempFile::new().unwrap();
            let file = named.as_file();
            file.set_len(length).unwrap();
            let modified = file.metadata().unwrap().modified().unwrap();
            let write = |byte| {
                // Past the tick of the file system's clock.
                std::thread::sleep(Duration::from_millis(20));
                file.write_all_at(&[byte], length / 3).unwrap();
                file.set_modified(modified).unwrap();
            };
            let stamped = Fingerprint::of(file).unwrap();
            let summed = Fingerprint::of(file).unwrap();
            summed.clone().take_checksum(named.path()).unwrap();
            let matches = || [&stamped, &summed].map(|known| known.matches(file).unwrap());
            assert_eq!(matches(), [true, true]);
            write(1);
            stamped.clone().take_checksum(named.path()).unwrap();
            assert_eq!(matches(), [false, false]);
            write(0);
            assert_eq!(matches(), [false, true]);
        }
    }
}
