//! `GET /info`: TGI's fields, and ours.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use handler::Runner;
use serde_json::{Value, json};

use crate::app::{App, Models};
use crate::error::ApiError;
use crate::model::Model;

pub async fn info(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let (ready, config) = (app.loaded()?, &app.config);
    let mut info = json!({
        "max_concurrent_requests": ready.running,
        "max_client_batch_size": config.most_prompts(false),
        "router": "plimsoll",
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
        "max_queued_requests": ready.waiting,
        "payload_limit": ready.payload_limit,
        "deadline_seconds": config.deadline.as_secs_f64(),
        "stream_deadline_seconds": config.stream_deadline.as_secs_f64(),
    });
    let more = match &ready.models {
        Models::One(model) => describe(model),
        Models::Many(registry) => registry.describe(),
    };
    for (key, value) in more.as_object().into_iter().flatten() {
        info[key] = value.clone();
    }
    Ok(Json(info))
}

/// What only an engine has is null without one.
fn describe(model: &Model) -> Value {
    let service = model.served.service();
    let (limits, settings) = (service.map(|it| it.limits()), service.map(|it| it.settings()));
    let task = match &model.serving.runner {
        Runner::Fallback { task, .. } => Some(task.clone()),
        Runner::Engine | Runner::Script => service.map(|service| service.task().to_string()),
    };
    json!({
        "model_id": model.id,
        "model_sha": model.commit,
        "model_pipeline_tag": service.and_then(|service| service.pipeline_tag()),
        "max_best_of": settings.map(|settings| settings.max_best_of),
        "max_stop_sequences": settings.map(|settings| settings.most_stops(false)),
        "max_input_tokens": limits.map(|limits| limits.max_input_tokens),
        "max_total_tokens": limits.map(|limits| limits.max_total_tokens),
        "validation_workers": settings.map(|settings| settings.validation_workers),
        "task": task,
        "dialect": model.dialect().to_string(),
        "serving": model.serving.json(),
        "plan": model.plan,
    })
}
