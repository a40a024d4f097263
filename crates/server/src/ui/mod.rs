//! The pages: a plan as a picture, `/ui` to try what is served, and `/docs` to read its API.

mod costs;
mod state;
mod template;
mod viewer;

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use self::state::{Choice, Shown};
use self::template::fill;
use crate::app::App;
pub use costs::{CostPoint, cost_picture};

/// A page runs only the server's own scripts, and speaks only to the server that it came from.
const POLICY: &str = "default-src 'none'; style-src 'self' 'unsafe-inline'; script-src 'self'; \
                      img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'";
/// The next server at this address may be another version, or have another model.
const NO_CACHE: (header::HeaderName, &str) = (header::CACHE_CONTROL, "no-cache");
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";

const FILES: [(&str, &str, &str); 11] = [
    ("/ui/main.js", SCRIPT, include_str!("live/main.js")),
    ("/ui/answers.js", SCRIPT, include_str!("live/answers.js")),
    ("/ui/dom.js", SCRIPT, include_str!("live/dom.js")),
    ("/ui/forms.js", SCRIPT, include_str!("live/forms.js")),
    ("/ui/gauges.js", SCRIPT, include_str!("live/gauges.js")),
    ("/ui/parameters.js", SCRIPT, include_str!("live/parameters.js")),
    ("/ui/playground.js", SCRIPT, include_str!("live/playground.js")),
    ("/ui/request.js", SCRIPT, include_str!("live/request.js")),
    ("/ui/snippets.js", SCRIPT, include_str!("live/snippets.js")),
    ("/ui/playground.css", STYLE, include_str!("live/playground.css")),
    ("/api-doc/docs.js", SCRIPT, include_str!("docs.js")),
];

/// The pages' scripts and styles, which are the same on every server and no part of its API.
pub fn files() -> Router<Arc<App>> {
    let add = |router: Router<_>, (path, media, text): (_, &'static str, &'static str)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, media), NO_CACHE], text)))
    };
    (FILES.into_iter().fold(Router::new(), add))
        .route("/api-doc/swagger-ui.css", get(async || viewer::file("swagger-ui.css", STYLE)))
        .route("/api-doc/swagger-ui.js", get(async || viewer::file("swagger-ui-bundle.js", SCRIPT)))
}

/// A page with no script. `plan` is as `plimsoll plan --json` prints it.
pub fn picture(model: &str, plan: &Value) -> String {
    fill(include_str!("page.html"), json!({"model": model, "plan": plan}))
}

/// It is a page whatever the server is doing, and its script says what that is.
pub async fn page(State(app): State<Arc<App>>, choice: Choice) -> impl IntoResponse {
    let shown = Shown::of(&app, choice);
    let (name, model) = shown.model.as_ref().map(|(name, model)| (name, model)).unzip();
    let context = json!({
        "model": name,
        "plan": model.map(|it| &it.plan),
        "task": model.map(|it| it.task_name()),
        "python": model.filter(|it| it.serving.needs_python()).map(|it| it.serving.to_string()),
        "stamp": shown.stamp(),
    });
    html(fill(include_str!("live/page.html"), context))
}

pub async fn state(State(app): State<Arc<App>>, choice: Choice) -> impl IntoResponse {
    ([NO_CACHE], Json(Shown::of(&app, choice).state(&app)))
}

pub async fn docs() -> impl IntoResponse {
    html(include_str!("docs.html").into())
}

fn html(page: String) -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY), NO_CACHE], Html(page))
}
