//! What SageMaker sends to `/invocations`: any protocol's body, or a record on each line.

pub mod eventstream;
pub mod records;
pub mod rows;

use serde_json::Value;
use tasks::{Error, Priority, Service};

use crate::call::{Call, Context, Read, Written};
use crate::error::ApiError;
use crate::layering::with_defaults;
use crate::openai::{Api, embeddings, responses};
use crate::{tei, tgi, toolkit};

pub const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";
/// Begins the custom attribute that names a model's fingerprint, in a request or an answer.
pub const FINGERPRINT_ATTRIBUTE: &str = "model-fingerprint=";
/// In a request, this asks for the fingerprint and expects none in particular.
pub const ANY_FINGERPRINT: &str = "any";

/// The reader of a body that is in another protocol than the toolkit's and TGI's.
fn other_reader(context: &Context, body: &Value) -> Option<Read> {
    let task = &context.model.task;
    match Api::of(body) {
        Some(Api::Chat) => Some(|context, body| Api::Chat.read(context, body)),
        Some(Api::Completions) => Some(|context, body| Api::Completions.read(context, body)),
        None if embeddings::is_asked(body, task) => Some(embeddings::read),
        None if responses::is_asked(body, task) => Some(responses::read),
        None => tei::is_meant(context).then_some(tei::root),
    }
}

/// The whole answer to a line in any protocol, whatever its `stream` says.
pub async fn answer_line(
    context: &Context<'_>,
    service: &Service,
    mut body: Value,
    priority: Priority,
) -> Result<Written, Error> {
    let Some(read) = other_reader(context, &body) else {
        let body = with_defaults(body, context.defaults);
        return toolkit::answer(service, body, context.format, priority).await;
    };
    body.as_object_mut().map(|keys| keys.shift_remove("stream"));
    read(context, body).map_err(ApiError::into_refusal)?.write(service, priority).await
}

/// A body's keys say which protocol it is in.
pub fn read(context: &Context, body: Value) -> Result<Call, ApiError> {
    if let Some(read) = other_reader(context, &body) {
        return read(context, body);
    }
    let (call, stream) =
        toolkit::read(context.model, with_defaults(body, context.defaults), context.format)?;
    Ok(if stream { tgi::streamed(call)? } else { call })
}
