//! Writes a request's grammar in Lark, the language that llguidance compiles.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::schema_depth::schema_depth;
use crate::error::Error;
use crate::input::Grammar;

const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// The lexer takes memory by the square of a run of parts that may be empty.
const MAX_OPTIONAL_PARTS: usize = 2048;
const MAX_SCHEMA_DEPTH: usize = 1024;

/// What a model's tokens cannot spell as written.
pub struct Spelling {
    /// Whether every answer's first token begins with a space that decoding drops, as in T5.
    pub hidden_space: bool,
    /// The bytes that JSON needs and no token spells.
    pub lacks_for_json: String,
}

impl Spelling {
    pub fn lark(&self, grammar: Grammar) -> Result<String, Error> {
        let space = if self.hidden_space { r#"" " "# } else { "" };
        Ok(format!("start: {space}answer\n{}", self.define("answer", grammar)?))
    }

    /// The rules that make `name` match a grammar.
    fn define(&self, name: &str, grammar: Grammar) -> Result<String, Error> {
        Ok(match grammar {
            Grammar::Regex(pattern) => {
                check_size(&pattern)?;
                // The translation into a Lark literal would drop it in silence.
                if pattern.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
                    return Err(not_valid("the regex ends with a lone backslash"));
                }
                format!("{name}: /{}/\n", regex_to_lark(&pattern, "d"))
            }
            Grammar::Json { schema, strict } => {
                format!("{name}: %json {}\n", self.schema(schema, strict)?)
            }
            Grammar::Rules { mut lark, parts } => {
                for (number, part) in parts.into_iter().enumerate() {
                    lark += &self.define(&format!("part{number}"), part)?;
                }
                lark
            }
        })
    }

    fn schema(&self, mut schema: Value, strict: bool) -> Result<String, Error> {
        let text = schema.to_string();
        check_size(&text)?;
        let depth = schema_depth(&schema);
        if depth > MAX_SCHEMA_DEPTH {
            return Err(not_valid(format!(
                "through its references it may nest {depth} levels deep, and the limit is \
                 {MAX_SCHEMA_DEPTH}"
            ))
            .fix("Use fewer distinct `$ref`s."));
        }
        let has_objects = text.contains(r#""object""#) || text.contains(r#""properties""#);
        if has_objects && !self.lacks_for_json.is_empty() {
            return Err(not_valid(format!(
                "this model cannot write a JSON object, having no token for `{}`",
                self.lacks_for_json
            ))
            .fix("Use a regex, or a schema of strings, numbers and arrays."));
        }
        let Some(keywords) = schema.as_object_mut() else {
            return Err(not_valid("a JSON schema must be an object"));
        };
        // TGI's schemas often have only `properties`, which any string or number would satisfy.
        if keywords.contains_key("properties") {
            keywords.entry("type").or_insert("object".into());
        }
        // Left free, a small model can spend its whole length on white space.
        keywords.insert(
            "x-guidance".into(),
            json!({"whitespace_pattern": " ", "coerce_one_of": true, "lenient": !strict}),
        );
        Ok(schema.to_string())
    }
}

fn check_size(text: &str) -> Result<(), Error> {
    let (bytes, optional) =
        (text.len(), text.matches(['?', '*', '(']).count() + text.matches("{0").count());
    if bytes > MAX_GRAMMAR_BYTES {
        return Err(not_valid(format!(
            "it must have at most {MAX_GRAMMAR_BYTES} bytes. Given: {bytes}"
        )));
    }
    if optional > MAX_OPTIONAL_PARTS {
        return Err(not_valid(format!(
            "it must have at most {MAX_OPTIONAL_PARTS} of `?`, `*`, `(` and `{{0`. \
             Given: {optional}"
        )));
    }
    Ok(())
}

pub fn not_valid(cause: impl ToString) -> Error {
    Error::invalid(format!("grammar is not valid: {}", summary(&cause.to_string())))
        .logged_as("grammar is not valid")
}

/// llguidance's messages point into the grammar that we generated, and quote it at length.
pub fn summary(message: &str) -> String {
    if message.starts_with("NoExtensionBias") {
        return "no text that this model's tokens can spell satisfies it".into();
    }
    let is_quote = |line: &str| {
        line.split_once('|').is_some_and(|(n, _)| n.trim().chars().all(|c| c.is_ascii_digit()))
    };
    let located = message.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let lines = located.map_or(message, |(_, rest)| rest).lines().map(str::trim);
    let lines = lines.filter(|line| !is_quote(line) && line.contains(char::is_alphanumeric));
    let starts = lines.map(|line| &line[..line.floor_char_boundary(110)]);
    starts.take(3).collect::<Vec<_>>().join(" ")
}
