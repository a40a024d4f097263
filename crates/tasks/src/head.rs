//! What the files of a model for an encoder task say about its outputs.

use std::sync::Arc;

use engine::{Blueprint, Model, Purpose};
use store::{Major, PairFrame, Repository};

use crate::error::StartError;
use crate::labels::Labels;
use crate::sentence_settings::SentenceSettings;
use crate::sentence_transformers::Modules;
use crate::settings::Settings;
use crate::task::{EncoderTask, Task};
use crate::text::WindowedTokenizer;
use crate::vision::Vision;

pub struct Head {
    pub major: Major,
    /// `None` if the model lacks its classifier, which each of its adapters brings.
    pub labels: Option<Arc<Labels>>,
    pub pair: PairFrame,
    /// The token before the decoder's input, if the model is an encoder-decoder.
    pub decoder_start: Option<u32>,
    /// sentence-transformers' modules, or why the model gives no embeddings.
    pub modules: Result<Modules, String>,
    pub summary_row: SummaryRow,
    pub vision: Option<Vision>,
}

/// The token whose logits stand for a whole input.
#[derive(Clone, Copy)]
pub enum SummaryRow {
    First,
    /// An encoder-decoder's last end token.
    LastOf(Option<u32>),
    /// A decoder's last token that is not the one for padding.
    LastBut(Option<u32>),
}

impl SummaryRow {
    pub fn of(self, ids: &[u32]) -> usize {
        let row = match self {
            Self::First => None,
            Self::LastOf(end) => ids.iter().rposition(|&id| Some(id) == end),
            Self::LastBut(padding) => ids.iter().rposition(|&id| Some(id) != padding),
        };
        row.unwrap_or(0)
    }
}

impl Head {
    pub fn new(
        repository: &Repository,
        blueprint: &Blueprint,
        task: &Task,
        text: &WindowedTokenizer,
        base_labels: Option<usize>,
        settings: &Settings,
    ) -> Result<Self, StartError> {
        let (model, config) = (&blueprint.model, repository.config());
        let width = base_labels.unwrap_or(model.program.outputs());
        let labels = if model.purpose.has_labels() { width } else { 0 };
        let load = |task| {
            let modules = Modules::read(repository, model, task, width, &settings.sentences)?;
            modules.with_tokenizer(repository, text, &blueprint.plan.limits, settings.helper_caps)
        };
        let modules = match *task {
            _ if model.purpose == Purpose::Contrastive => {
                Ok(Modules::of_towers(width, &settings.sentences)?)
            }
            Task::Encoder(task) if uses_modules(task) => Ok(load(task)?),
            // For /rerank.
            _ if model.purpose == Purpose::Sequences => {
                Ok(Modules::bare(width, &SentenceSettings::default()))
            }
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
        let token =
            |key| config[key].as_u64().or(config["text_config"][key].as_u64())?.try_into().ok();
        let start = token("decoder_start_token_id");
        let summary_row = match model {
            _ if model.is_encoder_decoder() => SummaryRow::LastOf(text.eos_token_id()),
            Model { is_decoder: true, .. } => {
                let usual =
                    model.token_defaults.iter().find(|it| it.0 == "pad_token_id").map(|it| it.1);
                SummaryRow::LastBut(
                    token("pad_token_id")
                        .or(usual.filter(|_| config.get("pad_token_id").is_none())),
                )
            }
            _ => SummaryRow::First,
        };
        Ok(Self {
            major: repository.saved_by(),
            labels: (width > 0).then(|| Arc::new(Labels::new(config.clone(), labels))),
            pair: text.pair_frame()?,
            decoder_start: start.or(text.eos_token_id()).filter(|_| model.is_encoder_decoder()),
            modules,
            summary_row,
            vision: Vision::read(repository, model)?,
        })
    }
}

/// What a model for an encoder task asks for beyond `config.json`, and only transformers has. Any mistake
/// in those files is left for the start to report.
pub fn lack(
    repository: &Repository,
    model: &Model,
    task: &Task,
    settings: &Settings,
) -> Option<String> {
    let Task::Encoder(task) = *task else { return None };
    if model.media.is_some() {
        let has_modules = uses_modules(task) && repository.has("modules.json").unwrap_or(false);
        return has_modules
            .then(|| "the engine follows modules.json only for models of texts".into());
    }
    let read =
        || Modules::read(repository, model, task, model.program.outputs(), &settings.sentences);
    match uses_modules(task).then(read) {
        Some(Err(StartError::Lacking(why))) => Some(why),
        _ => None,
    }
}

/// Whether sentence-transformers is the reference for a task, and not a pipeline.
pub fn uses_modules(task: EncoderTask) -> bool {
    matches!(
        task,
        EncoderTask::Embed | EncoderTask::Similarity | EncoderTask::Rank | EncoderTask::Sparse
    )
}

pub fn no_embeddings(task: &Task) -> String {
    format!(
        "a model that is served for {task} gives no embeddings; set --task (HF_TASK) to \
         sentence-embeddings"
    )
}
