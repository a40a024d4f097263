//! The formats that weights and the KV cache are stored in, and widened from as they are read.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use ir::Fp8;

use super::{Floats, Lanes, Simd};

pub trait Element: Pod + Send + Sync {
    fn load<S: Simd>(simd: S, lanes: &Lanes<Self>) -> S::Floats;
    fn round<S: Simd>(simd: S, lanes: &Lanes) -> Lanes<Self>;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, lanes: &Lanes) -> S::Floats {
        simd.load(lanes)
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, lanes: &Lanes) -> Lanes {
        *lanes
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, lanes: &Lanes<Self>) -> S::Floats {
        simd.load_bf16(lanes)
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, lanes: &Lanes) -> Lanes<Self> {
        map(lanes, round_to_bf16)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, lanes: &Lanes<Self>) -> S::Floats {
        simd.load_f16(lanes)
    }

    /// Rounds float32 to this format. It saturates, where plain rounding would make an infinity and
    /// then NaN of one large value.
    #[inline(always)]
    fn round<S: Simd>(simd: S, lanes: &Lanes) -> Lanes<Self> {
        let limit = Self::MAX.to_f32_const();
        simd.round_to_f16(simd.splat(limit).min(simd.splat(-limit).max(simd.load(lanes))))
    }
}

impl Element for i8 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, lanes: &Lanes<Self>) -> S::Floats {
        simd.load(&map(lanes, f32::from))
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, lanes: &Lanes) -> Lanes<Self> {
        map(lanes, |value| value.round_ties_even() as Self)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(u8);

impl Element for E4m3 {
    /// In a float16's lower exponent bits, a byte is 256 times too small. Only NaN's bits carry into
    /// the top one when one is added.
    #[inline(always)]
    fn load<S: Simd>(simd: S, lanes: &Lanes<Self>) -> S::Floats {
        let widen = |Self(byte)| {
            let bits = (i16::from(u8::cast_signed(byte)) << 7).cast_unsigned() & 0xBF80;
            f16::from_bits(bits | (bits + 0x80) & 0x4000)
        };
        simd.load_f16(&map(lanes, widen)) * simd.splat(256.0)
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, lanes: &Lanes) -> Lanes<Self> {
        map(lanes, |value| Self(Fp8::E4m3.round(value)))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E5m2(u8);

impl Element for E5m2 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, lanes: &Lanes<Self>) -> S::Floats {
        simd.load_f16(&map(lanes, |Self(byte)| f16::from_bits(u16::from(byte) << 8)))
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, lanes: &Lanes) -> Lanes<Self> {
        map(lanes, |value| Self(Fp8::E5m2.round(value)))
    }
}

/// Like `array::map`, but sure to be inlined.
#[inline(always)]
pub fn map<T: Copy, U: Pod, const N: usize>(values: &[T; N], convert: impl Fn(T) -> U) -> [U; N] {
    let mut converted = [U::zeroed(); N];
    for (converted, &value) in converted.iter_mut().zip(values) {
        *converted = convert(value);
    }
    converted
}

/// `bf16::from_f32` without its branches, so that loops over it vectorize.
#[inline(always)]
pub fn round_to_bf16(value: f32) -> bf16 {
    let bits = if value.is_nan() { f32::NAN.to_bits() } else { value.to_bits() };
    bf16::from_bits(((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) as u16)
}

#[inline(always)]
pub fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}
