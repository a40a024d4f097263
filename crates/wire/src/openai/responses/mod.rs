//! OpenAI's Responses API, without stored state. A request is read as the chat that it amounts to.

mod read;
mod write;

use serde_json::{Value, json};
use tasks::{Request, Task};

use self::write::Response;
use super::Api;
use crate::call::{Call, Context, Events, Style};
use crate::error::ApiError;

const STYLE: Style = Style { error: stream_error, ending: "", names_events: true };

/// Whether a body sent to `/invocations` is for this API, and not one with `inputs` misspelt.
pub fn is_asked(body: &Value, task: &Task) -> bool {
    let has = |key| !body[key].is_null();
    let has_own_key = ["model", "instructions", "max_output_tokens", "tools"].into_iter().any(has);
    !matches!(task, Task::Encoder(_))
        && !has("inputs")
        && (has("input") && has_own_key || body["input"][0].is_object())
}

pub fn read(context: &Context, body: Value) -> Result<Call, ApiError> {
    crate::adapter::reading(context, body, read_for_model)
}

fn read_for_model(context: &Context, body: Value) -> Result<Call, ApiError> {
    let read::Converted { chat, echoed, mut notices } = read::convert(body)?;
    let rename = |mut error: ApiError| {
        error.problem = read::with_own_names(&error.problem);
        error
    };
    let ask = Api::Chat.parse(chat, context).map_err(rename)?;
    notices.merge(ask.notices);
    let response = Response::new(context, context.model_id.to_owned(), echoed, ask.stream);
    let stream = ask.stream.then(|| {
        let response = response.clone();
        (STYLE, Events::Live(Box::new(|streamed, _| response.events(streamed))))
    });
    Ok(Call { stream, ..Call::new(Request::Generate(ask.request), notices, response) })
}

/// OpenAI's libraries raise an exception for an event that has `error`.
fn stream_error(error: &ApiError, sequence_number: usize) -> Value {
    let object = super::error_body(error)["error"].take();
    json!({
        "type": "error",
        "sequence_number": sequence_number,
        "code": object["code"],
        "message": object["message"],
        "param": null,
        "error": object,
    })
}
