//! The memory that this back end needs, as pure functions. They are the same on every GPU.

use ir::{Capacity, Matrix, Op, Pool, Precision, Program, Region, Sizes, Stage};

use crate::exchange::{Sum, summed};
use crate::lora::SlotShape;
use crate::ops::Routes;
use crate::packing::{Cached, GROUP_ROWS, Packing, layer_bytes};
use crate::records::{
    Band, Candidate, DELTA_COLUMNS, Edit, MAX_CANDIDATES, MOST_KEY_SIZE, MOST_TAPS, PageCopy, Pick,
    PickResult, Route, Row, Tile,
};
use crate::tiles::{Tiling, most_tiles};

const MIB: usize = 1 << 20;
/// Weights pass through this much memory, on the host and on the device.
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
    /// The floats of the encoder's rows, and of the decoder's.
    pub floats: [Region; 2],
    /// These and the copies are for each pool.
    pub pages: [Region; 2],
    /// Attention's tiles: for the encoder, the decoder's own tokens, and the decoder's source.
    pub tiles: Region,
    pub copies: [Region; 2],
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
    /// Results that wait to be joined: of a product's parts, or of attention's chunks, or of
    /// a row's experts.
    pub partials: Region,
    pub routes: Region,
    pub bands: Region,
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
            floats: [capacity.encoder_rows, capacity.decoder_rows]
                .map(|rows| cursor.take::<f32>(rows * capacity.float_width)),
            pages: Pool::ALL.map(|pool| {
                cursor.take::<u32>(capacity.pages_of(pool).min(1) * capacity.page_references())
            }),
            tiles: cursor.take::<u8>(Self::tile_bytes(most_tiles(capacity))),
            copies: Pool::ALL.map(|_| cursor.take::<PageCopy>(capacity.sequences)),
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
        let mut routes = 0;
        let tiling = Tiling::new(program, Cached::of(self.precision).float(), capacity);
        let mut partials = tiling.slots * tiling.slot_floats;
        for (stage, rows) in encoder.chain(others) {
            for op in &stage.ops {
                if let Some(total) = summed(op).filter(|_| self.peers > 1) {
                    term = term
                        .max(Sum::new(*self, rows, stage.width(total.stream)).workspace_bytes());
                }
                for (id, _) in op.products(program) {
                    let matrix = program.matrix(id);
                    let packing = Packing::new(self.precision, matrix);
                    let (places, waiting) = if let Op::Experts(op) = op {
                        let most = Routes { count: rows * op.chosen, experts: matrix.experts };
                        routes = routes.max(most.count);
                        (most.places(), most.places() * matrix.width())
                    } else {
                        (
                            rows.next_multiple_of(GROUP_ROWS),
                            packing.partial_floats(rows.min(MOST_SPLIT_ROWS)),
                        )
                    };
                    scales = scales.max(places);
                    staged = staged.max(places * packing.staged_bytes());
                    partials = partials.max(waiting);
                }
            }
        }
        let mut cursor = Cursor(Tables::new(capacity).outcomes.end());
        Workspace {
            staged: cursor.take::<u8>(staged),
            row_scales: cursor.take::<f32>(scales),
            partials: cursor.take::<f32>(partials),
            routes: cursor.take::<Route>(routes),
            bands: cursor.take::<Band>(routes),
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

    fn page(&self, program: &Program, pool: Pool) -> usize {
        program.cache_layers(pool) * layer_bytes(program, self.precision)
    }

    fn state(&self, stage: &Stage, op: &Op) -> usize {
        let floats = match op {
            Op::Convolve(op) => (MOST_TAPS - 1) * stage.width(op.input),
            Op::DeltaRule(ir::DeltaRule { heads, .. }) => {
                heads.values * heads.value_size.next_multiple_of(DELTA_COLUMNS) * MOST_KEY_SIZE
            }
            _ => 0,
        };
        floats * size_of::<f32>()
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
