//! The life of one request that has a body, the same for every protocol.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::FutureExt;
use serde_json::Value;
use subtle::ConstantTimeEq;
use tasks::{Dialect, Service};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};

use crate::admission::{Lease, Slot, Uploads};
use crate::app::{App, Phase, Ready};
use crate::body::Upload;
use crate::error::{ApiError, Kind};
use crate::model::Model;
use crate::net::{Busy, Connection};
use crate::observe::Record;
use crate::reply::{self, Content, Reply};
use crate::{json, sse};

/// What a request holds besides its body: its state in the service, and a short answer.
const REQUEST_BYTES: usize = 8 << 10;
/// A header's name, and its entry in their table.
const HEADER_BYTES: usize = 192;

/// Turns one protocol's request into a call on the service, and the result into its reply.
pub trait Adapter: Send + Sync + 'static {
    /// Whose statuses its errors have.
    fn dialect(&self, _model: &Model) -> Dialect {
        Dialect::Tgi
    }

    fn answer(
        self,
        exchange: &mut Exchange,
    ) -> impl Future<Output = Result<Reply, ApiError>> + Send;
}

/// An admitted request, as its adapter sees it.
pub struct Exchange {
    pub app: Arc<App>,
    pub ready: Arc<Ready>,
    pub model: Arc<Model>,
    pub id: HeaderValue,
    pub headers: HeaderMap,
    /// For the adapter to take.
    pub body: Vec<u8>,
    pub body_bytes: usize,
    pub lease: Lease,
    pub deadline: Deadline,
    pub dialect: Dialect,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Exchange {
    pub fn service(&self) -> Result<&Service, ApiError> {
        self.model.service()
    }

    /// The body as JSON, whatever type it claims.
    pub fn json(&mut self) -> Result<Value, ApiError> {
        let body = std::mem::take(&mut self.body);
        let body = crate::sagemaker::decode(body, wire::text::UTF_8, &mut self.lease)?;
        json::parse_under(&mut self.lease, &body)
    }
}

#[derive(Clone)]
pub struct Deadline {
    app: Arc<App>,
    started: Instant,
    allowed: Duration,
    flag: &'static str,
}

impl Deadline {
    /// Resolves with the reason when a request must end, or `margin` before that.
    pub async fn passed(&self, margin: Duration) -> ApiError {
        let Self { app, started, allowed, flag } = self;
        tokio::select! {
            () = sleep_until(*started + allowed.saturating_sub(margin)) => {
                let problem = format!("the request did not finish within its {allowed:?} deadline");
                let fix = format!("Ask for fewer tokens or inputs, retry later, or raise {flag}.");
                ApiError::new(Kind::Deadline, problem).fix(fix)
            }
            () = app.reached(Phase::Stopping) => {
                let problem = "the server shut down before the request finished";
                ApiError::new(Kind::Unavailable, problem).fix("Send it again.")
            }
        }
    }

    async fn limit<T>(
        &self,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            result = work => result,
            late = self.passed(Duration::ZERO) => Err(late),
        }
    }

    fn for_stream(self) -> Self {
        Self { allowed: self.app.config.stream_deadline, flag: "--stream-deadline", ..self }
    }
}

/// What an answer holds until its last byte has been written.
pub struct Hold {
    _model: Arc<Model>,
    _lease: Lease,
    _busy: Option<Busy>,
}

