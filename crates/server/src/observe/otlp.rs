//! Sends spans to an OpenTelemetry collector, over gRPC as TGI does, or over HTTP.
//!
//! Either is one POST of the same message, so the Hub's HTTP client does for both, and the
//! queue is ours to bound.

use std::time::{Duration, SystemTime};

use bytes::BufMut;
use prost::Message;
use reqwest::{Client, Url, header};
use tokio::sync::mpsc;

/// Spans that wait to be sent. Further ones are dropped.
const QUEUE: usize = 2048;
const LINGER: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(5);
const GRPC_PORT: u16 = 4317;
const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const HTTP_PATH: &str = "/v1/traces";

#[derive(Clone)]
pub struct Collector {
    pub endpoint: Url,
    pub service_name: String,
}

pub struct Exporter(mpsc::Sender<Span>);

impl Exporter {
    pub fn start(collector: Collector) -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE);
        tokio::spawn(async move {
            if let Err(error) = export(collector, receiver).await {
                tracing::warn!("no traces will be sent: {error}");
            }
        });
        Self(sender)
    }

    pub fn send(&self, span: Span) {
        let _ = self.0.try_send(span);
    }

    /// Gives the last spans time to leave.
    pub async fn linger(&self) {
        tokio::time::sleep(2 * LINGER).await;
    }
}

#[derive(Clone, Copy)]
enum Protocol {
    Grpc,
    Http,
}

async fn export(collector: Collector, mut queue: mpsc::Receiver<Span>) -> reqwest::Result<()> {
    let client = || Client::builder().timeout(TIMEOUT);
    let mut routes = [
        (Protocol::Http, client().build()?),
        (Protocol::Grpc, client().http2_prior_knowledge().build()?),
    ];
    if collector.endpoint.port() == Some(GRPC_PORT) {
        routes.reverse();
    }
    let mut failing = false;
    let mut spans = Vec::new();
    while queue.recv_many(&mut spans, QUEUE).await > 0 {
        let message = Export::new(&collector, std::mem::take(&mut spans)).encode_to_vec();
        let mut result = post(&routes[0], &collector.endpoint, &message).await;
        // The address does not say which protocol it takes, so keep to the one that works.
        if result.is_err() && post(&routes[1], &collector.endpoint, &message).await.is_ok() {
            routes.reverse();
            result = Ok(());
        }
        if let (Err(reason), false) = (&result, failing) {
            tracing::warn!("traces are being dropped: {reason}");
        }
        failing = result.is_err();
        tokio::time::sleep(LINGER).await;
    }
    Ok(())
}

async fn post(route: &(Protocol, Client), endpoint: &Url, message: &[u8]) -> Result<(), String> {
    let (protocol, client) = route;
    let mut url = endpoint.clone();
    let mut body = Vec::with_capacity(5 + message.len());
    let content_type = match protocol {
        Protocol::Grpc => {
            url.set_path(GRPC_PATH);
            body.put_u8(0);
            body.put_u32(message.len() as u32);
            "application/grpc"
        }
        Protocol::Http => {
            let base = endpoint.path().trim_end_matches('/').trim_end_matches(HTTP_PATH);
            url.set_path(&format!("{base}{HTTP_PATH}"));
            "application/x-protobuf"
        }
    };
    body.put_slice(message);
    let request = client.post(url).header(header::CONTENT_TYPE, content_type);
    let sent = request.header(header::TE, "trailers").body(body).send().await;
    // The address may hold a password.
    let response = sent.and_then(|response| response.error_for_status());
    let response = response.map_err(|error| error.without_url().to_string())?;
    match response.headers().get("grpc-status") {
        Some(status) if status != "0" => Err(format!("the collector's gRPC status is {status:?}")),
        _ => Ok(()),
    }
}

pub fn nanos(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

/// The trace and the parent span of a W3C `traceparent` header.
pub fn parse_traceparent(header: &str) -> Option<(u128, u64)> {
    let [_version, trace, parent, _flags] = header.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let ids = (u128::from_str_radix(trace, 16).ok()?, u64::from_str_radix(parent, 16).ok()?);
    (trace.len() == 32 && parent.len() == 16 && ids.0 != 0 && ids.1 != 0).then_some(ids)
}

// The fields that we use of the messages in opentelemetry/proto/trace/v1.

#[derive(Message)]
struct Export {
    #[prost(message, required, tag = "1")]
    resource_spans: ResourceSpans,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, required, tag = "2")]
    scope_spans: ScopeSpans,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct ScopeSpans {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message)]
pub struct Span {
    #[prost(bytes = "vec", tag = "1")]
    pub trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub span_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    pub parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    pub name: String,
    #[prost(int32, tag = "6")]
    pub kind: i32,
    #[prost(fixed64, tag = "7")]
    pub start: u64,
    #[prost(fixed64, tag = "8")]
    pub end: u64,
    #[prost(message, repeated, tag = "9")]
    pub attributes: Vec<Attribute>,
    #[prost(message, optional, tag = "15")]
    pub status: Option<Status>,
}

pub const SERVER_SPAN: i32 = 2;
pub const FAILED: Status = Status { code: 2 };

#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

#[derive(Message)]
struct AnyValue {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(int64, optional, tag = "3")]
    integer: Option<i64>,
}

impl Export {
    fn new(collector: &Collector, spans: Vec<Span>) -> Self {
        let attributes = vec![Attribute::text("service.name", &collector.service_name)];
        let (resource, scope_spans) = (Resource { attributes }, ScopeSpans { spans });
        Self { resource_spans: ResourceSpans { resource, scope_spans } }
    }
}

impl Attribute {
    pub fn text(key: &str, text: &str) -> Self {
        Self { key: key.into(), value: AnyValue { text: Some(text.into()), integer: None } }
    }

    pub fn integer(key: &str, integer: usize) -> Self {
        Self { key: key.into(), value: AnyValue { text: None, integer: Some(integer as i64) } }
    }
}
