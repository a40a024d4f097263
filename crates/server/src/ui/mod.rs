//! The plan as a picture: on its own, or at `/ui` with the load and a box to try a prompt.

mod costs;

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{Html, IntoResponse};
use engine::Bytes;
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::app::{App, Models};
use crate::error::Refusal;
pub use costs::{CostPoint, cost_picture};

/// The page loads nothing, and speaks only to the server that it came from.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; \
                      img-src data:; connect-src 'self'; frame-ancestors 'none'";

/// A page with no script. `plan` is as `plimsoll plan --json` prints it.
pub fn picture(model: &str, plan: &Value) -> String {
    render(model, plan, Value::Null)
}

#[derive(Deserialize)]
pub struct Choice {
    model: Option<String>,
}

pub async fn page(
    State(app): State<Arc<App>>,
    choice: Result<Query<Choice>, QueryRejection>,
) -> Result<impl IntoResponse, Refusal> {
    let (model, name) = match &app.loaded()?.models {
        Models::Listed(roster) => {
            let model = &roster.to_show(choice.ok().and_then(|it| it.0.model).as_deref())?.model;
            (model, Some(&model.id))
        }
        models => (models.only()?, None),
    };
    // Only an engine has a plan to draw.
    model.service()?;
    let live = json!({"script": include_str!("live.js"), "needs_key": app.config.api_key.is_some(), "model": name});
    Ok((
        [(header::CONTENT_SECURITY_POLICY, POLICY)],
        Html(render(&model.id, &json!(model.plan), live)),
    ))
}

fn render(model: &str, plan: &Value, live: Value) -> String {
    fill(include_str!("page.html"), json!({"model": model, "plan": plan, "live": live}))
}

fn fill(template: &str, mut context: Value) -> String {
    let mut environment = Environment::new();
    environment.add_filter("bytes", |bytes: usize| Bytes(bytes).to_string());
    environment.add_filter("count", grouped);
    context["style"] = include_str!("style.css").into();
    // The name's ending turns escaping on.
    let page = environment.render_named_str("page.html", template, Serde(context));
    page.expect("the template suits every plan")
}

/// With commas between the thousands.
fn grouped(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}
