//! The pieces that the document's JSON schemas are made of.

use serde_json::{Value, json};

/// The name of the body of `/invocations`, whose shape depends on what is served.
pub const ANY_REQUEST: &str = "AnyRequest";

pub fn named(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

pub fn object(required: &[&str], properties: impl Into<Value>) -> Value {
    json!({"type": "object", "required": required, "properties": properties.into()})
}

/// Describes a key that has no default: one that is required, or a part of an answer.
pub fn about(mut schema: Value, description: &str) -> Value {
    schema["description"] = description.into();
    schema
}

pub fn with_example(mut schema: Value, example: Value) -> Value {
    schema["examples"] = json!([example]);
    schema
}
