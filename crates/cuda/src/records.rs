//! All that the host and the kernels must agree on, declared once for both languages.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

/// The address of a buffer on a device, and its bytes. Zero is null. A GPU ignores the size, and the
/// emulator checks every access against it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Ptr<T>(pub u64, u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub const NULL: Self = Self::new(0, 0);

    pub const fn new(address: u64, bytes: usize) -> Self {
        Self(address, bytes as u64, PhantomData)
    }

    /// The buffer without its first `count` items.
    pub const fn skip(self, count: usize) -> Self {
        let bytes = (count * size_of::<T>()) as u64;
        Self(self.0 + bytes, self.1.saturating_sub(bytes), PhantomData)
    }

    /// Only the first `count` items, which the buffer must have.
    pub const fn take(self, count: usize) -> Self {
        assert!((count * size_of::<T>()) as u64 <= self.1, "a buffer is too small");
        Self::new(self.0, count * size_of::<T>())
    }

    pub const fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, self.1, PhantomData)
    }
}

/// What one lane loads at once.
type Words = [u32; 4];

/// Declares each item in Rust, and as C++ in the string `$source`.
macro_rules! shared {
    ($source:ident:
        $(const $constant:ident: $kind:ty = $value:literal;)*
        $($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $($(#[$meta])* #[derive(Clone, Copy)] #[repr(C)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* })*

        pub const $source: &str = concat!(
            $("constexpr u32 ", stringify!($constant), " = ", stringify!($value), ";\n",)*
            $("struct ", stringify!($name), " { ",
                $(stringify!($type), " ", stringify!($field), "; ",)* "};\n",)*
        );
    };
}

const _: () = assert!(MAX_CANDIDATES == ir::MAX_CANDIDATES && ir::PAGE_TOKENS == 16);
const _: () = assert!(MOST_EXPERTS == ir::MOST_EXPERTS && ir::MOST_CHOSEN <= 32);
const _: () = assert!(MOST_TAPS == ir::MOST_TAPS && MOST_KEY_SIZE == ir::DeltaRule::MOST_KEY_SIZE);

shared! { TABLES:
    const NONE: u32 = 0xffffffff;
    const MAX_CANDIDATES: usize = 128;
    const CHUNK_KEYS: usize = 256;
    const TILE_QUERIES: usize = 64;
    const ADD: u32 = 0;
    const PENALIZE: u32 = 1;
    const BOOST: u32 = 2;

    /// The page table that one row attends through. A row that only pads a step has a length of
    /// zero.
    #[derive(Pod, Zeroable)]
    struct Reach {
        /// Where the table starts among the step's pages.
        pages: u32,
        length: u32,
        /// Whether each of the row's chunks has a block of its own, and where their results begin.
        is_split: u32,
        first_slot: u32,
    }

    /// Rows that share a page table, and one chunk of its keys, or [`NONE`] for all.
    #[derive(Pod, Zeroable)]
    struct Tile { first_row: u32, rows: u32, chunk: u32, }

    #[derive(Pod, Zeroable)]
    struct Row {
        token: u32, position: u32, segment: u32, slot: u32, own: Reach, source: Reach,
        is_extended: u32, has_floats: u32,
        /// The first row of a sequence has its recurrent state, and its count of rows in this step.
        state: u32, run: u32,
    }

    #[derive(Pod, Zeroable)]
    struct PageCopy { from: u32, to: u32, }

    /// An [`ir::Pick`], with [`NONE`] for what it lacks. Its [`PickResult`] goes `result` bytes
    /// into the step's outcomes.
    #[derive(Pod, Zeroable)]
    struct Pick {
        stream: u64, row: u32, beam: u16, unnormalized: u16, first_edit: u32, end_edit: u32,
        favored: u32, favor: f32,
        mask: u32, forced: u32, scored: u32, candidates: u32, alternatives: u32,
        sampling: u32, temperature: f32, top_k: u32, top_p: f32, min_p: f32, typical_p: f32,
        epsilon_cutoff: f32, eta_cutoff: f32, keep: u32, timestamps: u32, result: u32,
    }

    #[derive(Pod, Zeroable)]
    struct Edit { kind: u32, token: u32, amount: f32, }

    #[derive(Pod, Zeroable)]
    struct Candidate { token: u32, logprob: f32, key: f32, }

    /// It is followed by `room` for as many [`Candidate`]s as the pick asked for. That holds the
    /// candidates, and then the alternatives.
    #[derive(Pod, Zeroable)]
    struct PickResult { room: u32, broken: u32, scored: f32, candidates: u32, alternatives: u32, }
}

// Each kernel takes one of these. A `u32` with the name of a property is a boolean.
shared! { ARGUMENTS:
    const LORA_ROWS: usize = 4;
    const LORA_RANKS: usize = 8;
    const PACKET_COLUMNS: usize = 256;
    const IDENTITY: u32 = 0;
    const RELU: u32 = 1;
    const GELU: u32 = 2;
    const GELU_TANH: u32 = 3;
    const SILU: u32 = 4;
    const TANH: u32 = 5;
    const SIGMOID: u32 = 6;
    const SOFTCAP: u32 = 7;
    const CLAMP: u32 = 8;
    const CLAMPED_GATE: u32 = 9;
    const QUICK_GELU: u32 = 10;
    // What a module's `CODE` may be.
    const UNGROUPED: u32 = 0;
    const INT4: u32 = 1;
    const INT4_WITH_ZEROS: u32 = 2;
    const GROUPED_INT8: u32 = 3;
    const GROUPED_FP8: u32 = 4;
    const GROUPED_TABLE: u32 = 5;
    const BY_TOKEN: u32 = 0;
    const BY_POSITION: u32 = 1;
    const BY_SEGMENT: u32 = 2;
    const BY_UNPADDED_POSITION: u32 = 3;
    const BY_PADDED_POSITION: u32 = 4;
    const MOST_PARTS: usize = 4;
    const MOST_EXPERTS: usize = 1024;
    const MOST_TAPS: usize = 4;
    const MOST_KEY_SIZE: usize = 128;
    const DELTA_COLUMNS: usize = 32;
    // How many elements of a row one thread loads at once.
    const NORM_HELD: usize = 8;
    const STAGE_HELD: usize = 16;
    const PICK_HELD: usize = 8;
    const LEAST_PICK_THREADS: usize = 128;

    /// A matrix as [`crate::packing::Packing`] lays it out.
    struct Packed {
        weights: Ptr<u8>, scales: Ptr<f32>,
        inputs: u32, outputs: u32, tiles: u32, blocks: u32, parts: u32, gated: u32,
    }

    /// The input of a matrix product, as the matrix instructions take it. Rows that need no scales
    /// have none.
    #[derive(Default)]
    struct Staged { rows: Ptr<u8>, scales: Ptr<f32>, blocks: u32, }

    /// What a kernel needs to find a row's pages in one layer of the KV cache.
    struct Paging {
        rows: Ptr<Row>, pages: Ptr<u32>, layer: Ptr<u8>, page_bytes: u64, is_source: u32,
    }

    struct Pack { matrix: Packed, channels: Ptr<f32>, channel_words: u32, expert: u32, first: u32, }

    struct Embed {
        table: Packed, rows: Ptr<Row>, output: Ptr<f32>,
        index: u32, position_offset: u32, scale: f32, add: u32,
    }

    struct Input { rows: Ptr<Row>, floats: Ptr<f32>, output: Ptr<f32>, width: u32, }

    struct Unfold {
        rows: Ptr<Row>, input: Ptr<f32>, output: Ptr<f32>,
        input_width: u32, width: u32, before: u32, add: u32,
    }

    struct Mean { rows: Ptr<Row>, input: Ptr<f32>, output: Ptr<f32>, width: u32, skipped: u32, }

    struct Stage { staged: Staged, input: Ptr<f32>, width: u32, }

    /// One row's use of one expert, which is [`NONE`] if the row only pads a step.
    struct Route { expert: u32, place: u32, weight: f32, }

    /// Rows that are multiplied by one expert, from a group of eight on and up to row `end`.
    struct Band { expert: u32, first_group: u32, end: u32, }

    struct Gather {
        staged: Staged, input: Ptr<f32>,
        /// Either may be null.
        order: Ptr<u32>, routes: Ptr<Route>,
        width: u32,
        /// The routes of each row of `input`. Zero if its rows are places.
        chosen: u32,
    }

    struct Norm {
        staged: Staged, input: Ptr<f32>, output: Ptr<f32>, scale: Ptr<f32>, shift: Ptr<f32>,
        width: u32, centered: u32, epsilon: f32, gain: f32, add: u32,
    }

    struct Activation { kind: u32, limit: f32, slope: f32, }

    struct Product {
        matrix: Packed, staged: Staged,
        /// If not null, `[rows, matrix.outputs]` to add to the sums, before all of the epilogue.
        addend: Ptr<f32>,
        bias: Ptr<f32>,
        /// The result goes to whichever of these two is not null.
        output: Ptr<f32>, next: Staged,
        /// If not null, each part has its own blocks, and `add_parts` ends the product.
        partials: Ptr<f32>,
        rows: u32, activation: Activation, add: u32,
    }

    struct Routing {
        rows: Ptr<Row>, logits: Ptr<f32>, routes: Ptr<Route>, bands: Ptr<Band>,
        count: u32, experts: u32, chosen: u32, renormalizes: u32, band_rows: u32, most_bands: u32,
    }

    struct Routed { product: Product, bands: Ptr<Band>, }

    struct Combine {
        routes: Ptr<Route>, results: Ptr<f32>, output: Ptr<f32>, width: u32, chosen: u32, add: u32,
    }

    struct Multiply { by: Ptr<f32>, value: Ptr<f32>, width: u32, has_one_factor: u32, }

    struct Convolve {
        rows: Ptr<Row>, states: Ptr<f32>, input: Ptr<f32>, weights: Ptr<f32>, output: Ptr<f32>,
        width: u32, taps: u32,
    }

    struct DeltaRule {
        rows: Ptr<Row>, states: Ptr<f32>, input: Ptr<f32>, gates: Ptr<f32>,
        rates: Ptr<f32>, shifts: Ptr<f32>, output: Ptr<f32>,
        keys: u32, key_size: u32, values: u32, value_size: u32, epsilon: f32, scale: f32,
    }

    struct Angles {
        rows: Ptr<Row>, frequencies: Ptr<f32>, extended: Ptr<f32>, output: Ptr<f32>,
        count: u32, gain: f32,
    }

    struct NormHeads {
        value: Ptr<f32>, scales: Ptr<f32>, width: u32,
        queries: u32, query_size: u32, keys: u32, key_size: u32,
        shares_scales: u32, centered: u32, epsilon: f32,
    }

    struct Store {
        paging: Paging, value: Ptr<f32>, angles: Ptr<f32>,
        width: u32, size: u32, rotated: u32, pairs: u32, turns_neighbours: u32,
        column: u32, heads: u32,
    }

    struct Attend {
        paging: Paging,
        /// Where this operation's tiles begin and end among the step's.
        list: Ptr<u32>, tiles: Ptr<Tile>,
        /// `relative` is T5's table, or for `attend_disentangled` DeBERTa's.
        queries: Ptr<f32>, relative: Ptr<f32>, slopes: Ptr<f32>, sinks: Ptr<f32>,
        partials: Ptr<f32>,
        /// The result goes to whichever of these two is not null.
        output: Ptr<f32>, next: Staged,
        width: u32, heads: u32, size: u32, group: u32, reach: u32, window: u32,
        rounds_slopes: u32, scale: f32, softcap: f32,
    }

    /// Rows of float32.
    struct Dense { first: Ptr<f32>, rows: u32, width: u32, }

    /// Terms as they travel between devices: see `exchange.cu`.
    struct Packets { first: Ptr<u32>, is_wide: u32, }

    struct PackTerm { term: Dense, packets: Packets, count: u32, }

    /// Each of `terms` has `count` packets, and begins `stride` after the last. Their total goes
    /// to `sum`, or if that is null to `stream`.
    struct AddTerms {
        packets: Packets, terms: u32, stride: u32, count: u32, sum: Packets, stream: Dense, add: u32,
    }

    struct Copies { copies: Ptr<PageCopy>, cache: Ptr<Words>, page_bytes: u64, count: u32, }

    struct PickedRows { picks: Ptr<Pick>, input: Ptr<f32>, output: Ptr<f32>, width: u32, }

    struct Lora {
        /// Each row's `slot` counts from 1, and is zero for a row with no adapter.
        rows: Ptr<Row>,
        /// Set in the head, whose rows are those that are picked from.
        picks: Ptr<Pick>,
        slots: Ptr<u8>,
        input: Ptr<f32>,
        shrunk: Ptr<f32>,
        addend: Ptr<f32>,
        slot_bytes: u64,
        /// Where these lie in a slot.
        bias: u64, a: u64, b: u64,
        count: u32, inputs: u32, outputs: u32, rank: u32, sections: u32,
        /// The first channel of the second section, and of the third.
        second: u32, third: u32,
    }

    struct Picks {
        picks: Ptr<Pick>, edits: Ptr<Edit>, masks: Ptr<u32>, logits: Ptr<f32>,
        outcomes: Ptr<u8>, vocabulary: u32,
    }

    struct Sweep { memory: Ptr<Words>, sink: Ptr<u32>, bytes: u64, }

    struct Spin { sink: Ptr<f32>, rounds: u32, }
}
