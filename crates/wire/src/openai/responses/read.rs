//! From a request for a response to the body of a chat.

use serde_json::{Map, Value, json};
use tasks::parameters::value::{excerpt, object};
use tasks::{Notices, python_json};

use crate::error::ApiError;

/// A response's name for a parameter, and a chat's.
const RENAMED: [(&str, &str); 3] = [
    ("max_output_tokens", "max_tokens"),
    ("text.format", "response_format"),
    ("reasoning.effort", "reasoning_effort"),
];
const STATEFUL: [&str; 4] = ["previous_response_id", "conversation", "prompt", "background"];
/// A chat's parameters whose results have no place in a response.
const PLACELESS: [&str; 3] = ["n", "logprobs", "top_logprobs"];
/// Above what OpenAI takes. A stream repeats it three times.
const MAX_METADATA_BYTES: usize = 16 << 10;
const STATELESS: &str = "Nothing is stored here, so send the whole conversation as `input`.";

pub struct Converted {
    pub chat: Value,
    /// The parameters that a response repeats, as members of a JSON object.
    pub echoed: String,
    pub notices: Notices,
}

pub fn with_own_names(problem: &str) -> String {
    let rename =
        |text: String, (own, chats)| text.replace(&format!("`{chats}`"), &format!("`{own}`"));
    RENAMED.into_iter().fold(problem.into(), rename)
}

