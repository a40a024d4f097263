//! A plain float32 interpreter of programs: the twin of every fast kernel.
//!
//! It does one row at a time, in the most direct way, and allocates freely. Values are float32,
//! but long sums are float64, so that a comparison measures only the other side's rounding.

mod cache;
mod coarse;
mod distance;
mod interpreter;
mod math;
mod pick;
mod random;
mod recurrent;
mod sampling;

pub use coarse::CoarseWeights;
pub use distance::distance;
pub use interpreter::Interpreter;
pub use pick::{PickResult, pick};
pub use random::RandomWeights;
