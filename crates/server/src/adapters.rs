//! The routes that load, list and unload adapters: SageMaker's, and vLLM's.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, Request, State};
use axum::http::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};
use tasks::{Adapter, LoadError, Service};
use wire::{ApiError, Kind};

use crate::app::{App, Models};
use crate::error::Refusal;
use crate::exchange::authorize;
use crate::roster::Member;
use crate::upload::Upload;

const ORDER_BYTES: usize = 8 << 10;
const PAGE_ADAPTERS: usize = 100;

type Name = Result<Path<String>, PathRejection>;

/// The fields of every route that changes an adapter, under SageMaker's names and vLLM's.
#[derive(Deserialize)]
struct Order {
    #[serde(default, alias = "lora_name")]
    name: String,
    #[serde(alias = "lora_path")]
    src: Option<String>,
    preload: Option<bool>,
    pin: Option<bool>,
    #[serde(default)]
    load_inplace: bool,
}

#[derive(Deserialize)]
pub struct Page {
    limit: Option<NonZeroUsize>,
    /// The last name of the page before.
    next_page_token: Option<String>,
}

pub async fn register(
    State(app): State<Arc<App>>,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    let (service, order) = read(&app, request).await?;
    let adapter = load(&app, service, &order).await?;
    Ok(status(&adapter.name, "registered"))
}

pub async fn update(
    State(app): State<Arc<App>>,
    name: Name,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    let (service, order) = read(&app, request).await?;
    let adapter = find(service, name)?;
    let pin = order.pin.or(Some(adapter.is_pinned()));
    let order = Order { name: adapter.name.clone(), pin, load_inplace: true, ..order };
    match order.src {
        Some(_) => drop(load(&app, service, &order).await?),
        None => place(service, &adapter, &order).await,
    }
    Ok(status(&adapter.name, "updated"))
}

pub async fn unregister(
    State(app): State<Arc<App>>,
    name: Name,
    headers: HeaderMap,
) -> Result<Json<Value>, Refusal> {
    let name = text(name);
    unload(service(&app, &headers)?, &name)?;
    Ok(status(&name, "unregistered"))
}

