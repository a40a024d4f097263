//! How weights and the KV cache are stored. Everything else is always float32.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Format, Matrix};

/// A floating-point storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Float {
    Float32,
    Bfloat16,
    Float16,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Bfloat16 | Self::Float16 => 2,
        }
    }
}

/// An integer format that matrices are rounded to while they load. The finest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// One scale per output channel.
    Int8,
    /// A scale for each group of a channel's inputs.
    Int4,
}

/// An 8-bit float (Micikevicius et al., 2022).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fp8 {
    /// Up to 448, with no infinity.
    #[serde(rename = "fp8_e4m3")]
    E4m3,
    /// The upper half of a float16.
    #[serde(rename = "fp8_e5m2")]
    E5m2,
}

impl Fp8 {
    /// The bits of the mantissa, the exponent's bias, and the largest finite value.
    #[inline(always)]
    const fn shape(self) -> (u32, u32, f32) {
        match self {
            Self::E4m3 => (3, 7, 448.0),
            Self::E5m2 => (2, 15, 57_344.0),
        }
    }

    /// Rounds to the nearest, with ties to even. It saturates, and NaN stays NaN.
    #[inline(always)]
    pub fn round(self, value: f32) -> u8 {
        let (mantissa, bias, largest) = self.shape();
        let dropped = 23 - mantissa;
        let bits = value.abs().to_bits().min(largest.to_bits());
        let normal = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        // Beside this number, float32 has the steps that a subnormal has.
        let rounder = (128 - bias + dropped) << 23;
        let size = match bits < (128 - bias) << 23 {
            true => (f32::from_bits(bits) + f32::from_bits(rounder)).to_bits() - rounder,
            false => normal.wrapping_sub((127 - bias) << mantissa),
        };
        if value.is_nan() { 0x7f } else { (value.to_bits() >> 31 << 7 | size) as u8 }
    }

    pub fn widen(self, byte: u8) -> f32 {
        let (mantissa, bias, largest) = self.shape();
        let moved = f32::from_bits(u32::from(byte & 0x7f) << (23 - mantissa));
        let size = moved * f32::from_bits((254 - bias) << 23);
        if size > largest {
            f32::NAN
        } else if byte < 0x80 {
            size
        } else {
            -size
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Precision {
    /// The dtype of matrices and of the KV cache, unless they are quantized.
    pub float: Float,
    pub quantization: Option<Quantization>,
    /// Set if the KV cache has 8 bits.
    pub cache: Option<Fp8>,
}

impl Precision {
    pub const fn new(float: Float, quantization: Option<Quantization>) -> Self {
        Self { float, quantization, cache: None }
    }

    /// How a device holds a matrix. A quantized checkpoint keeps its own levels, unless float32 or
    /// fewer bits are asked for.
    pub fn format_of(self, matrix: &Matrix) -> Format {
        let asked = self.quantization.min(matrix.coarsest).map(|quantization| match quantization {
            Quantization::Int8 => Format::Int8,
            Quantization::Int4 => Format::Int4 { has_zeros: false },
        });
        match (matrix.quantized.and_then(|it| it.format), asked) {
            (Some(own), None) if self.float != Float::Float32 => own,
            (Some(own), Some(asked)) if own.bits() <= asked.bits() => own,
            (_, asked) => asked.unwrap_or(Format::Float(self.float)),
        }
    }

    /// Whether a device holds a matrix's inputs in the [order](Matrix::order) of their groups.
    pub fn reorders(self, matrix: &Matrix) -> bool {
        matrix.quantized.is_some_and(|it| it.is_reordered) && matrix.keeps(self.format_of(matrix))
    }

    /// The bytes of one number in the KV cache.
    pub const fn cache_bytes(self) -> usize {
        if self.cache.is_some() { 1 } else { self.float.bytes() }
    }
}

impl fmt::Display for Fp8 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::E4m3 => "fp8_e4m3",
            Self::E5m2 => "fp8_e5m2",
        })
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Float32 => "float32",
            Self::Bfloat16 => "bfloat16",
            Self::Float16 => "float16",
        })
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { float, quantization, cache } = self;
        match (quantization, cache) {
            (None, None) => write!(f, "{float}"),
            (None, Some(cache)) => write!(f, "{float} weights, {cache} cache"),
            (Some(quantization), None) => write!(f, "{quantization} weights, {float} cache"),
            (Some(quantization), Some(cache)) => write!(f, "{quantization} weights, {cache} cache"),
        }
    }
}
