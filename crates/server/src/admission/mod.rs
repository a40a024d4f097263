//! Who gets in: every request needs bytes from the budget and a slot from the queue.

mod queue;
mod traffic;
mod uploads;

pub use queue::Slot;
pub use traffic::{Places, Traffic};
pub use uploads::Uploads;
