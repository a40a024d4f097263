//! The largest step, and where every buffer lives.

use serde::{Deserialize, Serialize};

use crate::{Matrix, Op, PAGE_TOKENS, Pool, Program, Stage};

/// The bounds that no step passes. The scheduler keeps to them and the back end is sized by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub vocabulary: usize,
    /// The most sequences that run at once. Each beam is one.
    pub sequences: usize,
    /// The longest encoder input. Zero without an encoder.
    pub source_length: usize,
    /// The longest decoder sequence, prompt included.
    pub own_length: usize,
    /// The most encoder rows in one step. At least `source_length`.
    pub encoder_rows: usize,
    /// The most decoder rows in one step. At least `sequences`.
    pub decoder_rows: usize,
    /// Rows of logits that exist at once. A back end works through more picks in slices.
    pub logit_rows: usize,
    /// The most logit edits in one step.
    pub edits: usize,
    /// The pages in the KV cache's main pool.
    pub pages: usize,
    /// Those in the pool for windows, which are no more. Zero if no layer has a window.
    pub window_pages: usize,
    /// Set for an encoder task, to the width of the head's output. Each pick then gives only
    /// [`crate::Picked::head_output`], and a step has at most `logit_rows` picks.
    pub head_width: Option<usize>,
    /// How many [floats](crate::Batch::floats) a row may have. Zero for a model of text alone.
    pub float_width: usize,
}

impl Capacity {
    pub fn pages_of(&self, pool: Pool) -> usize {
        match pool {
            Pool::Main => self.pages,
            Pool::Window => self.window_pages,
        }
    }

    pub fn mask_words(&self) -> usize {
        self.vocabulary.div_ceil(32)
    }

    /// The greatest length of [`crate::Step::pages`]. An input may be encoded and decoded in one
    /// step.
    pub fn page_references(&self) -> usize {
        let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS);
        self.sequences * (pages(self.own_length) + 2 * pages(self.source_length))
    }
}

/// The bytes that a back end needs, at one precision. These are pure, so a plan needs neither the
/// weights nor the device, and they are the functions that the back end itself indexes by.
pub trait Sizes {
    /// The bytes of a packed matrix, scales included.
    fn matrix(&self, matrix: &Matrix) -> usize;
    /// The bytes of one of a matrix's slots, for adapters of up to `rank`.
    fn slot(&self, matrix: &Matrix, rank: usize) -> usize;
    fn vector(&self, elements: usize) -> usize;
    /// The bytes of one row of an activation that is `width` wide.
    fn row(&self, width: usize) -> usize;
    /// The bytes of one page of the KV cache, over all layers of its pool.
    fn page(&self, program: &Program, pool: Pool) -> usize;
    /// The bytes of one sequence's recurrent state for an operation. Most have none.
    fn state(&self, stage: &Stage, op: &Op) -> usize;
    /// The bytes of the kernels' working space, which also stages weights while they load.
    fn scratch(&self, program: &Program, capacity: &Capacity) -> usize;
    /// Host memory that the back end keeps beside its allocation: picks' results, threads' stacks.
    fn host(&self, capacity: &Capacity) -> usize;
}

/// A range of a device's one allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// Always a multiple of [`Region::ALIGNMENT`].
    pub offset: usize,
    pub bytes: usize,
}

impl Region {
    pub const ALIGNMENT: usize = 256;

    pub const fn end(self) -> usize {
        self.offset + self.bytes
    }
}

/// A place for every buffer of a program. Two activations share memory only if their lifetimes do
/// not overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub matrices: Vec<Region>,
    pub vectors: Vec<Region>,
    /// All the slots of each matrix, one after another. Empty for a matrix that has none.
    pub slots: Vec<Region>,
    /// The activations of each stage, indexed by [`crate::Value`].
    pub encoder: Vec<Region>,
    /// The encoder's again, for the steps that [interrupt](crate::Step::encoder_interrupts).
    pub interruption: Vec<Region>,
    pub decoder: Vec<Region>,
    pub head: Vec<Region>,
    /// Each [`Pool`] of the KV cache.
    pub cache: [Region; 2],
    /// For each operation of the decoder, every sequence's recurrent state.
    pub states: Vec<Region>,
    /// The kernels' working space, which is the last region of the allocation.
    pub scratch: Region,
    /// The size of the allocation.
    pub bytes: usize,
}
