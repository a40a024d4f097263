//! Naming a checkpoint's tensors, by the PyTorch modules that they were saved from.

use std::fmt::Display;
use std::iter::once;
use std::ops::Range;

use ir::{EXPERT, Formula, Origin, Piece, Tensor, Vector};

/// A module of a checkpoint, by its path. Its children inherit whether linear layers have biases
/// and how their weights are stored.
#[derive(Clone)]
pub struct Module {
    /// Every path that it may have been saved under, preferred first. Each ends with a dot.
    paths: Vec<String>,
    biased: bool,
    origin: Origin,
    experts: Experts,
}

#[derive(Clone, Copy)]
enum Experts {
    None,
    /// So many, each with tensors of its own.
    Apart(usize),
    /// So many in one tensor, which may be a bare parameter with no `weight` after its name.
    Stacked(usize),
}

/// Output channels of a linear layer: all of them, or one of several projections saved together.
#[derive(Clone)]
pub struct Projection {
    layer: Module,
    /// The output channels of the whole layer.
    channels: usize,
    parity: Option<usize>,
    ranges: Vec<Range<usize>>,
}

impl Module {
    /// The root module of the checkpoint.
    pub fn top() -> Self {
        Self {
            paths: vec![String::new()],
            biased: false,
            origin: Origin::Stored,
            experts: Experts::None,
        }
    }

    /// The base model: under `name`, or at the root if it was saved without its head.
    pub fn base(name: &str) -> Self {
        Self::top().at(name).or(&Self::top())
    }

    pub fn at(&self, child: impl Display) -> Self {
        let paths = self.paths.iter().map(|path| format!("{path}{child}.")).collect();
        Self { paths, ..*self }
    }

    /// The tensors of this module whose names begin so, such as `in_proj_weight`.
    pub fn prefixed(&self, prefix: &str) -> Self {
        Self { paths: self.paths.iter().map(|path| format!("{path}{prefix}")).collect(), ..*self }
    }

    /// A module that may have been saved as `other` instead, as tied ones are.
    pub fn or(mut self, other: &Self) -> Self {
        self.paths.extend(other.paths.iter().cloned());
        self
    }

    pub fn biased(self, biased: bool) -> Self {
        Self { biased, ..self }
    }

    pub fn is_biased(&self) -> bool {
        self.biased
    }

    pub fn bias(&self, channels: usize) -> Vector {
        Vector::Stored(vec![(self.tensor("bias", &[channels]), 0..channels)])
    }

    /// Marks the weights as saved in the shape `[inputs, outputs]`, as GPT-2's `Conv1D` does.
    pub fn transposed(self) -> Self {
        Self { origin: Origin::Transposed, ..self }
    }

    /// Marks a table of positions as sinusoids of one kind or the other.
    pub fn computed(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    /// Each of the `count` experts that are numbered below this module.
    pub fn each_expert(&self, count: usize) -> Self {
        Self { experts: Experts::Apart(count), ..self.at(EXPERT) }
    }

    pub fn stacked(self, count: usize) -> Self {
        Self { experts: Experts::Stacked(count), ..self }
    }

    fn weight(&self, shape: [usize; 2]) -> Tensor {
        let Experts::Stacked(count) = self.experts else { return self.tensor("weight", &shape) };
        let mut tensor = self.tensor("weight", &[count, shape[0], shape[1]]);
        let bare = self.paths.iter().map(|path| path.trim_end_matches('.').to_owned());
        tensor.names.splice(..0, bare);
        tensor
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
        Projection { layer: self, channels, parity: None, ranges: once(0..channels).collect() }
    }

    /// Only the given `entries` of a table that has `channels` in all.
    pub fn entries(self, channels: usize, entries: &[usize]) -> Projection {
        let ranges = entries.iter().map(|&entry| entry..entry + 1).collect();
        Projection { layer: self, channels, parity: None, ranges }
    }

    /// Splits a layer whose even outputs are one projection of `channels`, and its odd ones another.
    pub fn alternating(self, channels: usize) -> [Projection; 2] {
        let whole = self.outputs(2 * channels);
        [0, 1].map(|parity| Projection {
            parity: Some(parity),
            ranges: once(0..channels).collect(),
            ..whole.clone()
        })
    }

    /// Splits a fused layer, such as a QKV projection, into its projections. Its channels come in
    /// `groups` runs, each with `shares[i]` channels of projection `i` in turn.
    pub fn interleaved<const N: usize>(self, groups: usize, shares: [usize; N]) -> [Projection; N] {
        let stride: usize = shares.iter().sum();
        std::array::from_fn(|index| {
            let offset: usize = shares[..index].iter().sum();
            let starts = (0..groups).map(|group| group * stride + offset);
            let ranges = starts.map(|start| start..start + shares[index]).collect();
            Projection { layer: self.clone(), channels: groups * stride, parity: None, ranges }
        })
    }
}

impl Projection {
    /// The bias of several projections side by side, if any has one.
    pub fn joint_bias(projections: &[Self], inputs: usize) -> Option<Vector> {
        if projections.iter().all(|it| it.layer.biased == projections[0].layer.biased) {
            let bias: Vec<_> = projections.iter().flat_map(Self::bias).collect();
            return (!bias.is_empty()).then_some(Vector::Stored(bias));
        }
        let part = |Self { layer, channels, .. }: &Self| match layer.biased {
            true => Piece::derived(
                layer.tensor("bias", &[*channels]),
                [*channels, 1],
                Formula::Reshaped,
            ),
            false => {
                Piece::derived(layer.weight([*channels, inputs]), [*channels, 1], Formula::Zeros)
            }
        };
        Some(Vector::Rows(projections.iter().map(part).collect()))
    }

    pub fn experts(&self) -> usize {
        match self.layer.experts {
            Experts::None => 1,
            Experts::Apart(count) | Experts::Stacked(count) => count,
        }
    }

    pub fn pieces(&self, inputs: usize) -> Vec<Piece> {
        let origin = self.layer.origin;
        let transposed = origin == Origin::Transposed;
        let shape = if transposed { [inputs, self.channels] } else { [self.channels, inputs] };
        let tensor = self.layer.weight(shape);
        let parity = self.parity;
        let piece = |outputs| Piece {
            tensor: tensor.clone(),
            origin,
            derived: None,
            parity,
            outputs,
            inputs: 0..inputs,
        };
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
