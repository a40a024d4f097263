//! The two products of attention, a tile at a time. Each page of either gives [`Prefetcher`] a turn.

use std::array::from_fn;
use std::ops::Range;

use ir::PAGE_TOKENS;

use super::history::{History, Prefetcher};
use super::{Attention, Query};
use crate::cache::{FloatsOf, Format, Half, Square};
use crate::simd::{Floats, LANES, Lanes, Simd};

/// Fills `scores`, as `[page][query]`, with the products of the queries and the keys.
#[inline(always)]
pub fn score<F: Format, const ROWS: usize, const VECTORS: usize>(
    format: F,
    history: &History<F::Element>,
    prefetcher: &mut Prefetcher<F::Element>,
    queries: &[Lanes],
    scores: &mut [Lanes],
) {
    let queries = queries.as_chunks::<ROWS>().0;
    let scores = scores.as_chunks_mut::<ROWS>().0;
    for (first, scores) in (0..).step_by(VECTORS).zip(scores.chunks_mut(VECTORS)) {
        let mut sums = [[format.simd().splat(0.0); VECTORS]; ROWS];
        for (square, queries) in queries.iter().enumerate() {
            if square < scores.len() {
                prefetcher.turn();
            }
            let keys = from_fn(|index| history.square(Half::Keys, square, first + index));
            accumulate(format, &mut sums, queries, keys, 0..LANES / F::DEPTH);
        }
        spill(sums, scores);
    }
}

/// Adds DeBERTa's two products with the distances to `scores`. A page's keys have consecutive
/// distances from a query, so they need consecutive numbers of the table.
#[inline(always)]
pub(super) fn add_disentangled<F: Format>(
    format: F,
    attention: &Attention,
    reach: usize,
    history: &History<F::Element>,
    queries: &[Query],
    scores: &mut [Lanes],
) {
    let simd = format.simd();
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
                let keys = history.square(Half::Keys, square, page);
                for (line, &column) in columns.iter().enumerate() {
                    let [of_query, of_keys] = [for_queries, for_keys]
                        .map(|table| table[at..].first_chunk().expect("the reach is enough"));
                    sums[0] = simd.load(of_query).mul_add(simd.splat(column), sums[0]);
                    sums[1] = simd.load(of_keys).mul_add(format.line(keys, line), sums[1]);
                    at += distances;
                }
            }
            *scores = (sums[0] + sums[1]).lanes();
        }
    }
}

/// The steps of a history that all of a tile's queries see whole.
pub(super) fn seen_by_all<F: Format>(
    history: &History<F::Element>,
    queries: &[Query],
) -> Range<usize> {
    // A row of padding may lie so far past the end that it sees nothing.
    let line = |position: usize| position.min(history.length).saturating_sub(history.start);
    let start = line(queries[queries.len() - 1].first).div_ceil(F::DEPTH);
    start..start.max(line(queries[0].end) / F::DEPTH)
}

/// Adds to `mixed`, as `[square][query]`, the values of these `steps` times their `weights`.
#[inline(always)]
pub(super) fn mix<F: Format, const ROWS: usize, const VECTORS: usize>(
    format: F,
    history: &History<F::Element>,
    prefetcher: &mut Prefetcher<F::Element>,
    steps: Range<usize>,
    weights: &[Lanes],
    mixed: &mut [Lanes],
) {
    let simd = format.simd();
    let each = LANES / F::DEPTH;
    let weights = weights.as_chunks::<ROWS>().0;
    let mixed = mixed.as_chunks_mut::<ROWS>().0;
    for (first, mixed) in (0..).step_by(VECTORS).zip(mixed.chunks_mut(VECTORS)) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for index in 0..VECTORS {
            for row in 0..ROWS {
                sums[row][index] = simd.load(&mixed[index.min(mixed.len() - 1)][row]);
            }
        }
        let pages = steps.start / each..steps.end.div_ceil(each);
        for (page, weights) in (pages.start..).zip(&weights[pages]) {
            prefetcher.turn();
            let values = from_fn(|index| history.square(Half::Values, first + index, page));
            let within = steps.start.saturating_sub(page * each)..each.min(steps.end - page * each);
            accumulate(format, &mut sums, weights, values, within);
        }
        spill(sums, mixed);
    }
}

/// As [`mix`], for steps of which each query sees its own part. A weight of zero would not keep out
/// a NaN in a value that it may not see.
#[inline(always)]
pub(super) fn mix_each<F: Format>(
    format: F,
    history: &History<F::Element>,
    queries: &[Query],
    steps: Range<usize>,
    weights: &[Lanes],
    mixed: &mut [Lanes],
) {
    const VECTORS: usize = 4;
    let simd = format.simd();
    let each = LANES / F::DEPTH;
    for (row, query) in queries.iter().enumerate() {
        let lines = query.first - history.start..query.end.saturating_sub(history.start);
        let steps =
            steps.start.max(lines.start / F::DEPTH)..steps.end.min(lines.end.div_ceil(F::DEPTH));
        for first in (0..history.squares).step_by(VECTORS).filter(|_| !steps.is_empty()) {
            let at = |index: usize| (first + index).min(history.squares - 1) * queries.len() + row;
            let mut sums = [simd.splat(0.0); VECTORS];
            for index in 0..VECTORS {
                sums[index] = simd.load(&mixed[at(index)]);
            }
            for page in steps.start / each..steps.end.div_ceil(each) {
                let values: [_; VECTORS] =
                    from_fn(|index| history.square(Half::Values, first + index, page));
                let weights = &weights[page * queries.len() + row];
                for step in steps.start.max(page * each)..steps.end.min((page + 1) * each) {
                    let [head, tail] = [step * F::DEPTH, (step + 1) * F::DEPTH - 1];
                    for index in 0..VECTORS {
                        let mut vector = format.step(values[index], step % each);
                        if head < lines.start || tail >= lines.end {
                            vector = format.only(vector, usize::from(head < lines.start));
                        }
                        sums[index] =
                            format.multiply_add(sums[index], vector, weights[step % each]);
                    }
                }
            }
            for index in 0..VECTORS {
                mixed[at(index)] = sums[index].lanes();
            }
        }
    }
}

/// `sums[row][i] += factors[row] × squares[i]`, over these steps.
#[inline(always)]
fn accumulate<F: Format, const ROWS: usize, const VECTORS: usize>(
    format: F,
    sums: &mut [[FloatsOf<F>; VECTORS]; ROWS],
    factors: &[Lanes; ROWS],
    squares: [&Square<F::Element>; VECTORS],
    steps: Range<usize>,
) {
    for step in steps {
        let mut vectors = [format.step(squares[0], step); VECTORS];
        for index in 1..VECTORS {
            vectors[index] = format.step(squares[index], step);
        }
        for row in 0..ROWS {
            for index in 0..VECTORS {
                sums[row][index] =
                    format.multiply_add(sums[row][index], vectors[index], factors[row][step]);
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
