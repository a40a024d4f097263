//! The operations that carry a state from one row of a sequence to the next.
//!
//! A sequence's rows go through them one at a time, so it does not matter how its prompt was sliced.

use bytemuck::cast_slice_mut;
use ir::{Activation, Batch, Convolve, DeltaHeads, DeltaRule, MOST_TAPS};

use crate::cache::zero_padded;
use crate::disjoint::Disjoint;
use crate::isa::with_simd;
use crate::rows::Rows;
use crate::simd::math::activate;
use crate::simd::{Floats, LANES, Lanes, Simd};
use crate::sizes::{GRAIN, padded};
use crate::workers::Workers;

/// The columns of one vector, in each of a sequence's latest rows, the oldest first.
type History = [Lanes; MOST_TAPS - 1];
/// Columns of a head's matrix, for one element of the key. Several vectors hide each other's latency.
type Band = [Lanes; GRAIN / LANES];

pub const fn convolution_bytes(width: usize) -> usize {
    width.div_ceil(LANES) * size_of::<History>()
}

pub const fn delta_bytes(heads: DeltaHeads) -> usize {
    heads.values * heads.key_size * padded(heads.value_size) * size_of::<f32>()
}

pub fn convolve(
    workers: &mut Workers,
    op: &Convolve,
    weights: &[f32],
    batch: &Batch,
    states: &mut [u8],
    [input, output]: [Rows; 2],
) {
    let (width, vectors) = (input.width, input.width.div_ceil(LANES));
    let bytes = vectors * size_of::<History>();
    let whole = states.len() / bytes * bytes;
    let states = Disjoint::new(cast_slice_mut::<_, History>(&mut states[..whole]));
    let output = Disjoint::new(output.values);
    with_simd!(workers.isa, |simd| workers.run(vectors, |tasks, _| simd.enter(
        #[inline(always)]
        || for vector in tasks {
            let first = vector * LANES;
            // With fewer taps than the most, the oldest rows have weights of zero.
            let mut taps = [[0.0; LANES]; MOST_TAPS];
            for (lane, own) in
                weights[..width * op.taps].chunks(op.taps).skip(first).take(LANES).enumerate()
            {
                taps[MOST_TAPS - op.taps..]
                    .iter_mut()
                    .zip(own)
                    .for_each(|(tap, &weight)| tap[lane] = weight);
            }
            for (index, span) in batch.own.iter().enumerate() {
                // SAFETY: each vector of columns is given out once.
                let history =
                    unsafe { &mut states.part(batch.state(index) * vectors + vector, 1)[0] };
                if batch.positions[span.rows.start] == 0 {
                    *history = History::default();
                }
                for row in span.rows.clone() {
                    let newest = zero_padded(&input.row(row)[first..width]);
                    let mut sum = simd.splat(0.0);
                    for (values, weights) in history.iter().chain([&newest]).zip(&taps) {
                        sum = simd.load(values).mul_add(simd.load(weights), sum);
                    }
                    history.copy_within(1.., 0);
                    history[MOST_TAPS - 2] = newest;
                    // SAFETY: likewise.
                    let columns = unsafe { output.part(row * padded(width) + first, LANES) };
                    columns.copy_from_slice(&activate(simd, Activation::Silu, [sum])[0].lanes());
                }
            }
        }
    )));
}

pub fn delta_rule(
    workers: &mut Workers,
    op: &DeltaRule,
    [rates, shifts]: [&[f32]; 2],
    batch: &Batch,
    states: &mut [u8],
    [input, gates, output]: [Rows; 3],
) {
    let DeltaHeads { keys: _, key_size, values, value_size } = op.heads;
    let bands = key_size * value_size.div_ceil(GRAIN);
    let states = Disjoint::new(cast_slice_mut::<_, Band>(states));
    let (stride, output) = (padded(output.width), Disjoint::new(output.values));
    with_simd!(workers.isa, |simd| workers.run(batch.own.len() * values, |tasks, _| simd.enter(
        #[inline(always)]
        || for task in tasks {
            let (index, head) = (task / values, task % values);
            // SAFETY: each head of each sequence is given out once, and no two sequences share a state.
            let state = unsafe { states.part((batch.state(index) * values + head) * bands, bands) };
            for row in batch.own[index].rows.clone() {
                if batch.positions[row] == 0 {
                    state.fill(Band::default());
                }
                let [query, key, value] =
                    op.heads.columns(head).map(|first| &input.row(row)[first..]);
                let opening = gates.row(row)[values + head] + shifts[head];
                let softplus = opening.max(0.0) + (-opening.abs()).exp().ln_1p();
                let token = Token {
                    query: unit(simd, &query[..key_size], (key_size as f32).sqrt()),
                    key: unit(simd, &key[..key_size], 1.0),
                    decay: (-rates[head].exp() * softplus).exp(),
                    strength: (1.0 + (-gates.row(row)[head]).exp()).recip(),
                };
                // SAFETY: likewise.
                let results = unsafe { output.part(row * stride + head * value_size, value_size) };
                let columns = value[..value_size].chunks(GRAIN).zip(results.chunks_mut(GRAIN));
                for (state, (value, results)) in state.chunks_mut(key_size).zip(columns) {
                    token.update(simd, state, value, results);
                }
            }
        }
    )));
}

/// What one row brings to one head.
struct Token {
    query: [f32; DeltaRule::MOST_KEY_SIZE],
    key: [f32; DeltaRule::MOST_KEY_SIZE],
    decay: f32,
    strength: f32,
}

/// `vector`, normalized to a length of `1 / divisor`.
#[inline(always)]
fn unit<S: Simd>(simd: S, vector: &[f32], divisor: f32) -> [f32; DeltaRule::MOST_KEY_SIZE] {
    let mut unit = [0.0; DeltaRule::MOST_KEY_SIZE];
    unit[..vector.len()].copy_from_slice(vector);
    let mut squares = simd.splat(0.0);
    for lanes in unit.as_chunks().0 {
        squares = simd.load(lanes).mul_add(simd.load(lanes), squares);
    }
    let factor = ((squares.sum() + DeltaRule::EPSILON).sqrt() * divisor).recip();
    unit.iter_mut().for_each(|x| *x *= factor);
    unit
}

impl Token {
    #[inline(always)]
    fn update<S: Simd>(&self, simd: S, state: &mut [Band], value: &[f32], results: &mut [f32]) {
        let decay = simd.splat(self.decay);
        let mut changes = [simd.splat(0.0); GRAIN / LANES];
        for (band, &key) in state.iter().zip(&self.key) {
            for (recalled, lanes) in changes.iter_mut().zip(band) {
                *recalled = simd.load(lanes).mul_add(simd.splat(key), *recalled);
            }
        }
        let mut columns = Band::default();
        columns.as_flattened_mut()[..value.len()].copy_from_slice(value);
        for (change, value) in changes.iter_mut().zip(&columns) {
            *change = (simd.load(value) - decay * *change) * simd.splat(self.strength);
        }
        let mut sums = [simd.splat(0.0); GRAIN / LANES];
        for ((band, &key), &query) in state.iter_mut().zip(&self.key).zip(&self.query) {
            for ((lanes, change), sum) in band.iter_mut().zip(changes).zip(&mut sums) {
                let updated = change.mul_add(simd.splat(key), simd.load(lanes) * decay);
                (*lanes, *sum) = (updated.lanes(), updated.mul_add(simd.splat(query), *sum));
            }
        }
        for (lanes, sum) in columns.iter_mut().zip(sums) {
            *lanes = sum.lanes();
        }
        results.copy_from_slice(&columns.as_flattened()[..results.len()]);
    }
}
