//! An adapter as the client knows it, and its stay in one of the engine's slots.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use sched::Loaded;
use tokio::sync::{Mutex, Notify, OwnedRwLockReadGuard};

use crate::{Command, Fitted};

/// One version of an adapter.
pub struct Lora {
    fitted: Fitted,
    /// Whether it keeps its slot while any other could be taken.
    pub is_pinned: AtomicBool,
    /// Held while one of its jobs looks for a slot, so that it never takes two.
    pub(super) turn: Mutex<()>,
    /// Whatever keeps its files in place.
    _files: Box<dyn Send + Sync>,
}

impl Lora {
    pub fn new(fitted: Fitted, files: impl Send + Sync + 'static) -> Arc<Self> {
        let is_pinned = AtomicBool::new(false);
        Arc::new(Self { fitted, is_pinned, turn: Mutex::default(), _files: Box::new(files) })
    }
}

/// An adapter's stay in a slot.
pub struct Occupant {
    pub loaded: Loaded,
    pub lora: Arc<Lora>,
    /// Set if the engine could not load it. The engine says so before it runs any of its jobs.
    pub failure: OnceLock<()>,
}

impl Occupant {
    pub fn command(&self) -> Command {
        Command::Adapt(self.loaded, Box::new(self.lora.fitted.clone()))
    }
}

/// Keeps an adapter in its slot.
pub struct SlotLease {
    pub occupant: Arc<Occupant>,
    // Dropped in this order, so that whoever is woken finds the slot free.
    pub _lock: OwnedRwLockReadGuard<()>,
    pub _release: Release,
}

pub struct Release(pub Arc<Notify>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.notify_waiters();
    }
}
