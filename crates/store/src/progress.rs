//! The progress of a long transfer: a bar on a terminal, log lines elsewhere.

use std::io::{self, IsTerminal, Read};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// A transfer smaller than this passes too quickly to be worth showing.
const SHOWN_FROM_BYTES: u64 = 4 << 20;
const LOG_EVERY: Duration = Duration::from_secs(10);
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";

pub struct Progress {
    reached: u64,
    shown: Shown,
}

enum Shown {
    Not,
    Bar(ProgressBar),
    Log { name: String, size: u64, logged: Instant },
}

impl Progress {
    /// Starts showing a transfer. `doing` is a verb, such as "downloading".
    pub fn start(doing: &str, name: &str, size: Option<u64>, bars: bool) -> Self {
        let shown = match size.filter(|&size| size >= SHOWN_FROM_BYTES) {
            None => Shown::Not,
            Some(size) if bars && io::stderr().is_terminal() => {
                let style = ProgressStyle::with_template(BAR).expect("the template is valid");
                let bar = ProgressBar::new(size).with_style(style);
                let bar = bar.with_message(format!("{doing} {name}"));
                Shown::Bar(bar.with_finish(ProgressFinish::Abandon))
            }
            Some(size) => {
                tracing::info!("{doing} {name} ({})", HumanBytes(size));
                Shown::Log { name: name.into(), size, logged: Instant::now() }
            }
        };
        Self { reached: 0, shown }
    }

    pub fn reach(&mut self, bytes: u64) {
        self.reached = bytes;
        match &mut self.shown {
            Shown::Bar(bar) => bar.set_position(bytes),
            Shown::Log { name, size, logged }
                if bytes == *size || logged.elapsed() >= LOG_EVERY =>
            {
                tracing::info!("{name}: {} of {}", HumanBytes(bytes), HumanBytes(*size));
                *logged = Instant::now();
            }
            _ => {}
        }
    }

    pub fn advance(&mut self, bytes: u64) {
        if bytes > 0 {
            self.reach(self.reached + bytes);
        }
    }

    /// Shows the transfer as complete, even if fewer bytes were read than expected.
    pub fn finish(&mut self) {
        let size = match &self.shown {
            Shown::Not => None,
            Shown::Bar(bar) => bar.length(),
            Shown::Log { size, .. } => Some(*size),
        };
        self.advance(size.unwrap_or(0).saturating_sub(self.reached));
    }

    /// Wraps `reader`, so that the progress advances by what is read.
    pub fn watch(&mut self, reader: impl Read) -> impl Read {
        Watched { reader, progress: self }
    }
}

struct Watched<'a, R> {
    reader: R,
    progress: &'a mut Progress,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|&count| self.progress.advance(count as u64))
    }
}
