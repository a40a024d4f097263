//! The ways to multiply a step of weights by a row's inputs, one for each packed format.
//!
//! In all of them, a step's inputs are encoded in one 32-bit *word*, which is broadcast to every
//! lane. Sixteen words are a *chunk*. A *block* of chunks shares a scale, and is summed on its own
//! before it joins the total. No scale spans two rows, so no row can affect another.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use half::bf16;

use crate::simd::math::ROUNDER;
use crate::simd::{DotBf16, DotQuads, Element, Floats, LANES, Lanes, Simd, round_to_bf16};

pub const SQUARE_TILE_ROWS: usize = 6;

pub type Chunk = Lanes<u32>;

/// How to read the sum over one block of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub scale: f32,
    /// The bits that the sum starts from.
    pub start: u32,
}

pub trait Product: Copy + Sync {
    type Simd: Simd;
    /// The weights of one panel for [`Self::SPAN`] chunks.
    type Steps: Pod;
    type Weights: Copy;
    type Sums: Copy;

    /// How many inputs one 32-bit word holds.
    const DEPTH: usize;
    /// How many chunks make a block.
    const BLOCK: usize;
    const SPAN: usize = 1;
    /// How many rows make a tile. Where weights need no widening, a squarer tile is faster: it
    /// loads less.
    const ROWS: usize = Self::Simd::TILE_ROWS;

    fn simd(self) -> Self::Simd;

    /// Chooses the scale of a block's inputs.
    #[inline(always)]
    fn scale(self, _inputs: &[f32]) -> f32 {
        1.0
    }

    /// Encodes `inputs × factor`, and returns [`Block::start`].
    fn encode(self, inputs: &[f32], factor: f32, chunk: &mut Chunk) -> i32;
    fn start(self, bits: u32) -> Self::Sums;
    fn load(self, steps: &Self::Steps, step: usize) -> Self::Weights;
    fn multiply_add(self, sums: Self::Sums, weights: Self::Weights, word: u32) -> Self::Sums;
    /// Ends a block, whose start and first steps are given.
    fn finish(
        self,
        sums: Self::Sums,
        start: u32,
        steps: &Self::Steps,
    ) -> <Self::Simd as Simd>::Floats;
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

/// Rounds to the nearest integer, for magnitudes under 2²².
#[inline(always)]
fn round(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed()
}

/// The scale that brings `inputs` within `limit`. It is never zero, and is NaN if any input is, so
/// that a NaN reaches the logits and is caught there.
#[inline(always)]
pub fn scale_to(limit: f32, inputs: &[f32]) -> f32 {
    largest_magnitude(inputs) / limit + f32::MIN_POSITIVE
}

/// Sixteen steps of weights that become float32 as they are read.
pub trait Widen: Pod + Sync {
    fn step<S: Simd>(&self, simd: S, step: usize) -> S::Floats;
}

impl<E: Element> Widen for [Lanes<E>; LANES] {
    #[inline(always)]
    fn step<S: Simd>(&self, simd: S, step: usize) -> S::Floats {
        E::load(simd, &self[step])
    }
}

/// Pairs of bfloat16. Either half of a word takes one instruction to widen.
impl Widen for [Lanes<u32>; LANES / 2] {
    #[inline(always)]
    fn step<S: Simd>(&self, simd: S, step: usize) -> S::Floats {
        let mut words = self[step / 2];
        for word in &mut words {
            *word = if step.is_multiple_of(2) { *word << 16 } else { *word & 0xFFFF_0000 };
        }
        simd.load(&bytemuck::cast(words))
    }
}

/// Float32 inputs, and weights of any float format.
#[derive(Clone, Copy)]
pub struct Widened<S, W>(pub S, pub PhantomData<W>);

impl<S: Simd, W: Widen> Product for Widened<S, W> {
    type Simd = S;
    type Steps = W;
    type Weights = S::Floats;
    type Sums = S::Floats;

    const DEPTH: usize = 1;
    const BLOCK: usize = 32;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], _: f32, chunk: &mut Chunk) -> i32 {
        cast_slice_mut(chunk).copy_from_slice(inputs);
        0
    }

    #[inline(always)]
    fn start(self, _: u32) -> S::Floats {
        self.0.splat(0.0)
    }

    #[inline(always)]
    fn load(self, steps: &Self::Steps, step: usize) -> S::Floats {
        steps.step(self.0, step)
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Floats, weights: S::Floats, word: u32) -> S::Floats {
        weights.mul_add(self.0.splat(f32::from_bits(word)), sums)
    }

    #[inline(always)]
    fn finish(self, sums: S::Floats, _: u32, _: &Self::Steps) -> S::Floats {
        sums
    }
}

/// Inputs and weights in bfloat16, summed in float32.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Bf16Pairs<S>(pub S);

