//! What transformers does to the messages before a template sees them, and to the prompt after.

use std::borrow::Cow;

use serde_json::Value;

use super::Chat;
use crate::Major;
use crate::error::{Error, Result};

/// transformers 5 appends this to the text that is to be continued, and cuts the prompt where it
/// shows.
const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub fn prepare<'a>(chat: &Chat<'a>, major: Major) -> Cow<'a, [Value]> {
    let mut messages = Cow::Borrowed(chat.messages);
    if major == Major::Four {
        return messages;
    }
    const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
    let changes = |(key, value): (&String, &Value)| value.is_null() || REASONING.contains(&&**key);
    if chat.messages.iter().filter_map(Value::as_object).flatten().any(changes) {
        for message in messages.to_mut().iter_mut().filter_map(Value::as_object_mut) {
            message.retain(|_, value| !value.is_null());
            // Templates differ in what they call a message's reasoning.
            if let Some(reasoning) = REASONING.iter().find_map(|&key| message.get(key)).cloned() {
                let thinking = message.get("thinking").unwrap_or(&reasoning).clone();
                message.shift_insert(0, "thinking".into(), thinking);
                message.insert("reasoning_content".into(), reasoning);
            }
        }
    }
    if chat.continue_final_message {
        let text = match messages.to_mut().last_mut().and_then(|last| last.get_mut("content")) {
            Some(Value::Array(parts)) => parts.iter_mut().rev().find_map(|it| it.get_mut("text")),
            content => content,
        };
        if let Some(Value::String(text)) = text {
            text.push_str(MARK);
        }
    }
    messages
}

/// Cuts off whatever the template put after the text of the `last` message, as it was given.
pub fn reopen(mut prompt: String, last: &Value, major: Major) -> Result<String> {
    let content = &last["content"];
    let text = match content.as_array() {
        Some(parts) => parts.iter().rev().find_map(|part| part["text"].as_str()),
        None => content.as_str(),
    };
    // In both versions, trailing space stays if the template kept it.
    let end = |text: &str| {
        let start = prompt.rfind(text.trim())?;
        if major == Major::Five {
            let (before, rest) = prompt.split_at(prompt.rfind(MARK.trim_end())?);
            return Some(if rest.starts_with(MARK) { before } else { before.trim_end() }.len());
        }
        let intact = text == text.trim_start() && prompt[start..].starts_with(text);
        Some(start + if intact { text } else { text.trim() }.len())
    };
    let Some(end) = text.and_then(end) else {
        let problem = "continue_final_message is set, but the prompt shows no text of that message";
        return Err(Error::Input(problem.into()));
    };
    prompt.truncate(end);
    Ok(prompt)
}
