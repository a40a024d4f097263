//! A tar archive, read once from start to end.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use super::links::Links;
use super::sparse::Sparse;
use super::target::{Fault, PRIVATE, Target, tidy};
use crate::error::{Error, Flaw, LFS_POINTER, Result};

/// The gzip comment of the archives that we write. It ends with the format's version.
pub const ARCHIVE_LABEL: &str = "plimsoll archive 1";

const GZIP: &[u8] = b"\x1f\x8b";
const BLOCK_BYTES: usize = 512;
/// The most bytes of headers between two files. The `tar` crate holds long names in memory, however
/// long.
const MAX_HEADER_BYTES: u64 = 1 << 20;
pub const PACK: &str = "pack the model's folder with `plimsoll pack`";
const OTHER_FORMATS: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "in the zip format"),
    (b"BZh", "compressed with bzip2"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"<", "a web page, as a failed download leaves"),
    (GZIP, "compressed over and over"),
];

pub fn is_archive_name(name: &str) -> bool {
    [".tar.gz", ".tgz", ".tar"].iter().any(|ending| name.to_lowercase().ends_with(ending))
}

/// Whether `path` is an archive of ours whose first entry is `name`.
pub fn begins_with(path: &Path, name: &str) -> bool {
    let opened = File::open(path).ok().and_then(|file| decompress("", file, &mut Vec::new()).ok());
    let Some((mut stream, true)) = opened else { return false };
    let mut block = [0; BLOCK_BYTES];
    stream.read_exact(&mut block).is_ok()
        && *tar::Header::from_byte_slice(&block).path_bytes() == *name.as_bytes()
}

/// Unpacks an archive. Of several entries with one name, the last counts, as it does when tar
/// extracts them.
pub fn unpack(archive: impl Read, target: &mut Target, flaws: &mut Vec<Flaw>) -> Result<()> {
    let (stream, is_ours) = decompress(target.model, archive, flaws)?;
    let mut reached = Reached::default();
    match extract(stream, is_ours, target, &mut reached) {
        // The start of an archive, without its weights, is enough for a plan.
        Err(error) if reached.has_enough => flaws.push(Flaw {
            problem: format!("only the entries before the weights were read, because {error}"),
            fix: "`plimsoll check` reads them all".into(),
            is_fatal: false,
        }),
        other => other?,
    }
    reached.links.resolve(target, flaws)
}

/// What the entries so far have shown.
#[derive(Default)]
struct Reached {
    links: Links,
    /// Only the configuration is wanted, and the weights that follow it have begun.
    has_enough: bool,
}

fn extract(
    stream: impl Read,
    is_ours: bool,
    target: &mut Target,
    Reached { links, has_enough }: &mut Reached,
) -> Result<()> {
    let model = target.model;
    let gauge = Gauge { allowed: Cell::new(MAX_HEADER_BYTES), has_ended: Cell::new(false) };
    let mut archive = tar::Archive::new(Gauged(stream, &gauge));
    let mut last = None::<String>;
    for entry in archive.entries().map_err(|error| broken(model, None, &error))? {
        let mut entry = entry.map_err(|error| gauge.broken(model, last.as_deref(), error))?;
        let sparse = Sparse::of(&mut entry)
            .map_err(|error| broken(model, Some(&tidy(&entry.path_bytes())), &error))?;
        let name = sparse.as_ref().and_then(Sparse::name);
        let name = tidy(name.unwrap_or(&entry.path_bytes()));
        let bytes = sparse.as_ref().map_or(entry.size(), Sparse::bytes);
        *has_enough |= is_checkpoint(&name) && target.has_enough_before(&name);
        // Ours end with the weights. In any other, a later entry may replace the configuration.
        if *has_enough && is_ours {
            return Ok(());
        }
        target.admit(&name, bytes.max(entry.size()))?;
        gauge.allowed.set(entry.size());
        let broken = |error| gauge.broken(model, Some(&name), error);
        let original = entry.link_name_bytes().unwrap_or_default().into_owned();
        // Old programs mark a folder by its name alone.
        let is_folder = entry.path_bytes().ends_with(b"/");
        match if is_folder { EntryType::Directory } else { entry.header().entry_type() } {
            _ if name.is_empty() => {}
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                links.forget(&name);
                let mode = entry.header().mode().unwrap_or(PRIVATE);
                let written = match sparse {
                    Some(it) => {
                        target.write(&name, bytes, mode, it.fill(&mut entry).map_err(broken)?)
                    }
                    None => target.write(&name, bytes, mode, &mut entry),
                };
                written.map_err(|fault| match fault {
                    Fault::Source(error) => broken(error),
                    Fault::Target(error) => error,
                })?;
            }
            EntryType::Link => links.add_hard(&name, &tidy(&original), target)?,
            EntryType::Symlink => {
                links.add_symbolic(&name, &String::from_utf8_lossy(&original), target)?;
            }
            EntryType::Directory | EntryType::Fifo | EntryType::Char | EntryType::Block => {
                links.forget(&name);
                target.remove(&name)?;
            }
            _ => {}
        }
        io::copy(&mut entry, &mut io::sink()).map_err(broken)?;
        gauge.allowed.set(MAX_HEADER_BYTES);
        last = Some(name);
    }
    if gauge.has_ended.get() {
        return Err(broken(model, last.as_deref(), &ErrorKind::UnexpectedEof.into()));
    }
    // The checksum comes last, after padding of any length.
    let mut padding =
        archive.into_inner().0.take(target.allowance().saturating_add(MAX_HEADER_BYTES));
    match io::copy(&mut padding, &mut io::sink()) {
        Ok(bytes) if padding.limit() == 0 => target.admit("", bytes),
        // Like tar, pass over what follows a whole gzip stream.
        Err(error) if !error.to_string().contains("gzip header") => {
            Err(broken(model, None, &error))
        }
        _ => Ok(()),
    }
}

