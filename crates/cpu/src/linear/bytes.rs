//! Rounding a chunk of inputs to 8 bits.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use crate::simd::math::ROUNDER;
use crate::simd::{Floats, LANES, Simd};

/// How to read the sum over one chunk of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Scaling {
    pub scale: f32,
    /// The bits that the sum starts from, which cancel the offset that was added to each weight.
    pub start: u32,
}

impl Scaling {
    pub const NONE: Self = Self { scale: 1.0, start: 0 };
}

/// The largest absolute value, or NaN if any value is NaN.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

/// The scale that brings `inputs` within a byte. It is never zero, and is NaN if any input is, so
/// that a NaN reaches the logits and is caught there.
#[inline(always)]
pub fn scale(inputs: &[f32]) -> f32 {
    largest_magnitude(inputs) / f32::from(i8::MAX) + f32::MIN_POSITIVE
}

/// The scale of 16 or 32 inputs at which no weights can spoil a sum of [halves](Simd::SUMS_HALVES).
///
/// Stored weights reach 255, so a pair of inputs cannot saturate if their magnitudes add up to 128
/// at most. Without their offset they reach 128, so a half, however it wraps on the way, ends with
/// the true sum of its products if those inputs' magnitudes add up to 255 at most. Rounding
/// can add a half to each.
#[inline(always)]
pub fn scale_for_halves<S: Simd>(simd: S, inputs: &[f32]) -> f32 {
    const PAIR: f32 = 128.0 - 1.0;
    let half = 255.0 - (inputs.len() / 4) as f32;
    let mut largest = simd.splat(0.0);
    let mut sums = simd.splat(0.0);
    for inputs in inputs.as_chunks().0 {
        let pairs = pair_magnitudes(simd, inputs);
        (largest, sums) = (largest.max(pairs), sums + pairs);
    }
    let halves = across_words(sums) * simd.splat(PAIR / half);
    // A NaN has reached `halves`, which `max` therefore takes second.
    scale(&largest.max(halves).lanes())
}

#[inline(always)]
fn pair_magnitudes<S: Simd>(simd: S, inputs: &[f32; LANES]) -> S::Floats {
    let magnitudes = simd.load(inputs).max(simd.splat(0.0) - simd.load(inputs));
    magnitudes + magnitudes.exchange::<1>()
}

/// Adds up the lanes that have the same place in their word of four inputs.
#[inline(always)]
fn across_words<F: Floats>(values: F) -> F {
    let values = values + values.exchange::<4>();
    values + values.exchange::<8>()
}

/// Rounds `inputs × factor` to bytes, and returns [`Scaling::start`] for weights with this `offset`.
#[inline(always)]
pub fn encode<S: Simd>(simd: S, inputs: &[f32], factor: f32, chunk: &mut [u32], offset: u8) -> u32 {
    let rounder = simd.splat(ROUNDER);
    let mut sums = simd.splat(0.0);
    let vectors = cast_slice_mut::<_, [u8; LANES]>(chunk);
    for (bytes, inputs) in vectors.iter_mut().zip(inputs.as_chunks().0) {
        let rounded = simd.load(inputs).mul_add(simd.splat(factor), rounder);
        *bytes = rounded.low_bytes();
        sums = sums + (rounded - rounder);
    }
    let halves = across_words(sums + sums.exchange::<1>());
    let sums = if S::SUMS_HALVES { halves } else { halves + halves.exchange::<2>() };
    let starts = sums.mul_add(simd.splat(-f32::from(offset)), rounder).lanes().map(f32::to_bits);
    if S::SUMS_HALVES {
        starts[0] & 0xFFFF | starts[2] << 16
    } else {
        starts[0].wrapping_sub(ROUNDER.to_bits())
    }
}
