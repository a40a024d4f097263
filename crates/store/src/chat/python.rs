//! Makes MiniJinja behave as the Jinja2 environment of transformers does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    // Debug output would copy users' messages into errors.
    environment.set_debug(false);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(super::methods::call);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined)
    });
    environment
}

/// Rewrites what Jinja2 reads differently: line endings, and transformers' `generation` blocks,
/// which only mark text for training.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = source.split_inclusive("{%").map(|text| {
        let tag = text.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => text.replacen("generation", "with", 1),
            Some("endgeneration") => text.replacen("endgeneration", "endwith", 1),
            _ => text.into(),
        }
    });
    tags.collect()
}

pub fn invalid(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid(message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
}
