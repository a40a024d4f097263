//! A download's progress: a bar on a terminal, log lines elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// Smaller files arrive too quickly to be worth showing.
const SHOWN_FROM_BYTES: u64 = 4 << 20;
const LOG_EVERY: Duration = Duration::from_secs(10);
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";

pub enum Progress {
    Silent,
    Bar(ProgressBar),
    Log { file: String, size: u64, logged: Instant },
}

impl Progress {
    pub fn start(file: &str, size: Option<u64>, bars: bool) -> Self {
        let Some(size @ SHOWN_FROM_BYTES..) = size else { return Self::Silent };
        if bars && std::io::stderr().is_terminal() {
            let style = ProgressStyle::with_template(BAR).expect("the template is valid");
            let bar = ProgressBar::new(size).with_style(style).with_message(file.to_owned());
            return Self::Bar(bar.with_finish(ProgressFinish::Abandon));
        }
        tracing::info!("downloading {file} ({})", HumanBytes(size));
        Self::Log { file: file.into(), size, logged: Instant::now() }
    }

    pub fn reach(&mut self, bytes: u64) {
        match self {
            Self::Bar(bar) => bar.set_position(bytes),
            Self::Log { file, size, logged } if bytes == *size || logged.elapsed() >= LOG_EVERY => {
                tracing::info!("{file}: {} of {}", HumanBytes(bytes), HumanBytes(*size));
                *logged = Instant::now();
            }
            _ => {}
        }
    }
}
