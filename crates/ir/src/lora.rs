//! LoRA adapters (Hu et al., 2021) beside a program's weights, so that each row of a step may have
//! its own.
//!
//! A device has a fixed number of *slots*, each with room for one adapter. Which adapter a slot
//! holds may change between steps.

use serde::{Deserialize, Serialize};

use crate::{Linear, Matrix, MatrixId, Op, Piece, Program, ReadError, Tensor, Value};

/// A slot's rank is a multiple of this.
pub const RANK_GRAIN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot(pub u8);

/// What a [`Linear`] adds to a row's product before its epilogue: for each section of the matrix,
/// the [`LowRank`] of the row's slot. A row with no slot, or a section with none, gains nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lora {
    pub slots: usize,
    /// The largest rank that a slot has room for.
    pub rank: usize,
    /// Working space for `A·x`: `rank` columns for each section.
    pub shrunk: Value,
    /// Working space for what is added: a column for each output channel.
    pub addend: Value,
}

/// The map from `x` to `B·(A·x) + bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct LowRank {
    pub rank: usize,
    /// `[rank, inputs]`
    pub a: Vec<f32>,
    /// `[outputs, rank]`, with the adapter's scale in it.
    pub b: Vec<f32>,
    /// `[outputs]`
    pub bias: Vec<f32>,
}

/// An adapter, read a layer at a time.
pub trait AdapterSource {
    /// What it adds to the layer whose weights these are, if anything. The rank is at least 1, and
    /// within the layer's [`Lora::rank`].
    fn low_rank(&self, weights: &Tensor) -> Result<Option<LowRank>, ReadError>;
}

impl LowRank {
    /// The part for a section, all of whose pieces are of one tensor and have the same inputs.
    fn cut(&self, pieces: &[Piece]) -> Self {
        let inputs = pieces[0].inputs.clone();
        let outputs = || pieces.iter().flat_map(|piece| piece.outputs.clone());
        let a = self.a.chunks(self.a.len() / self.rank).flat_map(|row| &row[inputs.clone()]);
        let b = outputs().flat_map(|output| &self.b[output * self.rank..][..self.rank]);
        // Where devices share the inputs, their sum must hold the bias once.
        let bias = outputs().map(|output| if inputs.start == 0 { self.bias[output] } else { 0.0 });
        Self {
            rank: self.rank,
            a: a.copied().collect(),
            b: b.copied().collect(),
            bias: bias.collect(),
        }
    }
}

impl Matrix {
    /// The output channels of each section.
    pub fn section_outputs(&self) -> impl Iterator<Item = usize> {
        self.sections.iter().map(|pieces| pieces.iter().map(|piece| piece.outputs.len()).sum())
    }

    /// What an adapter adds to one section.
    pub fn low_rank(
        &self,
        section: usize,
        source: &dyn AdapterSource,
    ) -> Result<Option<LowRank>, ReadError> {
        let pieces = &self.sections[section];
        Ok(source.low_rank(&pieces[0].tensor)?.map(|whole| whole.cut(pieces)))
    }
}

impl Program {
    /// Every matrix that has slots.
    pub fn loras(&self) -> impl Iterator<Item = (MatrixId, Lora)> {
        self.ops().filter_map(|op| match *op {
            Op::Linear(Linear { matrix, lora, .. }) => Some((matrix, lora?)),
            _ => None,
        })
    }
}
