//! The Hub's HTTP protocol, behind blocking calls.

use std::io;
use std::time::Duration;

use aws::CaBundle;
use backon::{ExponentialBuilder, Retryable};
use reqwest::header::{AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode, Url};
use serde_json::Value;
use tokio::runtime::Runtime;

use super::{Settings, is_commit, is_plain};
use crate::Progress;
use crate::error::Error;

/// Tries in a row that may fail before we give up. The usual pauses between them add up to 15 s.
const ATTEMPTS: usize = 6;
const MAX_REDIRECTS: usize = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Twice the window over which the Hub counts requests.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the model is gated")]
    Gated,
    #[error("the Hub answered {0}")]
    Denied(StatusCode),
    #[error("the Hub has no such revision")]
    NoRevision,
    #[error("the Hub has no such file")]
    NoFile,
    /// A 404 that does not say whether the model, the revision or the file is missing.
    #[error("the Hub answered 404 Not Found")]
    NotFound,
    /// Worth another try, after `pause` if the Hub named one.
    #[error("the Hub cannot be reached ({cause})")]
    Transient { cause: String, pause: Option<Duration> },
    /// A 429, which is worth another try in the same way.
    #[error("the Hub's rate limit is reached (429); an account's HF_TOKEN has a higher one")]
    Limited { pause: Option<Duration> },
    #[error("the Hub's answer makes no sense ({0}); check HF_ENDPOINT and any proxy")]
    Malformed(String),
    #[error("the Hub sent more than the {0} bytes announced; check HF_ENDPOINT and any proxy")]
    Oversized(u64),
    #[error(
        "its bytes do not have the SHA-256 that the Hub announced; check HF_ENDPOINT and any proxy"
    )]
    Corrupt,
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl Fault {
    pub fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), pause: None }
    }

    /// How long to wait before the next try, if there is to be one. `usual` is the backoff's pause.
    pub fn pause(&self, usual: Option<Duration>) -> Option<Duration> {
        let (Self::Transient { pause, .. } | Self::Limited { pause }) = self else { return None };
        usual.map(|usual| pause.unwrap_or(usual).min(LONGEST_PAUSE))
    }

    pub fn warn(&self, subject: &str, pause: Duration) {
        tracing::warn!("{subject}: {self}; trying again in {pause:?}");
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        // A download's URL is signed, so only its host is named.
        let host = error.url().and_then(Url::host_str).map(|host| format!("{host}: "));
        let mut cause: &dyn std::error::Error = &error.without_url();
        while let Some(source) = cause.source() {
            cause = source;
        }
        Self::transient(format!("{}{cause}", host.unwrap_or_default()))
    }
}

/// What the Hub says about a file.
pub struct Entry {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

/// Which faults are worth waiting for.
#[derive(Clone, Copy)]
pub enum Patience {
    Full,
    /// The answer is optional, so only a rate limit is waited out.
    Optional,
    /// The cache has an answer. A network fault gets one more try, and a rate limit no long wait.
    Cached,
}

impl Patience {
    fn retries(self, fault: &Fault, failures: usize) -> bool {
        match (self, fault) {
            (Self::Full, _) | (Self::Optional, Fault::Limited { .. }) => true,
            (Self::Optional, _) => false,
            (Self::Cached, _) => {
                failures == 1 && fault.pause(Some(FIRST_PAUSE)) <= Some(FIRST_PAUSE)
            }
        }
    }
}

pub struct Client {
    http: reqwest::Client,
    /// The client's own runtime. It is `None` only while the client is dropped.
    runtime: Option<Runtime>,
    endpoint: Url,
    model: String,
    authorization: Option<HeaderValue>,
    progress_bars: bool,
    head_timeout: Duration,
}

impl Client {
    pub fn new(settings: &Settings, model: &str) -> Result<Self, Error> {
        let failed = |error: &dyn std::fmt::Debug| {
            Error::Model(format!("cannot set up the Hub client: {error:?}"))
        };
        let authorization = settings.token.as_deref().map(bearer).transpose()?;
        let ca_bundle = settings.ca_bundle.as_ref().map(|(name, path)| CaBundle::read(name, path));
        let http = reqwest::Client::builder()
            .tls_certs_merge(ca_bundle.transpose()?.iter().flat_map(CaBundle::certificates))
            .user_agent(concat!("plimsoll/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(settings.read_timeout)
            .build()
            .map_err(|error| failed(&error))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            http,
            runtime: Some(runtime.map_err(|error| failed(&error))?),
            endpoint: settings.endpoint.clone(),
            model: model.into(),
            authorization,
            progress_bars: settings.progress_bars,
            head_timeout: settings.head_timeout,
        })
    }

