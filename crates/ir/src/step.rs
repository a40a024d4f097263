//! One step's work, as plain integers: rows, their pages, and what to pick from their logits.

use std::ops::Range;

use crate::{Capacity, Edit, Memory, Pick, Pool, Slot};

/// The tokens in a page of the KV cache (vLLM's block size). Position `p` is slot `p % PAGE_TOKENS`
/// of the sequence's page `p / PAGE_TOKENS`.
pub const PAGE_TOKENS: usize = 16;

/// The most encoder rows in a step that [interrupts](Step::encoder_interrupts) a long input.
pub const INTERRUPTING_ROWS: usize = 256;

/// The first page that a back end may read for a row at `position`, in a layer with this window. A
/// GPU reads pages in pairs.
pub const fn first_in_window(position: usize, window: usize) -> usize {
    (position + 1).saturating_sub(window) / (2 * PAGE_TOKENS) * 2
}

/// One forward pass over a batch. A back end runs its parts in order: the page copies, the encoder,
/// the decoder, the picks.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub copies: Vec<PageCopy>,
    /// The encoder's rows: whole inputs, each one span of [`Memory::Source`].
    pub encoder: Batch,
    /// The encoder's operations to run. A long input takes several steps, each with the same
    /// batch and the next range, so that decoding goes on meanwhile.
    pub encoder_ops: Range<usize>,
    /// Whether the encoder's rows run, whole, between two steps of a long input. They then have
    /// activations of their own, so that the long input keeps its.
    pub encoder_interrupts: bool,
    pub decoder: Batch,
    /// Whether the decoder's rows go through its [second tower](crate::Stage::second_tower).
    pub is_second_tower: bool,
    /// The page tables that spans point into.
    pub pages: Vec<u32>,
    /// For each of `pages`, the page of [`Pool::Window`] that has the same tokens. Those before a
    /// span's [`first_in_window`] mean nothing. Empty if the two pools number their pages alike.
    pub window_pages: Vec<u32>,
    pub window_copies: Vec<PageCopy>,
    pub picks: Vec<Pick>,
    /// The edits that picks point into.
    pub edits: Vec<Edit>,
    /// The masks that picks point into.
    pub masks: Vec<u32>,
}

/// Copy-on-write: copies every layer of a page, when a sequence is about to write to one that it
/// shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    pub from: u32,
    pub to: u32,
}

/// A flat list of rows, with no padding.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// What rows have besides their tokens, such as a patch of an image or some frames of a
    /// spectrogram: [`Capacity::float_width`] numbers each. Read it with [`Self::floats_of`].
    pub floats: Vec<f32>,
    /// For an encoder task, each row's token type: whether it is in the second text of a pair.
    /// Otherwise empty.
    pub segments: Vec<bool>,
    /// The slot of each row's adapter. Read it with [`Self::slot`].
    pub slots: Vec<Option<Slot>>,
    /// Whether each row has LongRoPE's [other frequencies](crate::Extension). Read it with
    /// [`Self::is_extended`].
    pub extended: Vec<bool>,
    /// Which recurrent state each of `own` has, from as many as there can be sequences. A span that
    /// starts at position 0 starts it anew. Read it with [`Self::state`].
    pub states: Vec<u32>,
    /// One span per sequence, whose rows have consecutive positions ending at `length - 1`.
    /// Spans are in row order and cover every row. Empty in the encoder.
    pub own: Vec<Span>,
    /// One span per input, so beams share theirs. In row order, covering every row, if the model
    /// has an encoder or is one; else empty.
    pub source: Vec<Span>,
}

/// Consecutive rows that go through one page table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub rows: Range<usize>,
    /// A range of [`Step::pages`], just long enough for its tokens.
    pub pages: Range<usize>,
    /// Tokens that the table holds once this step has stored its own, less any padding at the end
    /// of an encoder task's input.
    pub length: usize,
}

