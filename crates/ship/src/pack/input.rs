//! A file on its way into a package.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use store::Progress;

use crate::{Error, Result};

const BUFFER_BYTES: u64 = 1 << 20;

/// Shows how far the whole job is, and knows when it has been told to stop.
pub struct Watch<'a> {
    pub progress: RefCell<Progress>,
    pub stop: &'a AtomicBool,
}

impl Watch<'_> {
    /// Counts bytes as done, and fails if the job has been told to stop.
    pub fn pass(&self, bytes: u64) -> Result<()> {
        self.progress.borrow_mut().advance(bytes);
        match self.stop.load(Relaxed) {
            true => Err(Error::Failed("interrupted; nothing was kept".into())),
            false => Ok(()),
        }
    }
}

pub struct Input<'a> {
    pub name: &'a str,
    pub reader: Box<dyn Read + 'a>,
    pub watch: &'a Watch<'a>,
}

impl Input<'_> {
    pub fn fill(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let count = match self.reader.read(buffer) {
                Ok(0) => return Err(self.failed("it has changed since packing began")),
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => 0,
                Err(error) => return Err(self.failed(error)),
            };
            self.watch.pass(count as u64)?;
            buffer = &mut buffer[count..];
        }
        Ok(())
    }

    pub fn copy(&mut self, bytes: u64, output: &mut dyn Write) -> Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES.min(bytes) as usize];
        for start in (0..bytes).step_by(BUFFER_BYTES as usize) {
            let buffer = &mut buffer[..BUFFER_BYTES.min(bytes - start) as usize];
            self.fill(buffer)?;
            output.write_all(buffer)?;
        }
        Ok(())
    }

    pub fn failed(&self, cause: impl Display) -> Error {
        Error::Failed(format!("cannot read {}: {cause}", self.name))
    }
}
