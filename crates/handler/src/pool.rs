//! The workers of one model, and which request sits in which.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::{Notify, mpsc, watch};

use crate::frame::{Completion, Frame};
use crate::launch::{Backing, Launch};

pub(crate) struct Pool {
    pub launch: Launch,
    pub backing: Backing,
    pub most_workers: usize,
    pub state: Mutex<State>,
    /// Requests queue for this, and its holder waits for a place.
    pub door: tokio::sync::Mutex<()>,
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
    pub requests: HashMap<u64, mpsc::UnboundedSender<Event>>,
    /// Whose turn it is.
    pub running: Option<u64>,
    /// Since when the next move has been the worker's.
    pub busy_since: Option<Instant>,
}

pub(crate) enum Event {
    Call {
        call: u64,
        body: Vec<u8>,
    },
    Done {
        outcome: Completion,
        body: Vec<u8>,
    },
    /// The worker died, and `is_to_blame` if it did so in this request's turn.
    Lost {
        cause: String,
        is_to_blame: bool,
    },
}

impl Pool {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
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
    /// A worker that has died ignores it, and its supervisor tells the requests.
    pub fn send(&mut self, frame: Frame) {
        self.busy_since.get_or_insert_with(Instant::now);
        drop(self.outbox.send(frame));
    }
}
