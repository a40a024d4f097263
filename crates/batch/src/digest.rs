//! Fingerprints, by which a job notices that its files have changed.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA256};

pub(crate) struct Digest(Context);

impl Digest {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    /// Hashes one more piece. Its length is hashed too, so that moving a byte from one piece to the
    /// next is a change.
    pub fn add(&mut self, mut piece: impl Read) -> io::Result<()> {
        let length = io::copy(&mut piece, self)?;
        self.write_all(&length.to_le_bytes())
    }

    pub fn finish(self) -> String {
        self.0.finish().as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn digest(text: &str) -> String {
    let mut digest = Digest::new();
    digest.0.update(text.as_bytes());
    digest.finish()
}

/// A hash of the files' contents, which does not depend on their paths.
pub fn fingerprint(files: &[PathBuf]) -> io::Result<String> {
    let mut digest = Digest::new();
    for file in files {
        digest.add(io::BufReader::with_capacity(1 << 20, File::open(file)?))?;
    }
    Ok(digest.finish())
}
