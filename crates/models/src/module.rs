//! Naming a checkpoint's tensors, by the PyTorch modules that they were saved from.

use std::fmt::Display;
use std::ops::Range;

use ir::{Origin, Piece, Tensor};

/// A module of a checkpoint, by its path. Its children inherit whether linear layers have biases
/// and how their weights are stored.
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
    /// The output channels of the whole layer.
    channels: usize,
    ranges: Vec<Range<usize>>,
}

impl Module {
    /// The root module of the checkpoint.
    pub fn top() -> Self {
        Self { paths: vec![String::new()], biased: false, origin: Origin::Stored }
    }

    /// The base model: under `name`, or at the root if it was saved without its head.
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

    /// Marks the weights as saved in the shape `[inputs, outputs]`, as GPT-2's `Conv1D` does.
    pub fn transposed(self) -> Self {
        Self { origin: Origin::Transposed, ..self }
    }

    /// Marks a table of positions as sinusoids, which are computed unless the checkpoint has them.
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

    /// This module as a linear layer with `channels` outputs, or a table with that many entries.
    pub fn outputs(self, channels: usize) -> Projection {
        Projection { layer: self, channels, ranges: std::iter::once(0..channels).collect() }
    }

    /// Only the given `entries` of a table that has `channels` in all.
    pub fn entries(self, channels: usize, entries: &[usize]) -> Projection {
        let ranges = entries.iter().map(|&entry| entry..entry + 1).collect();
        Projection { layer: self, channels, ranges }
    }

    /// Splits a fused layer, such as a QKV projection, into its projections. Its channels come in
    /// `groups` runs, each with `shares[i]` channels of projection `i` in turn.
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

    /// The slices of the layer's bias that belong to this projection. Empty if it has no bias.
    pub fn bias(&self) -> Vec<(Tensor, Range<usize>)> {
        if !self.layer.biased {
            return Vec::new();
        }
        let tensor = self.layer.tensor("bias", &[self.channels]);
        self.ranges.iter().map(|range| (tensor.clone(), range.clone())).collect()
    }
}
