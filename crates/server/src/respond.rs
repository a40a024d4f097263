//! The life of one request that has a body, the same for every protocol.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use tasks::{Dialect, Notices, Usage};
use tokio::time::Instant;
use wire::body::{self, Body};
use wire::openai::audio;
use wire::sagemaker::CUSTOM_ATTRIBUTES;
use wire::{ApiError, Content, Format, Media, Read, Reply};

use crate::admission::Slot;
use crate::app::{App, Models};
use crate::exchange::{Exchange, receive};
use crate::fingerprint::{self, ATTRIBUTE_BYTES};
use crate::hints::Hints;
use crate::net::{Busy, Connection};
use crate::observe::Record;
use crate::pieces::Pieces;
use crate::sagemaker::invocations;
use crate::sse;
use crate::upload::Upload;

/// How a route's body is answered.
#[derive(Clone, Copy)]
pub enum Endpoint {
    /// Any protocol in any format, or records, through Python if the model has it.
    Invocations,
    /// JSON in one protocol, whatever type it claims.
    Json(Read),
    Vertex,
    /// OpenAI's form with a recording.
    Audio {
        translates: bool,
    },
}

impl Endpoint {
    /// What a body says about the model that it is for.
    fn hints(self, headers: &HeaderMap, body: &Body, is_job: bool) -> Result<Hints, ApiError> {
        match self {
            Self::Invocations => Hints::of_invocation(headers, body, is_job),
            Self::Json(_) | Self::Vertex => Hints::of_json(body),
            Self::Audio { .. } => Ok(Hints {
                names: audio::Form::model(headers, body)?.into_iter().collect(),
                ..Hints::default()
            }),
        }
    }
}

pub async fn handle(app: Arc<App>, request: Request, endpoint: Endpoint) -> Response {
    let (mut parts, body) = request.into_parts();
    let mut record = Record::start(&app, &parts);
    let id = record.id();
    let mut upload = Upload::new(&parts.headers, body);
    let connection = parts.extensions.remove::<Arc<Connection>>();
    let is_job = app.config.is_job();
    let hints = |headers: &HeaderMap, body: &Body| endpoint.hints(headers, body, is_job);
    let mut response = match receive(app, parts, id.clone(), &mut upload, hints).await {
        Ok((exchange, body)) => {
            if matches!(exchange.ready.models, Models::Listed(_)) && exchange.refusal.is_none() {
                record.member = Some((exchange.model.id.clone(), Arc::clone(&exchange.traffic)));
            }
            record.request_bytes = body.len();
            run(exchange, body, endpoint, connection.map(|connection| connection.busy()), record)
                .await
        }
        Err(error) => {
            upload.drain().await;
            record.refuse(&error, Dialect::Tgi)
        }
    };
    response.headers_mut().insert("x-request-id", id);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}

async fn run(
    mut exchange: Exchange,
    body: Body,
    endpoint: Endpoint,
    busy: Option<Busy>,
    mut record: Record,
) -> Response {
    if matches!(endpoint, Endpoint::Invocations) && !exchange.app.config.is_tei {
        exchange.dialect = exchange.model.dialect();
    }
    let expected = fingerprint::take_expected(&mut exchange.headers);
    let mut fingerprint = None;
    let deadline = &exchange.deadline;
    let work = async {
        if exchange.refusal.is_none() {
            exchange.app.check(&exchange.model)?;
        }
        if let Some(expected) = &expected {
            fingerprint = Some(exchange.model.fingerprint.check(expected).await?);
        }
        let arrived = Instant::now();
        let patience = deadline.allowed.saturating_sub(arrived - deadline.started);
        let slot = exchange.traffic.queue.enter(patience).await?;
        record.waited = arrived.elapsed();
        Ok((exchange.lease.sibling().cover(answer(&exchange, body, endpoint)).await?, slot))
    };
    let mut response = match deadline.limit(work).await {
        Ok((reply, slot)) => respond(exchange, reply, slot, busy, record),
        Err(error) => record.refuse(&error, exchange.dialect),
    };
    if let Some(fingerprint) = fingerprint {
        fingerprint::announce(response.headers_mut(), &fingerprint);
    }
    response
}

