//! A parameter's JSON schema, with the meaning and the default that its declaration gives.

use serde_json::{Value, json};

const DEFAULT: &str = "Default: ";

/// Adds `meaning` to `schema` as its description. It may end with `Default: VALUE.`, and a `VALUE`
/// that is JSON also becomes the schema's `default`. Without that, the parameter is unset.
pub fn described(mut schema: Value, meaning: &str) -> Value {
    let meaning = meaning.trim();
    let Some((_, default)) = meaning.split_once(DEFAULT) else {
        schema["description"] = format!("{meaning} {DEFAULT}unset.").into();
        return schema;
    };
    schema["description"] = meaning.into();
    if let Ok(value) = serde_json::from_str::<Value>(default.trim_end_matches('.')) {
        schema["default"] = value;
    }
    schema
}

pub(super) fn or_null(schema: Value) -> Value {
    json!({"anyOf": [schema, {"type": "null"}]})
}

/// If `is_of_files`, a model's files may replace the default, so the schema promises no value.
pub(super) fn of_generation(schema: Value, meaning: &str, is_of_files: bool) -> Value {
    let mut schema = described(or_null(schema), meaning);
    if is_of_files {
        let meaning = schema["description"].as_str().unwrap_or_default();
        schema["description"] =
            format!("{meaning} A model's files may change the toolkit's default.").into();
        schema.as_object_mut().map(|keys| keys.shift_remove("default"));
    }
    schema
}
