//! What the files of a model for an encoder task say about its outputs.

use std::sync::Arc;

use engine::{Blueprint, Model, Purpose};
use store::{Major, PairFrame, Repository};

use crate::error::StartError;
use crate::labels::Labels;
use crate::sentence_transformers::Modules;
use crate::task::{EncoderTask, Task};
use crate::text::WindowedTokenizer;

pub struct Head {
    pub major: Major,
    /// `None` if the model lacks its classifier, which each of its adapters brings.
    pub labels: Option<Arc<Labels>>,
    pub pair: PairFrame,
    /// The token before the decoder's input, if the model is an encoder-decoder.
    pub decoder_start: Option<u32>,
    /// sentence-transformers' modules, or why the model gives no embeddings.
    pub modules: Result<Modules, String>,
}

impl Head {
    pub fn new(
        repository: &Repository,
        blueprint: &Blueprint,
        task: &Task,
        text: &WindowedTokenizer,
        base_labels: Option<usize>,
    ) -> Result<Self, StartError> {
        let (model, config) = (&blueprint.model, repository.config());
        let width = base_labels.unwrap_or(model.program.outputs());
        let labels = if model.purpose.has_labels() { width } else { 0 };
        let load = |task| {
            let modules = Modules::read(repository, task, width)?;
            modules.with_tokenizer(repository, text, &blueprint.plan.limits)
        };
        let modules = match *task {
            Task::Encoder(task) if uses_modules(task) => Ok(load(task)?),
            // Only /v1/embeddings needs them then.
            Task::Encoder(task @ EncoderTask::Features) => load(task)
                .map_err(|error| error.to_string())
                .inspect_err(|why| tracing::warn!("/v1/embeddings will refuse every text: {why}")),
            _ => Err(no_embeddings(task)),
        };
        if model.purpose == Purpose::Masks && text.named("mask_token").is_none() {
            return Err(StartError::Model(
                "fill-mask needs a `mask_token`; add it to tokenizer_config.json".into(),
            ));
        }
        let start = config["decoder_start_token_id"].as_u64().and_then(|id| id.try_into().ok());
        Ok(Self {
            major: repository.saved_by(),
            labels: (width > 0).then(|| Arc::new(Labels::new(config.clone(), labels))),
            pair: text.pair_frame()?,
            decoder_start: start.or(text.eos_token_id()).filter(|_| model.is_encoder_decoder()),
            modules,
        })
    }
}

/// What a model for an encoder task asks for beyond `config.json`, and only transformers has. Any mistake
/// in those files is left for the start to report.
pub fn lack(repository: &Repository, model: &Model, task: &Task) -> Option<String> {
    let Task::Encoder(task) = *task else { return None };
    match uses_modules(task).then(|| Modules::read(repository, task, model.program.outputs())) {
        Some(Err(StartError::Lacking(why))) => Some(why),
        _ => None,
    }
}

/// Whether sentence-transformers is the reference for a task, and not a pipeline.
pub fn uses_modules(task: EncoderTask) -> bool {
    matches!(task, EncoderTask::Embed | EncoderTask::Similarity | EncoderTask::Rank)
}

pub fn no_embeddings(task: &Task) -> String {
    format!(
        "a model that is served for {task} gives no embeddings; set --task (HF_TASK) to \
         sentence-embeddings"
    )
}
