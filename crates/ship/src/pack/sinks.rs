//! Writes a package as an archive or as files. Whatever is not finished is removed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use aws::{Bucket, Upload, Url};

use super::Output;
use super::gzip::Gzip;
use super::partial::Partial;
use super::writers::{Counted, Named, unwritable};
use crate::Result;

const CONNECTIONS: usize = 8;
const TAR_BLOCK: u64 = 512;
/// The modification time of every entry: the start of 2000. GNU tar warns of a time of 0.
const FIXED_TIME: u64 = 946_684_800;

pub struct Entry<'a> {
    pub name: &'a str,
    pub bytes: u64,
    pub is_program: bool,
    /// The bits of its source's mode that let the group and others read it.
    pub readers: u32,
}

/// Writes exactly an entry's bytes.
pub type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Result<()>;

pub trait Sink {
    fn add(&mut self, entry: Entry, fill: Fill) -> Result<()>;

    /// Completes the output, and returns how many bytes were stored.
    fn finish(self: Box<Self>) -> Result<u64>;
}

/// `output` has been checked. With `replaces`, whatever has its name is lost.
pub fn open(
    output: &Output,
    replaces: bool,
    expected_bytes: u64,
    threads: usize,
) -> Result<Box<dyn Sink>> {
    let target = match output {
        Output::Path(path) if output.is_folder() => {
            return Ok(Box::new(Folder::new(Partial::new(path, replaces)?)?));
        }
        Output::S3(url) if output.is_folder() => return Ok(Box::new(Prefix::new(url, replaces)?)),
        Output::Path(path) => {
            let partial = Partial::new(path, replaces)?;
            let file = File::create_new(&partial.path).map_err(|cause| unwritable(path, cause))?;
            Target::File(file, partial)
        }
        Output::S3(url) => {
            let upload = Bucket::open(&url.bucket)?.upload(&url.key, expected_bytes)?;
            Target::Object(Box::new(upload.with_connections(CONNECTIONS)))
        }
    };
    let gzip = Gzip::new(Counted::new(target), store::ARCHIVE_LABEL, threads)?;
    Ok(Box::new(Archive { gzip, new: (!replaces).then(|| output.clone()), mask: 0o777 }))
}

/// Its entries are for all to read, since the container's user is unknown. So it is the archive
/// itself that is as private as the most private of them.
struct Archive {
    gzip: Gzip<Counted<Target>>,
    /// The output, if it must still not exist when the archive is complete.
    new: Option<Output>,
    mask: u32,
}

enum Target {
    File(File, Partial),
    Object(Box<Upload>),
}

impl Sink for Archive {
    fn add(&mut self, entry: Entry, fill: Fill) -> Result<()> {
        self.mask &= entry.mask();
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(entry.bytes);
        header.set_mode(entry.mode());
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(FIXED_TIME);
        // The library pulls an entry's bytes, and ours are pushed, so it makes the headers alone.
        let mut headers = tar::Builder::new(Vec::new());
        headers.append_data(&mut header, entry.name, io::empty())?;
        self.gzip.write_all(headers.get_ref())?;
        fill(&mut self.gzip)?;
        let padding = entry.bytes.next_multiple_of(TAR_BLOCK) - entry.bytes;
        Ok(self.gzip.write_all(&vec![0; padding as usize])?)
    }

    fn finish(mut self: Box<Self>) -> Result<u64> {
        self.gzip.write_all(&[0; 2 * TAR_BLOCK as usize])?;
        let Counted { inner, bytes } = self.gzip.finish()?;
        self.new.iter().try_for_each(Output::require_absent)?;
        match inner {
            Target::File(file, partial) => {
                let mode = file.metadata()?.permissions().mode() & self.mask;
                // Some file systems have no modes.
                let _ = file.set_permissions(fs::Permissions::from_mode(mode));
                drop(file);
                partial.finish()?;
            }
            Target::Object(upload) => upload.finish()?,
        }
        Ok(bytes)
    }
}

impl Entry<'_> {
    fn mode(&self) -> u32 {
        if self.is_program { 0o755 } else { 0o644 }
    }

    /// Takes from a mode all that it gives to those who could not read the source.
    fn mask(&self) -> u32 {
        let bits = |reading: u32, all: u32| if self.readers & reading == 0 { 0 } else { all };
        0o700 | bits(0o040, 0o070) | bits(0o004, 0o007)
    }
}

impl Write for Target {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::File(file, partial) => Named(file, &partial.whole).write(bytes),
            Self::Object(upload) => upload.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Folder {
    partial: Partial,
    bytes: u64,
}

impl Folder {
    fn new(partial: Partial) -> Result<Self> {
        fs::create_dir(&partial.path).map_err(|cause| unwritable(&partial.whole, cause))?;
        Ok(Self { partial, bytes: 0 })
    }
}

impl Sink for Folder {
    fn add(&mut self, entry: Entry, fill: Fill) -> Result<()> {
        let path = self.partial.path.join(entry.name);
        let shown = self.partial.whole.join(entry.name);
        let mut options = File::options();
        options.write(true).create_new(true).mode(entry.mode() & entry.mask());
        let file =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| options.open(&path));
        let file = file.map_err(|cause| unwritable(&shown, cause))?;
        fill(&mut Named(&file, &shown))?;
        self.bytes += entry.bytes;
        Ok(file.sync_all().map_err(|cause| unwritable(&shown, cause))?)
    }

    fn finish(self: Box<Self>) -> Result<u64> {
        self.partial.finish()?;
        Ok(self.bytes)
    }
}

/// S3 cannot rename, so `config.json` goes last: without it, what a killed run leaves is no model.
struct Prefix {
    bucket: Bucket,
    url: Url,
    config: Option<Vec<u8>>,
    /// The keys written so far, which are deleted unless the whole package is written.
    keys: Vec<String>,
    bytes: u64,
}

impl Prefix {
    fn new(url: &Url, replaces: bool) -> Result<Self> {
        let bucket = Bucket::open(&url.bucket)?;
        // Old weights beside new ones might be loaded in their place.
        if replaces {
            bucket.delete_folder(&url.key)?;
        }
        Ok(Self { bucket, url: url.clone(), config: None, keys: Vec::new(), bytes: 0 })
    }
}

impl Sink for Prefix {
    fn add(&mut self, entry: Entry, fill: Fill) -> Result<()> {
        self.bytes += entry.bytes;
        if entry.name == "config.json" {
            return fill(self.config.insert(Vec::new()));
        }
        let key = self.url.join(entry.name).key;
        let mut upload = self.bucket.upload(&key, entry.bytes)?.with_connections(CONNECTIONS);
        fill(&mut upload)?;
        self.keys.push(key);
        Ok(upload.finish()?)
    }

    fn finish(mut self: Box<Self>) -> Result<u64> {
        if let Some(config) = self.config.take() {
            self.bucket.put(&self.url.join("config.json").key, config)?;
        }
        self.keys.clear();
        Ok(self.bytes)
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        if let Err(error) = self.keys.iter().try_for_each(|key| self.bucket.delete(key)) {
            tracing::warn!("part of the model remains below {}: {error}", self.url);
        }
    }
}
