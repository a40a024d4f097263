//! The input's files, each of which can be read any number of times.
//!
//! What can be read only once, or is far away, is first copied into a temporary file. That has
//! no name, so it goes with the process however that ends.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use flate2::read::MultiGzDecoder;

use super::names::{is_data, is_media};
use crate::error::{Error, Result};

pub const MAX_FILES: usize = 100_000;
const GZIP: &[u8] = b"\x1f\x8b";

#[derive(Clone)]
pub struct InputFile {
    /// The file's name, for messages. Within a folder, the path below it.
    pub name: String,
    pub length: u64,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Disk { path: PathBuf, stamp: Stamp },
    Spool { file: Arc<File>, start: u64 },
}

type Stamp = (u64, Option<SystemTime>);

fn stamp(metadata: &Metadata) -> Stamp {
    (metadata.len(), metadata.modified().ok())
}

impl InputFile {
    /// The file that has this [`Reader::extent`].
    pub fn within(file: &Arc<File>, extent: Range<u64>) -> Self {
        let place = Place::Spool { file: Arc::clone(file), start: extent.start };
        Self { name: String::new(), length: extent.end - extent.start, place }
    }

    /// Where it is, if another process can open it by that name.
    pub fn path(&self) -> Option<&str> {
        if let Place::Disk { path, .. } = &self.place { path.to_str() } else { None }
    }

    pub fn read(&self) -> io::Result<Reader> {
        self.read_from(0)
    }

    pub fn unpacked(&self) -> io::Result<Box<dyn Read>> {
        if head(self.read()?, GZIP.len())? == GZIP {
            return Ok(Box::new(MultiGzDecoder::new(self.read()?)));
        }
        Ok(Box::new(self.read()?))
    }

    pub fn read_from(&self, offset: u64) -> io::Result<Reader> {
        let (file, start, stamp) = match &self.place {
            Place::Disk { path, stamp } => (Arc::new(File::open(path)?), 0, Some(*stamp)),
            Place::Spool { file, start } => (Arc::clone(file), *start, None),
        };
        Ok(Reader { file, at: start + offset.min(self.length), end: start + self.length, stamp })
    }
}

/// The first bytes of something.
pub fn head(reader: impl Read, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub struct Reader {
    file: Arc<File>,
    at: u64,
    end: u64,
    stamp: Option<Stamp>,
}

impl Reader {
    /// The file that is read, and where in it the rest lies.
    pub fn extent(&self) -> (&File, Range<u64>) {
        (&self.file, self.at..self.end)
    }

    /// No byte may be answered that is not of the input whose fingerprint the job has.
    pub fn check_unchanged(&self) -> io::Result<()> {
        match self.stamp {
            Some(before) if before != stamp(&self.file.metadata()?) => {
                Err(io::Error::other("it changed while the job was reading it"))
            }
            _ => Ok(()),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min((self.end - self.at).try_into().unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buffer[..most], self.at)?;
        self.check_unchanged()?;
        self.at += count as u64;
        Ok(count)
    }
}

/// Copies of files, one after another.
pub struct Spool(Arc<File>);

impl Spool {
    pub fn new() -> Result<Self> {
        let folder = std::env::temp_dir();
        let cannot = |cause| Error::cannot("make a file in TMPDIR,", folder.display(), cause);
        Ok(Self(Arc::new(tempfile::tempfile().map_err(cannot)?)))
    }

    pub fn add(&self, name: String, mut bytes: impl Read) -> Result<InputFile> {
        let mut file = &*self.0;
        let start = file.stream_position()?;
        let length = io::copy(&mut bytes, &mut file)
            .map_err(|cause| Error::cannot("copy", format!("{name} into TMPDIR"), cause))?;
        Ok(InputFile { name, length, place: Place::Spool { file: Arc::clone(&self.0), start } })
    }
}

/// The files at a location.
pub enum Found {
    One(InputFile),
    /// A folder's files, in order of their names.
    Folder(Vec<InputFile>),
}

pub fn on_disk(name: String, path: PathBuf, metadata: &Metadata) -> InputFile {
    InputFile { name, length: metadata.len(), place: Place::Disk { path, stamp: stamp(metadata) } }
}

/// Spark and Hadoop keep their notes under names that start with `_`.
pub fn is_hidden(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with(['.', '_']))
}

/// The names of a folder's files that are the input: its images and recordings if those are `wanted`
/// and it has any, and else its files of records.
pub fn keep_input<T>(files: &mut Vec<T>, wanted: Wanted, name: impl Fn(&T) -> String) {
    files.retain(|file| !is_hidden(&name(file)));
    let has_media = wanted == Wanted::Media && files.iter().any(|file| is_media(&name(file)));
    let (is_input, kind): (fn(&str) -> bool, _) = match has_media {
        true => (is_media, "an image or a recording"),
        false => (is_data, "a format of input"),
    };
    files.retain(|file| {
        let name = name(file);
        if !is_input(&name) {
            tracing::warn!("{name} is skipped: its name is not that of {kind}");
        }
        is_input(&name)
    });
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wanted {
    #[default]
    Records,
    Media,
}
