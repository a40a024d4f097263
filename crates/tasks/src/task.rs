//! The generation tasks, and how one is chosen.

use std::fmt;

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
}

/// Endings of `architectures[0]` from which the toolkit infers a task that generates nothing.
const OTHER_HEADS: [&str; 5] = [
    "ForQuestionAnswering",
    "ForTokenClassification",
    "ForSequenceClassification",
    "ForMultipleChoice",
    "ForMaskedLM",
];

impl Task {
    pub(crate) fn named(name: &str, config: &Value) -> Result<Self, StartError> {
        let presets = config["task_specific_params"].as_object().into_iter().flatten();
        let mut pairs = presets.map(|(name, _)| name).filter(|n| n.starts_with("translation"));
        match name.split('_').collect::<Vec<_>>()[..] {
            ["text-generation"] => Ok(Self::TextGeneration),
            ["text2text-generation"] => Ok(Self::Text2Text),
            ["summarization"] => Ok(Self::Summarization),
            ["translation"] => Ok(Self::Translation(pairs.next().map_or(name, |n| n).into())),
            ["translation", _, "to", _] => Ok(Self::Translation(name.into())),
            _ => Err(StartError::Setting(format!(
                "the task `{name}` is not served; set --task (HF_TASK) to text-generation, \
                 text2text-generation, summarization, translation or translation_XX_to_YY"
            ))),
        }
    }

    /// Where the toolkit infers a generation task, it is the one that suits the model's layout.
    pub(crate) fn infer(config: &Value, encoder_decoder: bool) -> Result<Self, StartError> {
        let architecture = config["architectures"][0].as_str().unwrap_or_default();
        if OTHER_HEADS.iter().any(|head| architecture.ends_with(head)) {
            return Err(StartError::Model(format!(
                "the architecture {architecture} does not generate text, and only generation \
                 tasks are served"
            )));
        }
        Ok(if encoder_decoder { Self::Text2Text } else { Self::TextGeneration })
    }

    /// Whether the results of an input's pieces can be put together.
    pub(crate) fn can_chunk(&self) -> bool {
        matches!(self, Self::Summarization | Self::Translation(_))
    }

    /// The keys of the toolkit's results: for text, and for token ids.
    pub(crate) fn keys(&self) -> (&'static str, &'static str) {
        match self {
            Self::TextGeneration | Self::Text2Text => ("generated_text", "generated_token_ids"),
            Self::Summarization => ("summary_text", "summary_token_ids"),
            Self::Translation(_) => ("translation_text", "translation_token_ids"),
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TextGeneration => "text-generation",
            Self::Text2Text => "text2text-generation",
            Self::Summarization => "summarization",
            Self::Translation(name) => name,
        })
    }
}
