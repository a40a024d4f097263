//! vLLM's names for a grammar: `guided_KIND`, and `structured_outputs` with `KIND` as a key.

use serde_json::{Value, json};

use crate::error::Error;
use crate::input::Grammar;
use crate::parameters::value::{FromJson, excerpt, json_grammar, shorten};

pub fn is_guided(name: &str) -> bool {
    name == "structured_outputs" || name.starts_with("guided_")
}

/// The grammar that such a parameter asks for, if any.
pub fn read(name: &str, value: &Value) -> Result<Option<Grammar>, Error> {
    let Value::Object(kinds) = value else { return read_kind(name, value) };
    if name != "structured_outputs" {
        return read_kind(name, value);
    }
    let mut grammar = None;
    for (kind, value) in kinds {
        if let Some(found) = read_kind(&format!("{name}.{}", shorten(kind)), value)?
            && grammar.replace(found).is_some()
        {
            return Err(Error::invalid("`structured_outputs` must hold only one grammar"));
        }
    }
    Ok(grammar)
}

fn read_kind(name: &str, value: &Value) -> Result<Option<Grammar>, Error> {
    if value.is_null() || value == false {
        return Ok(None);
    }
    let (grammar, expected) =
        match name.trim_start_matches("guided_").trim_start_matches("structured_outputs.") {
            "json" => (json_grammar(value, false), "a JSON schema"),
            "json_object" => (
                json_grammar(&json!({"type": "object"}), false).filter(|_| value == true),
                "true or false",
            ),
            "regex" => (String::from_json(value).map(Grammar::Regex), "a string"),
            "choice" => (one_of(value), "a list of one string or more"),
            "structured_outputs" => (None, "an object"),
            // They only choose the library that vLLM uses.
            "decoding_backend" | "disable_fallback" => return Ok(None),
            _ => {
                let name = &name[..name.floor_char_boundary(60)];
                return Err(Error::invalid(format!("`{name}` is not supported"))
                    .fix("Use a JSON schema, a regex or a list of choices."));
            }
        };
    let refusal =
        || Error::invalid(format!("`{name}` must be {expected}. Given: {}", excerpt(value)));
    grammar.map(Some).ok_or_else(refusal)
}

fn one_of(choices: &Value) -> Option<Grammar> {
    let escape =
        |character: char| match character.is_ascii_punctuation() || character.is_ascii_control() {
            true => format!(r"\x{:02X}", u32::from(character)),
            false => character.into(),
        };
    let choices = choices.as_array().filter(|choices| !choices.is_empty())?.iter();
    let literals = choices.map(|choice| Some(choice.as_str()?.chars().map(escape).collect()));
    Some(Grammar::Regex(literals.collect::<Option<Vec<String>>>()?.join("|")))
}
