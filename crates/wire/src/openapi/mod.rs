//! The OpenAPI document, and a page that lists its routes.

mod schemas;

use serde_json::{Map, Value, json};

use self::schemas::named;
use crate::format::JSON;

/// One method of one route, as the server's list of routes describes it.
#[derive(Default)]
pub struct Operation {
    pub method: http::Method,
    pub path: &'static str,
    pub summary: &'static str,
    /// The names of the schemas of its body, which is JSON unless that ends in `Form`, and of its JSON
    /// answer.
    pub body: Option<&'static str>,
    pub answer: Option<&'static str>,
    /// The media types of its other answers.
    pub other_answers: &'static [&'static str],
}

impl Operation {
    fn describe(&self) -> Value {
        let json = self.answer.map(|name| (JSON.to_owned(), json!({"schema": named(name)})));
        let others = self.other_answers.iter().map(|&it| (it.to_owned(), json!({"schema": {}})));
        let answers: Map<_, _> = json.into_iter().chain(others).collect();
        let error = json!({JSON: {"schema": named("Error")}});
        let mut operation = json!({
            "summary": self.summary,
            "responses": {
                "200": {"description": "The answer", "content": answers},
                "default": {"description": "A refusal or a failure", "content": error},
            },
        });
        if let Some(body) = self.body {
            let media = if body.ends_with("Form") { "multipart/form-data" } else { JSON };
            operation["requestBody"] =
                json!({"required": true, "content": {media: {"schema": named(body)}}});
        }
        if self.path.contains("name}") {
            let name = json!({"type": "string", "examples": ["model"]});
            operation["parameters"] =
                json!([{"name": "name", "in": "path", "required": true, "schema": name}]);
        }
        operation
    }
}

pub fn document(operations: &[Operation]) -> Value {
    let mut paths = json!({});
    for operation in operations {
        paths[operation.path.replace("{*", "{")][operation.method.as_str().to_lowercase()] =
            operation.describe();
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Plimsoll", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {"schemas": schemas::all()},
    })
}

/// The page holds only the server's own constants, so nothing needs escaping.
pub fn page(operations: &[Operation]) -> String {
    let row = |Operation { method, path, summary, .. }: &Operation| {
        format!("<tr><td>{method}<td><code>{path}</code><td>{summary}\n")
    };
    let rows: String = operations.iter().map(row).collect();
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>Plimsoll API</title>\n\
         <style>body {{ font: 16px/1.5 system-ui; margin: 2rem }} td {{ padding-right: 2rem }}\
         </style>\n<h1>Plimsoll API</h1>\n<p>The bodies are in the \
         <a href=api-doc/openapi.json>OpenAPI document</a>.\n<table>\n{rows}</table>\n"
    )
}
