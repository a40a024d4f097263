//! The ways to multiply a step of weights by a row's inputs, one for each packed format.
//!
//! In all of them, a step's inputs are encoded in one 32-bit *word*, which is broadcast to every
//! lane. The words of a few steps are a *chunk*. A *block* of chunks is summed on its own before
//! it joins the total. A chunk of integers has a scale, and is a block by itself. No scale spans two
//! rows, so no row can affect another.

use std::marker::PhantomData;

use bytemuck::{Pod, cast_slice_mut};
use half::bf16;

use super::bytes;
use crate::simd::{DotBf16, Element, Floats, LANES, Lanes, Simd};

const SQUARE_TILE_ROWS: usize = 6;

pub trait Product: Copy + Sync {
    type Simd: Simd;
    type Chunk: Pod + AsRef<[u32]>;
    /// The weights of one panel for [`Self::SPAN`] chunks.
    type Steps: Pod;
    type Weights: Copy;
    type Sums: Copy;

    /// How many inputs one 32-bit word holds.
    const DEPTH: usize;
    const STEPS: usize = size_of::<Self::Chunk>() / size_of::<u32>();
    const CHUNK_INPUTS: usize = Self::STEPS * Self::DEPTH;
    /// Whether each chunk has a [`bytes::Scaling`].
    const IS_SCALED: bool = false;
    /// Whether one instruction takes a vector of weights just as it is loaded.
    const IS_DIRECT: bool = false;
    /// How many chunks make a block.
    const BLOCK: usize;
    const SPAN: usize = 1;
    /// How many rows make a tile. Where weights need no widening, a squarer tile is faster: it
    /// loads less.
    const ROWS: usize = Self::Simd::TILE_ROWS;

    fn simd(self) -> Self::Simd;

    /// Chooses the scale of a chunk's inputs.
    #[inline(always)]
    fn scale(self, _inputs: &[f32]) -> f32 {
        1.0
    }

    /// Encodes `inputs × factor`, and returns [`bytes::Scaling::start`].
    fn encode(self, inputs: &[f32], factor: f32, chunk: &mut Self::Chunk) -> u32;
    fn start(self, bits: u32) -> Self::Sums;
    fn load(self, steps: &Self::Steps, step: usize) -> Self::Weights;
    fn multiply_add(self, sums: Self::Sums, weights: Self::Weights, word: u32) -> Self::Sums;

    /// What a block's weights add to [`Self::finish`], from its first steps. It is widened once for all rows.
    #[inline(always)]
    fn factors(self, _: &Self::Steps) -> Factors<Self::Simd> {
        [self.simd().splat(0.0); 2]
    }

    /// Ends a block, whose start is given.
    fn finish(
        self,
        sums: Self::Sums,
        start: u32,
        factors: Factors<Self::Simd>,
    ) -> <Self::Simd as Simd>::Floats;
}

/// A group's scales and zero points.
pub type Factors<S> = [<S as Simd>::Floats; 2];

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
    type Chunk = Lanes<u32>;
    type Steps = W;
    type Weights = S::Floats;
    type Sums = S::Floats;

    const DEPTH: usize = 1;
    const IS_DIRECT: bool = size_of::<W>() == size_of::<[Lanes; LANES]>();
    const BLOCK: usize = 32;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], _: f32, chunk: &mut Self::Chunk) -> u32 {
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
    fn finish(self, sums: S::Floats, _: u32, _: Factors<S>) -> S::Floats {
        sums
    }
}

/// Inputs and weights in bfloat16, summed in float32.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Bf16Pairs<S>(pub S);

impl<S: DotBf16> Product for Bf16Pairs<S> {
    type Simd = S;
    type Chunk = Lanes<u32>;
    type Steps = [Lanes<u32>; LANES];
    type Weights = S::Integers;
    type Sums = S::Floats;

    const DEPTH: usize = 2;
    const IS_DIRECT: bool = true;
    const BLOCK: usize = 32;
    const ROWS: usize = SQUARE_TILE_ROWS;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], _: f32, chunk: &mut Self::Chunk) -> u32 {
        for (encoded, inputs) in
            cast_slice_mut::<_, Lanes<bf16>>(chunk).iter_mut().zip(inputs.as_chunks().0)
        {
            *encoded = self.0.round_to_bf16(self.0.load(inputs));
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
    fn finish(self, sums: S::Floats, _: u32, _: Factors<S>) -> S::Floats {
        sums
    }
}

/// Weights and inputs in 8 bits. A chunk is 64 inputs, or 32 or 16 where sums have [halves](Simd::SUMS_HALVES):
/// one scale for a whole row changes too many answers.
#[derive(Clone, Copy)]
pub struct Int8Quads<S, const STEPS: usize>(pub S);

impl<S: Simd, const STEPS: usize> Product for Int8Quads<S, STEPS>
where
    [u32; STEPS]: Pod,
    [Lanes<u32>; STEPS]: Pod,
{
    type Simd = S;
    type Chunk = [u32; STEPS];
    type Steps = [Lanes<u32>; STEPS];
    type Weights = S::Integers;
    type Sums = S::Integers;

    const DEPTH: usize = 4;
    const IS_SCALED: bool = true;
    const IS_DIRECT: bool = !S::SUMS_HALVES;
    const BLOCK: usize = 1;
    const ROWS: usize = SQUARE_TILE_ROWS;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn scale(self, inputs: &[f32]) -> f32 {
        if S::SUMS_HALVES { bytes::scale_for_halves(self.0, inputs) } else { bytes::scale(inputs) }
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], factor: f32, chunk: &mut Self::Chunk) -> u32 {
        bytes::encode(self.0, inputs, factor, chunk, S::OFFSET)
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
        self.0.dot_bytes(sums, weights, self.0.splat_word(word))
    }

    #[inline(always)]
    fn finish(self, sums: S::Integers, _: u32, _: Factors<S>) -> S::Floats {
        self.0.to_floats(sums)
    }
}
