//! Where keys and values lie.
//!
//! The unit is a *square*: the 16 tokens of a page by 16 columns of a head. Keys are stored with
//! a token in each lane and values with a column in each, so that attention needs no sums across
//! lanes. Four squares of a page lie together, and next to those of the following page, so a
//! head's history is read almost as one stream. A page has the same places whatever the shape of
//! the heads, which lets an encoder borrow the decoder's pages.

mod format;
mod store;

use ir::{Heads, PAGE_TOKENS, PageCopy, Pool, Precision, Program, Span, Store};

pub(crate) use self::format::with_format;
pub use self::format::{FloatsOf, Format, Paired, Widened, is_paired};
pub use self::store::store;
use crate::simd::{LANES, Lanes};
use crate::workers::Workers;

const _: () = assert!(PAGE_TOKENS == LANES);

/// How many squares of one page are contiguous in memory.
const RUN: usize = 4;

pub type Square<E> = [Lanes<E>; LANES];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Half {
    Keys,
    Values,
}

/// The shape of one pool.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub precision: Precision,
    pages: usize,
    layers: usize,
    /// How many runs hold the keys, or the values, of one layer of a page.
    runs: usize,
}

pub const fn squares_per_head(heads: Heads) -> usize {
    heads.size.div_ceil(LANES)
}

impl CacheShape {
    pub fn new(program: &Program, precision: Precision, pool: Pool, pages: usize) -> Self {
        let squares = |store: &Store| store.heads.key_value * squares_per_head(store.heads);
        let runs = program.stores().map(squares).max().unwrap_or(0).div_ceil(RUN);
        Self { precision, pages, layers: program.cache_layers(pool), runs }
    }

    fn run_bytes(&self) -> usize {
        RUN * LANES * LANES * self.precision.cache_bytes()
    }

    pub fn page_bytes(&self) -> usize {
        self.layers * 2 * self.runs * self.run_bytes()
    }

    /// The index of a square, counted across all heads, of one page.
    #[inline(always)]
    pub fn index(&self, layer: usize, half: Half, square: usize, page: u32) -> usize {
        let plane = (layer * 2 + half as usize) * self.runs + square / RUN;
        (plane * self.pages + page as usize) * RUN + square % RUN
    }

    pub fn copy_pages(&self, workers: &mut Workers, cache: &mut [u8], copies: &[PageCopy]) {
        let run = self.run_bytes();
        workers.for_chunks(cache, self.pages * run, |_, plane, _| {
            for &PageCopy { from, to } in copies {
                let from = from as usize * run;
                plane.copy_within(from..from + run, to as usize * run);
            }
        });
    }
}

/// Evaluates `$body` with `$element` naming the type of `$float`.
macro_rules! with_element {
    ($float:expr, |$element:ident| $body:expr) => {
        match $float {
            ir::Float::Float32 => {
                type $element = f32;
                $body
            }
            ir::Float::Bfloat16 => {
                type $element = half::bf16;
                $body
            }
            ir::Float::Float16 => {
                type $element = half::f16;
                $body
            }
        }
    };
}
pub(crate) use with_element;

/// The rows of a stage, and the page tables that they go through.
#[derive(Clone, Copy)]
pub struct Paging<'a> {
    pub shape: CacheShape,
    pub spans: &'a [Span],
    pub pages: &'a [u32],
    pub positions: &'a [u32],
}

#[inline(always)]
pub fn zero_padded(columns: &[f32]) -> Lanes {
    columns.first_chunk().copied().unwrap_or_else(|| {
        let mut lanes = [0.0; LANES];
        lanes[..columns.len()].copy_from_slice(columns);
        lanes
    })
}
