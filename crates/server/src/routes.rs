//! The one list of routes, from which come the router and the OpenAPI document.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use axum::{Extension, Json, Router};
use tasks::Dialect;
use wire::openai::{self, Api, embeddings, responses};
use wire::openapi::{self, Offered, Operation};
use wire::{ApiError, Kind, Read, tei, tgi};

use crate::app::{App, Models};
use crate::error::Refusal;
use crate::model::Model;
use crate::observe::Record;
use crate::respond::{Endpoint, handle};
use crate::roster::Serves;
use crate::sagemaker::{self, runtime};
use crate::upload::{Upload, discard};
use crate::{adapters, cross_site, info, models, ui};

const EVENTS: &[&str] = &["text/event-stream"];
const HTML: &[&str] = &["text/html"];
const ANY_FORMAT: &[&str] = &[
    "text/event-stream",
    "application/jsonlines",
    "text/csv",
    "text/plain",
    "application/vnd.amazon.eventstream",
];

fn routes() -> Vec<Route> {
    let invoke = |State(app), request| handle(app, request, Endpoint::Invocations);
    let vertex = |State(app), request| handle(app, request, Endpoint::Vertex);
    let same = "The same as /invocations";
    let sagemaker = vec![
        post("/invocations", invoke, "Answer JSON, JSON Lines, CSV or plain text").invokes(),
        get("/ping", sagemaker::ping, "200 if a request would be answered, else 503"),
        post("/ping", sagemaker::ping, "The same as GET /ping"),
        get(
            "/execution-parameters",
            sagemaker::execution_parameters,
            "What batch transform should send",
        )
        .gives("Object"),
        post("/endpoints/{name}/invocations", runtime::invoke, "SageMaker's InvokeEndpoint")
            .invokes(),
        post(
            "/endpoints/{name}/invocations-response-stream",
            runtime::invoke_streamed,
            "SageMaker's InvokeEndpointWithResponseStream",
        )
        .invokes(),
        post(
            "/endpoints/{name}/async-invocations",
            runtime::invoke_async,
            "Refuse SageMaker's InvokeEndpointAsync",
        ),
    ];
    let toolkit = vec![
        post("/predict", invoke, same).invokes(),
        post("/predictions/{name}", models::invoke, same).invokes(),
        post("/{name}/predict", models::invoke, same).invokes(),
        get("/models", models::list, "The toolkit's list of models").gives("Object"),
        post("/models", models::load, "Load a model, on a multi-model server")
            .takes("LoadRequest")
            .gives("Object"),
        get("/models/{name}", models::describe, "A model's name and source").gives("Object"),
        route(Method::DELETE, "/models/{name}", models::unload, "Unload a model")
            .gives("Object")
            .guarded(),
        post(
            "/models/{name}/invoke",
            models::invoke,
            "The same as /invocations, for one model of several",
        )
        .invokes(),
    ];
    let adapters = vec![
        post("/adapters", adapters::register, "Load an adapter")
            .takes("AdapterRequest")
            .gives("Object"),
        get("/adapters", adapters::list, "The adapters that are loaded").gives("Object").guarded(),
        get("/adapters/{name}", adapters::describe, "One adapter of that list")
            .gives("AnyAnswer")
            .guarded(),
        post("/adapters/{name}/update", adapters::update, "Pin, preload or replace an adapter")
            .takes("AdapterRequest")
            .gives("Object"),
        route(Method::DELETE, "/adapters/{name}", adapters::unregister, "Unload an adapter")
            .gives("Object")
            .guarded(),
        post("/v1/load_lora_adapter", adapters::load_for_vllm, "Load an adapter")
            .takes("LoraRequest")
            .or(&["text/plain"]),
        post("/v1/unload_lora_adapter", adapters::unload_for_vllm, "Unload an adapter")
            .takes("LoraRequest")
            .or(&["text/plain"]),
    ];
    let tgi = vec![
        post("/", invoke, same).invokes(),
        get("/", info::health, "The same as /ping"),
        json("/generate", tgi::generate, "Generate, in TGI's dialect")
            .takes("GenerateRequest")
            .gives("GenerateAnswer")
            .serves(Serves::TEXT),
        json("/generate_stream", tgi::generate_stream, "Generate, with an event for each token")
            .takes("GenerateRequest")
            .or(EVENTS)
            .serves(Serves::TEXT),
        json("/tokenize", tgi::tokenize, "List a text's tokens")
            .takes("GenerateRequest")
            .gives("TextTokens"),
        json("/chat_tokenize", tgi::chat_tokenize, "Render a chat and list its tokens")
            .takes("ChatRequest")
            .serves(Serves::TEXT),
        post("/vertex", vertex, "Answer a list of instances")
            .takes("VertexRequest")
            .gives("Object")
            .serves(Serves::TEXT),
    ];
    let tei = vec![
        json("/embed", tei::embed, "Embed texts").of_tei("EmbedRequest").serves(Serves::EMBEDDINGS),
        json("/embed_all", tei::embed_all, "Embed each token of some texts")
            .of_tei("EmbedRequest")
            .serves(Serves::EMBEDDINGS),
        json("/embed_sparse", tei::embed_sparse, "Embed texts with SPLADE")
            .of_tei("EmbedRequest")
            .serves(Serves::SPARSE),
        json("/similarity", tei::similarity, "Compare a text with others")
            .of_tei("SimilarityRequest")
            .serves(Serves::EMBEDDINGS),
        json("/rerank", tei::rerank, "Rank texts for a query")
            .of_tei("RerankRequest")
            .serves(Serves::RANKS),
        json("/decode", tei::decode, "Turn token ids into text").of_tei("DecodeRequest"),
        json("/embeddings", embeddings::read, "The same as /v1/embeddings")
            .of_tei("EmbeddingRequest")
            .serves(Serves::EMBEDDINGS),
        json("/v1/rerank", tei::rerank, "The same as /rerank")
            .takes("RerankRequest")
            .gives("AnyAnswer")
            .serves(Serves::RANKS),
        json("/v2/rerank", tei::rerank, "The same as /rerank")
            .takes("RerankRequest")
            .gives("AnyAnswer")
            .serves(Serves::RANKS),
    ];
    let openai = vec![
        audio("/v1/audio/transcriptions", false, "OpenAI's transcriptions"),
        audio("/v1/audio/translations", true, "OpenAI's translations into English"),
        json(
            "/v1/chat/completions",
            |context, body| Api::Chat.read(context, body),
            "OpenAI's chat",
        )
        .takes("ChatRequest")
        .or(EVENTS)
        .serves(Serves::TEXT),
        json("/v1/responses", responses::read, "OpenAI's responses, without stored state")
            .takes("ResponseRequest")
            .or(EVENTS)
            .serves(Serves::TEXT),
        json(
            "/v1/completions",
            |context, body| Api::Completions.read(context, body),
            "OpenAI's completions",
        )
        .takes("CompletionRequest")
        .or(EVENTS)
        .serves(Serves::TEXT),
        json("/v1/embeddings", embeddings::read, "OpenAI's embeddings")
            .takes("EmbeddingRequest")
            .serves(Serves::EMBEDDINGS),
        get("/v1/models", models::list_for_openai, "OpenAI's list of models").gives("Object"),
        get("/v1/models/{*name}", models::describe_for_openai, "One model of that list")
            .gives("Object"),
    ];
    let server = vec![
        get("/health", info::health, "The same as /ping"),
        get("/info", info::info, "The model, the limits and the memory plan").gives("Object"),
        get("/metrics", info::metrics, "Prometheus metrics").or(&["text/plain"]),
        get("/ui", ui::page, "A page to try the model, with its load and memory plan").or(HTML),
        get("/docs", ui::docs, "This document, as a page").or(HTML),
        get("/api-doc/openapi.json", document, "The OpenAPI document").gives("Object"),
    ];
    let groups = [
        ("SageMaker", sagemaker),
        ("OpenAI", openai),
        ("TGI", tgi),
        ("TEI and ranking", tei),
        ("The toolkit and several models", toolkit),
        ("Adapters", adapters),
        ("The server", server),
    ];
    let tagged = |(tag, routes): (_, Vec<Route>)| {
        routes.into_iter().map(move |route| Route(Operation { tag, ..route.0 }, route.1))
    };
    groups.into_iter().flat_map(tagged).collect()
}

