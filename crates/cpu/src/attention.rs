//! Attention over the paged cache, for prompts and for decoding alike.
//!
//! A task is a tile of queries that share a key-value head and a page table: neighbouring rows,
//! the heads of a group, or the beams over one source. Its scores are the only ones that exist,
//! so memory is linear in the length. Each query sums its keys in the order of their positions,
//! and keys that it may not see add exact zeros, so its result does not depend on the tile.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ir::{Bias, Heads, Memory, PAGE_TOKENS, Span};

use crate::cache::{Half, Paging, Square, squares_per_head, with_element, zero_padded};
use crate::disjoint::Disjoint;
use crate::isa::with_simd;
use crate::rows::Rows;
use crate::simd::math::exp;
use crate::simd::{
    Element, Floats, LANES, Lanes, MAX_TILE_ROWS, Simd, prefetch, round_to_bf16, widen_bf16,
    with_tile,
};
use crate::sizes::{CACHE_LINE, padded};
use crate::workers::Workers;

/// How many pages ahead keys are fetched from memory.
const PAGES_AHEAD: usize = 2;

/// The scratch that each thread needs for sequences of up to `length` tokens.
pub fn scratch_bytes(heads: Heads, length: usize) -> usize {
    MAX_TILE_ROWS * (squares_per_head(heads) + length.div_ceil(PAGE_TOKENS)) * size_of::<Lanes>()
}

pub struct Attention<'a> {
    pub op: &'a ir::Attention,
    pub paging: Paging<'a>,
    /// The table or the slopes of the operation's bias.
    pub bias: &'a [f32],
    pub query: &'a Rows<'a>,
    pub cache: &'a [u8],
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
    position: usize,
    /// How many keys it sees.
    visible: usize,
}

/// One task.
struct Tile<'a, E> {
    queries: &'a [Query],
    key_value_head: usize,
    /// The pages that its last query sees, which cover those of the others.
    pages: &'a [u32],
    /// It is the first to read these pages, so they are likely to be in main memory.
    cold: bool,
    cache: &'a [Square<E>],
}

