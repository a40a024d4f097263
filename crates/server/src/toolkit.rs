//! The routes of the toolkit's model server that name a model.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::app::{App, Model};
use crate::body::discard;
use crate::error::{ApiError, Kind};
use crate::exchange::handle;
use crate::sagemaker::Invocations;

/// What the toolkit calls a model that comes from SageMaker's folder.
const USUAL_NAME: &str = "model";

type Name = Result<Path<String>, PathRejection>;

pub async fn invoke(State(app): State<Arc<App>>, name: Name, request: Request) -> Response {
    match find(&app, name) {
        Ok(_) => handle(app, request, Invocations).await,
        Err(error) => {
            discard(request).await;
            error.into_response()
        }
    }
}

pub async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let model = &app.loaded()?.model;
    Ok(Json(json!({"models": [{"modelName": name_of(model), "modelUrl": model.id}]})))
}

pub async fn describe(State(app): State<Arc<App>>, name: Name) -> Result<Json<Value>, ApiError> {
    let model = find(&app, name)?;
    Ok(Json(json!({"modelName": name_of(model), "modelUrl": model.id})))
}

fn name_of(model: &Model) -> String {
    if model.commit.is_some() { model.id.replace('/', "__") } else { USUAL_NAME.to_owned() }
}

fn find(app: &App, name: Name) -> Result<&Model, ApiError> {
    let model = &app.loaded()?.model;
    if name.is_ok_and(|Path(name)| name == USUAL_NAME || name == name_of(model)) {
        return Ok(model);
    }
    Err(ApiError::new(Kind::NoModel, "no model has that name")
        .fix(format!("This server's is `{}`.", name_of(model))))
}
