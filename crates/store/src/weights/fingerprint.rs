//! Telling a file from another that has taken its place, without reading it all.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::unix::fs::FileExt;

const SAMPLES: u64 = 32;
const SAMPLE_BYTES: u64 = 4096;

/// A hash of the length and of evenly spread samples. Training changes nearly every weight, so
/// that is enough, and unlike a date it still knows a copy for the same file.
pub fn fingerprint(file: &File) -> io::Result<u64> {
    let (length, mut hasher) = (file.metadata()?.len(), DefaultHasher::new());
    hasher.write_u64(length);
    let mut sample = [0; SAMPLE_BYTES as usize];
    for start in (0..length).step_by((length / SAMPLES).max(SAMPLE_BYTES) as usize) {
        let sample = &mut sample[..SAMPLE_BYTES.min(length - start) as usize];
        file.read_exact_at(sample, start)?;
        hasher.write(sample);
    }
    Ok(hasher.finish())
}
