//! Programs, steps, and the contract between the engine and a device.
//!
//! A model is a [`Program`]. A planner gives each of its buffers a place in a [`Layout`], using
//! a device's [`Sizes`]. A scheduler describes work as a [`Step`], which a [`Backend`] runs.

mod backend;
mod layout;
mod lora;
mod pick;
mod precision;
mod program;
mod shard;
mod step;
mod weights;

pub use backend::{Backend, Fault};
pub use layout::{Capacity, Layout, Region, Sizes};
pub use lora::{AdapterSource, Lora, LowRank, RANK_GRAIN, Slot};
pub use pick::{
    Candidate, Edit, Favored, MAX_CANDIDATES, Pick, Picked, Sampling, noise, noise_ceiling,
};
pub use precision::{Float, Precision, Quantization};
pub use program::{
    Activation, Attention, Bias, Embed, Epilogue, Heads, Index, Linear, MatrixId, Memory, Norm,
    NormHeads, NormKind, Op, Program, Stage, Store, Value, VectorId,
};
pub use shard::{Shards, Split, Subgraph};
pub use step::{Batch, INTERRUPTING_ROWS, PAGE_TOKENS, PageCopy, Span, Step};
pub use weights::{Matrix, Origin, Piece, ReadError, Tensor, TensorSource, Vector};
