//! One request's sizes, timings and outcome, reported when it ends, however it ends.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::body::{Body, HttpBody};
use axum::extract::MatchedPath;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use opentelemetry_proto::tonic::trace::v1::{Span, Status, span::SpanKind, status};
use tasks::{Dialect, Notices, Usage};

use super::otlp;
use super::redact::redact;
use crate::admission::Traffic;
use crate::app::App;
use wire::{ApiError, Kind};

/// nginx's status for a client that left.
const CLIENT_LEFT: u16 = 499;

pub struct Record {
    app: Arc<App>,
    /// The route's pattern, which holds nothing that the caller chose.
    route: Option<MatchedPath>,
    id: u128,
    parent: Option<(u128, u64)>,
    started: Instant,
    ending: Ending,
    usage: Usage,
    /// The time spent in the server's queue, before the engine's.
    pub waited: Duration,
    pub request_bytes: usize,
    pub response_bytes: usize,
    pub notices: Notices,
    /// The name and the metrics of its model, if that is one of a roster.
    pub member: Option<(String, Arc<Traffic>)>,
}

enum Ending {
    ClientLeft,
    /// A handler may choose the status.
    Answered(StatusCode),
    Failed(StatusCode, ApiError),
}

impl Record {
    pub fn start(app: &Arc<App>, request: &Parts) -> Self {
        let traceparent = request.headers.get("traceparent").and_then(|value| value.to_str().ok());
        Self {
            app: Arc::clone(app),
            route: request.extensions.get().cloned(),
            id: fastrand::u128(1..),
            parent: traceparent.and_then(otlp::parse_traceparent),
            started: Instant::now(),
            ending: Ending::ClientLeft,
            usage: Usage::default(),
            waited: Duration::ZERO,
            request_bytes: 0,
            response_bytes: 0,
            notices: Notices::default(),
            member: None,
        }
    }

    pub fn id(&self) -> HeaderValue {
        format!("{:032x}", self.id).try_into().expect("it is hexadecimal")
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn set_usage(&mut self, usage: Usage) {
        self.usage = Usage { queue: usage.queue + self.waited, ..usage };
    }

    pub fn succeed(&mut self, status: StatusCode) {
        self.ending = Ending::Answered(status);
    }

    pub fn fail(&mut self, error: &ApiError, dialect: Dialect) {
        self.ending = Ending::Failed(error.kind.status(dialect), error.clone());
    }

    pub fn refuse(mut self, error: &ApiError, dialect: Dialect) -> Response {
        self.fail(error, dialect);
        let response = error.response(dialect).map(Body::from);
        self.response_bytes = response.body().size_hint().lower() as usize;
        response
    }

    fn route(&self) -> &str {
        self.route.as_ref().map_or("", MatchedPath::as_str)
    }

    fn verdict(&self) -> (u16, &'static str) {
        match &self.ending {
            Ending::ClientLeft => (CLIENT_LEFT, "cancelled"),
            Ending::Answered(status) if status.is_success() => (status.as_u16(), "ok"),
            Ending::Answered(status) => (status.as_u16(), "handler"),
            Ending::Failed(status, error) => (status.as_u16(), error.kind.name()),
        }
    }

    fn log(&self, total: Duration) {
        let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
        let (status, outcome) = self.verdict();
        let problem = match &self.ending {
            Ending::Failed(_, ApiError { summary, problem, .. }) => {
                Some(summary.map_or_else(|| redact(problem), String::from))
            }
            _ => None,
        };
        let notices: Vec<_> = self.notices.iter().map(|notice| redact(notice)).collect();
        tracing::info!(
            target: "request",
            route = self.route(),
            model = self.member.as_ref().map(|(name, _)| name),
            status,
            outcome,
            request_bytes = self.request_bytes,
            response_bytes = self.response_bytes,
            input_tokens = self.usage.input_tokens,
            generated_tokens = self.usage.generated_tokens,
            total_ms = millis(total),
            validation_ms = millis(self.usage.validation),
            queue_ms = millis(self.usage.queue),
            inference_ms = millis(self.usage.inference),
            id = %format_args!("{:032x}", self.id),
            problem,
            notices = (!notices.is_empty()).then(|| notices.join("; ")),
            "request",
        );
    }

    fn count(&self, total: Duration) {
        let Ok(ready) = self.app.loaded() else { return };
        let metrics = &self.member.as_ref().map_or(&ready.traffic, |(_, own)| own).metrics;
        match &self.ending {
            Ending::Answered(status) if status.is_success() => {
                metrics.succeeded(&self.usage, total)
            }
            Ending::Answered(_) => metrics.failed("generation"),
            Ending::ClientLeft => metrics.failed("dropped"),
            Ending::Failed(_, error) => metrics.failed(match error.kind {
                Kind::Overloaded { .. } => "overloaded",
                Kind::Template => "template",
                Kind::Generation | Kind::WorkerDied => "generation",
                Kind::Deadline | Kind::Unavailable => "incomplete",
                _ => "validation",
            }),
        }
    }

    fn span(&self, total: Duration) -> Span {
        let (status, outcome) = self.verdict();
        let micros = |key, time: Duration| otlp::integer(key, time.as_micros() as usize);
        let end = SystemTime::now();
        let failed = Status { code: status::StatusCode::Error.into(), ..Status::default() };
        let model = self.member.as_ref().map(|(name, _)| otlp::text("gen_ai.request.model", name));
        Span {
            trace_id: self.parent.map_or(self.id, |(trace, _)| trace).to_be_bytes().into(),
            span_id: fastrand::u64(1..).to_be_bytes().into(),
            parent_span_id: self.parent.map_or(vec![], |(_, span)| span.to_be_bytes().into()),
            name: format!("POST {}", self.route()),
            kind: SpanKind::Server.into(),
            start_time_unix_nano: otlp::nanos(end - total),
            end_time_unix_nano: otlp::nanos(end),
            attributes: [
                otlp::text("http.route", self.route()),
                otlp::integer("http.response.status_code", status.into()),
                otlp::integer("gen_ai.usage.input_tokens", self.usage.input_tokens),
                otlp::integer("gen_ai.usage.output_tokens", self.usage.generated_tokens),
                otlp::text("plimsoll.outcome", outcome),
                micros("plimsoll.validation_us", self.usage.validation),
                micros("plimsoll.queue_us", self.usage.queue),
                micros("plimsoll.inference_us", self.usage.inference),
            ]
            .into_iter()
            .chain(model)
            .collect(),
            status: (status >= 500).then_some(failed),
            ..Span::default()
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let total = self.started.elapsed();
        self.log(total);
        self.count(total);
        if let Some(exporter) = &self.app.exporter {
            exporter.send(self.span(total));
        }
    }
}
