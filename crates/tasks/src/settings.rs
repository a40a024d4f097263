//! What the operator chooses at start-up.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use engine::{Limits, Model, ModelSpec, Purpose, Watermark};
use store::{ChatTemplate, Repository};

use crate::adapters::AdapterSettings;
use crate::budget::Budget;
use crate::decoders::FileSettings;
use crate::helper::Caps;
use crate::input::LongInput;
use crate::sentence_settings::{Pool, SentenceSettings, saved_task};
use crate::task::Task;
use crate::text;

#[derive(Clone, Debug)]
pub struct Settings {
    /// `--task`. `None` infers it from the model.
    pub task: Option<String>,
    pub compat: Compat,
    /// Whether `SM_NUM_GPUS` or `HF_MODEL_QUANTIZE` is set, which only TGI's users do.
    pub tgi_variables: bool,
    /// Whether requests come through a Python handler, which only the toolkit runs.
    pub has_handler: bool,
    /// Whether a model that sentence-transformers saved does that library's task, unless one is named.
    pub prefers_saved_task: bool,
    /// For requests that do not say.
    pub long_input: LongInput,
    pub max_best_of: usize,
    pub max_stop_sequences: Option<usize>,
    pub max_top_n_tokens: Option<usize>,
    /// For requests that ask for one.
    pub watermark: Watermark,
    /// Whether requests may carry a grammar.
    pub grammar: bool,
    pub helper_caps: Caps,
    /// The memory of helpers that run beside the model's own, as one that decodes a job's input.
    pub other_helper_bytes: usize,
    /// Threads that tokenize at once.
    pub validation_workers: usize,
    /// The longest list of inputs in one request.
    pub max_inputs: usize,
    /// The largest answer to a list of inputs.
    pub max_answer_bytes: usize,
    /// What requests hold, where several models share it.
    pub budget: Option<Arc<Budget>>,
    pub adapters: AdapterSettings,
    pub sentences: SentenceSettings,
    pub files: FileSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            task: None,
            compat: Compat::Auto,
            tgi_variables: false,
            has_handler: false,
            prefers_saved_task: false,
            long_input: LongInput::Auto,
            max_best_of: 2,
            max_stop_sequences: None,
            max_top_n_tokens: None,
            watermark: Watermark { gamma: 0.5, delta: 2.0 },
            grammar: true,
            helper_caps: Caps::default(),
            other_helper_bytes: 0,
            validation_workers: 2,
            max_inputs: 16_384,
            max_answer_bytes: 16 << 20,
            budget: None,
            adapters: AdapterSettings::default(),
            sentences: SentenceSettings::default(),
            files: FileSettings::default(),
        }
    }
}

impl Settings {
    /// OpenAI's own limit is TGI's, but its clients are written for vLLM too, which has none.
    pub fn most_stops(&self, openai: bool) -> usize {
        self.max_stop_sequences.unwrap_or(if openai { 32 } else { 4 })
    }

    pub fn most_top_tokens(&self, openai: bool) -> usize {
        self.max_top_n_tokens.unwrap_or(if openai { 20 } else { 5 })
    }

    /// The dialect of `/invocations`, and the reason as a clause to follow "because".
    pub fn dialect(&self, model: &Model) -> (Dialect, &'static str) {
        match self.compat {
            Compat::Toolkit | Compat::Tei => (Dialect::Toolkit, "--compat says so"),
            Compat::Tgi => (Dialect::Tgi, "--compat says so"),
            _ if self.has_handler => (Dialect::Toolkit, "there is a Python handler"),
            _ if model.is_encoder_task() => (Dialect::Toolkit, "the model generates no text"),
            _ if !model.takes_prompts() => (Dialect::Toolkit, "the model takes recordings"),
            _ if self.tgi_variables => (Dialect::Tgi, "SM_NUM_GPUS or HF_MODEL_QUANTIZE is set"),
            _ if self.task.is_some() => (Dialect::Toolkit, "a task is given"),
            _ if model.is_encoder_decoder() => {
                (Dialect::Toolkit, "the model is an encoder-decoder")
            }
            _ => (Dialect::Tgi, "the model is decoder-only and no task is given"),
        }
    }

