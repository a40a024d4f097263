//! AVX2 with FMA and F16C: a vector is two registers.
#![expect(clippy::undocumented_unsafe_blocks, reason = "the parent module states the contract")]

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Floats, Lanes, Simd, arithmetic};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct Vector([__m256; 2]);

/// Evaluates `$body` for each half, with each of the pairs named bound to that half.
macro_rules! halves {
    ($($name:ident = $pair:expr),* => $body:expr) => {{
        let (low, high) = (($($pair[0],)*), ($($pair[1],)*));
        unsafe { [{ let ($($name,)*) = low; $body }, { let ($($name,)*) = high; $body }] }
    }};
}

arithmetic!(Vector, |a, b|
    Add add: Self(halves!(a = a.0, b = b.0 => _mm256_add_ps(a, b))),
    Sub sub: Self(halves!(a = a.0, b = b.0 => _mm256_sub_ps(a, b))),
    Mul mul: Self(halves!(a = a.0, b = b.0 => _mm256_mul_ps(a, b))),
    Div div: Self(halves!(a = a.0, b = b.0 => _mm256_div_ps(a, b))),
);

impl Floats for Vector {
    #[inline(always)]
    fn lanes(self) -> Lanes {
        cast(self.0)
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(halves!(a = self.0, b = factor.0, c = addend.0 => _mm256_fmadd_ps(a, b, c)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(halves!(a = self.0, b = other.0 => _mm256_max_ps(a, b)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(halves!(a = self.0, b = other.0 => _mm256_min_ps(a, b)))
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        let below = halves!(a = self.0, b = limit.0 => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        Self(halves!(no = otherwise.0, yes = then.0, is = below => _mm256_blendv_ps(no, yes, is)))
    }

    #[inline(always)]
    fn any_above(self, limit: Self) -> bool {
        let [low, high] = halves!(a = self.0, b = limit.0 => _mm256_cmp_ps::<_CMP_GT_OQ>(a, b));
        unsafe { _mm256_movemask_ps(_mm256_or_ps(low, high)) != 0 }
    }

    #[inline(always)]
    fn into_exponent(self) -> Self {
        Self(halves!(a = self.0 => cast(_mm256_slli_epi32::<23>(cast(a)))))
    }

    #[inline(always)]
    fn exchange<const BIT: usize>(self) -> Self {
        Self(match BIT {
            1 => halves!(a = self.0 => _mm256_permute_ps::<0b1011_0001>(a)),
            2 => halves!(a = self.0 => _mm256_permute_ps::<0b0100_1110>(a)),
            4 => halves!(a = self.0 => _mm256_permute2f128_ps::<1>(a, a)),
            _ => [self.0[1], self.0[0]],
        })
    }
}

impl Simd for Avx2 {
    type Floats = Vector;
    type Integers = [__m256i; 2];

    const REGISTERS: usize = 7;
    const TILE_ROWS: usize = 6;
    const SUMS_HALVES: bool = true;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        Vector([unsafe { _mm256_set1_ps(value) }; 2])
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Vector {
        Vector(cast(*lanes))
    }

    #[inline(always)]
    fn load_bf16(self, lanes: &Lanes<bf16>) -> Vector {
        let narrow: [__m128i; 2] = cast(*lanes);
        Vector(halves!(a = narrow => cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(a)))))
    }

    #[inline(always)]
    fn load_f16(self, lanes: &Lanes<f16>) -> Vector {
        let narrow: [__m128i; 2] = cast(*lanes);
        Vector(halves!(a = narrow => _mm256_cvtph_ps(a)))
    }

    #[inline(always)]
    fn round_to_f16(self, values: Vector) -> Lanes<f16> {
        cast(halves!(a = values.0 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)))
    }

    #[inline(always)]
    fn look_up(self, table: &Lanes, words: &Lanes<u32>, shift: u32) -> Vector {
        let [low, high] = self.load(table).0;
        let words: [__m256i; 2] = cast(*words);
        let indices = halves!(a = words, by = self.splat_word(shift) => _mm256_srlv_epi32(a, by));
        Vector(halves!(at = indices => _mm256_blendv_ps(
            _mm256_permutevar8x32_ps(low, at),
            _mm256_permutevar8x32_ps(high, at),
            cast(_mm256_slli_epi32::<28>(at)),
        )))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> [__m256i; 2] {
        [unsafe { _mm256_set1_epi32(word.cast_signed()) }; 2]
    }

    #[inline(always)]
    fn load_words(self, lanes: &Lanes<u32>) -> [__m256i; 2] {
        cast(*lanes)
    }

    #[inline(always)]
    fn load_nibbles(self, lanes: &Lanes<u32>, high: bool) -> [__m256i; 2] {
        let bytes: [__m256i; 2] = cast(*lanes);
        let bytes = if high { halves!(a = bytes => _mm256_srli_epi32::<4>(a)) } else { bytes };
        halves!(a = bytes => _mm256_and_si256(a, _mm256_set1_epi8(15)))
    }

    #[inline(always)]
    fn dot_bytes(self, sums: [__m256i; 2], a: [__m256i; 2], b: [__m256i; 2]) -> [__m256i; 2] {
        halves!(sums = sums, a = a, b = b => _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b)))
    }

    #[inline(always)]
    fn to_floats(self, sums: [__m256i; 2]) -> Vector {
        Vector(halves!(a = sums => _mm256_cvtepi32_ps(_mm256_madd_epi16(a, _mm256_set1_epi16(1)))))
    }
}
