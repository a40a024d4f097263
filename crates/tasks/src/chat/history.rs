//! Earlier calls, results and reasoning, from the shapes that clients send to those that a template
//! shows.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::grammar::no_tool;
use super::protocol::Protocol;
use super::reader::{ID_LENGTH, new_id};
use super::syntax::{Notation, Reasoning, Several, Step, Syntax, TGI};
use super::template::Template;
use crate::error::Error;
use crate::parameters::tools::refusal;

/// What follows the tools under TGI's method, unless the request has a `tool_prompt`.
const TOOL_PROMPT: &str = "Answer with a call of the function that best serves the request, as \
    JSON in this form: {\"function\": {\"_name\": NAME, ARGUMENT: VALUE, ...}}";
/// vLLM's name, DeepSeek's and gpt-oss's. Templates differ in the same way.
const REASONING: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

/// Each message's content is one string. `template` is needed if any message is a call or a result.
pub fn prepare_history(
    mut messages: Vec<Value>,
    protocol: &Protocol,
    template: Option<&Template>,
) -> Result<Vec<Value>, Error> {
    for message in messages.iter_mut().filter_map(Value::as_object_mut) {
        // Templates ask whether a message has the key, not what is in it.
        message
            .retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
        share_reasoning(message, protocol.reasoning);
    }
    let Some(template) = template else { return Ok(messages) };
    let Template { syntax, with_tools, without_tools, shows_tools, .. } = *template;
    let shows = if protocol.tools.is_some() && shows_tools { with_tools } else { without_tools };
    normalize_calls(&mut messages, syntax)?;
    if shows.calls && template.refuses_content_with_calls {
        for message in messages.iter_mut().filter(|it| it.get("tool_calls").is_some()) {
            message["content"] = "".into();
        }
    }
    if shows.calls && syntax.several == Several::Never && *syntax != TGI {
        messages = one_call_to_a_turn(messages);
    }
    let mut prepared: Vec<Value> = Vec::with_capacity(messages.len());
    let mut follows_result = false;
    for mut message in messages {
        let calls = message.as_object_mut().filter(|_| !shows.calls);
        if let Some(Value::Array(calls)) = calls.and_then(|it| it.shift_remove("tool_calls")) {
            append(&mut message, "\n", &written(syntax, &calls));
        }
        // A result that the template would drop or refuse is the user's turn, or part of it.
        let is_result = message["role"] == "tool" && !shows.results;
        if is_result {
            message["role"] = "user".into();
        }
        match prepared.last_mut().filter(|_| follows_result && message["role"] == "user") {
            Some(last) => append(last, "\n", message["content"].as_str().unwrap_or_default()),
            None => prepared.push(message),
        }
        follows_result = is_result;
    }
    Ok(prepared)
}

/// Ends the last message as TGI does, and gives the tools for the template.
pub fn append_tool_prompt(
    messages: &mut [Value],
    protocol: &Protocol,
    template: &Template,
    tool_prompt: Option<&str>,
) -> Option<Vec<Value>> {
    let (offer, _) = protocol.tools.as_ref()?;
    let is_tgi = protocol.uses_tgi_method();
    let declining = protocol.may_decline().then(no_tool).unwrap_or_default();
    let tools = offer.tools.0.iter().filter(|tool| !is_tgi || offer.find(&tool.name).is_some());
    let tools = tools.chain(declining.0.iter()).map(|tool| tool.declaration.clone());
    if let Some((last, prompt)) =
        messages.last_mut().zip(tool_prompt.or(is_tgi.then_some(TOOL_PROMPT)))
    {
        let listed =
            (!template.shows_tools).then(|| format!("{}\n", Value::from_iter(tools.clone())));
        append(last, "", &format!("\n---\n{}{prompt}", listed.unwrap_or_default()));
    }
    template.declarations(tools)
}

fn append(message: &mut Value, between: &str, more: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() { "" } else { between }, more]);
    }
}

fn share_reasoning(message: &mut Map<String, Value>, way: Option<Reasoning>) {
    let given = REASONING.iter().find_map(|&key| message.get(key)?.as_str());
    let Some(text) = given.filter(|text| !text.is_empty()).map(String::from) else { return };
    let content = message["content"].as_str().unwrap_or_default();
    match way {
        Some(Reasoning::Marked(marks)) if marks.is_in_content => {
            message["content"] = [marks.open, &text, marks.close, content].concat().into()
        }
        // Beside a call, gpt-oss's template takes content for analysis, and refuses to have both.
        Some(Reasoning::Harmony) if message.contains_key("tool_calls") && !content.is_empty() => {
            message["content"] = format!("{text}\n{content}").into();
            message.retain(|key, _| !REASONING.contains(&key.as_str()));
        }
        _ => {
            REASONING.iter().for_each(|&key| _ = message.entry(key).or_insert(text.as_str().into()))
        }
    }
}

