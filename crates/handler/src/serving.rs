//! What will answer a model's requests.

use std::fmt;

use serde_json::{Value, json};
use store::{Repository, Tokenizer};

use crate::{Fallback, Files, Runner, Script, Settings, StartError, pipelines, trust};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serving {
    /// Through whose hooks requests go.
    pub script: Option<Script>,
    pub runner: Runner,
}

impl Serving {
    /// An error means that the model is refused, and says why. No weight is read and no code run.
    pub fn of(
        files: &Files,
        settings: &Settings,
        tasks: &tasks::Settings,
    ) -> Result<Self, StartError> {
        Self::with_script(files, Script::find(files, settings)?, settings, tasks)
    }

    pub fn with_script(
        files: &Files,
        script: Option<Script>,
        settings: &Settings,
        tasks: &tasks::Settings,
    ) -> Result<Self, StartError> {
        let serving = Self::choose(files, script, settings, tasks)?;
        trust::require(files, &serving.runner, settings)?;
        Ok(serving)
    }

    fn choose(
        files: &Files,
        script: Option<Script>,
        settings: &Settings,
        tasks: &tasks::Settings,
    ) -> Result<Self, StartError> {
        if script.as_ref().is_some_and(|script| script.loader().is_some()) {
            return Ok(Self { script, runner: Runner::Script });
        }
        let config = files.config();
        if config.is_null() && files.file("model_index.json")?.is_some() {
            let task = tasks.task.as_deref().or(Some("text-to-image"));
            let runner = fall_back(config, task, "it is a diffusers model".into(), settings)?;
            return Ok(Self { script, runner });
        }
        if config.is_null()
            && let Some(class) = other_first_module(files)?
        {
            let task = tasks.task.as_deref();
            let why = format!("modules.json begins with {class:.200}, which the engine lacks");
            let runner = fall_back(config, task.or(Some("sentence-embeddings")), why, settings)?;
            return Ok(Self { script, runner });
        }
        let repository = files.repository()?;
        let tasks = tasks::Settings { has_handler: script.is_some(), ..tasks.clone() };
        let runner = match lack(repository, settings, &tasks)? {
            Some(why) => fall_back(config, tasks.task.as_deref(), why, settings)?,
            None => Runner::Engine,
        };
        Ok(Self { script, runner })
    }

    /// Whether the plan bounds the model's memory.
    pub fn is_planned(&self) -> bool {
        self.runner == Runner::Engine
    }

    pub fn needs_python(&self) -> bool {
        self.script.is_some() || !self.is_planned()
    }

    pub fn json(&self) -> Value {
        let mode = match (&self.runner, &self.script) {
            (Runner::Engine, None) => "native",
            (Runner::Engine, Some(_)) => "hooks",
            (Runner::Script, _) => "script",
            (Runner::Fallback { .. }, _) => "fallback",
        };
        json!({
            "mode": mode,
            "handler": self.script.as_ref().map(|script| &script.name),
            "hooks": self.script.as_ref().map_or(&[][..], |script| &script.hooks),
            "memory_guarantee": self.is_planned(),
            "summary": self.to_string(),
        })
    }
}

/// The class that a sentence-transformers model begins with, unless it is `Transformer`. One such
/// as `Router` or `StaticEmbedding` has no `config.json`.
fn other_first_module(files: &Files) -> Result<Option<String>, StartError> {
    let modules = files.0.json("modules.json")?.unwrap_or_default();
    Ok(modules[0]["type"].as_str().filter(|it| !it.ends_with(".Transformer")).map(String::from))
}