pub fn router(app: &Arc<App>) -> Router {
    let add = |router: Router<_>, Route(Operation { path, .. }, handler)| match path
        .starts_with("/v1/")
    {
        true => router.route(path, handler.route_layer(from_fn(restate_errors))),
        false if app.config.is_tei => {
            router.route(path, handler.route_layer(from_fn(restate_for_tei)))
        }
        false => router.route(path, handler),
    };
    (routes().into_iter().fold(Router::new(), add))
        .route("/ui/state", on(MethodFilter::GET, ui::state))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(app.config.origins.cors())
        .layer(from_fn_with_state(Arc::clone(app), guard))
        // A browser asks for a module with its `Origin`, and with no header that the page can set.
        // Behind a proxy that renames the server, the guard would take that for another site.
        .merge(ui::files())
        .with_state(Arc::clone(app))
}

async fn document(State(app): State<Arc<App>>) -> Json<serde_json::Value> {
    let offered = |models: &Models| {
        let describe = |model: Arc<Model>| {
            Some(Offered {
                task: model.task()?,
                model: matches!(models, Models::Listed(_)).then(|| model.id.clone()),
                mask_token: model.mask_token(),
            })
        };
        // Any task may be loaded into a multi-model server.
        models.fixed().into_iter().flatten().filter_map(describe).collect()
    };
    let offered = app.loaded().map(|ready| offered(&ready.models)).unwrap_or_default();
    let operations = Vec::from_iter(routes().into_iter().map(|route| route.0));
    Json(openapi::document(&operations, offered))
}