    /// Whether a parameter that cannot be obeyed is ignored, as TGI would, instead of refused.
    /// A guess at the dialect is no reason to: the caller may mean what transformers means.
    pub fn ignores_as_tgi(&self) -> bool {
        self.compat == Compat::Tgi
    }

    /// The task that is named, or that the settings or the files imply where the toolkit would infer
    /// another from `config.json`.
    pub(crate) fn task_name(&self, repository: &Repository) -> Option<&str> {
        if self.task.is_some() {
            return self.task.as_deref();
        }
        let model = engine::describe(repository.config()).ok().filter(|it| it.media.is_none());
        let is_tei = self.compat == Compat::Tei;
        let is_preferred = self.prefers_saved_task && !self.has_handler;
        match (self.sentences.pooling, model) {
            (Some(Pool::Splade), _) => Some("sparse-embeddings"),
            (_, Some(model)) if model.purpose == Purpose::Sequences && is_tei => {
                (model.program.outputs() == 1).then_some("sentence-ranking")
            }
            (_, Some(model))
                if is_tei
                    || (model.is_decoder || is_preferred && !model.takes_prompts())
                        && !model.purpose.has_classifier() =>
            {
                saved_task(repository).or(is_tei.then_some("sentence-embeddings"))
            }
            _ => None,
        }
    }

    /// The head that the task needs, if the engine has that task. TGI ignores a task, so in its
    /// dialect a model that generates goes on doing so.
    pub fn purpose(&self, repository: &Repository) -> Option<Purpose> {
        let config = repository.config();
        let task = Task::named(self.task_name(repository)?, config).ok()?;
        let is_tgi = self.compat == Compat::Tgi
            || self.compat == Compat::Auto && self.tgi_variables && !self.has_handler;
        let is_ignored =
            is_tgi && engine::describe(config).is_ok_and(|model| model.takes_prompts());
        (!is_ignored).then(|| task.purpose())
    }

    /// The most memory that helpers take beside this model.
    pub fn helper_bytes(&self, repository: &Repository) -> impl Fn(ModelSpec, &Limits) -> usize {
        let has_template = ChatTemplate::exists(repository);
        let media = engine::describe(repository.config()).ok().and_then(|model| model.media);
        move |spec, limits| {
            let caps = Caps { has_quick: limits.has_quick_helper, ..self.helper_caps };
            let vocabulary =
                (self.grammar && !spec.is_encoder_task).then(|| spec.program.vocabulary());
            let own = match media {
                Some(media) => self.files.planned_bytes(media, self.validation_workers),
                None if has_template || vocabulary.is_some() => caps.planned_bytes(vocabulary),
                None => 0,
            };
            own.saturating_add(self.other_helper_bytes)
        }
    }

    /// The most memory that tokenizing takes at once, to be set aside from `limits.edge_bytes`.
    pub fn tokenizing_bytes(&self, limits: &Limits) -> usize {
        text::working_bytes(limits, self.validation_workers)
    }
}

/// `--compat`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compat {
    #[default]
    Auto,
    Toolkit,
    Tgi,
    Tei,
}

impl FromStr for Compat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "toolkit" => Ok(Self::Toolkit),
            "tgi" => Ok(Self::Tgi),
            "tei" => Ok(Self::Tei),
            _ => Err(format!("`{name}` is not one of auto, toolkit, tgi and tei")),
        }
    }
}

/// Whose defaults and shapes a request gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The model's and the task's generation defaults apply, and only `do_sample` samples.
    Toolkit,
    /// They do not; the default length is all the room left, and any sampling option samples.
    Tgi,
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Toolkit => "toolkit",
            Self::Tgi => "tgi",
        })
    }
}
