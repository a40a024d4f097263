//! AVX-512: a vector is one register. Each `transmute` is between plain data of one size.
#![expect(clippy::undocumented_unsafe_blocks, reason = "the parent module states the contract")]

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Add;

use bytemuck::cast;
use half::{bf16, f16};

use super::{DotBf16, Floats, LANES, Lanes, Simd, arithmetic};

/// Skylake's subset, or with `DOTS` also the dot products of later processors.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const DOTS: u8 = 0>(());

/// Cascade Lake and later.
pub const VNNI: u8 = 1;
/// Sapphire Rapids, Zen 4 and later. Includes [`VNNI`].
pub const BF16: u8 = 2;

impl<const DOTS: u8> Avx512<DOTS> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (DOTS < VNNI || is_x86_feature_detected!("avx512vnni"))
            && (DOTS < BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct Vector(__m512);

arithmetic!(Vector, |a, b|
    Add add: Self(unsafe { _mm512_add_ps(a.0, b.0) }),
    Sub sub: Self(unsafe { _mm512_sub_ps(a.0, b.0) }),
    Mul mul: Self(unsafe { _mm512_mul_ps(a.0, b.0) }),
    Div div: Self(unsafe { _mm512_div_ps(a.0, b.0) }),
);

impl Floats for Vector {
    #[inline(always)]
    fn lanes(self) -> Lanes {
        unsafe { transmute::<__m512, Lanes>(self.0) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm512_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(unsafe { _mm512_min_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        let below = unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0) };
        Self(unsafe { _mm512_mask_blend_ps(below, otherwise.0, then.0) })
    }

    #[inline(always)]
    fn any_above(self, limit: Self) -> bool {
        unsafe { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, limit.0) != 0 }
    }

    #[inline(always)]
    fn into_exponent(self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn low_bytes(self) -> Lanes<u8> {
        cast(unsafe { _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0)) })
    }

    #[inline(always)]
    fn exchange<const BIT: usize>(self) -> Self {
        Self(match BIT {
            1 => unsafe { _mm512_permute_ps::<0b1011_0001>(self.0) },
            2 => unsafe { _mm512_permute_ps::<0b0100_1110>(self.0) },
            4 => unsafe { _mm512_shuffle_f32x4::<0b1011_0001>(self.0, self.0) },
            _ => unsafe { _mm512_shuffle_f32x4::<0b0100_1110>(self.0, self.0) },
        })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.fold(Self::add)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.fold(Self::max)
    }
}

impl Vector {
    /// Reduces the lanes with shuffles. Left to itself, the compiler would extract them one by one.
    #[inline(always)]
    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        let x = combine(self, self.exchange::<8>());
        let x = combine(x, x.exchange::<4>());
        let x = combine(x, x.exchange::<2>());
        let x = combine(x, x.exchange::<1>());
        unsafe { _mm512_cvtss_f32(x.0) }
    }
}

impl<const DOTS: u8> Simd for Avx512<DOTS> {
    type Floats = Vector;
    type Integers = __m512i;