struct Route(Operation, MethodRouter<Arc<App>>);

fn route<T: 'static>(
    method: Method,
    path: &'static str,
    handler: impl Handler<T, Arc<App>>,
    summary: &'static str,
) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("it is a standard method");
    Route(Operation { method, path, summary, ..Operation::default() }, on(filter, handler))
}

fn get<T: 'static>(
    path: &'static str,
    handler: impl Handler<T, Arc<App>>,
    summary: &'static str,
) -> Route {
    route(Method::GET, path, handler, summary)
}

fn post<T: 'static>(
    path: &'static str,
    handler: impl Handler<T, Arc<App>>,
    summary: &'static str,
) -> Route {
    route(Method::POST, path, handler, summary)
}

/// A route whose JSON body a protocol reads.
fn json(path: &'static str, read: Read, summary: &'static str) -> Route {
    post(path, move |State(app), request| handle(app, request, Endpoint::Json(read)), summary)
        .gives("Object")
}

fn audio(path: &'static str, translates: bool, summary: &'static str) -> Route {
    post(
        path,
        move |State(app), request| handle(app, request, Endpoint::Audio { translates }),
        summary,
    )
    .takes("AudioForm")
    .gives("Object")
    .or(&["text/plain", "text/event-stream"])
    .serves(Serves::SPEECH)
}

impl Route {
    fn of_tei(self, schema: &'static str) -> Self {
        Self(self.0, self.1.route_layer(from_fn(restate_for_tei))).takes(schema).gives("AnyAnswer")
    }

    fn takes(self, schema: &'static str) -> Self {
        Self(Operation { body: Some(schema), ..self.0 }, self.1)
    }

    fn gives(self, schema: &'static str) -> Self {
        Self(Operation { answer: Some(schema), ..self.0 }, self.1)
    }

    fn guarded(self) -> Self {
        Self(Operation { is_guarded: true, ..self.0 }, self.1)
    }

    fn or(self, other_answers: &'static [&'static str]) -> Self {
        Self(Operation { other_answers, ..self.0 }, self.1)
    }

    /// Among several models, a request that names none goes to the only one with such a task.
    /// Without this, any model suits the route.
    fn serves(self, tasks: Serves) -> Self {
        Self(self.0, self.1.route_layer(Extension(tasks)))
    }

    fn invokes(self) -> Self {
        self.takes(openapi::ANY_REQUEST).gives("AnyAnswer").or(ANY_FORMAT)
    }
}

/// Keeps other sites' pages out.
async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let config = &app.config;
    let Err(error) = cross_site::check(&request, config.address, &config.hosts, &config.origins)
    else {
        return next.run(request).await;
    };
    let (parts, body) = request.into_parts();
    let record = Record::start(&app, &parts);
    Upload::new(&parts.headers, body).drain().await;
    let mut response = record.refuse(&error, Dialect::Tgi);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}

/// Words an error as OpenAI does, for the clients that need it so.
async fn restate_errors(request: Request, next: Next) -> Response {
    let restates = openai::wants_error_objects(request.headers());
    let response = next.run(request).await;
    if restates { restate(response, openai::error_body) } else { response }
}

async fn restate_for_tei(request: Request, next: Next) -> Response {
    restate(next.run(request).await, tei::error_body)
}

fn restate(mut response: Response, body: fn(&ApiError) -> serde_json::Value) -> Response {
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        *response.body_mut() = body(&error).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

async fn no_route(request: Request) -> Response {
    let error = ApiError::new(Kind::NoRoute, "there is no such route").fix("/docs lists them.");
    discard(request).await;
    Refusal(error).into_response()
}

async fn wrong_method(request: Request) -> Response {
    let problem = format!("this route does not take {}", request.method());
    discard(request).await;
    Refusal(ApiError::new(Kind::WrongMethod, problem).fix("/docs lists the methods."))
        .into_response()
}
