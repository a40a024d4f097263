//! The packings in which a channel has a scale for each group of its inputs.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use half::f16;
use ir::GROUP;

use super::bytes;
use super::product::{Factors, Product};
use crate::simd::{Element, Floats, LANES, Lanes, Simd};
use crate::sizes::GRAIN;

/// The usual zero point of four bits. The sums start from what cancels it.
const ZERO: u8 = 8;

/// The levels of a panel's channels for 64 inputs, in four bits less a zero point.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int4Group {
    /// Each holds two steps of four inputs, the first in the low half of each byte.
    steps: [Lanes<u32>; LANES / 2],
    scales: Lanes<f16>,
    /// How far each zero point is above [`ZERO`], as a multiple of that.
    zeros: Lanes<f16>,
}

impl Int4Group {
    pub fn pack(&mut self, lane: usize, levels: &[u8; GRAIN], group: ir::Group) {
        self.scales[lane] = f16::from_f32(group.scale);
        self.zeros[lane] = f16::from_f32(group.zero / f32::from(ZERO) - 1.0);
        for (step, [low, high]) in
            self.steps.iter_mut().zip(levels.as_chunks::<4>().0.as_chunks().0)
        {
            step[lane] = u32::from_le_bytes(*low) | u32::from_le_bytes(*high) << 4;
        }
    }
}

/// Weights in 4 bits, and inputs in 8, with a scale for every 64 of each. The 32 products of a
/// [half](Simd::SUMS_HALVES) always fit in it.
#[derive(Clone, Copy)]
pub struct Int4Groups<S>(pub S);

impl<S: Simd> Product for Int4Groups<S> {
    type Simd = S;
    type Chunk = Lanes<u32>;
    type Steps = Int4Group;
    type Weights = S::Integers;
    type Sums = S::Integers;

    const DEPTH: usize = 4;
    const IS_SCALED: bool = true;
    const BLOCK: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn scale(self, inputs: &[f32]) -> f32 {
        bytes::scale(inputs)
    }

    #[inline(always)]
    fn encode(self, inputs: &[f32], factor: f32, chunk: &mut Self::Chunk) -> u32 {
        bytes::encode(self.0, inputs, factor, chunk, ZERO)
    }

    #[inline(always)]
    fn start(self, bits: u32) -> S::Integers {
        self.0.splat_word(bits)
    }

    #[inline(always)]
    fn load(self, group: &Int4Group, step: usize) -> S::Integers {
        self.0.load_nibbles(&group.steps[step / 2], step % 2 == 1)
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Integers, weights: S::Integers, word: u32) -> S::Integers {
        self.0.dot_bytes(sums, weights, self.0.splat_word(word))
    }

    #[inline(always)]
    fn factors(self, group: &Int4Group) -> Factors<S> {
        [self.0.load_f16(&group.scales), self.0.load_f16(&group.zeros)]
    }

    #[inline(always)]
    fn finish(self, sums: S::Integers, start: u32, [scales, zeros]: Factors<S>) -> S::Floats {
        let simd = self.0;
        zeros.mul_add(simd.to_floats(simd.splat_word(start)), simd.to_floats(sums)) * scales
    }
}

/// The levels of a panel's channels for [`GROUP`] inputs.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Group<L> {
    pub levels: L,
    pub scales: Lanes<f16>,
}

// SAFETY: both fields are `Pod`, and in the two kinds below their sizes leave no padding.
unsafe impl<E: Pod> Pod for Group<Bytes<E>> {}
// SAFETY: likewise.
unsafe impl Pod for Group<Nibbles> {}

pub type Bytes<E> = [Lanes<E>; GROUP];
/// A word holds eight inputs of its lane, the first in its lowest bits.
pub type Nibbles = [Lanes<u32>; GROUP / 8];

/// What a [`Group`]'s levels stand for.
pub trait Decode: Copy + Sync {
    type Levels;

    fn step<S: Simd>(self, simd: S, levels: &Self::Levels, step: usize) -> S::Floats;
}

impl<E: Element> Decode for PhantomData<E> {
    type Levels = Bytes<E>;

    #[inline(always)]
    fn step<S: Simd>(self, simd: S, levels: &Bytes<E>, step: usize) -> S::Floats {
        E::load(simd, &levels[step])
    }
}

/// A table of sixteen values.
impl Decode for &Lanes {
    type Levels = Nibbles;

    #[inline(always)]
    fn step<S: Simd>(self, simd: S, levels: &Nibbles, step: usize) -> S::Floats {
        simd.look_up(self, &levels[step / 8], 4 * (step % 8) as u32)
    }
}

/// Float32 inputs, and levels that become float32 as they are read.
#[derive(Clone, Copy)]
pub struct Grouped<S, D>(pub S, pub D);

impl<S: Simd, D: Decode> Product for Grouped<S, D>
where
    Group<D::Levels>: Pod,
{
    type Simd = S;
    type Chunk = Lanes<u32>;
    type Steps = Group<D::Levels>;
    type Weights = S::Floats;
    type Sums = S::Floats;

    const DEPTH: usize = 1;
    const BLOCK: usize = GROUP / LANES;
    const SPAN: usize = Self::BLOCK;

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
    fn load(self, group: &Self::Steps, step: usize) -> S::Floats {
        self.1.step(self.0, &group.levels, step)
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Floats, weights: S::Floats, word: u32) -> S::Floats {
        weights.mul_add(self.0.splat(f32::from_bits(word)), sums)
    }

    #[inline(always)]
    fn factors(self, group: &Self::Steps) -> Factors<S> {
        [self.0.load_f16(&group.scales), self.0.splat(0.0)]
    }

    #[inline(always)]
    fn finish(self, sums: S::Floats, _: u32, [scales, _]: Factors<S>) -> S::Floats {
        sums * scales
    }
}
