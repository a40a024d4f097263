//! A checkpoint as a program's source of tensors.

use std::collections::HashSet;

use ir::{Program, ReadError, Tensor, TensorSource};
use models::Model;
use store::{Checkpoint, Error, Repository, Weights};

use crate::merge::Merge;

/// Checks a checkpoint's headers against the model, and returns every fault that would stop it
/// loading or make it answer wrongly. Unused tensors are recorded in the repository's account.
pub fn audit(repository: &Repository, model: &Model) -> Vec<Error> {
    let program = &model.program;
    let opened = repository.checkpoint().and_then(|it| Tensors::unchecked(&it, program));
    let tensors = match opened.and_then(|it| it.base.refuse_adapter().map(|()| it)) {
        Ok(tensors) => tensors,
        Err(fault) => return vec![fault],
    };
    repository.account().add_unused("the weights", model.unused_tensors(tensors.base.names()));
    if let Some(merge) = &tensors.merge
        && let Some(name) = model.unused_tensors(merge.adapter.names()).first()
    {
        return vec![merge.unused(name)];
    }

    let faults: Vec<_> = tensors.faults(program).collect();
    let is_of_head = |tensor: &Tensor| model.is_of_head(tensor) && !tensors.contains(tensor);
    match (model.purpose.class_ending(), faults.first()) {
        (Some(ending), Some((tensor, _))) if faults.iter().all(|fault| is_of_head(fault.0)) => {
            vec![Error::Model(format!(
                "{} has no tensor {}, and so lacks the head of a class that ends in {ending}; set \
                 --task (HF_TASK) to the task that it was trained for",
                repository.name(),
                tensor.names[0]
            ))]
        }
        _ => faults.into_iter().map(|(_, fault)| fault).collect(),
    }
}

/// A checkpoint's tensors, with its adapter merged into them.
pub struct Tensors {
    base: Weights,
    merge: Option<Merge>,
}

impl Tensors {
    /// Opens the checkpoint and checks every tensor's presence and shape, so that no error shows
    /// only after minutes of loading.
    pub fn open(checkpoint: &Checkpoint, program: &Program) -> Result<Self, Error> {
        let tensors = Self::unchecked(checkpoint, program)?;
        let fault = tensors.faults(program).next();
        fault.map_or(Ok(tensors), |(_, fault)| Err(fault))
    }

    fn unchecked(checkpoint: &Checkpoint, program: &Program) -> Result<Self, Error> {
        let adapter = checkpoint.adapter().map(|files| files.open()).transpose()?;
        Ok(Self { base: checkpoint.open()?, merge: adapter.map(|it| Merge::new(it, program)) })
    }

    fn faults<'a>(&self, program: &'a Program) -> impl Iterator<Item = (&'a Tensor, Error)> {
        let present = program.optional_tensors().filter(|tensor| self.contains(tensor));
        let mut seen = HashSet::new();
        (program.tensors().chain(present))
            .filter(move |tensor| seen.insert(&tensor.names))
            .filter_map(|tensor| Some((tensor, self.check(tensor).err()?)))
    }

    fn check(&self, tensor: &Tensor) -> Result<(), Error> {
        if let Some(merge) = &self.merge {
            let change = merge.change(&self.base, tensor);
            merge.check(&change, tensor)?;
            if change.replacement.is_some() {
                return Ok(());
            }
        }
        self.read_base(tensor, 0, &mut [])
    }

    fn read_base(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), Error> {
        // BART's biases of the logits are in no adapter. Tokens that one has added get zeros.
        if self.merge.is_some()
            && tensor.names[0] == "final_logits_bias"
            && let Some(id) = self.base.named(&tensor.names)
        {
            let stored = self.base.shape(id).iter().product::<usize>();
            let (known, added) = out.split_at_mut(stored.saturating_sub(start).min(out.len()));
            added.fill(0.0);
            return self.base.read(id, start.min(stored), known);
        }
        self.base.read(self.base.find(&tensor.names, &tensor.shape)?, start, out)
    }
}

impl TensorSource for Tensors {
    fn contains(&self, tensor: &Tensor) -> bool {
        let replaces = |merge: &Merge| merge.change(&self.base, tensor).replacement.is_some();
        self.base.contains(&tensor.names) || self.merge.as_ref().is_some_and(replaces)
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let base = |start, out: &mut [f32]| self.read_base(tensor, start, out);
        let read = match &self.merge {
            Some(merge) => merge.read(&merge.change(&self.base, tensor), tensor, &base, start, out),
            None => base(start, out),
        };
        read.map_err(|error| ReadError(error.to_string()))
    }
}
