//! The shapes of bodies and answers. The types of parameters come from their own readers.

use serde_json::{Map, Value, json};
use tasks::Parameters;

use crate::openai::{RENAMED, SAME_NAME};

pub fn named(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

pub fn list(item: Value) -> Value {
    json!({"type": "array", "items": item})
}

fn of(kind: &str) -> Value {
    json!({"type": kind})
}

fn object(required: &[&str], properties: impl Into<Value>) -> Value {
    json!({"type": "object", "required": required, "properties": properties.into()})
}

pub fn all() -> Value {
    let (text, integer, messages) = (of("string"), of("integer"), list(named("Message")));
    let input = json!({"anyOf": [text, messages]});
    let parameters = Parameters::NAMES.iter().map(|&name| (name.to_owned(), parameter(name)));
    let part = object(&["type", "text"], json!({"type": {"const": "text"}, "text": text}));
    let tokens = list(named("Token"));
    json!({
        "GenerateRequest": object(&["inputs"], json!({
            "inputs": {"anyOf": [text, messages, list(input)], "examples": ["Name a colour."]},
            "parameters": named("Parameters"),
            "stream": of("boolean"),
        })),
        "Parameters": object(&[], Map::from_iter(parameters)),
        "Message": object(&["role", "content"], json!({
            "role": {"type": "string", "examples": ["user"]},
            "content": {"anyOf": [text, list(part)]},
        })),
        "ChatRequest": openai("messages", json!({"messages": messages, "logprobs": of("boolean")})),
        "CompletionRequest": openai("prompt", json!({
            "prompt": {"anyOf": [text, list(of("string")), list(of("integer")), list(list(of("integer")))]},
            "logprobs": integer,
            "echo": of("boolean"),
        })),
        "EmbeddingRequest": object(&["input"], json!({
            "input": {"anyOf": [text, list(of("string"))]},
            "encoding_format": {"enum": ["float", "base64"]},
            "dimensions": integer,
            "model": text,
        })),
        "Generated": object(&[], json!({
            "generated_text": {"anyOf": [text, list(of("object"))]},
            "details": named("Details"),
            "confidence_score": of("number"),
        })),
        "Details": object(&["finish_reason", "generated_tokens", "prefill", "tokens"], json!({
            "finish_reason": {"enum": ["length", "eos_token", "stop_sequence"]},
            "generated_tokens": integer,
            "seed": {"type": ["integer", "null"]},
            "prefill": tokens,
            "tokens": tokens,
            "best_of_sequences": list(named("Details")),
            "top_tokens": list(tokens.clone()),
        })),
        "Token": object(&["id", "text", "logprob"], json!({
            "id": integer,
            "text": text,
            "logprob": {"type": ["number", "null"]},
            "special": of("boolean"),
        })),
        "TextToken": object(&["id", "text", "start", "stop"], json!({
            "id": integer, "text": text, "start": integer, "stop": integer,
        })),
        "Error": object(&[], json!({
            "code": integer, "type": text, "message": text, "error": text, "error_type": text,
        })),
    })
}

fn openai(required: &str, mut properties: Value) -> Value {
    let same = SAME_NAME.iter().map(|&name| (name, name));
    for (theirs, ours) in RENAMED.iter().copied().chain(same) {
        properties[theirs] = parameter(ours);
    }
    properties["model"] = of("string");
    properties["stream"] = of("boolean");
    properties["stream_options"] = object(&[], json!({"include_usage": of("boolean")}));
    object(&[required], properties)
}

/// The schemas whose example a parameter takes, so that none can be forgotten or go stale.
fn parameter(name: &str) -> Value {
    let (id, number) = (json!({"type": "integer", "minimum": 0}), of("number"));
    let pair = |first| json!({"type": "array", "prefixItems": [first, number], "minItems": 2, "maxItems": 2});
    let grammar = json!({
        "type": {"enum": ["json", "json_object", "json_schema", "regex"]},
        "value": {"type": ["object", "string"]},
        "json_schema": of("object"),
    });
    let biases = json!({"type": "object", "propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": number});
    // Within a group, the first that fits is the widest.
    let groups = [
        vec![(json!(true), of("boolean")), (json!(0.5), number.clone()), (json!(2), id.clone())],
        vec![
            (json!("text"), of("string")),
            (json!("never"), json!({"const": "never"})),
            (json!("refuse"), json!({"enum": ["refuse", "truncate", "chunk"]})),
        ],
        vec![
            (json!(["text"]), list(of("string"))),
            (json!([[1, 2]]), list(list(id.clone()))),
            (json!([1, 2, 3]), list(id.clone())),
            (json!([1, 0.5]), pair(id.clone())),
            (json!([[[1], 0.5]]), list(pair(list(id.clone())))),
        ],
        vec![
            (json!({"any": true}), of("object")),
            (json!({"1": 0.5}), biases),
            (json!({"type": "json"}), object(&["type"], grammar)),
        ],
    ];
    let takes = |(example, _): &(Value, Value)| Parameters::default().set(name, example).is_ok();
    let taken = groups.into_iter().filter_map(|group| Some(group.into_iter().find(takes)?.1));
    json!({"anyOf": Value::from_iter(taken.chain([of("null")]))})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_parameter_has_a_type() {
        for name in Parameters::NAMES {
            assert!(parameter(name)["anyOf"].as_array().unwrap().len() > 1, "{name}");
        }
        assert_eq!(parameter("temperature"), json!({"anyOf": [of("number"), of("null")]}));
    }
}
