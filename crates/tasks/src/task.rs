//! The tasks, and how one is chosen.

use std::fmt;

use engine::{Model, Purpose};
use serde_json::Value;

use crate::error::StartError;

/// The toolkit's pipelines. It displays as its name in `HF_TASK`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    TextGeneration,
    Text2Text,
    Summarization,
    /// With its full name, such as `translation_en_to_de`.
    Translation(String),
    Conversational,
    Transcription,
    Encoder(EncoderTask),
}

/// A task that generates nothing: the model gives logits or hidden states for its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EncoderTask {
    Classify,
    Entities,
    Questions,
    FillMask,
    Features,
    ZeroShot,
    Embed,
    Similarity,
    Rank,
    Sparse,
    ClassifyImage,
    ImageFeatures,
    ZeroShotImage,
}

/// A task's first name is its own, and a purpose's first task is the one that is inferred.
const NAMES: [(&str, Task); 20] = [
    ("text-generation", Task::TextGeneration),
    ("text2text-generation", Task::Text2Text),
    ("summarization", Task::Summarization),
    ("conversational", Task::Conversational),
    ("text-classification", Task::Encoder(EncoderTask::Classify)),
    ("token-classification", Task::Encoder(EncoderTask::Entities)),
    ("question-answering", Task::Encoder(EncoderTask::Questions)),
    ("fill-mask", Task::Encoder(EncoderTask::FillMask)),
    ("feature-extraction", Task::Encoder(EncoderTask::Features)),
    ("zero-shot-classification", Task::Encoder(EncoderTask::ZeroShot)),
    ("sentence-embeddings", Task::Encoder(EncoderTask::Embed)),
    ("sentence-similarity", Task::Encoder(EncoderTask::Similarity)),
    ("sentence-ranking", Task::Encoder(EncoderTask::Rank)),
    ("sparse-embeddings", Task::Encoder(EncoderTask::Sparse)),
    ("image-classification", Task::Encoder(EncoderTask::ClassifyImage)),
    ("image-feature-extraction", Task::Encoder(EncoderTask::ImageFeatures)),
    ("zero-shot-image-classification", Task::Encoder(EncoderTask::ZeroShotImage)),
    ("automatic-speech-recognition", Task::Transcription),
    ("sentiment-analysis", Task::Encoder(EncoderTask::Classify)),
    ("ner", Task::Encoder(EncoderTask::Entities)),
];

