//! Where a program's weights come from. How they are packed is each back end's business.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::{Derived, Formula, PackedTensor, Quantization, Quantized};

/// Stands for an expert's number, in the name of a tensor that each expert has for itself.
pub const EXPERT: &str = "{expert}";
/// The most floats that are read at once of a tensor whose rows can only be read whole.
const BLOCK_FLOATS: usize = 1 << 19;

/// A tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The names it may be stored under, preferred first. Tied tensors have several.
    pub names: Vec<String>,
    pub shape: Vec<usize>,
}

/// Consecutive output channels of a matrix, taken from one two-dimensional tensor. If the matrix has
/// experts, then each has such a tensor, or the tensor has a third dimension before those.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub tensor: Tensor,
    pub origin: Origin,
    /// Set if it is cut from a matrix that is computed from the tensor, which may then have any shape.
    pub derived: Option<Arc<Derived>>,
    /// Set if two projections take turns in the tensor's outputs. `outputs` then counts only the even
    /// ones (0), or the odd ones (1).
    pub parity: Option<usize>,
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
    /// Always computed: fairseq's sines and cosines, with zeros for the position `pad`.
    FairseqSinusoids { pad: usize },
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
    /// How many matrices of this shape it stands for: one, or one for each expert.
    pub experts: usize,
    /// Set if the checkpoint has it quantized.
    pub quantized: Option<Quantized>,
}

/// A small array that stays float32: a norm's scale, a bias, a table of slopes.
#[derive(Clone, Debug, PartialEq)]
pub enum Vector {
    /// Ranges of flattened tensors, concatenated.
    Stored(Vec<(Tensor, Range<usize>)>),
    /// The same, each plus one: the scale of Gemma's norms.
    OnePlus(Vec<(Tensor, Range<usize>)>),
    /// For each row of a tensor: these of its even columns, and then the same of its odd ones.
    Unzipped { tensor: Tensor, columns: Range<usize> },
    /// The flat elements of a tensor at these indices.
    Gathered { tensor: Tensor, indices: Vec<usize> },
    /// A whole tensor, or zeros if the checkpoint lacks it.
    Optional(Tensor),
    /// The rows of these pieces, one after another.
    Rows(Vec<Piece>),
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

    /// The tensor's own levels, if it is saved quantized and nothing alters it.
    fn packed(&self, _: &Tensor) -> Result<Option<Box<dyn PackedTensor + '_>>, ReadError> {
        Ok(None)
    }

    /// Whether reading a part of one row costs as much as reading many whole rows.
    fn has_scattered_rows(&self, _: &Tensor) -> bool {
        false
    }
}

impl Tensor {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The tensor that holds an expert's matrix, and how many matrices come before that in it.
    pub fn of_expert(&self, expert: usize) -> (Cow<'_, Self>, usize) {
        if !self.names[0].contains(EXPERT) {
            return (Cow::Borrowed(self), expert);
        }
        let names = self.names.iter().map(|name| name.replace(EXPERT, &expert.to_string()));
        (Cow::Owned(Self { names: names.collect(), shape: self.shape.clone() }), 0)
    }

    /// The last two dimensions.
    pub fn matrix_shape(&self) -> [usize; 2] {
        *self.shape.last_chunk().expect("it holds a matrix")
    }
}

impl Piece {
    /// All of a tensor that is `[outputs, inputs]`.
    pub fn whole(name: String, [outputs, inputs]: [usize; 2]) -> Self {
        let tensor = Tensor { names: vec![name], shape: vec![outputs, inputs] };
        Self {
            tensor,
            origin: Origin::Stored,
            derived: None,
            parity: None,
            outputs: 0..outputs,
            inputs: 0..inputs,
        }
    }

    /// All of the `[outputs, inputs]` that a formula makes of a tensor.
    pub fn derived(tensor: Tensor, shape: [usize; 2], formula: Formula) -> Self {
        let derived = Some(Arc::new(Derived { width: shape[1], formula }));
        Self { tensor, derived, ..Self::whole(String::new(), shape) }
    }

