//! Decodes and parses a body, having first leased what that will take.

use serde_json::Value;
use tasks::Leased;
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::error::{ApiError, Kind};
use crate::text::{self, Encoding};

/// Work on more bytes takes long enough to hold up a health check.
const INLINE_BYTES: usize = 64 << 10;

pub type Body = Leased<Vec<u8>>;

/// A body as UTF-8 without a byte-order mark.
pub fn decode(mut body: Body, declared: &'static Encoding) -> Result<Body, ApiError> {
    off_thread_if_long(body.len(), || {
        body.lease.grow(text::decoding_cost(&body.value, declared))?;
        body.try_map(|bytes| text::decode(bytes, declared)).map_err(|encoding| {
            ApiError::new(Kind::Malformed, format!("the body is not valid {}", encoding.name()))
        })
    })
}

/// The body's own bytes are given back once it is parsed.
pub fn parse(body: Body) -> Result<Leased<Value>, ApiError> {
    off_thread_if_long(body.len(), || {
        let mut lease = body.lease.sibling();
        lease.grow(tasks::parsing_cost(&body))?;
        let parsed = tasks::python_json::from_slice(&body).map_err(|error| {
            ApiError::new(
                Kind::Malformed,
                format!("Failed to parse the request body as JSON: {error}"),
            )
        });
        Ok(lease.hold(parsed?))
    })
}

/// Reads a parsed body into the request that is made of its parts.
pub fn read<T>(
    body: Leased<Value>,
    read: impl FnOnce(Value) -> Result<T, ApiError>,
) -> Result<Leased<T>, ApiError> {
    off_thread_if_long(body.lease.bytes(), || body.try_map(read))
}

/// Runs work on `bytes` of text, first handing other requests to another thread if it is long.
pub fn off_thread_if_long<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let has_threads =
        || Handle::try_current().is_ok_and(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread);
    if bytes > INLINE_BYTES && has_threads() { tokio::task::block_in_place(work) } else { work() }
}
