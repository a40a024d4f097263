//! The tasks that generate nothing. Each lays its texts out as tokens, has the engine read them,
//! and turns the numbers that come back into the answer that transformers' pipeline gives.

mod arguments;
mod classes;
mod entities;
mod features;
mod hypotheses;
mod masks;
mod modules;
mod numbers;
mod pass;
mod questions;
mod sentences;
mod tokens;

use std::mem::take;
use std::sync::Arc;

use engine::{Blueprint, Model, Purpose};
use serde_json::{Map, Value, json};
use store::{Major, PairFrame, Repository};
use tokio::sync::Semaphore;

use self::arguments::Arguments;
use self::modules::Modules;
use self::pass::Pass;
pub use self::sentences::Embeddings;
use crate::answer::Answer;
use crate::budget::Lease;
use crate::error::{Error, StartError};
use crate::request::Notices;
use crate::service::Service;
use crate::task::{Reading, Task};
use crate::text::Text;
use engine::client::Priority;

/// What the model's files say about its numbers.
pub struct Reader {
    config: Value,
    major: Major,
    /// As `id2label` has them, which may be numbers.
    labels: Vec<Value>,
    pair: PairFrame,
    /// The token before the decoder's input, if the model is an encoder-decoder.
    decoder_start: Option<u32>,
    /// Or why the model gives no embeddings.
    modules: Result<Modules, String>,
    /// Bytes of numbers that are on their way from the engine.
    room: Arc<Semaphore>,
}

impl Reader {
    pub fn new(
        repository: &Repository,
        blueprint: &Blueprint,
        task: &Task,
        text: &Text,
    ) -> Result<Self, StartError> {
        let (model, config) = (&blueprint.model, repository.config());
        let width = model.program.outputs();
        let label = |id: usize| {
            let named = config["id2label"].get(id.to_string());
            named.cloned().unwrap_or_else(|| format!("LABEL_{id}").into())
        };
        let load = |task| {
            let modules = Modules::read(repository, task, width)?;
            modules.with_tokenizer(repository, text, &blueprint.plan.limits)
        };
        let modules = match *task {
            Task::Reading(task) if uses_modules(task) => Ok(load(task)?),
            // Only /v1/embeddings needs them then.
            Task::Reading(task @ Reading::Features) => load(task)
                .map_err(|error| error.to_string())
                .inspect_err(|why| tracing::warn!("/v1/embeddings will refuse every text: {why}")),
            _ => Err(no_embeddings(task)),
        };
        if model.purpose == Purpose::Masks && text.tokenizer().named("mask_token").is_none() {
            return Err(StartError::Model(
                "fill-mask needs a `mask_token`; add it to tokenizer_config.json".into(),
            ));
        }
        let start = config["decoder_start_token_id"].as_u64().and_then(|id| id.try_into().ok());
        Ok(Self {
            config: config.clone(),
            major: repository.saved_by(),
            labels: (0..if model.purpose.has_labels() { width } else { 0 }).map(label).collect(),
            pair: text.tokenizer().pair_frame()?,
            decoder_start: start.or(text.end_token()).filter(|_| model.is_encoder_decoder()),
            modules,
            room: Arc::new(Semaphore::new(pass::ROOM_BYTES)),
        })
    }
}

/// What a model that reads asks for beyond `config.json`, and only transformers has. Any mistake
/// in those files is left for the start to report.
pub fn lack(repository: &Repository, model: &Model, task: &Task) -> Option<String> {
    let Task::Reading(task) = *task else { return None };
    match uses_modules(task).then(|| Modules::read(repository, task, model.program.outputs())) {
        Some(Err(StartError::Lacking(why))) => Some(why),
        _ => None,
    }
}

/// Whether sentence-transformers is the reference for a task, and not a pipeline.
fn uses_modules(task: Reading) -> bool {
    matches!(task, Reading::Embeddings | Reading::Similarity | Reading::Ranking)
}

fn no_embeddings(task: &Task) -> String {
    format!(
        "a model that is served for {task} gives no embeddings; set --task (HF_TASK) to \
         sentence-embeddings"
    )
}

