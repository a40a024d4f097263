//! What a model is run for, which decides its head.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::config::{Config, one_of};
use crate::families::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Logits of the next token.
    Generation,
    /// Feature extraction: the last hidden states, with no head.
    Features,
    /// Sequence classification: a logit for each label, from the one token that stands for its
    /// sequence.
    Sequences,
    /// Token classification: a logit for each label, from each token.
    Tokens,
    /// Question answering: two logits from each token, that an answer starts there, and that it
    /// ends there.
    Spans,
    /// Fill-mask: the logits of the token that a mask hides.
    Masks,
    /// SPLADE: those logits from every token.
    Sparse,
    /// A decoder as a ranker: the logits of the tokens for yes and no, after a prompt.
    Verdicts,
    /// Image classification: a logit for each label, from an image's first row.
    Images,
    /// The last hidden states of an image's rows.
    ImageFeatures,
    /// Embeddings of texts and of images, which can be compared.
    Contrastive,
    /// Logits of the next token of what a recording says.
    Transcription,
}

/// The endings of transformers' class names, and the head that each stands for.
const HEADS: [(&str, Purpose); 7] = [
    // Its head tells replaced tokens from the others, which no pipeline has a use for.
    ("ElectraForPreTraining", Purpose::Features),
    ("ForImageClassification", Purpose::Images),
    ("ForSequenceClassification", Purpose::Sequences),
    ("ForTokenClassification", Purpose::Tokens),
    ("ForQuestionAnswering", Purpose::Spans),
    ("ForMaskedLM", Purpose::Masks),
    ("ForPreTraining", Purpose::Masks),
];

impl Purpose {
    /// The purpose that a class's name shows, if it has the head of an encoder task.
    fn of_class(name: &str) -> Option<Self> {
        HEADS.iter().find(|(ending, _)| name.ends_with(ending)).map(|&(_, purpose)| purpose)
    }

    /// How the names of the classes that have this head end.
    pub fn class_ending(self) -> Option<&'static str> {
        HEADS[1..].iter().find(|head| head.1 == self).map(|head| head.0)
    }

    pub fn has_labels(self) -> bool {
        matches!(self, Self::Sequences | Self::Tokens | Self::Images)
    }

    /// Whether a model with this head can do a task that asks for `wanted`.
    pub fn serves(self, wanted: Self) -> bool {
        self == wanted
            || matches!(
                (self, wanted),
                (Self::Sequences, Self::Verdicts)
                    | (Self::Contrastive, Self::Features | Self::ImageFeatures)
            )
    }

    /// Whether the head is a few small layers, which an adapter may bring with it.
    pub fn has_classifier(self) -> bool {
        self.has_labels() || self == Self::Spans
    }

    /// The purpose that is `wanted`, or else that of the class that the checkpoint was saved from.
    ///
    /// transformers loads whatever head a task needs, whichever class is named. So only the tensors
    /// can show that a head is missing.
    pub(crate) fn choose(
        config: &Config,
        family: &Family,
        wanted: Option<Self>,
    ) -> Result<Self, Error> {
        let classes = config.texts("architectures")?;
        let generates = !family.architectures.is_empty();
        let saved = classes.first().copied().and_then(Self::of_class);
        let is_causal = classes.iter().any(|it| family.generates_as(it));
        // Such as `Qwen3Model`, which was saved for its hidden states.
        let is_bare =
            family.is_decoder() && !is_causal && classes.iter().any(|it| it.ends_with("Model"));
        let usual = if generates && !is_bare { Self::Generation } else { family.other_purposes[0] };
        let purpose = match wanted.or(saved).unwrap_or(usual) {
            Self::Verdicts if !(family.is_decoder() && is_causal) => Self::Sequences,
            wanted if usual == Self::Contrastive && usual.serves(wanted) => usual,
            wanted => wanted,
        };
        let other_class =
            || config.lacking("architectures", one_of(family.architectures.iter().copied()));
        match purpose {
            Self::Generation if !generates => {
                Err(config
                    .refuse("model_type", "one that generates text, to suit the task (HF_TASK)"))
            }
            Self::Generation if classes.is_empty() || is_causal => Ok(purpose),
            Self::Transcription if classes.iter().any(|it| it.ends_with("Classification")) => {
                Err(config.lacking("architectures", "WhisperForConditionalGeneration"))
            }
            Self::Generation => Err(other_class()),
            _ if !family.other_purposes.contains(&purpose) && wanted.is_none() => {
                Err(other_class())
            }
            _ if !family.other_purposes.contains(&purpose) => {
                Err(config.lacking("model_type", "one that has a head for this task"))
            }
            // The heads for sequence and token classification have the same tensors, so only the
            // class tells them apart.
            _ if purpose.has_labels()
                && saved.is_some_and(|it| it.has_labels() && it != purpose) =>
            {
                let ending = purpose.class_ending().unwrap_or_default();
                let expected = format!("a class that ends in {ending}, to suit the task (HF_TASK)");
                Err(config.refuse("architectures", expected))
            }
            _ => Ok(purpose),
        }
    }
}
