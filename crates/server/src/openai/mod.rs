//! OpenAI's chat, completions and models.

mod read;
mod write;

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::{ApiError, Kind};
use crate::exchange::{Adapter, Exchange};
use crate::json::off_thread_if_long;
use crate::reply::{Reply, Style};
pub use read::{RENAMED, SAME_NAME};
use write::Writer;

/// About what a token takes in an answer that has log-probabilities.
const SCORE_BYTES: usize = 64;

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
        let ask = self.read(body, &exchange.app.config)?;
        // TGI names the role in every chunk, but OpenAI's own libraries would join the names.
        let role_once = exchange.headers.contains_key("x-stainless-lang");
        let writer = Writer::new(self, &ask, &exchange.ready.model.id, role_once);
        if ask.stream {
            let streamed = exchange.service().stream(ask.request).await?;
            return Ok(Reply::events(writer.chunks(streamed), Style::OpenAi));
        }
        let generated = exchange.service().generate(ask.request).await?;
        let scored = generated.usage.generated_tokens * SCORE_BYTES;
        let json = off_thread_if_long(scored, || writer.whole(&generated));
        Ok(Reply::json(json, generated.usage, generated.notices))
    }
}

impl Adapter for Api {
    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        let body = exchange.json()?;
        self.answer_body(exchange, body).await
    }
}

pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"object": "list", "data": [describe(&app.loaded()?.model.id)]})))
}

pub async fn model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let id = &app.loaded()?.model.id;
    if name.is_ok_and(|Path(name)| name == *id) {
        return Ok(Json(describe(id)));
    }
    Err(ApiError::new(Kind::NoModel, "no model has that name").fix("/v1/models lists this one."))
}

fn describe(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": id})
}
