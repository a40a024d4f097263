//! What a body says about the model that it is for. It is read before that model is known, and
//! leaves the body as it was.

use std::borrow::Cow;
use std::collections::BTreeSet;

use axum::http::HeaderMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tasks::{Lease, python_json};
use wire::body::{Body, off_thread_if_long};
use wire::sagemaker::records;
use wire::text::{self, Encoding};
use wire::{ApiError, Format, Kind, format};

/// The most different names in one body's lines. Each may be an adapter's.
const MOST_NAMES: usize = 1024;
/// The longest `model`, as it is spelt in JSON.
const NAME_BYTES: usize = 1024;

#[derive(Default)]
pub struct Hints {
    /// Each value of `model`. A body of several lines may have several.
    pub names: BTreeSet<String>,
    /// Whether it has the keys of OpenAI's chat or completions.
    pub wants_text: bool,
}

#[derive(Deserialize)]
struct Keys {
    model: Option<Box<RawValue>>,
    messages: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
}

impl Hints {
    pub fn of_json(body: &Body) -> Result<Self, ApiError> {
        Self::read(body, text::UTF_8, |_| false)
    }

    /// A body that is neither JSON nor JSON Lines has no place for a name.
    pub fn of_invocation(headers: &HeaderMap, body: &Body, is_job: bool) -> Result<Self, ApiError> {
        match format::content_type(headers) {
            Ok((Format::Json, encoding)) => {
                Self::read(body, encoding, |text| records::holds_json_lines(text, is_job))
            }
            Ok((Format::JsonLines, encoding)) => Self::read(body, encoding, |_| true),
            _ => Ok(Self::default()),
        }
    }

    fn read(
        body: &Body,
        declared: &'static Encoding,
        has_lines: impl FnOnce(&[u8]) -> bool,
    ) -> Result<Self, ApiError> {
        off_thread_if_long(body.len(), || {
            // The parser copies `model`, and any key that has an escape.
            let mut lease = body.lease.sibling();
            lease.grow(body.len() + text::decoding_cost(body, declared))?;
            let text = as_utf8(body, declared)?;
            let mut hints = Self::default();
            if !has_lines(&text) {
                return hints.add(&text, &lease).map(|()| hints);
            }
            for line in records::lines(&text) {
                // A line that does not parse gets its own error later.
                if line.trim_ascii_start().starts_with(b"{") && python_json::is_valid(line) {
                    hints.add(line, &lease)?;
                }
            }
            Ok(hints)
        })
    }

    fn add(&mut self, document: &[u8], lease: &Lease) -> Result<(), ApiError> {
        // serde would take a list's items for the keys.
        if !document.trim_ascii_start().starts_with(b"{") {
            return Ok(());
        }
        let Keys { model, messages, prompt } = serde_json::from_slice(document).or_else(|_| {
            // With Python's `NaN`, the text is copied.
            let mut lease = lease.sibling();
            lease.grow(tasks::parsing_cost(document))?;
            python_json::from_slice(document).map_err(|error| {
                malformed(format!("Failed to parse the request body as JSON: {error}"))
            })
        })?;
        self.wants_text |= messages.is_some() || prompt.is_some();
        let Some(model) = model else { return Ok(()) };
        let name = Some(model.get()).filter(|spelt| spelt.len() <= NAME_BYTES);
        let name = name.and_then(|spelt| serde_json::from_str(spelt).ok()).ok_or_else(|| {
            malformed(format!("`model` must be a string of at most {NAME_BYTES} bytes"))
                .fix("/v1/models lists the names.")
        })?;
        self.names.insert(name);
        match self.names.len() {
            ..=MOST_NAMES => Ok(()),
            _ => Err(ApiError::invalid(format!("the lines name over {MOST_NAMES} models"))
                .fix("Send a request for each model.")),
        }
    }
}

fn as_utf8<'a>(bytes: &'a [u8], declared: &'static Encoding) -> Result<Cow<'a, [u8]>, ApiError> {
    match Encoding::for_bom(bytes).unwrap_or((declared, 0)) {
        (encoding, mark) if encoding == text::UTF_8 => Ok(bytes[mark..].into()),
        _ => text::decode(bytes.to_vec(), declared)
            .map(Cow::Owned)
            .map_err(|encoding| malformed(format!("the body is not valid {}", encoding.name()))),
    }
}

fn malformed(problem: String) -> ApiError {
    ApiError::new(Kind::Malformed, problem)
}
