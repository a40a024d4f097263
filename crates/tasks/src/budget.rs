//! Permits for the bytes that requests hold: bodies, their parsed form, tokens and answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind};

/// A holder of up to this much may use a share of the budget that larger ones must leave free.
const SMALL_HOLDING: usize = 256 << 10;
/// Less freed memory than this is not worth a walk through the heap.
const WORTH_RELEASING: usize = 1 << 20;

tokio::task_local! {
    /// The holder of the request that the current task serves.
    static HOLDER: Arc<Holder>;
}

#[derive(Debug)]
pub struct Budget {
    total: AtomicUsize,
    used: AtomicUsize,
    /// The most that has been used at once, since [`Self::take_peak`].
    peak: AtomicUsize,
    /// Bytes given back since the allocator last returned its free pages, and so perhaps still resident.
    freed: AtomicUsize,
}

/// Bytes of the budget, given back on drop.
#[derive(Debug)]
pub struct Lease {
    holder: Arc<Holder>,
    bytes: usize,
}

/// A value together with the lease for its memory, so that neither can outlive the other.
#[derive(Debug)]
pub struct Leased<T> {
    pub value: T,
    pub lease: Lease,
}

impl<T> Leased<T> {
    /// For a value that is made of this one's parts, and so is no larger.
    pub fn try_map<U, E>(self, change: impl FnOnce(T) -> Result<U, E>) -> Result<Leased<U>, E> {
        Ok(Leased { value: change(self.value)?, lease: self.lease })
    }
}

impl<T> std::ops::Deref for Leased<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Leases that count together, since they are for one request.
#[derive(Debug)]
struct Holder {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

/// How many 32nds of the budget a holder must leave free. A large one always leaves more
/// than a small one ever does, so it is the one to fail.
#[derive(Clone, Copy)]
struct Spared {
    by_small: usize,
    by_large: usize,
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
        Arc::new(Self { total: total.into(), used: 0.into(), peak: 0.into(), freed: 0.into() })
    }

    pub fn limit_to(&self, total: usize) {
        self.total.store(total, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// The most that was leased at once since the last call, for tests to hold against the heap.
    pub fn take_peak(&self) -> usize {
        self.peak.swap(0, Relaxed)
    }

    /// An empty lease: for a new request, or within [`Lease::cover`] for that one.
    pub fn lease(self: &Arc<Self>) -> Lease {
        let new = |_| Arc::new(Holder { budget: Arc::clone(self), bytes: 0.into() });
        Lease { holder: HOLDER.try_with(Arc::clone).unwrap_or_else(new), bytes: 0 }
    }
}

impl Lease {
    /// An empty lease for the same request.
    pub fn sibling(&self) -> Self {
        Self { holder: Arc::clone(&self.holder), bytes: 0 }
    }

    /// Counts what `work` leases with this one. So a request that is too large is told so, and
    /// is not asked to wait for memory that it holds itself.
    pub fn cover<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        HOLDER.scope(Arc::clone(&self.holder), work)
    }

    pub fn hold<T>(self, value: T) -> Leased<T> {
        Leased { value, lease: self }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether this and its siblings hold over half of the budget.
    pub fn holds_most(&self) -> bool {
        self.holder.bytes.load(Relaxed) > self.holder.budget.total.load(Relaxed) / 2
    }

    /// Takes bytes for what a request brings. They must leave room for work that is under way.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Shortage> {
        self.take(bytes, Spared { by_small: 1, by_large: 4 })
    }

    /// Takes bytes for the results of work that is under way.
    pub fn extend(&mut self, bytes: usize) -> Result<(), Shortage> {
        self.take(bytes, Spared { by_small: 0, by_large: 2 })
    }

    fn take(&mut self, bytes: usize, spared: Spared) -> Result<(), Shortage> {
        let Budget { total, used, peak, freed } = &*self.holder.budget;
        let (total, needed) = (total.load(Relaxed), self.holder.bytes.load(Relaxed));
        let needed = needed.saturating_add(bytes);
        let spared = if needed > SMALL_HOLDING { spared.by_large } else { spared.by_small };
        let available = total - total / 32 * spared;
        if needed > available {
            return Err(Shortage::Always { needed, available });
        }
        let take = |used: usize| used.checked_add(bytes).filter(|&used| used <= available);
        let free =
            total - bytes - used.fetch_update(Relaxed, Relaxed, take).or(Err(Shortage::Now))?;
        self.holder.bytes.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        peak.fetch_max(total - free, Relaxed);
        if freed.load(Relaxed) > free.max(WORTH_RELEASING) {
            freed.store(0, Relaxed);
            engine::os::release_free_memory();
        }
        Ok(())
    }

    /// Accounts for bytes that exist already. An overdraft keeps others out until it is repaid.
    pub fn settle(&mut self, bytes: usize) {
        let (Holder { budget, bytes: held }, before) = (&*self.holder, self.bytes);
        for count in [&budget.used, held] {
            count.fetch_add(bytes.wrapping_sub(before), Relaxed);
        }
        budget.freed.fetch_add(before.saturating_sub(bytes), Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.settle(0);
    }
}

impl Shortage {
    /// The refusal of a body, where `Error::from` gives the refusal of an answer.
    pub fn of_body(self) -> Error {
        match self {
            Self::Now => Error::new(
                ErrorKind::Overloaded,
                "Model is overloaded: other requests hold the memory for bodies",
            )
            .fix("Retry later, or raise --edge-memory."),
            Self::Always { needed, available } => Error::new(
                ErrorKind::TooLarge,
                format!("the request needs {needed} bytes of memory, but may have {available}"),
            )
            .fix("Send fewer values or records at once, or raise --edge-memory."),
        }
    }
}

impl From<Shortage> for Error {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::Now => Self::new(
                ErrorKind::Overloaded,
                "Model is overloaded: other requests hold the memory for answers",
            )
            .fix("Retry later, or raise --edge-memory."),
            Shortage::Always { needed, available } => Self::new(
                ErrorKind::OverBudget,
                format!(
                    "the request needs over {needed} bytes of memory, but may have {available}"
                ),
            )
            .fix("Ask for fewer inputs, tokens or details at once, or raise --edge-memory."),
        }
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
    fn large_answers_leave_room_for_small_newcomers() {
        let budget = Budget::new(16 * MIB);
        let mut large = budget.lease();
        while large.extend(1 << 10).is_ok() {}
        assert_eq!(large.bytes(), 15 * MIB);
        assert_eq!(budget.lease().grow(SMALL_HOLDING), Ok(()));
    }

    #[test]
    fn newcomers_leave_room_for_work_under_way() {
        let budget = Budget::new(16 * MIB);
        let (mut running, mut newcomers) = (budget.lease(), budget.lease());
        newcomers.settle(15 * MIB + MIB / 2);
        assert_eq!(budget.lease().grow(1), Err(Shortage::Now));
        assert_eq!(running.extend(SMALL_HOLDING), Ok(()));
        assert_eq!(running.sibling().extend(1), Err(Shortage::Now), "siblings count together");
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
