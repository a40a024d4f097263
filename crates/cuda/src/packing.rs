//! The shapes of packed matrices and of the cache's pages.

use ir::{Float, Format, Fp8, Heads, Matrix, PAGE_TOKENS, Precision, Program};

use crate::records::MOST_PARTS;

/// The output channels of one matrix instruction. A gated matrix has eight gates in each tile,
/// then their eight partners, so that one thread ends with both.
pub const TILE_OUTPUTS: usize = 16;
/// The rows of one matrix instruction.
pub const GROUP_ROWS: usize = 8;
/// The inputs that a warp reads of a tile at once, and the group that shares a scale in int4.
pub const BLOCK_INPUTS: usize = 64;
/// In the cache, heads are padded to a multiple of this.
const HEAD_GRAIN: usize = 32;
/// Enough warps that their loads keep any GPU's memory busy.
const BUSY_WARPS: usize = 1024;
/// The fewest blocks that are worth the start and the end of a part.
const LEAST_PART_BLOCKS: usize = 8;

/// A matrix is its experts' tiles, each a run of blocks in the order that a warp's lanes read them.
/// Then comes a float32 scale for each channel, and if the inputs are reordered, each expert's order.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub format: Format,
    pub experts: usize,
    /// How many tiles each expert has, and how many blocks each tile.
    pub tiles: usize,
    pub blocks: usize,
    /// The length of an order. Zero if the inputs are not reordered.
    pub order: usize,
}

impl Packing {
    pub fn new(precision: Precision, matrix: &Matrix) -> Self {
        Self {
            format: precision.format_of(matrix),
            experts: matrix.experts,
            tiles: matrix.outputs().div_ceil(TILE_OUTPUTS),
            blocks: matrix.inputs().div_ceil(BLOCK_INPUTS),
            order: if precision.reorders(matrix) { matrix.inputs() } else { 0 },
        }
    }

    /// The offset, in bytes, at which the channels' scales begin.
    pub fn scales(self) -> usize {
        // What each channel has in a block beside its weights.
        let halves = match self.format {
            Format::Float(_) | Format::Int8 => 0,
            Format::Int4 { has_zeros: false } => 1,
            Format::Int4 { has_zeros: true } | Format::Grouped(_) => 2,
        };
        let block = BLOCK_INPUTS * self.format.bits() / 8 + halves * Float::Float16.bytes();
        self.experts * self.tiles * self.blocks * TILE_OUTPUTS * block
    }

    /// The offset at which the orders begin.
    pub fn orders(self) -> usize {
        self.scales() + self.experts * self.tiles * TILE_OUTPUTS * size_of::<f32>()
    }

    pub fn bytes(self) -> usize {
        self.orders() + self.experts * self.order * size_of::<u32>()
    }

    /// How many parts each sum is made of: 1, 2 or 4. A matrix with few tiles needs more, to give
    /// enough warps work. The parts decide the rounding, so they depend on nothing but the shape.
    pub fn parts(self) -> usize {
        let wanted = BUSY_WARPS.div_ceil(self.tiles).next_power_of_two().min(MOST_PARTS);
        wanted.min(1 << (self.blocks / LEAST_PART_BLOCKS).max(1).ilog2())
    }

    /// The dtype in which the matrix instructions take its input.
    pub fn input(self) -> Float {
        match self.format {
            Format::Float(float) => float,
            Format::Int8 | Format::Int4 { has_zeros: _ } | Format::Grouped(_) => Float::Float16,
        }
    }

    /// The bytes of one row of that input.
    pub fn staged_bytes(self) -> usize {
        self.blocks * BLOCK_INPUTS * self.input().bytes()
    }

    /// The floats that hold the sums of `rows` rows, if each part has blocks of its own.
    pub fn partial_floats(self, rows: usize) -> usize {
        let parts = self.parts();
        if parts > 1 {
            parts * self.tiles * TILE_OUTPUTS * rows.next_multiple_of(GROUP_ROWS)
        } else {
            0
        }
    }
}

/// The dtype of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cached {
    Float(Float),
    Fp8(Fp8),
}

impl Cached {
    pub fn of(precision: Precision) -> Self {
        precision.cache.map_or(Self::Float(precision.float), Self::Fp8)
    }

    /// The dtype that attention multiplies in.
    pub fn float(self) -> Float {
        match self {
            Self::Float(float) => float,
            Self::Fp8(_) => Float::Float16,
        }
    }
}

pub fn padded_head(heads: Heads) -> usize {
    heads.size.next_multiple_of(HEAD_GRAIN)
}

/// The bytes of one layer of a page: for each key-value head, its keys and then its values.
pub fn layer_bytes(program: &Program, precision: Precision) -> usize {
    let elements = program.stores().map(|store| store.heads.key_value * padded_head(store.heads));
    2 * PAGE_TOKENS * elements.max().unwrap_or(0) * precision.cache_bytes()
}
