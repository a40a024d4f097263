//! `plimsoll check`.

mod joint;

use anyhow::{Result, bail};
use clap::{Arg, ArgAction};
use engine::{Facts, Model, Options, Purpose, Requested};
use handler::{Files, Runner, Script, Serving};
use serde_json::json;
use server::Config;
use ship::Report;
use store::{Depth, Repository};
use tasks::{Dialect, Isolation, Task};

use super::{Command, Invocation, plan, print, serve};
use crate::failure::DoesNotFit;
use crate::model::ModelSettings;
use crate::models_file::ModelsFile;
use crate::settings::Group;
use crate::start::{self, Prepared};

pub const COMMAND: Command = Command {
    name: "check",
    about: "Report everything that would stop a model or archive from serving",
    groups: Group::SERVING,
    arguments,
    run,
};

/// The memory that the trial start assumes. It is ample, since whether the model fits is checked
/// separately.
const AMPLE_BYTES: usize = 1 << 44;

fn arguments(command: clap::Command) -> clap::Command {
    let instance = "Also plan it for a SageMaker instance type such as ml.g5.xlarge";
    command
        .arg(Arg::new("instance").long("instance").value_name("TYPE").help(instance))
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print it as JSON"))
}

/// What was learnt of a model.
pub struct Examined {
    pub report: Report,
    /// The model's files without their tensors.
    pub repository: Option<Repository>,
    pub serving: Option<Serving>,
    /// Such as "t5 for summarization", if our engine would load it.
    pub served_as: Option<String>,
}

fn run(invocation: Invocation) -> Result<()> {
    let settings = invocation.settings()?;
    let matches = &invocation.matches;
    let instance =
        matches.get_one::<String>("instance").map(|name| plan::find(name)).transpose()?;
    if let Some(file) = ModelsFile::find(&settings, &invocation.given, Depth::Outline)? {
        return joint::run(&file, &invocation, instance);
    }
    let model_settings = ModelSettings::for_any_machine(&settings, &invocation.given)?;
    let config = serve::config(&settings, &invocation.given)?;
    let Examined { mut report, repository, serving, served_as } =
        inspect(&model_settings, &config, true);
    report.expect("settings", invocation.review_variables(), "unset it");

    let is_sized = instance.is_some() || settings.memory.is_some() || settings.gpu_memory.is_some();
    if is_sized && serving.as_ref().is_some_and(|serving| !serving.is_planned()) {
        report.note("plan", "there is no plan for a model that Python loads", None);
    }
    let plan = repository
        .filter(|_| is_sized && served_as.is_some())
        .map(|it| plan::for_outline(&invocation, it, instance));
    let plan = plan.and_then(|plan| report.expect("plan", plan, "change the settings"));
    let is_sound = report.problems.is_empty();
    let refusal = plan.as_ref().filter(|plan| !plan.fits).map(|plan| plan.refusal());
    refusal.iter().for_each(|refusal| report.problem("plan", refusal, "see the plan's fixes"));

    let model = &model_settings.source.model;
    let count = report.problems.len();
    print(&if matches.get_flag("json") {
        let Report { problems, notes, .. } = &report;
        let found = json!({
            "model": model, "ok": count == 0, "served_as": served_as,
            "serving": serving.as_ref().map(Serving::json),
            "problems": problems, "notes": notes, "plan": plan,
        });
        format!("{found:#}\n")
    } else {
        let plan = plan.map(|plan| format!("{plan}\n")).unwrap_or_default();
        let verdict = match (count, served_as) {
            (0, Some(how)) => format!("ok: {model} can be served, as {how}\n"),
            (0, None) => format!("ok: nothing was found wrong with {model}\n"),
            _ => String::new(),
        };
        format!("{plan}{report}{verdict}")
    })?;
    match (refusal, report.problems.first()) {
        (_, None) => Ok(()),
        (Some(refusal), _) if is_sound => Err(DoesNotFit(refusal).into()),
        (_, Some(only)) if count == 1 => bail!("{only}"),
        (_, Some(first)) => bail!("{model} has {count} problems. The first: {first}"),
    }
}

