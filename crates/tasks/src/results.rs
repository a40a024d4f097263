//! Reads an answer's JSON back, for formats that have only rows and cells.

use serde_json::{Map, Value};

/// The objects of an answer, out of however many lists hold them.
pub fn results(answer: &Value) -> Vec<&Map<String, Value>> {
    match answer {
        Value::Array(items) => items.iter().flat_map(results).collect(),
        _ => answer.as_object().into_iter().collect(),
    }
}

/// The text that a result is about: the words that a score is for, a chat's last message, or
/// its first value.
pub fn result_text(result: &Map<String, Value>) -> String {
    if let Some(choice) = result.get("choices").map(|choices| &choices[0]) {
        return cell(choice.get("text").unwrap_or(&choice["message"]["content"]));
    }
    let label = result.get("labels").and_then(|labels| labels.get(0));
    let scored = ["answer", "sequence", "word"].iter().find_map(|&key| result.get(key));
    if let Some(text) = label.or(scored).filter(|_| result.len() > 2) {
        return cell(text);
    }
    let first = result.values().next().unwrap_or(&Value::Null);
    let last_message = first.as_array().and_then(|messages| messages.last()?.get("content"));
    cell(last_message.unwrap_or(first))
}

/// Text as it is, and anything else as JSON.
pub fn cell(value: &Value) -> String {
    value.as_str().map_or_else(|| store::python_json::to_string(value), str::to_owned)
}
