//! A stand-in for a file of weights: as long as the original, with its headers in their places
//! and holes for its tensors.
//!
//! The loader's own readers can then judge a checkpoint that went by as a stream.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};

use tempfile::TempDir;

use crate::error::{Error, Result};

const BLOCK_BYTES: u64 = 64 << 10;
/// The largest file that an outline keeps whole, which is larger than any tokenizer. Of a larger
/// file that holds no weights, the start is kept.
const WHOLE_BYTES: u64 = 128 << 20;
/// How much of each end of a zip file is kept. At one end of PyTorch's zip is the pickle, and at
/// the other the directory.
const ZIP_END_BYTES: u64 = 9 << 20;
const ZIP_ENTRY: &[u8] = b"PK\x03\x04";
const ZIP_ENTRY_BYTES: usize = 4096;

pub fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".bin")
}

pub fn folder() -> Result<TempDir> {
    let private = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix("plimsoll-").permissions(private).tempdir().map_err(|error| {
        Error::file(&std::env::temp_dir(), format!("{error}; set TMPDIR to a writable folder"))
    })
}

/// Writes the outline of a file of `length` bytes, reading no further than it must.
pub fn write(mut from: impl Read, length: u64, mut to: &File) -> io::Result<()> {
    let mut start = Vec::new();
    (&mut from).take(16).read_to_end(&mut start)?;
    let whole = start.as_slice().chain(from);
    let kept = match start[..] {
        [a, b, c, d, 0, 0, 0, 0, b'{', ..] => 8 + u64::from(u32::from_le_bytes([a, b, c, d])),
        [b'P', b'K', 3, 4, ..] => return zip(whole, length, to),
        // PyTorch's older format gives each tensor's length just before it.
        [0x80, 2, 0x8a, ..] => length,
        _ if length <= WHOLE_BYTES => length,
        _ => BLOCK_BYTES,
    };
    io::copy(&mut whole.take(kept), &mut to)?;
    to.set_len(length)
}

/// Keeps both ends, and whatever may be the header of an entry.
fn zip(mut from: impl Read, length: u64, to: &File) -> io::Result<()> {
    let mut block = Vec::new();
    let mut is_in_header = false;
    for position in (0..length).step_by(BLOCK_BYTES as usize) {
        block.clear();
        (&mut from).take(BLOCK_BYTES).read_to_end(&mut block)?;
        if is_in_header {
            to.write_all_at(&block[..block.len().min(ZIP_ENTRY_BYTES)], position)?;
        }
        let first = if position < ZIP_END_BYTES || length - position < ZIP_END_BYTES {
            Some(0)
        } else {
            let mut begun = (1..ZIP_ENTRY.len()).filter(|&n| block.ends_with(&ZIP_ENTRY[..n]));
            memchr::memmem::find(&block, ZIP_ENTRY).or(begun.next().map(|n| block.len() - n))
        };
        if let Some(first) = first {
            to.write_all_at(&block[first..], position + first as u64)?;
        }
        is_in_header = first.is_some();
    }
    to.set_len(length)
}
