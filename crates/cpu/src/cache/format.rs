//! How a square holds its numbers, and how attention multiplies by them.
//!
//! A square has sixteen *lines* of sixteen lanes: a line of keys is one column of every token, and a
//! line of values is every column of one token. One instruction multiplies a *step* of them.

use std::marker::PhantomData;

use bytemuck::{cast, cast_mut, cast_ref};
use half::bf16;
use ir::{Float, Memory, Precision};

use super::Square;
use crate::simd::math::{exp_negative, exp_negative_roughly};
use crate::simd::{DotBf16, Element, Floats, LANES, Lanes, Simd, map, widen_bf16};

pub type FloatsOf<F> = <<F as Format>::Simd as Simd>::Floats;

pub trait Format: Copy + Sync {
    type Simd: Simd;
    type Element: Element;
    type Step: Copy;

    /// How many lines make a step. They are interleaved.
    const DEPTH: usize;

    fn simd(self) -> Self::Simd;
    fn round(self, lanes: &Lanes) -> Lanes<Self::Element>;
    fn write(self, lines: &[Lanes; LANES], square: &mut Square<Self::Element>);
    fn line(self, square: &Square<Self::Element>, line: usize) -> FloatsOf<Self>;
    fn step(self, square: &Square<Self::Element>, step: usize) -> Self::Step;
    /// Sets the other lines of a step to zero.
    fn only(self, step: Self::Step, line: usize) -> Self::Step;

    /// Encodes a factor for each line, so that each word multiplies one step.
    fn factors(self, factors: FloatsOf<Self>) -> Lanes;
    fn multiply_add(self, sums: FloatsOf<Self>, step: Self::Step, word: f32) -> FloatsOf<Self>;
    /// `e^x` for `x` up to zero, as exactly as a factor holds it.
    fn exp(self, x: FloatsOf<Self>) -> FloatsOf<Self>;

    #[inline(always)]
    fn at(square: &mut Square<Self::Element>, line: usize, lane: usize) -> &mut Self::Element {
        let step = line / Self::DEPTH * LANES;
        &mut square.as_flattened_mut()[(step + lane) * Self::DEPTH + line % Self::DEPTH]
    }
}

/// Numbers that become float32 as they are read.
#[derive(Clone, Copy)]
pub struct Widened<S, E>(pub S, pub PhantomData<E>);

impl<S: Simd, E: Element> Format for Widened<S, E> {
    type Simd = S;
    type Element = E;
    type Step = S::Floats;

    const DEPTH: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn round(self, lanes: &Lanes) -> Lanes<E> {
        E::round(self.0, lanes)
    }

    #[inline(always)]
    fn write(self, lines: &[Lanes; LANES], square: &mut Square<E>) {
        for (rounded, line) in square.iter_mut().zip(lines) {
            *rounded = self.round(line);
        }
    }

    #[inline(always)]
    fn line(self, square: &Square<E>, line: usize) -> S::Floats {
        E::load(self.0, &square[line])
    }

    #[inline(always)]
    fn step(self, square: &Square<E>, step: usize) -> S::Floats {
        self.line(square, step)
    }

    #[inline(always)]
    fn only(self, step: S::Floats, _: usize) -> S::Floats {
        step
    }

    #[inline(always)]
    fn factors(self, factors: S::Floats) -> Lanes {
        factors.lanes()
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Floats, step: S::Floats, word: f32) -> S::Floats {
        step.mul_add(self.0.splat(word), sums)
    }

    #[inline(always)]
    fn exp(self, x: S::Floats) -> S::Floats {
        exp_negative(self.0, [x])[0]
    }
}

/// Pairs of bfloat16, which multiply queries and weights that are rounded likewise.
#[derive(Clone, Copy)]
pub struct Paired<S>(pub S);

type Words = [Lanes<u32>; LANES / 2];

/// Whether a processor that can multiply pairs does. Beside quantized weights, an encoder's keys and
/// values need no more bits than that.
pub fn is_paired(Precision { float, quantization, cache }: Precision, memory: Memory) -> bool {
    let is_rough = quantization.is_some() && memory == Memory::Source;
    cache.is_none() && (float == Float::Bfloat16 || float == Float::Float16 && is_rough)
}

impl<S: DotBf16> Format for Paired<S> {
    type Simd = S;
    type Element = bf16;
    type Step = Lanes<u32>;

    const DEPTH: usize = 2;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn round(self, lanes: &Lanes) -> Lanes<bf16> {
        self.0.round_to_bf16(self.0.load(lanes))
    }

    #[inline(always)]
    fn write(self, lines: &[Lanes; LANES], square: &mut Square<bf16>) {
        let steps: &mut [Lanes<[bf16; 2]>; LANES / 2] = cast_mut(square);
        for (step, [first, second]) in steps.iter_mut().zip(lines.as_chunks().0) {
            *step = self.0.interleave(self.round(first), self.round(second));
        }
    }

    #[inline(always)]
    fn line(self, square: &Square<bf16>, line: usize) -> S::Floats {
        let pairs: Lanes<[bf16; 2]> = cast(self.step(square, line / 2));
        self.0.load(&map(&pairs, |pair| widen_bf16(pair[line % 2])))
    }

    #[inline(always)]
    fn step(self, square: &Square<bf16>, step: usize) -> Lanes<u32> {
        cast_ref::<_, Words>(square)[step]
    }

    #[inline(always)]
    fn only(self, step: Lanes<u32>, line: usize) -> Lanes<u32> {
        map(&step, |word| word & 0xFFFF << (16 * line))
    }

    #[inline(always)]
    fn factors(self, factors: S::Floats) -> Lanes {
        cast([self.0.round_to_bf16(factors), [bf16::ZERO; LANES]])
    }

    #[inline(always)]
    fn multiply_add(self, sums: S::Floats, step: Lanes<u32>, word: f32) -> S::Floats {
        self.0.dot_bf16(sums, self.0.load_words(&step), self.0.splat_word(word.to_bits()))
    }

    #[inline(always)]
    fn exp(self, x: S::Floats) -> S::Floats {
        exp_negative_roughly(self.0, [x])[0]
    }
}

/// Evaluates `$body` with `$format` bound to the [`Format`] of one memory.
macro_rules! with_format {
    ($isa:expr, $precision:expr, $memory:expr, |$format:ident| $body:expr) => {{
        use $crate::cache::{Paired, Widened};
        use $crate::isa::Kind;
        macro_rules! widened {
            ($element:ty) => {
                $crate::isa::with_simd!($isa, |simd| {
                    let $format = Widened(simd, std::marker::PhantomData::<$element>);
                    $body
                })
            };
        }
        let is_paired = $crate::cache::is_paired($precision, $memory);
        match ($isa.0, $precision.cache) {
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512 { bf16: Some(simd), .. }, _) if is_paired => {
                let $format = Paired(simd);
                $body
            }
            (Kind::Emulated(simd), _) if is_paired => {
                let $format = Paired(simd);
                $body
            }
            (_, Some(ir::Fp8::E4m3)) => widened!($crate::simd::E4m3),
            (_, Some(ir::Fp8::E5m2)) => widened!($crate::simd::E5m2),
            (_, None) => $crate::cache::with_element!($precision.float, |E| widened!(E)),
        }
    }};
}
pub(crate) use with_format;
