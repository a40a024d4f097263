//! A model that is loaded and ready for requests.

use std::sync::Arc;
use std::time::Duration;

use engine::client::{Client, Isolation, acquire};
use engine::{Blueprint, Load};
use store::Repository;
use tokio::sync::{Mutex, OnceCell, Semaphore};

use crate::budget::{Budget, Lease};
use crate::chat::Template;
use crate::decoders::Decoders;
use crate::error::{Error, StartError};
use crate::helper::Helpers;
use crate::input::{Grammar, Notices};
use crate::list::Window;
use crate::model::{ModelInfo, choose_task};
use crate::settings::Settings;
use crate::text::grammar::{Constraint, Grammars, Tokens};
use crate::text::{SHORT_BYTES, chat};
use crate::workers::Workers;

/// What the outputs of all encoder jobs take at once, unless a single job's take more.
pub const OUTPUT_BYTES: usize = 8 << 20;
/// A text of up to this much is encoded in less time than a step takes.
const TINY_BYTES: usize = 1 << 10;

/// What the requests for one model share. The engine stops when it is dropped.
pub struct Service {
    pub model: Arc<ModelInfo>,
    pub engine: Client,
    /// The memory that requests hold. It has no limit until a caller sets one.
    pub budget: Arc<Budget>,
    /// Turns for the records of a body. A record may hold a list, whose items take `inputs`.
    pub records: Window,
    pub(crate) inputs: Window,
    pub(crate) helpers: Arc<Helpers>,
    pub(crate) grammars: Grammars,
    /// What the chat template does with tools, found by the first request that needs to know.
    pub(crate) template: OnceCell<Template>,
    /// A permit for each of [`OUTPUT_BYTES`].
    pub(crate) outputs: Arc<Semaphore>,
    /// Held by the one bulk job that waits for `outputs`, so that no other job waits behind many.
    pub(crate) bulk_turn: Mutex<()>,
    decoders: Option<Decoders>,
    workers: Workers,
    /// Held while a long text is encoded.
    long_text: Arc<Semaphore>,
    /// A permit for each worker, held while a text that is neither long nor tiny is encoded.
    short_texts: Arc<Semaphore>,
}

impl Service {
    /// Blocks while the weights download and load. `on_step` is called for each step, soon after
    /// it and from another thread, and must not block.
    pub fn start(
        isolation: Isolation,
        repository: &Repository,
        blueprint: &Blueprint,
        settings: Settings,
        on_step: impl FnMut(&Load, Duration) + Send + 'static,
    ) -> Result<Arc<Self>, StartError> {
        let (dialect, why) = settings.dialect(&blueprint.model);
        let task = choose_task(&settings, repository, &blueprint.model)?;
        let how = if settings.task.is_some() { "" } else { ", inferred from config.json" };
        if !matches!(isolation, Isolation::Rehearsal) {
            tracing::info!("the task is {task}{how}; the dialect is {dialect}, because {why}");
        }

        let read = || ModelInfo::read(repository, blueprint, settings, task);
        let load = || Client::start(repository, blueprint, isolation, Box::new(on_step));
        // A model that may have no tokenizer at all, or an adapter that may not fit, must not wait
        // for the weights to be refused. One for images reads a few of them itself.
        let (model, engine) = if repository.file("tokenizer.json")?.is_some()
            && blueprint.slots.is_none()
            && blueprint.model.media.is_none()
        {
            side_by_side(read, load)
        } else {
            (Ok(read()?), load())
        };
        let model = model?;
        let engine = engine?;
        let workers = model.settings.validation_workers;
        let Settings { helper_caps, grammar, .. } = model.settings;
        let generates = blueprint.model.takes_prompts();
        if let Some(template) = model.tokenizer.chat_template().filter(|_| generates) {
            chat::review(template, helper_caps);
        }
        let helpers = Helpers::new(
            helper_caps,
            (grammar && generates).then_some(model.bounds.capacity.vocabulary),
        );
        let helpers = Arc::new(helpers.map_err(engine::Error::Spawn)?);
        let decoders = |media| Decoders::new(model.settings.files, media, workers, &model.bounds);
        let decoders =
            blueprint.model.media.map(decoders).transpose().map_err(engine::Error::Spawn)?;
        Ok(Arc::new(Self {
            decoders,
            budget: model.settings.budget.clone().unwrap_or_else(|| Budget::new(usize::MAX)),
            records: Window::new(&engine),
            inputs: Window::new(&engine),
            grammars: Grammars::new(Arc::clone(&helpers), model.bounds),
            helpers,
            template: OnceCell::new(),
            outputs: Arc::new(Semaphore::new(OUTPUT_BYTES)),
            bulk_turn: Mutex::default(),
            workers: Workers::new(workers),
            short_texts: Arc::new(Semaphore::new(workers.clamp(1, Semaphore::MAX_PERMITS))),
            long_text: Arc::new(Semaphore::new(1)),
            model: Arc::new(model),
            engine,
        }))
    }

    pub(crate) fn decoders(&self) -> Result<&Decoders, Error> {
        self.decoders.as_ref().ok_or_else(|| Error::invalid("this model takes only text"))
    }

    /// Compiles a request's grammar, and names the parts of it that cannot be enforced.
    pub(crate) async fn compile(
        &self,
        grammar: Grammar,
        lease: Lease,
    ) -> Result<(Constraint, Notices), Error> {
        let read = |model: &ModelInfo| {
            let count = model.bounds.capacity.vocabulary;
            Tokens::read(&model.tokenizer, count, model.is_encoder_decoder)
        };
        let tokens = self.grammars.tokens.get_or_try_init(|| self.work(read)).await?;
        self.grammars.compile(tokens, grammar, lease).await
    }

    /// Runs tokenizer work on a validation worker.
    pub(crate) async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ModelInfo) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let model = Arc::clone(&self.model);
        self.workers.run(move || work(&model)).await
    }

    /// Runs tokenizer work that encodes this many bytes. Long texts take turns, which bounds their
    /// memory and leaves the other workers to short ones. A tiny one passes all that wait.
    pub(crate) async fn work_on<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&ModelInfo) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = match bytes {
            ..=TINY_BYTES => None,
            _ if bytes <= SHORT_BYTES => Some(acquire(&self.short_texts, 1).await),
            _ => Some(acquire(&self.long_text, 1).await),
        };
        self.work(move |model| {
            let _turn = turn;
            work(model)
        })
        .await
    }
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