impl Attention<'_> {
    pub fn run(&self, workers: &mut Workers, output: Rows) {
        let output = Disjoint::new(output.values);
        with_element!(self.paging.shape.float, |E| {
            let cache = cast_slice::<u8, E>(self.cache).as_chunks().0.as_chunks().0;
            with_simd!(workers.isa, |simd| self.run_tiles(simd, workers, cache, &output));
        });
    }

    fn run_tiles<S: Simd, E: Element>(
        &self,
        simd: S,
        workers: &mut Workers,
        cache: &[Square<E>],
        output: &Disjoint<f32>,
    ) {
        let group = self.op.heads.group();
        let tiles_in = |span: &Span| (span.rows.len() * group).div_ceil(S::TILE_ROWS);
        let tiles: usize = self.paging.spans.iter().map(tiles_in).sum();
        workers.run(self.op.heads.key_value * tiles, |tasks, scratch| {
            for task in tasks {
                let (key_value_head, mut index) = (task / tiles, task % tiles);
                let mut spans = self.paging.spans;
                while index >= tiles_in(&spans[0]) {
                    index -= tiles_in(&spans[0]);
                    spans = &spans[1..];
                }
                let (span, first) = (&spans[0], index * S::TILE_ROWS);
                let mut queries = [Query::default(); MAX_TILE_ROWS];
                let queries = &mut queries[..S::TILE_ROWS.min(span.rows.len() * group - first)];
                for (slot, query) in (first..).zip(&mut *queries) {
                    let row = span.rows.start + slot / group;
                    let position = self.paging.positions[row] as usize;
                    let visible = match self.op.memory {
                        Memory::Own => position + 1,
                        Memory::Source => span.length,
                    };
                    *query = Query {
                        row,
                        head: key_value_head * group + slot % group,
                        position,
                        visible,
                    };
                }
                let pages = queries[queries.len() - 1].visible.div_ceil(PAGE_TOKENS);
                let pages = &self.paging.pages[span.pages.clone()][..pages];
                let tile = Tile { queries, key_value_head, pages, cold: index == 0, cache };
                with_tile!(S, tile.queries.len(), |ROWS, VECTORS| simd.enter(
                    #[inline(always)]
                    // SAFETY: each query of each row is in one tile only.
                    || unsafe { self.attend::<S, E, ROWS, VECTORS>(simd, &tile, scratch, output) }
                ));
            }
        });
    }

    /// # Safety
    ///
    /// Nothing else may use the part of `output` that belongs to the tile's queries.
    #[inline(always)]
    unsafe fn attend<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &Tile<E>,
        scratch: &mut [u8],
        output: &Disjoint<f32>,
    ) {
        let Heads { query: heads, size, .. } = self.op.heads;
        let squares = squares_per_head(self.op.heads);
        let scratch = cast_slice_mut::<u8, Lanes>(scratch).as_chunks_mut::<ROWS>().0;
        let (queries, scores) = scratch[..squares + tile.pages.len()].split_at_mut(squares);
        for (row, query) in tile.queries.iter().enumerate() {
            let columns = self.query.row(query.row)[query.head * size..][..size].chunks(LANES);
            for (square, columns) in queries.iter_mut().zip(columns) {
                square[row] = zero_padded(columns);
            }
        }
        self.score::<S, E, ROWS, VECTORS>(simd, tile, queries, scores);
        let mut factors = [0.0; ROWS];
        for (row, query) in tile.queries.iter().enumerate() {
            factors[row] = self.exponentiate(simd, query, scores, row).recip();
        }
        for first in (0..squares).step_by(VECTORS) {
            let sums = self.mix::<S, E, ROWS, VECTORS>(simd, tile, scores, first);
            for ((query, sums), factor) in tile.queries.iter().zip(sums).zip(factors) {
                let start = query.row * padded(heads * size) + query.head * size;
                // SAFETY: the caller's promise.
                let head = unsafe { output.part(start, size) };
                for (columns, sums) in head[first * LANES..].chunks_mut(LANES).zip(sums) {
                    let lanes = (sums * simd.splat(factor)).lanes();
                    match columns.first_chunk_mut() {
                        Some(whole) => *whole = lanes,
                        None => columns.copy_from_slice(&lanes[..columns.len()]),
                    }
                }
            }
        }
    }

    /// A square of the tile's head. Indices past the last repeat it, to fill out a pair.
    #[inline(always)]
    fn square<'t, E>(
        &self,
        tile: &Tile<'t, E>,
        half: Half,
        square: usize,
        page: usize,
    ) -> &'t Square<E> {
        let squares = squares_per_head(self.op.heads);
        let square = tile.key_value_head * squares + square.min(squares - 1);
        let page = tile.pages[page.min(tile.pages.len() - 1)];
        &tile.cache[self.paging.shape.index(self.op.layer, half, square, page)]
    }

    /// Fills `scores`, as `[page][query]`, with the products of the queries and the keys.
    #[inline(always)]
    fn score<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &Tile<E>,
        queries: &[[Lanes; ROWS]],
        scores: &mut [[Lanes; ROWS]],
    ) {
        for (first, scores) in (0..).step_by(VECTORS).zip(scores.chunks_mut(VECTORS)) {
            let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
            for (square, queries) in queries.iter().enumerate() {
                if tile.cold {
                    for page in first..first + VECTORS {
                        prefetch_square(self.square(tile, Half::Keys, square, page + PAGES_AHEAD));
                        prefetch_square(self.square(tile, Half::Values, square, page));
                    }
                }
                let keys =
                    std::array::from_fn(|i| self.square(tile, Half::Keys, square, first + i));
                accumulate(simd, &mut sums, queries, keys, 0..LANES);
            }
            for (row, sums) in sums.into_iter().enumerate() {
                for (page, sums) in sums.into_iter().enumerate() {
                    if let Some(scores) = scores.get_mut(page) {
                        scores[row] = sums.lanes();
                    }
                }
            }
        }
    }

    /// Turns one query's scores into weights that are not yet normalized, and returns their sum.
    #[inline(always)]
    fn exponentiate<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        query: &Query,
        scores: &mut [[Lanes; ROWS]],
        row: usize,
    ) -> f32 {
        let (scale, hidden) = (simd.splat(self.op.scale), simd.splat(f32::NEG_INFINITY));
        let mut largest = hidden;
        for (first, scores) in (0..).step_by(PAGE_TOKENS).zip(&mut *scores) {
            let mut biased = simd.load(&scores[row]).mul_add(scale, self.bias(simd, query, first));
            if first + PAGE_TOKENS > query.visible {
                let visible = simd.splat(query.visible.saturating_sub(first) as f32);
                biased = simd.load(&LANE_INDICES).if_below(visible, biased, hidden);
            }
            largest = largest.max(biased);
            scores[row] = biased.lanes();
        }
        let (largest, mut total) = (simd.splat(largest.largest()), simd.splat(0.0));
        for scores in scores {
            let weights = exp(simd, simd.load(&scores[row]) - largest);
            total = total + weights;
            scores[row] = weights.lanes();
        }
        total.sum()
    }

    /// The bias of one query for the keys from `first` on.
    #[inline(always)]
    fn bias<S: Simd>(&self, simd: S, query: &Query, first: usize) -> S::Floats {
        let mut lanes = [0.0; LANES];
        match self.op.bias {
            Bias::None => {}
            Bias::Relative { reach, .. } => {
                let table = &self.bias[query.head * (2 * reach + 1)..][..=2 * reach];
                let index =
                    |key: usize| (key + reach).saturating_sub(query.position).min(2 * reach);
                match index(first + LANES - 1) - index(first) {
                    0 => return simd.splat(table[index(first)]),
                    15 => lanes.copy_from_slice(&table[index(first)..][..LANES]),
                    _ => lanes = std::array::from_fn(|lane| table[index(first + lane)]),
                }
            }
            Bias::Alibi { .. } => {
                let rounded = |value: f32| widen_bf16(round_to_bf16(value));
                for (bias, lane) in lanes.iter_mut().zip(LANE_INDICES) {
                    let position = rounded(first as f32 + lane);
                    *bias = rounded(self.bias[query.head] * position) * self.op.scale;
                }
            }
        }
        simd.load(&lanes)
    }

    /// The weighted sums of the values in the head's squares from `first` on.
    #[inline(always)]
    fn mix<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &Tile<E>,
        weights: &[[Lanes; ROWS]],
        first: usize,
    ) -> [[S::Floats; VECTORS]; ROWS] {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for (page, weights) in weights.iter().enumerate() {
            let values = std::array::from_fn(|i| self.square(tile, Half::Values, first + i, page));
            // Later slots hold whatever the page's last owner left, which may be NaN.
            let written = tile.queries[ROWS - 1].visible - page * PAGE_TOKENS;
            accumulate(simd, &mut sums, weights, values, 0..written.min(PAGE_TOKENS));
        }
        sums
    }
}

const LANE_INDICES: Lanes = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// The inner loop of both products: `sums[row][i] += factors[row][step] × squares[i][step]`.
#[inline(always)]
fn accumulate<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::Floats; VECTORS]; ROWS],
    factors: &[Lanes; ROWS],
    squares: [&Square<E>; VECTORS],
    steps: Range<usize>,
) {
    for step in steps {
        for (index, square) in squares.into_iter().enumerate() {
            let lanes = E::load(simd, &square[step]);
            for (sums, factors) in sums.iter_mut().zip(factors) {
                sums[index] = lanes.mul_add(simd.splat(factors[step]), sums[index]);
            }
        }
    }
}

#[inline(always)]
fn prefetch_square<E>(square: &Square<E>) {
    for offset in (0..size_of::<Square<E>>()).step_by(CACHE_LINE) {
        prefetch(square.as_ptr().cast::<u8>().wrapping_add(offset));
    }
}
