//! Matrix products on packed weights.
//!
//! A task is one *band* of rows times one strip. Each thread encodes the band that it is working
//! on into its own scratch, where it stays in cache while the strips stream past.

pub mod format;
mod nibbles;
pub mod pack;
mod product;
mod tile;

use std::marker::PhantomData;
use std::ops::Range;

use half::{bf16, f16};
use ir::{Epilogue, Float};

use self::format::{Format, PANELS, Packed};
use self::product::{Bf16Pairs, Int4Groups, Int8Pairs, Int8Quads, Product, Widened};
use self::tile::{Ahead, Tile, tile_bytes};
use crate::disjoint::Disjoint;
use crate::isa::{Kind, with_simd};
use crate::rows::Rows;
use crate::simd::math::activate;
use crate::simd::{Floats, LANES, Lanes, MAX_TILE_ROWS, Simd};
use crate::sizes::padded;
use crate::workers::Workers;

/// Half of the smallest second-level cache that we expect.
const BAND_BYTES: usize = 256 << 10;
/// With fewer rows, reading the weights again for each band would cost more than the cache saves.
const MIN_BAND_ROWS: usize = 48;

fn tiles_per_band(tile_rows: usize, tile_bytes: usize) -> usize {
    (BAND_BYTES / tile_bytes).max(MIN_BAND_ROWS / tile_rows)
}

/// The scratch that each thread needs to multiply by a matrix, on any instruction set.
pub fn scratch_bytes(inputs: usize) -> usize {
    BAND_BYTES.max(MIN_BAND_ROWS * tile_bytes(1, inputs, 1).0)
}

pub struct Linear<'a> {
    pub matrix: Packed<'a>,
    /// Readable for a vector past its end.
    pub bias: Option<&'a [f32]>,
    pub epilogue: Epilogue,
}