impl Task {
    /// Each task once, but for translation, whose name holds its languages.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.into_iter().filter(|(name, task)| task.to_string() == *name).map(|known| known.1)
    }

    pub fn named(name: &str, config: &Value) -> Result<Self, StartError> {
        let presets = config["task_specific_params"].as_object().into_iter().flatten();
        let mut pairs = presets.map(|(name, _)| name).filter(|n| n.starts_with("translation"));
        let known = NAMES.into_iter().find(|known| known.0 == name);
        match (known, &name.split('_').collect::<Vec<_>>()[..]) {
            (Some((_, task)), _) => Ok(task),
            (_, ["translation"]) => Ok(Self::Translation(pairs.next().map_or(name, |n| n).into())),
            (_, ["translation", _, "to", _]) => Ok(Self::Translation(name.into())),
            _ => Err(StartError::Setting(format!(
                "the task `{name}` is not served; set --task (HF_TASK) to translation, \
                 translation_XX_to_YY, {}",
                NAMES.map(|known| known.0).join(", ")
            ))),
        }
    }

    /// The toolkit's choice, which for a model that generates is the one that suits its layout.
    pub(crate) fn infer(config: &Value, model: &Model) -> Result<Self, StartError> {
        let architecture = config["architectures"][0].as_str().unwrap_or_default();
        if architecture.ends_with("ForMultipleChoice") {
            return Err(StartError::Model(format!(
                "there is no task for the architecture {architecture}; set --task (HF_TASK) to \
                 feature-extraction, or write a handler"
            )));
        }
        let usual =
            NAMES.into_iter().map(|known| known.1).find(|task| task.purpose() == model.purpose);
        let is_text2text = model.is_encoder_decoder() && model.takes_prompts();
        Ok(usual.filter(|_| !is_text2text).unwrap_or(Self::Text2Text))
    }

    /// The head that the task needs.
    pub fn purpose(&self) -> Purpose {
        match self {
            Self::Encoder(task) => task.purpose(),
            Self::Transcription => Purpose::Transcription,
            _ => Purpose::Generation,
        }
    }

    /// Whether a model with this head can do it. CLIP and SigLIP give nothing for each token.
    pub fn suits(&self, purpose: Purpose) -> bool {
        let wants_tokens = *self == Self::Encoder(EncoderTask::Features);
        purpose.serves(self.purpose()) && !(wants_tokens && purpose == Purpose::Contrastive)
    }

    /// Whether an input is a text and its answer another.
    pub fn is_text_to_text(&self) -> bool {
        !matches!(self, Self::Encoder(_) | Self::Conversational | Self::Transcription)
    }

    /// Whether an input is an image or a recording.
    pub fn takes_files(&self) -> bool {
        use Purpose::{Contrastive, ImageFeatures, Images, Transcription};
        matches!(self.purpose(), Images | ImageFeatures | Contrastive | Transcription)
    }

    /// Whether an input usually has several named parts.
    pub fn takes_objects(&self) -> bool {
        use EncoderTask::{Questions, Rank, Similarity};
        matches!(self, Self::Conversational | Self::Encoder(Questions | Rank | Similarity))
    }

    pub fn embeds(&self) -> bool {
        matches!(self.purpose(), Purpose::Features | Purpose::Contrastive)
    }

    pub fn answers_questions(&self) -> bool {
        *self == Self::Encoder(EncoderTask::Questions)
    }

    /// Whether the results of an input's pieces can be put together.
    pub(crate) fn can_chunk(&self) -> bool {
        matches!(self, Self::Summarization | Self::Translation(_))
    }
}

impl EncoderTask {
    fn purpose(self) -> Purpose {
        match self {
            Self::Classify | Self::ZeroShot => Purpose::Sequences,
            Self::Rank => Purpose::Verdicts,
            Self::Entities => Purpose::Tokens,
            Self::Questions => Purpose::Spans,
            Self::FillMask => Purpose::Masks,
            Self::Features | Self::Embed | Self::Similarity => Purpose::Features,
            Self::Sparse => Purpose::Sparse,
            Self::ClassifyImage => Purpose::Images,
            Self::ImageFeatures => Purpose::ImageFeatures,
            Self::ZeroShotImage => Purpose::Contrastive,
        }
    }

    /// An example of a body that the task takes.
    pub fn body(self) -> &'static str {
        match self {
            Self::Questions => r#"{"inputs": {"question": "TEXT", "context": "TEXT"}}"#,
            Self::ZeroShot => {
                r#"{"inputs": "TEXT", "parameters": {"candidate_labels": ["A", "B"]}}"#
            }
            Self::Similarity => r#"{"inputs": {"source_sentence": "TEXT", "sentences": ["TEXT"]}}"#,
            Self::Rank => r#"{"inputs": {"query": "TEXT", "texts": ["TEXT"]}}"#,
            Self::ClassifyImage | Self::ImageFeatures => r#"{"inputs": "BASE64"}"#,
            Self::ZeroShotImage => {
                r#"{"inputs": "BASE64", "parameters": {"candidate_labels": ["A", "B"]}}"#
            }
            _ => r#"{"inputs": "TEXT"}"#,
        }
    }

    pub fn example(self) -> String {
        format!("Send {}.", self.body())
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Translation(name) => name,
            _ => NAMES.iter().find(|known| known.1 == *self).map_or("", |known| known.0),
        })
    }
}
