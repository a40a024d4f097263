//! The SHA-256 that the Hub gives as the ETag of a large file.

use std::io::{self, Write};

use aws_lc_rs::digest::{Context, SHA256};

use super::client::{Entry, Fault};

/// The largest file that the Hub keeps in Git itself.
const MAX_GIT_BYTES: u64 = 50 << 20;

pub struct Checksum {
    expected: Vec<u8>,
    /// The ways in which the ETag may have been made. There are none unless it is a SHA-256, since
    /// a mirror's may be anything.
    digests: Vec<Context>,
}

impl Checksum {
    pub fn new(Entry { etag, size, .. }: &Entry) -> Self {
        let expected = hex::decode(etag).unwrap_or_default();
        // In a repository that uses SHA-256, a small file's ETag is Git's id for it.
        let git = size.filter(|&size| size <= MAX_GIT_BYTES).map(|size| format!("blob {size}\0"));
        let headers = [String::new()].into_iter().chain(git);
        let digests = headers.filter(|_| expected.len() == SHA256.output_len()).map(|header| {
            let mut digest = Context::new(&SHA256);
            digest.update(header.as_bytes());
            digest
        });
        Self { digests: digests.collect(), expected }
    }

    /// Fails unless what was written is the file.
    pub fn verify(&self) -> Result<(), Fault> {
        let matches = |digest: &Context| digest.clone().finish().as_ref() == self.expected;
        let is_sound = self.digests.is_empty() || self.digests.iter().any(matches);
        if is_sound { Ok(()) } else { Err(Fault::Corrupt) }
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.digests.iter_mut().for_each(|digest| digest.update(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