/// Makes each call's arguments an object, and gives each result its tool's name.
fn normalize_calls(messages: &mut [Value], syntax: &Syntax) -> Result<(), Error> {
    let mut names = HashMap::new();
    let mut short_ids = HashMap::new();
    let mut shorten = |id: &mut Value| {
        let is_short =
            |id: &str| id.len() == ID_LENGTH && id.bytes().all(|it| it.is_ascii_alphanumeric());
        if syntax.has_short_ids && !id.as_str().is_some_and(is_short) {
            // By their order, so that a chat's next request begins with the same tokens.
            let mut random = fastrand::Rng::with_seed(short_ids.len() as u64);
            *id = short_ids
                .entry(id.to_string())
                .or_insert_with(|| new_id(&mut random))
                .as_str()
                .into();
        }
    };
    for (index, message) in messages.iter_mut().enumerate() {
        if message["role"] == "tool" {
            let name = names.get(&message["tool_call_id"].to_string());
            if let Some(name) = name.filter(|_| message.get("name").is_none()) {
                message["name"] = Value::clone(name);
            }
            if syntax.has_short_ids {
                shorten(&mut message["tool_call_id"]);
            }
        }
        let Some(calls) = message.get_mut("tool_calls") else { continue };
        let wrong = |what: &str| {
            refusal(format!("message {index} must have {what}")).fix(
                r#"Send `tool_calls` such as [{"id": ID, "function": {"name": NAME, "arguments": "{}"}}]."#,
            )
        };
        for call in calls.as_array_mut().ok_or_else(|| wrong("a list as `tool_calls`"))? {
            let function = call.get_mut("function").filter(|it| it["name"].is_string());
            let function =
                function.ok_or_else(|| wrong("a `function` with a `name` in each call"))?;
            let arguments = match function["arguments"].take() {
                Value::Null => json!({}),
                Value::String(text) if text.trim().is_empty() => json!({}),
                Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
                other => other,
            };
            if !arguments.is_object() {
                return Err(wrong("a JSON object, or the text of one, as each call's `arguments`"));
            }
            function["arguments"] = arguments;
            // DeepSeek's template prints it, and some clients leave it out.
            call["type"] = "function".into();
            names.insert(call["id"].to_string(), call["function"]["name"].clone());
            if syntax.has_short_ids {
                shorten(&mut call["id"]);
            }
        }
    }
    Ok(())
}

/// Turns a message with several calls into a turn for each, followed by its result.
fn one_call_to_a_turn(messages: Vec<Value>) -> Vec<Value> {
    let mut turns = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).map(std::mem::take);
        let Some(calls) = calls else {
            turns.push(message);
            continue;
        };
        let places: HashMap<_, _> = calls.iter().map(|it| it["id"].to_string()).zip(0..).collect();
        let mut groups = Vec::new();
        for call in calls {
            message["tool_calls"] = json!([call]);
            groups.push(vec![message]);
            message = json!({"role": "assistant", "content": ""});
        }
        // Results may come in any order. Where ids do not tell calls apart, they are in the calls'.
        let results = std::iter::from_fn(|| messages.next_if(|it| it["role"] == "tool"));
        for (position, result) in results.enumerate() {
            let place = places.get(&result["tool_call_id"].to_string());
            let place = place.filter(|_| places.len() == groups.len());
            let place = place.map_or(position.min(groups.len() - 1), |&place| place);
            groups[place].push(result);
        }
        turns.extend(groups.into_iter().flatten());
    }
    turns
}

/// Calls as the model would have written them. Every template that has another notation than JSON
/// shows calls itself.
fn written(syntax: &Syntax, calls: &[Value]) -> String {
    let call = |call: &Value| -> String {
        let name = &call["function"]["name"];
        let arguments = &call["function"]["arguments"];
        let step = |step: &Step| match step {
            Step::Mark(text) | Step::Space(text) => (*text).into(),
            Step::Name => name.as_str().unwrap_or_default().into(),
            Step::Id | Step::Optional(_) => String::new(),
            Step::Object(key) => spaced(&json!({"name": name, *key: arguments})),
            Step::Arguments(Notation::Named) => {
                let arguments = arguments.as_object().cloned().unwrap_or_default();
                spaced(&[("_name".into(), name.clone())].into_iter().chain(arguments).collect())
            }
            Step::Arguments(_) => spaced(arguments),
        };
        syntax.call.iter().map(step).collect()
    };
    let open = syntax.opens[0];
    let calls: Vec<_> = calls.iter().map(call).collect();
    match syntax.several {
        Several::Listed => format!("{open}[{}]", calls.join(", ")),
        Several::Repeated(space) => format!("{open}{}", calls.join(&[space, open].concat())),
        Several::Never => format!("{open}{}", calls.join("\n")),
    }
}

/// JSON as Python writes it, which is how models have seen it.
fn spaced(value: &Value) -> String {
    let join = |parts: Vec<String>| parts.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", join(items.iter().map(spaced).collect())),
        Value::Object(members) => {
            let members = members.iter().map(|(key, it)| format!("{}: {}", json!(key), spaced(it)));
            format!("{{{}}}", join(members.collect()))
        }
        other => other.to_string(),
    }
}
