//! Naming a checkpoint's tensors, by the PyTorch modules that they were saved from.

use std::fmt::Display;
use std::ops::Range;

use ir::{Piece, Tensor};

/// A place in a checkpoint. What it says of its linear layers holds for those beneath it too.
#[derive(Clone)]
pub struct Module {
    /// Every path that it may have been saved under, preferred first. Each ends with a dot.
    paths: Vec<String>,
    biased: bool,
    transposed: bool,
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
        Self { paths: vec![String::new()], biased: false, transposed: false }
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
        Self { transposed: true, ..self }
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Tensor {
        let names = self.paths.iter().map(|path| format!("{path}{name}")).collect();
        Tensor { names, shape: shape.to_vec() }
    }

    /// This module as a linear layer or a table.
    pub fn outputs(self, channels: usize) -> Projection {
        Projection { layer: self, channels, ranges: std::iter::once(0..channels).collect() }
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
        let transposed = self.layer.transposed;
        let shape = if transposed { [inputs, self.channels] } else { [self.channels, inputs] };
        let tensor = self.layer.tensor("weight", &shape);
        let piece =
            |outputs| Piece { tensor: tensor.clone(), transposed, outputs, inputs: 0..inputs };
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
