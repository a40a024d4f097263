//! The OpenAPI document.

mod answers;
mod pipelines;
mod requests;
mod schema;

use serde_json::{Map, Value, json};

pub use self::pipelines::{Offered, parameters_name};
pub use self::schema::ANY_REQUEST;
use self::schema::named;
use crate::format::JSON;

const ABOUT_ANY_REQUEST: &str = "The schema gives each parameter's meaning and default. As \
    `application/jsonlines`, each line is one such request. A handler may read other bodies.";

const INTRODUCTION: &str = "SageMaker's, the toolkit's, TGI's, TEI's and OpenAI's routes, on one \
    port. Start with `POST /invocations`, whose examples suit what this server serves.\n\n\
    Some defaults depend on the *dialect*. `/generate` and OpenAI's routes have TGI's, and \
    `/invocations` has the one that `GET /info` names: TGI's or the toolkit's. The server's \
    `--parameters` replace any default. A successful answer may carry notices, such as that its \
    input was cut, in the header `X-Amzn-SageMaker-Custom-Attributes`.";

/// One method of one route, as the server's list of routes describes it.
#[derive(Default)]
pub struct Operation {
    pub method: http::Method,
    pub path: &'static str,
    pub summary: &'static str,
    /// The heading that it is listed under.
    pub tag: &'static str,
    /// Whether `--api-key` guards it even though it reads no body.
    pub is_guarded: bool,
    /// The names of the schemas of its body, which is JSON unless that ends in `Form`, and of its JSON
    /// answer.
    pub body: Option<&'static str>,
    pub answer: Option<&'static str>,
    /// The media types of its other answers.
    pub other_answers: &'static [&'static str],
}

impl Operation {
    fn describe(&self, offered: &[Offered]) -> Value {
        let json = self.answer.map(|name| (JSON.to_owned(), json!({"schema": named(name)})));
        let others = self.other_answers.iter().map(|&it| (it.to_owned(), json!({"schema": {}})));
        let answers: Map<_, _> = json.into_iter().chain(others).collect();
        let error = json!({JSON: {"schema": named("Error")}});
        let mut operation = json!({
            "tags": [self.tag],
            "summary": self.summary,
            "responses": {
                "200": {"description": "The answer", "content": answers},
                "default": {"description": "A refusal or a failure", "content": error},
            },
        });
        if let Some(body) = self.body {
            let media = if body.ends_with("Form") { "multipart/form-data" } else { JSON };
            let content = match body {
                ANY_REQUEST => pipelines::content(offered),
                _ => json!({media: {"schema": named(body)}}),
            };
            operation["requestBody"] = json!({"required": true, "content": content});
            if body == ANY_REQUEST {
                operation["requestBody"]["description"] = ABOUT_ANY_REQUEST.into();
            }
        }
        if self.body.is_some() || self.is_guarded {
            // The empty requirement is for a server that has no key.
            operation["security"] = json!([{"key": []}, {}]);
        }
        if self.path.contains("name}") {
            let description = match self.path.split('/').nth(1) {
                Some("endpoints") => "Any name.",
                Some("adapters") => "An adapter's name, as `GET /adapters` lists it.",
                Some("v1") => "A name that `GET /v1/models` lists.",
                _ => "A name that `GET /models` lists. `model` is that of a server's only one.",
            };
            operation["parameters"] = json!([{
                "name": "name",
                "in": "path",
                "required": true,
                "description": description,
                "schema": {"type": "string"},
                "example": "model",
            }]);
        }
        operation
    }
}

/// `/invocations` is described for the tasks that are `offered`, or with none for every task.
pub fn document(operations: &[Operation], offered: Vec<Offered>) -> Value {
    let offered = if offered.is_empty() { Offered::every_task() } else { offered };
    let mut paths = json!({});
    for operation in operations {
        paths[operation.path.replace("{*", "{")][operation.method.as_str().to_lowercase()] =
            operation.describe(&offered);
    }
    let mut tags = Vec::from_iter(operations.iter().map(|it| json!({"name": it.tag})));
    tags.dedup();
    let schemas = [pipelines::schemas(&offered), requests::schemas(), answers::schemas()];
    let mut schemas: Map<_, _> =
        schemas.iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
    // Among alternatives, a viewer shows a schema's title and not its name.
    for (name, schema) in schemas.iter_mut().filter(|(name, _)| name.ends_with("Request")) {
        schema["title"] = name.as_str().into();
    }
    let key = "The server's `--api-key`. A server that was started without one needs none.";
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Plimsoll",
            "version": env!("CARGO_PKG_VERSION"),
            "description": INTRODUCTION,
        },
        "tags": tags,
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": key}},
        },
    })
}
