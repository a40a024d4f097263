//! The routes that report on the server: health, metrics, and `/info` with TGI's fields and ours.

use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::admission::Traffic;
use crate::app::{App, Models};
use crate::error::Refusal;
use crate::model::Model;
use crate::observe::{exposition, labelled};
use crate::roster::Member;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use tasks::Dialect;

/// How long `/info` waits for a fingerprint that is still being computed. Then it says null.
const FINGERPRINT_WAIT: Duration = Duration::from_secs(1);

/// Reads a few flags and takes no lock that work holds, so it never waits.
pub async fn health(State(app): State<Arc<App>>) -> Response {
    let Err(error) = app.ready() else { return ().into_response() };
    let mut body = error.body(Dialect::Tgi);
    (body["error"], body["error_type"]) =
        ("unhealthy".into(), if app.config.is_tei { "Unhealthy" } else { "healthcheck" }.into());
    (error.kind.status(Dialect::Tgi), Json(body)).into_response()
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, Refusal> {
    let ready = app.loaded()?;
    let models = ready.models.all();
    let load =
        |traffic: &Traffic, models: &[_]| traffic.metrics.of_models(models, traffic.queue.length());
    let families = match &ready.models {
        Models::Listed(roster) => {
            let own = |Member { model, traffic, .. }: &Member| {
                labelled(load(traffic, from_ref(model)), &model.id, app.check(model).is_ok())
            };
            roster.members.iter().flat_map(own).chain(ready.traffic.metrics.of_requests()).collect()
        }
        Models::One(_) | Models::Many(_) => load(&ready.traffic, &models),
    };
    let text = exposition(families, models.len(), ready.budget.used());
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

pub async fn info(State(app): State<Arc<App>>) -> Result<Json<Value>, Refusal> {
    let (ready, config) = (app.loaded()?, &app.config);
    let usual_batch = if config.is_tei {
        wire::tei::MAX_CLIENT_BATCH_SIZE
    } else {
        wire::tgi::MAX_CLIENT_BATCH_SIZE
    };
    let mut info = json!({
        "max_concurrent_requests": ready.traffic.running,
        "max_client_batch_size": config.max_client_batch_size.unwrap_or(usual_batch),
        "router": "plimsoll",
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
        "max_queued_requests": ready.traffic.waiting,
        "payload_limit": ready.payload_limit,
        "deadline_seconds": config.deadline.as_secs_f64(),
        "stream_deadline_seconds": config.stream_deadline.as_secs_f64(),
    });
    let more = match &ready.models {
        Models::One(model) => describe(model).await,
        Models::Listed(roster) => {
            let models = roster.members.iter().map(|member| describe_member(&app, member));
            json!({"models": join_all(models).await, "plan": roster.plan})
        }
        Models::Many(registry) => registry.describe(),
    };
    for (key, value) in more.as_object().into_iter().flatten() {
        info[key] = value.clone();
    }
    Ok(Json(info))
}

async fn describe_member(app: &App, Member { model, source, traffic }: &Member) -> Value {
    let mut info = describe(model).await;
    info["name"] = model.id.as_str().into();
    info["model_id"] = source.as_str().into();
    info["max_concurrent_requests"] = traffic.running.into();
    info["max_queued_requests"] = traffic.waiting.into();
    info["outage"] = app.check(model).err().map(|error| error.problem).into();
    info
}

/// What only an engine has is null without one.
async fn describe(model: &Model) -> Value {
    let fingerprint = tokio::time::timeout(FINGERPRINT_WAIT, model.fingerprint.get()).await;
    let info = model.served.service().map(|service| &service.model);
    let limits = info.map(|info| &info.limits);
    let settings = info.map(|info| &info.settings);
    let mut fields = json!({
        "model_fingerprint": fingerprint.ok(),
        "model_id": model.id,
        "model_sha": model.commit,
        "model_pipeline_tag": info.and_then(|info| info.pipeline_tag.as_ref()),
        "max_best_of": settings.map(|settings| settings.max_best_of),
        "max_stop_sequences": settings.map(|settings| settings.most_stops(false)),
        "max_input_tokens": limits.map(|limits| limits.max_input_tokens),
        "max_total_tokens": limits.map(|limits| limits.max_total_tokens),
        "validation_workers": settings.map(|settings| settings.validation_workers),
        "chat_markers": info.and_then(|info| Some(info.tokenizer.chat_template()?.markers())),
        "task": model.task_name(),
        "dialect": model.dialect().to_string(),
        "serving": model.serving.json(),
        "plan": model.plan,
    });
    let of_tei = info
        .zip(model.plan.as_ref())
        .map(|(info, plan)| wire::tei::info(info, &model.id, &plan.precision.float.to_string()));
    for (key, value) in of_tei.iter().filter_map(Value::as_object).flatten() {
        fields[key] = value.clone();
    }
    fields
}