/// Does all that a start on another machine would, short of reading tensors and running Python.
pub fn examine(model_settings: &ModelSettings, config: &Config) -> Examined {
    inspect(model_settings, config, false)
}

/// Examines the model. This machine's Python matters only if the model `is_for_here`.
fn inspect(model_settings: &ModelSettings, config: &Config, is_for_here: bool) -> Examined {
    let mut report = Report { is_for_here, ..Report::default() };
    let Some(files) = report.open(&model_settings.source).map(Files) else {
        return Examined { report, repository: None, serving: None, served_as: None };
    };
    let repository = &files.0;
    let python = &model_settings.python;
    let script = report.expect("handler", Script::find(&files, python), "add it").flatten();
    if let Some(script) = &script {
        // A Hub model's modules must lie beside it.
        report.expect("handler", script.sources(&files), "try again");
        report.handler(&python.python, &script.name, &script.path(&files));
    } else if let Some(slip) = Script::misplaced(&files, python) {
        report.note("handler", slip, None);
    }
    let serving = Serving::with_script(&files, script, python, &model_settings.tasks);
    let serving = report.expect("config", serving, "mend config.json, or use another model");
    let model_settings = &mut model_settings.clone();
    if let Some(serving) = &serving {
        let opened =
            model_settings.tasks.adapters.open(repository, serving.is_planned(), Depth::Outline);
        if report.expect("adapters", opened, "mend the adapter, or leave it out").is_none() {
            model_settings.tasks.adapters = Default::default();
        }
        let draft = model_settings.draft.open(repository, serving.is_planned(), Depth::Outline);
        let draft = draft.map_err(|error| format!("{error:#}"));
        model_settings.options.draft =
            report.expect("draft", draft, "give another draft model, or none").flatten();
    }
    let served_as = match &serving {
        Some(serving) if serving.is_planned() => {
            engine(model_settings, config, serving, repository, &mut report)
        }
        other => {
            // A handler or diffusers may keep its weights anywhere.
            let is_own = other.as_ref().is_some_and(|serving| serving.runner == Runner::Script);
            if repository.has_weights().unwrap_or(true)
                || !(is_own || repository.config().is_null())
            {
                report.weights(repository);
            }
            if let Some(Serving { runner: Runner::Fallback { task, .. }, .. }) = other {
                fallback(task, repository, &mut report);
            }
            None
        }
    };
    if let Some(serving) = serving.as_ref().filter(|serving| serving.needs_python()) {
        notes_on_python(serving, repository, &mut report);
        if is_for_here {
            let probed = handler::probe_fallback(&files, serving, python);
            let probed = probed.map_err(|error| match &serving.runner {
                Runner::Fallback { why, .. } => format!("{why}. For the fallback, {error}"),
                _ => error.to_string(),
            });
            report.expect("python", probed, "name a Python that can load it with --python");
        }
    }
    report.rename(repository);
    Examined { report, repository: Some(files.0), serving, served_as }
}

fn notes_on_python(serving: &Serving, repository: &Repository, report: &mut Report) {
    report.note("python", format!("{serving}. It needs the image that has Python"), None);
    if !serving.is_planned() {
        report.note("python", "only a start shows whether Python can load the model", None);
    }
    if repository.folder().is_some_and(|folder| folder.join("code/requirements.txt").is_file()) {
        let message = "code/requirements.txt is installed at every start, within the health \
                       check's time, and fails with no route to a package index";
        report.note("python", message, Some("put the packages in the image instead"));
    }
}

