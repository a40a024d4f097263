//! The shapes of packed matrices and of the cache's pages.

use ir::{Float, Heads, Matrix, PAGE_TOKENS, Precision, Program, Quantization};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Float(Float),
    Int8,
    /// With a float16 scale for each channel in each block: 4.25 bits a weight.
    Int4,
}

/// A matrix is its tiles, each a run of blocks in the order that a warp's lanes read them, and
/// then a float32 scale for each channel.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub format: Format,
    pub tiles: usize,
    /// How many blocks each tile has.
    pub blocks: usize,
}

impl Packing {
    pub fn new(precision: Precision, matrix: &Matrix) -> Self {
        let format = match precision.quantization_of(matrix) {
            None => Format::Float(precision.float),
            Some(Quantization::Int4) => Format::Int4,
            Some(Quantization::Int8) => Format::Int8,
        };
        let tiles = matrix.outputs().div_ceil(TILE_OUTPUTS);
        Self { format, tiles, blocks: matrix.inputs().div_ceil(BLOCK_INPUTS) }
    }

    /// The offset, in bytes, at which the channels' scales begin.
    pub fn scales(self) -> usize {
        let weights = TILE_OUTPUTS * BLOCK_INPUTS;
        let block = match self.format {
            Format::Float(float) => weights * float.bytes(),
            Format::Int8 => weights,
            Format::Int4 => weights / 2 + TILE_OUTPUTS * Float::Float16.bytes(),
        };
        self.tiles * self.blocks * block
    }

    pub fn bytes(self) -> usize {
        self.scales() + self.tiles * TILE_OUTPUTS * size_of::<f32>()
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
            Format::Int8 | Format::Int4 => Float::Float16,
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

pub fn padded_head(heads: Heads) -> usize {
    heads.size.next_multiple_of(HEAD_GRAIN)
}

/// The bytes of one layer of a page: for each key-value head, its keys and then its values.
pub fn layer_bytes(program: &Program, float: Float) -> usize {
    let elements = program.stores().map(|store| store.heads.key_value * padded_head(store.heads));
    2 * PAGE_TOKENS * elements.max().unwrap_or(0) * float.bytes()
}
