//! Which adapter each of the engine's slots holds.
//!
//! A job keeps its adapter's slot locked for reading until it ends. An adapter that has no slot
//! takes an idle one, or else waits to write the one that was asked for least recently. That lock is
//! fair, so later jobs for the old adapter wait their turn, and nobody starves.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ir::Slot;
use sched::Loaded;
use tokio::sync::{Notify, OwnedRwLockWriteGuard, RwLock};

use super::lora::{Lora, Occupant, Release, SlotLease};
use super::tracker::Tracker;

pub struct Slots {
    /// Each slot's lock, and when it was last asked for.
    slots: Vec<(Arc<RwLock<()>>, AtomicU64)>,
    clock: AtomicU64,
    released: Arc<Notify>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        let slots = (0..count).map(|_| Default::default()).collect();
        Self { slots, clock: AtomicU64::new(1), released: Arc::default() }
    }

    /// Waits until a slot holds `lora`, and has the engine load it there if need be.
    pub async fn lease(&self, lora: &Arc<Lora>, tracker: &Tracker) -> SlotLease {
        let _turn = lora.turn.lock().await;
        let own = |slot| {
            let occupant = tracker.occupant(Slot(slot as u8));
            occupant.filter(|it| Arc::ptr_eq(&it.lora, lora) && it.failure.get().is_none())
        };
        let lease = |occupant, _lock| SlotLease {
            occupant,
            _lock,
            _release: Release(Arc::clone(&self.released)),
        };
        if let Some(slot) = (0..self.slots.len()).find(|&slot| own(slot).is_some()) {
            let lock = self.ask_for(slot).read_owned().await;
            // Another adapter may have been waiting for the slot.
            if let Some(occupant) = own(slot) {
                return lease(occupant, lock);
            }
        }
        let (slot, lock) = self.vacate(tracker).await;
        let loaded = Loaded { slot: Slot(slot as u8), number: self.clock.fetch_add(1, Relaxed) };
        let occupant =
            Arc::new(Occupant { loaded, lora: Arc::clone(lora), failure: OnceLock::new() });
        tracker.occupy(Arc::clone(&occupant));
        lease(occupant, lock.downgrade())
    }

    /// Waits for a slot that no job is using.
    async fn vacate(&self, tracker: &Tracker) -> (usize, OwnedRwLockWriteGuard<()>) {
        let is_pinned = |slot: usize| {
            tracker.occupant(Slot(slot as u8)).is_some_and(|it| it.lora.is_pinned.load(Relaxed))
        };
        let mut order: Vec<_> = (0..self.slots.len()).collect();
        if !order.iter().all(|&slot| is_pinned(slot)) {
            order.retain(|&slot| !is_pinned(slot));
        }
        order.sort_by_cached_key(|&slot| self.slots[slot].1.load(Relaxed));
        let idle = async {
            loop {
                let released = self.released.notified();
                let take = |&slot: &usize| {
                    Some((slot, Arc::clone(&self.slots[slot].0).try_write_owned().ok()?))
                };
                match order.iter().find_map(take) {
                    Some(taken) => return taken,
                    None => released.await,
                }
            }
        };
        let (slot, lock) = tokio::select! {
            biased;
            taken = idle => taken,
            lock = async { self.ask_for(order[0]).write_owned().await } => (order[0], lock),
        };
        self.ask_for(slot);
        (slot, lock)
    }

    fn ask_for(&self, slot: usize) -> Arc<RwLock<()>> {
        let (lock, asked) = &self.slots[slot];
        asked.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        Arc::clone(lock)
    }
}
