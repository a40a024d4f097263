//! The folder that a model is copied into.
//!
//! Only plain files and folders are made here, never a symbolic link, so no name that passes
//! [`stays_inside`] can lead out.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use indicatif::HumanBytes;

use super::{Depth, outline, unfinished};
use crate::error::{Error, Result};
use crate::repository::{CONFIG, stays_inside};

/// The mode of a file that only its owner may read and write.
pub const PRIVATE: u32 = 0o600;
pub const MAX_FILES: usize = 100_000;
const MAX_FOLDERS_DEEP: usize = 64;
/// Unless a limit is set, a model may unpack to this many times its size, or to a gigabyte.
const MAX_GROWTH: u64 = 100;
const ALWAYS_ALLOWED_BYTES: u64 = 1 << 30;
/// The files that are flushed to the disk one by one, at a few milliseconds each. With more, the
/// whole disk is flushed once, which also waits for other programs' writes.
const FLUSHED_FILES: usize = 64;
const BUFFER_BYTES: u64 = 1 << 20;

pub struct Target<'a> {
    /// The model that is being copied, for messages.
    pub model: &'a str,
    folder: &'a Path,
    depth: Depth,
    limit: u64,
    bytes: u64,
    entries: usize,
    files: usize,
}

/// Why a file could not be copied.
pub enum Fault {
    /// Its source broke off.
    Source(io::Error),
    Target(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Target(error)
    }
}

impl<'a> Target<'a> {
    pub fn new(
        model: &'a str,
        folder: &'a Path,
        depth: Depth,
        packed_bytes: u64,
        limit: Option<u64>,
    ) -> Self {
        let usual = packed_bytes.saturating_mul(MAX_GROWTH).max(ALWAYS_ALLOWED_BYTES);
        let limit = limit.unwrap_or(usual);
        Self { model, folder, depth, limit, bytes: 0, entries: 0, files: 0 }
    }

    /// How many more bytes may be admitted.
    pub fn allowance(&self) -> u64 {
        self.limit.saturating_sub(self.bytes)
    }

    /// Whether the configuration was all that was wanted, and going on would mean reading weights.
    pub fn has_enough_before(&self, name: &str) -> bool {
        self.depth == Depth::Config
            && outline::is_weights(name)
            && !name.contains('/')
            && self.folder.join(CONFIG).is_file()
    }

