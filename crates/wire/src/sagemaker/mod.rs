//! What SageMaker sends to `/invocations`: any protocol's body, or a record on each line.

pub mod eventstream;
pub mod records;
pub mod rows;

use serde_json::Value;

use crate::call::{Call, Context};
use crate::error::ApiError;
use crate::layering::with_defaults;
use crate::openai::{Api, embeddings, responses};
use crate::{tgi, toolkit};

pub const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";
/// Begins the custom attribute that names a model's fingerprint, in a request or an answer.
pub const FINGERPRINT_ATTRIBUTE: &str = "model-fingerprint=";
/// In a request, this asks for the fingerprint and expects none in particular.
pub const ANY_FINGERPRINT: &str = "any";

/// A body's keys say which protocol it is in.
pub fn read(context: &Context, body: Value) -> Result<Call, ApiError> {
    if let Some(api) = Api::of(&body) {
        return api.read(context, body);
    } else if embeddings::is_asked(&body, &context.model.task) {
        return embeddings::read(context, body);
    } else if responses::is_asked(&body, &context.model.task) {
        return responses::read(context, body);
    }
    let (call, stream) =
        toolkit::read(context.model, with_defaults(body, context.defaults), context.format)?;
    Ok(if stream { tgi::streamed(call)? } else { call })
}