    /// The tensors that its formula needs besides its own.
    fn other_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.derived.iter().flat_map(|derived| derived.tensors())
    }

    /// The tensor's output for one of the piece's, and the step to the next.
    pub(crate) fn locate(&self, output: usize) -> (usize, usize) {
        let output = self.outputs.start + output;
        self.parity.map_or((output, 1), |parity| (2 * output + parity, 2))
    }

    /// Fills `out`, as `[outputs, inputs]`, from the piece's output `first` on.
    pub(crate) fn read(
        &self,
        source: &dyn TensorSource,
        expert: usize,
        first: usize,
        out: &mut [f32],
    ) -> Result<(), ReadError> {
        if let Some(derived) = &self.derived {
            return derived.read(source, &self.tensor, self.locate(first).0, &self.inputs, out);
        }
        let (tensor, before) = self.tensor.of_expert(expert);
        let [height, stride] = tensor.matrix_shape();
        let read =
            |start, out: &mut [f32]| source.read(&tensor, before * height * stride + start, out);
        let width = self.inputs.len();
        let (first, step) = self.locate(first);
        let mut compute = |wave: &dyn Fn(usize, usize) -> f32| {
            for (row, position) in out.chunks_mut(width).zip(first..) {
                let columns = row.iter_mut().zip(self.inputs.clone());
                columns.for_each(|(weight, column)| *weight = wave(position, column));
            }
            Ok(())
        };
        match self.origin {
            Origin::Sinusoids if !source.contains(&tensor) => {
                compute(&|position, column| sinusoid(position, column, stride))
            }
            Origin::FairseqSinusoids { pad } => compute(&|position, column| {
                if position == pad { 0.0 } else { fairseq_sinusoid(position, column, stride) }
            }),
            Origin::Transposed => {
                const BLOCK: usize = 256;
                let mut buffer = [0.0; 2 * BLOCK];
                for (block, out) in out.chunks_mut(BLOCK * width).enumerate() {
                    let first = first + block * BLOCK * step;
                    let buffer = &mut buffer[..(out.len() / width - 1) * step + 1];
                    for (column, input) in self.inputs.clone().enumerate() {
                        read(input * stride + first, buffer)?;
                        for (row, &weight) in out.chunks_mut(width).zip(buffer.iter().step_by(step))
                        {
                            row[column] = weight;
                        }
                    }
                }
                Ok(())
            }
            Origin::Stored | Origin::Sinusoids if width == stride && step == 1 => {
                read(first * stride, out)
            }
            Origin::Stored if step == 1 && source.has_scattered_rows(&tensor) => {
                let rows = BLOCK_FLOATS.div_ceil(stride).min(out.len() / width);
                let mut buffer = vec![0.0; rows * stride];
                for (out, first) in out.chunks_mut(rows * width).zip((first..).step_by(rows)) {
                    read(first * stride, &mut buffer[..out.len() / width * stride])?;
                    for (row, whole) in out.chunks_mut(width).zip(buffer.chunks(stride)) {
                        row.copy_from_slice(&whole[self.inputs.clone()]);
                    }
                }
                Ok(())
            }
            Origin::Stored | Origin::Sinusoids => {
                (out.chunks_mut(width).zip((first..).step_by(step)))
                    .try_for_each(|(row, output)| read(output * stride + self.inputs.start, row))
            }
        }
    }
}

/// In float32 throughout, as fairseq has it. An odd width ends with a zero.
fn fairseq_sinusoid(position: usize, column: usize, width: usize) -> f32 {
    let half = width / 2;
    let decay = (-10_000f64.ln() / (half as f64 - 1.0)) as f32;
    let frequency = |wave: usize| f64::from(wave as f32 * decay).exp() as f32;
    let angle = |wave| f64::from(position as f32 * frequency(wave));
    match column.checked_sub(half) {
        None => angle(column).sin() as f32,
        Some(wave) if wave < half => angle(wave).cos() as f32,
        Some(_) => 0.0,
    }
}

fn sinusoid(position: usize, column: usize, width: usize) -> f32 {
    let angle = |wave: usize| position as f64 / 10_000f64.powf(2.0 * wave as f64 / width as f64);
    column.checked_sub(width.div_ceil(2)).map_or(angle(column).sin(), |wave| angle(wave).cos())
        as f32
}

impl Matrix {
    /// A layer's own matrix, which may be quantized as far as is asked for.
    pub fn new(sections: Vec<Vec<Piece>>, gated: bool) -> Self {
        Self { sections, gated, coarsest: Some(Quantization::Int4), experts: 1, quantized: None }
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.sections.iter().flatten()
    }

