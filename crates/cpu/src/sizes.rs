//! The memory that this back end needs, as pure functions. They are the same on every instruction
//! set.

use ir::{Capacity, Matrix, Op, Pool, Precision, Program, Sizes, Stage};

use crate::cache::CacheShape;
use crate::isa::{Isa, Kind};
use crate::linear::format::Geometry;
use crate::linear::pack::Staging;
use crate::lora::{Groups, SlotShape};
use crate::simd::LANES;
use crate::simd::plain::Plain;
use crate::{attention, experts, linear, pick, pool, recurrent};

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
    /// An operation's scratch: what the threads share, and what each has to itself.
    fn scratch_of(program: &Program, capacity: &Capacity, op: &Op) -> (usize, usize) {
        let product = |id| linear::scratch_bytes(program.matrix(id).inputs());
        match op {
            Op::Linear(op) => (0, product(op.matrix)),
            Op::Experts(op) => {
                let rows = capacity.decoder_rows.max(capacity.encoder_rows);
                (experts::shared_bytes(program, op, rows), product(op.up).max(product(op.down)))
            }
            Op::Attention(op) => (
                0,
                attention::scratch_bytes(op.heads, capacity.own_length.max(capacity.source_length)),
            ),
            Op::Embed(_)
            | Op::Input(_)
            | Op::Unfold(_)
            | Op::Mean(_)
            | Op::Norm(_)
            | Op::Multiply(_)
            | Op::Angles(_)
            | Op::Rotate(_)
            | Op::NormHeads(_)
            | Op::Store(_)
            | Op::Convolve(_)
            | Op::DeltaRule(_) => (0, 0),
        }
    }
}

impl Sizes for CpuSizes {
    fn matrix(&self, matrix: &Matrix) -> usize {
        matrix.experts * Geometry::new(self.precision, Isa(Kind::Plain(Plain)), matrix).bytes()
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

    fn page(&self, program: &Program, pool: Pool) -> usize {
        CacheShape::new(program, self.precision, pool, 1).page_bytes()
    }

    fn state(&self, stage: &Stage, op: &Op) -> usize {
        match op {
            Op::Convolve(op) => recurrent::convolution_bytes(stage.width(op.input)),
            Op::DeltaRule(op) => recurrent::delta_bytes(op.heads),
            _ => 0,
        }
    }

    fn scratch(&self, program: &Program, capacity: &Capacity) -> usize {
        let kernels = program.ops().map(|op| Self::scratch_of(program, capacity, op));
        let staging = |matrix| (0, Staging::new(matrix, self.precision.format_of(matrix)).bytes());
        let picking = (0, pick::scratch_bytes(capacity.vocabulary));
        let needs = kernels.chain(program.matrices.iter().map(staging)).chain([picking]);
        let bytes = |(shared, own): (usize, usize)| {
            shared + self.threads * own.next_multiple_of(CACHE_LINE)
        };
        needs.map(bytes).max().unwrap_or(0)
    }

    fn host(&self, capacity: &Capacity) -> usize {
        capacity.decoder_rows * size_of::<pick::PickResult>()
            + Groups::bytes(capacity.decoder_rows.max(capacity.encoder_rows))
            + self.threads * pool::STACK_BYTES
    }
}
