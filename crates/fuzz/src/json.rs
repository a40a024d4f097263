//! JSON with Python's `NaN` and `Infinity`.

use serde_json::Value;
use store::python_json;

pub fn seeds() -> Vec<Vec<u8>> {
    let texts = [r#"{"a": NaN, "b": [Infinity,-Infinity, -1.5e3]}"#, r#"["\\", "\",NaN", null]"#];
    texts.map(Vec::from).into()
}

/// Plain JSON means what it always does, and whatever is read can be written and read again.
pub fn parse(input: &[u8]) -> bool {
    let read = python_json::from_slice::<Value>(input).ok();
    if let Ok(plain) = serde_json::from_slice(input) {
        assert_eq!(read, Some(plain));
    }
    let Some(value) = read else { return false };
    let written = python_json::to_string(&value);
    assert_eq!(python_json::from_slice::<Value>(written.as_bytes()).unwrap(), value);
    true
}
