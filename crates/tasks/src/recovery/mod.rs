//! Outliving the engine: what to resend and whom to suspect, and when to start another.

mod ledger;
#[cfg(test)]
mod simulation;
mod supervisor;
mod transcript;

pub use ledger::{Key, Ledger, Listening};
pub use supervisor::{Health, Signal, supervise};
