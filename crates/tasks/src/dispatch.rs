//! Sends jobs to the engine, no more than it can hold, and routes its events back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use engine::{Blueprint, Command, Engine, Event, Job, JobId, Load, Report};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use crate::error::{Error, ErrorKind};
use crate::workers::acquire;

/// Bulk jobs that may wait in the engine: enough to keep it fed, and few to be stuck behind.
const BULK_BACKLOG: usize = 16;

/// Requests of many jobs share a part of the engine, so that there is always room for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Single,
    Bulk,
}

pub struct Dispatch {
    engine: Engine,
    board: Arc<Board>,
    next_id: AtomicU64,
    jobs: Arc<Semaphore>,
    bulk: Arc<Semaphore>,
    bulk_size: usize,
    backlog: Arc<Semaphore>,
}

/// What the engine's thread and the requests share.
struct Board {
    routes: Mutex<HashMap<JobId, Route>>,
    load: Mutex<Load>,
    /// Why the engine stopped, once it has.
    stopped: watch::Sender<Option<String>>,
}

/// A job that the engine holds. Its permits are here so that a slow reader cannot keep them.
struct Route {
    /// Bounded by the job's length.
    events: mpsc::UnboundedSender<Event>,
    backlog: Option<OwnedSemaphorePermit>,
    _bulk: Option<OwnedSemaphorePermit>,
    _place: OwnedSemaphorePermit,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Dispatch {
    pub fn start(
        blueprint: &Blueprint,
        checkpoint: &store::Checkpoint,
        mut on_step: impl FnMut(&Load, Duration) + Send + 'static,
    ) -> Result<Self, engine::Error> {
        let bounds = &blueprint.plan.bounds;
        let board = Arc::new(Board {
            routes: Mutex::default(),
            load: Mutex::new(Load { pages: bounds.capacity.pages, ..Load::default() }),
            stopped: watch::Sender::new(None),
        });
        let listener = board.clone();
        let engine = Engine::start(blueprint, checkpoint, move |reports: &[Report]| {
            listener.deliver(reports, &mut on_step);
        })?;
        let bulk_size = (bounds.running_jobs * 3 / 4).min(bounds.jobs / 2).max(1);
        Ok(Self {
            engine,
            board,
            next_id: AtomicU64::new(0),
            jobs: Arc::new(Semaphore::new(bounds.jobs)),
            bulk: Arc::new(Semaphore::new(bulk_size)),
            bulk_size,
            backlog: Arc::new(Semaphore::new(BULK_BACKLOG)),
        })
    }

    /// How many of its inputs a list should have in progress to keep the bulk lane full.
    pub fn window(&self) -> usize {
        2 * self.bulk_size
    }

    pub fn load(&self) -> Load {
        *lock(&self.board.load)
    }

    pub fn stopped(&self) -> watch::Receiver<Option<String>> {
        self.board.stopped.subscribe()
    }

    /// Waits for a place in the engine, and only then builds the job.
    pub async fn submit(&self, lane: Lane, job: impl FnOnce() -> Job) -> Result<Ticket<'_>, Error> {
        let (bulk, backlog) = match lane {
            Lane::Single => (None, None),
            Lane::Bulk => (Some(acquire(&self.bulk).await), Some(acquire(&self.backlog).await)),
        };
        let place = acquire(&self.jobs).await;
        let id = JobId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let (sender, events) = mpsc::unbounded_channel();
        {
            let mut routes = lock(&self.board.routes);
            if self.board.stopped.borrow().is_some() {
                return Err(self.board.lost());
            }
            routes.insert(id, Route { events: sender, backlog, _bulk: bulk, _place: place });
        }
        self.engine.send(Command::Submit(id, Box::new(job())));
        Ok(Ticket { dispatch: self, id, events })
    }
}

impl Board {
    fn deliver(&self, reports: &[Report], on_step: &mut impl FnMut(&Load, Duration)) {
        let mut routes = lock(&self.routes);
        for report in reports {
            match report {
                Report::Job(id, event) => {
                    let Some(route) = routes.get_mut(id) else { continue };
                    // This fails only while the ticket is being dropped.
                    let _ = route.events.send(*event);
                    route.backlog = None;
                    if event.is_final() {
                        routes.remove(id);
                    }
                }
                Report::Step { load, took } => {
                    *lock(&self.load) = *load;
                    on_step(load, *took);
                }
                Report::Stopped(cause) => {
                    self.stopped.send_replace(Some(cause.clone()));
                    routes.clear();
                }
            }
        }
    }

    fn lost(&self) -> Error {
        let cause = self.stopped.borrow().clone().unwrap_or_default();
        Error::new(ErrorKind::Unavailable, format!("the engine has stopped: {cause}"))
    }
}

/// A submitted job. Dropping it cancels the job.
pub struct Ticket<'a> {
    dispatch: &'a Dispatch,
    id: JobId,
    events: mpsc::UnboundedReceiver<Event>,
}

impl Ticket<'_> {
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.events.recv().await.ok_or_else(|| self.dispatch.board.lost())
    }

    pub fn send_mask(&self, mask: Vec<u32>) {
        self.dispatch.engine.send(Command::Mask(self.id, mask));
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let route = lock(&self.dispatch.board.routes).remove(&self.id);
        // The place is freed after the command is sent, so no job can overtake the cancellation.
        if route.is_some() {
            self.dispatch.engine.send(Command::Cancel(self.id));
        }
    }
}
