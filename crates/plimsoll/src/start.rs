//! From an order to what answers requests: an engine, a Python handler, or both.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use engine::{Blueprint, Draft, Facts, Load, Options};
use handler::{Files, Imported, Runner, Script, Served, Serving};
use serde_json::{Map, Value, json};
use server::{Footprint, Model};
use store::Depth;
use tasks::{Isolation, Service, Task};
use tokio::runtime::Handle;

use crate::fingerprint;
use crate::model::{BodyMemory, ModelSettings};

/// A model of which it is settled what will serve it. No weight has been read.
///
/// Its methods block, so they are for a thread that runs none of `runtime`'s tasks.
pub struct Prepared {
    pub files: Files,
    pub serving: Serving,
    pub tasks: tasks::Settings,
    pub draft: Option<Arc<Draft>>,
    parameters: Map<String, Value>,
    /// The fallback's precision.
    dtype: Option<String>,
    python: Option<Imported>,
    runtime: Handle,
}

impl Prepared {
    pub fn new(model_settings: &ModelSettings, runtime: &Handle) -> Result<Self> {
        let files = Files::open(&model_settings.source)?;
        let import = |script, purpose: &str| {
            runtime.block_on(Imported::start(
                &files,
                script,
                model_settings.python.clone(),
                purpose,
            ))
        };
        // Only importing a script shows for certain whether it loads its own model.
        let mut python = None;
        if let Some(script) = Script::find(&files, &model_settings.python)? {
            files.download(true, &model_settings.python)?;
            let name = &script.name;
            let purpose = format!("{name} needs it, and --handler none would leave that out");
            python = Some(import(Some(script), &purpose)?);
        } else if let Some(slip) = Script::misplaced(&files, &model_settings.python) {
            tracing::warn!("{slip}");
        }
        let script = python.as_ref().and_then(Imported::script).cloned();
        let mut tasks =
            tasks::Settings { has_handler: script.is_some(), ..model_settings.tasks.clone() };
        let mut serving = Serving::with_script(&files, script, &model_settings.python, &tasks)?;
        if let Some(Script { name, .. }) = serving.script.take_if(|script| script.hooks.is_empty())
        {
            tracing::warn!("{name} defines no hook, such as model_fn or predict_fn");
        }
        tasks.adapters.open(&files.0, serving.is_planned(), Depth::Whole)?;
        let draft = model_settings.draft.open(&files.0, serving.is_planned(), Depth::Whole)?;
        python = python.filter(|_| serving.needs_python());
        if let (Runner::Fallback { why, .. }, None) = (&serving.runner, &python) {
            let purpose =
                format!("the fallback needs it, with torch and transformers, since {why}");
            tracing::info!("starting Python for the fallback, because {why}");
            python = Some(import(None, &purpose)?);
        }
        if let (Runner::Fallback { task, .. }, Some(python)) = (&serving.runner, &mut python) {
            runtime.block_on(python.probe(&files, task))?;
            files.download(false, &model_settings.python)?;
        }
        match (serving.is_planned(), serving.needs_python()) {
            (false, _) => tracing::warn!("{serving}"),
            (true, true) => tracing::info!("{serving}"),
            (true, false) => {}
        }
        model_settings.conditional.report(&serving);
        let parameters = model_settings.python.parameters.clone();
        let dtype = model_settings.python.dtype.clone();
        Ok(Self {
            files,
            serving,
            tasks,
            draft,
            parameters,
            dtype,
            python,
            runtime: runtime.clone(),
        })
    }

    /// For `check`, which reads a script and never runs it. Start it as [`Isolation::Rehearsal`].
    pub fn without_python(
        model_settings: &ModelSettings,
        files: Files,
        serving: Serving,
        runtime: &Handle,
    ) -> Self {
        let tasks = tasks::Settings {
            has_handler: serving.script.is_some(),
            ..model_settings.tasks.clone()
        };
        let parameters = model_settings.python.parameters.clone();
        Self {
            files,
            serving,
            tasks,
            draft: model_settings.options.draft.clone(),
            parameters,
            dtype: None,
            python: None,
            runtime: runtime.clone(),
        }
    }