    const REGISTERS: usize = 31;
    const TILE_ROWS: usize = 12;
    const SUMS_HALVES: bool = DOTS < VNNI;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        macro_rules! enable {
            ($features:literal) => {{
                #[target_feature(enable = $features)]
                #[inline(never)]
                fn enabled<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                unsafe { enabled(work) }
            }};
        }
        if const { DOTS == BF16 } {
            enable!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
        } else if const { DOTS == VNNI } {
            enable!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
        } else {
            enable!("avx512f,avx512bw,avx512dq,avx512vl")
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        Vector(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Vector {
        Vector(unsafe { transmute::<Lanes, __m512>(*lanes) })
    }

    #[inline(always)]
    fn load_bf16(self, lanes: &Lanes<bf16>) -> Vector {
        let words = unsafe { _mm512_cvtepu16_epi32(cast(*lanes)) };
        Vector(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)) })
    }

    #[inline(always)]
    fn load_f16(self, lanes: &Lanes<f16>) -> Vector {
        Vector(unsafe { _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(cast(*lanes)) })
    }

    #[inline(always)]
    fn round_to_f16(self, values: Vector) -> Lanes<f16> {
        cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.0) })
    }

    /// Four perfect shuffles, each of which interleaves the first eight rows with the last.
    #[inline(always)]
    fn transpose(self, rows: &[Lanes; LANES]) -> [Lanes; LANES] {
        const LOW: Lanes<u32> = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
        const HIGH: Lanes<u32> = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];
        let [low, high] = unsafe { transmute::<[Lanes<u32>; 2], [__m512i; 2]>([LOW, HIGH]) };
        let mut rows = unsafe { transmute::<[Lanes; LANES], [__m512; LANES]>(*rows) };
        for _ in 0..LANES.ilog2() {
            let before = rows;
            for index in 0..LANES / 2 {
                let first = before[index];
                let second = before[index + LANES / 2];
                rows[2 * index] = unsafe { _mm512_permutex2var_ps(first, low, second) };
                rows[2 * index + 1] = unsafe { _mm512_permutex2var_ps(first, high, second) };
            }
        }
        unsafe { transmute::<[__m512; LANES], [Lanes; LANES]>(rows) }
    }

    #[inline(always)]
    fn look_up(self, table: &Lanes, words: &Lanes<u32>, shift: u32) -> Vector {
        let words = unsafe { transmute::<Lanes<u32>, __m512i>(*words) };
        let indices = unsafe { _mm512_srlv_epi32(words, self.splat_word(shift)) };
        Vector(unsafe { _mm512_permutexvar_ps(indices, self.load(table).0) })
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> __m512i {
        unsafe { _mm512_set1_epi32(word.cast_signed()) }
    }

    #[inline(always)]
    fn load_words(self, lanes: &Lanes<u32>) -> __m512i {
        unsafe { transmute::<Lanes<u32>, __m512i>(*lanes) }
    }

    #[inline(always)]
    fn load_nibbles(self, lanes: &Lanes<u32>, high: bool) -> __m512i {
        let bytes = self.load_words(lanes);
        let bytes = if high { unsafe { _mm512_srli_epi32::<4>(bytes) } } else { bytes };
        unsafe { _mm512_and_si512(bytes, _mm512_set1_epi8(15)) }
    }

    #[inline(always)]
    fn dot_bytes(self, sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
        if const { Self::SUMS_HALVES } {
            unsafe { _mm512_add_epi16(sums, _mm512_maddubs_epi16(unsigned, signed)) }
        } else {
            unsafe { _mm512_dpbusd_epi32(sums, unsigned, signed) }
        }
    }

    #[inline(always)]
    fn to_floats(self, mut sums: __m512i) -> Vector {
        if const { Self::SUMS_HALVES } {
            sums = unsafe { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) };
        }
        Vector(unsafe { _mm512_cvtepi32_ps(sums) })
    }
}

impl DotBf16 for Avx512<BF16> {
    #[inline(always)]
    fn dot_bf16(self, sums: Vector, a: __m512i, b: __m512i) -> Vector {
        let (a, b) =
            unsafe { (transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b)) };
        Vector(unsafe { _mm512_dpbf16_ps(sums.0, a, b) })
    }

    #[inline(always)]
    fn round_to_bf16(self, values: Vector) -> Lanes<bf16> {
        unsafe { transmute::<__m256bh, Lanes<bf16>>(_mm512_cvtneps_pbh(values.0)) }
    }

    #[inline(always)]
    fn interleave(self, first: Lanes<bf16>, second: Lanes<bf16>) -> Lanes<[bf16; 2]> {
        let words = unsafe {
            let second = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(second)));
            _mm512_or_si512(_mm512_cvtepu16_epi32(cast(first)), second)
        };
        unsafe { transmute::<__m512i, Lanes<[bf16; 2]>>(words) }
    }
}