    /// The tensors that a checkpoint must have, for all of its experts.
    pub fn tensors(&self) -> impl Iterator<Item = Cow<'_, Tensor>> {
        // A section's pieces are all of one tensor.
        let firsts = self.sections.iter().filter_map(|pieces| pieces.first());
        let stored = firsts.filter(|it| matches!(it.origin, Origin::Stored | Origin::Transposed));
        stored.flat_map(|piece| {
            let own = (0..self.experts).map(|expert| piece.tensor.of_expert(expert).0);
            own.chain(piece.other_tensors().map(Cow::Borrowed))
        })
    }

    pub fn inputs(&self) -> usize {
        self.pieces().next().map_or(0, |piece| piece.inputs.len())
    }

    /// Output channels over all sections, of one expert.
    pub fn outputs(&self) -> usize {
        self.pieces().map(|piece| piece.outputs.len()).sum()
    }

    /// The width of a result. A gate's is half its channels.
    pub fn width(&self) -> usize {
        self.outputs() >> usize::from(self.gated)
    }

    pub fn weights(&self) -> usize {
        self.experts * self.outputs() * self.inputs()
    }

    /// Each piece that has some of `outputs`, with the first of its own that is among them, and
    /// their places counted from the start of `outputs`.
    pub(crate) fn within(
        &self,
        outputs: Range<usize>,
    ) -> impl Iterator<Item = (&Piece, usize, Range<usize>)> {
        let mut passed = 0;
        self.pieces().filter_map(move |piece| {
            let first = passed;
            passed += piece.outputs.len();
            let (start, end) = (outputs.start.max(first), outputs.end.min(passed));
            (start < end)
                .then(|| (piece, start - first, start - outputs.start..end - outputs.start))
        })
    }

    /// Reads an expert's output channels `outputs` into `out` as `[outputs, inputs]`.
    pub fn read(
        &self,
        source: &dyn TensorSource,
        expert: usize,
        outputs: Range<usize>,
        out: &mut [f32],
    ) -> Result<(), ReadError> {
        let width = self.inputs();
        self.within(outputs).try_for_each(|(piece, first, places)| {
            piece.read(source, expert, first, &mut out[places.start * width..places.end * width])
        })
    }
}

impl Vector {
    pub fn elements(&self) -> usize {
        match self {
            Self::Stored(parts) | Self::OnePlus(parts) => {
                parts.iter().map(|(_, range)| range.len()).sum()
            }
            Self::Unzipped { tensor, columns } => tensor.shape[0] * 2 * columns.len(),
            Self::Gathered { indices, .. } => indices.len(),
            Self::Optional(tensor) => tensor.elements(),
            Self::Rows(pieces) => pieces.iter().map(|it| it.outputs.len() * it.inputs.len()).sum(),
            Self::Constant(values) => values.len(),
        }
    }

    /// The tensors that a checkpoint must have.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Stored(parts) | Self::OnePlus(parts) => {
                parts.iter().map(|(tensor, _)| tensor).collect()
            }
            Self::Gathered { tensor, .. } | Self::Unzipped { tensor, .. } => vec![tensor],
            Self::Rows(pieces) => {
                pieces.iter().flat_map(|it| it.other_tensors().chain([&it.tensor])).collect()
            }
            Self::Optional(_) | Self::Constant(_) => Vec::new(),
        }
    }

    /// Fills `out`, which holds exactly [`Self::elements`] values.
    pub fn read(&self, source: &dyn TensorSource, mut out: &mut [f32]) -> Result<(), ReadError> {
        match self {
            Self::Stored(parts) | Self::OnePlus(parts) => {
                for (tensor, range) in parts {
                    let (part, rest) = out.split_at_mut(range.len());
                    source.read(tensor, range.start, part)?;
                    if matches!(self, Self::OnePlus(_)) {
                        part.iter_mut().for_each(|value| *value += 1.0);
                    }
                    out = rest;
                }
            }
            Self::Unzipped { tensor, columns } => {
                let mut pairs = vec![[0.0; 2]; columns.len()];
                for (row, out) in out.chunks_mut(2 * columns.len()).enumerate() {
                    let start = row * tensor.shape[1] + 2 * columns.start;
                    source.read(tensor, start, pairs.as_flattened_mut())?;
                    let unzipped = (0..2).flat_map(|side| pairs.iter().map(move |pair| pair[side]));
                    out.iter_mut().zip(unzipped).for_each(|(out, value)| *out = value);
                }
            }
            Self::Gathered { tensor, indices } => {
                let mut whole = vec![0.0; tensor.elements()];
                source.read(tensor, 0, &mut whole)?;
                out.iter_mut().zip(indices).for_each(|(out, &index)| *out = whole[index]);
            }
            Self::Optional(tensor) if source.contains(tensor) => source.read(tensor, 0, out)?,
            Self::Optional(_) => out.fill(0.0),
            Self::Rows(pieces) => {
                for piece in pieces {
                    let (part, rest) = out.split_at_mut(piece.outputs.len() * piece.inputs.len());
                    piece.read(source, 0, 0, part)?;
                    out = rest;
                }
            }
            Self::Constant(values) => out.copy_from_slice(values),
        }
        Ok(())
    }
}
