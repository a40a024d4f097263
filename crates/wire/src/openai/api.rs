//! Which of OpenAI's APIs a body is for, and which kind of client sent it.

use http::{HeaderMap, header};
use serde_json::Value;
use tasks::Compat;

use super::message::Calls;
use crate::call::Context;

/// In the `User-Agent` of Hugging Face's `InferenceClient`, for Python and for JavaScript.
const HUB_AGENTS: &[&str] = &["hf_hub/", "huggingface"];
/// In that of TGI's `text_generation`, as of anything else on these libraries.
const PLAIN_AGENTS: &[&str] = &["python-requests/", "aiohttp/"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

impl Api {
    /// The API that a body sent to `/invocations` is for, if it is not the containers' own.
    pub fn of(body: &Value) -> Option<Self> {
        let has = |key| !body[key].is_null();
        match (has("inputs"), has("messages"), has("prompt")) {
            (false, true, _) => Some(Self::Chat),
            (false, false, true) => Some(Self::Completions),
            _ => None,
        }
    }
}

/// Whose chunks a caller expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    OpenAi,
    /// Hugging Face's `InferenceClient`.
    Hub,
    /// TGI's `text_generation`.
    Tgi,
}

impl Client {
    /// `text_generation` has no agent of its own, but sends every field, set or not.
    pub fn of(headers: &HeaderMap, body: &Value) -> Self {
        let fields = ["repetition_penalty", "logit_bias", "top_logprobs", "tools", "tool_choice"];
        let sends_all = fields.iter().all(|field| body.get(field).is_some());
        if has_agent(headers, HUB_AGENTS) {
            Self::Hub
        } else if sends_all && body["model"] == "tgi" && has_agent(headers, PLAIN_AGENTS) {
            Self::Tgi
        } else {
            Self::OpenAi
        }
    }

    /// TGI's shapes break OpenAI's libraries, so a mere guess at the dialect does not bring them.
    pub fn calls(self, context: &Context) -> Calls {
        let is_asked = context.model.settings.compat == Compat::Tgi && !is_openais(context.headers);
        if self == Self::Tgi || is_asked { Calls::Tgi } else { Calls::OpenAi }
    }
}

/// Whether a request comes from Hugging Face's `InferenceClient`.
pub fn is_from_hub_client(headers: &HeaderMap) -> bool {
    has_agent(headers, HUB_AGENTS)
}

fn is_openais(headers: &HeaderMap) -> bool {
    headers.contains_key("x-stainless-lang")
}

/// OpenAI's own libraries never count, though they may run on the same HTTP library.
fn has_agent(headers: &HeaderMap, names: &[&str]) -> bool {
    let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok());
    !is_openais(headers) && agent.is_some_and(|agent| names.iter().any(|name| agent.contains(name)))
}

/// OpenAI's clients show a reason only if `error` is an object, and TGI's only if it is text.
pub fn wants_error_objects(headers: &HeaderMap) -> bool {
    !has_agent(headers, HUB_AGENTS) && !has_agent(headers, PLAIN_AGENTS)
}
