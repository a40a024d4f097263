//! What a model can do, as its files, its plan and the settings say. No engine is needed.

use std::sync::Arc;

use engine::{Blueprint, Bounds, Limits, Media, Model, Purpose};
use store::{PairFrame, Repository, Tokenizer};

use crate::adapters::{Adapter, Adapters};
use crate::error::{Error, StartError};
use crate::head::{self, Head};
use crate::input::LongInput;
use crate::labels::Labels;
use crate::parameters::defaults::Defaults;
use crate::sentence_transformers::Modules;
use crate::settings::{Dialect, Settings};
use crate::task::{EncoderTask, Task};
use crate::text::{Keep, WindowedTokenizer};
use crate::whisper::Speech;

/// All that a request is checked against.
pub struct ModelInfo {
    pub settings: Settings,
    pub task: Task,
    pub purpose: Purpose,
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
    /// Only a model that transcribes has this.
    pub(crate) speech: Option<Speech>,
}

/// What answers a request for an encoder task: an adapter or the base, and its labels.
pub struct Chosen {
    pub(crate) adapter: Option<Arc<Adapter>>,
    pub(crate) labels: Arc<Labels>,
    /// The end of a long input that a cut keeps, if the request chooses that too.
    pub(crate) keep: Option<Keep>,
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
        let tokenizer =
            if model.takes_text() { repository.tokenizer()? } else { Tokenizer::empty() };
        let tokenizer = WindowedTokenizer::new(tokenizer, &plan.limits)?;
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
        let head = model.is_encoder_task().then(|| {
            Head::new(repository, blueprint, &task, &tokenizer, adapters.base_labels(), &settings)
        });
        Ok(Self {
            head: head.transpose()?,
            speech: Speech::read(repository, model)?,
            purpose: model.purpose,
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
        let (problem, body) = match self.task {
            Task::Encoder(task) => ("generates no text", task.body()),
            Task::Transcription => ("takes no prompt", "a recording"),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("a model that is served for {} {problem}", self.task))
            .fix(format!("Send {body} to /invocations.")))
    }

    /// Whether an input may be an image or a recording, as CLIP's may whatever its task is.
    pub fn takes_files(&self) -> bool {
        self.task.takes_files() || self.purpose == Purpose::Contrastive
    }

    /// Refuses a request for a task that the model has no head for.
    pub fn check_does(&self, task: &Task) -> Result<(), Error> {
        if task.suits(self.purpose) {
            return Ok(());
        }
        Err(Error::invalid(format!("a model that is served for {} cannot do {task}", self.task))
            .fix("Serve one that can, or if this one can, set --task (HF_TASK)."))
    }

    /// The names of a classifier's labels. Any other model has none.
    pub fn labels(&self) -> &[serde_json::Value] {
        self.head.as_ref().and_then(|head| head.labels.as_ref()).map_or(&[], |it| &it.names)
    }

    /// How TEI's routes pool, in TEI's words, if the model gives embeddings.
    pub fn pooling(&self) -> Option<&'static str> {
        self.modules().ok()?.pooling_name()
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
        Ok(Chosen { adapter, labels, keep: None })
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

    /// The most tokens that the sentence tasks give the model.
    pub fn sentence_length(&self) -> usize {
        let vision = self.head.as_ref().and_then(|head| head.vision.as_ref());
        let own = vision.and_then(|it| Some(it.contrast.as_ref()?.length));
        let own = own.or_else(|| self.modules().ok()?.preprocessing.max_length);
        own.unwrap_or(self.usual_length(EncoderTask::Embed)).min(self.limits.max_input_tokens)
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
    if model.media.is_some() && settings.has_handler {
        return Some("a handler's hooks give the engine only text".into());
    }
    if let Some(media) = model.media
        && let Err(StartError::Lacking(why)) = match media {
            Media::Image { .. } => crate::vision::processor(repository, model).map(drop),
            Media::Audio { .. } => Speech::read(repository, model).map(drop),
        }
    {
        return Some(why);
    }
    if model.is_encoder_task() {
        return head::lack(repository, model, task, settings);
    }
    match Defaults::read(repository, model, task, settings.dialect(model).0, None) {
        Err(StartError::Lacking(why)) => Some(why),
        _ => None,
    }
}

/// The task that the engine would serve. It needs no weights, and fails if there is none.
pub fn choose_task(
    settings: &Settings,
    repository: &Repository,
    model: &Model,
) -> Result<Task, StartError> {
    let config = repository.config();
    let dialect = settings.dialect(model).0;
    let suited = |task: Task| match task.suits(model.purpose) {
        true => Ok(task),
        false => Err(StartError::Setting(format!(
            "the task {task} does not suit this model; leave out --task (HF_TASK), or set another"
        ))),
    };
    let task =
        match settings.task_name(repository).map(|name| Task::named(name, config).and_then(suited))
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
        let options =
            engine::Options { purpose: settings.purpose(&repository), ..Default::default() };
        let blueprint = engine::prepare(repository.config(), &options).unwrap();
        let task = choose_task(&settings, &repository, &blueprint.model).unwrap();
        ModelInfo::read(&repository, &blueprint, settings, task).unwrap()
    }
}
