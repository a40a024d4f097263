//! What a parent tells its child to load.

use std::time::Duration;

use models::{Purpose, Slots};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use store::Checkpoint;

use crate::device::LoadPlan;
use crate::{Blueprint, Device, Error, Facts, Tensors};

/// The model to load and the parent's plan for it, down to each offset. The child plans nothing, so
/// it cannot differ, whatever has become of the machine's free memory or of `config.json` since.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadRequest {
    /// The text of `config.json`, since postcard cannot decode a JSON value.
    config: String,
    purpose: Purpose,
    facts: Facts,
    slots: Option<Slots>,
    checkpoint: Checkpoint,
    pub load_plan: LoadPlan,
    pub step_timeout: Duration,
    pub warm_up: bool,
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
    ) -> Self {
        let config = config.to_string();
        let load_plan = LoadPlan::new(blueprint);
        let purpose = blueprint.model.purpose;
        Self {
            config,
            purpose,
            facts: blueprint.facts.clone(),
            slots: blueprint.slots,
            checkpoint,
            load_plan,
            step_timeout,
            warm_up: false,
        }
    }

    /// Loads the model, and returns a back end for each replica.
    pub fn load(self) -> Result<Vec<Device>, Error> {
        let config = serde_json::from_str(&self.config).expect("it was written from a value");
        let model =
            models::describe_for(self.facts.saved(&config, self.slots), Some(self.purpose))?;
        self.load_plan.load_all(&model.program, &Tensors::open(&self.checkpoint, &model)?)
    }
}
