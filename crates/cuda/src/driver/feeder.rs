//! A thread that queues one GPU's work, under tensor parallelism.
//!
//! A call that holds an exchange, such as a graph's launch, may block until every peer has made its
//! own. So one thread cannot serve several GPUs. Nor would it keep up with them through a prompt.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use ir::Fault;

use super::stream::{Stream, Work};

/// The most work that waits for a thread. It is far more than lies between two exchanges, so a full
/// queue never waits for work that its peers have yet to be given.
const QUEUED_WORK: usize = 256;

/// A stream, whose work is queued by the caller until [`Self::start_thread`].
pub struct Feeder {
    shared: Arc<Shared>,
    sender: Option<SyncSender<Work>>,
    sent: usize,
}

struct Shared {
    stream: Mutex<Stream>,
    /// How much of the work that was sent the thread has queued.
    fed: AtomicUsize,
    fault: OnceLock<Fault>,
}

impl Shared {
    fn stream(&self) -> MutexGuard<'_, Stream> {
        self.stream.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Feeder {
    pub fn new(stream: Stream) -> Self {
        let (fed, fault) = Default::default();
        let shared = Arc::new(Shared { stream: Mutex::new(stream), fed, fault });
        Self { shared, sender: None, sent: 0 }
    }

    /// The thread ends when this is dropped, or at its first fault.
    pub fn start_thread(&mut self) -> Result<(), Fault> {
        let (sender, receiver) = mpsc::sync_channel(QUEUED_WORK);
        let shared = Arc::clone(&self.shared);
        let feed = move || {
            for work in receiver {
                let queued = shared.stream().queue(work);
                if let Err(fault) = queued {
                    return drop(shared.fault.set(fault));
                }
                shared.fed.fetch_add(1, Release);
            }
        };
        let started = thread::Builder::new().name("gpu".into()).spawn(feed);
        started.map_err(|error| Fault(format!("a GPU's thread could not be started: {error}")))?;
        self.sender = Some(sender);
        Ok(())
    }

    /// It blocks unless [`Self::has_room`].
    pub fn feed(&mut self, work: Work) -> Result<(), Fault> {
        let Some(sender) = &self.sender else { return self.stream().queue(work) };
        self.sent += 1;
        // If the thread is gone, the next poll says why.
        drop(sender.send(work));
        Ok(())
    }

    /// How much work the thread has yet to queue.
    pub fn backlog(&self) -> usize {
        self.sent - self.shared.fed.load(Acquire)
    }

    pub fn has_room(&self) -> bool {
        self.backlog() < QUEUED_WORK
    }

    /// As [`Stream::poll`]. It never waits for the thread, which may be stuck in a call.
    pub fn poll(&self) -> Result<bool, Fault> {
        match self.shared.fault.get() {
            Some(Fault(cause)) => Err(Fault(cause.clone())),
            None if self.backlog() > 0 => Ok(false),
            None => self.stream().poll(),
        }
    }

    /// It blocks while there is a backlog.
    pub fn stream(&self) -> MutexGuard<'_, Stream> {
        self.shared.stream()
    }
}
