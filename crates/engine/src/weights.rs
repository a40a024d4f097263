//! A checkpoint as a program's source of tensors.

use std::borrow::Cow;
use std::collections::HashSet;

use ir::{Linear, Op, PackedTensor, Program, ReadError, Tensor, TensorSource};
use models::{Model, Scheme};
use store::{Checkpoint, Error, Repository, Weights};

use crate::merge::Merge;
use crate::quantized::{Layer, unreadable};

/// Checks a checkpoint's headers against the model, and returns every fault that would stop it
/// loading or make it answer wrongly. Unused tensors are recorded in the repository's account.
pub fn audit(repository: &Repository, model: &Model) -> Vec<Error> {
    let program = &model.program;
    let opened = repository.checkpoint().and_then(|it| Tensors::unchecked(&it, model));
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
        (Some(ending), Some((tensor, _))) if faults.iter().all(|fault| is_of_head(&fault.0)) => {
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
    scheme: Option<Scheme>,
    merge: Option<Merge>,
    /// The first names of the tensors that the checkpoint may have too few rows of, or none. The
    /// rest are zeros.
    padded: HashSet<String>,
}

impl Tensors {
    /// Opens the checkpoint and checks every tensor's presence and shape, so that no error shows
    /// only after minutes of loading.
    pub fn open(checkpoint: &Checkpoint, model: &Model) -> Result<Self, Error> {
        let tensors = Self::unchecked(checkpoint, model)?;
        let fault = tensors.faults(&model.program).next();
        fault.map_or(Ok(tensors), |(_, fault)| Err(fault))
    }

    /// A small tensor that the program has no use for, if it is there under one of these names.
    pub fn read_whole(&self, names: &[String], shape: &[usize]) -> Result<Option<Vec<f32>>, Error> {
        let tensor = Tensor { names: names.into(), shape: shape.into() };
        if !self.contains(&tensor) {
            return Ok(None);
        }
        let mut elements = vec![0.0; tensor.elements()];
        self.read(&tensor, 0, &mut elements).map_err(|error| Error::Model(error.to_string()))?;
        Ok(Some(elements))
    }

    pub(crate) fn unchecked(checkpoint: &Checkpoint, model: &Model) -> Result<Self, Error> {
        let program = &model.program;
        let adapter = checkpoint.adapter().map(|files| files.open()).transpose()?;
        let mut padded = HashSet::new();
        // BART's biases of the logits are in no adapter, though that may have added tokens.
        padded.extend(adapter.is_some().then(|| "final_logits_bias".to_owned()));
        // Adapters in slots may bring a classifier that the base lacks, or one with more labels.
        for op in &program.head.ops {
            if let Op::Linear(op @ Linear { lora: Some(lora), .. }) = op
                && lora.rank >= program.matrix(op.matrix).outputs()
                && program.outputs() != program.vocabulary()
            {
                let weights = program.matrix(op.matrix).pieces().map(|piece| &piece.tensor);
                let bias = op.bias.iter().flat_map(|id| program.vectors[id.0].tensors());
                padded.extend(weights.chain(bias).map(|tensor| tensor.names[0].clone()));
            }
        }
        let merge = adapter.map(|adapter| Merge::new(adapter, program));
        Ok(Self { base: checkpoint.open()?, scheme: model.scheme.clone(), merge, padded })
    }

    fn faults<'a>(&self, program: &'a Program) -> impl Iterator<Item = (Cow<'a, Tensor>, Error)> {
        let present = program.optional_tensors().filter(|tensor| self.contains(tensor));
        let mut seen = HashSet::new();
        (program.tensors().chain(present))
            .filter(move |tensor| seen.insert(tensor.names.clone()))
            .filter_map(|tensor| self.check(&tensor).err().map(|fault| (tensor, fault)))
    }

    fn quantized(&self, tensor: &Tensor) -> Result<Option<Layer<'_>>, Error> {
        self.scheme.as_ref().map_or(Ok(None), |scheme| Layer::find(&self.base, scheme, tensor))
    }

    fn check(&self, tensor: &Tensor) -> Result<(), Error> {
        let tensor = &self.as_stored(tensor);
        if let Some(merge) = &self.merge {
            let change = merge.change(&self.base, tensor);
            merge.check(&change, tensor)?;
            if change.replacement.is_some() {
                return Ok(());
            }
        }
        if tensor.elements() == 0 || self.quantized(tensor)?.is_some() {
            Ok(())
        } else {
            self.base.find(&tensor.names, &tensor.shape).map(drop)
        }
    }

    /// The tensor without its padding.
    pub(crate) fn as_stored<'a>(&self, tensor: &'a Tensor) -> Cow<'a, Tensor> {
        if !self.padded.contains(&tensor.names[0]) {
            return Cow::Borrowed(tensor);
        }
        let replaced = self.merge.as_ref().and_then(|merge| {
            Some(merge.adapter.weights.shape(merge.change(&self.base, tensor).replacement?))
        });
        let stored = replaced.or_else(|| Some(self.base.shape(self.base.named(&tensor.names)?)));
        // The rows are along the first axis that is longer than 1.
        let axis = usize::from(tensor.shape.len() > 1 && tensor.shape[0] == 1);
        let mut tensor = tensor.clone();
        tensor.shape[axis] = stored.and_then(|shape| shape.get(axis).copied()).unwrap_or(0);
        Cow::Owned(tensor)
    }
}

impl TensorSource for Tensors {
    fn contains(&self, tensor: &Tensor) -> bool {
        let replaces = |merge: &Merge| merge.change(&self.base, tensor).replacement.is_some();
        self.base.contains(&tensor.names)
            || self.has_scattered_rows(tensor)
            || self.merge.as_ref().is_some_and(replaces)
    }

    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let tensor = &*self.as_stored(tensor);
        let (out, padding) =
            out.split_at_mut(tensor.elements().saturating_sub(start).min(out.len()));
        padding.fill(0.0);
        if out.is_empty() {
            return Ok(());
        }
        let quantized = self.quantized(tensor).map_err(unreadable)?;
        let base = |start, out: &mut [f32]| match &quantized {
            Some(layer) => layer.decode(start, out),
            None => self.base.read(self.base.find(&tensor.names, &tensor.shape)?, start, out),
        };
        let read = match &self.merge {
            Some(merge) => merge.read(&merge.change(&self.base, tensor), tensor, &base, start, out),
            None => base(start, out),
        };
        read.map_err(unreadable)
    }

    fn packed(&self, tensor: &Tensor) -> Result<Option<Box<dyn PackedTensor + '_>>, ReadError> {
        let is_changed =
            self.merge.as_ref().is_some_and(|merge| merge.change(&self.base, tensor).is_any());
        let layer = self.quantized(tensor).map_err(unreadable)?.filter(|_| !is_changed);
        Ok(layer.map(|layer| Box::new(layer) as _))
    }

    fn has_scattered_rows(&self, tensor: &Tensor) -> bool {
        !matches!(self.quantized(tensor), Ok(None))
    }
}
