//! The operations that programs are made of.
//!
//! Whatever treats them all matches on every one and every field, with no wildcard, so that a new
//! one cannot be passed over in silence.

use std::ops::Range;

use crate::{Lora, MatrixId, Value, VectorId};

/// An operation never writes a value that it reads, unless it says "in place" or "adds to".
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Embed(Embed),
    Input(Input),
    Unfold(Unfold),
    Mean(Mean),
    Norm(Norm),
    Linear(Linear),
    Experts(Experts),
    Multiply(Multiply),
    Angles(Angles),
    Rotate(Rotate),
    NormHeads(NormHeads),
    Store(Store),
    Attention(Attention),
    Convolve(Convolve),
    DeltaRule(DeltaRule),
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
    /// The same for a sequence that grows by a token at a time, where padding tokens count too.
    PaddedPosition {
        pad: u32,
    },
    /// The token type, which indexes a table of two entries: see [`crate::Batch::segments`].
    Segment,
}

/// Copies each row's [floats](crate::Batch::floats), such as the pixels of a patch. A row that has
/// none gets zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub output: Value,
}

/// Gives each row its neighbours' columns, so that a [`Linear`] can be a convolution. With an input's
/// rows laid end to end, a row gets as many columns as `output` has, from `before` ahead of its own.
/// Beyond the input's ends they are zeros.
///
/// This and [`Mean`] are for inputs that are whole in their step. They take rows for
/// [one input](crate::Batch::run_of) as far as their positions run on.
#[derive(Clone, Debug, PartialEq)]
pub struct Unfold {
    pub input: Value,
    pub before: usize,
    /// Adds to `output` instead of replacing it.
    pub add: bool,
    pub output: Value,
}

/// Gives the row at position 0 the mean of its input's rows, less the first `skipped`. Other rows get
/// zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Mean {
    pub input: Value,
    pub skipped: usize,
    pub output: Value,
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
    /// Adds to `output` instead of replacing it. Such a norm has no shift, and a gain of one.
    pub add: bool,
    pub output: Value,
}

/// QK-norm: normalizes and scales the query heads and the key heads of `value`, in place.
#[derive(Clone, Debug, PartialEq)]
pub struct NormHeads {
    pub kind: NormKind,
    pub value: Value,
    /// There may be no key heads.
    pub heads: Heads,
    pub extent: Extent,
    pub scales: VectorId,
    pub epsilon: f32,
}

/// What a [`NormHeads`] normalizes at once, and which scales it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Each head. The scales are those of any query head, and then those of any key head.
    Shared,
    /// Each head, with a scale for every column.
    Head,
    /// All the queries together, and all the keys, with a scale for every column.
    Together,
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
    /// Whether it ends a sublayer. Under tensor parallelism it is then row parallel, and the devices'
    /// results are summed. Its epilogue is [`Epilogue::None`] or [`Epilogue::Add`].
    pub reduce: bool,
    pub output: Value,
}

/// A mixture of experts. Each row goes through the MLPs of the experts that have its highest
/// `logits`, the first of equals. Their results are weighted by a softmax, summed from the likeliest
/// down, and added to `output`. Under tensor parallelism the devices' results are summed.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub input: Value,
    /// One for each expert.
    pub logits: Value,
    /// How many experts a row has.
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts only.
    pub renormalizes: bool,
    /// Each expert's gate and up projection. A bias has each expert's in turn.
    pub up: MatrixId,
    pub up_bias: Option<VectorId>,
    pub epilogue: Epilogue,
    pub down: MatrixId,
    pub down_bias: Option<VectorId>,
    pub output: Value,
}

/// The most experts that a layer has, and that a row has.
pub const MOST_EXPERTS: usize = 1024;
pub const MOST_CHOSEN: usize = 32;

/// Multiplies `value` in place. `by` is as wide, or has one column for all.
#[derive(Clone, Debug, PartialEq)]
pub struct Multiply {
    pub by: Value,
    pub value: Value,
}

/// RoPE's angles. For `n` frequencies, writes `n` cosines and then `n` sines of position ×
/// frequency, each times `gain`.
#[derive(Clone, Debug, PartialEq)]
pub struct Angles {
    pub frequencies: VectorId,
    pub extension: Option<Extension>,
    pub gain: f32,
    pub output: Value,
}

/// LongRoPE: every row of a sequence that has more than `after` tokens has these frequencies instead.
/// [`crate::Batch::extended`] marks those rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extension {
    pub after: usize,
    pub frequencies: VectorId,
}

/// Applies RoPE to the first `heads` heads of `value`, in place. It turns as many of a head's first
/// columns as `angles` has, and leaves the rest.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotate {
    pub value: Value,
    pub heads: usize,
    pub size: usize,
    pub pairs: Pairs,
    pub angles: Value,
}

/// Which two columns are turned together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// Each of the first half, and its counterpart in the second.
    Halves,
    Neighbours,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    None,
    Activate(Activation),
    /// A gated MLP, such as SwiGLU: the activated first section times the second. The output is
    /// half as wide as the matrix.
    Gate(Activation),
    /// gpt-oss's gate: `g × σ(slope × g) × (u + 1)`, with `g` at most `limit`, and `u` within
    /// `±limit`.
    ClampedGate {
        slope: f32,
        limit: f32,
    },
    /// Adds to `output`, the residual stream.
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Relu,
    /// The exact GELU, through the error function.
    Gelu,
    /// GELU's tanh approximation.
    GeluTanh,
    /// CLIP's `x × σ(1.702x)`.
    QuickGelu,
    Silu,
    Tanh,
    Sigmoid,
    /// `c × tanh(x / c)`.
    Softcap(f32),
    /// Keeps `x` within `±c`.
    Clamp(f32),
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

