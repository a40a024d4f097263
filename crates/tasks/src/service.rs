//! A model that is loaded and ready for requests.

use std::sync::Arc;
use std::time::Duration;

use engine::{Blueprint, Bounds, Limits, Load, Model};
use store::Repository;
use tokio::sync::Semaphore;

use crate::budget::Budget;
use crate::defaults::Defaults;
use crate::error::{Error, StartError};
use crate::grammar::Grammars;
use crate::list::Window;
use crate::parameters::Parameters;
use crate::reading::{self, Reader};
use crate::request::{Input, LongInput, Request};
use crate::settings::{Dialect, Settings};
use crate::task::Task;
use crate::text::{SHORT_BYTES, Text};
use crate::workers::Workers;
use engine::client::{Client, Isolation, acquire};

/// A cheap handle. The engine stops when the last clone is dropped.
#[derive(Clone)]
pub struct Service(Arc<Inner>);

struct Inner {
    settings: Settings,
    task: Task,
    dialect: Dialect,
    limits: Limits,
    bounds: Bounds,
    encoder_decoder: bool,
    pipeline_tag: Option<String>,
    from_hub: bool,
    defaults: Defaults,
    /// For a model that generates nothing.
    reader: Option<Reader>,
    text: Text,
    workers: Workers,
    /// Held while a long text is encoded.
    long_text: Arc<Semaphore>,
    grammars: Grammars,
    engine: Client,
    inputs: Window,
    records: Window,
    budget: Arc<Budget>,
}

impl Service {
    /// With the engine on a thread. See [`Self::start_in`].
    pub fn start(
        repository: &Repository,
        blueprint: &Blueprint,
        settings: Settings,
        on_step: impl FnMut(&Load, Duration) + Send + 'static,
    ) -> Result<Self, StartError> {
        Self::start_in(Isolation::Thread, repository, blueprint, settings, on_step)
    }

    /// Blocks while the weights download and load. `on_step` is called for each step, soon after
    /// it and from another thread, and must not block.
    pub fn start_in(
        isolation: Isolation,
        repository: &Repository,
        blueprint: &Blueprint,
        settings: Settings,
        on_step: impl FnMut(&Load, Duration) + Send + 'static,
    ) -> Result<Self, StartError> {
        let (config, limits) = (repository.config(), blueprint.plan.limits);
        let encoder_decoder = blueprint.model.is_encoder_decoder();
        let (dialect, why) = settings.dialect(&blueprint.model);
        let task = choose_task(&settings, config, &blueprint.model)?;
        let how = if settings.task.is_some() { "" } else { ", inferred from config.json" };
        if !matches!(isolation, Isolation::Rehearsal) {
            tracing::info!("the task is {task}{how}; the dialect is {dialect}, because {why}");
        }

        let read = || read_text(repository, blueprint, &task, dialect);
        let load = || Client::start(repository, blueprint, isolation, Box::new(on_step));
        // A model that may have no tokenizer at all must not wait for its weights to be refused.
        let (text, dispatch) = if repository.file("tokenizer.json")?.is_some() {
            side_by_side(read, load)
        } else {
            (Ok(read()?), load())
        };
        let (text, defaults, reader, pipeline_tag) = text?;
        let engine = dispatch?;
        Ok(Self(Arc::new(Inner {
            inputs: Window::new(&engine),
            records: Window::new(&engine),
            engine,
            budget: settings.budget.clone().unwrap_or_else(|| Budget::new(usize::MAX)),
            workers: Workers::new(settings.validation_workers),
            long_text: Arc::new(Semaphore::new(1)),
            grammars: Grammars::new(settings.validation_workers),
            bounds: blueprint.plan.bounds,
            pipeline_tag,
            from_hub: repository.commit().is_some(),
            settings,
            task,
            dialect,
            limits,
            encoder_decoder,
            defaults,
            reader,
            text,
        })))
    }

    /// Takes a short text through tokenizer, engine and decoder, under the model's own defaults.
    pub async fn warm_up(&self) -> Result<(), Error> {
        if let Task::Reading(task) = *self.task() {
            return self.warm_up_reader(task).await;
        }
        let Limits { max_input_tokens, max_total_tokens, max_output_tokens, .. } = *self.limits();
        let new_tokens = max_output_tokens.min(max_total_tokens / 2).min(2);
        let parameters = Parameters {
            max_new_tokens: Some(new_tokens),
            truncate: Some(max_input_tokens.min(max_total_tokens - new_tokens)),
            ..Parameters::default()
        };
        // A handler may replace any default.
        let dialect = if self.settings().has_handler { Dialect::Tgi } else { self.dialect() };
        let request = Request::new(dialect, vec![Input::Text("Hello".into())], parameters);
        self.generate(request).await.map(drop)
    }

