//! A file or folder that appears whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::inputs::address;
use super::writers::unwritable;
use crate::{Error, Result};

/// Marks a scratch folder as ours, and is locked while a run uses that.
const MARK: &str = ".plimsoll-pack-1";
/// In a scratch folder: the output, and for a moment the one that it replaces.
const NEW: &str = ".new";
const OLD: &str = ".old";
const NAMES_TRIED: usize = 100;

/// An output in the making. It is made in a scratch folder, `NAME.partial`, or `NAME.2.partial` if
/// that is somebody else's. What a killed run leaves, the next one takes over.
pub struct Partial {
    /// Where the output is written until it is complete.
    pub path: PathBuf,
    pub whole: PathBuf,
    scratch: PathBuf,
    replaces: bool,
    lock: Option<File>,
}

impl Partial {
    /// With `replaces`, the output takes the place of whatever has its name.
    pub fn new(given: &Path, replaces: bool) -> Result<Self> {
        // Through a link, write what it leads to.
        let whole = address(given);
        let (scratch, lock) = claim(&whole).map_err(|cause| unwritable(given, cause))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::Failed(format!("another run is writing {}", given.display())));
        }
        for left in [NEW, OLD].map(|name| scratch.join(name)) {
            let _ = fs::remove_file(&left).or_else(|_| fs::remove_dir_all(&left));
        }
        Ok(Self { path: scratch.join(NEW), whole, scratch, replaces, lock: Some(lock) })
    }

    pub fn finish(self) -> io::Result<()> {
        let synced = File::open(&self.path).and_then(|made| made.sync_all());
        synced.and_then(|()| self.rename()).map_err(|cause| unwritable(&self.whole, cause))
    }

    /// By itself, renaming replaces a file or an empty folder.
    fn rename(&self) -> io::Result<()> {
        let old = self.scratch.join(OLD);
        match (self.whole.symlink_metadata().map(|it| it.is_dir()), self.replaces) {
            (Ok(false), false) => Err(ErrorKind::AlreadyExists.into()),
            (Ok(true), true) if self.path.is_dir() => {
                fs::rename(&self.whole, &old)?;
                fs::rename(&self.path, &self.whole)
                    .inspect_err(|_| drop(fs::rename(&old, &self.whole)))
            }
            _ => fs::rename(&self.path, &self.whole),
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
        // NFS keeps a file that is open, and with it its folder.
        drop(self.lock.take());
        let _ = fs::remove_dir(&self.scratch);
    }
}

/// A scratch folder that is new or that we left, and its mark.
fn claim(whole: &Path) -> io::Result<(PathBuf, File)> {
    whole.parent().map_or(Ok(()), fs::create_dir_all)?;
    for number in 1..=NAMES_TRIED {
        let ending = if number == 1 { "partial".into() } else { format!("{number}.partial") };
        let scratch = whole.with_added_extension(ending);
        let is_new = match DirBuilder::new().mode(0o700).create(&scratch) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            made => made.map(|()| true)?,
        };
        match File::options().create(is_new).append(true).open(scratch.join(MARK)) {
            Ok(mark) if !scratch.is_symlink() => return Ok((scratch, mark)),
            Err(error) if is_new => return Err(error),
            _ => {}
        }
    }
    Err(io::Error::other(format!("{NAMES_TRIED} names beside it that end in .partial are taken")))
}
