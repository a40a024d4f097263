//! The one list of routes, from which come the router, the OpenAPI document and `/docs`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use axum::{Extension, Json, Router};
use tasks::Dialect;
use wire::openai::{self, Api, embeddings, responses};
use wire::openapi::{self, Operation};
use wire::{ApiError, Kind, Read, tei, tgi};

use crate::app::App;
use crate::error::Refusal;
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
    vec![
        // SageMaker's container contract, and its runtime API.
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
        // The toolkit, on SageMaker and on Inference Endpoints; and multi-model endpoints.
        post("/predict", invoke, same).invokes(),
        post("/predictions/{name}", models::invoke, same).invokes(),
        post("/{name}/predict", models::invoke, same).invokes(),
        get("/models", models::list, "The toolkit's list of models").gives("Object"),
        post("/models", models::load, "Load a model, on a multi-model server")
            .takes("LoadRequest")
            .gives("Object"),
        get("/models/{name}", models::describe, "A model's name and source").gives("Object"),
        route(Method::DELETE, "/models/{name}", models::unload, "Unload a model").gives("Object"),
        post(
            "/models/{name}/invoke",
            models::invoke,
            "The same as /invocations, for one model of several",
        )
        .invokes(),
        // Adapters, as SageMaker and vLLM load them.
        post("/adapters", adapters::register, "Load an adapter")
            .takes("AdapterRequest")
            .gives("Object"),
        get("/adapters", adapters::list, "The adapters that are loaded").gives("Object"),
        get("/adapters/{name}", adapters::describe, "One adapter of that list").gives("AnyAnswer"),
        post("/adapters/{name}/update", adapters::update, "Pin, preload or replace an adapter")
            .takes("AdapterRequest")
            .gives("Object"),
        route(Method::DELETE, "/adapters/{name}", adapters::unregister, "Unload an adapter")
            .gives("Object"),
        post("/v1/load_lora_adapter", adapters::load_for_vllm, "Load an adapter")
            .takes("LoraRequest")
            .or(&["text/plain"]),
        post("/v1/unload_lora_adapter", adapters::unload_for_vllm, "Unload an adapter")
            .takes("LoraRequest")
            .or(&["text/plain"]),
        // TGI.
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
        get("/health", info::health, "The same as /ping"),
        get("/info", info::info, "The model, the limits and the memory plan").gives("Object"),
        get("/metrics", info::metrics, "Prometheus metrics").or(&["text/plain"]),
        get("/docs", || async { Html(openapi::page(&operations())) }, "This list of routes")
            .or(HTML),
        get(
            "/api-doc/openapi.json",
            || async { Json(openapi::document(&operations())) },
            "The OpenAPI document",
        )
        .gives("Object"),
        // TEI, and vLLM's ranking.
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
        // OpenAI.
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
        get("/ui", ui::page, "The memory plan and the load, as a page").or(HTML),
    ]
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
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(app.config.origins.cors())
        .layer(from_fn_with_state(Arc::clone(app), guard))
        .with_state(Arc::clone(app))
}

fn operations() -> Vec<Operation> {
    routes().into_iter().map(|route| route.0).collect()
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

    fn or(self, other_answers: &'static [&'static str]) -> Self {
        Self(Operation { other_answers, ..self.0 }, self.1)
    }

    /// Among several models, a request that names none goes to the only one with such a task.
    /// Without this, any model suits the route.
    fn serves(self, tasks: Serves) -> Self {
        Self(self.0, self.1.route_layer(Extension(tasks)))
    }

    fn invokes(self) -> Self {
        self.takes("AnyRequest").gives("AnyAnswer").or(ANY_FORMAT)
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
