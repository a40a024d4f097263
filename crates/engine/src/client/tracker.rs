//! The ledger and the running engine under one lock, which requests, the engine's reports and the
//! supervisor share.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Engine, Event, Failure, Job, Load, Report};
use ir::Slot;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};

use super::ledger::{Delivery, Key, Ledger};
use super::lora::{Occupant, SlotLease};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    Restarting {
        since: Instant,
        /// Whether starts keep failing.
        failing: bool,
    },
    /// There will be no more engines, for this reason.
    Stopped(String),
}

/// What wakes the supervisor.
pub enum Signal {
    /// There is work to watch over.
    Work,
    Died(String),
    Close,
}

pub type OnStep = Box<dyn FnMut(&Load, Duration) + Send>;

pub struct Tracker {
    state: Mutex<State>,
    health: watch::Sender<Health>,
    supervisor: Sender<Signal>,
    /// Whether restarts go on however many fail.
    pub never_gives_up: AtomicBool,
}

struct State {
    ledger: Ledger<Subscriber>,
    engine: Option<Engine>,
    /// The places of cancelled jobs, kept until the engine next speaks. So jobs that come and go
    /// during a long step cannot pile up in front of it.
    vacated: Vec<OwnedSemaphorePermit>,
    /// What the slots hold, in this engine and in the next.
    occupants: BTreeMap<Slot, Arc<Occupant>>,
    load: Load,
    on_step: OnStep,
    deaths: usize,
    /// Whether the present engine has spoken of any job.
    has_worked: bool,
    /// Whether the supervisor is awake.
    is_watched: bool,
}

/// Where a job's events go. The job's permits are here so that a slow reader cannot keep them.
pub struct Subscriber {
    /// The job's length bounds this channel.
    pub events: mpsc::UnboundedSender<Event>,
    pub backlog: Option<OwnedSemaphorePermit>,
    pub _bulk: Option<OwnedSemaphorePermit>,
    pub _slot: Option<SlotLease>,
    pub place: OwnedSemaphorePermit,
}

impl Subscriber {
    fn tell(&mut self, event: Event) {
        // This fails only while the ticket is being dropped.
        let _ = self.events.send(event);
        self.backlog = None;
    }
}