impl Batch {
    fn with_capacity(rows: usize, capacity: &Capacity) -> Self {
        let spans = capacity.sequences;
        Self {
            floats: Vec::with_capacity(rows * capacity.float_width),
            tokens: Vec::with_capacity(rows),
            positions: Vec::with_capacity(rows),
            segments: Vec::with_capacity(rows),
            slots: Vec::with_capacity(rows),
            extended: Vec::with_capacity(rows),
            states: Vec::with_capacity(spans),
            own: Vec::with_capacity(spans),
            source: Vec::with_capacity(spans),
        }
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// A row past the end of `floats` has none.
    pub fn floats_of(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.floats.get(row * width..(row + 1) * width)
    }

    /// The rows around `row`, at most `reach` away, whose positions run on from its own.
    pub fn run_of(&self, row: usize, reach: usize) -> Range<usize> {
        let follows = |&row: &usize| self.positions[row] == self.positions[row - 1] + 1;
        let before = (1..=row).rev().take(reach).take_while(follows).count();
        row - before..row + 1 + (row + 1..self.rows()).take(reach).take_while(follows).count()
    }

    /// A row past the end of `slots` has no adapter.
    pub fn slot(&self, row: usize) -> Option<Slot> {
        *self.slots.get(row)?
    }

    /// A row past the end of `extended` is not.
    pub fn is_extended(&self, row: usize) -> bool {
        self.extended.get(row) == Some(&true)
    }

    /// A span past the end of `states` has the state of its own number.
    pub fn state(&self, span: usize) -> usize {
        self.states.get(span).map_or(span, |&state| state as usize)
    }

    pub fn spans(&self, memory: Memory) -> &[Span] {
        match memory {
            Memory::Own => &self.own,
            Memory::Source => &self.source,
        }
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.floats.clear();
        self.segments.clear();
        self.slots.clear();
        self.extended.clear();
        self.states.clear();
        self.own.clear();
        self.source.clear();
    }
}

impl Step {
    /// A step that can be filled up to `capacity` without allocating.
    pub fn with_capacity(capacity: &Capacity) -> Self {
        let windows = capacity.window_pages.min(1);
        Self {
            window_pages: Vec::with_capacity(windows * capacity.page_references()),
            window_copies: Vec::with_capacity(capacity.sequences),
            copies: Vec::with_capacity(capacity.sequences),
            encoder: Batch::with_capacity(capacity.encoder_rows, capacity),
            encoder_ops: 0..0,
            encoder_interrupts: false,
            is_second_tower: false,
            decoder: Batch::with_capacity(capacity.decoder_rows, capacity),
            pages: Vec::with_capacity(capacity.page_references()),
            picks: Vec::with_capacity(capacity.decoder_rows),
            edits: Vec::with_capacity(capacity.edits),
            masks: Vec::with_capacity(capacity.sequences * capacity.mask_words()),
        }
    }

    /// The memory that [`Self::with_capacity`] takes.
    pub fn bytes(capacity: &Capacity) -> usize {
        let rows = capacity.encoder_rows + capacity.decoder_rows;
        let tables = (1 + capacity.window_pages.min(1)) * capacity.page_references();
        let words = 2 * rows + tables + capacity.sequences * (2 + capacity.mask_words());
        words * size_of::<u32>()
            + rows * capacity.float_width * size_of::<f32>()
            + rows * (2 * size_of::<bool>() + size_of::<Option<Slot>>())
            + capacity.sequences * (2 * size_of::<PageCopy>() + 4 * size_of::<Span>())
            + capacity.decoder_rows * size_of::<Pick>()
            + capacity.edits * size_of::<Edit>()
    }

    /// Which of a decoder's `count` operations run, given where its second tower begins.
    pub fn decoder_ops(&self, second_tower: Option<usize>, count: usize) -> Range<usize> {
        match second_tower {
            Some(start) if self.is_second_tower => start..count,
            _ => 0..second_tower.unwrap_or(count),
        }
    }

    /// The page tables and the copies of one pool.
    pub fn paging(&self, pool: Pool) -> (&[u32], &[PageCopy]) {
        match pool {
            Pool::Window if !self.window_pages.is_empty() => {
                (&self.window_pages, &self.window_copies)
            }
            Pool::Main | Pool::Window => (&self.pages, &self.copies),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.encoder.rows() == 0 && self.decoder.rows() == 0
    }

    pub fn clear(&mut self) {
        self.copies.clear();
        self.encoder.clear();
        self.encoder_ops = 0..0;
        self.encoder_interrupts = false;
        self.decoder.clear();
        self.is_second_tower = false;
        self.pages.clear();
        self.window_pages.clear();
        self.window_copies.clear();
        self.picks.clear();
        self.edits.clear();
        self.masks.clear();
    }
}