impl<S: DotBf16> Product for Bf16Pairs<S> {
    type Simd = S;
    type Steps = [Lanes<u32>; LANES];
    type Weights = S::Integers;
    type Sums = S::Floats;

    const DEPTH: usize = 2;
    const BLOCK: usize = 32;
    const ROWS: usize = SQUARE_TILE_ROWS;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], _: f32, chunk: &mut Chunk) -> i32 {
        for (encoded, &input) in cast_slice_mut::<_, bf16>(chunk).iter_mut().zip(inputs) {
            *encoded = round_to_bf16(input);
        }
        0
    }

    #[inline(always)]
    fn start(self, _: u32) -> S::Floats {
        self.0.splat(0.0)
    }

    #[inline(always)]
    fn load(self, steps: &Self::Steps, step: usize) -> S::Integers {
        self.0.load_words(&steps[step])
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Floats, weights: S::Integers, word: u32) -> S::Floats {
        self.0.dot_bf16(sums, weights, self.0.splat_word(word))
    }

    #[inline(always)]
    fn finish(self, sums: S::Floats, _: u32, _: &Self::Steps) -> S::Floats {
        sums
    }
}

/// Weights in 8 bits and inputs in 16. Without VNNI, 8-bit inputs would be no faster: their
/// product saturates unless signs are moved about, and takes a second multiplication to widen.
#[derive(Clone, Copy)]
pub struct Int8Pairs<S>(pub S);

impl<S: Simd> Product for Int8Pairs<S> {
    type Simd = S;
    type Steps = [Lanes<[i8; 2]>; LANES];
    type Weights = S::Integers;
    type Sums = S::Integers;

    const DEPTH: usize = 2;
    /// The most chunks for which a sum cannot overflow.
    const BLOCK: usize = i32::MAX as usize / (128 * i16::MAX as usize) / (LANES * Self::DEPTH);

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn scale(self, inputs: &[f32]) -> f32 {
        scale_to(i16::MAX.into(), inputs)
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], factor: f32, chunk: &mut Chunk) -> i32 {
        for (encoded, input) in cast_slice_mut::<_, i16>(chunk).iter_mut().zip(inputs) {
            *encoded = round(input * factor) as i16;
        }
        0
    }

    #[inline(always)]
    fn start(self, _: u32) -> S::Integers {
        self.0.splat_word(0)
    }

    #[inline(always)]
    fn load(self, steps: &Self::Steps, step: usize) -> S::Integers {
        self.0.load_pairs(&steps[step])
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Integers, weights: S::Integers, word: u32) -> S::Integers {
        self.0.dot_pairs(sums, weights, self.0.splat_word(word))
    }

    #[inline(always)]
    fn finish(self, sums: S::Integers, _: u32, _: &Self::Steps) -> S::Floats {
        self.0.to_floats(sums)
    }
}

/// Weights and inputs in 8 bits, with a scale for every 64 inputs: one for a whole row changes
/// too many answers.
#[derive(Clone, Copy)]
pub struct Int8Quads<S>(pub S);

impl<S: DotQuads> Product for Int8Quads<S> {
    type Simd = S;
    type Steps = [Lanes<u32>; LANES];
    type Weights = S::Integers;
    type Sums = S::Integers;

    const DEPTH: usize = 4;
    const BLOCK: usize = 1;
    const ROWS: usize = SQUARE_TILE_ROWS;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn scale(self, inputs: &[f32]) -> f32 {
        scale_to(i8::MAX.into(), inputs)
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], factor: f32, chunk: &mut Chunk) -> i32 {
        encode_bytes(inputs, factor, chunk, S::OFFSET)
    }

    #[inline(always)]
    fn start(self, bits: u32) -> S::Integers {
        self.0.splat_word(bits)
    }

    #[inline(always)]
    fn load(self, steps: &Self::Steps, step: usize) -> S::Integers {
        self.0.load_words(&steps[step])
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Integers, weights: S::Integers, word: u32) -> S::Integers {
        self.0.dot_quads(sums, weights, self.0.splat_word(word))
    }

    #[inline(always)]
    fn finish(self, sums: S::Integers, _: u32, _: &Self::Steps) -> S::Floats {
        self.0.to_floats(sums)
    }
}

/// Quantizes `inputs` to bytes. Returns the initial sum that cancels the `offset` that was added to
/// each weight.
#[inline(always)]
pub fn encode_bytes(inputs: &[f32], factor: f32, chunk: &mut Chunk, offset: u8) -> i32 {
    let mut sum = 0;
    for (encoded, input) in cast_slice_mut::<_, i8>(chunk).iter_mut().zip(inputs) {
        let rounded = round(input * factor);
        *encoded = rounded as i8;
        sum = rounded.wrapping_add(sum);
    }
    sum.wrapping_mul(-i32::from(offset))
}
