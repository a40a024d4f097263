//! What a server's reply means for a record.

use std::time::Duration;

use reqwest::header::{CONTENT_LENGTH, HeaderMap, RETRY_AFTER, TRANSFER_ENCODING};
use serde::de::IgnoredAny;
use serde_json::Value;
use wire::sagemaker::{ANY_FINGERPRINT, CUSTOM_ATTRIBUTES, FINGERPRINT_ATTRIBUTE};

use crate::answer::Answer;
use crate::error::excerpt;

const MESSAGE_BYTES: usize = 2048;

/// What SageMaker's refusals of a body that is too large have said.
const ABOUT_SIZE: [&str; 5] = ["oversize", "too large", "content length", "payload", "'body'"];

pub enum Reply {
    Answer(Answer),
    /// The record is at fault.
    Refusal(String),
    /// The server has no room, or is not there. It never looked at the record.
    Busy {
        cause: String,
        retry_after: Duration,
    },
    /// The server failed, perhaps because of the record.
    Failure(String),
    /// The server says that its handler crashed or hung in this very request.
    Death(String),
    /// Time ran out, perhaps behind another request.
    Timeout(String),
    /// The address or the credentials are wrong, unless other records are answered.
    Denial(String),
    /// The server has another model than the request expected.
    OtherModel(String),
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
}

/// The fingerprint of the model that replied, if it is ours, and its notices.
pub fn attributes(headers: &HeaderMap) -> (Option<String>, Vec<String>) {
    let all = header(headers, CUSTOM_ATTRIBUTES).split("; ").filter(|text| !text.is_empty());
    let (named, notices): (Vec<_>, _) =
        all.map(String::from).partition(|text| text.starts_with(FINGERPRINT_ATTRIBUTE));
    // Another server's handler may echo the request's attribute.
    let named = named.first().map(|text| &text[FINGERPRINT_ATTRIBUTE.len()..]);
    (named.filter(|&it| it != ANY_FINGERPRINT).map(String::from), notices)
}

impl Reply {
    pub fn busy(cause: impl Into<String>) -> Self {
        Self::Busy { cause: cause.into(), retry_after: Duration::ZERO }
    }

    pub fn read(status: u16, headers: &HeaderMap, body: &[u8]) -> Self {
        let header = |name| header(headers, name);
        if status == 200 {
            // With no length, a server that dies looks like one that has finished.
            let is_framed = [CONTENT_LENGTH, TRANSFER_ENCODING].map(|h| headers.contains_key(h));
            if is_framed == [false; 2] && serde_json::from_slice::<IgnoredAny>(body).is_err() {
                return Self::Failure("the answer broke off".into());
            }
            return Self::Answer(Answer {
                json: one_line(body),
                notices: attributes(headers).1,
                input_tokens: header("x-prompt-tokens").parse().unwrap_or(0),
                generated_tokens: header("x-generated-tokens").parse().unwrap_or(0),
            });
        }
        let error: Value = serde_json::from_slice(body).unwrap_or_default();
        let retry_after = Duration::from_secs(header(RETRY_AFTER.as_str()).parse().unwrap_or(0));
        let kind = header("x-amzn-errortype");
        // SageMaker turns every status of the container's into 424, and its own silence into 0.
        if let Some(original) = error["OriginalStatusCode"].as_u64().filter(|_| status == 424) {
            let text = error["OriginalMessage"].as_str().filter(|text| !text.is_empty());
            let message = text.map_or_else(|| message(body), |text| message(text.as_bytes()));
            return Self::of_status(original, message, retry_after);
        }
        let message = message(body);
        let is_about_size = ABOUT_SIZE.iter().any(|words| message.to_lowercase().contains(words));
        match status {
            400 if kind.contains("Throttling") => Self::busy(message),
            // This is SageMaker's word about the endpoint, not the model's about the record.
            400 if kind.contains("Validation") && !is_about_size => Self::Denial(message),
            _ => Self::of_status(status.into(), message, retry_after),
        }
    }

    fn of_status(status: u64, message: String, retry_after: Duration) -> Self {
        let cause = format!("status {status}: {message}");
        match status {
            400 | 413 | 422 => Self::Refusal(message),
            409 if message.starts_with(FINGERPRINT_ATTRIBUTE) => Self::OtherModel(message),
            429 | 503 => Self::Busy { cause, retry_after },
            500 if message.starts_with("Worker died") => Self::Death(cause),
            0 | 408 | 504 => Self::Timeout(cause),
            424 | 500.. => Self::Failure(cause),
            _ => Self::Denial(cause),
        }
    }

    /// Whether it shows that the server is up.
    pub fn is_verdict(&self) -> bool {
        matches!(self, Self::Answer(_) | Self::Refusal(_))
    }
}

/// The text of either container's error, or of AWS's.
fn message(body: &[u8]) -> String {
    let error: Value = serde_json::from_slice(body).unwrap_or_default();
    let text = ["message", "Message", "error"].iter().find_map(|key| error[key].as_str());
    excerpt(text.unwrap_or(&String::from_utf8_lossy(body)).trim(), MESSAGE_BYTES)
}

/// An answer as JSON, its numbers untouched. A line break in JSON can only be white space.
fn one_line(body: &[u8]) -> String {
    let text = String::from_utf8_lossy(body);
    match serde_json::from_str::<IgnoredAny>(&text) {
        Ok(_) => text.split(['\r', '\n']).map(str::trim).collect(),
        Err(_) => Value::from(text).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_an_answer_only_if_it_is_known_to_be_whole() {
        assert!(matches!(Reply::read(200, &HeaderMap::new(), b"[{"), Reply::Failure(_)));
        assert!(matches!(Reply::read(200, &HeaderMap::new(), b"[{}]"), Reply::Answer(_)));
        let framed = HeaderMap::from_iter([(CONTENT_LENGTH, 2.into())]);
        assert!(matches!(Reply::read(200, &framed, b"hi"), Reply::Answer(_)));
    }
}
