//! Naming a checkpoint's tensors, by the PyTorch modules that they were saved from.

use std::fmt::Display;
use std::ops::Range;

use ir::{Origin, Piece, Tensor};

/// A place in a checkpoint. What it says of its linear layers holds for those beneath it too.
#[derive(Clone)]
pub struct Module {
    /// Every path that it may have been saved under, preferred first. Each ends with a dot.
    paths: Vec<String>,
    biased: bool,
    origin: Origin,
}

/// Output channels of a linear layer: all of them, or one of several projections saved together.
#[derive(Clone)]
pub struct Projection {
    layer: Module,
    /// How many the whole layer has.
    channels: usize,
    ranges: Vec<Range<usize>>,
}

impl Module {
    /// The top of the checkpoint.
    pub fn top() -> Self {
        Self { paths: vec![String::new()], biased: false, origin: Origin::Stored }
    }

    /// The base model, which is at the top if it was saved without its head.
    pub fn base(name: &str) -> Self {
        Self::top().at(name).or(&Self::top())
    }

    pub fn at(&self, child: impl Display) -> Self {
        let paths = self.paths.iter().map(|path| format!("{path}{child}.")).collect();
        Self { paths, ..*self }
    }

    /// A module that may have been saved as `other` instead, as tied ones are.
    pub fn or(mut self, other: &Self) -> Self {
        self.paths.extend(other.paths.iter().cloned());
        self
    }

    pub fn biased(self, biased: bool) -> Self {
        Self { biased, ..self }
    }

    /// Weights are saved as `[inputs, outputs]`.
    pub fn transposed(self) -> Self {
        Self { origin: Origin::Transposed, ..self }
    }

    /// A table of positions that is computed, unless it was saved.
    pub fn sinusoidal(self) -> Self {
        Self { origin: Origin::Sinusoids, ..self }
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Tensor {
        let mut names: Vec<_> = self.paths.iter().map(|path| format!("{path}{name}")).collect();
        // Checkpoints that were converted from TensorFlow keep its names for a norm's tensors.
        let older = if name == "weight" { "gamma" } else { "beta" };
        let norms = self.paths.iter().filter(|path| path.ends_with("LayerNorm."));
        names.extend(norms.map(|path| format!("{path}{older}")));
        Tensor { names, shape: shape.to_vec() }
    }

    /// This module as a linear layer or a table.
    pub fn outputs(self, channels: usize) -> Projection {
        Projection { layer: self, channels, ranges: std::iter::once(0..channels).collect() }
    }

    /// These entries of a table that has `channels`.
    pub fn entries(self, channels: usize, entries: &[usize]) -> Projection {
        let ranges = entries.iter().map(|&entry| entry..entry + 1).collect();
        Projection { layer: self, channels, ranges }
    }

    /// A layer that holds `groups` runs of channels, each a share of every projection in turn.
    pub fn interleaved<const N: usize>(self, groups: usize, shares: [usize; N]) -> [Projection; N] {
        let stride: usize = shares.iter().sum();
        std::array::from_fn(|index| {
            let offset: usize = shares[..index].iter().sum();
            let starts = (0..groups).map(|group| group * stride + offset);
            let ranges = starts.map(|start| start..start + shares[index]).collect();
            Projection { layer: self.clone(), channels: groups * stride, ranges }
        })
    }
}

impl Projection {
    pub fn pieces(&self, inputs: usize) -> Vec<Piece> {
        let origin = self.layer.origin;
        let transposed = origin == Origin::Transposed;
        let shape = if transposed { [inputs, self.channels] } else { [self.channels, inputs] };
        let tensor = self.layer.tensor("weight", &shape);
        let piece = |outputs| Piece { tensor: tensor.clone(), origin, outputs, inputs: 0..inputs };
        self.ranges.iter().cloned().map(piece).collect()
    }

    /// Empty if the layer has no bias.
    pub fn bias(&self) -> Vec<(Tensor, Range<usize>)> {
        if !self.layer.biased {
            return Vec::new();
        }
        let tensor = self.layer.tensor("bias", &[self.channels]);
        self.ranges.iter().map(|range| (tensor.clone(), range.clone())).collect()
    }
}
