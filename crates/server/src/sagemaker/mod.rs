//! SageMaker's contract with a container, and its runtime API for callers.

mod each;
mod handled;
pub mod invocations;
pub mod runtime;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tasks::Dialect;

use crate::app::{App, Models};
use crate::config::BatchStrategy;
use crate::error::Refusal;

/// A job's parallel requests times its payload may not pass this.
const JOB_MEBIBYTES: usize = 100;
const USUAL_MEBIBYTES: usize = 6;

pub async fn ping(State(app): State<Arc<App>>) -> Response {
    let is_tgi = |models: &Models| models.only().is_ok_and(|it| it.dialect() == Dialect::Tgi);
    if app.ready().is_ok_and(|ready| !is_tgi(&ready.models)) {
        return Json(json!({"status": "Healthy"})).into_response();
    }
    crate::info::health(State(app)).await
}

/// A payload is at least 1 MiB, which may be 20,000 prompts under one timeout. So this asks for
/// one record in each of many requests, which the engine batches just the same.
pub async fn execution_parameters(State(app): State<Arc<App>>) -> Result<Json<Value>, Refusal> {
    let (config, ready) = (&app.config, app.ready()?);
    let strategy = config.batch_strategy.unwrap_or(BatchStrategy::SingleRecord);
    let allowed = (ready.payload_limit >> 20).clamp(1, JOB_MEBIBYTES);
    let payload = match (config.payload_limit, strategy) {
        (Some(_), _) => allowed,
        (None, BatchStrategy::SingleRecord) => allowed.min(USUAL_MEBIBYTES),
        (None, BatchStrategy::MultiRecord) => 1,
    };
    let usual = match strategy {
        BatchStrategy::SingleRecord => ready.traffic.running,
        // One such request fills the engine, and a second would only share its time.
        BatchStrategy::MultiRecord => 1,
    };
    let parallel = config.max_concurrent_transforms.unwrap_or(usual.min(16));
    let (parallel, payload) = match config.payload_limit {
        Some(_) => (parallel.min(JOB_MEBIBYTES / payload), payload),
        None => (parallel, payload.min(JOB_MEBIBYTES / parallel).max(1)),
    };
    Ok(Json(json!({
        "MaxConcurrentTransforms": parallel,
        "BatchStrategy": strategy,
        "MaxPayloadInMB": payload,
    })))
}
