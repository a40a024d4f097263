//! `plimsoll plan`.

mod advisor;
mod bandwidth;
mod demand;
mod joint;
mod recommend;
mod speed;
mod survey;
mod workload;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, value_parser};
use engine::Model;
use handler::{Files, Runner, Serving};
use plan::{Instance, Machine, Plan, PlanInputs};
use serde_json::json;
use server::{Config, Platform};
use store::{Depth, Repository, Source};

use super::{Command, Invocation, print, serve};
use crate::failure::DoesNotFit;
use crate::model::ModelSettings;
use crate::models_file::ModelsFile;
use crate::settings::{Group, Usage};
use advisor::Advisor;
pub use joint::{JointPlanner, Outline};

pub const COMMAND: Command = Command {
    name: "plan",
    about: "Say whether a model fits, and what to rent for a workload",
    groups: Group::SERVING,
    arguments,
    run,
};

/// The note that every plan for GPUs carries.
const UNPROVEN: &str = "GPU plans have been checked by emulation, but not yet on a real GPU";

fn arguments(command: clap::Command) -> clap::Command {
    let instance = "A SageMaker instance type such as ml.g5.xlarge, or `all` for a table by price \
                    [default: this machine]";
    let html =
        Arg::new("html").long("html").value_name("FILE").value_parser(value_parser!(PathBuf));
    let command = command
        .arg(Arg::new("instance").long("instance").value_name("TYPE").help(instance))
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print it as JSON"))
        .arg(html.help("Also write it as a page"));
    workload::declare(command)
}

/// What `serve` would be given, to be planned on any machine.
struct Planner {
    model_settings: ModelSettings,
    repository: Repository,
    serving: Serving,
    model: Model,
    /// The server's settings here, and on SageMaker, where more requests may wait.
    here: Config,
    on_sagemaker: Config,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no plan, so whether the model fits is unknown: {0}")]
struct Unplanned(Serving);

fn run(invocation: Invocation) -> Result<()> {
    let matches = &invocation.matches;
    let settings = invocation.settings()?;
    invocation.review_variables()?;
    if let Some(file) = ModelsFile::find(&settings, &invocation.given, Depth::Outline)? {
        if matches.contains_id("workload") {
            let problem =
                "a workload is for one model, and --models has several; plan each with --model";
            return Err(Usage(problem.into()).into());
        }
        return joint::run(&file, matches);
    }
    let as_json = matches.get_flag("json");
    let page = matches.get_one::<PathBuf>("html");
    let name = matches.get_one::<String>("instance");
    let is_survey = name.is_some_and(|name| name.eq_ignore_ascii_case("all"));
    if let Some(path) = page.filter(|path| holds_other_data(path)) {
        let problem = format!("--html is {}, which exists and is no page", path.display());
        return Err(Usage(format!("{problem}; give a name that ends in .html")).into());
    }
    let instance = name.filter(|_| !is_survey).map(|name| find(name)).transpose()?;

    let planner = Planner::new(&invocation, name.is_some(), open);
    if let Some(Unplanned(serving)) = planner.as_ref().err().and_then(|error| error.downcast_ref())
        && as_json
    {
        print(&format!("{:#}\n", json!({"fits": null, "serving": serving.json()})))?;
    }
    let planner = planner?;
    let advisor = Advisor::new(&planner, &invocation)?;
    if is_survey {
        let mut report = survey::report(&planner)?;
        if let Some(advisor) = &advisor {
            recommend::add_to(&mut report, advisor, page.is_some());
        }
        if let Some(path) = page {
            write(path, report.page(planner.repository.name()))?;
        }
        print(&if as_json { format!("{:#}\n", report.json()) } else { report.text() })?;
        return report.failure.map_or(Ok(()), |why| Err(DoesNotFit(why).into()));
    }

    let verdict = advisor.map(|advisor| demand::judge(&advisor, instance)).transpose()?;
    let mut plan = match &verdict {
        Some(verdict) => planner.annotated(verdict.plan.clone(), instance)?,
        None => planner.plan_on(instance)?,
    };
    plan.notes.extend(planner.python_note());
    let mut json = json!(plan);
    if planner.serving.needs_python() {
        json["serving"] = planner.serving.json();
    }
    if let Some(instance) = instance {
        json["instance"] = survey::facts(instance);
    }
    if let Some(verdict) = &verdict {
        json["workload"] = verdict.json.clone();
        json["workload"]["summary"] = verdict.summary.clone().into();
    }
    if let Some(path) = page {
        write(path, server::picture(planner.repository.name(), &json))?;
    }
    let heading = instance.map_or(String::new(), |instance| survey::describe(instance) + "\n");
    let summary = verdict.as_ref().map_or(String::new(), |it| format!("{}\n", it.summary));
    print(&if as_json { format!("{json:#}\n") } else { format!("{heading}{plan}\n{summary}") })?;
    match verdict {
        _ if plan.fits => Ok(()),
        Some(verdict) => Err(DoesNotFit(verdict.summary + &plan.cures()).into()),
        None => Err(DoesNotFit(plan.refusal()).into()),
    }
}

fn write(path: &Path, page: String) -> Result<()> {
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}

pub fn find(name: &str) -> Result<&'static Instance, Usage> {
    Instance::named(name).ok_or_else(|| {
        let names = Instance::all().iter().map(|instance| instance.name);
        let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, name));
        Usage(format!(
            "--instance is `{name}`, which is not a type that this version knows; the nearest is \
             {}, `--instance all` lists them, and --memory and --gpu-memory describe any other",
            nearest.unwrap_or_default()
        ))
    })
}

