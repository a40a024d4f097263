//! One request to S3: its address, its timeouts, its retries and its errors.
//!
//! A transfer takes as long as it takes. Only one that stalls times out.

use std::error::Error as _;
use std::pin::pin;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Body, Method, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::endpoint::Endpoint;
use crate::{Error, Result, config};

const USUAL_ATTEMPTS: usize = 11;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(60);
/// A body is handed to the connection in pieces, each of which shows that it is moving.
const PIECE_BYTES: usize = 64 << 10;
/// The end of a body drains unseen from the system's buffers, which gets time at this rate, up to
/// a limit.
const DRAINED_BYTES_A_SECOND: usize = 2 << 10;
const LONGEST_DRAIN: Duration = Duration::from_secs(120);
/// The longest answer that is not an object. A page of 1,000 of the longest keys takes half.
const MAX_ANSWER_BYTES: usize = 8 << 20;

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{message}")]
    Refused { status: u16, code: String, message: String },
    /// No answer, or one that broke off.
    #[error("{0}")]
    Broken(String),
    #[error(transparent)]
    Other(#[from] Error),
}

impl Fault {
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Refused { status, code, .. } => {
                matches!(status, 408 | 429 | 500 | 502..=504)
                    || ["RequestTimeout", "ConditionalRequestConflict"].contains(&code.as_str())
            }
            Self::Broken(_) => true,
            Self::Other(_) => false,
        }
    }

    /// Whether the object does not exist.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Refused { status: 404, code, .. } if code != "NoSuchBucket")
    }

    /// Whether the object is not at the version that the request named.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { status: 412, .. })
    }

    pub fn malformed(problem: impl std::fmt::Display) -> Self {
        Error(format!("the answer is not S3's ({problem}); check AWS_ENDPOINT_URL")).into()
    }

    pub fn changed() -> Self {
        Error("it changed while it was being read; try again".into()).into()
    }

    fn stalled(time: Duration) -> Self {
        Self::Broken(format!("nothing moved for {} s", time.as_secs()))
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        // The outermost text holds the address, which may hold a password.
        let root = std::iter::successors(error.source(), |&error| error.source()).last();
        let cause = root.map_or("there was no reply".into(), ToString::to_string);
        let host = error.url().and_then(Url::host_str).map(|host| format!("{host}: "));
        let cause = format!("{}{cause}", host.unwrap_or_default());
        if cause.contains("invalid peer certificate") {
            return Error(format!("{cause}; AWS_CA_BUNDLE names the authorities to trust")).into();
        }
        if error.is_builder() { Error(cause).into() } else { Self::Broken(cause) }
    }
}

pub struct Request<'a> {
    pub method: Method,
    pub key: &'a str,
    pub query: &'a [(&'a str, &'a str)],
    pub headers: &'a [(&'a str, &'a str)],
    pub body: Bytes,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, key: &'a str) -> Self {
        Self { method, key, query: &[], headers: &[], body: Bytes::new() }
    }
}

/// The way to one bucket.
pub struct S3 {
    bucket: String,
    endpoint: Endpoint,
    http: reqwest::Client,
    pub backoff: ExponentialBuilder,
}

