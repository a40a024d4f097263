//! Parses JSON, having first found out what it will cost.

use serde_json::Value;

use crate::admission::Lease;
use crate::error::{ApiError, Kind};

/// A value in a list that has just doubled, with its key's entry and the allocator's share.
const VALUE_BYTES: usize = 2 * size_of::<Value>() + 48;
/// The least that a list or an object allocates.
const CONTAINER_BYTES: usize = 4 * size_of::<Value>();
/// Larger bodies take long enough to hold up a health check.
const INLINE_BYTES: usize = 64 << 10;

/// An upper bound on the memory that parsing takes. `[0,0,0…]` grows nearly a hundredfold.
pub fn cost(text: &[u8]) -> usize {
    let mut structure = VALUE_BYTES;
    // The parser unescapes each string in a scratch buffer.
    let mut scratch = 0;
    let mut bytes = text.iter().enumerate();
    while let Some((start, byte)) = bytes.next() {
        match byte {
            b',' | b':' => structure += VALUE_BYTES,
            b'[' | b'{' => structure += CONTAINER_BYTES,
            b'"' => {
                let mut escaped = false;
                while let Some((at, byte)) = bytes.next().filter(|(_, byte)| **byte != b'"') {
                    if *byte == b'\\' {
                        escaped = true;
                        bytes.next();
                    }
                    scratch = scratch.max(if escaped { at - start } else { 0 });
                }
            }
            _ => {}
        }
    }
    text.len() + structure + scratch
}

pub fn parse_under(lease: &mut Lease, text: &[u8]) -> Result<Value, ApiError> {
    off_thread_if_long(text.len(), || {
        lease.grow(cost(text))?;
        serde_json::from_slice(text).map_err(|error| {
            let problem = format!("Failed to parse the request body as JSON: {error}");
            ApiError::new(Kind::Malformed, problem)
        })
    })
}

/// Runs work on `bytes` of text, first handing other requests to another thread if it is long.
pub fn off_thread_if_long<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes <= INLINE_BYTES { work() } else { tokio::task::block_in_place(work) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_costs_far_more_than_text() {
        let numbers = format!("[{}0]", "0,".repeat(999));
        assert!(cost(numbers.as_bytes()) > 2000 * size_of::<Value>());
        let text = format!("\"{numbers}\"");
        assert!(cost(text.as_bytes()) < text.len() + 2 * VALUE_BYTES);
    }

    #[test]
    fn an_escaped_quote_does_not_end_a_string() {
        let text = format!(r#""\"{}""#, ",".repeat(1000));
        assert!((2000..2000 + 2 * VALUE_BYTES).contains(&cost(text.as_bytes())));
    }
}
