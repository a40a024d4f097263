//! The memory that this back end needs, as pure functions. They are the same on every GPU.

use ir::{Capacity, Epilogue, Matrix, Op, Precision, Program, Region, Sizes};

use crate::exchange::Sum;
use crate::lora::SlotShape;
use crate::packing::{GROUP_ROWS, Packing, layer_bytes};
use crate::records::{Candidate, Edit, MAX_CANDIDATES, PageCopy, Pick, PickResult, Row, Tile};
use crate::tiles::{Tiling, most_tiles};

const MIB: usize = 1 << 20;
/// Weights pass through this much memory, on the host and on the device, as float32.
pub const LOADING_BYTES: usize = 16 * MIB;
/// With more rows than this, a product has enough blocks without giving each part its own.
pub const MOST_SPLIT_ROWS: usize = 128;
/// The tiles' table begins with where each of its three lists begins, and where the last ends.
pub const LIST_BOUNDS: usize = 4;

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
    /// Attention's tiles: for the encoder, the decoder's own tokens, and the decoder's source.
    pub tiles: Region,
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
    /// Results that wait to be joined: of a product's parts, or of attention's chunks.
    pub partials: Region,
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
            tiles: cursor.take::<u8>(Self::tile_bytes(most_tiles(capacity))),
            copies: cursor.take::<PageCopy>(capacity.sequences),
            picks: cursor.take::<Pick>(capacity.decoder_rows),
            edits: cursor.take::<Edit>(capacity.edits),
            masks: cursor.take::<u32>(capacity.sequences * capacity.mask_words()),
            outcomes: cursor.take::<u8>(picks * Self::outcome_bytes(capacity)),
        }
    }

    pub fn tile_bytes(tiles: usize) -> usize {
        LIST_BOUNDS * size_of::<u32>() + tiles * size_of::<Tile>()
    }

    /// The bytes of a [`PickResult`] with `room` for this many candidates.
    pub const fn pick_bytes(room: usize) -> usize {
        size_of::<PickResult>() + room * size_of::<Candidate>()
    }

    /// The most bytes that one pick returns: its candidates, or an encoder task's logits or hidden
    /// states.
    pub fn outcome_bytes(capacity: &Capacity) -> usize {
        let most = Self::pick_bytes(2 * MAX_CANDIDATES);
        capacity.head_width.map_or(most, |head_width| head_width * size_of::<f32>())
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
        let tiling = Tiling::new(program, self.precision.float, capacity);
        let mut partials = tiling.slots * tiling.slot_floats;
        for (stage, rows) in encoder.chain(others) {
            let padded = rows.next_multiple_of(GROUP_ROWS);
            scales = scales.max(padded);
            for op in &stage.ops {
                let Op::Linear(op) = op else { continue };
                let packing = Packing::new(self.precision, program.matrix(op.matrix));
                staged = staged.max(padded * packing.staged_bytes());
                partials = partials.max(packing.partial_floats(rows.min(MOST_SPLIT_ROWS)));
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
            partials: cursor.take::<f32>(partials),
            terms: cursor.take::<u8>(term),
        }
    }
}

impl Sizes for CudaSizes {
    fn matrix(&self, matrix: &Matrix) -> usize {
        Packing::new(self.precision, matrix).bytes()
    }

    fn slot(&self, matrix: &Matrix, rank: usize) -> usize {
        SlotShape::new(matrix, rank, self.precision.float).bytes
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
        let result = Tables::pick_bytes(2 * MAX_CANDIDATES) + size_of::<u32>();
        Tables::new(capacity).pinned_bytes() + capacity.decoder_rows * result
    }
}
