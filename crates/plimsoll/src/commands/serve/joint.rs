//! Starts the models of `--models`, under one plan.

use std::sync::Arc;

use anyhow::{Result, bail};
use engine::{Blueprint, Facts};
use plan::JointPlan;
use server::{Config, Listed, Metrics};
use tasks::{Budget, Isolation};
use tokio::runtime::Handle;

use super::{places, set_deadlines};
use crate::failure::DoesNotFit;
use crate::joint::{self, Candidate};
use crate::model::ModelSettings;
use crate::models_file::{Entry, ModelsFile};
use crate::start::{self, Prepared};
use crate::{gpus, logs};

/// A model of which no weight has been read.
struct Waiting<'a> {
    entry: &'a Entry,
    model_settings: ModelSettings,
    prepared: Prepared,
}

/// Blocks while the models load, one at a time. They come back in the order of the file.
pub fn start(
    file: &ModelsFile,
    config: &Config,
    budget: &Arc<Budget>,
    runtime: &Handle,
) -> Result<(Vec<Listed>, JointPlan)> {
    let mut options = crate::model::options(&file.settings, &file.given)?;
    options.gpus = gpus::of_this_machine(&file.settings, &file.given)?;
    // What is free is read once, before any model takes of it.
    let machine = options.machine()?;

    let prepare = |entry| Waiting::new(entry, config, budget, runtime);
    let waiting = file.entries.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    waiting.iter().try_for_each(|it| it.entry.within(|| it.refuse_taken_names(file)))?;
    let servings: Vec<_> =
        waiting.iter().map(|it| (it.entry, it.prepared.serving.clone())).collect();
    let (planned, in_python): (Vec<_>, Vec<_>) =
        waiting.into_iter().partition(|it| it.prepared.serving.is_planned());
    let candidates = planned.iter().map(Waiting::candidate).collect::<Result<Vec<_>>>()?;
    let hook_bytes: usize = planned.iter().map(|it| it.prepared.python_bytes()).sum();
    let plan_beside = |bytes: usize| {
        let mut plan = joint::plan(file, &candidates, machine.clone(), config, hook_bytes + bytes)?;
        let notes =
            servings.iter().filter_map(|(it, serving)| joint::python_note(it, serving, &plan));
        plan.notes.extend(notes.collect::<Vec<_>>());
        if !plan.fits {
            logs::show_joint_plan(&plan);
            bail!(DoesNotFit(plan.refusal()));
        }
        Ok(plan)
    };

    // Only loading shows what a model takes in Python. Until then its files stand for that.
    if !in_python.is_empty() {
        let expected = in_python.iter().map(|it| it.expected_python_bytes(machine.gpus.is_empty()));
        plan_beside(expected.sum::<Result<_>>()?)?;
    }
    let started = in_python.into_iter().map(|it| it.start(None, config, runtime));
    let mut started = started.collect::<Result<Vec<_>>>()?;
    let plan = plan_beside(started.iter().map(|it| it.model.host_bytes()).sum())?;
    logs::show_joint_plan(&plan);
    for ((waiting, candidate), share) in planned.into_iter().zip(candidates).zip(&plan.models) {
        let blueprint = waiting.entry.within(|| candidate.blueprint(share, &options.gpus))?;
        started.push(waiting.start(Some(&blueprint), config, runtime)?);
    }
    started.sort_by_key(|it| file.entries.iter().position(|entry| entry.name == it.name));
    Ok((started, plan))
}

impl<'a> Waiting<'a> {
    fn new(
        entry: &'a Entry,
        config: &Config,
        budget: &Arc<Budget>,
        runtime: &Handle,
    ) -> Result<Self> {
        entry.within(|| {
            let mut model_settings = entry.model_settings()?;
            set_deadlines(&mut model_settings, &entry.settings, config);
            model_settings.tasks.budget = Some(Arc::clone(budget));
            let prepared = Prepared::new(&model_settings, runtime)?;
            Ok(Self { entry, model_settings, prepared })
        })
    }

    /// A request's `model` must not mean both a model and an adapter.
    fn refuse_taken_names(&self, file: &ModelsFile) -> Result<()> {
        let is_taken =
            |name: &&String| file.entries.iter().any(|it| it.name.eq_ignore_ascii_case(name));
        match self.prepared.tasks.adapters.opened.iter().map(|(name, _)| name).find(is_taken) {
            Some(name) => bail!("its adapter `{name}` has the name of a model; rename one"),
            None => Ok(()),
        }
    }

    fn candidate(&self) -> Result<Candidate<'a>> {
        let Self { entry, model_settings, prepared: Prepared { files, tasks, draft, .. } } = self;
        let options = &engine::Options { draft: draft.clone(), ..model_settings.options.clone() };
        entry.within(|| Candidate::new(entry, &files.0, tasks, options, Facts::read(&files.0)?))
    }

    fn expected_python_bytes(&self, is_on_host: bool) -> Result<usize> {
        let copies = if is_on_host { self.model_settings.python.workers } else { 0 };
        Ok(self.prepared.python_bytes() + copies * self.prepared.files.weight_bytes()?)
    }

    fn start(
        self,
        blueprint: Option<&Blueprint>,
        config: &Config,
        runtime: &Handle,
    ) -> Result<Listed> {
        let Self { entry, prepared, .. } = self;
        entry.within(|| {
            let (metrics, on_step) = Metrics::new(blueprint.map(|it| &it.plan.limits));
            let isolation = Isolation::Process { step_timeout: entry.settings.step_timeout };
            let model = prepared.start(blueprint, isolation, on_step)?;
            start::warm_up(&model, runtime)?;
            // The server goes on while another model answers, so nothing else would bring it back.
            model.served.never_give_up();
            let places = places(&entry.settings, config.platform);
            Ok(Listed { name: entry.name.clone(), model, places, metrics })
        })
    }
}