/// The request is for the model among its extensions, or else for the server's only one.
pub async fn handle(app: Arc<App>, request: Request, adapter: impl Adapter) -> Response {
    let (mut parts, body) = request.into_parts();
    let mut record = Record::start(&app, &parts);
    let id = record.id();
    let mut upload = Upload::new(&parts.headers, body);
    let connection = parts.extensions.remove::<Arc<Connection>>();
    let mut response = match receive(app, parts, id.clone(), &mut upload, &adapter).await {
        Ok(exchange) => {
            record.request_bytes = exchange.body_bytes;
            run(exchange, adapter, connection.map(|connection| connection.busy()), record).await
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

async fn receive(
    app: Arc<App>,
    Parts { headers, mut extensions, .. }: Parts,
    id: HeaderValue,
    upload: &mut Upload,
    adapter: &impl Adapter,
) -> Result<Exchange, ApiError> {
    let (started, allowed) = (Instant::now(), app.config.deadline);
    let deadline = Deadline { app: Arc::clone(&app), started, allowed, flag: "--deadline" };
    authorize(&app, &headers)?;
    let ready = Arc::clone(app.ready()?);
    let model = match extensions.remove::<Arc<Model>>() {
        Some(model) => app.check(&model).map(|()| model)?,
        None => Arc::clone(ready.models.only()?),
    };
    let mut lease = ready.budget.lease();
    let header_bytes = headers.values().map(|value| HEADER_BYTES + value.len());
    lease.grow(REQUEST_BYTES + header_bytes.sum::<usize>())?;
    let mut turn = match &ready.uploads {
        Some(uploads) => deadline.limit(uploads.turn(upload.declared).map(Ok)).await?,
        None => None,
    };
    let read = upload.read(ready.payload_limit, app.config.stall_timeout, &mut lease);
    let body = {
        let mut read = pin!(deadline.limit(read));
        match timeout(Uploads::PATIENCE, &mut read).await {
            Ok(body) => body?,
            Err(_) => {
                turn = None;
                read.await?
            }
        }
    };
    let dialect = adapter.dialect(&model);
    Ok(Exchange {
        app,
        ready,
        model,
        id,
        headers,
        body_bytes: body.len(),
        body,
        lease,
        deadline,
        dialect,
        _turn: turn,
    })
}

pub fn authorize(app: &App, headers: &HeaderMap) -> Result<(), ApiError> {
    let Some(key) = &app.config.api_key else { return Ok(()) };
    let credentials = headers.get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
    match credentials.and_then(|credentials| credentials.split_at_checked("Bearer ".len())) {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case(b"Bearer ") && given.ct_eq(key.as_bytes()).into() =>
        {
            Ok(())
        }
        _ => Err(ApiError::new(Kind::Unauthorized, "the API key is missing or wrong")
            .fix("Send it as `Authorization: Bearer KEY`.")),
    }
}

async fn run(
    mut exchange: Exchange,
    adapter: impl Adapter,
    busy: Option<Busy>,
    mut record: Record,
) -> Response {
    let deadline = exchange.deadline.clone();
    let work = async {
        let arrived = Instant::now();
        let patience = deadline.allowed.saturating_sub(arrived - deadline.started);
        let slot = exchange.ready.queue.enter(patience).await?;
        record.waited = arrived.elapsed();
        Ok((exchange.lease.sibling().cover(adapter.answer(&mut exchange)).await?, slot))
    };
    match deadline.limit(work).await {
        Ok((reply, slot)) => respond(exchange, reply, slot, busy, record),
        Err(error) => record.refuse(&error, exchange.dialect),
    }
}

fn respond(
    exchange: Exchange,
    reply: Reply,
    slot: Slot,
    busy: Option<Busy>,
    mut record: Record,
) -> Response {
    let Exchange { app, model, mut lease, deadline, .. } = exchange;
    let mut headers = HeaderMap::new();
    reply::add_notices(&mut headers, &reply.notices);
    headers.insert("x-compute-characters", reply.usage.input_characters.into());
    let compute_type = app.config.compute_type.as_deref().unwrap_or(model.compute_type());
    if let Ok(compute_type) = compute_type.try_into() {
        headers.insert("x-compute-type", compute_type);
    }
    record.notices = reply.notices;
    record.set_usage(reply.usage);
    let media_type =
        |name| HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(name))]);
    let (status, own_headers, body) = match reply.content {
        Content::Whole { text, media_type: name } => {
            (StatusCode::OK, media_type(name), text.into())
        }
        Content::Handled { status, headers, body } => (status, headers, body),
        Content::Events { updates, style } => {
            headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
            headers.extend(media_type("text/event-stream"));
            let _hold = Hold { _model: model, _lease: lease, _busy: busy };
            let deadline = deadline.for_stream();
            let stream = sse::Events { updates, style, deadline, record, _slot: slot, _hold };
            return (headers, stream.into_body()).into_response();
        }
    };
    reply::add_timings(&mut headers, record.usage(), deadline.started.elapsed());
    headers.extend(own_headers);
    record.response_bytes = body.len();
    record.succeed(status);
    lease.settle(body.len());
    let held = Held(body, Hold { _model: model, _lease: lease, _busy: busy });
    (status, headers, Body::from(Bytes::from_owner(held))).into_response()
}

struct Held(Vec<u8>, #[expect(dead_code, reason = "held for its drop")] Hold);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
