//! The ways to write a call's arguments. Each has a reader, which gives them out as JSON, and a
//! grammar for a tool's schema.

pub mod gemma;
pub mod json;
pub mod tags;

/// Templates print some values as Python does, and models learn that.
fn from_python(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}
