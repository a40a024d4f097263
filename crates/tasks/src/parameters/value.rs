//! EncoderTask parameters' values from JSON, with the words and the schema for what is expected.

use std::collections::BTreeMap;

use engine::{EarlyStopping, FrequencyPenalty};
use serde_json::{Map, Value, json};
use store::python_json;

use crate::error::Error;
use crate::input::{Grammar, LongInput};

pub trait FromJson: Sized {
    /// Completes "must be …".
    const EXPECTED: &str;
    /// The JSON schema of the values that are taken.
    fn schema() -> Value;
    fn from_json(value: &Value) -> Option<Self>;
}

/// Reads the value of the parameter `name`, where null is unset. Every task reads its own with this.
pub fn read<T: FromJson>(name: &str, value: &Value) -> Result<Option<T>, Error> {
    let refusal =
        || Error::invalid(format!("`{name}` must be {}. Given: {}", T::EXPECTED, excerpt(value)));
    match value {
        Value::Null => Ok(None),
        _ => T::from_json(value)
            .filter(|_| python_json::is_finite(value))
            .map(Some)
            .ok_or_else(refusal),
    }
}

/// The entries of an object, of which null has none.
pub fn object(name: &str, value: Option<Value>) -> Result<Map<String, Value>, Error> {
    match value {
        None | Some(Value::Null) => Ok(Map::new()),
        Some(Value::Object(entries)) => Ok(entries),
        Some(other) => {
            Err(Error::invalid(format!("`{name}` must be an object. Given: {}", excerpt(&other))))
        }
    }
}

/// Describes a value without quoting it, since errors are logged and it may be a prompt.
pub fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => python_json::word(value).unwrap_or("a number"),
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

/// The known name that an unknown one was probably meant to be.
pub fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |known| (strsim::jaro_winkler(shorten(name), known), known);
    let best = known.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
    Some(best.filter(|&(likeness, _)| likeness > 0.8)?.1)
}

/// The start of a value, to quote in a message.
pub fn excerpt(value: &Value) -> String {
    const BYTES: usize = 60;
    let mut start = [0; BYTES];
    let mut rest = &mut start[..];
    let whole = python_json::to_writer(&mut rest, value).is_ok();
    let written = BYTES - rest.len();
    let text = start[..written].utf8_chunks().next().map_or("", |chunk| chunk.valid());
    if whole { text.into() } else { format!("{text}...") }
}

/// The start of a name, to quote in a message.
pub fn shorten(name: &str) -> &str {
    &name[..name.floor_char_boundary(40)]
}

/// Python clients often compute a length, and send `50.0`.
fn whole<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let number = value.as_number()?;
    let rounded = || number.as_f64().filter(|float| float.fract() == 0.0).map(|f| f as i128);
    T::try_from(number.as_i128().or_else(rounded)?).ok()
}

macro_rules! from_json {
    ($($kind:ty: $expected:literal, $schema:expr, $read:expr;)*) => {$(
        impl FromJson for $kind {
            const EXPECTED: &str = $expected;

            fn schema() -> Value {
                $schema
            }

            fn from_json(value: &Value) -> Option<Self> {
                let read: fn(&Value) -> Option<Self> = $read;
                read(value)
            }
        }
    )*};
}

