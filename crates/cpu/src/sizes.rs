//! The memory that this back end needs, as pure functions. They are the same on every instruction
//! set.

use ir::{Capacity, Matrix, Op, Precision, Program, Sizes};

use crate::cache::CacheShape;
use crate::isa::{Isa, Kind};
use crate::linear::format::Geometry;
use crate::lora::{Groups, SlotShape};
use crate::simd::LANES;
use crate::simd::plain::Plain;
use crate::{attention, linear, pick, pool};

pub const CACHE_LINE: usize = 64;

/// Rows and a matrix's inputs are padded to a multiple of this, so inner loops have no tails.
pub const GRAIN: usize = 64;

#[inline(always)]
pub const fn padded(elements: usize) -> usize {
    elements.next_multiple_of(GRAIN)
}

#[derive(Clone, Copy, Debug)]
pub struct CpuSizes {
    pub precision: Precision,
    pub threads: usize,
}

impl CpuSizes {
    fn thread_scratch(program: &Program, capacity: &Capacity) -> usize {
        let length = capacity.own_length.max(capacity.source_length);
        let kernels = program.stages().flat_map(|stage| &stage.ops).map(|op| match op {
            Op::Linear(op) => linear::scratch_bytes(program.matrix(op.matrix).inputs()),
            Op::Attention(op) => attention::scratch_bytes(op.heads, length),
            _ => 0,
        });
        let loading = program.matrices.iter().map(linear::pack::staging_bytes);
        let most =
            kernels.chain(loading).fold(pick::scratch_bytes(capacity.vocabulary), usize::max);
        most.next_multiple_of(CACHE_LINE)
    }
}

impl Sizes for CpuSizes {
    fn matrix(&self, matrix: &Matrix) -> usize {
        Geometry::new(self.precision, Isa(Kind::Plain(Plain)), matrix).bytes()
    }

    fn slot(&self, matrix: &Matrix, rank: usize) -> usize {
        SlotShape::new(matrix, rank, self.precision.float).bytes
    }

    /// Padded, so that a whole SIMD vector can be read from any element, or from just past the
    /// last.
    fn vector(&self, elements: usize) -> usize {
        (elements + LANES) * size_of::<f32>()
    }

    fn row(&self, width: usize) -> usize {
        padded(width) * size_of::<f32>()
    }

    fn page(&self, program: &Program) -> usize {
        CacheShape::new(program, self.precision.float, 1).page_bytes()
    }

    fn scratch(&self, program: &Program, capacity: &Capacity) -> usize {
        self.threads * Self::thread_scratch(program, capacity)
    }

    fn host(&self, capacity: &Capacity) -> usize {
        capacity.decoder_rows * size_of::<pick::PickResult>()
            + Groups::bytes(capacity.decoder_rows.max(capacity.encoder_rows))
            + self.threads * pool::STACK_BYTES
    }
}
