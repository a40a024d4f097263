//! What a parent tells its child to load.

use std::time::Duration;

use ir::Program;
use models::{Purpose, Slots};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store::Checkpoint;

use crate::device::LoadPlan;
use crate::{Blueprint, Draft, Error, Facts, Pair, Tensors};

/// The model to load and the parent's plan for it, down to each offset. The child plans nothing, so
/// it cannot differ, whatever has become of the machine's free memory or of `config.json` since.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadRequest {
    model: SavedModel,
    draft: Option<SavedModel>,
    pub load_plan: LoadPlan,
    pub step_timeout: Duration,
    pub warm_up: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedModel {
    /// The text of `config.json`, since postcard cannot decode a JSON value.
    config: String,
    purpose: Purpose,
    facts: Facts,
    slots: Option<Slots>,
    checkpoint: Checkpoint,
}

/// The child's answer to a [`LoadRequest`]: it is ready, or why it is not.
pub type LoadResult = Result<(), LoadFailure>;

/// All of an [`Error`] that the parent needs.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadFailure {
    message: String,
    is_wrong_answer: bool,
}

impl From<Error> for LoadFailure {
    fn from(error: Error) -> Self {
        Self { message: error.to_string(), is_wrong_answer: matches!(error, Error::WrongAnswer(_)) }
    }
}

impl From<LoadFailure> for Error {
    fn from(LoadFailure { message, is_wrong_answer }: LoadFailure) -> Self {
        if is_wrong_answer { Self::WrongAnswer(message) } else { Self::Child(message) }
    }
}

impl LoadRequest {
    pub fn new(
        config: &Value,
        blueprint: &Blueprint,
        checkpoint: Checkpoint,
        step_timeout: Duration,
    ) -> Result<Self, store::Error> {
        let model = SavedModel {
            config: config.to_string(),
            purpose: blueprint.model.purpose,
            facts: blueprint.facts.clone(),
            slots: blueprint.slots,
            checkpoint,
        };
        let draft = blueprint.draft.as_deref().map(SavedModel::of_draft).transpose()?;
        Ok(Self { model, draft, load_plan: LoadPlan::new(blueprint), step_timeout, warm_up: false })
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = &Checkpoint> {
        [&self.model].into_iter().chain(&self.draft).map(|saved| &saved.checkpoint)
    }

    /// Loads the model, and returns a back end for each replica.
    pub fn load(self) -> Result<Vec<Pair>, Error> {
        let (program, tensors) = self.model.open()?;
        let draft = self.draft.as_ref().map(SavedModel::open).transpose()?;
        let draft = draft.as_ref().map(|(program, tensors)| (program, tensors as _));
        self.load_plan.load_all((&program, &tensors), draft)
    }
}

impl SavedModel {
    fn of_draft(Draft { repository, facts, model }: &Draft) -> Result<Self, store::Error> {
        Ok(Self {
            config: repository.config().to_string(),
            purpose: model.purpose,
            facts: facts.clone(),
            slots: None,
            checkpoint: repository.checkpoint()?,
        })
    }

    fn open(&self) -> Result<(Program, Tensors), Error> {
        let config = serde_json::from_str(&self.config).expect("it was written from a value");
        let model =
            models::describe_for(self.facts.saved(&config, self.slots), Some(self.purpose))?;
        let tensors = Tensors::open(&self.checkpoint, &model)?;
        Ok((model.program, tensors))
    }
}
