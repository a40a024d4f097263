//! The whole contract between the engine and a device.

use crate::{Picked, Step};

/// The device is in an unknown state, and its process must end.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);

/// A program with its weights loaded and its cache in place.
///
/// A row's results must not depend on the other rows of its step, on how its prompt was sliced,
/// or on the number of threads.
pub trait Backend {
    /// Runs a step that is within the [`crate::Capacity`] this was built for, allocating nothing.
    fn run(&mut self, step: &Step) -> Result<(), Fault>;

    /// The result of `step.picks[index]` of the latest step.
    fn picked(&self, index: usize) -> Picked<'_>;
}
