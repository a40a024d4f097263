//! OpenAI's embeddings.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use tasks::parameters::value::shorten;
use tasks::{Answer, Compat, Embed, Encode, Error, LongInput, Notices, Request, Task, Usage};

use crate::call::{Call, Context, Writer};
use crate::error::ApiError;
use crate::format::Format;
use crate::part::Part;

const KEYS: [&str; 7] =
    ["input", "encoding_format", "dimensions", "model", "user", "long_input", "truncate"];

struct Embeddings {
    format: Format,
    model: String,
    is_packed: bool,
}

/// Whether a body sent to `/invocations` is for this API.
pub fn is_asked(body: &Value, task: &Task) -> bool {
    task.embeds() && body["inputs"].is_null() && !body["input"].is_null()
}

pub fn read(context: &Context, body: Value) -> Result<Call, ApiError> {
    crate::adapter::reading(context, body, read_for_model)
}

fn read_for_model(context: &Context, body: Value) -> Result<Call, ApiError> {
    let Value::Object(mut body) = body else {
        return Err(ApiError::invalid("the body must be a JSON object"));
    };
    body.retain(|_, value| !value.is_null());
    let is_packed = match body.get("encoding_format").map_or(Some("float"), Value::as_str) {
        Some("float") => false,
        Some("base64") => true,
        _ => {
            return Err(ApiError::invalid("`encoding_format` must be \"float\" or \"base64\""));
        }
    };
    let whole = |value: &Value| value.as_u64().and_then(|count| count.try_into().ok());
    let refusal = || ApiError::invalid("`dimensions` must be a whole number");
    let dimensions = body.get("dimensions").map(|it| whole(it).ok_or_else(refusal)).transpose()?;
    let texts = texts(body.shift_remove("input"))?;
    if context.model.settings.compat == Compat::Tei {
        crate::tei::check_count(context, texts.len())?;
    }
    let request = Embed::new(context.model, texts, dimensions, long_input(&body)?)?;
    let mut notices = Notices::default();
    for name in body.keys().filter(|name| !KEYS.contains(&name.as_str())) {
        notices.ignored(shorten(name), "it is unknown");
    }
    let writer = Embeddings { format: context.format, model: context.model_id.into(), is_packed };
    Ok(Call::new(
        Request::Encode(Encode::Embed(request), context.model.choose(None)?),
        notices,
        writer,
    ))
}

impl Writer for Embeddings {
    fn item(&self, index: usize, answer: &Answer) -> Part {
        let Answer::Vector(vector) = answer else { unreachable!("only vectors were asked for") };
        let record = Format::Json.record().text("object", "embedding").json("index", &index);
        if !self.is_packed {
            return record.json("embedding", vector).end();
        }
        let bytes = Vec::from_iter(vector.iter().flat_map(|it| it.to_le_bytes()));
        record.text("embedding", &BASE64_STANDARD.encode(bytes)).end()
    }

    fn whole(&self, data: Part, &Usage { input_tokens, .. }: &Usage) -> Part {
        let usage = json!({"prompt_tokens": input_tokens, "total_tokens": input_tokens});
        self.format
            .record()
            .text("object", "list")
            .part("data", data)
            .text("model", &self.model)
            .json("usage", &usage)
            .end()
    }

    /// Uses OpenAI's name for the list.
    fn reword(&self, error: Error) -> Error {
        Error { problem: error.problem.replace("`inputs[", "`input["), ..error }
    }
}

/// Whether to cut a text that is over the limit, in our words or in TEI's.
fn long_input(body: &Map<String, Value>) -> Result<Option<LongInput>, ApiError> {
    match (body.get("long_input"), body.get("truncate")) {
        (Some(policy), _) => {
            let policy = policy.as_str().and_then(|name| name.parse().ok());
            let refusal = || ApiError::invalid("`long_input` must be \"refuse\" or \"truncate\"");
            policy.map(Some).ok_or_else(refusal)
        }
        (None, Some(Value::Bool(true))) => Ok(Some(LongInput::Truncate)),
        (None, Some(Value::Bool(false))) => Ok(Some(LongInput::Refuse)),
        (None, Some(_)) => Err(ApiError::invalid("`truncate` must be true or false")),
        (None, None) => Ok(None),
    }
}

fn texts(input: Option<Value>) -> Result<Vec<String>, ApiError> {
    let text = |item| match item {
        Value::String(text) => Ok(text),
        // They would be OpenAI's ids, which mean something else to this model.
        Value::Number(_) | Value::Array(_) => {
            Err(ApiError::invalid("`input` must be text, not token ids")
                .fix("In LangChain, set check_embedding_ctx_length=False."))
        }
        _ => Err(ApiError::invalid("`input` must be a string or a list of strings")),
    };
    match input.unwrap_or_default() {
        Value::Array(items) => items.into_iter().map(text).collect(),
        one => Ok(vec![text(one)?]),
    }
}
