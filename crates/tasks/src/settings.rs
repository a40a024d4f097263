//! What the operator chooses at start-up.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use engine::{Limits, Model, ModelSpec, Purpose, Watermark};
use serde_json::Value;
use store::{ChatTemplate, Repository};

use crate::adapters::AdapterSettings;
use crate::budget::Budget;
use crate::helper::Caps;
use crate::input::LongInput;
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
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            task: None,
            compat: Compat::Auto,
            tgi_variables: false,
            has_handler: false,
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
            Compat::Toolkit => (Dialect::Toolkit, "--compat says so"),
            Compat::Tgi => (Dialect::Tgi, "--compat says so"),
            _ if self.has_handler => (Dialect::Toolkit, "there is a Python handler"),
            _ if model.is_encoder_task() => (Dialect::Toolkit, "the model generates no text"),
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

    /// The head that the task needs, if the engine has that task. TGI ignores a task, so in its
    /// dialect a model that generates goes on doing so.
    pub fn purpose(&self, config: &Value) -> Option<Purpose> {
        let task = Task::named(self.task.as_deref()?, config).ok()?;
        let generates =
            |model: &Model| !model.is_encoder_task() && self.dialect(model).0 == Dialect::Tgi;
        (!engine::describe(config).is_ok_and(|model| generates(&model))).then(|| task.purpose())
    }

    /// The most memory that helpers take beside this model.
    pub fn helper_bytes(&self, repository: &Repository) -> impl Fn(ModelSpec, &Limits) -> usize {
        let has_work = self.grammar || ChatTemplate::exists(repository);
        move |spec, limits| {
            let caps = Caps { has_quick: limits.has_quick_helper, ..self.helper_caps };
            let vocabulary = self.grammar.then(|| spec.program.vocabulary());
            let is_used = has_work && !spec.is_encoder_task;
            let own = if is_used { caps.planned_bytes(vocabulary) } else { 0 };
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
}

impl FromStr for Compat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "toolkit" => Ok(Self::Toolkit),
            "tgi" => Ok(Self::Tgi),
            _ => Err(format!("`{name}` is not one of auto, toolkit and tgi")),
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
