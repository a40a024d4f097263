//! An assistant's message in a chat, whole or as deltas, in OpenAI's shape or TGI's.

use serde_json::{Map, Value, json};
use tasks::{Delta, Message, ToolCall};

/// TGI makes one call, and always gives it this id.
const TGI_ID: &str = "0";

/// Whose shape calls have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    OpenAi,
    Tgi,
}

impl Calls {
    pub fn message(self, content: &str, message: &Message) -> Value {
        let call = |ToolCall { id, name, arguments }: &ToolCall| match self {
            Self::OpenAi => {
                let function = json!({"name": name, "arguments": arguments});
                json!({"id": id, "type": "function", "function": function})
            }
            Self::Tgi => {
                let function = json!({"description": null, "name": name, "arguments": arguments});
                json!({"id": TGI_ID, "type": "function", "function": function})
            }
        };
        let content = Some(content).filter(|it| !it.is_empty() || message.calls.is_empty());
        let mut written = json!({"role": "assistant", "content": content});
        if !message.reasoning.is_empty() {
            written
                .as_object_mut()
                .into_iter()
                .for_each(|it| it.extend(reasoning(&message.reasoning)));
        }
        if !message.calls.is_empty() {
            written["tool_calls"] = message.calls.iter().map(call).collect();
        }
        written
    }

    /// The keys of a chunk's `delta`. OpenAI's library joins every string, so an id comes once.
    pub fn delta(self, delta: &Delta) -> Option<Map<String, Value>> {
        let call = match (delta, self) {
            (Delta::Broken { .. }, _) => return None,
            (Delta::Reasoning(text), _) => return Some(reasoning(text)),
            (Delta::Content(text), _) => {
                return Some(Map::from_iter([("content".into(), text.as_str().into())]));
            }
            (Delta::Call { index, id, name }, _) => {
                let id = if self == Self::Tgi { TGI_ID } else { id };
                let function = json!({"name": name, "arguments": ""});
                json!({"index": index, "id": id, "type": "function", "function": function})
            }
            (Delta::Arguments { index, text }, Self::OpenAi) => {
                json!({"index": index, "function": {"arguments": text}})
            }
            (Delta::Arguments { index, text }, Self::Tgi) => {
                let function = json!({"name": null, "arguments": text});
                json!({"index": index, "id": TGI_ID, "type": "function", "function": function})
            }
        };
        Some(Map::from_iter([("tool_calls".into(), json!([call]))]))
    }
}

/// Under vLLM's name and DeepSeek's, since a client knows only one of them.
fn reasoning(text: &str) -> Map<String, Value> {
    ["reasoning", "reasoning_content"].into_iter().map(|key| (key.into(), text.into())).collect()
}
