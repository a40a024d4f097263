//! The workers of one model, and which request sits in which.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use engine::Bytes;
use tokio::sync::{Notify, mpsc, watch};

use crate::frame::{Completion, Frame};
use crate::launch::{Backing, Launch, MOST_STAND_INS};

/// How often requests that wait and workers that are stuck are looked at again. Both change with
/// time alone.
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(50);

/// A request is stuck after this part of the deadline. The rest is for a stand-in to load and
/// answer, even if the next few requests get stuck too.
const STUCK_AFTER_PART: u32 = 6;
/// In a worker that is shared, Python is meant to run only for moments.
const SHARED_STUCK_AFTER: Duration = Duration::from_secs(5);

pub(crate) struct Pool {
    pub launch: Launch,
    pub backing: Backing,
    /// Stand-ins are not counted. No more than these take requests at once, unless one is stuck.
    pub most_workers: usize,
    /// What a worker held once it had loaded its model.
    pub worker_bytes: usize,
    /// How long the first workers took to import the script and load their model.
    pub start_time: Duration,
    /// The longest that Python has run for a request and then gone on, in milliseconds.
    pub longest_turn: AtomicU64,
    /// Whether restarts go on however many fail.
    pub never_gives_up: AtomicBool,
    pub state: Mutex<State>,
    /// Requests queue for this, and its holder waits for a place.
    pub door: tokio::sync::Mutex<()>,
    /// The requests that have no place yet.
    pub waiting: AtomicUsize,
    /// A place may have come free.
    pub vacancy: Notify,
    /// A request has found no place.
    pub demand: Notify,
    /// Why there will be no more workers.
    pub stopped: watch::Sender<Option<String>>,
}

pub(crate) struct State {
    pub workers: Vec<Worker>,
    pub requests: u64,
    pub deaths: usize,
    /// Whether a request has reached the engine or its end, and so taken the memory that one does.
    pub has_run_hooks: bool,
}

pub(crate) enum Worker {
    Up(Link),
    Restarting { since: Instant, failing: bool },
}

pub(crate) struct Link {
    pub process_id: u32,
    /// Holds at most a few frames for each request in `requests`.
    pub outbox: mpsc::UnboundedSender<Frame>,
    /// A request keeps its place until the worker is done with it, even if its caller has gone.
    pub requests: HashMap<u64, Guest>,
    /// Whose turn it is.
    pub running: Option<u64>,
    /// Since when the next move has been the worker's.
    pub busy_since: Option<Instant>,
    /// Whether it has begun any request.
    pub has_worked: bool,
}

/// A request in a worker.
pub(crate) struct Guest {
    pub events: mpsc::UnboundedSender<Event>,
    pub since: Instant,
    /// How often it has called the engine.
    pub calls: usize,
    /// Whether it shares the worker with no other.
    pub is_alone: bool,
}

/// What a request had to do with the loss of its place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blame {
    /// It hung, or the worker died in its turn and held no other.
    Certain,
    /// The worker died in its turn, but a thread of another request may have caused that.
    Likely,
    /// The worker died while it was waiting.
    Unlikely,
    /// Another request is stuck in the worker.
    None,
}

pub(crate) enum Event {
    Call { call: u64, body: Vec<u8> },
    Done { outcome: Completion, body: Vec<u8> },
    Lost(Loss),
}

/// The worker will not answer the request.
pub(crate) struct Loss {
    pub cause: String,
    pub blame: Blame,
}

impl Pool {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A turn of this length is unlike any that has ended.
    pub fn unusual_turn(&self) -> Duration {
        2 * Duration::from_millis(self.longest_turn.load(Relaxed))
    }

    /// How long a request may keep a worker from others before they are given another. It is longer
    /// for a model that is slow by nature, whose copies would only slow each other.
    pub fn stuck_after(&self) -> Duration {
        let deadline = self.launch.settings.deadline.unwrap_or(Duration::MAX);
        let is_shared = self.launch.width(&self.backing) > 1;
        let least = deadline / STUCK_AFTER_PART;
        let least = if is_shared { least.min(SHARED_STUCK_AFTER) } else { least };
        self.unusual_turn().clamp(least, deadline / 2)
    }

    /// No memory is set aside for a stand-in, so it gets only what nothing else has taken.
    pub fn room_for_stand_in(&self) -> Result<(), String> {
        // Loading takes more memory than a model keeps.
        let needed = 2 * self.worker_bytes;
        let free = engine::free_memory();
        let lack = if self.state().workers.len() >= self.most_workers + MOST_STAND_INS {
            format!("{MOST_STAND_INS} have been added already")
        } else if !self.launch.may_load_again.load(Relaxed) {
            "another could not load the model beside them".into()
        } else if needed > free {
            format!("another needs {}, of which {} is free", Bytes(needed), Bytes(free))
        } else {
            return Ok(());
        };
        Err(format!("each is stuck on one request, and {lack}"))
    }

    pub fn stop(&self, cause: String) {
        self.stopped.send_modify(|stopped| {
            stopped.get_or_insert(cause);
        });
    }

    pub async fn until_stopped(&self) -> String {
        let mut stopped = self.stopped.subscribe();
        let cause = stopped.wait_for(Option::is_some).await.map(|cause| cause.clone());
        cause.ok().flatten().unwrap_or_default()
    }
}

impl Worker {
    pub fn link(&mut self) -> Option<&mut Link> {
        match self {
            Self::Up(link) => Some(link),
            Self::Restarting { .. } => None,
        }
    }
}

impl Link {
    /// Whether one request has kept others out for `patience`: by running Python, or by calling the
    /// engine over and over.
    pub fn is_stuck(&self, patience: Duration) -> bool {
        let loops = |it: &Guest| it.is_alone && it.calls > 1 && it.since.elapsed() >= patience;
        self.busy_since.is_some_and(|since| since.elapsed() >= patience)
            || self.requests.values().any(loops)
    }

    /// A worker that has died ignores it, and its supervisor tells the requests.
    pub fn send(&mut self, frame: Frame) {
        self.busy_since.get_or_insert_with(Instant::now);
        drop(self.outbox.send(frame));
    }
}
