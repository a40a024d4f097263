//! `plimsoll plan --models`.

use anyhow::{Result, bail};
use clap::ArgMatches;
use engine::{Facts, Options};
use handler::{Files, Serving};
use plan::{Instance, JointPlan, Machine};
use serde_json::{Value, json};
use server::Platform;
use store::{Depth, Repository};

use super::{UNPROVEN, find, open, print, serve, survey};
use crate::failure::DoesNotFit;
use crate::gpus::{self, GpuChoice};
use crate::joint::{self, Candidate};
use crate::models_file::{Entry, ModelsFile};
use crate::settings::{Settings, Usage};

/// What `serve --models` would be given, to be planned on any machine.
pub struct JointPlanner<'a> {
    file: &'a ModelsFile,
    pub outlines: Vec<Outline<'a>>,
    candidates: Vec<Candidate<'a>>,
}

/// A model of which no more has been read than its plan depends on.
pub struct Outline<'a> {
    pub entry: &'a Entry,
    pub repository: Repository,
    pub serving: Serving,
}

pub(super) fn run(file: &ModelsFile, matches: &ArgMatches) -> Result<()> {
    if matches.contains_id("html") {
        bail!(Usage("--html draws one model's plan; leave it out, or give --model".into()));
    }
    let as_json = matches.get_flag("json");
    let name = matches.get_one::<String>("instance");
    if name.is_some_and(|name| name.eq_ignore_ascii_case("all")) {
        return JointPlanner::new(file)?.survey(as_json);
    }
    let instance = name.map(|name| find(name)).transpose()?;
    let planner = JointPlanner::new(file)?;
    let plan = planner.plan_on(instance)?;
    let heading = instance.map_or(String::new(), |instance| survey::describe(instance) + "\n");
    print(&match as_json {
        true => format!("{:#}\n", planner.json(&plan, instance)),
        false => format!("{heading}{plan}\n"),
    })?;
    anyhow::ensure!(plan.fits, DoesNotFit(plan.refusal()));
    planner.require_known()
}

impl<'a> JointPlanner<'a> {
    pub fn new(file: &'a ModelsFile) -> Result<Self> {
        let mut planner = Self { file, outlines: Vec::new(), candidates: Vec::new() };
        file.entries.iter().try_for_each(|entry| entry.within(|| planner.add(entry)))?;
        Ok(planner)
    }

    fn add(&mut self, entry: &'a Entry) -> Result<()> {
        let model_settings = entry.model_settings()?;
        let files = Files(open(&model_settings.source)?);
        let serving = Serving::of(&files, &model_settings.python, &model_settings.tasks)?;
        let repository = files.0;
        let draft = model_settings.draft.open(&repository, serving.is_planned(), Depth::Config)?;
        let options = &Options { draft, ..model_settings.options };
        let mut tasks =
            tasks::Settings { has_handler: serving.script.is_some(), ..model_settings.tasks };
        tasks.adapters.open(&repository, serving.is_planned(), Depth::Outline)?;
        if serving.is_planned() {
            let facts = Facts::at_hand(&repository);
            self.candidates.push(Candidate::new(entry, &repository, &tasks, options, facts)?);
        }
        self.outlines.push(Outline { entry, repository, serving });
        Ok(())
    }

    /// The plan on an instance, or else on this machine. It leaves out what Python would take.
    pub fn plan_on(&self, instance: Option<&Instance>) -> Result<JointPlan> {
        let ModelsFile { given, entries, .. } = self.file;
        let mut settings = Settings::read(given)?;
        if instance.is_some() {
            settings.platform.get_or_insert(Platform::SageMaker);
        }
        let config = serve::config_of(&settings, given, entries.iter().map(|it| &it.settings))?;
        let choice = GpuChoice::new(&settings, given);
        let here = crate::model::options(&settings, given)?.machine()?;
        let machine = match (instance, choice.imagined(settings.num_shard.filter(|&it| it > 0))?) {
            (Some(Instance { name, machine, .. }), _) => Machine {
                memory: machine.memory.set(settings.memory.unwrap_or(machine.memory.bytes)),
                threads: machine.threads,
                gpus: choice.among(&machine.gpus, name)?,
            },
            (None, Some(gpus)) => Machine { gpus, ..here },
            (None, None) => {
                Machine { gpus: gpus::of_this_machine(&settings, given)?.described, ..here }
            }
        };
        let mut plan = joint::plan(self.file, &self.candidates, machine, &config, 0)?;
        let note = |it: &Outline| joint::python_note(it.entry, &it.serving, &plan);
        let mut notes: Vec<_> = self.outlines.iter().filter_map(note).collect();
        if !notes.is_empty() {
            notes.push(
                "what Python takes is measured at the start, and leaves less to share".into(),
            );
        }
        if instance.is_some() && plan.models.iter().any(|share| !share.gpus.is_empty()) {
            notes.push(UNPROVEN.into());
        }
        plan.notes.extend(notes);
        Ok(plan)
    }

    /// Fails if Python would load a model, which then has no plan.
    pub fn require_known(&self) -> Result<()> {
        match self.outlines.iter().find(|outline| !outline.serving.is_planned()) {
            Some(Outline { entry, serving, .. }) => bail!(
                "`{}` has no plan, so whether the models fit is unknown: {serving}",
                entry.name
            ),
            None => Ok(()),
        }
    }

    pub fn json(&self, plan: &JointPlan, instance: Option<&Instance>) -> Value {
        let mut json = json!(plan);
        if plan.fits && self.require_known().is_err() {
            json["fits"] = Value::Null;
        }
        if let Some(instance) = instance {
            json["instance"] = survey::facts(instance);
        }
        json
    }

    /// The instance types on which the models fit, cheapest first.
    fn survey(&self, as_json: bool) -> Result<()> {
        let mut plans = Vec::new();
        let mut errors = Vec::new();
        for instance in Instance::all() {
            match self.plan_on(Some(instance)) {
                Ok(plan) => plans.push((instance, plan)),
                Err(error) => errors.push(error),
            }
        }
        // What no instance can do is a mistake in the settings.
        if plans.is_empty() {
            return errors.into_iter().try_for_each(Err);
        }
        let fitting = || plans.iter().filter(|(_, plan)| plan.fits);
        if as_json {
            let instances = plans.iter().map(|(instance, plan)| self.json(plan, Some(instance)));
            print(&format!("{:#}\n", json!({"instances": Value::from_iter(instances)})))?;
        } else {
            let line = |(instance, plan): &(&Instance, JointPlan)| {
                let limits = plan
                    .models
                    .iter()
                    .map(|it| format!("{} {}", it.name, it.plan.limits.max_total_tokens));
                let limits = limits.collect::<Vec<_>>().join(", ");
                format!("{}. Tokens in a request: {limits}.\n", survey::describe(instance))
            };
            print(&fitting().map(line).collect::<String>())?;
        }
        let none = "with these settings the models fit no instance type";
        anyhow::ensure!(fitting().next().is_some(), DoesNotFit(none.into()));
        self.require_known()
    }
}