impl S3 {
    pub fn new(bucket: &str) -> Result<Self> {
        config::credentials()?;
        let http = config::http()?.connect_timeout(CONNECT_TIMEOUT).tcp_user_timeout(STALL);
        // One connection for each part is faster than HTTP/2's one for all.
        let http = http.http1_only().build();
        Ok(Self {
            bucket: bucket.into(),
            endpoint: Endpoint::of_bucket(bucket)?,
            http: http.map_err(|cause| Error(format!("cannot make a client: {cause}")))?,
            backoff: ExponentialBuilder::new()
                .with_min_delay(FIRST_PAUSE)
                .with_max_delay(LONGEST_PAUSE)
                .with_max_times(config::max_retries(USUAL_ATTEMPTS))
                .with_jitter(),
        })
    }

    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.bucket)
    }

    pub fn failed(&self, verb: &str, key: &str, fault: &Fault) -> Error {
        Error(format!("cannot {verb} {}: {fault}", self.url(key)))
    }

    /// Sends a request until it is answered or refused. The answer's body is still to be read.
    pub async fn send(&self, request: &Request<'_>) -> Result<Response, Fault> {
        self.retry(|| self.attempt(request)).await
    }

    /// As [`Self::send`], for an answer in XML.
    pub async fn ask<T: DeserializeOwned>(&self, request: &Request<'_>) -> Result<T, Fault> {
        self.retry(|| async {
            let text = text(self.attempt(request).await?).await?;
            // S3 says 200 before it joins an upload's parts, and may then fail.
            if text.contains("<Error>") {
                return Err(refusal(500, &text));
            }
            quick_xml::de::from_str(&text).map_err(Fault::malformed)
        })
        .await
    }

    async fn retry<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Result<T, Fault> {
        let notify = |fault: &Fault, _| tracing::debug!("S3: {fault}; trying again");
        attempt.retry(self.backoff).when(Fault::may_pass).notify(notify).await
    }

    pub async fn attempt(&self, request: &Request<'_>) -> Result<Response, Fault> {
        let Request { method, headers, body, .. } = request;
        let url = self.address(request)?;
        let signed = self.endpoint.signed(&self.http, method.clone(), &url, headers, body).await?;
        let response = match *method {
            Method::PUT | Method::POST => upload(signed, body.clone()).await?,
            _ => timeout(STALL, signed.send()).await.map_err(|_| Fault::stalled(STALL))??,
        };
        let status = response.status();
        let region = header(&response, "x-amz-bucket-region");
        match region.filter(|&region| region != self.endpoint.region) {
            _ if status.is_success() => Ok(response),
            region if status.is_redirection() || (status == 400 && region.is_some()) => {
                let region = region.unwrap_or("that one");
                Err(Error(format!("the bucket is in another region; set AWS_REGION to {region}"))
                    .into())
            }
            _ => Err(refusal(status.as_u16(), &text(response).await.unwrap_or_default())),
        }
    }

    fn address(&self, Request { key, query, .. }: &Request) -> Result<Url> {
        // A URL's parser would resolve these, and so reach another object.
        if key.split('/').any(|part| matches!(part, "." | "..")) {
            return Err(Error("a key with `.` or `..` as a part cannot be used; rename it".into()));
        }
        let slash = if key.is_empty() { "" } else { "/" };
        let mut url =
            self.endpoint.url(&format!("{slash}{}", utf8_percent_encode(key, IN_PATH)))?;
        let pair = |(name, value): &(&str, &str)| {
            format!("{name}={}", utf8_percent_encode(value, IN_QUERY))
        };
        let pairs: Vec<_> = query.iter().map(pair).collect();
        url.set_query(Some(&*pairs.join("&")).filter(|query| !query.is_empty()));
        Ok(url)
    }
}

/// Sends a body, and waits for the answer for as long as the body may still be moving.
async fn upload(request: RequestBuilder, body: Bytes) -> Result<Response, Fault> {
    let length = body.len();
    let began = Instant::now();
    let (moving, moved) = watch::channel(began);
    let pieces = (0..length).step_by(PIECE_BYTES).map(move |start| {
        moving.send_replace(Instant::now());
        Ok::<_, Error>(body.slice(start..length.min(start + PIECE_BYTES)))
    });
    let body = Body::wrap_stream(futures::stream::iter(pieces));
    let mut answer = pin!(request.header("content-length", length).body(body).send());
    let drain = Duration::from_secs((length / DRAINED_BYTES_A_SECOND) as u64).min(LONGEST_DRAIN);
    loop {
        let last = *moved.borrow();
        // The slower the line has been, the longer its buffers take to drain.
        let patience = STALL + drain + (last - began);
        match tokio::time::timeout_at((last + patience).into(), &mut answer).await {
            Ok(answer) => return Ok(answer?),
            Err(_) if *moved.borrow() == last => return Err(Fault::stalled(patience)),
            Err(_) => {}
        }
    }
}

/// The next bytes of an answer, or `None` at its end.
pub async fn chunk(response: &mut Response) -> Result<Option<Bytes>, Fault> {
    Ok(timeout(STALL, response.chunk()).await.map_err(|_| Fault::stalled(STALL))??)
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The ETag, with its quotes.
pub fn tag(response: &Response) -> Result<String, Fault> {
    header(response, "etag").map(String::from).ok_or_else(|| Fault::malformed("it has no ETag"))
}

async fn text(mut response: Response) -> Result<String, Fault> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunk(&mut response).await? {
        if bytes.len() + chunk.len() > MAX_ANSWER_BYTES {
            return Err(Fault::malformed(format!("it is over {MAX_ANSWER_BYTES} bytes")));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Only the code and the message are kept, since the rest may repeat the request's credentials.
fn refusal(status: u16, text: &str) -> Fault {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Said {
        code: String,
        message: String,
    }
    let Said { code, message } = quick_xml::de::from_str(text).unwrap_or_default();
    let message = match (status, code.as_str()) {
        (_, "NoSuchBucket") => "there is no such bucket".into(),
        (403, "") => "access is denied (403); check the credentials and what they may do".into(),
        (_, "") => format!("S3 answered {status}"),
        _ => format!("{message:.500} ({code:.100})"),
    };
    Fault::Refused { status, code, message }
}
