//! Sends jobs to the engine, no more than it can hold, and gives each its events.

use std::sync::Arc;
use std::time::Duration;

use engine::{Blueprint, Engine, Event, Job, Launch};
use futures::stream::{self, BoxStream, StreamExt};
use store::Repository;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::board::{Board, OnStep, Route};
use crate::error::{Error, ErrorKind};
use crate::recovery::{Health, Key, Listening, supervise};
use crate::workers::acquire;

/// Bulk jobs that may wait in the engine: enough to keep it fed, and few to be stuck behind.
const BULK_BACKLOG: usize = 16;
/// A reading is over in one step, and often short, so it takes more of them to fill the next.
const READING_BACKLOG: usize = 64;
/// A request of this many jobs or fewer is not bulk work.
pub const FEW_JOBS: usize = 4;

/// Requests of many jobs share a part of the engine, so that there is always room for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Single,
    Bulk,
}

/// Where the engine runs.
#[derive(Clone, Copy, Debug)]
pub enum Isolation {
    /// If it fails, the service stops.
    Thread,
    /// In a child, which is replaced if it dies or hangs. The program must answer
    /// [`engine::CHILD_COMMAND`].
    Process { step_timeout: Option<Duration> },
    /// Nowhere. All else starts as ever, so that `check` makes the very decisions of `serve`.
    Rehearsal,
}

pub struct Dispatch {
    pub board: Arc<Board>,
    jobs: Arc<Semaphore>,
    bulk: Arc<Semaphore>,
    backlog: Arc<Semaphore>,
    /// The input tokens for which a job counts once in the backlog.
    backlog_tokens: usize,
    window: usize,
    /// For the inputs of lists, and apart from those for records, since a record may hold a list.
    pub inputs: Window,
    pub records: Window,
}

/// Bounds the items of bulk work that are in progress, over all requests. Each request asks for
/// one turn at a time, so a long one takes turns with a short one.
pub struct Window {
    turns: Arc<Semaphore>,
    /// Enough to keep the bulk lane full.
    size: usize,
}

impl Window {
    fn new(size: usize) -> Self {
        Self { turns: Arc::new(Semaphore::new(size)), size }
    }

    pub async fn turn(&self) -> OwnedSemaphorePermit {
        acquire(&self.turns).await
    }

    /// Turns for `count` items, each of this many jobs. Items of none never wait.
    pub fn turns(&self, count: usize, jobs: usize) -> BoxStream<'static, OwnedSemaphorePermit> {
        let (turns, jobs) = (Arc::clone(&self.turns), jobs.min(self.size));
        stream::iter(0..count).then(move |_| acquire_many(turns.clone(), jobs)).boxed()
    }
}

pub async fn acquire_many(semaphore: Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    semaphore.acquire_many_owned(count as u32).await.expect("no semaphore is ever closed")
}

impl Dispatch {
    /// Blocks while the weights download and load.
    pub fn start(
        repository: &Repository,
        blueprint: &Blueprint,
        isolation: Isolation,
        on_step: OnStep,
    ) -> Result<Self, engine::Error> {
        let (bounds, checkpoint) = (&blueprint.plan.bounds, repository.checkpoint()?);
        if let Some(fault) = engine::audit(repository, &blueprint.model).into_iter().next() {
            return Err(fault.into());
        }
        let (supervisor, signals) = std::sync::mpsc::channel();
        let board = Board::new(bounds.capacity.pages, on_step, supervisor);
        let (engine, launch) = match isolation {
            Isolation::Thread => (Engine::start(blueprint, &checkpoint, board.listener())?, None),
            Isolation::Rehearsal => (Engine::rehearse(*bounds, board.listener())?, None),
            Isolation::Process { step_timeout } => {
                let launch = Launch::new(repository.config(), blueprint, checkpoint, step_timeout);
                (Engine::spawn(&launch, board.listener())?, Some(launch))
            }
        };
        board.install(engine);
        let bulk = (bounds.running_jobs * 3 / 4).min(bounds.jobs / 2).max(1);
        let backlog = if blueprint.model.reads() { READING_BACKLOG } else { BULK_BACKLOG };
        let dispatch = Self {
            board: Arc::clone(&board),
            jobs: Arc::new(Semaphore::new(bounds.jobs)),
            bulk: Arc::new(Semaphore::new(bulk)),
            backlog: Arc::new(Semaphore::new(backlog)),
            backlog_tokens: (4 * bounds.prefill_tokens).div_ceil(backlog),
            window: 2 * bulk,
            inputs: Window::new(bulk + bulk.min(BULK_BACKLOG)),
            records: Window::new(bulk + bulk.min(BULK_BACKLOG)),
        };
        let thread = std::thread::Builder::new().name("supervisor".into());
        thread.spawn(move || supervise(&board, launch, &signals)).map_err(engine::Error::Spawn)?;
        Ok(dispatch)
    }

    /// How many of its items one request may have in progress or finished out of turn.
    pub fn window(&self) -> usize {
        self.window
    }

    /// Waits for a place in the engine, and only then builds the job.
    pub async fn submit(
        &self,
        lane: Lane,
        input_tokens: usize,
        listening: Listening,
        job: impl FnOnce() -> Job,
    ) -> Result<Ticket<'_>, Error> {
        let (mut _bulk, mut backlog) = (None, None);
        if lane == Lane::Bulk {
            let weight = input_tokens.div_ceil(self.backlog_tokens).clamp(1, BULK_BACKLOG / 2);
            _bulk = Some(acquire(&self.bulk).await);
            backlog = Some(acquire_many(self.backlog.clone(), weight).await);
        }
        let place = acquire(&self.jobs).await;
        let (sender, events) = mpsc::unbounded_channel();
        let route = Route { events: sender, backlog, _bulk, place };
        let key = self.board.add(job(), listening, route).ok_or_else(|| self.lost())?;
        Ok(Ticket { dispatch: self, key, events })
    }

    fn lost(&self) -> Error {
        let cause = match &*self.board.health().borrow() {
            Health::Stopped(cause) => format!(": {cause}"),
            _ => String::new(),
        };
        Error::new(ErrorKind::Unavailable, format!("the engine has stopped{cause}"))
    }
}

impl Drop for Dispatch {
    fn drop(&mut self) {
        self.board.close("the service is gone".into());
    }
}

/// A submitted job. Dropping it cancels the job.
pub struct Ticket<'a> {
    dispatch: &'a Dispatch,
    key: Key,
    events: mpsc::UnboundedReceiver<Event>,
}

impl Ticket<'_> {
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.events.recv().await.ok_or_else(|| self.dispatch.lost())
    }

    pub fn send_mask(&self, mask: Vec<u32>) {
        self.dispatch.board.mask(self.key, mask);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.dispatch.board.cancel(self.key);
    }
}