/// Why the engine will not serve this model, if so. A mistake is an error, and never a reason.
fn lack(
    repository: &Repository,
    settings: &Settings,
    tasks: &tasks::Settings,
) -> Result<Option<String>, StartError> {
    if settings.fallback == Fallback::Always {
        return Ok(Some("--fallback is always".into()));
    }
    let config = repository.config();
    let model = match models::describe_for(config, tasks.purpose(repository)) {
        Ok(model) => model,
        Err(error) if error.is_lacking => {
            return Ok(Some(format!("the engine does not run it: {error}")));
        }
        Err(error) => return Err(StartError::Failed(error.to_string())),
    };
    // The one setting that can rule out a task which the engine has.
    let plain = tasks::Settings { long_input: tasks::LongInput::Refuse, ..tasks.clone() };
    let why = match (tasks::choose_task(&plain, repository, &model), &tasks.task) {
        (Err(error), Some(task)) if !pipelines::exists(task, config) => return Err(error.into()),
        (Err(_), Some(task)) => Some(format!("the engine has no {task} for this model")),
        (Err(error), None) => Some(error.to_string()),
        (Ok(_), _) if settings.trust_remote_code && has_own_code(repository, &model, tasks)? => {
            Some("it has code of its own, which is trusted".into())
        }
        (Ok(_), _) if settings.allow_urls && model.media.is_some() => {
            Some("--allow-input-urls is set, and the engine fetches nothing".into())
        }
        (Ok(task), _) => {
            if model.takes_prompts() && !tasks.has_handler {
                wire::toolkit::check_parameters(&task, &settings.parameters)?;
            }
            tasks::lack(repository, &model, &task, tasks)
        }
    };
    // A mistake in the tokenizer's files is left for the start to report.
    let files = repository.transformer();
    if !model.takes_text() {
        return Ok(why);
    }
    Ok(why.or_else(|| Tokenizer::lack(&files, settings.trust_remote_code).ok().flatten()))
}

/// Whether trusting the model's code would replace transformers' own.
fn has_own_code(
    repository: &Repository,
    model: &models::Model,
    tasks: &tasks::Settings,
) -> Result<bool, StartError> {
    // TGI runs its own code for these families, whatever is trusted.
    if model.takes_prompts() && (tasks.compat == tasks::Compat::Tgi || tasks.tgi_variables) {
        return Ok(false);
    }
    let has_classes = model.unused_keys.iter().any(|key| key == "auto_map");
    Ok(has_classes || repository.has("custom_generate/generate.py")?)
}

fn fall_back(
    config: &Value,
    task: Option<&str>,
    why: String,
    settings: &Settings,
) -> Result<Runner, StartError> {
    if settings.fallback == Fallback::Never {
        return Err(StartError::Failed(format!("--fallback is never, and {why}")));
    }
    match task.or_else(|| pipelines::infer(config)) {
        Some(task) if pipelines::exists(task, config) => {
            Ok(Runner::Fallback { task: task.into(), why })
        }
        Some(task) => Err(StartError::Setting(format!(
            "the task `{task}` is not one of transformers' pipelines; set --task (HF_TASK) to one \
             such as image-classification"
        ))),
        None => Err(StartError::Failed(format!(
            "{why}; the fallback to transformers needs a task, which cannot be inferred from this \
             architecture, so set --task (HF_TASK)"
        ))),
    }
}

/// One sentence, with no full stop.
impl fmt::Display for Serving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OUTSIDE: &str = "outside the memory guarantee and the speed promise";
        let hooks = self.script.as_ref().map(|script| match script.hooks.join(", ").as_str() {
            "" => format!("the handler {}", script.name),
            hooks => format!("the handler {} ({hooks})", script.name),
        });
        match (&self.runner, hooks) {
            (Runner::Engine, None) => f.write_str("the engine serves the model"),
            (Runner::Engine, Some(hooks)) => write!(
                f,
                "{hooks} runs in Python, and its `model` is the engine; the memory guarantee \
                 covers the engine, but not what the hooks themselves take"
            ),
            (Runner::Script, hooks) => write!(
                f,
                "{} loads its own model in Python, which is {OUTSIDE}; docs/handlers.md shows how \
                 to do without",
                hooks.unwrap_or_default()
            ),
            (Runner::Fallback { task, why }, hooks) => write!(
                f,
                "the fallback serves the model{}, with transformers' {task} pipeline in Python, \
                 which is {OUTSIDE}, because {why}",
                hooks.map_or(String::new(), |hooks| format!(" to {hooks}"))
            ),
        }
    }
}
