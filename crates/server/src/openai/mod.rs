//! OpenAI's chat, completions, embeddings and models.

mod embeddings;
mod read;
mod scores;
mod write;

use std::sync::Arc;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::{ApiError, Kind};
use crate::exchange::{Adapter, Exchange};
use crate::json::off_thread_if_long;
use crate::reply::{Reply, Style};
pub use embeddings::Embeddings;
pub use read::{RENAMED, SAME_NAME};
use write::Writer;

/// About what a token takes in an answer that has log-probabilities.
const SCORE_BYTES: usize = 64;
/// In the `User-Agent` of Hugging Face's `InferenceClient`, for Python and for JavaScript.
const HUB_AGENTS: &[&str] = &["hf_hub/", "huggingface"];
/// In that of TGI's `text_generation`, as of anything else on these libraries.
const PLAIN_AGENTS: &[&str] = &["python-requests/", "aiohttp/"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

impl Api {
    /// The API that a body sent to `/invocations` is for, if it is not the containers' own.
    pub fn of(body: &Value) -> Option<Self> {
        let has = |key| !body[key].is_null();
        match (has("inputs"), has("messages"), has("prompt")) {
            (false, true, _) => Some(Self::Chat),
            (false, false, true) => Some(Self::Completions),
            _ => None,
        }
    }

    pub async fn answer_body(self, exchange: &Exchange, body: Value) -> Result<Reply, ApiError> {
        let (service, client) = (exchange.service()?, Client::of(&exchange.headers, &body));
        let ask = self.read(body, &exchange.app.config)?;
        let mut writer = Writer::new(self, &ask, &exchange.model.id, client);
        let echoed = if ask.echo { ask.request.inputs.clone() } else { Vec::new() };
        // Awaited once the prompts have passed validation.
        let echoes = stream::iter(echoed).then(|input| service.spell(input)).try_collect();
        // A prompt's scores come only with the whole answer.
        if ask.stream && !ask.request.prompt_only && !(ask.echo && ask.logprobs) {
            let streamed = service.stream(ask.request).await?;
            writer.echoes = echoes.await?;
            return Ok(Reply::events(writer.chunks(streamed), client.style()));
        }
        let generated = service.generate(ask.request).await?;
        writer.echoes = echoes.await?;
        let prompt_tokens = generated.outputs.iter().map(|output| output.prefill.len());
        let scored =
            (generated.usage.generated_tokens + prompt_tokens.sum::<usize>()) * SCORE_BYTES;
        Ok(off_thread_if_long(scored, || match ask.stream {
            true => Reply::events(writer.whole_as_chunks(generated), client.style()),
            false => Reply::json(writer.whole(&generated), generated.usage, generated.notices),
        }))
    }
}

impl Adapter for Api {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        let body = exchange.json()?;
        self.answer_body(exchange, body).await
    }
}

/// Whose chunks a caller expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Client {
    OpenAi,
    /// Hugging Face's `InferenceClient`.
    Hub,
    /// TGI's `text_generation`.
    Tgi,
}

impl Client {
    /// `text_generation` has no agent of its own, but sends every field, set or not.
    fn of(headers: &HeaderMap, body: &Value) -> Self {
        let fields = ["repetition_penalty", "logit_bias", "top_logprobs", "tools", "tool_choice"];
        let sends_all = fields.iter().all(|field| body.get(field).is_some());
        if has_agent(headers, HUB_AGENTS) {
            Self::Hub
        } else if sends_all && body["model"] == "tgi" && has_agent(headers, PLAIN_AGENTS) {
            Self::Tgi
        } else {
            Self::OpenAi
        }
    }

    /// `text_generation` fails on OpenAI's `[DONE]`.
    fn style(self) -> Style {
        if self == Self::Tgi { Style::Tgi } else { Style::OpenAi }
    }
}

/// OpenAI's own libraries never count, though they may run on the same HTTP library.
fn has_agent(headers: &HeaderMap, names: &[&str]) -> bool {
    let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok());
    !headers.contains_key("x-stainless-lang")
        && agent.is_some_and(|agent| names.iter().any(|name| agent.contains(name)))
}

/// OpenAI's clients show a reason only if `error` is an object, and TGI's only if it is text.
pub async fn restate_errors(request: Request, next: Next) -> Response {
    let restates =
        !has_agent(request.headers(), HUB_AGENTS) && !has_agent(request.headers(), PLAIN_AGENTS);
    let response = next.run(request).await;
    if !restates || response.status().is_success() {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let mut bytes = to_bytes(body, usize::MAX).await.unwrap_or_default();
    if let Ok(mut body @ Value::Object(_)) = serde_json::from_slice(&bytes) {
        let (message, kind) = (&body["message"], &body["error_type"]);
        body["error"] = json!({"message": message, "type": kind, "param": null, "code": kind});
        bytes = body.to_string().into();
        parts.headers.remove(header::CONTENT_LENGTH);
    }
    Response::from_parts(parts, bytes.into())
}

pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"object": "list", "data": [describe(&app.loaded()?.models.only()?.id)]})))
}

pub async fn model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let id = &app.loaded()?.models.only()?.id;
    if name.is_ok_and(|Path(name)| name == *id) {
        return Ok(Json(describe(id)));
    }
    Err(ApiError::new(Kind::NoModel, "no model has that name").fix("/v1/models lists this one."))
}

fn describe(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": id})
}
