//! A checkpoint as a program's source of tensors.

use std::collections::HashSet;

use ir::{Program, ReadError, Tensor, TensorSource};
use models::Model;
use store::{Checkpoint, Repository, Weights};

/// Checks a checkpoint's headers against the model, and returns every fault that would stop it
/// loading or make it answer wrongly. Unused tensors are recorded in the repository's account.
pub fn audit(repository: &Repository, model: &Model) -> Vec<store::Error> {
    let opened = repository.checkpoint().and_then(|checkpoint| checkpoint.open());
    let weights = match opened.and_then(|weights| weights.refuse_adapter().map(|()| weights)) {
        Ok(weights) => weights,
        Err(fault) => return vec![fault],
    };
    repository.account().add_unused("the weights", model.unused_tensors(weights.names()));

    let program = &model.program;
    let present = program.optional_tensors().filter(|tensor| weights.contains(&tensor.names));
    let mut seen = HashSet::new();
    let faults: Vec<_> = (program.tensors().chain(present))
        .filter(|tensor| seen.insert(&tensor.names))
        .filter_map(|tensor| Some((tensor, weights.find(&tensor.names, &tensor.shape).err()?)))
        .collect();
    let is_of_head = |tensor: &Tensor| model.is_of_head(tensor) && !weights.contains(&tensor.names);
    match (model.purpose.class_ending(), faults.first()) {
        (Some(ending), Some((tensor, _))) if faults.iter().all(|fault| is_of_head(fault.0)) => {
            vec![store::Error::Model(format!(
                "{} has no tensor {}, and so lacks the head of a class that ends in {ending}; set \
                 --task (HF_TASK) to the task that it was trained for",
                repository.name(),
                tensor.names[0]
            ))]
        }
        _ => faults.into_iter().map(|(_, fault)| fault).collect(),
    }
}

pub struct Tensors(Weights);

impl Tensors {
    /// Opens the checkpoint and checks every tensor's presence and shape, so that no error shows
    /// only after minutes of loading.
    pub fn open(checkpoint: &Checkpoint, program: &Program) -> Result<Self, store::Error> {
        let weights = checkpoint.open()?;
        for tensor in program.tensors() {
            weights.find(&tensor.names, &tensor.shape)?;
        }
        Ok(Self(weights))
    }
}

impl TensorSource for Tensors {
    fn contains(&self, tensor: &Tensor) -> bool {
        self.0.contains(&tensor.names)
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let found = self.0.find(&tensor.names, &tensor.shape);
        let read = found.and_then(|id| self.0.read(id, start, out));
        read.map_err(|error| ReadError(error.to_string()))
    }
}
