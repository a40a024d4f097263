//! The two products of attention, a tile at a time. Each page of either gives [`Ahead`] a turn.

use std::array::from_fn;

use ir::PAGE_TOKENS;

use super::history::{Ahead, History};
use crate::cache::{Half, Square};
use crate::simd::{Element, Floats, LANES, Lanes, Simd};

/// Fills `scores`, as `[page][query]`, with the products of the queries and the keys.
#[inline(always)]
pub fn score<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    history: &History<E>,
    ahead: &mut Ahead<E>,
    queries: &[Lanes],
    scores: &mut [Lanes],
) {
    let (queries, scores) = (queries.as_chunks::<ROWS>().0, scores.as_chunks_mut::<ROWS>().0);
    for (first, scores) in (0..).step_by(VECTORS).zip(scores.chunks_mut(VECTORS)) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for (square, queries) in queries.iter().enumerate() {
            if square < scores.len() {
                ahead.turn();
            }
            let keys = from_fn(|index| history.square(Half::Keys, square, first + index));
            accumulate(simd, &mut sums, queries, keys, LANES);
        }
        spill(sums, scores);
    }
}

/// Fills `mixed`, as `[square][query]`, with the sums of the values times their `weights`.
#[inline(always)]
pub fn mix<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    history: &History<E>,
    ahead: &mut Ahead<E>,
    weights: &[Lanes],
    mixed: &mut [Lanes],
) {
    let (weights, mixed) = (weights.as_chunks::<ROWS>().0, mixed.as_chunks_mut::<ROWS>().0);
    for (first, mixed) in (0..).step_by(VECTORS).zip(mixed.chunks_mut(VECTORS)) {
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for (page, weights) in weights.iter().enumerate() {
            ahead.turn();
            let values = from_fn(|index| history.square(Half::Values, first + index, page));
            // Later slots hold whatever the page's last owner left, which may be NaN.
            let written = history.length - page * PAGE_TOKENS;
            accumulate(simd, &mut sums, weights, values, written.min(PAGE_TOKENS));
        }
        spill(sums, mixed);
    }
}

/// `sums[row][i] += factors[row][step] × squares[i][step]`.
#[inline(always)]
fn accumulate<S: Simd, E: Element, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::Floats; VECTORS]; ROWS],
    factors: &[Lanes; ROWS],
    squares: [&Square<E>; VECTORS],
    steps: usize,
) {
    for step in 0..steps {
        let mut vectors = [simd.splat(0.0); VECTORS];
        for (vector, square) in vectors.iter_mut().zip(squares) {
            *vector = E::load(simd, &square[step]);
        }
        for (sums, factors) in sums.iter_mut().zip(factors) {
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = vector.mul_add(simd.splat(factors[step]), *sum);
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