pub async fn list(
    State(app): State<Arc<App>>,
    page: Result<Query<Page>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Json<Value>, Refusal> {
    let Query(page) = page.map_err(|error| ApiError::new(Kind::Malformed, error.body_text()))?;
    let mut all = service(&app, &headers)?.model.adapters.all();
    all.retain(|it| page.next_page_token.as_ref().is_none_or(|last| it.name > *last));
    let limit = page.limit.map_or(PAGE_ADAPTERS, usize::from);
    let mut list = json!({"adapters": Vec::from_iter(all.iter().take(limit).map(|it| entry(it)))});
    if all.len() > limit {
        list["nextPageToken"] = all[limit - 1].name.as_str().into();
    }
    Ok(Json(list))
}

pub async fn describe(
    State(app): State<Arc<App>>,
    name: Name,
    headers: HeaderMap,
) -> Result<Json<Value>, Refusal> {
    Ok(Json(json!([entry(&*find(service(&app, &headers)?, name)?)])))
}

pub async fn load_for_vllm(
    State(app): State<Arc<App>>,
    request: Request,
) -> Result<String, Refusal> {
    let (service, order) = read(&app, request).await?;
    let adapter = load(&app, service, &order).await.map_err(|mut error| {
        if error.kind == Kind::Conflict {
            error.kind = Kind::Malformed;
            error = error.fix("Or set `load_inplace` to replace it.");
        }
        error
    })?;
    Ok(format!("Success: adapter '{}' is loaded.", adapter.name))
}

pub async fn unload_for_vllm(
    State(app): State<Arc<App>>,
    request: Request,
) -> Result<String, Refusal> {
    let (service, order) = read(&app, request).await?;
    if order.name.is_empty() {
        return Err(ApiError::new(Kind::Malformed, "`lora_name` is missing").into());
    }
    unload(service, &order.name)?;
    Ok(format!("Success: adapter '{}' is unloaded.", order.name))
}

/// The order in a JSON body, or else in the query string.
async fn read(app: &App, request: Request) -> Result<(&Arc<Service>, Order), ApiError> {
    let (parts, body) = request.into_parts();
    let mut upload = Upload::new(&parts.headers, body);
    let order = async {
        let service = service(app, &parts.headers)?;
        let lease = app.ready()?.budget.lease();
        let body = upload.read(ORDER_BYTES, app.config.stall_timeout, lease).await?;
        let order = match body.trim_ascii() {
            b"" | b"{}" => {
                Query::try_from_uri(&parts.uri).map(|it| it.0).map_err(|it| it.body_text())
            }
            body => serde_json::from_slice(body).map_err(|error| error.to_string()),
        };
        Ok((service, order.map_err(|problem| ApiError::new(Kind::Malformed, problem))?))
    };
    let order = order.await;
    if order.is_err() {
        upload.drain().await;
    }
    order
}

async fn load(app: &App, service: &Arc<Service>, order: &Order) -> Result<Arc<Adapter>, ApiError> {
    let Some(path) = order.src.clone().filter(|path| !path.is_empty() && !order.name.is_empty())
    else {
        return Err(ApiError::new(Kind::Malformed, "the adapter's name or its path is missing")
            .fix("Give `name` and `src`, or on vLLM's route `lora_name` and `lora_path`."));
    };
    let models = &app.loaded()?.models;
    let taken = match models {
        // A request's `model` finds an adapter in any letter case.
        Models::Listed(roster) => {
            let is_its = |it: &Member| it.model.id.eq_ignore_ascii_case(&order.name);
            roster.members.iter().any(is_its).then_some("that name is a model's")
        }
        _ => (order.name == models.only()?.id).then_some("that name is the base's"),
    };
    if let Some(problem) = taken {
        return Err(ApiError::new(Kind::Malformed, problem).fix("Choose another."));
    }
    let turn = Arc::clone(&service.model.adapters.loading).lock_owned().await;
    let model = Arc::clone(&service.model);
    let name = order.name.clone();
    let replaces = order.load_inplace;
    let loaded = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        model.adapters.load(&name, &path, replaces)
    });
    let adapter = loaded.await.map_err(tasks::Error::from)?.map_err(|error| {
        let kind = match error {
            LoadError::NoSlots => Kind::WrongMethod,
            LoadError::BadName(_) => Kind::Malformed,
            LoadError::Taken => Kind::Conflict,
            LoadError::Full => Kind::NoRoom,
            LoadError::Forbidden(_) => Kind::Forbidden,
            LoadError::Missing(_) => Kind::NoModel,
            LoadError::Refused(_) => Kind::Generation,
        };
        ApiError::new(kind, error.to_string())
    })?;
    tracing::info!("the adapter `{}` is loaded", adapter.name);
    place(service, &adapter, order).await;
    Ok(adapter)
}

async fn place(service: &Service, adapter: &Adapter, order: &Order) {
    adapter.pin(order.pin == Some(true));
    if order.preload != Some(false) {
        service.engine.preload(&adapter.lora).await;
    }
}

fn unload(service: &Service, name: &str) -> Result<(), ApiError> {
    service.model.adapters.unload(name).then_some(()).ok_or_else(not_loaded)?;
    tracing::info!("the adapter `{name}` is unloaded");
    Ok(())
}

fn service<'a>(app: &'a App, headers: &HeaderMap) -> Result<&'a Arc<Service>, ApiError> {
    authorize(app, headers)?;
    match &app.loaded()?.models {
        Models::Listed(roster) => roster.with_adapters(headers)?.model.service(),
        models => models.only()?.service(),
    }
}

fn find(service: &Service, name: Name) -> Result<Arc<Adapter>, ApiError> {
    service.model.adapters.get(&text(name)).ok_or_else(not_loaded)
}

fn not_loaded() -> ApiError {
    ApiError::new(Kind::NoModel, "no adapter has that name").fix("GET /adapters lists them.")
}

/// No adapter has the empty name.
fn text(name: Name) -> String {
    name.map(|Path(name)| name).unwrap_or_default()
}

fn status(name: &str, done: &str) -> Json<Value> {
    Json(json!({"status": format!("Adapter {name} {done}")}))
}

fn entry(adapter: &Adapter) -> Value {
    json!({"name": adapter.name, "src": adapter.source, "pin": adapter.is_pinned()})
}
