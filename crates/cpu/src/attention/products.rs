//! The two products of attention, a tile at a time. Each page of either gives [`Prefetcher`] a turn.

use std::array::from_fn;
use std::ops::Range;

use ir::PAGE_TOKENS;

use super::history::{History, Prefetcher};
use super::{Attention, Query};
use crate::cache::{Half, Square};
use crate::simd::{Element, Floats, LANES, Lanes, Simd};

/// Fills `scores`, as `[page][query]`, with the products of the queries and the keys.
#[inline(always)]
pub fn score<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    history: &History<E>,
    prefetcher: &mut Prefetcher<E>,
    queries: &[Lanes],
    scores: &mut [Lanes],
) {
    let queries = queries.as_chunks::<ROWS>().0;
    let scores = scores.as_chunks_mut::<ROWS>().0;
    for (first, scores) in (0..).step_by(VECTORS).zip(scores.chunks_mut(VECTORS)) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for (square, queries) in queries.iter().enumerate() {
            if square < scores.len() {
                prefetcher.turn();
            }
            let keys = from_fn(|index| history.square(Half::Keys, square, first + index));
            accumulate(simd, &mut sums, queries, keys, 0..LANES, |_, _| true);
        }
        spill(sums, scores);
    }
}

/// Adds DeBERTa's two products with the distances to `scores`. A page's keys have consecutive
/// distances from a query, so they need consecutive numbers of the table.
#[inline(always)]
pub(super) fn add_disentangled<S: Simd, E: Element>(
    simd: S,
    attention: &Attention,
    reach: usize,
    history: &History<E>,
    queries: &[Query],
    scores: &mut [Lanes],
) {
    let size = attention.op.heads.size;
    let distances = 2 * reach + 1;
    let (for_queries, for_keys) =
        attention.bias.split_at(attention.op.heads.query * size * distances);
    for (page, scores) in scores.chunks_mut(queries.len()).enumerate() {
        for (query, scores) in queries.iter().zip(scores) {
            let distance = reach + history.start + page * PAGE_TOKENS - query.position;
            let mut at = query.head * size * distances + distance;
            let mut sums = [simd.load(scores), simd.splat(0.0)];
            for (square, columns) in attention.columns(query).chunks(LANES).enumerate() {
                for (&column, keys) in columns.iter().zip(history.square(Half::Keys, square, page))
                {
                    let [of_query, of_keys] = [for_queries, for_keys]
                        .map(|table| table[at..].first_chunk().expect("the reach is enough"));
                    sums[0] = simd.load(of_query).mul_add(simd.splat(column), sums[0]);
                    sums[1] = simd.load(of_keys).mul_add(E::load(simd, keys), sums[1]);
                    at += distances;
                }
            }
            *scores = (sums[0] + sums[1]).lanes();
        }
    }
}

/// Fills `mixed`, as `[square][query]`, with the sums of the values times their `weights`.
#[inline(always)]
pub(super) fn mix<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    history: &History<E>,
    prefetcher: &mut Prefetcher<E>,
    queries: &[Query],
    weights: &[Lanes],
    mixed: &mut [Lanes],
) {
    let queries = &queries[..ROWS];
    let common = queries[ROWS - 1].first..queries[0].end;
    let weights = weights.as_chunks::<ROWS>().0;
    let mixed = mixed.as_chunks_mut::<ROWS>().0;
    for (first, mixed) in (0..).step_by(VECTORS).zip(mixed.chunks_mut(VECTORS)) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for (page, weights) in weights.iter().enumerate() {
            prefetcher.turn();
            let values = from_fn(|index| history.square(Half::Values, first + index, page));
            let start = history.start + page * PAGE_TOKENS;
            let slots = |end: usize| end.saturating_sub(start).min(PAGE_TOKENS);
            let seen_by_all = if common.start <= start { slots(common.end) } else { 0 };
            accumulate(simd, &mut sums, weights, values, 0..seen_by_all, |_, _| true);
            // A weight of zero would not keep out a NaN in a value that a query may not see.
            let is_seen =
                |row: usize, slot| (queries[row].first..queries[row].end).contains(&(start + slot));
            let rest = seen_by_all..slots(history.length);
            accumulate(simd, &mut sums, weights, values, rest, is_seen);
        }
        spill(sums, mixed);
    }
}

/// `sums[row][i] += factors[row][step] × squares[i][step]`, wherever `counts(row, step)`.
#[inline(always)]
fn accumulate<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::Floats; VECTORS]; ROWS],
    factors: &[Lanes; ROWS],
    squares: [&Square<E>; VECTORS],
    steps: Range<usize>,
    counts: impl Fn(usize, usize) -> bool,
) {
    for step in steps {
        let mut vectors = [simd.splat(0.0); VECTORS];
        for (vector, square) in vectors.iter_mut().zip(squares) {
            *vector = E::load(simd, &square[step]);
        }
        for (row, (sums, factors)) in sums.iter_mut().zip(factors).enumerate() {
            if counts(row, step) {
                for (sum, vector) in sums.iter_mut().zip(vectors) {
                    *sum = vector.mul_add(simd.splat(factors[step]), *sum);
                }
            }
        }
    }
}

/// Writes as many of each row's vectors as `to` has room for.
#[inline(always)]
fn spill<F: Floats, const ROWS: usize, const VECTORS: usize>(
    sums: [[F; VECTORS]; ROWS],
    to: &mut [[Lanes; ROWS]],
) {
    for index in 0..VECTORS {
        if let Some(to) = to.get_mut(index) {
            for (to, sums) in to.iter_mut().zip(&sums) {
                *to = sums[index].lanes();
            }
        }
    }
}
