//! Permits for the bytes that requests hold: bodies, their parsed form, and answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A lease up to this size may use the share of the budget that larger ones must leave free.
const SMALL_LEASE: usize = 256 << 10;

pub struct Budget {
    total: usize,
    used: AtomicUsize,
}

/// Bytes of the budget, given back on drop.
pub struct Lease {
    budget: Arc<Budget>,
    bytes: usize,
}

/// Nobody waits for bytes: two half-read bodies could wait for each other.
#[derive(Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Other requests hold them.
    Now,
    Always {
        needed: usize,
        available: usize,
    },
}

impl Budget {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, used: AtomicUsize::new(0) })
    }

    /// The most that one lease can hold.
    fn largest_lease(&self) -> usize {
        self.total - self.total / 8
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        Lease { budget: Arc::clone(self), bytes: 0 }
    }
}

impl Lease {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Shortage> {
        let Budget { total, used } = &*self.budget;
        let needed = self.bytes.saturating_add(bytes);
        let available = if needed <= SMALL_LEASE { *total } else { self.budget.largest_lease() };
        if needed > available {
            return Err(Shortage::Always { needed, available });
        }
        let take = |used: usize| Some(used + bytes).filter(|&used| used <= available);
        used.fetch_update(Relaxed, Relaxed, take).map_err(|_| Shortage::Now)?;
        self.bytes = needed;
        Ok(())
    }

    /// Accounts for bytes that exist already. An overdraft keeps others out until it is repaid.
    pub fn settle(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_sub(std::mem::replace(&mut self.bytes, bytes), Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.settle(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_leases_leave_room_for_small_ones() {
        let budget = Budget::new(8 * MIB);
        let mut large = budget.lease();
        let too_much = Shortage::Always { needed: 8 * MIB, available: 7 * MIB };
        assert_eq!(large.grow(8 * MIB), Err(too_much));
        assert_eq!(large.grow(7 * MIB), Ok(()));
        assert_eq!(budget.lease().grow(MIB), Err(Shortage::Now));
        assert_eq!(budget.lease().grow(1000), Ok(()));
        drop(large);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn an_overdraft_keeps_others_out() {
        let budget = Budget::new(MIB);
        let mut answer = budget.lease();
        answer.settle(2 * MIB);
        assert_eq!(budget.lease().grow(1), Err(Shortage::Now));
        answer.settle(10);
        assert_eq!(budget.lease().grow(1), Ok(()));
    }
}