/// Checks a model that the fallback would serve. Without Python, only a text model can be checked.
fn fallback(name: &str, repository: &Repository, report: &mut Report) {
    let config = repository.config();
    let task = Task::named(name, config).ok().filter(|task| !task.takes_files());
    let has_head = |own| {
        task.as_ref()
            .is_some_and(|it| [own, Purpose::Features].iter().any(|own| own.serves(it.purpose())))
    };
    if let Ok(model) = models::describe(config)
        && model.media.is_none()
        && !has_head(model.purpose)
        && config["custom_pipelines"].get(name).is_none()
    {
        let class = config["architectures"][0].as_str().unwrap_or(model.family);
        report.problem("task", format!("the task {name} does not suit {class}"), OTHER_TASK);
    }
    let is_tokenizers =
        |file: &String| ["token", "vocab", ".model", ".spm"].iter().any(|it| file.contains(it));
    if task.is_some() && repository.names().is_ok_and(|names| !names.iter().any(is_tokenizers)) {
        report.problem("tokenizer", "there is no tokenizer", SAVE_TOKENIZER);
    }
}

/// Starts the model as `serve` does, on an engine that has no weights. Only that decides whether
/// it passes. A start ends at its first problem, so after one the readers are asked for more.
fn engine(
    model_settings: &ModelSettings,
    config: &Config,
    serving: &Serving,
    repository: &Repository,
    report: &mut Report,
) -> Option<String> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = report.expect("settings", runtime, "try again")?;
    let files = Files(repository.clone());
    let prepared =
        Prepared::without_python(model_settings, files, serving.clone(), runtime.handle());
    let task = prepared.task();
    let settings = prepared.tasks.clone();
    let requested = Requested { shards: None, ..model_settings.options.requested.clone() };
    let options =
        Options { memory: Some(AMPLE_BYTES), requested, ..model_settings.options.clone() };

    let rehearsed = serve::blueprint(&prepared, &options, config).and_then(|blueprint| {
        let model = prepared.start(blueprint.as_ref(), Isolation::Rehearsal, |_, _| {})?;
        start::warm_up(&model, runtime.handle())
    });
    let purpose = settings.purpose(repository);
    let model = models::describe_for(repository.config(), purpose).ok()?;
    if let Err(error) = rehearsed {
        if report.weights(repository) {
            let options = Options {
                purpose,
                facts: Facts::at_hand(repository),
                slots: settings.adapters.slots,
                ..options
            };
            let model = options.model(repository.config());
            report.tensors(model.map_or(Vec::new(), |model| engine::audit(repository, &model)));
        }
        if model.takes_text() {
            report.expect("tokenizer", repository.tokenizer(), SAVE_TOKENIZER);
        }
        report.problem("config", format!("{error:#}"), "mend the file, or change the settings");
    }
    repository
        .account()
        .unused()
        .into_iter()
        .for_each(|unused| report.note("unused", unused, None));
    let task = task?;
    note_other_layout(&settings, &model, &task, report);
    Some(format!("{} for {task}", model.family))
}

const OTHER_TASK: &str = "leave out --task (HF_TASK), or set another";
const SAVE_TOKENIZER: &str = "save it beside config.json, with tokenizer.save_pretrained";

/// Notes a task that is meant for another kind of model. Such a model is served, as the toolkit
/// serves it, but seldom as its owner meant.
fn note_other_layout(settings: &tasks::Settings, model: &Model, task: &Task, report: &mut Report) {
    let (is_suited, kind, suited) = match model.is_encoder_decoder() {
        true => (*task != Task::TextGeneration, "an encoder-decoder", Task::Text2Text),
        false => (
            !matches!(task, Task::Text2Text | Task::Summarization | Task::Translation(_)),
            "not an encoder-decoder",
            Task::TextGeneration,
        ),
    };
    if !is_suited && settings.dialect(model).0 == Dialect::Toolkit {
        let message = format!("the task {task} does not suit {}, which is {kind}", model.family);
        report.note("task", message, Some(&format!("set --task (HF_TASK) to {suited}")));
    }
}
