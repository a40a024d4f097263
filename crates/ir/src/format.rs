//! The formats that a device may hold a matrix in. Every back end has them all.

use std::{array, fmt};

use crate::{Float, Fp8};

/// The inputs of one channel that share a scale. A coarser format repeats it.
pub const GROUP: usize = 32;

/// In all but a float format, each weight is a *level* of 4 or 8 bits, times a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Float(Float),
    /// Signed bytes, with one scale for each channel.
    Int8,
    /// From 0 to 15 less a zero point, with a scale for every 64 inputs. The zero point is 8, or else
    /// each scale has its own.
    Int4 {
        has_zeros: bool,
    },
    /// With a scale for every [`GROUP`] inputs.
    Grouped(Code),
}

/// What the levels of a [`Format::Grouped`] stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Int8,
    Fp8,
    Table(Table),
}

/// Sixteen values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// From -8 to 7.
    Int4,
    /// The quantiles of a normal distribution (Dettmers et al., 2023).
    Nf4,
    /// bitsandbytes' own 4-bit float.
    Fp4,
    /// The 4-bit float of MXFP4.
    E2m1,
}

/// How a checkpoint has a matrix that is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantized {
    /// The format that holds its levels as they are. With none, it is decoded to floats.
    pub format: Option<Format>,
    /// GPTQ's act-order: the inputs that share a scale are scattered.
    pub is_reordered: bool,
}

impl Format {
    pub const fn bits(self) -> usize {
        match self {
            Self::Float(float) => 8 * float.bytes(),
            Self::Int8 | Self::Grouped(Code::Int8 | Code::Fp8) => 8,
            Self::Int4 { has_zeros: _ } | Self::Grouped(Code::Table(_)) => 4,
        }
    }

    /// A matrix can be cut between its inputs only at a multiple of this.
    pub const fn grain(self) -> usize {
        match self {
            Self::Float(_) | Self::Int8 => 1,
            Self::Int4 { has_zeros: _ } => 2 * GROUP,
            Self::Grouped(_) => GROUP,
        }
    }
}

impl Code {
    pub fn value(self, level: u8) -> f32 {
        match self {
            Self::Int8 => level.cast_signed().into(),
            Self::Fp8 => Fp8::E4m3.widen(level),
            Self::Table(table) => table.values()[usize::from(level % 16)],
        }
    }
}

impl Table {
    pub fn values(self) -> [f32; 16] {
        let signed =
            |sizes: [f32; 8]| array::from_fn(|at| if at < 8 { sizes[at] } else { -sizes[at - 8] });
        match self {
            Self::Int4 => array::from_fn(|level| level as f32 - 8.0),
            Self::Nf4 => [
                -1.0,
                -0.696_192_8,
                -0.525_073_05,
                -0.394_917_5,
                -0.284_441_38,
                -0.184_773_43,
                -0.091_050_036,
                0.0,
                0.079_580_3,
                0.160_930_2,
                0.246_112_3,
                0.337_915_24,
                0.440_709_83,
                0.562_617,
                0.722_956_84,
                1.0,
            ],
            Self::Fp4 => signed([0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0].map(|it| it / 12.0)),
            Self::E2m1 => signed([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Float(float) => return float.fmt(f),
            Self::Int8 => "int8",
            Self::Int4 { has_zeros: false } => "int4",
            Self::Int4 { has_zeros: true } => "int4-zeros",
            Self::Grouped(Code::Int8) => "int8-groups",
            Self::Grouped(Code::Fp8) => "fp8",
            Self::Grouped(Code::Table(Table::Int4)) => "int4-groups",
            Self::Grouped(Code::Table(Table::Nf4)) => "nf4",
            Self::Grouped(Code::Table(Table::Fp4)) => "fp4",
            Self::Grouped(Code::Table(Table::E2m1)) => "mxfp4",
        })
    }
}
