//! Signed calls to AWS's JSON services.

use std::error::Error as _;
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use reqwest::Client;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::{Error, Result};

const USUAL_ATTEMPTS: usize = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_REPLY_BYTES: usize = 4 << 20;
const LONGEST_MESSAGE: usize = 2000;
/// The shortest secret that is masked in messages. A shorter one would be found inside ordinary
/// words.
const SHORTEST_SECRET: usize = 4;

pub struct JsonService {
    pub service: aws::Service,
    /// What comes before the operation in `X-Amz-Target`.
    pub target: &'static str,
}

const SAGEMAKER: JsonService =
    JsonService { service: aws::Service::SAGEMAKER, target: "SageMaker" };

pub struct Api {
    pub region: String,
    client: Client,
    runtime: Runtime,
    backoff: ExponentialBuilder,
    secrets: Vec<String>,
}

/// A call that did not succeed.
#[derive(Debug, thiserror::Error)]
#[error("{operation} failed: {message}")]
pub struct Refusal {
    operation: String,
    message: String,
    pub cause: Cause,
    /// Whether the call may have taken effect, because one of its attempts got no clear answer.
    pub may_have_worked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// There is no such resource.
    Missing,
    /// The request does not suit the resource as it is now, or is wrong.
    Invalid,
    /// Too many calls; this one had no effect.
    Throttled,
    /// No answer, or a fault of the service.
    Outage,
    Other,
}

impl Refusal {
    pub fn may_pass(&self) -> bool {
        matches!(self.cause, Cause::Throttled | Cause::Outage)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.to_string())
    }
}

impl Api {
    /// `secrets` are taken out of whatever a service says.
    pub fn new(mut secrets: Vec<String>) -> Result<Self> {
        let region = aws::required_region()?;
        let cannot =
            |cause: &dyn std::error::Error| Error(format!("cannot make a client: {cause}"));
        let client = aws::http()?.timeout(TIMEOUT);
        // Nothing drives a connection between calls, so none is kept.
        let client = client.pool_max_idle_per_host(0).build().map_err(|e| cannot(&e))?;
        let runtime = Builder::new_current_thread().enable_all().build().map_err(|e| cannot(&e))?;
        // Missing credentials or a bad address should stop us before anything is uploaded.
        aws::Client::new(client.clone(), SAGEMAKER.service, &region, "/")?;
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .with_max_times(aws::max_retries(USUAL_ATTEMPTS))
            .with_jitter();
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok(Self { region, client, runtime, backoff, secrets })
    }

    pub fn sagemaker(
        &self,
        operation: &str,
        request: &Value,
    ) -> std::result::Result<Value, Refusal> {
        self.call(&SAGEMAKER, operation, request)
    }

    pub fn call(
        &self,
        service: &JsonService,
        operation: &str,
        request: &Value,
    ) -> std::result::Result<Value, Refusal> {
        let mut may_have_worked = false;
        let attempt = || {
            self.attempt(service, operation, request).map_err(|(cause, message)| {
                may_have_worked |= cause == Cause::Outage;
                let message = self.quote(&message);
                Refusal { operation: operation.into(), message, cause, may_have_worked }
            })
        };
        // What one call has created, the next may not see at once.
        let is_early = |cause| cause == Cause::Missing && operation.starts_with("Create");
        attempt
            .retry(self.backoff)
            .when(|refusal: &Refusal| refusal.may_pass() || is_early(refusal.cause))
            .notify(|refusal: &Refusal, _| tracing::debug!("{refusal}; trying again"))
            .call()
    }

    /// A service's message with secrets masked, since SageMaker's errors repeat the request.
    pub fn quote(&self, text: &str) -> String {
        let hide = |text: String, secret: &String| text.replace(secret, "(hidden)");
        let text = self.secrets.iter().fold(text.trim().to_owned(), hide);
        text.chars()
            .take(LONGEST_MESSAGE)
            .map(|it| if it.is_control() { ' ' } else { it })
            .collect()
    }

    fn attempt(
        &self,
        service: &JsonService,
        operation: &str,
        request: &Value,
    ) -> std::result::Result<Value, (Cause, String)> {
        let unsent = |cause: aws::Error| (Cause::Other, cause.to_string());
        let client = aws::Client::new(self.client.clone(), service.service, &self.region, "/");
        let client = client.map_err(unsent)?;
        let target = format!("{}.{operation}", service.target);
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
        let post = self.runtime.block_on(client.post(&headers, request.to_string()));
        let post = post.map_err(unsent)?;
        let exchange = async {
            let mut response = post.send().await?;
            let mut reply = Vec::new();
            while reply.len() < MOST_REPLY_BYTES
                && let Some(chunk) = response.chunk().await?
            {
                reply.extend_from_slice(&chunk);
            }
            Ok((response.status().as_u16(), reply))
        };
        let (status, reply) =
            self.runtime.block_on(exchange).map_err(|error: reqwest::Error| {
                // The outermost text holds the address, which may hold a password.
                let root = std::iter::successors(error.source(), |&error| error.source()).last();
                let root = root.map_or("there was no reply".into(), ToString::to_string);
                let host = client.url().host_str().unwrap_or("AWS");
                let cause = if error.is_builder() { Cause::Other } else { Cause::Outage };
                (cause, format!("cannot reach {host}: {root}"))
            })?;
        read(status, &reply)
    }
}

fn read(status: u16, reply: &[u8]) -> std::result::Result<Value, (Cause, String)> {
    let json: Value = serde_json::from_slice(reply).unwrap_or_default();
    if status == 200 {
        let is_sound = json.is_object() || reply.trim_ascii().is_empty() || reply == b"null";
        return if is_sound {
            Ok(json)
        } else {
            Err((Cause::Outage, "the reply is not JSON".into()))
        };
    }
    let code = json["__type"].as_str().and_then(|code| code.rsplit('#').next());
    let text = String::from_utf8_lossy(reply);
    let text = json["message"].as_str().or(json["Message"].as_str()).unwrap_or(&text);
    let cause = match code.unwrap_or_default() {
        "ResourceNotFound" | "ResourceNotFoundException" => Cause::Missing,
        "ValidationException" if text.starts_with("Could not find") => Cause::Missing,
        "ValidationException" => Cause::Invalid,
        code if code.starts_with("Throttl") || status == 429 => Cause::Throttled,
        _ if status >= 500 => Cause::Outage,
        _ => Cause::Other,
    };
    Err((cause, format!("{text} ({})", code.map_or(format!("status {status}"), str::to_owned))))
}
