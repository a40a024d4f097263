//! The memory that this back end needs, as pure functions. They are the same on every GPU.

use ir::{Capacity, Epilogue, Matrix, Op, Precision, Program, Region, Sizes};

use crate::exchange::Sum;
use crate::packing::{Packing, layer_bytes};
use crate::records::{Edit, PageCopy, Pick, PickResult, Row};

const MIB: usize = 1 << 20;
/// Weights pass through this much memory, on the host and on the device, as float32.
pub const LOADING_BYTES: usize = 16 * MIB;
/// The rows of one matrix instruction.
pub const TILE_ROWS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct CudaSizes {
    pub precision: Precision,
    /// The tensor-parallel size: how many devices' results are summed, this one included.
    pub peers: usize,
}

/// What the host and a device exchange in each step. Both have a copy, laid out alike.
#[derive(Clone, Copy, Debug)]
pub struct Tables {
    pub encoder: Region,
    pub decoder: Region,
    pub pages: Region,
    pub copies: Region,
    pub picks: Region,
    pub edits: Region,
    pub masks: Region,
    pub outcomes: Region,
}

/// The rest of a device's scratch, after its tables.
#[derive(Clone, Copy, Debug)]
pub struct Workspace {
    /// The input of a matrix product, as the matrix instructions take it, and each row's scale.
    pub staged: Region,
    pub row_scales: Region,
    /// This device's term of a sum, as float32, and then the buffers of its exchange.
    pub terms: Region,
}

/// Hands out regions one after another.
struct Cursor(usize);

impl Cursor {
    fn take<T>(&mut self, count: usize) -> Region {
        let offset = self.0.next_multiple_of(Region::ALIGNMENT);
        let region = Region { offset, bytes: count * size_of::<T>() };
        self.0 = region.end();
        region
    }
}

impl Tables {
    pub fn new(capacity: &Capacity) -> Self {
        let mut cursor = Cursor(0);
        let picks = capacity.head_width.map_or(capacity.decoder_rows, |_| capacity.logit_rows);
        Self {
            encoder: cursor.take::<Row>(capacity.encoder_rows),
            decoder: cursor.take::<Row>(capacity.decoder_rows),
            pages: cursor.take::<u32>(capacity.page_references()),
            copies: cursor.take::<PageCopy>(capacity.sequences),
            picks: cursor.take::<Pick>(capacity.decoder_rows),
            edits: cursor.take::<Edit>(capacity.edits),
            masks: cursor.take::<u32>(capacity.sequences * capacity.mask_words()),
            outcomes: cursor.take::<u8>(picks * Self::outcome_bytes(capacity)),
        }
    }

    /// The bytes that one pick returns: an [`PickResult`], or an encoder task's logits or hidden
    /// states.
    pub fn outcome_bytes(capacity: &Capacity) -> usize {
        capacity
            .head_width
            .map_or(size_of::<PickResult>(), |head_width| head_width * size_of::<f32>())
    }

    /// The size of the host's pinned copy, which also stages weights while they load.
    pub fn pinned_bytes(&self) -> usize {
        self.outcomes.end().max(LOADING_BYTES)
    }
}

impl CudaSizes {
    pub(crate) fn workspace(&self, program: &Program, capacity: &Capacity) -> Workspace {
        let encoder = program.encoder.iter().map(|stage| (stage, capacity.encoder_rows));
        let others =
            [(&program.decoder, capacity.decoder_rows), (&program.head, capacity.logit_rows)];
        let mut staged = 0;
        let mut scales = 0;
        let mut term = 0;
        for (stage, rows) in encoder.chain(others) {
            let padded = rows.next_multiple_of(TILE_ROWS);
            scales = scales.max(padded);
            for op in &stage.ops {
                let Op::Linear(op) = op else { continue };
                let packing = Packing::new(self.precision, program.matrix(op.matrix));
                staged = staged.max(padded * packing.staged_bytes());
                if op.epilogue == Epilogue::Add && self.peers > 1 {
                    term =
                        term.max(Sum::new(*self, rows, stage.width(op.output)).workspace_bytes());
                }
            }
        }
        let mut cursor = Cursor(Tables::new(capacity).outcomes.end());
        Workspace {
            staged: cursor.take::<u8>(staged),
            row_scales: cursor.take::<f32>(scales),
            terms: cursor.take::<u8>(term),
        }
    }
}

impl Sizes for CudaSizes {
    fn matrix(&self, matrix: &Matrix) -> usize {
        Packing::new(self.precision, matrix).bytes()
    }

    fn slot(&self, _: &Matrix, _: usize) -> usize {
        0
    }

    fn vector(&self, elements: usize) -> usize {
        elements * size_of::<f32>()
    }

    fn row(&self, width: usize) -> usize {
        width * size_of::<f32>()
    }

    fn page(&self, program: &Program) -> usize {
        program.cache_layers() * layer_bytes(program, self.precision.float)
    }

    fn scratch(&self, program: &Program, capacity: &Capacity) -> usize {
        self.workspace(program, capacity).terms.end().max(LOADING_BYTES)
    }

    /// For one step in flight: the pinned tables, and the picks' results as the scheduler reads
    /// them.
    fn host(&self, capacity: &Capacity) -> usize {
        Tables::new(capacity).pinned_bytes() + capacity.decoder_rows * size_of::<PickResult>()
    }
}
