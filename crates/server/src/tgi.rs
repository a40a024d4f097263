//! The routes of text-generation-inference.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tasks::{Call, Dialect, Input, Notices, Request, Route, TextToken, Usage, with_defaults};

use crate::app::App;
use crate::error::ApiError;
use crate::exchange::{Adapter, Exchange};
use crate::json::off_thread_if_long;
use crate::openai::Api;
use crate::reply::{Reply, Style};

/// What a listed token takes, with its JSON, for each byte of text.
const LISTED_TOKEN_BYTES: usize = 128;

#[derive(Clone, Copy)]
pub struct Generate {
    pub stream: bool,
}

impl Adapter for Generate {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        let body = with_defaults(exchange.json()?, &exchange.app.config.parameters);
        let mut call = exchange.service()?.parse(body, Route::Generate)?;
        if call.stream && !self.stream {
            call.request.notices.ignored("stream", "streams come from /generate_stream");
        }
        call.stream = self.stream;
        answer(exchange, call).await
    }
}

/// Answers a body of either container, whole or in TGI's events.
pub async fn answer(exchange: &mut Exchange, call: Call) -> Result<Reply, ApiError> {
    if call.stream {
        Ok(Reply::events(exchange.service()?.answer_stream(call).await?, Style::Tgi))
    } else {
        Ok(exchange.service()?.answer(call).await?.into())
    }
}

#[derive(Clone, Copy)]
pub struct Tokenize;

impl Adapter for Tokenize {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        let body = with_defaults(exchange.json()?, &exchange.app.config.parameters);
        let request = exchange.service()?.parse(body, Route::Generate)?.request;
        tokenize(exchange, request, |_, tokens| serde_json::to_string(tokens)).await
    }
}

#[derive(Clone, Copy)]
pub struct ChatTokenize;

impl Adapter for ChatTokenize {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        #[derive(serde::Serialize)]
        struct Tokenized<'a> {
            tokenize_response: &'a [TextToken],
            templated_text: &'a str,
        }
        let request = Api::Chat.read(exchange.json()?, &exchange.app.config)?.request;
        tokenize(exchange, request, |templated_text, tokenize_response| {
            serde_json::to_string(&Tokenized { tokenize_response, templated_text })
        })
        .await
    }
}

async fn tokenize(
    exchange: &mut Exchange,
    request: Request,
    write: impl FnOnce(&str, &[TextToken]) -> serde_json::Result<String>,
) -> Result<Reply, ApiError> {
    let Ok([input]) = <[Input; 1]>::try_from(request.inputs) else {
        return Err(ApiError::invalid("`inputs` must be one text, not a list"));
    };
    // Beyond this the service refuses a text, or it is one of long tokens.
    let bytes = exchange.body_bytes.min(256 << 10);
    exchange.lease.grow(bytes * LISTED_TOKEN_BYTES)?;
    let (text, tokens) = exchange.service()?.tokenize(input, request.parameters).await?;
    let json = off_thread_if_long(text.len(), || write(&text, &tokens));
    let (input_characters, input_tokens) = (text.chars().count(), tokens.len());
    let usage = Usage { input_characters, input_tokens, ..Usage::default() };
    Ok(Reply::json(json.expect("every key is a string"), usage, request.notices))
}

/// Google Cloud's shape: `{"instances": [BODY, …]}` in, `{"predictions": [TEXT, …]}` out.
#[derive(Clone, Copy)]
pub struct Vertex;

impl Adapter for Vertex {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        let mut body = exchange.json()?;
        let (service, config) = (exchange.service()?, &exchange.app.config);
        let most = config.most_prompts(false);
        let instances = match body.get_mut("instances").map(Value::take) {
            Some(Value::Array(instances)) if (1..=most).contains(&instances.len()) => instances,
            _ => {
                let problem = format!("`instances` must be a list of 1 to {most} request bodies");
                return Err(ApiError::invalid(problem)
                    .fix("For longer lists, raise --max-client-batch-size."));
            }
        };
        let runs = instances.into_iter().map(|instance| async move {
            let request = match Api::of(&instance) {
                Some(api) => api.read(instance, config)?.request,
                None => {
                    let body = with_defaults(instance, &config.parameters);
                    service.parse(body, Route::Generate)?.request
                }
            };
            Ok::<_, ApiError>(service.generate(request).await?)
        });
        let (mut texts, mut usage, mut notices) = (vec![], Usage::default(), Notices::default());
        for generated in futures::future::try_join_all(runs).await? {
            usage.merge(&generated.usage);
            notices.merge(generated.notices);
            let sequences = generated.outputs.into_iter().flat_map(|output| output.sequences);
            texts.extend(sequences.map(|sequence| sequence.text));
        }
        Ok(Reply::json(json!({"predictions": texts}).to_string(), usage, notices))
    }
}

/// Reads a few flags and takes no lock that work holds, so it never waits.
pub async fn health(State(app): State<Arc<App>>) -> Response {
    let Err(error) = app.ready() else { return ().into_response() };
    let mut body = error.body(Dialect::Tgi);
    (body["error"], body["error_type"]) = ("unhealthy".into(), "healthcheck".into());
    (error.kind.status(Dialect::Tgi), Json(body)).into_response()
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, ApiError> {
    let ready = app.loaded()?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], ready.metrics.render(ready)))
}
