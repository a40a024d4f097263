//! Admits a request that has a body: its key, its model, its memory and its deadline.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, header};
use futures::FutureExt;
use serde_json::Value;
use subtle::ConstantTimeEq;
use tasks::{Dialect, Lease, Service};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};
use wire::body::Body;
use wire::{ApiError, Context, Format, Kind};

use crate::admission::{Traffic, Uploads};
use crate::app::{App, Models, Phase, Ready};
use crate::hints::Hints;
use crate::model::Model;
use crate::roster::{Serves, only_chooses};
use crate::upload::Upload;

/// What a request holds besides its body: its state in the service, and a short answer.
const REQUEST_BYTES: usize = 8 << 10;
/// A header's name, and its entry in their table.
const HEADER_BYTES: usize = 192;
/// See [`Deadline::limit_early`].
const MARGIN: Duration = Duration::from_millis(50);

const ADAPTER: &str = "x-amzn-sagemaker-adapter-identifier";

/// An admitted request, apart from its body.
pub struct Exchange {
    pub app: Arc<App>,
    pub ready: Arc<Ready>,
    pub model: Arc<Model>,
    pub traffic: Arc<Traffic>,
    /// Why no model could be chosen for a job's request, which must be answered with lines all the
    /// same. `model` then only lends its dialect to those lines.
    pub refusal: Option<ApiError>,
    pub id: HeaderValue,
    pub headers: HeaderMap,
    /// The memory of the headers. All else that the request holds is in siblings of this.
    pub lease: Lease,
    pub deadline: Deadline,
    /// Whose statuses its errors have.
    pub dialect: Dialect,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Exchange {
    pub fn is_job(&self) -> bool {
        self.app.config.is_job()
    }

    /// Runs the one record of a job's request. The inner error is one to answer with a line.
    pub async fn run_record<T>(
        &self,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<Result<T, ApiError>, ApiError> {
        let is_its_own =
            |kind: Kind| kind.is_bad_input() || matches!(kind, Kind::Deadline | Kind::WorkerDied);
        match self.deadline.limit_early(work).await {
            Err(error) if !is_its_own(error.kind) => Err(error),
            outcome => Ok(outcome),
        }
    }

    /// The adapter that SageMaker's header chooses, over any that the body names. An empty one
    /// chooses nothing.
    pub fn adapter(&self) -> Option<Cow<'_, str>> {
        let name = self.headers.get(ADAPTER).filter(|name| !name.is_empty())?;
        Some(String::from_utf8_lossy(name.as_bytes()))
    }

    /// Has a body choose that adapter. A `model` that has chosen among several is dropped, where the
    /// task would take it for a part of its input.
    pub fn choosing(&self, mut body: Value) -> Value {
        let is_listed = matches!(self.ready.models, Models::Listed(_));
        if is_listed
            && !Serves::TEXT.suits(&self.model)
            && only_chooses(&body["model"], &self.model)
        {
            body.as_object_mut().map(|keys| keys.shift_remove("model"));
        }
        wire::choosing(body, self.adapter().as_deref())
    }

    /// The engine's service, and what a protocol needs to read a body for it.
    pub fn context(&self, format: Format) -> Result<(&Arc<Service>, Context<'_>), ApiError> {
        let service = self.model.service()?;
        let config = &self.app.config;
        let context = Context {
            model: &service.model,
            model_id: &self.model.id,
            defaults: &self.model.parameters,
            max_client_batch_size: config.max_client_batch_size,
            headers: &self.headers,
            format,
        };
        Ok((service, context))
    }
}

#[derive(Clone)]
pub struct Deadline {
    app: Arc<App>,
    pub started: Instant,
    pub allowed: Duration,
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

    pub async fn limit<T>(
        &self,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        Self::race(work, self.passed(Duration::ZERO)).await
    }

    /// As [`Self::limit`], with time left to deliver what is finished and say what is not.
    pub async fn limit_early<T>(
        &self,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        Self::race(work, self.passed(MARGIN)).await
    }

    async fn race<T>(
        work: impl Future<Output = Result<T, ApiError>>,
        late: impl Future<Output = ApiError>,
    ) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            result = work => result,
            late = late => Err(late),
        }
    }

    pub fn for_stream(self) -> Self {
        Self { allowed: self.app.config.stream_deadline, flag: "--stream-deadline", ..self }
    }
}

/// The request is for the model among its extensions, or else for the server's only one. Among the
/// models of a roster, its headers and the `hints` in its body have a say too.
pub async fn receive(
    app: Arc<App>,
    Parts { headers, mut extensions, .. }: Parts,
    id: HeaderValue,
    upload: &mut Upload,
    hints: impl FnOnce(&HeaderMap, &Body) -> Result<Hints, ApiError>,
) -> Result<(Exchange, Body), ApiError> {
    let deadline = Deadline {
        app: Arc::clone(&app),
        started: Instant::now(),
        allowed: app.config.deadline,
        flag: "--deadline",
    };
    authorize(&app, &headers)?;
    let ready = Arc::clone(app.ready()?);
    let in_path = extensions.remove::<Arc<Model>>();
    let mut lease = ready.budget.lease();
    let header_bytes = headers.values().map(|value| HEADER_BYTES + value.len());
    lease.grow(REQUEST_BYTES + header_bytes.sum::<usize>())?;
    let mut turn = match &ready.uploads {
        Some(uploads) => deadline.limit(uploads.turn(upload.declared).map(Ok)).await?,
        None => None,
    };
    let read = upload.read(ready.payload_limit, app.config.stall_timeout, lease.sibling());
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
    let mut refusal = None;
    let (model, traffic) = match (&ready.models, &in_path) {
        (Models::Listed(roster), _) => {
            let name = in_path.as_ref().map(|model| model.id.as_str());
            match roster.choose(name, &headers, hints(&headers, &body), extensions.remove()) {
                Ok(member) => (&member.model, &member.traffic),
                Err(error)
                    if app.config.is_job()
                        && (error.kind.is_bad_input() || error.kind == Kind::NoModel) =>
                {
                    refusal = Some(error);
                    (&roster.members[0].model, &ready.traffic)
                }
                Err(error) => return Err(error),
            }
        }
        (_, Some(model)) => (model, &ready.traffic),
        (models, None) => (models.only()?, &ready.traffic),
    };
    let (model, traffic) = (Arc::clone(model), Arc::clone(traffic));
    let dialect = Dialect::Tgi;
    Ok((
        Exchange {
            app,
            ready,
            model,
            traffic,
            refusal,
            id,
            headers,
            lease,
            deadline,
            dialect,
            _turn: turn,
        },
        body,
    ))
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