    /// Counts an entry of any kind, and checks its name.
    pub fn admit(&mut self, name: &str, bytes: u64) -> Result<()> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        let problem = if !name.is_empty() && !stays_inside(name) {
            format!("holds {name:?}, which would lie outside its folder; pack it again")
        } else if self.entries > MAX_FILES || name.split('/').count() > MAX_FOLDERS_DEEP {
            format!(
                "holds over {MAX_FILES} files, or folders over {MAX_FOLDERS_DEEP} deep; leave out \
                 what the model does not need"
            )
        } else if self.bytes > self.limit {
            format!(
                "unpacks to at least {}, and the limit is {}; if that is meant, raise \
                 --max-unpacked-size",
                HumanBytes(self.bytes),
                HumanBytes(self.limit)
            )
        } else {
            return Ok(());
        };
        Err(Error::Model(format!("{} {problem}", self.model)))
    }

    /// Copies a file that was admitted, in place of any of that name. An outline may leave `from`
    /// partly read.
    pub fn write(
        &mut self,
        name: &str,
        bytes: u64,
        mode: u32,
        from: impl Read,
    ) -> Result<(), Fault> {
        self.files += 1;
        let unwritable = |error| self.unwritable(name, error);
        // Writing into the earlier file would change it under its other names too.
        self.remove(name)?;
        if self.depth == Depth::Whole && bytes > BUFFER_BYTES {
            self.check_room(name, bytes)?;
        }
        let mut options = File::options();
        options.write(true).create_new(true).mode((mode & 0o755) | PRIVATE);
        let file = self.create(name, |path| options.open(path))?;
        let mut from = Exact { from, left: bytes, fault: None };
        let copied = match self.depth {
            Depth::Whole => {
                let mut to = BufWriter::with_capacity(bytes.min(BUFFER_BYTES) as usize, &file);
                let copied = io::copy(&mut from, &mut to).and_then(|_| to.flush());
                copied.and_then(
                    |()| if self.files > FLUSHED_FILES { Ok(()) } else { file.sync_data() },
                )
            }
            _ => outline::write(&mut from, bytes, &file),
        };
        copied.map_err(|error| from.fault.map_or_else(|| unwritable(error).into(), Fault::Source))
    }

    /// Flushes what is left of a whole model, so that a power cut cannot leave it with empty files.
    pub fn finish(&self) -> Result<()> {
        if self.depth != Depth::Whole || self.files <= FLUSHED_FILES {
            return Ok(());
        }
        let flushed = File::open(self.folder).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
        flushed.map_err(|error| self.unwritable(".", error))
    }

    /// Gives a file that was written a second name. False if there is no such file.
    pub fn link(&self, name: &str, original: &str) -> Result<bool> {
        if !stays_inside(original) {
            return Ok(false);
        }
        let original = self.folder.join(original);
        if !original.is_file() {
            return Ok(false);
        }
        if self.folder.join(name) != original {
            self.remove(name)?;
            self.create(name, |path| fs::hard_link(&original, path))?;
        }
        Ok(true)
    }

    /// Frees a name, if a file has it.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        match path.is_file() {
            true => fs::remove_file(path).map_err(|error| self.unwritable(name, error)),
            false => Ok(()),
        }
    }

    fn create<T>(&self, name: &str, make: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
        let _kept = unfinished::keep();
        let path = self.folder.join(name);
        let made = make(&path).or_else(|error| match path.parent() {
            Some(parent) if error.kind() == io::ErrorKind::NotFound => {
                fs::create_dir_all(parent).and_then(|()| make(&path))
            }
            _ => Err(error),
        });
        made.map_err(|error| self.unwritable(name, error))
    }

    /// Fails before writing if a large file would fill the disk, which would harm more than this
    /// process.
    fn check_room(&self, name: &str, bytes: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(self.folder).ok().filter(|disk| disk.f_blocks > 0);
        match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
            Some(free) if free < bytes => {
                let [bytes, free] = [bytes, free].map(HumanBytes);
                let problem =
                    format!("no space left on device: it takes {bytes}, and {free} is free");
                Err(self.unwritable(name, io::Error::new(io::ErrorKind::StorageFull, problem)))
            }
            _ => Ok(()),
        }
    }

    fn unwritable(&self, name: &str, error: io::Error) -> Error {
        use io::ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
        let fix = match (error.kind(), self.depth) {
            (AlreadyExists | IsADirectory | NotADirectory, _) => {
                "one name is used for both a file and a folder, so rename one"
            }
            (InvalidFilename, _) => "rename it",
            (_, Depth::Whole) => "set HF_HOME to a writable folder with room for the model",
            _ => "set TMPDIR to a writable folder with room",
        };
        let model = self.model;
        let folder = self.folder.display();
        Error::Model(format!("cannot copy {name:?} of {model} into {folder}: {error}; {fix}"))
    }
}

/// Drops `./`, a leading `/` and doubled slashes, as tar does.
pub fn tidy(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    name.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/")
}

/// Reads exactly so many bytes, and keeps its error apart from the writer's.
struct Exact<R> {
    from: R,
    left: u64,
    fault: Option<io::Error>,
}

impl<R: Read> Read for Exact<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let fault = match (&mut self.from).take(self.left).read(buffer) {
            Ok(0) => io::ErrorKind::UnexpectedEof.into(),
            Ok(count) => {
                self.left -= count as u64;
                return Ok(count);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Err(error),
            Err(error) => error,
        };
        self.fault = Some(fault);
        Err(io::Error::other("the source broke off"))
    }
}
