//! Telling a caller which model answers, so that a job never mixes the answers of two.
//!
//! The exchange is in SageMaker's custom attributes, the one header that it passes both ways. A
//! request says `model-fingerprint=any`, or names the one that it expects. Its answer has the
//! model's own in front of any notices.

use axum::http::{HeaderMap, HeaderValue};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use wire::sagemaker::{ANY_FINGERPRINT, CUSTOM_ATTRIBUTES, FINGERPRINT_ATTRIBUTE};
use wire::{ApiError, Kind};

/// SageMaker's limit on the custom attributes.
pub const ATTRIBUTE_BYTES: usize = 1024;

/// A hash of all that decides a model's answers. It is computed when it is first asked for, since
/// that reads the weights.
#[derive(Clone)]
pub struct Fingerprint(Shared<BoxFuture<'static, String>>);

impl Fingerprint {
    /// `compute` may block, and gives hexadecimal digits.
    pub fn new(compute: impl FnOnce() -> String + Send + 'static) -> Self {
        let computed = async {
            // A thread of its own, for which the runtime does not wait when it shuts down.
            let (sender, receiver) = tokio::sync::oneshot::channel();
            let _ = std::thread::Builder::new().spawn(move || sender.send(compute()));
            receiver.await.unwrap_or_else(|_| format!("{:032x}", fastrand::u128(..)))
        };
        Self(computed.boxed().shared())
    }

    pub(crate) async fn get(&self) -> String {
        self.0.clone().await
    }

    /// Fails if the caller expects another model.
    pub(crate) async fn check(&self, expected: &str) -> Result<String, ApiError> {
        let own = self.get().await;
        if expected == ANY_FINGERPRINT || expected == own {
            return Ok(own);
        }
        let problem = format!("{FINGERPRINT_ATTRIBUTE}{own} is not the one that was expected");
        Err(ApiError::new(Kind::Conflict, problem))
    }
}

/// The fingerprint that a request asks for. A handler is not to see that header.
pub fn take_expected(headers: &mut HeaderMap) -> Option<String> {
    let attributes = headers.get(CUSTOM_ATTRIBUTES)?.to_str().ok()?;
    let expected = attributes.strip_prefix(FINGERPRINT_ATTRIBUTE)?.to_owned();
    headers.remove(CUSTOM_ATTRIBUTES);
    Some(expected)
}

pub fn announce(headers: &mut HeaderMap, fingerprint: &str) {
    let mut attributes = format!("{FINGERPRINT_ATTRIBUTE}{fingerprint}").into_bytes();
    if let Some(others) = headers.get(CUSTOM_ATTRIBUTES) {
        attributes.extend(b"; ".iter().chain(others.as_bytes()));
    }
    attributes.truncate(ATTRIBUTE_BYTES);
    let attributes = HeaderValue::from_bytes(attributes.trim_ascii_end());
    headers.insert(CUSTOM_ATTRIBUTES, attributes.expect("its parts are valid"));
}