/// Whether writing a page there would destroy something else, such as a model's weights.
fn holds_other_data(path: &Path) -> bool {
    let Ok(file) = path.canonicalize() else { return false };
    let is_page = file.extension().is_some_and(|ending| ending == "html" || ending == "htm");
    !is_page && file.metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
}

/// Opens no more of a model than its plan depends on.
pub fn open(source: &Source) -> Result<Repository, store::Error> {
    let repository = Repository::open_to(Depth::Config, source)?;
    // An archive was read only as far as its weights.
    let is_cut_short = repository.commit().is_none() && !Path::new(&source.model).is_dir();
    // Under version 5, only the tensors show whether tables are tied. A T5 may be, whatever it says.
    let config = repository.config();
    let is_t5 = config["model_type"].as_str().is_some_and(|it| it.ends_with("t5"));
    let may_be_tied = is_t5 || config["tie_word_embeddings"] != false;
    match is_cut_short
        && may_be_tied
        && !repository.is_adapter()?
        && repository.saved_by() == store::Major::Five
    {
        true => Repository::open_to(Depth::Outline, source),
        false => Ok(repository),
    }
}

/// The plan for a model that is open already: on an instance, or else on this machine.
pub fn for_outline(
    invocation: &Invocation,
    repository: Repository,
    instance: Option<&Instance>,
) -> Result<Plan> {
    Planner::new(invocation, instance.is_some(), |_| Ok(repository))?.plan_on(instance)
}

impl Planner {
    fn new(
        invocation: &Invocation,
        is_for_instances: bool,
        open: impl FnOnce(&Source) -> Result<Repository, store::Error>,
    ) -> Result<Self> {
        let mut settings = invocation.settings()?;
        let given = &invocation.given;
        let mut model_settings = ModelSettings::for_any_machine(&settings, given)?;
        let imagined = model_settings.gpus.imagined(model_settings.options.requested.shards)?;
        if !is_for_instances && imagined.is_none() {
            model_settings.options.gpus = crate::gpus::of_this_machine(&settings, given)?;
        }
        let here = serve::config(&settings, given)?;
        settings.platform.get_or_insert(Platform::SageMaker);
        // A limit on connections that SageMaker's queue would pass matters only there.
        let on_sagemaker = serve::config(&settings, given);
        let on_sagemaker =
            if is_for_instances { on_sagemaker? } else { on_sagemaker.unwrap_or(here.clone()) };
        let files = Files(open(&model_settings.source)?);
        let serving = Serving::of(&files, &model_settings.python, &model_settings.tasks)?;
        // A script's own model is planned as the engine would hold it, to show what deleting the
        // script gains.
        model_settings.options.purpose = model_settings.tasks.purpose(&files.0);
        model_settings.options.facts = engine::Facts::at_hand(&files.0);
        let adapters = &mut model_settings.tasks.adapters;
        adapters.open(&files.0, serving.is_planned(), Depth::Outline)?;
        model_settings.options.slots = adapters.slots;
        model_settings.options.draft =
            model_settings.draft.open(&files.0, serving.is_planned(), Depth::Config)?;
        let model = match (&serving.runner, model_settings.options.model(files.config())) {
            (Runner::Engine, model) => model?,
            (Runner::Script, Ok(model)) => model,
            _ => return Err(Unplanned(serving).into()),
        };
        Ok(Self { model_settings, repository: files.0, serving, model, here, on_sagemaker })
    }

