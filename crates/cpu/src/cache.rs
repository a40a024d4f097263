//! Where keys and values lie, and writing them there.
//!
//! The unit is a *square*: the 16 tokens of a page by 16 columns of a head. Keys are stored with
//! a token in each lane and values with a column in each, so that attention needs no sums across
//! lanes. Four squares of a page lie together, and next to those of the following page, so a
//! head's history is read almost as one stream. A page has the same places whatever the shape of
//! the heads, which lets an encoder borrow the decoder's pages.

use bytemuck::cast_slice_mut;
use ir::{Heads, PAGE_TOKENS, PageCopy, Pool, Precision, Program, Span, Store};

use crate::disjoint::Disjoint;
use crate::isa::with_simd;
use crate::rows::Rows;
use crate::simd::{Element, LANES, Lanes, Simd, prefetch_all};
use crate::workers::Workers;

const _: () = assert!(PAGE_TOKENS == LANES);

/// How many squares of one page are contiguous in memory.
const RUN: usize = 4;

/// A head's rows lie too far apart for the processor to foresee, so they are fetched this early.
const ROWS_AHEAD: usize = 4;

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

/// The same for the KV cache's type.
macro_rules! with_cached {
    ($precision:expr, |$element:ident| $body:expr) => {
        match $precision.cache {
            Some(ir::Fp8::E4m3) => {
                type $element = $crate::simd::E4m3;
                $body
            }
            Some(ir::Fp8::E5m2) => {
                type $element = $crate::simd::E5m2;
                $body
            }
            None => $crate::cache::with_element!($precision.float, |$element| $body),
        }
    };
}
pub(crate) use with_cached;

/// The rows of a stage, and the page tables that they go through.
#[derive(Clone, Copy)]
pub struct Paging<'a> {
    pub shape: CacheShape,
    pub spans: &'a [Span],
    pub pages: &'a [u32],
    pub positions: &'a [u32],
}

impl Paging<'_> {
    /// Where each row's keys and values go. The rows of a span have consecutive positions.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = Place> {
        self.spans.iter().flat_map(|span| {
            span.rows.clone().map(|row| {
                let position = self.positions[row] as usize;
                let page = self.pages[span.pages.clone()][position / PAGE_TOKENS];
                let slot = position % PAGE_TOKENS;
                let is_whole =
                    span.rows.start + slot <= row && row - slot + PAGE_TOKENS <= span.rows.end;
                Place { row, page, slot, is_whole }
            })
        })
    }
}

/// Where a row is stored.
struct Place {
    row: usize,
    page: u32,
    slot: usize,
    /// Whether this step fills all of the page.
    is_whole: bool,
}

pub fn store(workers: &mut Workers, op: &Store, paging: Paging, input: &Rows, cache: &mut [u8]) {
    with_cached!(paging.shape.precision, |E| {
        let cache = cast_slice_mut::<u8, E>(cache).as_chunks_mut().0.as_chunks_mut().0;
        let cache = Disjoint::new(cache);
        with_simd!(workers.isa, |simd| workers.run(op.heads.key_value, |heads, _| simd.enter(
            #[inline(always)]
            || {
                for head in heads {
                    // SAFETY: each head is given out once.
                    unsafe { store_head(simd, op, paging, input, head, &cache) }
                }
            }
        )));
    });
}

/// # Safety
///
/// Nothing else may use this head's squares.
#[inline(always)]
unsafe fn store_head<S: Simd, E: Element>(
    simd: S,
    op: &Store,
    paging: Paging,
    input: &Rows,
    head: usize,
    cache: &Disjoint<Square<E>>,
) {
    let Heads { key_value, size, .. } = op.heads;
    let columns = |row: usize, half: Half| {
        &input.row(row)[op.column + (half as usize * key_value + head) * size..][..size]
    };
    let square = |half, index: usize, page| {
        let square = head * squares_per_head(op.heads) + index;
        // SAFETY: the caller's promise.
        unsafe { &mut cache.part(paging.shape.index(op.layer, half, square, page), 1)[0] }
    };
    let mut prefetcher = paging.places().skip(ROWS_AHEAD);
    let mut fetched = None;
    for Place { row, page, slot, is_whole } in paging.places() {
        if let Some(Place { row, page, slot, .. }) = prefetcher.next() {
            prefetch_all(columns(row, Half::Keys));
            prefetch_all(columns(row, Half::Values));
            let is_new = fetched.replace(page) != Some(page);
            for index in 0..squares_per_head(op.heads) {
                prefetch_all(&square(Half::Values, index, page)[slot]);
                if is_new {
                    prefetch_all(square(Half::Keys, index, page));
                }
            }
        }
        if !is_whole {
            for (index, keys) in columns(row, Half::Keys).chunks(LANES).enumerate() {
                let keys = E::round(simd, &zero_padded(keys));
                for (tokens, key) in square(Half::Keys, index, page).iter_mut().zip(keys) {
                    tokens[slot] = key;
                }
            }
        } else if slot == PAGE_TOKENS - 1 {
            for index in 0..squares_per_head(op.heads) {
                let mut rows = [[0.0; LANES]; LANES];
                for (keys, row) in rows.iter_mut().zip(row - slot..) {
                    *keys = zero_padded(&columns(row, Half::Keys)[index * LANES..]);
                }
                let turned = simd.transpose(&rows);
                for (tokens, keys) in square(Half::Keys, index, page).iter_mut().zip(&turned) {
                    *tokens = E::round(simd, keys);
                }
            }
        }
        for (index, values) in columns(row, Half::Values).chunks(LANES).enumerate() {
            square(Half::Values, index, page)[slot] = E::round(simd, &zero_padded(values));
        }
    }
}

#[inline(always)]
pub fn zero_padded(columns: &[f32]) -> Lanes {
    columns.first_chunk().copied().unwrap_or_else(|| {
        let mut lanes = [0.0; LANES];
        lanes[..columns.len()].copy_from_slice(columns);
        lanes
    })
}
