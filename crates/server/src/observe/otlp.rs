//! Sends spans to an OpenTelemetry collector, over gRPC as TGI does, or over HTTP.
//!
//! Either is one POST of the same message, so reqwest does for both. `opentelemetry-otlp` would
//! add tonic and a second queue.

use std::error::Error;
use std::time::{Duration, SystemTime};

use bytes::BufMut;
use http_body_util::{BodyExt, Limited};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value::Value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;
use reqwest::header::{CONTENT_TYPE, HeaderMap, TE};
use reqwest::{Body, Client, RequestBuilder, Url};
use tokio::sync::mpsc;

/// Spans that wait to be sent. Further ones are dropped.
const QUEUE: usize = 2048;
const LINGER: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 64 << 10;
/// A gRPC message follows a byte that says whether it is compressed, and four of length.
const GRPC_PREFIX_BYTES: usize = 5;
const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const HTTP_PATH: &str = "/v1/traces";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OtlpProtocol {
    Grpc,
    HttpProtobuf,
}

#[derive(Clone)]
pub struct Collector {
    pub endpoint: Url,
    pub protocol: OtlpProtocol,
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

async fn export(collector: Collector, mut queue: mpsc::Receiver<Span>) -> reqwest::Result<()> {
    let client = Client::builder().timeout(TIMEOUT);
    let (client, name, other) = match collector.protocol {
        OtlpProtocol::Grpc => (client.http2_prior_knowledge().build()?, "grpc", "http/protobuf"),
        OtlpProtocol::HttpProtobuf => (client.build()?, "http/protobuf", "grpc"),
    };
    let mut failing = false;
    let mut spans = Vec::new();
    while queue.recv_many(&mut spans, QUEUE).await > 0 {
        let result = collector.send(&client, std::mem::take(&mut spans)).await;
        match &result {
            Err(_) if failing => {}
            Err(Failure::Refused(reason)) => tracing::warn!("traces are being dropped: {reason}"),
            Err(Failure::NoReply(reason)) => tracing::warn!(
                "traces are being dropped: {reason}. They are sent as {name}; if the collector \
                 takes {other}, set OTEL_EXPORTER_OTLP_PROTOCOL={other}"
            ),
            Ok(()) => {}
        }
        failing = result.is_err();
        tokio::time::sleep(LINGER).await;
    }
    Ok(())
}

enum Failure {
    /// Nothing came back in our protocol.
    NoReply(String),
    /// The collector understood the spans, and did not take them all.
    Refused(String),
}

impl Failure {
    /// Gives only the innermost cause. The outer ones hold the address, and so any password.
    fn no_reply(error: &(dyn Error + 'static)) -> Self {
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::NoReply(root.map_or("the reply cannot be read".into(), ToString::to_string))
    }
}

impl Collector {
    async fn send(&self, client: &Client, spans: Vec<Span>) -> Result<(), Failure> {
        let request = self.request(client, self.message(spans).encode_to_vec());
        let response = request.send().await.map_err(|error| Failure::no_reply(&error))?;
        if !response.status().is_success() {
            return Err(Failure::NoReply(format!("the collector answered {}", response.status())));
        }
        let headers = response.headers().clone();
        let reply = Limited::new(Body::from(response), MAX_REPLY_BYTES).collect().await;
        let reply = reply.map_err(|error| Failure::no_reply(&*error))?;
        let mut prefix = 0;
        if self.protocol == OtlpProtocol::Grpc {
            // A reply with no message has its status in the headers.
            check_grpc_status(reply.trailers().unwrap_or(&headers))?;
            prefix = GRPC_PREFIX_BYTES;
        }
        check_rejections(reply.to_bytes().get(prefix..).unwrap_or_default())
    }

    fn message(&self, spans: Vec<Span>) -> ExportTraceServiceRequest {
        let attributes = vec![text("service.name", &self.service_name)];
        let spans = ResourceSpans {
            resource: Some(Resource { attributes, ..Default::default() }),
            scope_spans: vec![ScopeSpans { spans, ..Default::default() }],
            ..Default::default()
        };
        ExportTraceServiceRequest { resource_spans: vec![spans] }
    }

    fn request(&self, client: &Client, message: Vec<u8>) -> RequestBuilder {
        let mut url = self.endpoint.clone();
        match self.protocol {
            OtlpProtocol::Grpc => {
                url.set_path(GRPC_PATH);
                let mut body = Vec::with_capacity(GRPC_PREFIX_BYTES + message.len());
                body.put_u8(0);
                body.put_u32(message.len() as u32);
                body.put_slice(&message);
                let request = client.post(url).header(CONTENT_TYPE, "application/grpc");
                request.header(TE, "trailers").body(body)
            }
            OtlpProtocol::HttpProtobuf => {
                let base = self.endpoint.path().trim_end_matches('/').trim_end_matches(HTTP_PATH);
                url.set_path(&format!("{base}{HTTP_PATH}"));
                client.post(url).header(CONTENT_TYPE, "application/x-protobuf").body(message)
            }
        }
    }
}

fn check_grpc_status(trailers: &HeaderMap) -> Result<(), Failure> {
    let field = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    match field("grpc-status") {
        Some("0") => Ok(()),
        Some(status) => {
            let message = field("grpc-message").unwrap_or("it gave no reason");
            Err(Failure::Refused(format!("the collector's gRPC status is {status}: {message}")))
        }
        None => Err(Failure::NoReply("the reply has no gRPC status".into())),
    }
}

/// A collector may report success and still reject some of the spans.
fn check_rejections(reply: &[u8]) -> Result<(), Failure> {
    match ExportTraceServiceResponse::decode(reply).unwrap_or_default().partial_success {
        Some(partial) if partial.rejected_spans > 0 => Err(Failure::Refused(format!(
            "the collector rejected {} of them: {:?}",
            partial.rejected_spans, partial.error_message
        ))),
        _ => Ok(()),
    }
}

pub fn text(key: &str, text: &str) -> KeyValue {
    attribute(key, Value::StringValue(text.into()))
}

pub fn integer(key: &str, integer: usize) -> KeyValue {
    attribute(key, Value::IntValue(integer as i64))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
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
