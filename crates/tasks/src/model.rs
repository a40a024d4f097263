//! What a model can do, as its files, its plan and the settings say. No engine is needed.

use std::sync::Arc;

use engine::{Blueprint, Bounds, Limits, Model};
use store::{PairFrame, Repository};

use crate::adapters::{Adapter, Adapters};
use crate::error::{Error, StartError};
use crate::head::{self, Head};
use crate::input::LongInput;
use crate::labels::Labels;
use crate::parameters::defaults::Defaults;
use crate::sentence_transformers::Modules;
use crate::settings::{Dialect, Settings};
use crate::task::{EncoderTask, Task};
use crate::text::WindowedTokenizer;

/// All that a request is checked against.
pub struct ModelInfo {
    pub settings: Settings,
    pub task: Task,
    /// The dialect of `/invocations`. [`Settings::dialect`] says why.
    pub dialect: Dialect,
    pub limits: Limits,
    pub is_encoder_decoder: bool,
    pub is_from_hub: bool,
    pub pipeline_tag: Option<String>,
    pub tokenizer: WindowedTokenizer,
    pub adapters: Adapters,
    pub(crate) bounds: Bounds,
    pub(crate) defaults: Defaults,
    /// Only a model for an encoder task has one.
    head: Option<Head>,
}

/// What answers a request for an encoder task: an adapter or the base, and its labels.
pub struct Chosen {
    pub(crate) adapter: Option<Arc<Adapter>>,
    pub(crate) labels: Arc<Labels>,
}

impl ModelInfo {
    /// Reads no weights but a classifier that adapters may replace. Finding the Hub's tag may take a round trip.
    pub fn read(
        repository: &Repository,
        blueprint: &Blueprint,
        mut settings: Settings,
        task: Task,
    ) -> Result<Self, StartError> {
        let Blueprint { model, plan, .. } = blueprint;
        settings.helper_caps.has_quick = plan.limits.has_quick_helper;
        let dialect = settings.dialect(model).0;
        let tokenizer = WindowedTokenizer::new(repository.tokenizer()?, &plan.limits)?;
        // Building a tokenizer takes more than it keeps, and the weights need that room.
        engine::os::release_free_memory();
        let defaults = Defaults::read(repository, model, &task, dialect, tokenizer.eos_token_id())?;
        let tokens = defaults.of(dialect);
        let start_token = tokens.decoder_start_token_id.or(tokens.bos_token_id);
        if model.is_encoder_decoder() && !model.is_encoder_task() && start_token.is_none() {
            return Err(StartError::Model(
                "neither generation_config.json nor config.json has `decoder_start_token_id`, \
             without which an encoder-decoder cannot generate; add it (0 for T5)"
                    .into(),
            ));
        }

        let adapters = Adapters::new(repository, blueprint, &settings.adapters)?;
        let head = model
            .is_encoder_task()
            .then(|| Head::new(repository, blueprint, &task, &tokenizer, adapters.base_labels()));
        Ok(Self {
            head: head.transpose()?,
            settings,
            task,
            dialect,
            limits: plan.limits,
            is_encoder_decoder: model.is_encoder_decoder(),
            is_from_hub: repository.commit().is_some(),
            pipeline_tag: repository.pipeline_tag(),
            tokenizer,
            adapters,
            bounds: plan.bounds,
            defaults,
        })
    }

    /// Refuses a request for text if the model generates none.
    pub fn check_generates(&self) -> Result<(), Error> {
        let Task::Encoder(task) = self.task else { return Ok(()) };
        Err(Error::invalid(format!("a model that is served for {} generates no text", self.task))
            .fix(format!("Send {} to /invocations.", task.body())))
    }

