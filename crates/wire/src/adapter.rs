//! The keys of a body that choose an adapter.

use serde_json::{Map, Value};
use tasks::{Error, ModelInfo, Request};

use crate::call::{Call, Context};
use crate::error::ApiError;

/// Makes a body of any protocol choose `name`, whatever else it says.
pub fn choosing(mut body: Value, name: Option<&str>) -> Value {
    let (Some(name), Some(keys)) = (name, body.as_object_mut()) else { return body };
    keys.insert("adapter_id".into(), name.into());
    for instance in keys.get_mut("instances").and_then(Value::as_array_mut).into_iter().flatten() {
        instance.as_object_mut().map(|keys| keys.insert("adapter_id".into(), name.into()));
    }
    body
}

/// Takes out the name that the body gives as `adapter_id`, as LMI's `adapters`, or as OpenAI's
/// `model`, the first of which counts.
pub(crate) fn take(
    model: &ModelInfo,
    body: &mut Map<String, Value>,
) -> Result<Option<String>, Error> {
    let given = ["adapter_id", "adapters"].map(|key| body.shift_remove(key));
    let name = match given.into_iter().flatten().find(|value| !value.is_null()) {
        Some(Value::Array(mut names)) if names.iter().all(|name| *name == names[0]) => names.pop(),
        Some(name) => Some(name),
        None => body
            .get("model")
            .filter(|it| it.as_str().is_some_and(|it| model.adapters.is_meant(it)))
            .cloned(),
    };
    name.map(text).transpose()
}

pub(crate) fn text(name: Value) -> Result<String, Error> {
    match name {
        Value::String(name) => Ok(name),
        _ => Err(Error::invalid("`adapter_id` must be the name of one adapter")
            .fix("Send a request for each adapter.")),
    }
}

/// Moves `parameters.adapter_id` up beside the other keys, since OpenAI's bodies have no such nest.
fn lift(body: &mut Map<String, Value>) {
    let Some(Value::Object(parameters)) = body.get_mut("parameters") else { return };
    let Some(name) = parameters.shift_remove("adapter_id") else { return };
    if parameters.is_empty() {
        body.shift_remove("parameters");
    }
    if body.get("adapter_id").is_none_or(Value::is_null) {
        body.insert("adapter_id".into(), name);
    }
}

/// Has `read` read a body of OpenAI's for the adapter that it chooses, which the answer then names.
pub(crate) fn reading(
    context: &Context,
    mut body: Value,
    read: impl FnOnce(&Context, Value) -> Result<Call, ApiError>,
) -> Result<Call, ApiError> {
    let Context { model, model_id, defaults, .. } = *context;
    body.as_object_mut().into_iter().for_each(lift);
    let own = body.as_object_mut().map(|keys| take(model, keys)).transpose()?.flatten();
    let is_other = body["model"].as_str().is_some_and(|it| !["", "tgi", model_id].contains(&it));
    let is_doubtful = own.is_none() && is_other && model.adapters.has_slots();
    let name = own.as_deref().or_else(|| defaults.get("adapter_id")?.as_str());
    let mut call = read(&Context { model_id: name.unwrap_or(model_id), ..*context }, body)?;
    match &mut call.request {
        Request::Generate(request) | Request::Converse(_, request) | Request::Tokenize(request) => {
            request.parameters.adapter_id = name.map(String::from);
        }
        Request::Encode(_, chosen) => *chosen = model.choose(name)?,
        Request::Transcribe(_) | Request::Spell(_) => {}
    }
    if is_doubtful {
        call.notices.ignored("model", "no adapter has that name");
    }
    Ok(call)
}
