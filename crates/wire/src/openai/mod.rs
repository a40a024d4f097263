//! OpenAI's chat, responses, completions and embeddings.

mod api;
pub mod audio;
pub mod batch;
pub mod embeddings;
mod message;
mod read;
pub mod responses;
mod scores;
mod write;

use serde_json::{Value, json};
use tasks::{Dialect, Request};

use self::api::Client;
pub use self::api::{Api, is_from_hub_client, wants_error_objects};
use self::message::Calls;
pub use self::read::{RENAMED, SAME_NAME};
use self::write::Choices;
use crate::call::{Call, Context, Events, Style};
use crate::error::ApiError;

const STYLE: Style = Style { error: stream_error, ending: "data: [DONE]\n\n", names_events: false };

impl Api {
    pub fn read(self, context: &Context, body: Value) -> Result<Call, ApiError> {
        crate::adapter::reading(context, body, |context, body| self.read_for_model(context, body))
    }

    fn read_for_model(self, context: &Context, body: Value) -> Result<Call, ApiError> {
        let client = Client::of(context.headers, &body);
        let mut ask = self.parse(body, context)?;
        let calls = client.calls(context);
        if calls == Calls::Tgi {
            ask.call_as_tgi()?;
        }
        let writer = Choices::new(self, &ask, context, client, calls);
        let events = ask.stream.then(|| match writer.is_replayed {
            true => Events::Afterwards,
            false => {
                let writer = writer.clone();
                Events::Live(Box::new(|streamed, echoes| writer.chunks(streamed, echoes)))
            }
        });
        // `text_generation` fails on OpenAI's `[DONE]`.
        let style = if client == Client::Tgi { Style::TGI } else { STYLE };
        let call = Call::new(Request::Generate(ask.request), ask.notices, writer);
        Ok(Call { stream: events.map(|events| (style, events)), ..call })
    }
}

/// An error's body with `error` as OpenAI's object.
pub fn error_body(error: &ApiError) -> Value {
    let mut body = error.body(Dialect::Tgi);
    let kind = error.kind.name();
    body["error"] = json!({"message": error.message(), "type": kind, "param": null, "code": kind});
    body
}

fn stream_error(error: &ApiError, _: usize) -> Value {
    let mut body = error.body(Dialect::Tgi);
    body["error"] = json!({"message": body["message"], "http_status_code": body["code"]});
    body
}

/// An item of the list of models.
pub fn model(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": id})
}
