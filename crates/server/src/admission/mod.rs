//! Who gets in: every request needs bytes from the budget and a slot from the queue.

mod budget;
mod queue;
mod uploads;

pub use budget::{Budget, Lease, Shortage};
pub use queue::{Full, Queue, Slot};
pub use uploads::Uploads;