async fn answer(exchange: &Exchange, body: Body, endpoint: Endpoint) -> Result<Reply, ApiError> {
    if let Some(error) = &exchange.refusal {
        return match endpoint {
            Endpoint::Invocations => invocations::refuse_records(exchange, body, error),
            _ => Err(error.clone()),
        };
    }
    let read = match endpoint {
        Endpoint::Invocations => return Box::pin(invocations::answer(exchange, body)).await,
        Endpoint::Json(read) => Some(read),
        Endpoint::Vertex => None,
        Endpoint::Audio { translates } => {
            let (service, context) = exchange.context(Format::Json)?;
            let form = audio::Form::read(&exchange.headers, body)?;
            return Box::pin(audio::answer(&context, service, form, translates)).await;
        }
    };
    let body = body::parse(body::decode(body, wire::text::UTF_8)?)?;
    let body = body.lease.hold(exchange.choosing(body.value));
    let (service, context) = exchange.context(Format::Json)?;
    match read {
        Some(read) => {
            Reply::to(body::read(body, |body| read(&context, body))?, service, Media::JSON).await
        }
        None => Reply::written(wire::tgi::vertex(&context, service, body).await?, Media::JSON),
    }
}

fn respond(
    exchange: Exchange,
    reply: Reply,
    slot: Slot,
    busy: Option<Busy>,
    mut record: Record,
) -> Response {
    let Exchange { app, model, lease, deadline, .. } = exchange;
    let mut headers = HeaderMap::new();
    add_notices(&mut headers, &reply.summary.notices);
    headers.insert("x-compute-characters", reply.summary.usage.input_characters.into());
    let compute_type = app.config.compute_type.as_deref().unwrap_or(model.compute_type());
    if let Ok(compute_type) = compute_type.try_into() {
        headers.insert("x-compute-type", compute_type);
    }
    record.notices = reply.summary.notices;
    record.set_usage(reply.summary.usage);
    match reply.content {
        Content::Events(updates, style) => {
            headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
            let _held = Box::new((slot, model, lease, busy));
            let stream = sse::Events {
                updates,
                style,
                sent: 0,
                deadline: deadline.for_stream(),
                record,
                _held,
            };
            (headers, stream.into_body()).into_response()
        }
        Content::Whole(response) => {
            let (own, body) = response.into_parts();
            add_timings(&mut headers, record.usage(), deadline.started.elapsed());
            // A handler's headers win over ours.
            headers.extend(own.headers);
            record.response_bytes = body.iter().map(Vec::len).sum();
            record.succeed(own.status);
            let body = Pieces::new(body.value, (body.lease, model, busy));
            (own.status, headers, axum::body::Body::new(body)).into_response()
        }
    }
}

/// Notices travel in the one header that SageMaker passes on, which takes printable ASCII.
fn add_notices(headers: &mut HeaderMap, notices: &Notices) {
    if notices.is_empty() {
        return;
    }
    let printable = |character| if (' '..='~').contains(&character) { character } else { '?' };
    let text: String = notices.join("; ").chars().map(printable).take(ATTRIBUTE_BYTES).collect();
    headers.insert(CUSTOM_ATTRIBUTES, text.trim().try_into().expect("it is printable"));
}

/// TGI's sizes and timings of an answer that was not streamed.
fn add_timings(headers: &mut HeaderMap, usage: &Usage, total: std::time::Duration) {
    let per_token = usage.inference.div_f64(usage.generated_tokens.max(1) as f64);
    let numbers = [
        ("x-total-time", total.as_millis() as usize),
        ("x-validation-time", usage.validation.as_millis() as usize),
        ("x-queue-time", usage.queue.as_millis() as usize),
        ("x-inference-time", usage.inference.as_millis() as usize),
        ("x-time-per-token", per_token.as_millis() as usize),
        ("x-prompt-tokens", usage.input_tokens),
        ("x-generated-tokens", usage.generated_tokens),
    ];
    for (name, number) in numbers {
        headers.insert(name, number.into());
    }
    let seconds = HeaderValue::try_from(format!("{:.6}", total.as_secs_f64()));
    headers.insert("x-compute-time", seconds.expect("it is a number"));
}
