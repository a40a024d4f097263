//! What all requests share.

use std::sync::{Arc, OnceLock};

use tasks::Budget;
use tokio::sync::watch;

use crate::admission::{Traffic, Uploads};
use crate::config::{Allowance, Config, TooLittleMemory};
use crate::model::Model;
use crate::observe::{Exporter, Metrics};
use crate::registry::Registry;
use crate::roster::Roster;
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
    /// Each model of a roster has its own, and this is left with the requests that find none.
    pub traffic: Arc<Traffic>,
    pub budget: Arc<Budget>,
    /// Turns for large bodies, if requests may wait.
    pub uploads: Option<Uploads>,
    pub payload_limit: usize,
}

pub enum Models {
    One(Arc<Model>),
    /// Those that callers load and unload.
    Many(Arc<Registry>),
    /// Those of `--models`.
    Listed(Roster),
}

impl Models {
    /// The model for a request that names none.
    pub fn only(&self) -> Result<&Arc<Model>, ApiError> {
        match self {
            Self::One(model) => Ok(model),
            Self::Many(_) | Self::Listed(_) => {
                Err(ApiError::new(Kind::NoModel, "this is a multi-model server")
                    .fix("Name the model, as in /models/NAME/invoke."))
            }
        }
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        match self {
            Self::One(model) => vec![Arc::clone(model)],
            Self::Many(registry) => registry.all(),
            Self::Listed(roster) => roster.members.iter().map(|it| Arc::clone(&it.model)).collect(),
        }
    }

    /// Those whose names stay the same for as long as the server runs.
    pub fn fixed(&self) -> Result<Vec<Arc<Model>>, ApiError> {
        match self {
            Self::Listed(_) => Ok(self.all()),
            _ => Ok(vec![Arc::clone(self.only()?)]),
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
fn overrun(models: &[Arc<Model>], most: usize) -> usize {
    let mut engines = models.iter().filter_map(|it| Some((it, it.served.service()?))).peekable();
    let front = engines.peek().and(engine::os::anonymous_bytes(std::process::id())).unwrap_or(0);
    let (mut fixed, mut resident) = (0, front);
    for (model, service) in engines {
        let helpers = model.plan.as_ref().map_or(0, |plan| plan.host.parts.helpers);
        let apart = service.model.limits.edge_bytes + helpers + engine::CODE_BYTES;
        fixed += model.footprint.planned_bytes.saturating_sub(apart);
        resident += service.engine.anonymous_bytes().unwrap_or(0);
    }
    let overrun = resident.saturating_sub(fixed);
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
        let config = &self.config;
        let (allowance, budget) = match model.served.service() {
            Some(service) => {
                let limits = &service.model.limits;
                let tokenizing = service.model.settings.tokenizing_bytes(limits);
                (config.allowance(limits.edge_bytes, tokenizing)?, Arc::clone(&service.budget))
            }
            None => (config.allowance(config.unplanned_bytes(), 0)?, Budget::new(0)),
        };
        let traffic = Traffic::new(config.places(), Some(&model), metrics);
        self.open(Models::One(Arc::new(model)), traffic, allowance, budget);
        Ok(())
    }

    pub fn open_many(
        &self,
        registry: Arc<Registry>,
        budget: Arc<Budget>,
        metrics: Metrics,
    ) -> Result<(), TooLittleMemory> {
        let allowance = self.config.allowance(self.config.unplanned_bytes(), 0)?;
        let traffic = Traffic::new(self.config.places(), None, metrics);
        self.open(Models::Many(registry), traffic, allowance, budget);
        Ok(())
    }

    pub fn open_roster(&self, roster: Roster, budget: Arc<Budget>) -> Result<(), TooLittleMemory> {
        let allowance = self.config.allowance(roster.plan.request_bytes, 0)?;
        let traffic = Traffic::new(self.config.places(), None, Metrics::new(None).0);
        self.open(Models::Listed(roster), traffic, allowance, budget);
        Ok(())
    }

    fn open(
        &self,
        models: Models,
        traffic: Arc<Traffic>,
        Allowance { body_bytes, payload_limit }: Allowance,
        budget: Arc<Budget>,
    ) {
        let all = models.all();
        budget.limit_to(body_bytes - overrun(&all, body_bytes / 2));
        for model in all.iter().filter(|model| !model.parameters.is_empty()) {
            if model.served.handler().is_some_and(|it| it.reads_body()) {
                tracing::warn!(
                    "--parameters has no effect on the bodies that the handler reads itself"
                );
            }
        }
        let Config { max_queued_requests: queued, deadline, stream_deadline, .. } = self.config;
        let Traffic { running, waiting, .. } = *traffic;
        tracing::info!(
            "{running} requests may run and {waiting} wait; a body may have {payload_limit} bytes; \
             the deadline is {deadline:?}, or {stream_deadline:?} for a stream",
        );
        let uploads = (queued > 0).then(|| Uploads::new(payload_limit));
        self.ready
            .get_or_init(|| Arc::new(Ready { models, traffic, budget, uploads, payload_limit }));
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
        match &ready.models {
            Models::One(model) => self.check(model)?,
            Models::Listed(roster)
                if roster.members.iter().all(|it| self.check(&it.model).is_err()) =>
            {
                return Err(ApiError::new(
                    Kind::Unavailable,
                    "no model can answer; /info says why",
                ));
            }
            Models::Many(_) | Models::Listed(_) => {}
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