impl Linear<'_> {
    pub fn run(&self, workers: &mut Workers, mut input: Rows, output: Rows) {
        input.fill_padding(0.0);
        macro_rules! by {
            ($product:expr) => {
                self.multiply($product, workers, &input, output)
            };
        }
        let isa = workers.isa;
        match (self.matrix.geometry.format, isa.0) {
            (Format::Widened(Float::Float32), _) => {
                with_simd!(isa, |simd| by!(Widened(simd, PhantomData::<f32>)));
            }
            (Format::Widened(Float::Bfloat16), _) => {
                with_simd!(isa, |simd| by!(Widened(simd, PhantomData::<bf16>)));
            }
            (Format::Widened(Float::Float16), _) => {
                with_simd!(isa, |simd| by!(Widened(simd, PhantomData::<f16>)));
            }
            (Format::Int8Pairs, _) => with_simd!(isa, |simd| by!(Int8Pairs(simd))),
            #[cfg(target_arch = "x86_64")]
            (Format::Int8Quads { .. }, Kind::Avx512 { vnni: Some(simd), .. }) => {
                by!(Int8Quads(simd))
            }
            #[cfg(target_arch = "aarch64")]
            (Format::Int8Quads { .. }, Kind::Neon(simd)) => by!(Int8Quads(simd)),
            #[cfg(target_arch = "x86_64")]
            (Format::Int4Groups, Kind::Avx512 { vnni: Some(simd), .. }) => by!(Int4Groups(simd)),
            (Format::Int4Groups, _) => with_simd!(isa, |simd| by!(Int4Groups(simd))),
            #[cfg(target_arch = "x86_64")]
            (Format::Bf16Pairs, Kind::Avx512 { bf16: Some(simd), .. }) => by!(Bf16Pairs(simd)),
            #[cfg(test)]
            (Format::Int8Quads { .. }, Kind::Emulated(simd)) => by!(Int8Quads(simd)),
            #[cfg(test)]
            (Format::Bf16Pairs, Kind::Emulated(simd)) => by!(Bf16Pairs(simd)),
            (format, _) => unreachable!("{format:?} was not packed for {isa}"),
        }
    }

    fn multiply<P: Product>(&self, product: P, workers: &mut Workers, input: &Rows, output: Rows) {
        let (simd, tile_rows) = (product.simd(), P::Simd::TILE_ROWS);
        let geometry = self.matrix.geometry;
        let (tile_bytes, chunk_bytes) = tile_bytes(tile_rows, geometry.inputs, P::DEPTH);
        let tiles = input.count().div_ceil(tile_rows);
        let bands = tiles.div_ceil(tiles_per_band(tile_rows, tile_bytes));
        let first_row = |band: usize| (tiles * band / bands * tile_rows).min(input.count());
        let (strips, output) = (geometry.strips(), Disjoint::new(output.values));
        workers.run(bands * strips, |tasks, scratch| {
            simd.enter(
                #[inline(always)]
                || {
                    let (mut band, mut rows) = (usize::MAX, 0..0);
                    for task in tasks {
                        if band != task / strips {
                            band = task / strips;
                            rows = first_row(band)..first_row(band + 1);
                            for (index, row) in rows.clone().enumerate() {
                                let tile = &mut scratch[index / tile_rows * tile_bytes..];
                                let (tile, within) = (&mut tile[..tile_bytes], index % tile_rows);
                                tile::encode(product, input.row(row), within, tile, chunk_bytes);
                            }
                        }
                        let tiles = scratch.chunks(tile_bytes);
                        let tiles = tiles.map(|bytes| Tile::new(bytes, chunk_bytes));
                        // SAFETY: no other task has both this strip and these rows.
                        unsafe { self.run_task(product, tiles, &rows, task % strips, &output) };
                    }
                },
            );
        });
    }

    /// # Safety
    ///
    /// Nothing else may use the strip's columns of these rows of `output`.
    #[inline(always)]
    unsafe fn run_task<'a, P: Product>(
        &self,
        product: P,
        tiles: impl Iterator<Item = Tile<'a>>,
        rows: &Range<usize>,
        strip_index: usize,
        output: &Disjoint<f32>,
    ) {
        let (simd, tile_rows) = (product.simd(), P::Simd::TILE_ROWS);
        let (geometry, strip) = (self.matrix.geometry, self.matrix.strip(strip_index));
        let mut bias = [[0.0; LANES]; PANELS];
        for (panel, lanes) in bias.iter_mut().enumerate() {
            if let Some(all) = self.bias {
                lanes.copy_from_slice(&all[geometry.channels(strip_index, panel).start..][..LANES]);
            }
        }
        // Each tile fetches its share of the next strip, so that memory is busy all the time.
        let pace = (size_of::<P::Steps>() / LANES).div_ceil(rows.len().div_ceil(tile_rows));
        let mut ahead = Ahead { offset: geometry.strip_bytes(), pace };
        let (stride, width) = (padded(geometry.width), geometry.strip_width());
        for (first, tile) in rows.clone().step_by(tile_rows).zip(tiles) {
            let mut totals = [[[0.0; LANES]; PANELS]; MAX_TILE_ROWS];
            let totals = &mut totals[..tile_rows.min(rows.end - first)];
            tile::multiply(product, &tile, &strip, ahead, totals);
            ahead.offset += pace * padded(geometry.inputs) / P::DEPTH;
            for (row, totals) in (first..).zip(&*totals) {
                let mut results = [simd.splat(0.0); PANELS];
                for (panel, result) in results.iter_mut().enumerate() {
                    let (scale, bias) = (simd.load(&strip.scales[panel]), simd.load(&bias[panel]));
                    *result = simd.load(&totals[panel]).mul_add(scale, bias);
                }
                // SAFETY: the caller's promise.
                let columns = unsafe { output.part(row * stride + strip_index * width, width) };
                self.finish(simd, results, columns.as_chunks_mut().0);
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, results: [S::Floats; PANELS], columns: &mut [Lanes]) {
        for (lanes, result) in columns.iter_mut().zip(results) {
            let finished = match self.epilogue {
                Epilogue::None => result,
                Epilogue::Add => result + simd.load(lanes),
                Epilogue::Activate(activation) => activate(simd, activation, result),
                Epilogue::Gate(activation) => activate(simd, activation, result) * results[1],
            };
            *lanes = finished.lanes();
        }
    }
}
