//! A model that is loaded and ready for requests.

use std::sync::Arc;
use std::time::Duration;

use engine::{Blueprint, Bounds, Limits, Load};
use store::Repository;
use tokio::sync::Semaphore;

use crate::defaults::Defaults;
use crate::dispatch::Dispatch;
use crate::error::{Error, StartError};
use crate::grammar::Grammars;
use crate::parameters::Parameters;
use crate::request::{Input, LongInput, Request};
use crate::settings::{Dialect, Settings};
use crate::task::Task;
use crate::text::{SHORT_BYTES, Text};
use crate::workers::{Workers, acquire};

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
    text: Text,
    workers: Workers,
    /// Held while a long text is encoded.
    long_text: Arc<Semaphore>,
    grammars: Grammars,
    dispatch: Dispatch,
}

impl Service {
    /// Blocks while the weights download and load, which happens after everything else that can
    /// fail. `on_step` is called from the engine's thread after each step, and must not block.
    pub fn start(
        repository: &Repository,
        blueprint: &Blueprint,
        settings: Settings,
        on_step: impl FnMut(&Load, Duration) + Send + 'static,
    ) -> Result<Self, StartError> {
        let (config, limits) = (repository.config(), blueprint.plan.limits);
        let encoder_decoder = blueprint.model.is_encoder_decoder();
        let (dialect, why) = settings.dialect(blueprint);
        let task = choose_task(&settings, dialect, config, encoder_decoder)?;
        let how = if settings.task.is_some() { "" } else { ", inferred from config.json" };
        tracing::info!("the task is {task}{how}; the dialect is {dialect}, because {why}");

        let text = Text::new(repository.tokenizer()?, &limits)?;
        let file = repository.json("generation_config.json")?;
        let defaults = Defaults::new(config, file.as_ref(), blueprint, &task, text.end_token());
        let tokens = defaults.of(dialect);
        if encoder_decoder && tokens.decoder_start_token_id.or(tokens.bos_token_id).is_none() {
            return Err(StartError::Model(
                "neither generation_config.json nor config.json has `decoder_start_token_id`, \
                 without which an encoder-decoder cannot generate; add it (0 for T5)"
                    .into(),
            ));
        }
        Ok(Self(Arc::new(Inner {
            dispatch: Dispatch::start(blueprint, &repository.checkpoint()?, on_step)?,
            workers: Workers::new(settings.validation_workers),
            long_text: Arc::new(Semaphore::new(1)),
            grammars: Grammars::new(settings.validation_workers),
            bounds: blueprint.plan.bounds,
            pipeline_tag: repository.pipeline_tag(),
            from_hub: repository.commit().is_some(),
            settings,
            task,
            dialect,
            limits,
            encoder_decoder,
            defaults,
            text,
        })))
    }

    /// Takes a short text through tokenizer, engine and decoder.
    pub async fn warm_up(&self) -> Result<(), Error> {
        let Limits { max_input_tokens, max_total_tokens, max_output_tokens, .. } = *self.limits();
        let new_tokens = max_output_tokens.min(max_total_tokens / 2).min(2);
        let parameters = Parameters {
            max_new_tokens: Some(new_tokens),
            truncate: Some(max_input_tokens.min(max_total_tokens - new_tokens)),
            ..Parameters::default()
        };
        let request = Request::new(Dialect::Tgi, vec![Input::Text("Hello".into())], parameters);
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

    /// As of the engine's latest step.
    pub fn load(&self) -> Load {
        self.dispatch().load()
    }

    pub fn is_alive(&self) -> bool {
        self.dispatch().stopped().borrow().is_none()
    }

    /// Waits until the engine stops, and gives the cause.
    pub async fn stopped(&self) -> String {
        let mut stopped = self.dispatch().stopped();
        let cause = stopped.wait_for(Option::is_some).await;
        cause.ok().and_then(|cause| cause.clone()).unwrap_or_default()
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

    pub(crate) fn text(&self) -> &Text {
        &self.0.text
    }

    pub(crate) fn grammars(&self) -> &Grammars {
        &self.0.grammars
    }

    pub(crate) fn dispatch(&self) -> &Dispatch {
        &self.0.dispatch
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
        let turn = if bytes > SHORT_BYTES { Some(acquire(&self.0.long_text).await) } else { None };
        self.work(move |text| {
            let _turn = turn;
            work(text)
        })
        .await
    }
}

fn choose_task(
    settings: &Settings,
    dialect: Dialect,
    config: &serde_json::Value,
    encoder_decoder: bool,
) -> Result<Task, StartError> {
    let task = match settings.task.as_deref().map(|name| Task::named(name, config)) {
        Some(Err(error)) if dialect == Dialect::Tgi => {
            tracing::warn!("the task is ignored, as TGI ignores it: {error}");
            Task::infer(config, encoder_decoder)?
        }
        Some(named) => named?,
        None => Task::infer(config, encoder_decoder)?,
    };
    if settings.long_input == LongInput::Chunk && !task.can_chunk() {
        return Err(StartError::Setting(format!(
            "--long-input chunk is for summarization and translation, but the task is {task}; \
             set --task (HF_TASK), or use --long-input truncate"
        )));
    }
    Ok(task)
}
