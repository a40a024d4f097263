//! A model as data: flat lists of coarse operations on rows of float32.
//!
//! Only attention looks beyond its own row, and only through the paged KV cache, so a program does
//! not care which sequences a step's rows belong to.

use std::ops::Range;

use crate::{Lora, Matrix, Origin, Tensor, Vector};

/// An activation buffer: one row per token of its stage, [`Stage::widths`] columns wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value(pub usize);

/// An index into [`Program::matrices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub usize);

/// An index into [`Program::vectors`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vector>,
    /// Turns a whole input into the [`Memory::Source`] cache. Its self-attention borrows layer 0
    /// of that cache, which is free until its last operations fill every layer for the decoder.
    pub encoder: Option<Stage>,
    /// Runs on every decoder row. Its output is the residual stream before the final norm. A
    /// model such as BERT, which is only an encoder, is this stage over [`Memory::Source`].
    pub decoder: Stage,
    /// Runs only on rows that are picked from. `Value(0)` arrives holding the decoder's output, and
    /// the stage's own output is the logits, or for feature extraction the hidden states.
    pub head: Stage,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// The width of each [`Value`]. Values whose lifetimes do not overlap may share memory.
    pub widths: Vec<usize>,
    pub ops: Vec<Op>,
    pub output: Value,
}

/// An operation never writes a value that it reads, unless it says "in place" or "adds to".
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Embed(Embed),
    Norm(Norm),
    Linear(Linear),
    /// RoPE's angles. For `n` frequencies, writes `n` cosines and then `n` sines of position ×
    /// frequency.
    Angles {
        frequencies: VectorId,
        output: Value,
    },
    /// Applies RoPE. Rotates the first `heads` heads of `value` in place, pairing each element of a
    /// head's first half with its counterpart in the second. A head is as wide as `angles`.
    Rotate {
        value: Value,
        heads: usize,
        angles: Value,
    },
    NormHeads(NormHeads),
    Store(Store),
    Attention(Attention),
}

/// Looks up one output channel of `table` for each row, and multiplies it by `scale`.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    pub table: MatrixId,
    pub index: Index,
    pub scale: f32,
    /// Adds to `output` instead of replacing it.
    pub add: bool,
    pub output: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    Token,
    Position {
        offset: usize,
    },
    /// Positions as fairseq and RoBERTa count them, over a whole input. The padding token gets
    /// position `pad`. Any other gets `pad` plus the count of non-padding tokens up to and
    /// including it.
    Unpadded {
        pad: u32,
    },
    /// The token type, which indexes a table of two entries: see [`crate::Batch::segments`].
    Segment,
}

/// `output = (normalized input × scale + shift) × gain`.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    pub input: Value,
    pub scale: VectorId,
    pub shift: Option<VectorId>,
    pub epsilon: f32,
    pub gain: f32,
    pub output: Value,
}

/// QK-norm: divides each query head and each key head of `value` by its root mean square, in place.
#[derive(Clone, Debug, PartialEq)]
pub struct NormHeads {
    pub value: Value,
    pub heads: Heads,
    /// The scale of a query head, then that of a key head.
    pub scales: VectorId,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// RMSNorm: divides by the root mean square.
    Rms,
    /// LayerNorm: subtracts the mean, and divides by the standard deviation.
    Layer,
}

/// `input × matrixᵀ + bias`, finished by an epilogue.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub input: Value,
    pub matrix: MatrixId,
    /// One value per output channel of the matrix.
    pub bias: Option<VectorId>,
    pub lora: Option<Lora>,
    pub epilogue: Epilogue,
    pub output: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    None,
    Activate(Activation),
    /// A gated MLP, such as SwiGLU: the activated first section times the second. The output is
    /// half as wide as the matrix.
    Gate(Activation),
    /// Adds to `output`, the residual stream. Under tensor parallelism these are the row-parallel
    /// layers, whose results are summed over the devices.
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Relu,
    /// The exact GELU, through the error function.
    Gelu,
    /// GELU's tanh approximation.
    GeluTanh,
    Silu,
    Tanh,
}

/// Which of a sequence's two page tables an operation goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Causal self-attention over the decoder's tokens. A row sees positions up to its own.
    Own,
    /// The encoder's input, for its bidirectional self-attention and for cross-attention. A row
    /// sees all of it.
    Source,
}

/// The shape of an attention layer. Under grouped-query attention, consecutive query heads share a
/// key-value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

/// Writes each row's keys and values into the KV cache, at the row's position.
#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    pub input: Value,
    /// The column of `input` where the key heads begin. The value heads follow them.
    pub column: usize,
    pub heads: Heads,
    pub memory: Memory,
    pub layer: usize,
}

