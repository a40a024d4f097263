//! Programs, steps, and the contract between the engine and a device.
//!
//! A model is a [`Program`]. A planner gives each of its buffers a place in a [`Layout`], using
//! a device's [`Sizes`]. A scheduler describes work as a [`Step`], which a [`Backend`] runs.

mod backend;
mod derived;
mod format;
mod layout;
mod levels;
mod lora;
mod op;
mod operands;
mod pick;
mod precision;
mod program;
mod rounding;
mod shard;
mod step;
mod weights;

pub use backend::{Backend, Fault};
pub use derived::{Derived, Formula, LayerNorm};
pub use format::{Code, Format, GROUP, Quantized, Table};
pub use layout::{Capacity, Layout, Region, Sizes};
pub use levels::{Channel, ChannelMut, Group, PackedTensor};
pub use lora::{AdapterSource, Lora, LowRank, RANK_GRAIN, Slot};
pub use op::{
    Activation, Angles, Attention, Bias, Convolve, DeltaHeads, DeltaRule, Embed, Epilogue, Experts,
    Extension, Extent, Heads, Index, Input, Linear, MOST_CHOSEN, MOST_EXPERTS, MOST_TAPS, Mean,
    Memory, Multiply, Norm, NormHeads, NormKind, Op, Pairs, Pool, Rotate, Store, Unfold,
};
pub use operands::Operands;
pub use pick::{
    Candidate, Edit, Favored, MAX_CANDIDATES, Pick, Picked, Sampling, noise, noise_ceiling,
};
pub use precision::{Float, Fp8, Precision, Quantization};
pub use program::{MatrixId, Program, Stage, Value, VectorId};
pub use shard::{Shards, Split, Subgraph};
pub use step::{Batch, INTERRUPTING_ROWS, PAGE_TOKENS, PageCopy, Span, Step, first_in_window};
pub use weights::{EXPERT, Matrix, Origin, Piece, ReadError, Tensor, TensorSource, Vector};
