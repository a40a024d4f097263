//! Vectors as arrays, for any processor. The compiler vectorizes what it can.
//!
//! Only arithmetic is inlined. With the rest unrolled into each kernel, this one instruction set takes
//! longer to compile than all the others.

use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::{DotBf16, Floats, Lanes, Simd, arithmetic, exchanged, widen_bf16};

/// With `WIDE`, takes the tiles and the sums of AVX-512 with VNNI, so that tests reach them on any
/// machine. Without, it sums as AVX2 does.
#[derive(Clone, Copy, Debug)]
pub struct Plain<const WIDE: bool = false>;

#[derive(Clone, Copy)]
pub struct Vector(Lanes);

impl Vector {
    #[inline(always)]
    fn zip(self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|lane| combine(self.0[lane], other.0[lane])))
    }
}

arithmetic!(Vector, |a, b|
    Add add: a.zip(b, |a, b| a + b),
    Sub sub: a.zip(b, |a, b| a - b),
    Mul mul: a.zip(b, |a, b| a * b),
    Div div: a.zip(b, |a, b| a / b),
);

impl Floats for Vector {
    #[inline(always)]
    fn lanes(self) -> Lanes {
        self.0
    }

    /// Not fused: without the instruction that would be a library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(never)]
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(never)]
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(never)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if self.0[i] < limit.0[i] { then.0[i] } else { otherwise.0[i] }))
    }

    #[inline(never)]
    fn any_above(self, limit: Self) -> bool {
        self.0.iter().zip(limit.0).any(|(&value, limit)| value > limit)
    }

    #[inline(never)]
    fn into_exponent(self) -> Self {
        Self(self.0.map(|value| f32::from_bits(value.to_bits() << 23)))
    }

    #[inline(never)]
    fn exchange<const BIT: usize>(self) -> Self {
        Self(exchanged::<BIT>(self.0))
    }
}

impl<const WIDE: bool> Simd for Plain<WIDE> {
    type Floats = Vector;
    type Integers = Lanes<i32>;

    const REGISTERS: usize = if WIDE { 31 } else { 4 };
    const TILE_ROWS: usize = if WIDE { 12 } else { 3 };
    const SUMS_HALVES: bool = !WIDE;

    /// Inlined, every tile would land in one function, which takes very long to optimize.
    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        Vector([value; _])
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Vector {
        Vector(*lanes)
    }

    #[inline(never)]
    fn load_bf16(self, lanes: &Lanes<bf16>) -> Vector {
        Vector(lanes.map(widen_bf16))
    }

    #[inline(never)]
    fn load_f16(self, lanes: &Lanes<f16>) -> Vector {
        Vector(lanes.map(f16::to_f32))
    }

    #[inline(never)]
    fn round_to_f16(self, values: Vector) -> Lanes<f16> {
        values.0.map(f16::from_f32)
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Lanes<i32> {
        [word.cast_signed(); _]
    }

    #[inline(always)]
    fn load_words(self, lanes: &Lanes<u32>) -> Lanes<i32> {
        cast(*lanes)
    }

    #[inline(never)]
    fn load_nibbles(self, lanes: &Lanes<u32>, high: bool) -> Lanes<i32> {
        lanes.map(|word| (word >> (4 * u32::from(high)) & 0x0F0F_0F0F).cast_signed())
    }

    #[inline(never)]
    fn dot_bytes(self, sums: Lanes<i32>, unsigned: Lanes<i32>, signed: Lanes<i32>) -> Lanes<i32> {
        from_fn(|lane| {
            let (a, b): ([u8; 4], [i8; 4]) = (cast(unsigned[lane]), cast(signed[lane]));
            let product = |at: usize| i16::from(a[at]) * i16::from(b[at]);
            if WIDE {
                return sums[lane] + (0..4).map(|at| i32::from(product(at))).sum::<i32>();
            }
            let halves: [i16; 2] = cast(sums[lane]);
            let pair = |half: usize| product(2 * half).saturating_add(product(2 * half + 1));
            cast([0, 1].map(|half| halves[half].wrapping_add(pair(half))))
        })
    }

    #[inline(never)]
    fn to_floats(self, sums: Lanes<i32>) -> Vector {
        let halves = |sum| cast::<i32, [i16; 2]>(sum).into_iter().map(f32::from).sum();
        Vector(sums.map(|sum| if WIDE { sum as f32 } else { halves(sum) }))
    }
}

impl DotBf16 for Plain<true> {
    #[inline(never)]
    fn dot_bf16(self, sums: Vector, a: Lanes<i32>, b: Lanes<i32>) -> Vector {
        Vector(from_fn(|lane| {
            let [a, b] = [a[lane], b[lane]].map(|word| cast::<_, [bf16; 2]>(word).map(widen_bf16));
            sums.0[lane] + a[1] * b[1] + a[0] * b[0]
        }))
    }

    #[inline(never)]
    fn round_to_bf16(self, values: Vector) -> Lanes<bf16> {
        values.0.map(bf16::from_f32)
    }

    #[inline(never)]
    fn interleave(self, first: Lanes<bf16>, second: Lanes<bf16>) -> Lanes<[bf16; 2]> {
        from_fn(|lane| [first[lane], second[lane]])
    }
}