from_json! {
    bool: "true or false", typed("boolean"), |value| value.as_bool().or_else(|| Some(whole::<u8>(value)? != 0));
    usize: "a whole number, zero or more", json!({"type": "integer", "minimum": 0}), whole;
    u64: "a whole number from 0 to 2^64 - 1", usize::schema(), whole;
    i64: "a whole number below 2^63", typed("integer"), whole;
    u32: "a token id", usize::schema(), whole;
    f64: "a number", typed("number"), |value| value.as_f64().filter(|_| python_json::is_finite(value));
    f32: "a number below 3e38", typed("number"), |value| value.as_f64().map(|f| f as f32).filter(|f| f.is_finite());
    String: "a string", typed("string"), |value| value.as_str().map(String::from);
    Vec<String>: "a string or a list of strings", one_or_list_of(String::schema()), one_or_list;
    Vec<u32>: "a token id or a list of them", one_or_list_of(u32::schema()), one_or_list;
    Vec<Vec<u32>>: "a list of lists of token ids", list_of(<Vec<u32>>::schema()), list;
    (usize, usize): "[start, end]",
        json!({"type": "array", "items": usize::schema(), "minItems": 2, "maxItems": 2}), pair;
    (usize, f32): "[start index, decay factor]", weighted(usize::schema()), pair;
    (Vec<u32>, f32): "[token ids, bias]", weighted(<Vec<u32>>::schema()), pair;
    Vec<(Vec<u32>, f32)>: "a list of [token ids, bias]", list_of(<(Vec<u32>, f32)>::schema()), list;
    BTreeMap<u32, f32>: "an object from token ids to numbers below 3e38",
        json!({"type": "object", "propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": typed("number")}),
        biases;
    Map<String, Value>: "an object of up to 1024 bytes", typed("object"), small_object;
    FrequencyPenalty: "a number", typed("number"), |value| f32::from_json(value).map(FrequencyPenalty::Share);
    EarlyStopping: r#"true, false or "never""#, json!({"enum": [true, false, "never"]}), early_stopping;
    LongInput: r#""auto", "refuse", "truncate" or "chunk""#,
        json!({"enum": ["auto", "refuse", "truncate", "chunk"]}), |value| value.as_str()?.parse().ok();
    Grammar: r#"{"type": "json", "value": SCHEMA} or {"type": "regex", "value": PATTERN}"#,
        json!({"type": "object", "required": ["type"], "properties": {
            "type": {"enum": ["json", "json_object", "json_schema", "regex"]},
            "value": {"type": ["object", "string"]},
            "json_schema": typed("object"),
        }}),
        grammar;
}

pub fn typed(name: &str) -> Value {
    json!({"type": name})
}

pub fn list_of(item: Value) -> Value {
    json!({"type": "array", "items": item})
}

pub fn one_or_list_of(item: Value) -> Value {
    json!({"anyOf": [item, list_of(item.clone())]})
}

fn weighted(first: Value) -> Value {
    json!({"type": "array", "prefixItems": [first, typed("number")], "minItems": 2, "maxItems": 2})
}

fn list<T: FromJson>(value: &Value) -> Option<Vec<T>> {
    value.as_array()?.iter().map(T::from_json).collect()
}

fn one_or_list<T: FromJson>(value: &Value) -> Option<Vec<T>> {
    list(value).or_else(|| Some(vec![T::from_json(value)?]))
}

fn pair<A: FromJson, B: FromJson>(value: &Value) -> Option<(A, B)> {
    let [first, second] = &value.as_array()?[..] else { return None };
    Some((A::from_json(first)?, B::from_json(second)?))
}

fn biases(value: &Value) -> Option<BTreeMap<u32, f32>> {
    let entries = value.as_object()?.iter();
    entries.map(|(token, bias)| Some((token.parse().ok()?, f32::from_json(bias)?))).collect()
}

fn small_object(value: &Value) -> Option<Map<String, Value>> {
    serde_json::to_writer(&mut [0; 1024][..], value).ok()?;
    value.as_object().cloned()
}

fn early_stopping(value: &Value) -> Option<EarlyStopping> {
    if value == "never" {
        return Some(EarlyStopping::Never);
    }
    Some(if bool::from_json(value)? { EarlyStopping::Eager } else { EarlyStopping::Heuristic })
}

fn grammar(value: &Value) -> Option<Grammar> {
    let inner = value.get("value").or_else(|| value.get("json_schema")).filter(|v| !v.is_null());
    let schema = match (value["type"].as_str()?, inner) {
        ("regex", Some(pattern)) => return String::from_json(pattern).map(Grammar::Regex),
        ("json" | "json_object", None) => &json!({"type": "object"}),
        ("json" | "json_object", Some(schema)) => schema,
        ("json_schema", Some(named)) => named.get("schema")?,
        _ => return None,
    };
    let strict = value["strict"] == true || inner.is_some_and(|it| it["strict"] == true);
    json_grammar(schema, strict)
}

/// A schema may come as an object or as the text of one.
pub(super) fn json_grammar(schema: &Value, strict: bool) -> Option<Grammar> {
    let schema = match schema {
        Value::String(text) => serde_json::from_str(text).ok()?,
        _ => schema.clone(),
    };
    schema.is_object().then_some(Grammar::Json { schema, strict })
}
