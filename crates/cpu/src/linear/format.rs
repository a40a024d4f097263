//! How a matrix lies in memory.
//!
//! Sixteen output channels make a *panel*, with a channel in each lane. A panel is a list of
//! *steps*, each holding the next one, two or four inputs of every lane: what one instruction
//! multiplies. Two panels and their channels' scales make a *strip*, the unit of work. In a gated
//! matrix, a strip's first panel is the gate and its second the matching up projection.

use std::ops::Range;

use ir::{Float, Matrix, Precision, Quantization};

use crate::isa::{Isa, Kind};
use crate::simd::{LANES, Lanes};
use crate::sizes::padded;

pub const PANELS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One input to a step, widened to float32 as it is read.
    Widened(Float),
    Bf16Pairs,
    Int8Pairs,
    /// Stored plus 128, since the instruction takes one unsigned operand.
    Int8Quads,
}

impl Format {
    pub fn new(precision: Precision, isa: Isa) -> Self {
        let (dot_quads, dot_bf16) = match isa.0 {
            #[cfg(test)]
            Kind::Emulated(_) => (true, true),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 { vnni, bf16, .. } => (vnni.is_some(), bf16.is_some()),
            _ => (false, false),
        };
        match (precision.quantization, precision.float) {
            (Some(Quantization::Int8), _) if dot_quads => Self::Int8Quads,
            (Some(Quantization::Int8), _) => Self::Int8Pairs,
            (None, Float::Bfloat16) if dot_bf16 => Self::Bf16Pairs,
            (None, float) => Self::Widened(float),
        }
    }

    /// Inputs to a step.
    pub const fn depth(self) -> usize {
        match self {
            Self::Widened(_) => 1,
            Self::Bf16Pairs | Self::Int8Pairs => 2,
            Self::Int8Quads => 4,
        }
    }

    pub const fn weight_bytes(self) -> usize {
        match self {
            Self::Widened(float) => float.bytes(),
            Self::Bf16Pairs => 2,
            Self::Int8Pairs | Self::Int8Quads => 1,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub format: Format,
    pub inputs: usize,
    /// The width of a result: for a gated matrix, half its channels.
    pub width: usize,
    pub gated: bool,
}

impl Geometry {
    pub fn new(format: Format, matrix: &Matrix) -> Self {
        let width = if matrix.gated { matrix.outputs() / 2 } else { matrix.outputs() };
        Self { format, inputs: matrix.inputs(), width, gated: matrix.gated }
    }

    /// Columns of the result that one strip makes.
    pub fn strip_width(&self) -> usize {
        if self.gated { LANES } else { PANELS * LANES }
    }

    pub fn strips(&self) -> usize {
        self.width.div_ceil(self.strip_width())
    }

    pub fn panel_bytes(&self) -> usize {
        padded(self.inputs) * LANES * self.format.weight_bytes()
    }

    pub fn strip_bytes(&self) -> usize {
        PANELS * (self.panel_bytes() + size_of::<Lanes>())
    }

    pub fn bytes(&self) -> usize {
        self.strips() * self.strip_bytes()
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
    #[inline(always)]
    pub fn strip(&self, index: usize) -> Strip<'a> {
        let (strip, panel) = (self.geometry.strip_bytes(), self.geometry.panel_bytes());
        let (panels, scales) = self.bytes[index * strip..][..strip].split_at(PANELS * panel);
        Strip { panels: panels.split_at(panel).into(), scales: bytemuck::from_bytes(scales) }
    }
}
