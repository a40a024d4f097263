//! The parts of an answer that people analyse. It goes by the JSON, since a handler and a remote
//! server give nothing else, and a record's row must not depend on what answered it.

use serde_json::{Map, Value, json};

pub const CONFIDENCE: &str = "confidence_score";
pub const CHOICES: &str = "choices";

/// Parses an answer. One in OpenAI's shape is reduced to what it says, without its ids and times.
pub fn read(json: &str) -> Value {
    let answer: Value = tasks::python_json::from_slice(json.as_bytes()).unwrap_or_default();
    let each = |key: &str| answer[key].as_array().into_iter().flatten();
    let (mut said, choices): (Vec<_>, _) = match answer["object"].as_str() {
        Some("chat.completion") => {
            let reply = |it: &Value| match it["message"]["tool_calls"].as_array() {
                Some(calls) => calls.iter().map(|call| call["function"].clone()).collect(),
                None => it["message"]["content"].clone(),
            };
            (each("choices").map(reply).collect(), &answer["choices"][0][CHOICES])
        }
        Some("text_completion") => {
            (each("choices").map(|it| it["text"].clone()).collect(), &answer["choices"][0][CHOICES])
        }
        Some("response") => {
            let reply = |it: &Value| match it["type"].as_str()? {
                "message" => Some(it["content"][0]["text"].clone()),
                "function_call" => Some(json!({"name": it["name"], "arguments": it["arguments"]})),
                _ => None,
            };
            (each("output").filter_map(reply).collect(), &answer[CHOICES])
        }
        Some("list") => (each("data").map(|it| it["embedding"].clone()).collect(), &Value::Null),
        _ => return answer,
    };
    let said = if said.len() == 1 { said.remove(0) } else { said.into() };
    if choices.is_null() {
        json!({"output": said})
    } else {
        json!({"output": said, CHOICES: choices})
    }
}

/// The objects of an answer, out of however many lists hold them.
fn objects(answer: &Value) -> Vec<&Map<String, Value>> {
    match answer {
        Value::Array(items) => items.iter().flat_map(objects).collect(),
        _ => answer.as_object().into_iter().collect(),
    }
}

/// A field of an answer that is one object.
pub fn field<'a>(answer: &'a Value, name: &str) -> Option<&'a Value> {
    let [only] = objects(answer)[..] else { return None };
    only.get(name)
}

/// The one thing that an answer holds beside its confidence, such as a text or a vector. Of a
/// chat, that is its last message's text.
pub fn only(answer: &Value) -> Option<&Value> {
    let [result] = objects(answer)[..] else { return None };
    let mut rest =
        result.iter().filter(|(name, _)| ![CONFIDENCE, CHOICES].contains(&name.as_str()));
    let (only, None) = (rest.next()?.1, rest.next()) else { return None };
    let last_message = only.as_array().and_then(|messages| messages.last()?.get("content"));
    Some(last_message.unwrap_or(only))
}

/// Each label and its score, best first, of choices, a classifier or a question's answers.
pub fn labels(answer: &Value) -> Vec<(&Value, f64)> {
    let listed = |name| field(answer, name).and_then(Value::as_array);
    let mut all: Vec<_> = match listed("labels").zip(listed("scores")) {
        Some((labels, scores)) => labels
            .iter()
            .zip(scores)
            .filter_map(|(label, score)| Some((label, score.as_f64()?)))
            .collect(),
        None => objects(field(answer, CHOICES).unwrap_or(answer))
            .into_iter()
            .filter_map(|it| {
                Some((it.get("label").or(it.get("answer"))?, it.get("score")?.as_f64()?))
            })
            .collect(),
    };
    all.sort_by(|a, b| b.1.total_cmp(&a.1));
    all
}

/// The numbers of an answer that is one vector, or one number.
pub fn vector(answer: &Value) -> Option<Vec<f64>> {
    match only(answer).unwrap_or(answer) {
        Value::Number(number) => Some(vec![number.as_f64()?]),
        Value::Array(items) if items.len() == 1 => vector(&items[0]),
        Value::Array(items) if !items.is_empty() => items.iter().map(Value::as_f64).collect(),
        _ => None,
    }
}