    /// That of the engine, if there is to be one, or else the one that was asked for.
    pub fn task(&self) -> Option<Task> {
        let config = self.files.config();
        let model = models::describe_for(config, self.tasks.purpose(&self.files.0)).ok();
        let chosen =
            model.and_then(|model| tasks::choose_task(&self.tasks, &self.files.0, &model).ok());
        chosen.or_else(|| Task::named(self.tasks.task.as_deref()?, config).ok())
    }

    /// What Python holds so far.
    pub fn python_bytes(&self) -> usize {
        self.python.as_ref().map_or(0, Imported::resident_bytes)
    }

    /// If there is to be an engine. It gets the memory that importing the script has left.
    pub fn plan(
        &self,
        options: &Options,
        edge: &BodyMemory,
    ) -> Result<Option<Blueprint>, engine::Error> {
        if !self.serving.is_planned() {
            return Ok(None);
        }
        let purpose = self.tasks.purpose(&self.files.0);
        let facts = Facts::read(&self.files.0)?;
        let mut options = Options {
            purpose,
            facts,
            slots: self.tasks.adapters.slots,
            draft: self.draft.clone(),
            ..options.clone()
        };
        if let python @ 1.. = self.python_bytes() {
            options.memory = Some(options.machine()?.memory.bytes.saturating_sub(python));
            options.requested.withheld_bytes += python;
            tracing::info!("Python takes {}, and the plan has the rest", engine::Bytes(python));
        }
        let tokenizing = |limits: &_| self.tasks.tokenizing_bytes(limits);
        let helpers = self.tasks.helper_bytes(&self.files.0);
        Blueprint::new(self.files.config(), &options, edge.with(&tokenizing, &helpers)).map(Some)
    }

    /// Loads the weights. `blueprint` is from [`Self::plan`].
    pub fn start(
        self,
        blueprint: Option<&Blueprint>,
        isolation: Isolation,
        on_step: impl FnMut(&Load, Duration) + Send + 'static,
    ) -> Result<Model> {
        let Self { files, serving, tasks, parameters, dtype, python, runtime, .. } = self;
        let weights = fingerprint::weights(&files, &serving);
        let start = |blueprint| {
            anyhow::Ok(Service::start(isolation, files.repository()?, blueprint, tasks, on_step)?)
        };
        let service = blueprint.map(start).transpose()?;
        if service.is_some() && !matches!(isolation, Isolation::Rehearsal) {
            files.0.account().unused().iter().for_each(|unused| tracing::warn!("{unused}"));
        }
        // A handler's hooks may take any.
        if let (Some(service), None) = (&service, &serving.script) {
            runtime.block_on(wire::toolkit::try_parameters(service, &parameters))?;
        }
        let served = runtime.block_on(Served::new(&serving.runner, service, python))?;
        let footprint = Footprint {
            planned_bytes: blueprint.map_or(0, |blueprint| blueprint.plan.host.planned_bytes),
            python_bytes: served.handler().map_or(0, |handler| handler.resident_bytes()),
            ..Footprint::default()
        };
        let precision = blueprint.map(|blueprint| blueprint.plan.precision.to_string()).or(dtype);
        let settings = json!([precision, parameters]);
        Ok(Model {
            fingerprint: fingerprint::of(&files, weights, &serving, &served, settings)?,
            served,
            serving,
            id: files.name(),
            commit: files.commit().map(str::to_owned),
            plan: blueprint.map(|blueprint| blueprint.plan.clone()),
            parameters,
            footprint,
        })
    }
}

/// Shows that the engine, if there is one, can answer.
pub fn warm_up(model: &Model, runtime: &Handle) -> Result<()> {
    let Some(service) = model.served.service() else { return Ok(()) };
    runtime.block_on(tasks::warm_up(service)).context("the model loaded, but cannot answer")
}
