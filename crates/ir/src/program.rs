//! A model as data: flat lists of coarse operations on rows of float32.
//!
//! An operation looks beyond its own row only through the paged KV cache, a recurrent state or the
//! rows of its own input, so a program does not care which other sequences a step has.

use std::borrow::Cow;
use std::ops::Range;

use crate::{Embed, Index, Matrix, Memory, Op, Origin, Pool, Store, Tensor, Vector};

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
    /// Turns a whole input into the [`crate::Memory::Source`] cache. Its self-attention borrows layer 0
    /// of that cache, which is free until its last operations fill every layer for the decoder.
    pub encoder: Option<Stage>,
    /// Runs on every decoder row. Its output is the residual stream before the final norm. A
    /// model such as BERT, which is only an encoder, is this stage over [`crate::Memory::Source`].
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

impl Stage {
    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    /// A model such as CLIP has a tower for texts and then one for images, which begins with this
    /// [`Op::Input`]. A step runs one or the other, and both end in the stage's output.
    pub fn second_tower(&self) -> Option<usize> {
        self.ops.iter().position(|op| matches!(op, Op::Input(_))).filter(|&start| start > 0)
    }

    /// The operations of each layer. A layer has one self-attention or one recurrence, and ends with
    /// the last sublayer before the next. The first includes the embeddings.
    pub fn layers(&self) -> Vec<Range<usize>> {
        let last_attention = self.ops.iter().rposition(|op| matches!(op, Op::Attention(_)));
        let mut bounds = Vec::new();
        let mut after_sum = 0;
        for (index, op) in self.ops.iter().enumerate() {
            // The stores that follow the last attention are an encoder's, for the decoder.
            let is_own_store = matches!(op, Op::Store(_)) && Some(index) < last_attention;
            if op.ends_sublayer() {
                after_sum = index + 1;
            } else if is_own_store || matches!(op, Op::DeltaRule(_)) {
                bounds.push(after_sum);
            }
        }
        bounds.push(after_sum);
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}

impl Program {
    pub fn matrix(&self, id: MatrixId) -> &Matrix {
        &self.matrices[id.0]
    }

    /// The size of the input vocabulary. A model for images alone has one token, which means nothing.
    pub fn vocabulary(&self) -> usize {
        let table = self.decoder.ops.iter().find_map(|op| match op {
            Op::Embed(Embed { table, index: Index::Token, .. }) => Some(self.matrix(*table)),
            _ => None,
        });
        table.map_or(1, Matrix::outputs)
    }

    /// How many [floats](crate::Batch::floats) a row may have.
    pub fn float_width(&self) -> usize {
        let of_stage = |stage: &Stage| {
            stage.ops.iter().find_map(|op| match op {
                Op::Input(op) => Some(stage.width(op.output)),
                _ => None,
            })
        };
        self.stages().find_map(of_stage).unwrap_or(0)
    }

    /// Whether the decoder's rows see only those before them.
    pub fn is_causal(&self) -> bool {
        self.is_recurrent() || self.stores().any(|store| store.memory == Memory::Own)
    }

    /// The width of the head's output.
    pub fn outputs(&self) -> usize {
        self.head.width(self.head.output)
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.encoder.iter().chain([&self.decoder, &self.head])
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.stages().flat_map(|stage| &stage.ops)
    }

    /// Every write to the cache. Together they decide the size of a page.
    pub fn stores(&self) -> impl Iterator<Item = &Store> {
        self.ops().filter_map(|op| if let Op::Store(store) = op { Some(store) } else { None })
    }

    /// How many layers a page of this pool holds. Pages of both kinds of [`crate::Memory`] are alike.
    pub fn cache_layers(&self, pool: Pool) -> usize {
        let own = self.stores().filter(|store| store.pool == pool);
        own.map(|store| store.layer + 1).max().unwrap_or(0)
    }

    /// The decoder's layers that keep something of a sequence: pages, or a recurrent state.
    pub fn stateful_layers(&self) -> usize {
        let recurrent = self.ops().filter(|op| matches!(op, Op::DeltaRule(_))).count();
        Pool::ALL.map(|pool| self.cache_layers(pool)).iter().sum::<usize>() + recurrent
    }

    /// Whether each sequence has a state, beside its pages.
    pub fn is_recurrent(&self) -> bool {
        self.ops().any(|op| matches!(op, Op::Convolve(_) | Op::DeltaRule(_)))
    }

    /// The widest window of the layers in [`Pool::Window`].
    pub fn window(&self) -> Option<usize> {
        let windows = self.ops().filter_map(|op| match op {
            Op::Attention(op) if op.pool() == Pool::Window => op.window,
            _ => None,
        });
        windows.max()
    }

    /// The length beyond which a sequence is [extended](crate::Extension).
    pub fn extends_after(&self) -> Option<usize> {
        self.ops()
            .find_map(|op| if let Op::Angles(op) = op { Some(op.extension?.after) } else { None })
    }

    /// The bytes of weights that one decoded row reads, given those of each whole matrix.
    pub fn bytes_read(&self, bytes: impl Fn(MatrixId) -> usize) -> usize {
        let products =
            self.decoder.ops.iter().chain(&self.head.ops).flat_map(|op| op.products(self));
        products.map(|(matrix, share)| (bytes(matrix) as f64 * share) as usize).sum()
    }

    /// Every tensor that a checkpoint must have, some more than once.
    pub fn tensors(&self) -> impl Iterator<Item = Cow<'_, Tensor>> {
        let of_vectors = self.vectors.iter().flat_map(Vector::tensors).map(Cow::Borrowed);
        self.matrices.iter().flat_map(Matrix::tensors).chain(of_vectors)
    }

    /// The tensors that are read only if a checkpoint has them.
    pub fn optional_tensors(&self) -> impl Iterator<Item = Cow<'_, Tensor>> {
        let pieces = self.matrices.iter().flat_map(Matrix::pieces);
        let computed = pieces.filter(|piece| piece.origin == Origin::Sinusoids);
        let vectors = self.vectors.iter().filter_map(|vector| match vector {
            Vector::Optional(tensor) => Some(tensor),
            _ => None,
        });
        computed.map(|piece| &piece.tensor).chain(vectors).map(Cow::Borrowed)
    }
}