/// Whether a file of weights is the model's own, and not such as an adapter's.
fn is_checkpoint(name: &str) -> bool {
    let name = name.trim_start_matches("pytorch_");
    name.starts_with("model-") || ["model.safetensors", "model.bin"].contains(&name)
}

/// The tar stream within, and whether `pack` wrote it.
fn decompress<'a>(
    model: &str,
    archive: impl Read + 'a,
    flaws: &mut Vec<Flaw>,
) -> Result<(Box<dyn Read + 'a>, bool)> {
    let mut stream = Box::new(archive) as Box<dyn Read>;
    let mut layers = 0;
    let mut is_ours = false;
    loop {
        let mut start = Vec::new();
        let read = (&mut stream).take(BLOCK_BYTES as u64).read_to_end(&mut start);
        read.map_err(|error| broken(model, None, &error))?;
        let whole = BufReader::with_capacity(1 << 20, Cursor::new(start.clone()).chain(stream));
        if start.starts_with(GZIP) && layers < 2 {
            let decoder = MultiGzDecoder::new(whole);
            let comment = decoder.header().and_then(|header| header.comment());
            check_version(model, comment)?;
            is_ours = comment == Some(ARCHIVE_LABEL.as_bytes());
            (stream, layers) = (Box::new(decoder), layers + 1);
            continue;
        }
        check_is_tar(model, &start)?;
        flaws.extend(match layers {
            0 => Some(Flaw::tolerated(
                format!("{model} is not compressed, and SageMaker reads only gzip"),
                PACK,
            )),
            1 => None,
            _ => Some(Flaw::fatal(
                format!("{model} is compressed twice"),
                "run gunzip on it once, and name the result model.tar.gz",
            )),
        });
        return Ok((Box::new(whole), is_ours));
    }
}

fn check_version(model: &str, comment: Option<&[u8]>) -> Result<()> {
    let stem = ARCHIVE_LABEL.trim_end_matches(char::is_numeric);
    match comment.map(String::from_utf8_lossy) {
        Some(label) if label.starts_with(stem) && label != ARCHIVE_LABEL => {
            Err(Error::Model(format!(
                "{model} is a {label:?}, and this version reads {ARCHIVE_LABEL:?}; upgrade Plimsoll"
            )))
        }
        _ => Ok(()),
    }
}

fn check_is_tar(model: &str, start: &[u8]) -> Result<()> {
    let other = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic));
    let header = (start.len() == BLOCK_BYTES).then(|| tar::Header::from_byte_slice(start));
    let problem = if header.is_some_and(|header| header.cksum().is_ok()) {
        return Ok(());
    } else if start.iter().all(|&byte| byte == 0) {
        format!("is empty; {PACK}")
    } else if start.starts_with(LFS_POINTER) {
        "is a Git LFS pointer, not the archive itself; run `git lfs pull` in its folder".into()
    } else if let Some((_, format)) = other {
        format!("is {format}, not a tar archive in gzip; {PACK}")
    } else {
        "is a file, but no tar archive; give the model's folder, model.tar.gz or Hub id".into()
    };
    Err(Error::Model(format!("{model} {problem}")))
}

fn broken(model: &str, near: Option<&str>, error: &io::Error) -> Error {
    let near = near.map(|name| format!(" at {name:?}")).unwrap_or_default();
    // The library quotes the bytes that it did not expect.
    let cause: String = error.to_string().escape_debug().take(200).collect();
    let fix = "copy it again, or pack it again with `plimsoll pack`";
    Error::Model(match error.kind() {
        ErrorKind::UnexpectedEof => format!("{model} is truncated: it is cut short{near}; {fix}"),
        _ => format!("{model} is damaged or unreadable{near}: {cause}; {fix}"),
    })
}

/// How many bytes the `tar` crate may still read, and whether it has met the end of the stream.
struct Gauge {
    allowed: Cell<u64>,
    has_ended: Cell<bool>,
}

impl Gauge {
    fn broken(&self, model: &str, near: Option<&str>, error: io::Error) -> Error {
        let error = if self.has_ended.get() { ErrorKind::UnexpectedEof.into() } else { error };
        broken(model, near, &error)
    }
}

struct Gauged<'a, R>(R, &'a Gauge);

impl<R: Read> Read for Gauged<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(stream, Gauge { allowed, has_ended }) = self;
        if buffer.is_empty() {
            return Ok(0);
        } else if allowed.get() == 0 {
            return Err(io::Error::other(format!("a header is over {MAX_HEADER_BYTES} bytes")));
        }
        let count = stream.take(allowed.get()).read(buffer)?;
        allowed.set(allowed.get() - count as u64);
        has_ended.set(count == 0);
        Ok(count)
    }
}
