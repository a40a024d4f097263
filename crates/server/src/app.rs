//! What all requests share.

use std::sync::{Arc, OnceLock};

use serde_json::Value;
use tasks::Service;
use tokio::sync::watch;

use crate::admission::{Budget, Queue, Uploads};
use crate::config::{Config, TooLittleMemory};
use crate::error::{ApiError, Kind};
use crate::observe::{Exporter, Metrics};

/// A model that has loaded and answered once.
pub struct Model {
    pub service: Service,
    /// The Hub id or the folder.
    pub id: String,
    pub commit: Option<String>,
    pub plan: Value,
    pub metrics: Metrics,
}

pub struct App {
    pub config: Config,
    pub exporter: Option<Exporter>,
    ready: OnceLock<Arc<Ready>>,
    phase: watch::Sender<Phase>,
}

/// The model, with the bounds that follow from its plan.
pub struct Ready {
    pub model: Model,
    pub budget: Arc<Budget>,
    pub queue: Arc<Queue>,
    /// If requests may wait.
    pub uploads: Option<Uploads>,
    pub payload_limit: usize,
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
/// takes beyond them comes out of the edge, up to `most`, so that the plan still holds.
fn overrun(model: &Model, most: usize) -> usize {
    let planned = model.plan["host"]["planned_bytes"].as_u64().unwrap_or(u64::MAX) as usize;
    let fixed = planned - model.service.limits().edge_bytes;
    let overrun = model.service.resident_bytes().unwrap_or(0).saturating_sub(fixed);
    if overrun > 0 {
        let taken = overrun.min(most);
        let outcome = if taken < overrun { "THE PLAN MAY BE EXCEEDED" } else { "the plan holds" };
        let [overrun, taken] = [overrun, taken].map(engine::Bytes);
        tracing::warn!(
            "the idle server takes {overrun} more than was planned; requests get {taken} less, \
             and {outcome}"
        );
    }
    overrun.min(most)
}

impl App {
    pub fn new(config: Config) -> Self {
        let exporter = config.collector.clone().map(Exporter::start);
        Self { config, exporter, ready: OnceLock::new(), phase: watch::Sender::new(Phase::Running) }
    }

    pub fn open(&self, model: Model) -> Result<(), TooLittleMemory> {
        let limits = model.service.limits();
        let tokenizing = model.service.settings().tokenizing_bytes(limits);
        let allowance = self.config.allowance(limits.edge_bytes, tokenizing)?;
        let (running, waiting) = (limits.max_concurrent_requests, self.config.max_queued_requests);
        tracing::info!(
            "{running} requests may run and {waiting} wait; a body may have {} bytes; the deadline \
             is {:?}, or {:?} for a stream",
            allowance.payload_limit,
            self.config.deadline,
            self.config.stream_deadline,
        );
        let (budget, queue) = (Arc::clone(model.service.budget()), Queue::new(running, waiting));
        budget.limit_to(allowance.body_bytes - overrun(&model, allowance.body_bytes / 2));
        let payload_limit = allowance.payload_limit;
        let uploads = (waiting > 0).then(|| Uploads::new(payload_limit));
        self.ready.get_or_init(|| Arc::new(Ready { model, budget, queue, uploads, payload_limit }));
        Ok(())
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
        match ready.model.service.outage(self.config.deadline) {
            Some(problem) => Err(ApiError::new(Kind::Unavailable, problem)),
            None => Ok(ready),
        }
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub async fn reached(&self, phase: Phase) {
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }
}
