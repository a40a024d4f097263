//! Stands between the log and standard error, so that a reader who stops holds nobody up.

use std::io::{Write, stderr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use crate::lock::lock;

/// How much may wait for the reader, including what is being written.
const WAITING_BYTES: usize = 1 << 20;
/// How long the last lines get to reach it.
const LAST_WORDS: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// There is one for the process, once it is started.
#[derive(Default)]
pub struct LogQueue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
    dropped_lines: AtomicUsize,
}

#[derive(Default)]
struct Waiting {
    text: Vec<u8>,
    /// The length of `text` and of what is being written.
    bytes: usize,
}

impl LogQueue {
    pub fn start() -> std::io::Result<()> {
        let queue = QUEUE.get_or_init(Self::default);
        std::thread::Builder::new().name("log".into()).spawn(|| queue.write()).map(drop)
    }

    pub fn get() -> Option<&'static Self> {
        QUEUE.get()
    }

    /// Drops the line if there is no room for it.
    pub fn push(&self, line: &str) {
        let mut waiting = lock(&self.waiting);
        if waiting.bytes + line.len() > WAITING_BYTES {
            self.dropped_lines.fetch_add(1, Relaxed);
            return;
        }
        waiting.text.extend_from_slice(line.as_bytes());
        waiting.bytes += line.len();
        self.changed.notify_all();
    }

    pub fn dropped_lines(&self) -> usize {
        self.dropped_lines.load(Relaxed)
    }

    /// Waits a little for what is left to be written.
    pub fn flush(&self) {
        drop(self.changed.wait_timeout_while(lock(&self.waiting), LAST_WORDS, |it| it.bytes > 0));
    }

    fn write(&self) {
        let mut reported = 0;
        loop {
            let waiting = self.changed.wait_while(lock(&self.waiting), |it| it.text.is_empty());
            let text = std::mem::take(&mut waiting.unwrap_or_else(PoisonError::into_inner).text);
            // A closed standard error must not stop the server.
            let _ = stderr().write_all(&text);
            lock(&self.waiting).bytes -= text.len();
            self.changed.notify_all();
            let dropped = self.dropped_lines() - reported;
            if dropped > 0 && lock(&self.waiting).bytes < WAITING_BYTES / 2 {
                reported += dropped;
                tracing::warn!("{dropped} lines of the log were dropped, as they were not read");
            }
        }
    }
}
