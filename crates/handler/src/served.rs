//! What answers a model's requests, decided once when the model starts.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tasks::{Priority, Service, Summary};
use wire::Format;

use crate::launch::Backing;
use crate::{Fault, Handler, Imported, Request, Runner, StartError};

/// A cheap handle to a running model.
#[derive(Clone)]
pub enum Served {
    Engine(Arc<Service>),
    /// Requests go through a script's hooks, whose `model` is the engine.
    Hooks(Arc<Service>, Handler),
    /// Python holds the weights, for a script's own model or for the fallback.
    Python(Handler),
}

impl Served {
    /// Has Python load its model, if there is Python. `service` is there if `runner` is the engine.
    pub async fn new(
        runner: &Runner,
        service: Option<Arc<Service>>,
        python: Option<Imported>,
    ) -> Result<Self, StartError> {
        Ok(match (service, python, runner) {
            (Some(service), None, _) => Self::Engine(service),
            (Some(service), Some(python), _) => {
                Self::Hooks(service.clone(), python.load(Backing::Engine(service)).await?)
            }
            (None, Some(python), Runner::Fallback { task, .. }) => {
                Self::Python(python.load(Backing::Fallback { task: task.clone() }).await?)
            }
            (None, Some(python), _) => Self::Python(python.load(Backing::Script).await?),
            (None, None, _) => unreachable!("a model that has no plan needs Python"),
        })
    }

    /// The answer to one of the toolkit's bodies, as JSON on one line. `seed` is for sampling that
    /// names none, and goes to Python beside the body, since a pipeline has no such parameter.
    pub async fn answer(
        &self,
        mut body: Value,
        seed: Option<u64>,
    ) -> Result<(String, Summary), Fault> {
        let service = match self {
            Self::Engine(service) => service,
            Self::Hooks(_, handler) | Self::Python(handler) => {
                return handler.answer_record(&Request::json(&body, seed)).await;
            }
        };
        if let Some(seed) = seed {
            body["parameters"]["seed"] = seed.into();
        }
        let written =
            wire::toolkit::answer(service, body, Format::Json, Priority::Interactive).await?;
        Ok((written.answer.value.into_json(), written.summary))
    }

    pub fn service(&self) -> Option<&Arc<Service>> {
        match self {
            Self::Engine(service) | Self::Hooks(service, _) => Some(service),
            Self::Python(_) => None,
        }
    }

    pub fn handler(&self) -> Option<&Handler> {
        match self {
            Self::Hooks(_, handler) | Self::Python(handler) => Some(handler),
            Self::Engine(_) => None,
        }
    }

    /// Why a caller who can wait for `patience` should go elsewhere, if so.
    pub fn outage(&self, patience: Duration) -> Option<String> {
        let engine = self.service().and_then(|service| service.engine.outage(patience));
        engine.or_else(|| self.handler()?.outage(patience))
    }

    /// Has the engine and Python go on restarting, however often that fails.
    pub fn never_give_up(&self) {
        self.service().inspect(|service| service.engine.never_give_up());
        self.handler().inspect(|handler| handler.never_give_up());
    }

    /// Waits until the engine or Python stops for good, and gives the cause.
    pub async fn stopped(&self) -> String {
        let engine = async {
            let Some(service) = self.service() else { return pending().await };
            format!("the engine stopped: {}", service.engine.stopped().await)
        };
        let python = async {
            let Some(handler) = self.handler() else { return pending().await };
            handler.stopped().await
        };
        tokio::select! {
            cause = engine => cause,
            cause = python => cause,
        }
    }

    /// Stops the engine and Python, whose processes are gone when this returns.
    pub async fn stop(&self) {
        if let Some(handler) = self.handler() {
            handler.stop().await;
        }
        if let Some(service) = self.service().cloned() {
            service.model.adapters.clear();
            let _ = tokio::task::spawn_blocking(move || service.engine.stop()).await;
        }
    }
}
