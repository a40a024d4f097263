//! OpenAI's embeddings.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use tasks::{LongInput, Task};

use crate::error::ApiError;
use crate::exchange::{Adapter, Exchange};
use crate::json::off_thread_if_long;
use crate::reply::Reply;

const KEYS: [&str; 7] =
    ["input", "encoding_format", "dimensions", "model", "user", "long_input", "truncate"];
/// The most that a float32 takes, in base64 and as text with its comma.
const PACKED_BYTES: usize = 6;
const TEXT_BYTES: usize = 17;

#[derive(Clone, Copy)]
pub struct Embeddings;

impl Adapter for Embeddings {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        let body = exchange.json()?;
        Self::answer_body(exchange, body).await
    }
}

impl Embeddings {
    /// Whether a body sent to `/invocations` is for this API.
    pub fn is_asked(body: &Value, task: &Task) -> bool {
        task.embeds() && body["inputs"].is_null() && !body["input"].is_null()
    }

    pub async fn answer_body(exchange: &Exchange, body: Value) -> Result<Reply, ApiError> {
        let Value::Object(mut body) = body else {
            return Err(ApiError::invalid("the body must be a JSON object"));
        };
        body.retain(|_, value| !value.is_null());
        let is_packed = match body.get("encoding_format").map_or(Some("float"), Value::as_str) {
            Some("float") => false,
            Some("base64") => true,
            _ => {
                return Err(ApiError::invalid("`encoding_format` must be \"float\" or \"base64\""));
            }
        };
        let whole = |value: &Value| value.as_u64().and_then(|count| count.try_into().ok());
        let refusal = || ApiError::invalid("`dimensions` must be a whole number");
        let dimensions =
            body.get("dimensions").map(|it| whole(it).ok_or_else(refusal)).transpose()?;
        let texts = texts(body.shift_remove("input"))?;
        let number_bytes = if is_packed { PACKED_BYTES } else { TEXT_BYTES };
        let long_input = long_input(&body)?;
        let mut embedded =
            exchange.service()?.embed(texts, dimensions, long_input, number_bytes).await?;
        for name in body.keys().filter(|name| !KEYS.contains(&name.as_str())) {
            embedded.notices.ignored(&name[..name.floor_char_boundary(40)], "it is unknown");
        }

        let entry = |(index, vector): (usize, &Vec<f32>)| {
            let embedding = match is_packed {
                true => {
                    let bytes = Vec::from_iter(vector.iter().flat_map(|it| it.to_le_bytes()));
                    format!("\"{}\"", BASE64_STANDARD.encode(bytes))
                }
                false => serde_json::to_string(vector).expect("numbers are JSON"),
            };
            format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}}"#)
        };
        let (vectors, tokens) = (&embedded.vectors, embedded.usage.input_tokens);
        let bytes = vectors.iter().map(|vector| size_of_val(&vector[..])).sum();
        let data = off_thread_if_long(bytes, || {
            Vec::from_iter(vectors.iter().enumerate().map(entry)).join(",")
        });
        let (model, usage) =
            (json!(exchange.model.id), json!({"prompt_tokens": tokens, "total_tokens": tokens}));
        let json =
            format!(r#"{{"object":"list","data":[{data}],"model":{model},"usage":{usage}}}"#);
        Ok(Reply::json(json, embedded.usage, embedded.notices))
    }
}

/// Whether to cut a text that is over the limit, in our words or in TEI's.
fn long_input(body: &Map<String, Value>) -> Result<Option<LongInput>, ApiError> {
    match (body.get("long_input"), body.get("truncate")) {
        (Some(policy), _) => {
            let policy = policy.as_str().and_then(|name| name.parse().ok());
            let refusal = || ApiError::invalid("`long_input` must be \"refuse\" or \"truncate\"");
            policy.map(Some).ok_or_else(refusal)
        }
        (None, Some(Value::Bool(true))) => Ok(Some(LongInput::Truncate)),
        (None, Some(Value::Bool(false))) => Ok(Some(LongInput::Refuse)),
        (None, Some(_)) => Err(ApiError::invalid("`truncate` must be true or false")),
        (None, None) => Ok(None),
    }
}

fn texts(input: Option<Value>) -> Result<Vec<String>, ApiError> {
    let text = |item| match item {
        Value::String(text) => Ok(text),
        // They would be OpenAI's ids, which mean something else to this model.
        Value::Number(_) | Value::Array(_) => {
            Err(ApiError::invalid("`input` must be text, not token ids")
                .fix("In LangChain, set check_embedding_ctx_length=False."))
        }
        _ => Err(ApiError::invalid("`input` must be a string or a list of strings")),
    };
    match input.unwrap_or_default() {
        Value::Array(items) => items.into_iter().map(text).collect(),
        one => Ok(vec![text(one)?]),
    }
}
