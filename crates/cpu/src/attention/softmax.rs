//! From a tile's scores to its weights.

use ir::{Activation, Attention, Bias, PAGE_TOKENS};

use super::Query;
use crate::cache::Format;
use crate::simd::math::activate;
use crate::simd::{Floats, LANES, Lanes, MAX_TILE_ROWS, Simd, round_to_bf16, widen_bf16};

const LANE_INDICES: Lanes = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// Turns `scores`, as `[page][query]`, into the [factors](Format::factors) of weights that are not yet normalized, and returns each
/// query's sum. `start` is the first key's position.
pub(super) fn exponentiate<F: Format>(
    format: F,
    &super::Attention { op, bias: table, sinks, .. }: &super::Attention,
    queries: &[Query],
    start: usize,
    scores: &mut [Lanes],
) -> [f32; MAX_TILE_ROWS] {
    let simd = format.simd();
    simd.enter(
        #[inline(always)]
        || {
            if let Some(cap) = op.softcap {
                let factor = simd.splat(op.scale / cap);
                for lanes in scores.iter_mut() {
                    *lanes =
                        activate(simd, Activation::Tanh, [simd.load(lanes) * factor])[0].lanes();
                }
            }
            // One pass after another, so that no query waits for its own largest score.
            let mut largest = [0.0; MAX_TILE_ROWS];
            for (index, query) in queries.iter().enumerate() {
                let scores = scores.chunks_exact_mut(queries.len()).map(|page| &mut page[index]);
                largest[index] = adjust(simd, op, table, query, start, scores);
                if let Some(sinks) = sinks {
                    largest[index] = largest[index].max(sinks[query.head]);
                }
            }
            let mut sums = [0.0; MAX_TILE_ROWS];
            for (index, query) in queries.iter().enumerate() {
                let sunk = sinks.map_or(0.0, |sinks| (sinks[query.head] - largest[index]).exp());
                let largest = simd.splat(largest[index]);
                let mut sum = simd.splat(0.0);
                for page in scores.chunks_exact_mut(queries.len()) {
                    let weights = format.exp(simd.load(&page[index]) - largest);
                    (sum, page[index]) = (sum + weights, format.factors(weights));
                }
                sums[index] = sum.sum() + sunk;
            }
            sums
        },
    )
}

/// Scales, biases and masks one query's scores, and returns the largest. Under a softcap they have
/// been through its `tanh`.
#[inline(always)]
fn adjust<'a, S: Simd>(
    simd: S,
    op: &Attention,
    table: &[f32],
    query: &Query,
    start: usize,
    scores: impl Iterator<Item = &'a mut Lanes>,
) -> f32 {
    // The window has made the query's range, the caller adds the sinks, and the rest says where the numbers are.
    let Attention {
        scale,
        softcap,
        bias,
        window: _,
        sinks: _,
        query: _,
        heads: _,
        memory: _,
        layer: _,
        output: _,
    } = *op;
    let factor = simd.splat(softcap.unwrap_or(scale));
    let scale = simd.splat(scale);
    let hidden = simd.splat(f32::NEG_INFINITY);
    let mut largest = hidden;
    macro_rules! with_bias {
        (|$first:ident| $bias:expr) => {
            for (page, scores) in scores.enumerate() {
                let $first = start + page * PAGE_TOKENS;
                let mut biased = simd.load(scores).mul_add(factor, $bias);
                if $first < query.first || $first + PAGE_TOKENS > query.end {
                    let slot = |key: usize| key.saturating_sub($first) as u32 as f32;
                    let slots = simd.load(&LANE_INDICES);
                    biased = slots.if_below(simd.splat(slot(query.end)), biased, hidden);
                    biased = slots.if_below(simd.splat(slot(query.first)), hidden, biased);
                }
                (largest, *scores) = (largest.max(biased), biased.lanes());
            }
        };
    }
    match bias {
        // DeBERTa's terms have been added to the products.
        Bias::None | Bias::Disentangled { table: _, reach: _ } => {
            with_bias!(|first| simd.splat(0.0))
        }
        Bias::Relative { reach, table: _ } => {
            let table = &table[query.head * (2 * reach + 1)..][..=2 * reach];
            with_bias!(|first| relative(simd, table, query.position, first));
        }
        Bias::Alibi { slopes: _ } => with_bias!(|first| {
            let distances =
                simd.splat(first as f32 - query.position as f32) + simd.load(&LANE_INDICES);
            distances * simd.splat(table[query.head])
        }),
        Bias::RoundedAlibi { slopes: _ } => {
            with_bias!(|first| rounded_alibi(simd, table[query.head], first) * scale);
        }
    }
    largest.largest()
}

/// T5's bias for the keys from `first` on.
#[inline(always)]
fn relative<S: Simd>(simd: S, table: &[f32], position: usize, first: usize) -> S::Floats {
    let reach = table.len() / 2;
    let last = table.len() - 1;
    let start = (first + reach).wrapping_sub(position);
    if let Some(lanes) = table.get(start..).and_then(<[f32]>::first_chunk) {
        return simd.load(lanes);
    }
    let index = |key: usize| (key + reach).saturating_sub(position).min(last);
    if index(first) == index(first + LANES - 1) {
        return simd.splat(table[index(first)]);
    }
    simd.load(&std::array::from_fn(|lane| table[index(first + lane)]))
}

#[inline(always)]
fn rounded_alibi<S: Simd>(simd: S, slope: f32, first: usize) -> S::Floats {
    let rounded = |value: f32| widen_bf16(round_to_bf16(value));
    let mut lanes = LANE_INDICES;
    for lane in &mut lanes {
        *lane = rounded(slope * rounded(first as f32 + *lane));
    }
    simd.load(&lanes)
}
