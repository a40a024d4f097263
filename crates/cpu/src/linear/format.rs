//! How a matrix lies in memory.
//!
//! Sixteen output channels make a *panel*, with a channel in each lane. A panel is a list of
//! *steps*, each holding the next one, two or four inputs of every lane: what one instruction
//! multiplies. Two panels and their channels' scales make a *strip*, the unit of work. In a gated
//! matrix, a strip's first panel is the gate and its second the matching up projection.
//!
//! If the inputs are reordered, their order follows the strips. Experts lie one after another.

use std::ops::Range;

use ir::{Code, Float, GROUP, Matrix, Precision};

use super::groups::{Bytes, Group, Int4Group, Nibbles};
use super::prefetch::PrefetchTarget;
use crate::isa::{Isa, with_simd};
use crate::simd::{LANES, Lanes, Simd};
use crate::sizes::{GRAIN, padded};

pub const PANELS: usize = 2;

/// How an [`ir::Format`] is laid out for one instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Float32,
    Float16,
    Bf16Pairs,
    /// `is_fine` gives inputs twice the scales where sums have [halves](Simd::SUMS_HALVES). It is
    /// for a checkpoint's own levels, where the rounding of inputs is the only error that we add.
    Int8Quads {
        offset: u8,
        is_fine: bool,
    },
    Int4Groups,
    Grouped(Code),
}

impl Packing {
    fn new(format: ir::Format, isa: Isa, is_fine: bool) -> Self {
        fn offset_of<S: Simd>(_: S) -> u8 {
            S::OFFSET
        }
        match format {
            ir::Format::Float(Float::Float32) => Self::Float32,
            ir::Format::Float(Float::Float16) => Self::Float16,
            ir::Format::Float(Float::Bfloat16) => Self::Bf16Pairs,
            ir::Format::Int8 => {
                Self::Int8Quads { offset: with_simd!(isa, |simd| offset_of(simd)), is_fine }
            }
            ir::Format::Int4 { has_zeros: _ } => Self::Int4Groups,
            ir::Format::Grouped(code) => Self::Grouped(code),
        }
    }

    /// The bytes for [`GRAIN`] inputs of a panel.
    pub const fn grain_bytes(self) -> usize {
        match self {
            Self::Float32 => GRAIN * LANES * 4,
            Self::Float16 | Self::Bf16Pairs => GRAIN * LANES * 2,
            Self::Int8Quads { .. } => GRAIN * LANES,
            Self::Int4Groups => size_of::<Int4Group>(),
            Self::Grouped(Code::Int8 | Code::Fp8) => GRAIN / GROUP * size_of::<Group<Bytes<u8>>>(),
            Self::Grouped(Code::Table(_)) => GRAIN / GROUP * size_of::<Group<Nibbles>>(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub format: ir::Format,
    pub packing: Packing,
    pub is_reordered: bool,
    pub inputs: usize,
    /// The width of a result: for a gated matrix, half its channels.
    pub width: usize,
    pub gated: bool,
}

impl Geometry {
    pub fn new(precision: Precision, isa: Isa, matrix: &Matrix) -> Self {
        let format = precision.format_of(matrix);
        Self {
            format,
            packing: Packing::new(format, isa, matrix.keeps(format)),
            is_reordered: precision.reorders(matrix),
            inputs: matrix.inputs(),
            width: matrix.width(),
            gated: matrix.gated,
        }
    }

    /// Columns of the result that one strip makes.
    pub fn strip_width(&self) -> usize {
        if self.gated { LANES } else { PANELS * LANES }
    }

    pub fn strips(&self) -> usize {
        self.width.div_ceil(self.strip_width())
    }

    pub fn panel_bytes(&self) -> usize {
        self.inputs.div_ceil(GRAIN) * self.packing.grain_bytes()
    }

    pub fn strip_bytes(&self) -> usize {
        PANELS * (self.panel_bytes() + size_of::<Lanes>())
    }

    pub fn order_bytes(&self) -> usize {
        usize::from(self.is_reordered) * padded(self.inputs) * size_of::<u32>()
    }

    /// The bytes of one expert.
    pub fn bytes(&self) -> usize {
        self.strips() * self.strip_bytes() + self.order_bytes()
    }

    /// The matrix's channels in one panel. Lanes beyond them hold zeros.
    pub fn channels(&self, strip: usize, panel: usize) -> Range<usize> {
        let (section, first) = if self.gated {
            (panel * self.width, strip * LANES)
        } else {
            (0, (strip * PANELS + panel) * LANES)
        };
        section + first.min(self.width)..section + (first + LANES).min(self.width)
    }
}

/// A packed matrix.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub geometry: Geometry,
    pub bytes: &'a [u8],
}

pub struct Strip<'a> {
    pub panels: [&'a [u8]; PANELS],
    pub scales: &'a [Lanes; PANELS],
}

impl<'a> Packed<'a> {
    pub fn expert(self, index: usize) -> Self {
        Self { bytes: &self.bytes[index * self.geometry.bytes()..], ..self }
    }

    /// For each step's every input, the column that it is. Empty if they are in the usual order.
    pub fn order(&self) -> &'a [u32] {
        let end = self.geometry.bytes();
        bytemuck::cast_slice(&self.bytes[end - self.geometry.order_bytes()..end])
    }

    pub fn prefetch_target(&self) -> PrefetchTarget {
        PrefetchTarget { address: self.bytes.as_ptr().addr(), geometry: self.geometry }
    }

    #[inline(always)]
    pub fn strip(&self, index: usize) -> Strip<'a> {
        let strip = self.geometry.strip_bytes();
        let panel = self.geometry.panel_bytes();
        let (panels, scales) = self.bytes[index * strip..][..strip].split_at(PANELS * panel);
        Strip { panels: panels.split_at(panel).into(), scales: bytemuck::from_bytes(scales) }
    }
}
