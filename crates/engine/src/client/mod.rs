//! The front's side of the engine: submit a [`Job`], and read its [`Event`]s.
//!
//! The client sends no more jobs than the engine can hold. If the engine dies, it starts another
//! and resends every unfinished job, so that an owner sees each event exactly once.

mod ledger;
mod lora;
#[cfg(test)]
mod simulation;
mod slots;
mod supervisor;
mod tracker;
mod transcript;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sched::Bounds;
use store::Repository;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

pub use self::ledger::Delivery;
use self::ledger::Key;
pub use self::lora::Lora;
use self::lora::Occupant;
use self::slots::Slots;
use self::supervisor::supervise;
use self::tracker::{Health, OnStep, Subscriber, Tracker};
use crate::{Blueprint, Engine, Error, Event, Failure, Job, Launch, Load, audit};

/// Bulk jobs that may wait in the engine: enough to keep it fed, and few to be stuck behind.
pub const BULK_BACKLOG: usize = 16;
/// An encoder task's job is over in one step, and often short, so it takes more of them to fill the next.
const ENCODER_BACKLOG: usize = 64;

/// Requests of many jobs share a part of the engine, so that there is always room for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Interactive,
    Bulk,
}

/// Where the engine runs.
#[derive(Clone, Copy, Debug)]
pub enum Isolation {
    /// On a thread. If it fails, there is no other.
    Thread,
    /// In a child, which is replaced if it dies or hangs. The program must answer
    /// [`crate::CHILD_COMMAND`].
    Process { step_timeout: Option<Duration> },
    /// On a thread and without weights. All else starts as usual, so that `check` makes the very decisions of `serve`.
    Rehearsal,
}

/// The engine has stopped for good, for this reason.
#[derive(Debug)]
pub struct Stopped(pub String);

/// Dropping it stops the engine.
pub struct Client {
    tracker: Arc<Tracker>,
    bounds: Bounds,
    /// The places in the engine for any job, and those that are kept for short ones.
    jobs: Arc<Semaphore>,
    reserve: Arc<Semaphore>,
    bulk: Arc<Semaphore>,
    backlog: Arc<Semaphore>,
    /// The input tokens for which a job counts once in the backlog.
    backlog_tokens: usize,
    float_weight: usize,
    slots: Slots,
    /// How many bulk jobs the engine may hold at once.
    pub bulk_jobs: usize,
}

/// Waits for `count` permits, in order of arrival.
pub async fn acquire(semaphore: &Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    Arc::clone(semaphore)
        .acquire_many_owned(count as u32)
        .await
        .expect("no semaphore is ever closed")
}

impl Client {
    /// Blocks while the weights download and load.
    pub fn start(
        repository: &Repository,
        blueprint: &Blueprint,
        isolation: Isolation,
        on_step: OnStep,
    ) -> Result<Self, Error> {
        let (bounds, checkpoint) = (&blueprint.plan.bounds, repository.checkpoint()?);
        let of_draft = blueprint.draft.iter().flat_map(|it| audit(&it.repository, &it.model));
        if let Some(fault) = audit(repository, &blueprint.model).into_iter().chain(of_draft).next()
        {
            return Err(fault.into());
        }
        let (supervisor, signals) = std::sync::mpsc::channel();
        let tracker = Tracker::new(bounds.capacity.pages, on_step, supervisor);
        let (engine, launch) = match isolation {
            Isolation::Thread => (Engine::start(blueprint, &checkpoint, tracker.listener())?, None),
            Isolation::Rehearsal => (Engine::rehearse(*bounds, tracker.listener())?, None),
            Isolation::Process { step_timeout } => {
                let launch = Launch::new(repository.config(), blueprint, checkpoint, step_timeout)?;
                (Engine::spawn(&launch, tracker.listener())?, Some(launch))
            }
        };
        tracker.install(engine);
        let reserved = bounds.running_jobs - bounds.long_jobs;
        let bulk = (bounds.long_jobs * 3 / 4).min((bounds.jobs - reserved) / 2).max(1);
        let backlog =
            if blueprint.model.is_encoder_task() { ENCODER_BACKLOG } else { BULK_BACKLOG };
        let client = Self {
            tracker: Arc::clone(&tracker),
            bounds: *bounds,
            jobs: Arc::new(Semaphore::new(bounds.jobs - reserved)),
            reserve: Arc::new(Semaphore::new(reserved)),
            bulk: Arc::new(Semaphore::new(bulk)),
            backlog: Arc::new(Semaphore::new(backlog)),
            backlog_tokens: (4 * bounds.prefill_tokens).div_ceil(backlog),
            float_weight: (bounds.jobs - reserved).div_ceil(bounds.float_jobs()),
            slots: Slots::new(blueprint.slots.map_or(0, |slots| slots.count)),
            bulk_jobs: bulk,
        };
        let thread = std::thread::Builder::new().name("supervisor".into());
        // Among several models, the span says whose engine has died.
        let span = tracing::Span::current();
        let supervising = move || span.in_scope(|| supervise(&tracker, launch, &signals));
        thread.spawn(supervising).map_err(Error::Spawn)?;
        Ok(client)
    }