pub fn convert(body: Value) -> Result<Converted, ApiError> {
    let Value::Object(mut body) = body else {
        return Err(ApiError::invalid("the body must be a JSON object"));
    };
    body.retain(|_, value| !value.is_null());
    for name in STATEFUL {
        if body.shift_remove(name).is_some_and(|value| value != false) {
            return Err(ApiError::invalid(format!("`{name}` needs stored state")).fix(STATELESS));
        }
    }
    if body.get("metadata").is_some_and(|it| tasks::cost::value(it) > MAX_METADATA_BYTES) {
        let problem = format!("`metadata` must take at most {MAX_METADATA_BYTES} bytes");
        return Err(ApiError::invalid(problem).fix("Shorten it."));
    }
    let echoed = echoed(&body);
    let mut notices = Notices::default();
    for name in PLACELESS {
        if body.shift_remove(name).is_some_and(|value| value != 0 && value != false) {
            notices.ignored(name, "a response has no place for it");
        }
    }
    // It asks for parts of what is stored, or of tools that are OpenAI's own, or for scores.
    let include = body.shift_remove("include").unwrap_or_default();
    if include.as_array().is_some_and(|it| it.contains(&"message.output_text.logprobs".into())) {
        notices.ignored("include", "scores come only from /v1/chat/completions");
    }
    match body.shift_remove("truncation") {
        Some(how) if how == "auto" => _ = body.entry("long_input").or_insert("truncate".into()),
        Some(how) if how != "disabled" => {
            return Err(ApiError::invalid(r#"`truncation` must be "auto" or "disabled""#));
        }
        _ => {}
    }
    if body.get("max_tool_calls").is_some_and(|most| most == 1) {
        body.shift_remove("max_tool_calls");
        body.insert("parallel_tool_calls".into(), false.into());
    }
    let mut text = object("text", body.shift_remove("text"))?;
    let mut reasoning = object("reasoning", body.shift_remove("reasoning"))?;
    let format = text.shift_remove("format").map(|format| match format["type"] == "json_schema" {
        true => Value::from_iter([("type", "json_schema".into()), ("json_schema", format)]),
        false => format,
    });
    let values = [body.shift_remove(RENAMED[0].0), format, reasoning.shift_remove("effort")];
    body.extend(RENAMED.iter().zip(values).filter_map(|(name, it)| Some((name.1.into(), it?))));
    if text.get("verbosity").is_some_and(|it| !it.is_null()) {
        notices.ignored("text.verbosity", "no chat template takes it");
    }
    let messages = messages(body.shift_remove("instructions"), body.shift_remove("input"))?;
    body.insert("messages".into(), messages.into());
    // Whatever the operator's default is.
    body.insert("n".into(), 1.into());
    Ok(Converted { chat: body.into(), echoed, notices })
}

fn echoed(body: &Map<String, Value>) -> String {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
        ("truncation", json!("disabled")),
    ];
    let member = |(key, default): &(&str, Value)| {
        format!("\"{key}\":{}", python_json::to_string(body.get(*key).unwrap_or(default)))
    };
    defaults.iter().map(member).collect::<Vec<_>>().join(",")
}

fn messages(instructions: Option<Value>, input: Option<Value>) -> Result<Vec<Value>, ApiError> {
    let items = match input {
        Some(Value::Array(items)) => items,
        Some(text @ Value::String(_)) => vec![message("user", text)],
        _ => {
            return Err(ApiError::invalid("`input` must be a string or a list of items")
                .fix(r#"Send {"input": "TEXT"}."#));
        }
    };
    let mut messages = match instructions {
        None => Vec::new(),
        Some(text @ Value::String(_)) => vec![message("system", text)],
        Some(_) => return Err(ApiError::invalid("`instructions` must be a string")),
    };
    for (index, item) in items.into_iter().enumerate() {
        add(&mut messages, item).map_err(|mut error| {
            error.problem = format!("`input[{index}]` {}", error.problem);
            error
        })?;
    }
    Ok(messages)
}

fn message(role: &str, content: Value) -> Value {
    Value::from_iter([("role", role.into()), ("content", content)])
}

fn add(messages: &mut Vec<Value>, mut item: Value) -> Result<(), ApiError> {
    if !item.is_object() {
        return Err(ApiError::invalid("must be an object"));
    }
    let kind = item["type"].take();
    match kind.as_str().unwrap_or("message") {
        "message" => {
            let content = text(item["content"].take())?;
            match (item["role"].as_str(), &mut messages[..]) {
                (Some("assistant"), _) => append(&mut assistant(messages)["content"], content),
                // Many templates take only one such message.
                (Some("system" | "developer"), [only]) if only["role"] == "system" => {
                    append(&mut only["content"], content)
                }
                (Some(role), _) => messages.push(message(role, content.into())),
                (None, _) => return Err(ApiError::invalid("must have a `role`")),
            }
        }
        "reasoning" => {
            let has_content = item["content"].get(0).is_some();
            let parts = item[if has_content { "content" } else { "summary" }].take();
            append(&mut assistant(messages)["reasoning"], text(parts)?);
        }
        "function_call" => {
            let function = Value::from_iter(["name", "arguments"].map(|it| (it, item[it].take())));
            let mut call = json!({"id": item["call_id"], "type": "function"});
            call["function"] = function;
            match &mut assistant(messages)["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                unset => *unset = vec![call].into(),
            }
        }
        "function_call_output" => {
            let mut result = message("tool", text(item["output"].take())?.into());
            result["tool_call_id"] = item["call_id"].take();
            messages.push(result);
        }
        "item_reference" => return Err(ApiError::invalid("needs stored state").fix(STATELESS)),
        _ => {
            return Err(ApiError::invalid(format!("has the type {}", excerpt(&kind))).fix(
                "Send only `message`, `reasoning`, `function_call` and `function_call_output`.",
            ));
        }
    }
    Ok(())
}

/// The assistant's items that follow one another are one message.
fn assistant(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(message("assistant", "".into()));
    }
    messages.last_mut().expect("there is one by now")
}

fn append(text: &mut Value, more: String) {
    match text {
        Value::String(text) if !text.is_empty() => text.extend(["\n\n", &more]),
        empty => *empty = more.into(),
    }
}

fn text(content: Value) -> Result<String, ApiError> {
    let text = match content {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text),
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str().or(part["refusal"].as_str())).collect()
        }
        _ => None,
    };
    text.ok_or_else(|| {
        ApiError::invalid("is not all text; images, audio and files are not supported")
    })
}
