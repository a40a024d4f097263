//! Small wrappers around files and writers.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

pub fn unwritable(path: &Path, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot write {}: {cause}", path.display()))
}

/// A file whose errors name it.
pub struct Named<'a>(pub &'a File, pub &'a Path);

impl Write for Named<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(|cause| unwritable(self.1, cause))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Counted<W> {
    pub inner: W,
    pub bytes: u64,
}

impl<W> Counted<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, bytes: 0 }
    }
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&count| self.bytes += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
