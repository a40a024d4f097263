//! Signed calls to AWS's JSON services.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use aws::Service;
use backon::{BlockingRetryable, ExponentialBuilder};
use reqwest::Client;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::{Error, Result};

const USUAL_ATTEMPTS: usize = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(30);
/// SageMaker's largest answer is 25 MB.
pub const MOST_REPLY_BYTES: usize = 32 << 20;
/// The most pages of one listing.
pub const MOST_PAGES: usize = 1000;
const LONGEST_MESSAGE: usize = 2000;
/// The shortest secret that is masked in messages. A shorter one would be found inside ordinary
/// words.
const SHORTEST_SECRET: usize = 4;

pub struct JsonService {
    service: Service,
    /// What comes before the operation in `X-Amz-Target`.
    target: &'static str,
    content_type: &'static str,
    /// The service's name in boto3.
    pub name: &'static str,
    /// The field that continues a listing.
    token: &'static str,
}

pub const SAGEMAKER: JsonService = JsonService {
    service: Service::SAGEMAKER,
    target: "SageMaker",
    content_type: "application/x-amz-json-1.1",
    name: "sagemaker",
    token: "NextToken",
};
pub const LOGS: JsonService = JsonService {
    service: Service::LOGS,
    target: "Logs_20140328",
    name: "logs",
    token: "nextToken",
    ..SAGEMAKER
};
pub const AUTOSCALING: JsonService = JsonService {
    service: Service::AUTOSCALING,
    target: "AnyScaleFrontendService",
    name: "application-autoscaling",
    ..SAGEMAKER
};
pub const CLOUDWATCH: JsonService = JsonService {
    service: Service::CLOUDWATCH,
    target: "GraniteServiceVersion20100801",
    content_type: "application/x-amz-json-1.0",
    name: "cloudwatch",
    ..SAGEMAKER
};

impl JsonService {
    /// Whether it knows of SageMaker's endpoints. AWS has nothing on those of a stand-in.
    pub fn is_beside_sagemaker(&self) -> bool {
        self.service.has_custom_address() || !Service::SAGEMAKER.has_custom_address()
    }
}

/// A request that is yet to be sent, or is only to be shown.
pub struct Call {
    pub service: &'static JsonService,
    pub operation: String,
    pub request: Value,
}

