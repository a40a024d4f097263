//! What JSON will cost to parse, found without parsing it.

use serde_json::Value;

/// A value in a list that has just doubled, with its key's entry and the allocator's share.
const VALUE_BYTES: usize = 2 * size_of::<Value>() + 48;
/// The least that a list or an object allocates.
const CONTAINER_BYTES: usize = 4 * size_of::<Value>();

/// An upper bound on the memory that parsing takes. `[0,0,0…]` grows nearly a hundredfold.
pub fn parsing_cost(text: &[u8]) -> usize {
    let mut structure = VALUE_BYTES;
    // The parser unescapes each string in a scratch buffer.
    let mut scratch = 0;
    // A text with `NaN` or `Infinity` is copied, with numbers in their places.
    let mut copy = 0;
    let mut bytes = text.iter().enumerate();
    while let Some((start, byte)) = bytes.next() {
        match byte {
            b',' | b':' => structure += VALUE_BYTES,
            b'[' | b'{' => structure += CONTAINER_BYTES,
            b'N' | b'I' => copy = text.len(),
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
    text.len() + structure + scratch + copy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_costs_far_more_than_text() {
        let numbers = format!("[{}0]", "0,".repeat(999));
        assert!(parsing_cost(numbers.as_bytes()) > 2000 * size_of::<Value>());
        let text = format!("\"{numbers}\"");
        assert!(parsing_cost(text.as_bytes()) < text.len() + 2 * VALUE_BYTES);
    }

    #[test]
    fn an_escaped_quote_does_not_end_a_string() {
        let text = format!(r#""\"{}""#, ",".repeat(1000));
        assert!((2000..2000 + 2 * VALUE_BYTES).contains(&parsing_cost(text.as_bytes())));
    }
}
