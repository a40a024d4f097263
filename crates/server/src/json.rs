//! Parses JSON, having first found out what it will cost.

use serde_json::Value;

use crate::admission::Lease;
use crate::error::{ApiError, Kind};

/// Larger bodies take long enough to hold up a health check.
const INLINE_BYTES: usize = 64 << 10;

pub fn parse_under(lease: &mut Lease, text: &[u8]) -> Result<Value, ApiError> {
    off_thread_if_long(text.len(), || {
        lease.grow(tasks::parsing_cost(text))?;
        tasks::python_json::from_slice(text).map_err(|error| {
            let problem = format!("Failed to parse the request body as JSON: {error}");
            ApiError::new(Kind::Malformed, problem)
        })
    })
}

/// Runs work on `bytes` of text, first handing other requests to another thread if it is long.
pub fn off_thread_if_long<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes <= INLINE_BYTES { work() } else { tokio::task::block_in_place(work) }
}
