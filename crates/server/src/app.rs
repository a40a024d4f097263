//! What all requests share.

use std::sync::{Arc, OnceLock};

use tasks::{Budget, Service};
use tokio::sync::watch;

use crate::admission::{Queue, Uploads};
use crate::config::{Allowance, Config, TooLittleMemory};
use crate::model::Model;
use crate::observe::{Exporter, Metrics};
use crate::registry::Registry;
use wire::{ApiError, Kind};

pub struct App {
    pub config: Config,
    pub exporter: Option<Exporter>,
    ready: OnceLock<Arc<Ready>>,
    phase: watch::Sender<Phase>,
}

/// The models, with the bounds that their requests share.
pub struct Ready {
    pub models: Models,
    pub metrics: Metrics,
    /// How many requests may run, and how many wait.
    pub running: usize,
    pub waiting: usize,
    pub budget: Arc<Budget>,
    pub queue: Arc<Queue>,
    /// Turns for large bodies, if requests may wait.
    pub uploads: Option<Uploads>,
    pub payload_limit: usize,
}

pub enum Models {
    One(Arc<Model>),
    Many(Arc<Registry>),
}

impl Models {
    /// The model for a request that names none.
    pub fn only(&self) -> Result<&Arc<Model>, ApiError> {
        match self {
            Self::One(model) => Ok(model),
            Self::Many(_) => Err(ApiError::new(Kind::NoModel, "this is a multi-model server")
                .fix("Name the model, as in /models/NAME/invoke.")),
        }
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        match self {
            Self::One(model) => vec![Arc::clone(model)],
            Self::Many(registry) => registry.all(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// No new request is taken.
    Draining,
    /// Requests that are still running end now.
    Stopping,
}

/// The plan's allowances are estimates, and a tokenizer can be any size. What the idle server
/// takes beyond them comes out of the memory for requests, up to `most`, so that the plan still holds.
fn overrun(model: &Model, service: &Service, most: usize) -> usize {
    let planned = model.footprint.planned_bytes;
    let helpers = model.plan.as_ref().map_or(0, |plan| plan.host.parts.helpers);
    let fixed = planned - service.model.limits.edge_bytes - helpers;
    let overrun = service.engine.resident_bytes().unwrap_or(0).saturating_sub(fixed);
    if overrun > 0 {
        let taken = overrun.min(most);
        let verdict = if taken < overrun { "THE PLAN MAY BE EXCEEDED" } else { "the plan holds" };
        let [overrun, taken] = [overrun, taken].map(engine::Bytes);
        tracing::warn!(
            "the idle server takes {overrun} more than was planned; requests get {taken} less, \
             and {verdict}"
        );
    }
    overrun.min(most)
}

impl App {
    pub fn new(config: Config) -> Self {
        let exporter = config.collector.clone().map(Exporter::start);
        Self { config, exporter, ready: OnceLock::new(), phase: watch::Sender::new(Phase::Running) }
    }

    pub fn open_one(&self, model: Model, metrics: Metrics) -> Result<(), TooLittleMemory> {
        let (config, most) = (&self.config, self.config.max_concurrent_requests);
        let (allowance, budget, running) = match model.served.service() {
            Some(service) => {
                let limits = &service.model.limits;
                let tokenizing = service.model.settings.tokenizing_bytes(limits);
                let mut allowance = config.allowance(limits.edge_bytes, tokenizing)?;
                allowance.body_bytes -= overrun(&model, service, allowance.body_bytes / 2);
                (allowance, Arc::clone(&service.budget), limits.max_concurrent_requests.min(most))
            }
            None => {
                let width = model.served.handler().map_or(most, |handler| handler.width());
                (config.allowance(config.unplanned_bytes(), 0)?, Budget::new(0), width.min(most))
            }
        };
        let reads_body = model.served.handler().is_some_and(|it| it.reads_body());
        if reads_body && !config.parameters.is_empty() {
            tracing::warn!(
                "--parameters has no effect on the bodies that the handler reads itself"
            );
        }
        self.open(Models::One(Arc::new(model)), metrics, allowance, budget, running);
        Ok(())
    }

    pub fn open_many(
        &self,
        registry: Arc<Registry>,
        budget: Arc<Budget>,
        metrics: Metrics,
    ) -> Result<(), TooLittleMemory> {
        let allowance = self.config.allowance(self.config.unplanned_bytes(), 0)?;
        let running = self.config.max_concurrent_requests;
        self.open(Models::Many(registry), metrics, allowance, budget, running);
        Ok(())
    }

    fn open(
        &self,
        models: Models,
        metrics: Metrics,
        Allowance { body_bytes, payload_limit }: Allowance,
        budget: Arc<Budget>,
        running: usize,
    ) {
        let Config { max_queued_requests: queued, deadline, stream_deadline, .. } = self.config;
        // Requests that Python cannot run at once are admitted all the same, and wait.
        let waiting = queued + self.config.max_concurrent_requests.saturating_sub(running);
        tracing::info!(
            "{running} requests may run and {waiting} wait; a body may have {payload_limit} bytes; \
             the deadline is {deadline:?}, or {stream_deadline:?} for a stream",
        );
        budget.limit_to(body_bytes);
        // Python sees some of those that wait, so that it can add a worker if its own are stuck.
        let passed_on = (waiting - queued).min(handler::MOST_STAND_INS);
        let queue = Queue::new(running + passed_on, waiting - passed_on);
        let uploads = (queued > 0).then(|| Uploads::new(payload_limit));
        self.ready.get_or_init(|| {
            Arc::new(Ready {
                models,
                metrics,
                running,
                waiting,
                budget,
                queue,
                uploads,
                payload_limit,
            })
        });
    }

    /// The model, once it has loaded, whatever has happened since.
    pub fn loaded(&self) -> Result<&Arc<Ready>, ApiError> {
        let loading = || ApiError::new(Kind::Unavailable, "the model is still loading");
        self.ready.get().ok_or_else(loading)
    }

    /// The model, if a request sent now would be answered.
    pub fn ready(&self) -> Result<&Arc<Ready>, ApiError> {
        if *self.phase.borrow() != Phase::Running {
            return Err(ApiError::new(Kind::Unavailable, "the server is shutting down"));
        }
        let ready = self.loaded()?;
        // One model of several fails only its own requests.
        if let Models::One(model) = &ready.models {
            self.check(model)?;
        }
        Ok(ready)
    }

    pub fn check(&self, model: &Model) -> Result<(), ApiError> {
        match model.served.outage(self.config.deadline) {
            Some(problem) => Err(ApiError::new(Kind::Unavailable, problem)),
            None => Ok(()),
        }
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub async fn reached(&self, phase: Phase) {
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }
}
