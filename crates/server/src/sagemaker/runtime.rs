//! SageMaker's runtime API, as the service would present this container to boto3.

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::app::{App, Models};
use crate::respond::{Endpoint, handle};
use crate::roster::TARGET_MODEL;
use crate::upload::discard;
use wire::sagemaker::{CUSTOM_ATTRIBUTES, eventstream};

/// The API's cap on each text in a `ModelError`.
const MESSAGE_BYTES: usize = 2048;
/// Well under the largest frame that clients take.
const PART_BYTES: usize = 1 << 20;

pub async fn invoke(State(app): State<Arc<App>>, mut request: Request) -> Response {
    let target = request.headers().get(TARGET_MODEL);
    let target = target.map(|name| String::from_utf8_lossy(name.as_bytes()));
    let model = match (app.loaded().map(|ready| &ready.models), target) {
        (Ok(Models::Many(registry)), Some(name)) => registry
            .get(&name)
            .map(Some)
            .or(Err("TargetModel is not loaded; POST /models loads it")),
        (Ok(Models::Many(_)), None) => Err("this is a multi-model endpoint; give TargetModel"),
        (Ok(Models::Listed(_)), _) => Ok(None),
        (_, Some(_)) => Err("TargetModel is for multi-model endpoints, and this is not one"),
        (_, None) => Ok(None),
    };
    match model {
        Ok(Some(model)) => drop(request.extensions_mut().insert(model)),
        Ok(None) => {}
        Err(problem) => return refuse(request, problem).await,
    }
    let (mut container, body) = handle(app, request, Endpoint::Invocations).await.into_parts();
    let mut response = match container.status {
        status if status.is_success() => Response::new(body),
        status => model_error(status, body).await,
    };
    let mut pass = |from, to| rename(&mut container.headers, from, response.headers_mut(), to);
    pass("content-type", "content-type");
    pass(CUSTOM_ATTRIBUTES, CUSTOM_ATTRIBUTES);
    pass("x-request-id", "x-amzn-requestid");
    let variant = HeaderValue::from_static("AllTraffic");
    response.headers_mut().insert("x-amzn-invoked-production-variant", variant);
    response
}

/// The container gets the same request, so it streams only if the body says `"stream": true`.
pub async fn invoke_streamed(app: State<Arc<App>>, mut request: Request) -> Response {
    let headers = request.headers_mut();
    headers.remove(header::ACCEPT);
    if let Some(accept) = headers.remove("x-amzn-sagemaker-accept") {
        headers.insert(header::ACCEPT, accept);
    }
    let response = invoke(app, request).await;
    if response.status() != StatusCode::OK {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let framed = HeaderValue::from_static("application/vnd.amazon.eventstream");
    if let Some(inner) = parts.headers.insert(header::CONTENT_TYPE, framed) {
        parts.headers.insert("x-amzn-sagemaker-content-type", inner);
    }
    let frames = body.into_data_stream().map_ok(|chunk| {
        stream::iter((0..chunk.len()).step_by(PART_BYTES)).map(move |start| {
            let part = &chunk[start..chunk.len().min(start + PART_BYTES)];
            Ok::<_, axum::Error>(eventstream::payload_part(part))
        })
    });
    Response::from_parts(parts, Body::from_stream(frames.try_flatten()))
}

pub async fn invoke_async(request: Request) -> Response {
    let problem = "InvokeEndpointAsync needs SageMaker's queue and S3; call InvokeEndpoint instead";
    refuse(request, problem).await
}

fn rename(from: &mut HeaderMap, old: &'static str, to: &mut HeaderMap, new: &'static str) {
    if let Some(value) = from.remove(old) {
        to.insert(new, value);
    }
}

async fn model_error(status: StatusCode, body: Body) -> Response {
    let original = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let original = String::from_utf8_lossy(&original);
    let side = if status.is_client_error() { "client" } else { "server" };
    let status = status.as_u16();
    let message =
        format!("Received {side} error ({status}) from primary with message \"{original}\".");
    let cap = |text: &str| text[..text.floor_char_boundary(MESSAGE_BYTES)].to_owned();
    let body = json!({
        "ErrorCode": format!("{}_ERROR_FROM_MODEL", side.to_uppercase()),
        "Message": cap(&message),
        "OriginalMessage": cap(&original),
        "OriginalStatusCode": status,
    });
    fault(StatusCode::FAILED_DEPENDENCY, "ModelError", body)
}

async fn refuse(request: Request, problem: &str) -> Response {
    discard(request).await;
    fault(StatusCode::BAD_REQUEST, "ValidationError", json!({"Message": problem}))
}

fn fault(status: StatusCode, code: &'static str, body: Value) -> Response {
    (status, [("x-amzn-errortype", code)], Json(body)).into_response()
}
