//! NEON with dot products, as on Graviton 2 and later: a vector is four registers.
#![expect(clippy::undocumented_unsafe_blocks, reason = "the parent module states the contract")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Floats, Lanes, Simd, arithmetic, exchanged};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct Vector([float32x4_t; 4]);

type Integers = [int32x4_t; 4];

/// Evaluates `$body` for each quarter, with each of the arrays named bound to that quarter.
macro_rules! quarters {
    ($($name:ident = $array:expr),* => $body:expr) => {
        from_fn::<_, 4, _>(|index| {
            let ($($name,)*) = ($($array[index],)*);
            unsafe { $body }
        })
    };
}

/// An instruction with one operand and no stable intrinsic.
macro_rules! convert {
    ($instruction:literal, $from:expr => $to:ty) => {{
        let to: $to;
        asm!($instruction, out(vreg) to, in(vreg) $from, options(pure, nomem, nostack));
        to
    }};
}

arithmetic!(Vector, |a, b|
    Add add: Self(quarters!(a = a.0, b = b.0 => vaddq_f32(a, b))),
    Sub sub: Self(quarters!(a = a.0, b = b.0 => vsubq_f32(a, b))),
    Mul mul: Self(quarters!(a = a.0, b = b.0 => vmulq_f32(a, b))),
    Div div: Self(quarters!(a = a.0, b = b.0 => vdivq_f32(a, b))),
);

impl Floats for Vector {
    #[inline(always)]
    fn lanes(self) -> Lanes {
        cast(self.0)
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(quarters!(a = self.0, b = factor.0, c = addend.0 => vfmaq_f32(c, a, b)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_below(self, self, other)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.if_below(other, self, other)
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        let below = quarters!(a = self.0, b = limit.0 => vcltq_f32(a, b));
        Self(quarters!(is = below, yes = then.0, no = otherwise.0 => vbslq_f32(is, yes, no)))
    }

    #[inline(always)]
    fn any_above(self, limit: Self) -> bool {
        let [a, b, c, d] = quarters!(a = self.0, b = limit.0 => vcgtq_f32(a, b));
        unsafe { vmaxvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) != 0 }
    }

    #[inline(always)]
    fn into_exponent(self) -> Self {
        Self(quarters!(a = self.0 => cast(vshlq_n_u32::<23>(cast(a)))))
    }

    #[inline(always)]
    fn exchange<const BIT: usize>(self) -> Self {
        Self(cast(exchanged::<BIT>(self.lanes())))
    }
}

impl Simd for Neon {
    type Floats = Vector;
    type Integers = Integers;

    const REGISTERS: usize = 7;
    const TILE_ROWS: usize = 6;
    const OFFSET: u8 = 0;
    const SUMS_HALVES: bool = false;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        Vector([unsafe { vdupq_n_f32(value) }; 4])
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Vector {
        Vector(cast(*lanes))
    }

    #[inline(always)]
    fn load_bf16(self, lanes: &Lanes<bf16>) -> Vector {
        let narrow: [uint16x4_t; 4] = cast(*lanes);
        Vector(quarters!(a = narrow => cast(vshll_n_u16::<16>(a))))
    }

    #[inline(always)]
    fn load_f16(self, lanes: &Lanes<f16>) -> Vector {
        let narrow: [uint16x4_t; 4] = cast(*lanes);
        Vector(quarters!(a = narrow => convert!("fcvtl {:v}.4s, {:v}.4h", a => float32x4_t)))
    }

    #[inline(always)]
    fn round_to_f16(self, values: Vector) -> Lanes<f16> {
        cast(quarters!(a = values.0 => convert!("fcvtn {:v}.4h, {:v}.4s", a => uint16x4_t)))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Integers {
        [unsafe { vdupq_n_s32(word.cast_signed()) }; 4]
    }

    #[inline(always)]
    fn load_words(self, lanes: &Lanes<u32>) -> Integers {
        cast(*lanes)
    }

    #[inline(always)]
    fn load_nibbles(self, lanes: &Lanes<u32>, high: bool) -> Integers {
        let bytes: [uint8x16_t; 4] = cast(*lanes);
        quarters!(a = bytes => cast(if high { vshrq_n_u8::<4>(a) } else { vandq_u8(a, vdupq_n_u8(15)) }))
    }

    #[inline(always)]
    fn to_floats(self, sums: Integers) -> Vector {
        Vector(quarters!(a = sums => vcvtq_f32_s32(a)))
    }

    #[inline(always)]
    fn dot_bytes(self, sums: Integers, stored: Integers, signed: Integers) -> Integers {
        quarters!(sums = sums, a = stored, b = signed => {
            let mut sums = sums;
            asm!(
                ".arch_extension dotprod",
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack),
            );
            sums
        })
    }
}
