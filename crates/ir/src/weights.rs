//! Where a program's weights come from. How they are packed is each back end's business.

use std::ops::Range;

use crate::Quantization;

/// A tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The names it may be stored under, preferred first. Tied tensors have several.
    pub names: Vec<String>,
    pub shape: Vec<usize>,
}

/// Consecutive output channels of a matrix, taken from one two-dimensional tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub tensor: Tensor,
    pub origin: Origin,
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The checkpoint has the tensor as `[outputs, inputs]`.
    Stored,
    /// It has it as `[inputs, outputs]`, as GPT-2's do.
    Transposed,
    /// Like `Stored` if the checkpoint has the tensor. Otherwise it is computed, as each position's
    /// sines and cosines (Vaswani et al., 2017).
    Sinusoids,
}

/// The weights of a linear layer, or an embedding table with one output channel per entry.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// Projections fused side by side (query, key and value; gate and up), each made of pieces.
    /// A device that holds a share of the outputs takes that share of every section.
    pub sections: Vec<Vec<Piece>>,
    /// The two sections are the gate and the up projection of an [`crate::Epilogue::Gate`].
    pub gated: bool,
    /// The coarsest quantization that this matrix may get, whatever is asked for. Quantizing some,
    /// such as the embeddings and the head, would cost much quality and save little memory.
    pub coarsest: Option<Quantization>,
}

/// A small array that stays float32: a norm's scale, a bias, a table of slopes.
#[derive(Clone, Debug, PartialEq)]
pub enum Vector {
    /// Ranges of flattened tensors, concatenated.
    Stored(Vec<(Tensor, Range<usize>)>),
    /// The flat elements of a tensor at these indices.
    Gathered { tensor: Tensor, indices: Vec<usize> },
    /// A whole tensor, or zeros if the checkpoint lacks it.
    Optional(Tensor),
    /// Values computed from the configuration.
    Constant(Vec<f32>),
}

/// A tensor could not be read. The message names it and its file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(pub String);

/// A checkpoint, read a slice at a time so that loading needs next to no memory.
pub trait TensorSource: Sync {
    /// Whether a tensor is stored under any of these names, whatever its shape.
    fn contains(&self, tensor: &Tensor) -> bool;

    /// Fills `out` with the tensor's row-major elements from `start` on, widened to float32.
    fn read(&self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError>;
}

impl Tensor {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

impl Piece {
    /// Reads `outputs`, counted from the piece's first, into `out` as `[outputs, inputs]`.
    fn read(
        &self,
        source: &dyn TensorSource,
        outputs: Range<usize>,
        out: &mut [f32],
    ) -> Result<(), ReadError> {
        let stride = self.tensor.shape[1];
        let width = self.inputs.len();
        let first = self.outputs.start + outputs.start;
        if self.origin == Origin::Sinusoids && !source.contains(&self.tensor) {
            for (row, position) in out.chunks_mut(width).zip(first..) {
                let columns = row.iter_mut().zip(self.inputs.clone());
                columns.for_each(|(weight, column)| *weight = sinusoid(position, column, stride));
            }
            Ok(())
        } else if self.origin == Origin::Transposed {
            let mut buffer = [0.0; 256];
            for (block, out) in out.chunks_mut(buffer.len() * width).enumerate() {
                let first = first + block * buffer.len();
                let buffer = &mut buffer[..out.len() / width];
                for (column, input) in self.inputs.clone().enumerate() {
                    source.read(&self.tensor, input * stride + first, buffer)?;
                    for (row, &weight) in out.chunks_mut(width).zip(&*buffer) {
                        row[column] = weight;
                    }
                }
            }
            Ok(())
        } else if width == stride {
            source.read(&self.tensor, first * stride, out)
        } else {
            out.chunks_mut(width).zip(first..).try_for_each(|(row, output)| {
                source.read(&self.tensor, output * stride + self.inputs.start, row)
            })
        }
    }
}

fn sinusoid(position: usize, column: usize, width: usize) -> f32 {
    let angle = |wave: usize| position as f64 / 10_000f64.powf(2.0 * wave as f64 / width as f64);
    column.checked_sub(width.div_ceil(2)).map_or(angle(column).sin(), |wave| angle(wave).cos())
        as f32
}

impl Matrix {
    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.sections.iter().flatten()
    }

    pub fn inputs(&self) -> usize {
        self.pieces().next().map_or(0, |piece| piece.inputs.len())
    }

    /// Output channels over all sections.
    pub fn outputs(&self) -> usize {
        self.pieces().map(|piece| piece.outputs.len()).sum()
    }

    /// Reads the output channels `outputs` into `out` as `[outputs, inputs]`.
    pub fn read(
        &self,
        source: &dyn TensorSource,
        outputs: Range<usize>,
        out: &mut [f32],
    ) -> Result<(), ReadError> {
        let width = self.inputs();
        let mut first = 0;
        for piece in self.pieces() {
            let start = outputs.start.max(first);
            let end = outputs.end.min(first + piece.outputs.len());
            if start < end {
                let out = &mut out[(start - outputs.start) * width..(end - outputs.start) * width];
                piece.read(source, start - first..end - first, out)?;
            }
            first += piece.outputs.len();
        }
        Ok(())
    }
}

impl Vector {
    pub fn elements(&self) -> usize {
        match self {
            Self::Stored(parts) => parts.iter().map(|(_, range)| range.len()).sum(),
            Self::Gathered { indices, .. } => indices.len(),
            Self::Optional(tensor) => tensor.elements(),
            Self::Constant(values) => values.len(),
        }
    }

    /// The tensors that a checkpoint must have.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Stored(parts) => parts.iter().map(|(tensor, _)| tensor).collect(),
            Self::Gathered { tensor, .. } => vec![tensor],
            Self::Optional(_) | Self::Constant(_) => Vec::new(),
        }
    }

    /// Fills `out`, which holds exactly [`Self::elements`] values.
    pub fn read(&self, source: &dyn TensorSource, mut out: &mut [f32]) -> Result<(), ReadError> {
        match self {
            Self::Stored(parts) => {
                for (tensor, range) in parts {
                    let (part, rest) = out.split_at_mut(range.len());
                    source.read(tensor, range.start, part)?;
                    out = rest;
                }
            }
            Self::Gathered { tensor, indices } => {
                let mut whole = vec![0.0; tensor.elements()];
                source.read(tensor, 0, &mut whole)?;
                out.iter_mut().zip(indices).for_each(|(out, &index)| *out = whole[index]);
            }
            Self::Optional(tensor) if source.contains(tensor) => source.read(tensor, 0, out)?,
            Self::Optional(_) => out.fill(0.0),
            Self::Constant(values) => out.copy_from_slice(values),
        }
        Ok(())
    }
}
