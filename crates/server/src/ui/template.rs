//! Fills a page's template, with the style and the macros that the pages share.

use engine::Bytes;
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::Value;

pub fn fill(template: &str, mut context: Value) -> String {
    let mut environment = Environment::new();
    environment.add_filter("bytes", |bytes: usize| Bytes(bytes).to_string());
    environment.add_filter("count", grouped);
    context["style"] = include_str!("style.css").into();
    // The names' ending turns escaping on.
    let macros = environment.add_template("plan.html", include_str!("plan.html"));
    let page =
        macros.and_then(|()| environment.render_named_str("page.html", template, Serde(context)));
    page.expect("the template suits every plan")
}

/// With commas between the thousands.
pub fn grouped(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}