impl Call {
    pub fn new(service: &'static JsonService, operation: &str, request: Value) -> Self {
        Self { service, operation: operation.into(), request }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# {}\n{:#}", self.operation, self.request)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// The result of a call, with the kind of its failure.
pub type Called<T> = std::result::Result<T, Refusal>;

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
    /// The caller lacks the permission.
    Denied,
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
    pub fn new(secrets: Vec<String>) -> Result<Self> {
        let region = aws::required_region()?;
        let cannot =
            |cause: &dyn std::error::Error| Error(format!("cannot make a client: {cause}"));
        let client = aws::http()?.connect_timeout(TIMEOUT);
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
        Ok(Self { region, client, runtime, backoff, secrets })
    }

    pub fn sagemaker(&self, operation: &str, request: Value) -> Called<Value> {
        self.call(&Call::new(&SAGEMAKER, operation, request))
    }

    pub fn call(&self, Call { service, operation, request }: &Call) -> Called<Value> {
        let target = format!("{}.{operation}", service.target);
        let headers = [("content-type", service.content_type), ("x-amz-target", &target)];
        // What one call has created, the next may not see at once.
        let needs_new = operation.starts_with("Create") || operation == "UpdateEndpoint";
        let is_worth_repeating = |refusal: &Refusal| {
            refusal.may_pass() || (needs_new && refusal.cause == Cause::Missing)
        };
        self.retry(operation, is_worth_repeating, || {
            json(self.post(
                service.service,
                "/",
                &headers,
                request.to_string().as_bytes(),
                TIMEOUT,
            )?)
        })
    }

    /// The items under `key` on every page of a listing, up to `most`. An empty page is not the end.
    pub fn list(&self, mut call: Call, key: &str, most: usize) -> Called<Vec<Value>> {
        let field = call.service.token;
        let mut items = Vec::new();
        for _ in 0..MOST_PAGES {
            let page = self.call(&call)?;
            items.extend(
                page[key].as_array().into_iter().flatten().take(most - items.len()).cloned(),
            );
            match page[field].as_str().filter(|token| !token.is_empty() && items.len() < most) {
                Some(token) => call.request[field] = json!(token),
                None => return Ok(items),
            }
        }
        let message = format!("it has over {MOST_PAGES} pages");
        Err(Refusal {
            operation: call.operation,
            message,
            cause: Cause::Other,
            may_have_worked: false,
        })
    }

    /// A service's message, cut to a length that suits a log.
    pub fn quote(&self, text: &str) -> String {
        self.quote_without(text, &[])
    }

    /// The same, with these secrets taken out too.
    pub fn quote_without(&self, text: &str, others: &[String]) -> String {
        let mut secrets = Vec::from_iter(self.secrets.iter().chain(others).map(|it| it.trim()));
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let hide = |text: String, secret: &str| text.replace(secret, "(hidden)");
        // SageMaker's errors repeat the request.
        let text = secrets.into_iter().fold(text.trim().to_owned(), hide);
        printable(&text).chars().take(LONGEST_MESSAGE).collect()
    }

    pub fn retry<T>(
        &self,
        operation: &str,
        is_worth_repeating: impl Fn(&Refusal) -> bool,
        attempt: impl Fn() -> Attempt<T>,
    ) -> Called<T> {
        let mut may_have_worked = false;
        let attempt = || {
            attempt().map_err(|(cause, message)| {
                may_have_worked |= cause == Cause::Outage;
                let message = self.quote(&message);
                Refusal { operation: operation.into(), message, cause, may_have_worked }
            })
        };
        attempt
            .retry(self.backoff)
            .when(is_worth_repeating)
            .notify(|refusal: &Refusal, _| tracing::debug!("{refusal}; trying again"))
            .call()
    }

    /// One signed request, and its reply if that is a success.
    pub fn post(
        &self,
        service: Service,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
        timeout: Duration,
    ) -> Attempt<Reply> {
        let unsent = |cause: aws::Error| (Cause::Other, cause.to_string());
        let client = aws::Client::new(self.client.clone(), service, &self.region, path);
        let client = client.map_err(unsent)?;
        let post = self.runtime.block_on(client.post(headers, body)).map_err(unsent)?;
        let exchange = async {
            let mut response = post.timeout(timeout).send().await?;
            let mut body = Vec::new();
            while body.len() <= MOST_REPLY_BYTES
                && let Some(chunk) = response.chunk().await?
            {
                body.extend_from_slice(&chunk);
            }
            Ok(Reply {
                status: response.status().as_u16(),
                headers: response.headers().clone(),
                body,
            })
        };
        let reply = self.runtime.block_on(exchange).map_err(|error: reqwest::Error| {
            // The outermost text holds the address, which may hold a password.
            let root = std::iter::successors(error.source(), |&error| error.source()).last();
            let root = root.map_or("there was no reply".into(), ToString::to_string);
            let host = client.url().host_str().unwrap_or("AWS");
            let cause = if error.is_builder() { Cause::Other } else { Cause::Outage };
            (cause, format!("cannot reach {host}: {root}"))
        })?;
        match reply.status {
            _ if reply.body.len() > MOST_REPLY_BYTES => {
                Err((Cause::Other, format!("the reply has over {MOST_REPLY_BYTES} bytes")))
            }
            200..300 => Ok(reply),
            _ => Err(fault(&reply)),
        }
    }
}

type Attempt<T> = std::result::Result<T, (Cause, String)>;

/// Others' text, with nothing left in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn json(Reply { body, .. }: Reply) -> Attempt<Value> {
    match serde_json::from_slice(&body) {
        Ok(json @ (Value::Object(_) | Value::Null)) => Ok(json),
        _ if body.trim_ascii().is_empty() => Ok(Value::Null),
        _ => Err((Cause::Outage, "the reply is not JSON".into())),
    }
}

fn fault(Reply { status, headers, body }: &Reply) -> (Cause, String) {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let header =
        headers.get("x-amzn-errortype").and_then(|code| code.to_str().ok()?.split(':').next());
    let code = json["__type"].as_str().or(header).and_then(|code| code.rsplit('#').next());
    let text = String::from_utf8_lossy(body);
    let text = json["message"].as_str().or(json["Message"].as_str()).unwrap_or(&text);
    let cause = match code.unwrap_or_default() {
        "ResourceNotFound" | "ResourceNotFoundException" | "ObjectNotFoundException" => {
            Cause::Missing
        }
        "ValidationException" if text.starts_with("Could not find") => Cause::Missing,
        "ValidationException" => Cause::Invalid,
        code if code.starts_with("AccessDenied") => Cause::Denied,
        code if code.starts_with("Throttl") || *status == 429 => Cause::Throttled,
        _ if *status >= 500 => Cause::Outage,
        _ => Cause::Other,
    };
    (cause, format!("{text} ({})", code.map_or(format!("status {status}"), str::to_owned)))
}
