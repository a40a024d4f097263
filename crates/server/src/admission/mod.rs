//! Who gets in: every request needs bytes from the budget and a slot from the queue.

mod queue;
mod uploads;

pub use queue::{Queue, Slot};
pub use uploads::Uploads;
