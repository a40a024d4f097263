//! Which path goes to which adapter.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};

use crate::app::App;
use crate::body::discard;
use crate::error::{ApiError, Kind};
use crate::exchange::{Adapter, handle};
use crate::sagemaker::{self, Invocations, runtime};
use crate::{cross_site, info, openai, openapi, tgi, toolkit, ui};

pub fn router(app: &Arc<App>) -> Router {
    Router::new()
        // SageMaker's container contract, and its runtime API.
        .route("/ping", get(sagemaker::ping).post(sagemaker::ping))
        .route("/invocations", to(Invocations))
        .route("/execution-parameters", get(sagemaker::execution_parameters))
        .route("/endpoints/{name}/invocations", post(runtime::invoke))
        .route("/endpoints/{name}/invocations-response-stream", post(runtime::invoke_streamed))
        .route("/endpoints/{name}/async-invocations", post(runtime::invoke_async))
        // The toolkit, on SageMaker and on Inference Endpoints; and multi-model endpoints.
        .route("/predict", to(Invocations))
        .route("/predictions/{name}", post(toolkit::invoke))
        .route("/{name}/predict", post(toolkit::invoke))
        .route("/models", get(toolkit::list).post(toolkit::load))
        .route("/models/{name}", get(toolkit::describe).delete(toolkit::unload))
        .route("/models/{name}/invoke", post(toolkit::invoke))
        // TGI.
        .route("/", to(Invocations).get(tgi::health))
        .route("/generate", to(tgi::Generate { stream: false }))
        .route("/generate_stream", to(tgi::Generate { stream: true }))
        .route("/tokenize", to(tgi::Tokenize))
        .route("/chat_tokenize", to(tgi::ChatTokenize))
        .route("/vertex", to(tgi::Vertex))
        .route("/health", get(tgi::health))
        .route("/info", get(info::info))
        .route("/metrics", get(tgi::metrics))
        .route("/docs", get(openapi::page))
        .route("/api-doc/openapi.json", get(openapi::document))
        .nest("/v1", openai_routes())
        .route("/ui", get(ui::page))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(app.config.origins.cors())
        .layer(from_fn_with_state(Arc::clone(app), cross_site::guard))
        .with_state(Arc::clone(app))
}

fn openai_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/chat/completions", to(openai::Api::Chat))
        .route("/completions", to(openai::Api::Completions))
        .route("/embeddings", to(openai::Embeddings))
        .route("/models", get(openai::models))
        .route("/models/{*name}", get(openai::model))
        .route_layer(from_fn(openai::restate_errors))
}

fn to(adapter: impl Adapter + Copy) -> MethodRouter<Arc<App>> {
    post(move |State(app), request| handle(app, request, adapter))
}

async fn no_route(request: Request) -> Response {
    let error = ApiError::new(Kind::NoRoute, "there is no such route").fix("/docs lists them.");
    discard(request).await;
    error.into_response()
}

async fn wrong_method(request: Request) -> Response {
    let problem = format!("this route does not take {}", request.method());
    discard(request).await;
    ApiError::new(Kind::WrongMethod, problem).fix("/docs lists the methods.").into_response()
}
