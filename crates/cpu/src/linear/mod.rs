//! Matrix products on packed weights.

mod bytes;
mod epilogue;
pub mod format;
mod groups;
pub mod pack;
pub mod prefetch;
mod product;
mod tile;
pub mod unpack;
mod work;

use std::marker::PhantomData;

use half::f16;
use ir::{Code, Epilogue};

use self::format::{Packed, Packing};
use self::groups::{Grouped, Int4Groups};
use self::prefetch::PrefetchTarget;
use self::product::{Int8Quads, Widened};
pub use self::work::{FEW_ROWS, scratch_bytes};
use crate::isa::{Kind, with_simd};
use crate::rows::Rows;
use crate::simd::{E4m3, LANES, Lanes};
use crate::workers::Workers;

/// How a product's input or output lies in its rows' memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Floats,
    /// Encoded as a product takes them. One product hands its results to the next in this form,
    /// which saves writing floats and reading them again. There must be more than [`FEW_ROWS`], the
    /// width must be whole grains, and both matrices must have one packing, in the usual order.
    Tiles,
}

pub struct Linear<'a> {
    pub matrix: Packed<'a>,
    /// The bias. It is padded, so that a whole SIMD vector can be read past its end.
    pub bias: Option<&'a [f32]>,
    /// What adapters add to each row's product, with a column for each channel.
    pub addend: Option<Rows<'a>>,
    pub epilogue: Epilogue,
    pub input: Form,
    pub output: Form,
    /// The matrix of the next product, whose prefetching begins before this one ends.
    pub upcoming: Option<PrefetchTarget>,
}

impl Linear<'_> {
    pub fn run(&self, workers: &mut Workers, mut input: Rows, output: Rows) {
        input.fill_padding(0.0);
        macro_rules! by {
            ($product:expr) => {
                work::multiply(self, $product, workers, &input, output)
            };
        }
        let isa = workers.isa;
        macro_rules! widened {
            ($steps:ty) => {
                with_simd!(isa, |simd| by!(Widened(simd, PhantomData::<$steps>)))
            };
        }
        macro_rules! in_halves {
            ($simd:expr, $is_fine:expr) => {
                if $is_fine { by!(Int8Quads::<_, 4>($simd)) } else { by!(Int8Quads::<_, 8>($simd)) }
            };
        }
        match (self.matrix.geometry.packing, isa.0) {
            (Packing::Float32, _) => widened!([Lanes; LANES]),
            (Packing::Float16, _) => widened!([Lanes<f16>; LANES]),
            #[cfg(target_arch = "x86_64")]
            (Packing::Int8Quads { .. }, Kind::Avx512 { vnni: Some(simd), .. }) => {
                by!(Int8Quads::<_, 16>(simd))
            }
            #[cfg(target_arch = "x86_64")]
            (Packing::Int8Quads { is_fine, .. }, Kind::Avx512 { simd, .. }) => {
                in_halves!(simd, is_fine)
            }
            #[cfg(target_arch = "x86_64")]
            (Packing::Int8Quads { is_fine, .. }, Kind::Avx2(simd)) => in_halves!(simd, is_fine),
            #[cfg(target_arch = "aarch64")]
            (Packing::Int8Quads { .. }, Kind::Neon(simd)) => by!(Int8Quads::<_, 16>(simd)),
            (Packing::Int8Quads { is_fine, .. }, Kind::Plain(simd)) => in_halves!(simd, is_fine),
            (Packing::Int8Quads { .. }, Kind::Emulated(simd)) => by!(Int8Quads::<_, 16>(simd)),
            #[cfg(target_arch = "x86_64")]
            (Packing::Int4Groups, Kind::Avx512 { vnni: Some(simd), .. }) => by!(Int4Groups(simd)),
            (Packing::Int4Groups, _) => with_simd!(isa, |simd| by!(Int4Groups(simd))),
            #[cfg(target_arch = "x86_64")]
            (Packing::Bf16Pairs, Kind::Avx512 { bf16: Some(simd), .. }) => {
                by!(product::Bf16Pairs(simd))
            }
            (Packing::Bf16Pairs, Kind::Emulated(simd)) => by!(product::Bf16Pairs(simd)),
            (Packing::Bf16Pairs, _) => widened!([Lanes<u32>; LANES / 2]),
            (Packing::Grouped(Code::Int8), _) => {
                with_simd!(isa, |simd| by!(Grouped(simd, PhantomData::<i8>)))
            }
            (Packing::Grouped(Code::Fp8), _) => {
                with_simd!(isa, |simd| by!(Grouped(simd, PhantomData::<E4m3>)))
            }
            (Packing::Grouped(Code::Table(table)), _) => {
                let values = table.values();
                with_simd!(isa, |simd| by!(Grouped(simd, &values)));
            }
        }
    }
}
