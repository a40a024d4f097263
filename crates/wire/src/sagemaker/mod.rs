//! What SageMaker sends to `/invocations`: any protocol's body, or a record on each line.

pub mod eventstream;
pub mod records;
pub mod rows;

use serde_json::Value;
use tasks::{Error, Priority, Service, Task};

use crate::call::{Call, Context, Read, Written};
use crate::error::ApiError;
use crate::layering::with_defaults;
use crate::openai::{Api, embeddings, responses};
use crate::{tgi, toolkit};

pub const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";
/// Begins the custom attribute that names a model's fingerprint, in a request or an answer.
pub const FINGERPRINT_ATTRIBUTE: &str = "model-fingerprint=";
/// In a request, this asks for the fingerprint and expects none in particular.
pub const ANY_FINGERPRINT: &str = "any";

/// The reader of a body whose keys say that it is one of OpenAI's.
fn openai_reader(body: &Value, task: &Task) -> Option<Read> {
    match Api::of(body) {
        Some(Api::Chat) => Some(|context, body| Api::Chat.read(context, body)),
        Some(Api::Completions) => Some(|context, body| Api::Completions.read(context, body)),
        None if embeddings::is_asked(body, task) => Some(embeddings::read),
        None if responses::is_asked(body, task) => Some(responses::read),
        None => None,
    }
}

/// The whole answer to a line in any protocol, whatever its `stream` says.
pub async fn answer_line(
    context: &Context<'_>,
    service: &Service,
    mut body: Value,
    priority: Priority,
) -> Result<Written, Error> {
    let Some(read) = openai_reader(&body, &context.model.task) else {
        let body = with_defaults(body, context.defaults);
        return toolkit::answer(service, body, context.format, priority).await;
    };
    body.as_object_mut().map(|keys| keys.shift_remove("stream"));
    read(context, body).map_err(ApiError::into_refusal)?.write(service, priority).await
}

/// A body's keys say which protocol it is in.
pub fn read(context: &Context, body: Value) -> Result<Call, ApiError> {
    if let Some(read) = openai_reader(&body, &context.model.task) {
        return read(context, body);
    }
    let (call, stream) =
        toolkit::read(context.model, with_defaults(body, context.defaults), context.format)?;
    Ok(if stream { tgi::streamed(call)? } else { call })
}
