//! `tools` and `tool_choice`, in the shapes of OpenAI's chat, its Responses, and TGI.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use store::python_json;

use crate::error::{Error, ErrorKind};
use crate::parameters::value::{FromJson, excerpt, list_of, typed};

/// OpenAI's limit.
const MAX_TOOLS: usize = 128;
const MAX_TOOLS_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 128;
const EXAMPLE: &str =
    r#"Send [{"type": "function", "function": {"name": "NAME", "parameters": SCHEMA}}]."#;

/// The functions that a model is offered. Clones share them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tools(pub Arc<[Tool]>);

#[derive(Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    /// `{"type": "function", "function": {…}}`, as templates expect it.
    pub declaration: Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
    /// All tools are shown, and only these may be called.
    Among {
        names: Vec<String>,
        is_required: bool,
    },
}

/// Whether a tool's name may hold this character. No syntax ends a name with one of them.
pub fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

pub fn refusal(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::Tool, problem)
}

impl Tools {
    pub fn read(value: &Value) -> Result<Self, Error> {
        let items =
            value.as_array().ok_or_else(|| refusal("`tools` must be a list").fix(EXAMPLE))?;
        if items.len() > MAX_TOOLS {
            let count = items.len();
            return Err(refusal(format!(
                "`tools` must have at most {MAX_TOOLS} items. Given: {count}"
            ))
            .fix("Offer fewer."));
        }
        let mut counter = Counter(0);
        python_json::to_writer(&mut counter, value).expect("counting never fails");
        if let Counter(bytes @ MAX_TOOLS_BYTES..) = counter {
            return Err(refusal(format!(
                "`tools` must have under {MAX_TOOLS_BYTES} bytes of JSON. Given: {bytes}"
            ))
            .fix("Offer fewer, or shorten their descriptions."));
        }
        let mut names = HashSet::new();
        let read = |(index, item)| {
            let tool = Tool::read(item).and_then(|tool| match names.insert(tool.name.clone()) {
                true => Ok(tool),
                false => Err(format!("has the name of an earlier one, `{}`", tool.name)),
            });
            tool.map_err(|problem| refusal(format!("`tools[{index}]` {problem}")).fix(EXAMPLE))
        };
        items.iter().enumerate().map(read).collect::<Result<_, _>>().map(Self)
    }
}

struct Counter(usize);

impl std::io::Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Tool {
    fn read(item: &Value) -> Result<Self, String> {
        if !item["type"].is_null() && item["type"] != "function" {
            let kind = excerpt(&item["type"]);
            return Err(format!("has the type {kind}, and only functions are supported"));
        }
        // The Responses API has the function's keys beside `type`.
        let entries = item.get("function").unwrap_or(item).as_object().into_iter().flatten();
        let function: Map<_, _> = entries
            .filter(|(key, value)| *key != "type" && !value.is_null())
            // TGI takes either name.
            .map(|(key, value)| (if key == "arguments" { "parameters" } else { key }, value))
            .map(|(key, value)| (key.to_owned(), value.clone()))
            .collect();
        let function = Value::from(function);
        let is_name = |name: &&str| {
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_in_name)
        };
        let Some(name) = function["name"].as_str().filter(is_name).map(String::from) else {
            return Err(format!(
                "must have a `name` of 1 to {MAX_NAME_BYTES} letters, digits and `_-.:/`. Given: {}",
                excerpt(&function["name"])
            ));
        };
        let describes_object = |schema: &Value| {
            schema.is_object()
                && schema.get("type").is_none_or(|kind| kind == "object")
                && python_json::is_finite(schema)
        };
        let keys = [
            ("parameters", describes_object as fn(&Value) -> bool, "the JSON schema of an object"),
            ("description", Value::is_string, "a string"),
            ("strict", Value::is_boolean, "true or false"),
        ];
        for (key, is_valid, expected) in keys {
            if let Some(wrong) = function.get(key).filter(|value| !is_valid(value)) {
                return Err(format!("must have {expected} as `{key}`. Given: {}", excerpt(wrong)));
            }
        }
        let declaration = Value::from_iter([("type", "function".into()), ("function", function)]);
        Ok(Self { name, declaration })
    }

    /// The JSON schema of its arguments, or null.
    pub fn parameters(&self) -> &Value {
        &self.declaration["function"]["parameters"]
    }

    pub fn is_strict(&self) -> bool {
        self.declaration["function"]["strict"] == true
    }
}

impl FromJson for Tools {
    const EXPECTED: &str = "a list of functions";

    fn schema() -> Value {
        let function = json!({"type": "object", "required": ["name"], "properties": {
            "name": {"type": "string", "examples": ["get_weather"]},
            "description": typed("string"),
            "parameters": typed("object"),
            "strict": typed("boolean"),
        }});
        let nested = json!({"type": "object", "required": ["function"], "properties": {
            "type": {"const": "function"},
            "function": function,
        }});
        list_of(json!({"anyOf": [nested, function]}))
    }

    fn from_json(value: &Value) -> Option<Self> {
        Self::read(value).ok()
    }
}

impl FromJson for ToolChoice {
    const EXPECTED: &str =
        r#""auto", "none", "required" or {"type": "function", "function": {"name": NAME}}"#;

    fn schema() -> Value {
        json!({"type": ["string", "object"], "examples": ["auto"]})
    }

    fn from_json(value: &Value) -> Option<Self> {
        let name = |tool: &Value| String::from_json(&tool.get("function").unwrap_or(tool)["name"]);
        Some(match value.as_str() {
            Some("auto") => Self::Auto,
            Some("none") => Self::None,
            Some("required") => Self::Required,
            Some(name) => Self::Named(name.into()),
            None if value["type"] == "allowed_tools" => {
                let allowed = value.get("allowed_tools").unwrap_or(value);
                let tools = allowed["tools"].as_array().filter(|it| it.len() <= MAX_TOOLS)?;
                let mode =
                    allowed["mode"].as_str().filter(|it| ["auto", "required"].contains(it))?;
                let names = tools.iter().map(name).collect::<Option<_>>()?;
                Self::Among { names, is_required: mode == "required" }
            }
            None => Self::Named(name(value)?),
        })
    }
}
