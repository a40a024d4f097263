//! Who gets in: every request needs bytes from the budget and a slot from the queue.

mod queue;
mod uploads;

pub use queue::{Full, Queue, Slot};
pub use tasks::{Budget, Lease, Shortage};
pub use uploads::Uploads;
