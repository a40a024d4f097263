//! Who gets in: every request needs bytes from the budget and a slot from the queue.

mod budget;
mod queue;

pub use budget::{Budget, Lease, Shortage};
pub use queue::{Full, Queue, Slot};
