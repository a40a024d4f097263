//! OpenAI's batch files: a line names a route and holds its body, and a line comes back for each.

use http::HeaderMap;
use serde_json::{Map, Value, json};
use tasks::{Priority, Service};

use super::{Api, embeddings, responses};
use crate::call::{Context, Written};
use crate::format::Format;

pub const CUSTOM_ID: &str = "custom_id";
/// How every line of output begins.
pub const OPENING: &str = r#"{"id":"batch_req_"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Generation(Api),
    Responses,
    Embeddings,
}

pub fn is_request(fields: &Map<String, Value>) -> bool {
    [CUSTOM_ID, "body"].iter().all(|key| fields.contains_key(*key))
        && fields.get("url").and_then(Value::as_str).is_some_and(|url| url.starts_with('/'))
}

/// The route and the body of a line that [`is_request`].
pub fn read(fields: &Map<String, Value>) -> Result<(Route, Map<String, Value>), String> {
    let route = match fields["url"].as_str().unwrap_or_default().trim_start_matches("/v1") {
        "/chat/completions" => Route::Generation(Api::Chat),
        "/completions" => Route::Generation(Api::Completions),
        "/responses" => Route::Responses,
        "/embeddings" => Route::Embeddings,
        _ => {
            return Err("`url` must be /v1/chat/completions, /v1/completions, /v1/responses or \
                        /v1/embeddings"
                .into());
        }
    };
    match &fields["body"] {
        _ if fields.get("method").is_some_and(|it| it != "POST") => {
            Err("`method` must be POST".into())
        }
        body if body["stream"] == true => {
            Err("a file cannot hold a stream; remove `stream`".into())
        }
        Value::Object(body) => Ok((route, body.clone())),
        _ => Err("`body` must be a JSON object".into()),
    }
}

/// `defaults` go beneath the body's own parameters.
pub async fn answer(
    service: &Service,
    model_id: &str,
    route: Route,
    body: Value,
    defaults: &Map<String, Value>,
) -> Result<Written, tasks::Error> {
    let context = Context {
        model: &service.model,
        model_id,
        defaults,
        max_client_batch_size: None,
        headers: &HeaderMap::new(),
        format: Format::Json,
    };
    let call = match route {
        Route::Generation(api) => api.read(&context, body),
        Route::Responses => responses::read(&context, body),
        Route::Embeddings => embeddings::read(&context, body),
    };
    call.map_err(crate::ApiError::into_refusal)?.write(service, Priority::Interactive).await
}

/// Whether an answer says that a limit cut it.
pub fn is_cut(json: &str) -> bool {
    let answer: Value = serde_json::from_str(json).unwrap_or_default();
    let mut choices = answer["choices"].as_array().into_iter().flatten();
    answer["status"] == "incomplete" || choices.any(|choice| choice["finish_reason"] == "length")
}

/// The line for record `index`. Ids come from the index and times are zero, so that a job gives the
/// same bytes however it is run.
pub fn line(index: u64, custom_id: Value, outcome: Result<&str, String>) -> Value {
    let (status, body, error) = match outcome {
        Ok(json) => (200, repeatable(index, serde_json::from_str(json).unwrap_or_default()), None),
        Err(message) => {
            let code = "invalid_request";
            let error = json!({"message": message, "type": "invalid_request_error", "param": null, "code": code});
            (400, json!({"error": error}), Some(json!({"code": code, "message": message})))
        }
    };
    json!({
        "id": format!("batch_req_{index}"),
        CUSTOM_ID: custom_id,
        "response": {"status_code": status, "request_id": format!("req_{index}"), "body": body},
        "error": error,
    })
}

fn repeatable(index: u64, mut body: Value) -> Value {
    let renumber = |object: &mut Value, number: String| {
        if let Some(Value::String(id)) = object.get_mut("id") {
            id.replace_range(id.find(['-', '_']).map_or(0, |at| at + 1).., &number);
        }
    };
    renumber(&mut body, index.to_string());
    let items = body.get_mut("output").and_then(Value::as_array_mut).into_iter().flatten();
    items.enumerate().for_each(|(place, item)| renumber(item, format!("{index}_{place}")));
    for key in ["created", "created_at"] {
        body.get_mut(key).into_iter().for_each(|time| *time = 0.into());
    }
    body
}
