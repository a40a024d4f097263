//! The routes that name a model: the toolkit's, OpenAI's, and SageMaker's for a multi-model endpoint.

use std::sync::Arc;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, Request, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tasks::Dialect;

use crate::app::{App, Models};
use crate::error::Refusal;
use crate::exchange::authorize;
use crate::model::Model;
use crate::net::Connection;
use crate::registry::Registry;
use crate::respond::{Endpoint, handle};
use crate::roster::Member;
use crate::upload::{Upload, discard};
use wire::{ApiError, Kind};

/// What the toolkit calls a model that comes from SageMaker's folder.
const USUAL_NAME: &str = "model";
const PAGE_MODELS: usize = 100;
const ORDER_BYTES: usize = 8 << 10;
const NAME_BYTES: usize = 1024;

type Name = Result<Path<String>, PathRejection>;

#[derive(Deserialize)]
pub struct Page {
    limit: Option<std::num::NonZeroUsize>,
    /// The last name of the page before.
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
struct Order {
    model_name: String,
    url: String,
}

/// An item of the toolkit's list.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    model_name: String,
    model_url: String,
}

impl Entry {
    fn new(model_name: String, model: &Model) -> Self {
        Self { model_name, model_url: model.id.clone() }
    }
}

impl From<&Member> for Entry {
    fn from(member: &Member) -> Self {
        Self { model_name: member.model.id.clone(), model_url: member.source.clone() }
    }
}

pub async fn invoke(State(app): State<Arc<App>>, name: Name, mut request: Request) -> Response {
    match find(&app, &text(name)) {
        Ok((_, model)) => {
            request.extensions_mut().insert(model);
            handle(app, request, Endpoint::Invocations).await
        }
        Err(error) => {
            discard(request).await;
            Refusal(error).into_response()
        }
    }
}

pub async fn list(
    State(app): State<Arc<App>>,
    page: Result<Query<Page>, QueryRejection>,
) -> Result<Json<Value>, Refusal> {
    let Query(page) = page.map_err(|error| ApiError::new(Kind::Malformed, error.body_text()))?;
    let mut models = match &app.loaded()?.models {
        Models::One(model) => vec![Entry::new(name_of(model), model)],
        Models::Many(registry) => {
            registry.named().into_iter().map(|(name, model)| Entry::new(name, &model)).collect()
        }
        Models::Listed(roster) => roster.members.iter().map(Entry::from).collect(),
    };
    models.sort_by(|one, other| one.model_name.cmp(&other.model_name));
    models.retain(|it| page.next_page_token.as_ref().is_none_or(|last| it.model_name > *last));
    let limit = page.limit.map_or(PAGE_MODELS, usize::from);
    let mut list = json!({"models": models[..limit.min(models.len())]});
    if models.len() > limit {
        list["nextPageToken"] = models[limit - 1].model_name.as_str().into();
    }
    Ok(Json(list))
}

pub async fn describe(State(app): State<Arc<App>>, name: Name) -> Result<Json<Value>, Refusal> {
    Ok(Json(json!(find(&app, &text(name))?.0)))
}

pub async fn list_for_openai(State(app): State<Arc<App>>) -> Result<Json<Value>, Refusal> {
    Ok(Json(json!({"object": "list", "data": openai_models(&app)?})))
}

pub async fn describe_for_openai(
    State(app): State<Arc<App>>,
    name: Name,
) -> Result<Json<Value>, Refusal> {
    let name = text(name);
    let found = openai_models(&app)?.into_iter().find(|model| model["id"] == name);
    let missing =
        ApiError::new(Kind::NoModel, "no model has that name").fix("/v1/models lists them.");
    Ok(Json(found.ok_or(missing)?))
}

/// Each model, and then its adapters as vLLM lists them.
fn openai_models(app: &App) -> Result<Vec<Value>, ApiError> {
    let mut models = Vec::new();
    for base in app.loaded()?.models.fixed()? {
        models.push(wire::openai::model(&base.id));
        for adapter in base.served.service().iter().flat_map(|it| it.model.adapters.all()) {
            let mut model = wire::openai::model(&adapter.name);
            model["root"] = adapter.source.as_str().into();
            model["parent"] = base.id.as_str().into();
            models.push(model);
        }
    }
    Ok(models)
}

pub async fn load(
    State(app): State<Arc<App>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
) -> Response {
    let (parts, body) = request.into_parts();
    let mut upload = Upload::new(&parts.headers, body);
    let order = async {
        let (registry, lease) = (registry(&app, &parts.headers)?, app.ready()?.budget.lease());
        let body = upload.read(ORDER_BYTES, app.config.stall_timeout, lease).await?;
        Ok::<_, ApiError>((registry, read_order(&body)?))
    };
    let loaded = match order.await {
        Ok((registry, Order { model_name, url })) => {
            let _busy = connection.busy();
            registry.load(model_name, url).await
        }
        Err(error) => {
            upload.drain().await;
            Err(error)
        }
    };
    status(loaded, "Model loaded")
}

pub async fn unload(
    State(app): State<Arc<App>>,
    Extension(connection): Extension<Arc<Connection>>,
    name: Name,
    headers: HeaderMap,
) -> Response {
    let _busy = connection.busy();
    status(async { registry(&app, &headers)?.unload(text(name)).await }.await, "Model unloaded")
}

fn read_order(body: &[u8]) -> Result<Order, ApiError> {
    let malformed = |problem| {
        ApiError::new(Kind::Malformed, problem)
            .fix(r#"Send {"model_name": "NAME", "url": "FOLDER"}."#)
    };
    let order: Order =
        serde_json::from_slice(body).map_err(|error| malformed(error.to_string()))?;
    match order.model_name.len() {
        1..=NAME_BYTES => Ok(order),
        bytes => Err(malformed(format!("the name has {bytes} bytes, not 1 to {NAME_BYTES}"))),
    }
}

fn status(result: Result<(), ApiError>, success: &str) -> Response {
    match result {
        Ok(()) => Json(json!({"status": success})).into_response(),
        Err(error) => error.response(Dialect::Toolkit).into_response(),
    }
}

fn registry<'a>(app: &'a App, headers: &HeaderMap) -> Result<&'a Arc<Registry>, ApiError> {
    authorize(app, headers)?;
    let refusal = |problem| {
        ApiError::new(Kind::WrongMethod, problem)
            .fix("To load and unload models, start it with --multi-model.")
    };
    match &app.loaded()?.models {
        Models::Many(registry) => Ok(registry),
        Models::One(_) => Err(refusal("this server has just one model")),
        Models::Listed(_) => Err(refusal("this server has just the models of its file")),
    }
}

/// No model has the empty name.
fn text(name: Name) -> String {
    name.map(|Path(name)| name).unwrap_or_default()
}

fn name_of(model: &Model) -> String {
    if model.commit.is_some() { model.id.replace('/', "__") } else { USUAL_NAME.to_owned() }
}

fn find(app: &App, name: &str) -> Result<(Entry, Arc<Model>), ApiError> {
    match &app.loaded()?.models {
        Models::Many(registry) => registry.get(name).map(|it| (Entry::new(name.into(), &it), it)),
        Models::Listed(roster) => roster.get(name).map(|it| (it.into(), Arc::clone(&it.model))),
        Models::One(model) if name == USUAL_NAME || name == name_of(model) => {
            Ok((Entry::new(name_of(model), model), Arc::clone(model)))
        }
        Models::One(model) => Err(ApiError::new(Kind::NoModel, "no model has that name")
            .fix(format!("This server's is `{}`.", name_of(model)))),
    }
}