/// `softmax(query · keys × scale + bias) · values`, over the cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Holds the query heads in its first columns.
    pub query: Value,
    pub heads: Heads,
    pub memory: Memory,
    pub layer: usize,
    pub scale: f32,
    /// Gemma 2's cap `c`: a scaled product `x` becomes `c × tanh(x / c)`, before the bias.
    pub softcap: Option<f32>,
    pub bias: Bias,
    /// A sliding window, for self-attention: a row sees only the keys that are fewer than this many
    /// positions away. At least 1.
    pub window: Option<usize>,
    pub output: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bias {
    None,
    /// T5's relative position bias. `table` is `[query heads, 2 × reach + 1]`, indexed by `reach`
    /// plus the key's position less the query's, that difference clamped to `±reach`.
    Relative {
        table: VectorId,
        reach: usize,
    },
    /// Falcon's ALiBi: `bf16(slope × bf16(key position)) × scale`, with a slope per query head.
    /// The models were trained with that rounding, and transformers keeps it even in float32.
    Alibi {
        slopes: VectorId,
    },
}

impl Heads {
    /// Query heads per key-value head.
    pub const fn group(self) -> usize {
        self.query / self.key_value
    }
}

impl Attention {
    /// The keys that the row at `position` sees, in a page table that holds `length`.
    pub fn visible(&self, position: usize, length: usize) -> Range<usize> {
        let end = if self.memory == Memory::Own { position + 1 } else { length };
        let near = |window| (position + 1).saturating_sub(window)..end.min(position + window);
        self.window.map_or(0..end, near)
    }
}

impl Op {
    /// The values that this operation reads or writes.
    pub fn values(&self) -> Vec<Value> {
        match *self {
            Self::Embed(Embed { output, .. }) | Self::Angles { output, .. } => vec![output],
            Self::Linear(Linear { input, lora: Some(lora), output, .. }) => {
                vec![input, lora.shrunk, lora.addend, output]
            }
            Self::Norm(Norm { input, output, .. })
            | Self::Linear(Linear { input, output, .. })
            | Self::Attention(Attention { query: input, output, .. }) => vec![input, output],
            Self::Rotate { value, angles, .. } => vec![value, angles],
            Self::NormHeads(NormHeads { value, .. }) => vec![value],
            Self::Store(Store { input, .. }) => vec![input],
        }
    }
}

impl Stage {
    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }
}

impl Program {
    pub fn matrix(&self, id: MatrixId) -> &Matrix {
        &self.matrices[id.0]
    }

    /// The size of the input vocabulary.
    pub fn vocabulary(&self) -> usize {
        let table = self.decoder.ops.iter().find_map(|op| match op {
            Op::Embed(Embed { table, index: Index::Token, .. }) => Some(self.matrix(*table)),
            _ => None,
        });
        table.map_or(0, Matrix::outputs)
    }

    /// The width of the head's output.
    pub fn outputs(&self) -> usize {
        self.head.width(self.head.output)
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.encoder.iter().chain([&self.decoder, &self.head])
    }

    /// Every write to the cache. Together they decide the size of a page.
    pub fn stores(&self) -> impl Iterator<Item = &Store> {
        self.stages().flat_map(|stage| &stage.ops).filter_map(|op| match op {
            Op::Store(store) => Some(store),
            _ => None,
        })
    }

    /// How many layers a page of the KV cache holds. Pages of both kinds of [`Memory`] are alike,
    /// and come from one pool.
    pub fn cache_layers(&self) -> usize {
        self.stores().map(|store| store.layer + 1).max().unwrap_or(0)
    }

    /// Every tensor that a checkpoint must have, some more than once.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let pieces = self.matrices.iter().flat_map(Matrix::pieces);
        let stored = pieces.filter(|piece| piece.origin != Origin::Sinusoids);
        stored.map(|piece| &piece.tensor).chain(self.vectors.iter().flat_map(Vector::tensors))
    }

    /// The tensors that are read only if a checkpoint has them.
    pub fn optional_tensors(&self) -> impl Iterator<Item = &Tensor> {
        let pieces = self.matrices.iter().flat_map(Matrix::pieces);
        let computed = pieces.filter(|piece| piece.origin == Origin::Sinusoids);
        let vectors = self.vectors.iter().filter_map(|vector| match vector {
            Vector::Optional(tensor) => Some(tensor),
            _ => None,
        });
        computed.map(|piece| &piece.tensor).chain(vectors)
    }
}