    /// Has the engine load an adapter before its first job, if a slot is idle.
    pub async fn preload(&self, lora: &Arc<Lora>) {
        let _ = tokio::time::timeout(Duration::ZERO, self.slots.lease(lora, &self.tracker)).await;
    }

    /// Waits for the adapter's slot and a place in the engine, and only then builds the job, unless its input is short.
    pub async fn submit(
        &self,
        priority: Priority,
        input_tokens: usize,
        delivery: Delivery,
        lora: Option<&Arc<Lora>>,
        job: impl FnOnce() -> Job,
    ) -> Result<Ticket<'_>, Stopped> {
        let slot = match lora {
            Some(lora) => Some(self.slots.lease(lora, &self.tracker).await),
            None => None,
        };
        let occupant = slot.as_ref().map(|slot| Arc::clone(&slot.occupant));
        let (mut _bulk, mut backlog) = (None, None);
        if priority == Priority::Bulk {
            let weight = input_tokens.div_ceil(self.backlog_tokens).clamp(1, BULK_BACKLOG / 2);
            _bulk = Some(acquire(&self.bulk, 1).await);
            backlog = Some(acquire(&self.backlog, weight).await);
        }
        let (place, mut job) = if self.bounds.capacity.float_width > 0 {
            // A job with floats takes the places of many, so that the engine holds few of them.
            let job = job();
            let weight = if job.floats.is_empty() { 1 } else { self.float_weight };
            (acquire(&self.jobs, weight).await, job)
        } else if input_tokens <= self.bounds.short_rows {
            let job = job();
            let place = tokio::select! {
                biased;
                place = acquire(&self.jobs, 1) => place,
                place = acquire(&self.reserve, 1), if self.bounds.is_short(&job) => place,
            };
            (place, job)
        } else {
            (acquire(&self.jobs, 1).await, job())
        };
        job.bulk = priority == Priority::Bulk;
        job.scope.adapter = occupant.as_ref().map(|occupant| occupant.loaded);
        let (sender, events) = mpsc::unbounded_channel();
        let subscriber = Subscriber { events: sender, backlog, _bulk, _slot: slot, place };
        let key = self.tracker.add(job, delivery, subscriber).ok_or_else(|| self.lost())?;
        Ok(Ticket { client: self, key, events, occupant })
    }

    /// The queue and the cache, as of the engine's latest step.
    pub fn load(&self) -> Load {
        self.tracker.load()
    }

    /// How often the engine has died.
    pub fn deaths(&self) -> usize {
        self.tracker.deaths()
    }

    /// The [anonymous](crate::os::anonymous_bytes) memory of the engine's process, if it has its own.
    pub fn anonymous_bytes(&self) -> Option<usize> {
        self.tracker.process_id().and_then(crate::os::anonymous_bytes)
    }

    /// Why a caller who can wait for `patience` should go elsewhere, if so.
    pub fn outage(&self, patience: Duration) -> Option<String> {
        match &*self.tracker.health().borrow() {
            Health::Restarting { failing: true, .. } => {
                Some("the engine keeps failing to restart; the log says why".into())
            }
            Health::Restarting { since, .. } if since.elapsed() > patience => {
                Some(format!("the engine has been restarting for over {patience:?}"))
            }
            Health::Up | Health::Restarting { .. } => None,
            Health::Stopped(_) => Some("the engine has stopped".into()),
        }
    }

    /// Has restarts go on, however many fail.
    pub fn never_give_up(&self) {
        self.tracker.never_gives_up.store(true, Relaxed);
    }

    /// Waits until the engine stops for good, and gives the cause.
    pub async fn stopped(&self) -> String {
        let _ = self.tracker.health().wait_for(|health| matches!(health, Health::Stopped(_))).await;
        self.lost().0
    }

    /// Stops the engine. A child process is gone when this returns.
    pub fn stop(&self) {
        self.tracker.close("it was shut down".into());
    }

    fn lost(&self) -> Stopped {
        match &*self.tracker.health().borrow() {
            Health::Stopped(cause) => Stopped(cause.clone()),
            _ => Stopped("it dropped the job".into()),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.tracker.close("the service is gone".into());
    }
}

/// A submitted job. Dropping it cancels the job.
pub struct Ticket<'a> {
    client: &'a Client,
    key: Key,
    events: mpsc::UnboundedReceiver<Event>,
    occupant: Option<Arc<Occupant>>,
}

impl Ticket<'_> {
    pub async fn next(&mut self) -> Result<Event, Stopped> {
        let event = self.events.recv().await.ok_or_else(|| self.client.lost())?;
        let is_lost = self.occupant.as_ref().is_some_and(|it| it.failure.get().is_some());
        Ok(if is_lost { Event::Failed(Failure::AdapterLost) } else { event })
    }

    pub fn send_mask(&self, mask: Vec<u32>) {
        self.client.tracker.mask(self.key, mask);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.client.tracker.cancel(self.key);
    }
}
