//! Where a job's output is kept.

use std::io::Write;
use std::time::Duration;

use super::progress::Progress;
use crate::error::{Error, Result};

/// Where lines and progress are kept.
pub trait Store {
    fn interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    /// Adds `text`, which `progress` counts. Either both last, or neither.
    fn commit(&mut self, text: &[u8], progress: &Progress) -> Result<()>;

    /// Completes the output. It is called after the last commit.
    fn finish(&mut self, _progress: &Progress) -> Result<()> {
        Ok(())
    }

    /// Has commits add to the text that `retry` counts, apart from the complete output. Says whether
    /// that text is there, as it is for a retry that has none yet.
    fn divert(&mut self, _retry: &Progress) -> Result<bool> {
        Err(Error::Usage("standard output keeps no records to answer again".into()))
    }

    /// Puts the text of the complete retry in `progress` in the output's place, in one step.
    fn replace(&mut self, _progress: &Progress) -> Result<()> {
        Ok(())
    }
}

/// Standard output, which keeps no progress and so cannot be resumed.
pub struct StandardOutput;

impl Store for StandardOutput {
    fn commit(&mut self, text: &[u8], _: &Progress) -> Result<()> {
        let mut output = std::io::stdout().lock();
        let written = output.write_all(text).and_then(|()| output.flush());
        written.map_err(|cause| Error::cannot("write", "standard output", cause))
    }
}

pub struct Nowhere;

impl Store for Nowhere {
    fn commit(&mut self, _: &[u8], _: &Progress) -> Result<()> {
        Ok(())
    }
}