impl Tracker {
    pub fn new(pages: usize, on_step: OnStep, supervisor: Sender<Signal>) -> Arc<Self> {
        let state = State {
            ledger: Ledger::new(),
            engine: None,
            vacated: Vec::new(),
            occupants: BTreeMap::new(),
            load: Load { pages, ..Load::default() },
            on_step,
            deaths: 0,
            has_worked: false,
            is_watched: true,
        };
        let health = watch::Sender::new(Health::Up);
        Arc::new(Self {
            state: Mutex::new(state),
            health,
            supervisor,
            never_gives_up: false.into(),
        })
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// False, and no change, once the tracker has closed.
    pub fn set_health(&self, health: Health) -> bool {
        self.health.send_if_modified(|now| {
            let is_open = !matches!(now, Health::Stopped(_));
            if is_open {
                *now = health;
            }
            is_open
        })
    }

    /// The ledger counts the jobs. The engine reports only after a step, by which time those of an
    /// encoder task have all ended.
    pub fn load(&self) -> Load {
        let state = self.lock();
        let running = state.ledger.running();
        Load { running, waiting: state.ledger.len() - running, ..state.load }
    }

    pub fn deaths(&self) -> usize {
        self.lock().deaths
    }

    pub fn process_id(&self) -> Option<u32> {
        self.lock().engine.as_ref()?.process_id()
    }

    /// `None` if the tracker has closed.
    pub fn add(&self, job: Job, delivery: Delivery, subscriber: Subscriber) -> Option<Key> {
        self.change(|state| {
            if matches!(*self.health.borrow(), Health::Stopped(_)) {
                return None;
            }
            if !std::mem::replace(&mut state.is_watched, true) {
                let _ = self.supervisor.send(Signal::Work);
            }
            Some(state.ledger.add(job, delivery, subscriber))
        })
    }

    pub fn occupant(&self, slot: Slot) -> Option<Arc<Occupant>> {
        self.lock().occupants.get(&slot).cloned()
    }

    /// Has the engine load an adapter, before any job that is added from now on.
    pub fn occupy(&self, occupant: Arc<Occupant>) {
        let mut state = self.lock();
        state.engine.iter().for_each(|engine| engine.send(occupant.command()));
        state.occupants.insert(occupant.loaded.slot, occupant);
    }

    pub fn mask(&self, key: Key, words: Vec<u32>) {
        self.change(|state| state.ledger.mask(key, words));
    }

    pub fn cancel(&self, key: Key) {
        self.change(|state| {
            let subscriber = state.ledger.cancel(key).filter(|_| state.engine.is_some());
            state.vacated.extend(subscriber.map(|subscriber| subscriber.place));
        });
    }

    /// The function that an engine gives its reports to.
    pub fn listener(self: &Arc<Self>) -> impl FnMut(&[Report]) + Send + use<> {
        let tracker = Arc::clone(self);
        move |reports| tracker.change(|state| tracker.deliver(state, reports))
    }

    fn deliver(&self, state: &mut State, reports: &[Report]) {
        state.vacated.clear();
        for report in reports {
            match report {
                Report::Job(id, event) => {
                    state.has_worked = true;
                    state.ledger.hear(*id, *event, Subscriber::tell);
                }
                Report::Step { load, took } => {
                    state.load = *load;
                    if load.decode_rows > 0 {
                        state.ledger.stepped();
                    }
                    (state.on_step)(load, *took);
                }
                Report::NotAdapted(loaded, cause) => {
                    tracing::error!("an adapter could not be loaded: {cause}");
                    let occupant = state.occupants.get(&loaded.slot);
                    occupant.filter(|it| it.loaded == *loaded).map(|it| it.failure.set(()));
                }
                Report::Stopped(cause) => drop(self.supervisor.send(Signal::Died(cause.clone()))),
            }
        }
    }

    /// Sends an engine that has just loaded all that has waited for it.
    pub fn install(&self, engine: Engine) {
        if let Some(id) = engine.process_id() {
            tracing::info!("the engine is process {id}");
        }
        self.change(|state| {
            if self.set_health(Health::Up) {
                state.occupants.values().for_each(|occupant| engine.send(occupant.command()));
                (state.engine, state.has_worked, state.is_watched) = (Some(engine), false, true);
                state.ledger.engine_ready();
            }
        });
    }

    /// Looks for a hang. False if there is nothing to watch until the next [`Signal::Work`].
    pub fn check(&self) -> bool {
        let state = &mut *self.lock();
        state.is_watched = state.ledger.len() + state.vacated.len() > 0;
        if let (true, Some(engine)) = (state.is_watched, &mut state.engine) {
            engine.check();
        }
        state.is_watched
    }

    /// Logs a death and takes the jobs back. Says whether that engine had got as far as any.
    pub fn on_death(&self, cause: &str) -> bool {
        let mut state = self.lock();
        (state.engine, state.deaths) = (None, state.deaths + 1);
        state.load = Load { pages: state.load.pages, ..Load::default() };
        state.vacated.clear();
        let mut failed = 0;
        for (mut subscriber, event) in state.ledger.engine_lost() {
            failed += usize::from(event == Event::Failed(Failure::EngineLost));
            subscriber.tell(event);
        }
        let (jobs, suspects) = (state.ledger.len(), state.ledger.suspects());
        let has_worked = state.has_worked;
        drop(state);
        tracing::error!("the engine died: {cause}; {jobs} unfinished jobs wait for the next");
        if failed > 0 {
            tracing::error!("a request kept bringing the engine down on its own, and is failed");
        }
        if suspects > 0 {
            tracing::warn!("{suspects} jobs were at several deaths, and will each be tried alone");
        }
        has_worked
    }

    /// Ends the engine and every job, for good. A child process is gone when this returns.
    pub fn close(&self, cause: String) {
        self.set_health(Health::Stopped(cause));
        let _ = self.supervisor.send(Signal::Close);
        let mut state = self.lock();
        state.ledger = Ledger::new();
        state.occupants.clear();
        state.vacated.clear();
        let engine = state.engine.take();
        drop(state);
        drop(engine);
    }

    /// Sends the commands that a change calls for, under the same lock and so in order.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.lock();
        let result = change(state);
        for command in state.ledger.commands() {
            if let Some(engine) = &state.engine {
                engine.send(command);
            }
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