    pub(crate) fn check_count(&self, inputs: usize) -> Result<(), Error> {
        let most = self.settings.max_inputs;
        if inputs <= most {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "`inputs` must be a list of at most {most} items. Given: {inputs}"
        ))
        .fix("Send it as several requests."))
    }

    /// What the request, or else the operator, chose for an input over the limit.
    pub(crate) fn long_input(&self, asked: Option<LongInput>) -> LongInput {
        asked.unwrap_or(self.settings.long_input)
    }

    pub(crate) fn head(&self) -> Result<&Head, Error> {
        self.head.as_ref().ok_or_else(|| {
            Error::invalid(format!("a model that is served for {} gives no embeddings", self.task))
                .fix("Serve a model such as sentence-transformers/all-MiniLM-L6-v2.")
        })
    }

    /// For an encoder task. `adapter_id` is the request's.
    pub fn choose(&self, adapter_id: Option<&str>) -> Result<Chosen, Error> {
        let adapter = self.adapters.choose(adapter_id)?;
        let own = adapter.as_ref().and_then(|adapter| adapter.labels.clone());
        // An adapter has been refused unless it brings all that the base lacks.
        let unlabelled = || adapter.is_some().then(|| Arc::new(Labels::new(Default::default(), 0)));
        let labels = own.or(self.head()?.labels.clone()).or_else(unlabelled).ok_or_else(|| {
            Error::invalid(format!("the base has no head for {}", self.task))
                .fix("Choose an adapter with `adapter_id`; /v1/models lists them.")
        })?;
        Ok(Chosen { adapter, labels })
    }

    pub(crate) fn modules(&self) -> Result<&Modules, Error> {
        self.head()?.modules.as_ref().map_err(Error::invalid)
    }

    /// The tokenizer that a model's modules make for the sentence tasks, if it is another.
    pub(crate) fn own_tokenizer(
        &self,
        task: EncoderTask,
    ) -> Option<&(WindowedTokenizer, PairFrame)> {
        self.head
            .as_ref()?
            .modules
            .as_ref()
            .ok()?
            .tokenizer
            .as_ref()
            .filter(|_| head::uses_modules(task))
    }

    pub(crate) fn tokenizer_for(&self, task: EncoderTask) -> &WindowedTokenizer {
        self.own_tokenizer(task).map_or(&self.tokenizer, |own| &own.0)
    }

    /// The longest input that both the tokenizer and the server take.
    pub(crate) fn usual_length(&self, task: EncoderTask) -> usize {
        self.tokenizer_for(task).trained_length().min(self.limits.max_input_tokens)
    }
}

/// What the model's files ask of this task that only transformers has, if anything. A mistake in
/// them is left for the start to report.
pub fn lack(
    repository: &Repository,
    model: &Model,
    task: &Task,
    settings: &Settings,
) -> Option<String> {
    if model.is_encoder_task() {
        return head::lack(repository, model, task);
    }
    match Defaults::read(repository, model, task, settings.dialect(model).0, None) {
        Err(StartError::Lacking(why)) => Some(why),
        _ => None,
    }
}

/// The task that the engine would serve. It needs no weights, and fails if there is none.
pub fn choose_task(
    settings: &Settings,
    config: &serde_json::Value,
    model: &Model,
) -> Result<Task, StartError> {
    let dialect = settings.dialect(model).0;
    let suited = |task: Task| match task.purpose() == model.purpose {
        true => Ok(task),
        false => Err(StartError::Setting(format!(
            "the task {task} does not suit this model; leave out --task (HF_TASK), or set another"
        ))),
    };
    let task = match settings.task.as_deref().map(|name| Task::named(name, config).and_then(suited))
    {
        Some(Err(error)) if dialect == Dialect::Tgi => {
            tracing::warn!("the task is ignored, as TGI ignores it: {error}");
            Task::infer(config, model)?
        }
        Some(named) => named?,
        None => Task::infer(config, model)?,
    };
    if settings.long_input == LongInput::Chunk && !task.can_chunk() {
        return Err(StartError::Setting(format!(
            "--long-input chunk is for summarization and translation, but the task is {task}; \
             set --task (HF_TASK), or use --long-input truncate"
        )));
    }
    Ok(task)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A checkpoint of `tests/fixtures`, of which no weight is read.
    pub fn without_engine(name: &str, task: Option<&str>) -> ModelInfo {
        let model = format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        let repository = Repository::open(&store::Source { model, ..Default::default() }).unwrap();
        let settings = Settings { task: task.map(String::from), ..Settings::default() };
        let options = engine::Options {
            purpose: settings.purpose(repository.config()),
            ..Default::default()
        };
        let blueprint = engine::prepare(repository.config(), &options).unwrap();
        let task = choose_task(&settings, repository.config(), &blueprint.model).unwrap();
        ModelInfo::read(&repository, &blueprint, settings, task).unwrap()
    }
}