    pub fn entry(&self, revision: &str, file: &str, patience: Patience) -> Result<Entry, Fault> {
        let response = self.retry(file, patience, || {
            within(self.head_timeout, self.send(Method::HEAD, self.file_url(revision, file), 0))
        })?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let (Some(commit), Some(etag)) = (commit, etag.filter(|etag| is_plain(etag))) else {
            return Err(Fault::Malformed(format!("no usable commit and ETag for {file}")));
        };
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Entry { commit: commit.into(), etag: etag.into(), size })
    }

    /// The Hub's description of the model. Each attempt may take as long as `timeout`.
    pub fn card(
        &self,
        commit: &str,
        timeout: Duration,
        patience: Patience,
    ) -> Result<Value, Fault> {
        let path = ["api", "models"].into_iter().chain(self.model.split('/'));
        let url = &self.url(path.chain(["revision", commit]));
        self.retry(&self.model, patience, || {
            within(timeout, async move {
                let body = self.send(Method::GET, url.clone(), 0).await?.bytes().await?;
                serde_json::from_slice(&body).map_err(|error| Fault::Malformed(error.to_string()))
            })
        })
    }

    pub fn progress(&self, file: &str, size: Option<u64>) -> Progress {
        Progress::start("downloading", file, size, self.progress_bars)
    }

    fn retry<T: Send, F: Future<Output = Result<T, Fault>> + Send>(
        &self,
        subject: &str,
        patience: Patience,
        request: impl FnMut() -> F + Send,
    ) -> Result<T, Fault> {
        let mut failures = 0;
        let retrying = request.retry(backoff()).adjust(Fault::pause).when(|fault: &Fault| {
            failures += 1;
            patience.retries(fault, failures)
        });
        self.wait(retrying.notify(|fault: &Fault, pause| fault.warn(subject, pause)))
    }

    /// Follows redirects. The token goes to the Hub alone, never to the store it points at.
    pub async fn send(&self, method: Method, mut url: Url, from: u64) -> Result<Response, Fault> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(value) = self.authorization.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.header(AUTHORIZATION, value);
            }
            if from > 0 {
                request = request.header(RANGE, format!("bytes={from}-"));
            }
            let response = request.send().await?;
            if !response.status().is_redirection() {
                return check(response);
            }
            let next = header(&response, "location").and_then(|location| url.join(location).ok());
            url = next.ok_or_else(|| Fault::Malformed("a redirect to nowhere".into()))?;
            // The redirect to a large file's store is what describes that file.
            let describes = header(&response, "x-repo-commit").is_some() && !self.is_hub(&url);
            if method == Method::HEAD && describes {
                return Ok(response);
            }
        }
        Err(Fault::Malformed(format!("more than {MAX_REDIRECTS} redirects")))
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    pub fn file_url(&self, revision: &str, file: &str) -> Url {
        self.url(self.model.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// Blocks on `future`. That runs on a thread of its own, because tokio panics if the caller's
    /// is part of a runtime.
    pub fn wait<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let runtime = self.runtime.as_ref().expect("the client is alive");
        std::thread::scope(|scope| scope.spawn(|| runtime.block_on(future)).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Client {
    /// A plain drop would wait for a stuck name lookup.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The pauses between tries, each twice the last.
pub fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(ATTEMPTS - 1)
}

fn bearer(token: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(&format!("Bearer {token}"))
        .map_err(|_| Error::Model("the Hub token holds a control character".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let answer = tokio::time::timeout(limit, request).await;
    answer.unwrap_or_else(|_| Err(Fault::transient(format!("no answer in {limit:?}"))))
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn check(response: Response) -> Result<Response, Fault> {
    let status = response.status();
    Err(match (status.as_u16(), header(&response, "x-error-code")) {
        (200 | 206, _) => return Ok(response),
        (_, Some("GatedRepo")) => Fault::Gated,
        (_, Some("RevisionNotFound")) => Fault::NoRevision,
        (_, Some("EntryNotFound")) => Fault::NoFile,
        (401 | 403, _) => Fault::Denied(status),
        (404, _) => Fault::NotFound,
        (429, _) => Fault::Limited { pause: until_reset(&response).or(retry_after(&response)) },
        (408 | 500.., _) => {
            Fault::Transient { cause: status.to_string(), pause: retry_after(&response) }
        }
        _ => Fault::Malformed(status.to_string()),
    })
}

fn retry_after(response: &Response) -> Option<Duration> {
    header(response, "retry-after")?.parse().ok().map(Duration::from_secs)
}

/// Reads a header such as `RateLimit: "api";r=0;t=55`: no request remains for 55 s. That may have
/// been rounded down, so a second is added.
fn until_reset(response: &Response) -> Option<Duration> {
    header(response, "ratelimit")?.split(',').find_map(|limit| {
        let mut pairs = limit.split(';').filter_map(|pair| pair.split_once('='));
        let mut number =
            |key| pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u32>().ok();
        let is_spent = number("r")? == 0;
        is_spent.then_some(Duration::from_secs(u64::from(number("t")?) + 1))
    })
}
