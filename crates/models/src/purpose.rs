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
}

/// The endings of transformers' class names, and the head that each stands for.
const HEADS: [(&str, Purpose); 5] = [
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
        HEADS.iter().find(|head| head.1 == self).map(|head| head.0)
    }

    pub fn has_labels(self) -> bool {
        matches!(self, Self::Sequences | Self::Tokens)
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
        let usual = if generates { Self::Generation } else { Self::Features };
        let purpose = wanted.or(saved).unwrap_or(usual);
        let other_class =
            || config.lacking("architectures", one_of(family.architectures.iter().copied()));
        match purpose {
            Self::Generation if !generates => {
                Err(config
                    .refuse("model_type", "one that generates text, to suit the task (HF_TASK)"))
            }
            Self::Generation if classes.is_empty() => Ok(purpose),
            Self::Generation if classes.iter().any(|it| family.generates_as(it)) => Ok(purpose),
            Self::Generation => Err(other_class()),
            _ if !family.encoder_tasks.contains(&purpose) && wanted.is_none() => Err(other_class()),
            _ if !family.encoder_tasks.contains(&purpose) => {
                Err(config.lacking("model_type", "an encoder such as bert, for this task"))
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