    pub fn task(&self) -> &Task {
        &self.0.task
    }

    /// That of [`crate::Route::Invocations`]. [`Settings::dialect`] says why.
    pub fn dialect(&self) -> Dialect {
        self.0.dialect
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub fn pipeline_tag(&self) -> Option<&str> {
        self.0.pipeline_tag.as_deref()
    }

    /// What requests hold. It has no limit until a caller sets one.
    pub fn budget(&self) -> &Arc<Budget> {
        &self.0.budget
    }

    pub(crate) fn bounds(&self) -> &Bounds {
        &self.0.bounds
    }

    pub(crate) fn is_encoder_decoder(&self) -> bool {
        self.0.encoder_decoder
    }

    pub(crate) fn is_from_hub(&self) -> bool {
        self.0.from_hub
    }

    pub(crate) fn defaults(&self) -> &Defaults {
        &self.0.defaults
    }

    pub(crate) fn reader(&self) -> Result<&Reader, Error> {
        self.0.reader.as_ref().ok_or_else(|| {
            Error::invalid(format!(
                "a model that is served for {} gives no embeddings",
                self.task()
            ))
            .fix("Serve a model such as sentence-transformers/all-MiniLM-L6-v2.")
        })
    }

    /// Refuses a request for text if the model generates none.
    pub(crate) fn check_generates(&self) -> Result<(), Error> {
        let Task::Reading(task) = self.task() else { return Ok(()) };
        Err(Error::invalid(format!("a model that is served for {} generates no text", self.task()))
            .fix(format!("Send {} to /invocations.", task.body())))
    }

    pub(crate) fn text(&self) -> &Text {
        &self.0.text
    }

    pub(crate) fn grammars(&self) -> &Grammars {
        &self.0.grammars
    }

    pub fn engine(&self) -> &Client {
        &self.0.engine
    }

    pub(crate) fn inputs(&self) -> &Window {
        &self.0.inputs
    }

    pub(crate) fn records(&self) -> &Window {
        &self.0.records
    }

    /// Runs tokenizer work on a validation worker.
    pub(crate) async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Text) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let service = self.clone();
        self.0.workers.run(move || work(service.text())).await
    }

    /// The same for work that encodes this many bytes. Long texts take turns, which bounds their
    /// memory and leaves the other workers to short ones.
    pub(crate) async fn work_on<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Text) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn =
            if bytes > SHORT_BYTES { Some(acquire(&self.0.long_text, 1).await) } else { None };
        self.work(move |text| {
            let _turn = turn;
            work(text)
        })
        .await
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
    if model.reads() {
        return reading::lack(repository, model, task);
    }
    match Defaults::read(repository, model, task, settings.dialect(model).0, None) {
        Err(StartError::Lacking(why)) => Some(why),
        _ => None,
    }
}

/// The tokenizer, what depends on it, and the Hub's tag, which may take a round trip.
fn read_text(
    repository: &Repository,
    blueprint: &Blueprint,
    task: &Task,
    dialect: Dialect,
) -> Result<(Text, Defaults, Option<Reader>, Option<String>), StartError> {
    let text = Text::new(repository.tokenizer()?, &blueprint.plan.limits)?;
    // Building a tokenizer takes more than it keeps, and the weights need that room.
    engine::os::release_free_memory();
    let defaults = Defaults::read(repository, &blueprint.model, task, dialect, text.end_token())?;
    let tokens = defaults.of(dialect);
    let start_token = tokens.decoder_start_token_id.or(tokens.bos_token_id);
    if blueprint.model.is_encoder_decoder() && !blueprint.model.reads() && start_token.is_none() {
        return Err(StartError::Model(
            "neither generation_config.json nor config.json has `decoder_start_token_id`, \
             without which an encoder-decoder cannot generate; add it (0 for T5)"
                .into(),
        ));
    }
    let reader = blueprint.model.reads().then(|| Reader::new(repository, blueprint, task, &text));
    Ok((text, defaults, reader.transpose()?, repository.pipeline_tag()))
}

fn side_by_side<A: Send, B>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B,
) -> (A, B) {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        (first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second)
    })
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