    fn python_note(&self) -> Option<String> {
        let serving = &self.serving;
        let scope =
            if serving.is_planned() { "" } else { "this plan holds only with --handler none: " };
        serving.needs_python().then(|| format!("{scope}{serving}"))
    }

    fn plan_on(&self, instance: Option<&Instance>) -> Result<Plan> {
        let (machine, config) = self.target(instance)?;
        self.annotated(self.plan(machine, config)?, instance)
    }

    /// An instance or else this machine, and the server's settings there.
    fn target(&self, instance: Option<&Instance>) -> Result<(Machine, &Config)> {
        Ok(match instance {
            Some(instance) => (self.machine(instance)?, &self.on_sagemaker),
            None => {
                let machine = self.model_settings.options.machine()?;
                let imagined = self
                    .model_settings
                    .gpus
                    .imagined(self.model_settings.options.requested.shards)?;
                (Machine { gpus: imagined.unwrap_or(machine.gpus), ..machine }, &self.here)
            }
        })
    }

    /// Adds what `serve` would not say: an instance's speed, and how far to trust a plan for GPUs.
    fn annotated(&self, mut plan: Plan, instance: Option<&Instance>) -> Result<Plan> {
        if let Some(instance) = instance
            && let Some(rates) = self.rates(Some(instance), &self.machine(instance)?)
        {
            plan.estimate(&rates);
        }
        // A machine with GPUs has said so in its log.
        if self.model_settings.options.gpus.described.is_empty() {
            plan.notes.extend(plan.placement.map(|_| UNPROVEN.to_owned()));
        }
        Ok(plan)
    }

    /// The instance, as far as the settings let the server use it.
    fn machine(&self, instance: &Instance) -> Result<Machine> {
        let Machine { memory, threads, gpus } = &instance.machine;
        let options = &self.model_settings.options;
        Ok(Machine {
            memory: memory.set(options.memory.unwrap_or(memory.bytes)),
            threads: if options.threads.is_some() { options.threads()? } else { *threads },
            gpus: self.model_settings.gpus.among(gpus, instance.name)?,
        })
    }

    fn ask<T>(&self, machine: Machine, config: &Config, ask: impl FnOnce(PlanInputs) -> T) -> T {
        let tokenizing = |limits: &_| self.model_settings.tasks.tokenizing_bytes(limits);
        let helpers = self.model_settings.tasks.helper_bytes(&self.repository);
        let edge = serve::edge(config).with(&tokenizing, &helpers);
        ask(self.model_settings.options.plan_inputs(
            self.repository.config(),
            &self.model,
            machine,
            edge,
        ))
    }

    fn plan(&self, machine: Machine, config: &Config) -> Result<Plan> {
        let mut plan =
            self.ask(machine, config, |inputs| inputs.plan()).map_err(engine::Error::from)?;
        if plan.fits {
            let tokenizing = self.model_settings.tasks.tokenizing_bytes(&plan.limits);
            config.check_memory(plan.limits.edge_bytes, tokenizing)?;
        } else {
            plan.fixes.extend(survey::cheapest(self, plan.placement.is_some()));
        }
        Ok(plan)
    }
}
