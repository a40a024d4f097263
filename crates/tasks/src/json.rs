//! Reading parameters' values from JSON, with words for what was expected.

use std::collections::BTreeMap;

use engine::{EarlyStopping, FrequencyPenalty};
use serde_json::{Map, Value, json};
use store::python_json;

use crate::request::{Grammar, LongInput};

pub trait FromJson: Sized {
    /// Completes "must be …".
    fn expected() -> String;
    fn from_json(value: &Value) -> Option<Self>;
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
    ($($kind:ty: $expected:literal, $read:expr;)*) => {$(
        impl FromJson for $kind {
            fn expected() -> String {
                $expected.into()
            }

            fn from_json(value: &Value) -> Option<Self> {
                let read: fn(&Value) -> Option<Self> = $read;
                read(value)
            }
        }
    )*};
}

from_json! {
    bool: "true or false", |value| value.as_bool().or_else(|| Some(whole::<u8>(value)? != 0));
    usize: "a whole number, zero or more", whole;
    u64: "a whole number from 0 to 2^64 - 1", whole;
    i64: "a whole number below 2^63", whole;
    u32: "a token id", whole;
    f64: "a number", |value| value.as_f64().filter(|_| python_json::is_finite(value));
    f32: "a number below 3e38", |value| value.as_f64().map(|f| f as f32).filter(|f| f.is_finite());
    String: "a string", |value| value.as_str().map(String::from);
    Vec<String>: "a string or a list of strings", one_or_list;
    Vec<u32>: "a token id or a list of them", one_or_list;
    Vec<Vec<u32>>: "a list of lists of token ids", list;
    (usize, f32): "[start index, decay factor]", pair;
    (Vec<u32>, f32): "[token ids, bias]", pair;
    Vec<(Vec<u32>, f32)>: "a list of [token ids, bias]", list;
    BTreeMap<u32, f32>: "an object from token ids to numbers below 3e38", biases;
    Map<String, Value>: "an object of up to 1024 bytes", small_object;
    FrequencyPenalty: "a number", |value| f32::from_json(value).map(FrequencyPenalty::Share);
    EarlyStopping: r#"true, false or "never""#, early_stopping;
    LongInput: r#""auto", "refuse", "truncate" or "chunk""#, |value| value.as_str()?.parse().ok();
    Grammar: r#"{"type": "json", "value": SCHEMA} or {"type": "regex", "value": PATTERN}"#, grammar;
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
pub fn json_grammar(schema: &Value, strict: bool) -> Option<Grammar> {
    let schema = match schema {
        Value::String(text) => serde_json::from_str(text).ok()?,
        _ => schema.clone(),
    };
    schema.is_object().then_some(Grammar::Json { schema, strict })
}