/// A body for one of these tasks, which the task itself checks.
#[derive(Clone, Debug)]
pub struct Asked {
    task: Reading,
    inputs: Value,
    parameters: Map<String, Value>,
}

impl Asked {
    /// As in the toolkit, a body without `inputs` is itself the input.
    pub fn new(
        task: Reading,
        mut body: Map<String, Value>,
        notices: &mut Notices,
    ) -> Result<Self, Error> {
        let parameters = arguments::object("parameters", body.shift_remove("parameters"))?;
        body.shift_remove("options");
        if body.is_empty() {
            return Err(Error::invalid("`inputs` is missing").fix(task.example()));
        }
        let inputs = body.shift_remove("inputs").unwrap_or_else(|| take(&mut body).into());
        for name in body.keys() {
            notices.ignored(crate::json::shorten(name), "only `inputs` and `parameters` are read");
        }
        Task::Reading(task).flag_strays(&inputs, notices);
        Ok(Self { task, inputs, parameters })
    }
}

impl Service {
    /// The lease is for the answer's text.
    pub(crate) async fn read(
        &self,
        asked: Asked,
        notices: Notices,
        priority: Priority,
    ) -> Result<(Answer, Lease), Error> {
        let Asked { task, inputs, parameters } = asked;
        let pass = Pass::new(self, task, notices, priority)?;
        let arguments = Arguments::new(parameters);
        // Boxed, so that a request is not as large as the largest task.
        let json = match task {
            Reading::Classes => Box::pin(classes::answer(&pass, inputs, arguments)).await,
            Reading::Entities => Box::pin(entities::answer(&pass, inputs, arguments)).await,
            Reading::Questions => Box::pin(questions::answer(&pass, inputs, arguments)).await,
            Reading::Masks => Box::pin(masks::answer(&pass, inputs, arguments)).await,
            Reading::Features => Box::pin(features::answer(&pass, inputs, arguments)).await,
            Reading::Hypotheses => Box::pin(hypotheses::answer(&pass, inputs, arguments)).await,
            Reading::Embeddings => Box::pin(sentences::embeddings(&pass, inputs, arguments)).await,
            Reading::Similarity => Box::pin(sentences::similarity(&pass, inputs, arguments)).await,
            Reading::Ranking => Box::pin(sentences::ranking(&pass, inputs, arguments)).await,
        }?;
        let (usage, notices, mut lease) = pass.finish();
        lease.settle(json.len());
        Ok((Answer { json, usage, notices }, lease))
    }

    /// Tries the operator's parameters on a short input, since only a task that reads knows its own.
    pub async fn try_parameters(&self, given: &Map<String, Value>) -> Result<(), StartError> {
        let (&Task::Reading(task), false) = (self.task(), given.is_empty()) else { return Ok(()) };
        let (mut parameters, tokenizer) = (given.clone(), self.text().tokenizer());
        let inputs = match task {
            Reading::Questions => json!({"question": "a", "context": "a"}),
            Reading::Similarity => json!({"source_sentence": "a", "sentences": ["a"]}),
            Reading::Ranking => json!(["a", "a"]),
            Reading::Masks => {
                json!(tokenizer.named("mask_token").and_then(|id| tokenizer.id_to_token(id)))
            }
            _ => json!("a"),
        };
        if task == Reading::Hypotheses {
            // Each record of a job may bring its own.
            parameters.entry("candidate_labels").or_insert("a".into());
        }
        let asked = Asked { task, inputs, parameters };
        let tried = self.read(asked, Notices::default(), Priority::Interactive).await;
        tried.map(drop).map_err(|error| self.task().unsuited(&error))
    }

    /// Takes a short text through tokenizer and engine.
    pub(crate) async fn warm_up_reader(&self, task: Reading) -> Result<(), Error> {
        let pass = Pass::new(self, task, Notices::default(), Priority::Interactive)?;
        let laid = pass.lay_out("Hello".into(), None, tokens::Fit::Cut(usize::MAX)).await?;
        pass.summary(laid).await.map(drop)
    }
}
