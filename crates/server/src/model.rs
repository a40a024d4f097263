//! A model that is ready to answer: an engine, a Python handler, or the one behind the other.

use std::sync::Arc;

use engine::Plan;
use handler::{Handler, Runner, Served, Serving};
use serde_json::{Map, Value};
use tasks::{Dialect, Service, Task};

use wire::{ApiError, Kind};

use crate::fingerprint::Fingerprint;

pub struct Model {
    pub served: Served,
    pub serving: Serving,
    /// The Hub id or the folder.
    pub id: String,
    pub commit: Option<String>,
    /// The memory plan, if there is an engine.
    pub plan: Option<Plan>,
    /// The parameters that go beneath each request's own.
    pub parameters: Map<String, Value>,
    pub footprint: Footprint,
    pub fingerprint: Fingerprint,
}

/// What a model takes from a server that has several.
#[derive(Clone, Default)]
pub struct Footprint {
    pub planned_bytes: usize,
    /// What Python held once the model had loaded.
    pub python_bytes: usize,
    /// What the plan takes on each GPU of the server.
    pub gpu_bytes: Vec<usize>,
    /// Holds an archive's unpacked copy, which is removed with the model.
    pub files: Option<store::Repository>,
}

impl Model {
    /// Python has no plan, so it counts for what it holds now, or held at first if that is more.
    pub fn host_bytes(&self) -> usize {
        let python = self.served.handler().map_or(0, Handler::resident_bytes);
        self.footprint.planned_bytes + python.max(self.footprint.python_bytes)
    }

    pub(crate) fn service(&self) -> Result<&Arc<Service>, ApiError> {
        self.served.service().ok_or_else(|| {
            ApiError::new(Kind::NoRoute, "this route is the engine's, and Python serves the model")
                .fix("Call /invocations; /info says why.")
        })
    }

    /// As in `HF_TASK`. A script that loads its own model has none.
    pub(crate) fn task_name(&self) -> Option<String> {
        match &self.serving.runner {
            Runner::Fallback { task, .. } => Some(task.clone()),
            Runner::Engine | Runner::Script => Some(self.served.service()?.model.task.to_string()),
        }
    }

    /// The fallback also has tasks that are none of ours.
    pub(crate) fn task(&self) -> Option<Task> {
        Task::named(&self.task_name()?, &Value::Null).ok()
    }

    pub(crate) fn mask_token(&self) -> Option<String> {
        let tokenizer = &self.served.service()?.model.tokenizer;
        tokenizer.id_to_token(tokenizer.named("mask_token")?)
    }

    pub(crate) fn compute_type(&self) -> &'static str {
        let has_gpus = self.plan.as_ref().is_some_and(|plan| plan.placement.is_some());
        if has_gpus { "gpu+optimized" } else { "cpu+optimized" }
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.served.service().map_or(Dialect::Toolkit, |it| it.model.dialect)
    }
}