/// The KV cache has two pools of pages, each with its own numbering of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// It keeps every token.
    Main,
    /// For causal attention in a sliding window. It need keep only the latest tokens.
    Window,
}

impl Pool {
    pub const ALL: [Self; 2] = [Self::Main, Self::Window];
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
    pub pool: Pool,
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
    /// An attention sink for each query head: one more score in the softmax, which has no value.
    pub sinks: Option<VectorId>,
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
    /// ALiBi: `slope × (key position − query position)`, with a slope for each query head.
    Alibi {
        slopes: VectorId,
    },
    /// Falcon's ALiBi: `bf16(slope × bf16(key position)) × scale`. The models were trained with that
    /// rounding, and transformers keeps it even in float32.
    RoundedAlibi {
        slopes: VectorId,
    },
    /// DeBERTa's: `(query · K + key · Q) × scale`, where `K` and `Q` depend on the distance. `table`
    /// is `[K or Q, heads × size, 2 × reach + 1]`, with its last dimension as in [`Self::Relative`].
    /// `reach` is at least the longest input, rounded up to whole pages.
    Disentangled {
        table: VectorId,
        reach: usize,
    },
}

/// A causal convolution of each column over a sequence's latest `taps` rows, followed by SiLU. The
/// rows before the step's are part of the sequence's [state](crate::Batch::states).
#[derive(Clone, Debug, PartialEq)]
pub struct Convolve {
    pub input: Value,
    /// `[columns, taps]`, the oldest row's first.
    pub weights: VectorId,
    pub taps: usize,
    pub output: Value,
}

pub const MOST_TAPS: usize = 4;

/// Linear attention by the gated delta rule (Yang et al., 2024). Each value head has a matrix `S` in
/// the sequence's [state](crate::Batch::states), which is zero at first. A row makes it
/// `S ← d·S + β·k(v − d·Sᵀk)ᵀ`, and gives `Sᵀq / √size`. Queries and keys are normalized to length one.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaRule {
    /// Queries, keys and values.
    pub input: Value,
    /// `b` for each value head, and then `a`: `β = σ(b)`, and `d = exp(−e^rate × softplus(a + shift))`.
    pub gates: Value,
    pub rates: VectorId,
    pub shifts: VectorId,
    pub heads: DeltaHeads,
    pub output: Value,
}

/// Consecutive value heads share a query head and a key head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    pub keys: usize,
    pub key_size: usize,
    pub values: usize,
    pub value_size: usize,
}

impl DeltaRule {
    /// What is added to the sum of squares of a query or a key.
    pub const EPSILON: f32 = 1e-6;
    pub const MOST_KEY_SIZE: usize = 128;
}

impl DeltaHeads {
    /// The widths of the queries, the keys and the values.
    pub const fn widths(self) -> [usize; 3] {
        [self.keys * self.key_size, self.keys * self.key_size, self.values * self.value_size]
    }

    /// The columns where a value head's query, key and value begin.
    pub const fn columns(self, head: usize) -> [usize; 3] {
        let query = head / (self.values / self.keys) * self.key_size;
        let keys = self.keys * self.key_size;
        [query, keys + query, 2 * keys + head * self.value_size]
    }
}

impl Bias {
    /// Its table or its slopes, which have a part for each query head.
    pub fn vector(mut self) -> Option<VectorId> {
        self.vector_mut().copied()
    }

    pub fn vector_mut(&mut self) -> Option<&mut VectorId> {
        match self {
            Self::None => None,
            Self::Relative { table: id, reach: _ }
            | Self::Disentangled { table: id, reach: _ }
            | Self::Alibi { slopes: id }
            | Self::RoundedAlibi { slopes: id } => Some(id),
        }
    }
}

impl Epilogue {
    pub const fn is_gate(self) -> bool {
        matches!(self, Self::Gate(_) | Self::ClampedGate { .. })
    }
}

impl NormHeads {
    /// For the queries and then the keys: how many runs of columns are normalized, and their size.
    pub fn runs(&self) -> [(usize, usize); 2] {
        let Heads { query, key_value, size } = self.heads;
        [query, key_value].map(|count| match self.extent {
            Extent::Shared | Extent::Head => (count, size),
            Extent::Together => (1, count * size),
        })
    }

    /// The columns of each run, and where its scales begin.
    pub fn each_run(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let [(queries, query_size), (keys, key_size)] = self.runs();
        (0..queries + keys).map(move |run| {
            let (start, size, shared) = match run.checked_sub(queries) {
                None => (run * query_size, query_size, 0),
                Some(key) => (queries * query_size + key * key_size, key_size, query_size),
            };
            (start..start + size, if self.extent == Extent::Shared { shared } else { start })
        })
    }
}

impl Heads {
    /// Query heads per key-value head.
    pub const fn group(self) -> usize {
        self.query / self.key_value
    }
}

impl Attention {
    pub fn pool(&self) -> Pool {
        if self.window.is_some() && self.memory == Memory::Own { Pool::Window } else { Pool::Main }
    }

    /// The keys that the row at `position` sees, in a page table that holds `length`.
    pub fn visible(&self, position: usize, length: usize) -> Range<usize> {
        let end = if self.memory == Memory::Own { position + 1 } else { length };
        let near = |window| (position + 1).saturating_sub(window)..end.min(position + window);
        self.window.map_or(0..end, near)
    }
}
