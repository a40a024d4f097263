//! The inner loop: a few rows times a few panels, with the sums in registers.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::bytes::Scaling;
use super::format::PANELS;
use super::prefetch::Prefetcher;
use super::product::Product;
use crate::simd::{Floats, Lanes, MAX_TILE_ROWS, Simd, with_tile};
use crate::sizes::{CACHE_LINE, GRAIN, padded};

/// The most strips that a tile is multiplied by at once.
pub const MAX_STRIPS: usize = 2;

/// One row's results for each panel of those strips.
pub type Totals = [Lanes; MAX_STRIPS * PANELS];

/// The size of a row once it is encoded. It is never more than that of its floats.
///
/// A tile holds its rows' chunks as `[chunk][row]` and then their scalings in the same order, so
/// that the inner loop reads each through one pointer.
#[derive(Clone, Copy)]
pub struct Encoded<P> {
    pub product: P,
    pub chunks: usize,
}

impl<P: Product> Encoded<P> {
    pub const fn new(product: P, inputs: usize) -> Self {
        Self { product, chunks: padded(inputs) / P::CHUNK_INPUTS }
    }

    pub const fn bytes(self) -> usize {
        self.chunk_bytes() + self.scaling_bytes().next_multiple_of(CACHE_LINE)
    }

    const fn chunk_bytes(self) -> usize {
        self.chunks * size_of::<P::Chunk>()
    }

    const fn scaling_bytes(self) -> usize {
        if P::IS_SCALED { self.chunks * size_of::<Scaling>() } else { 0 }
    }

    /// Where these columns lie in a tile of `rows`: the bytes of their chunks, and of their
    /// scalings. The columns are whole grains.
    #[inline(always)]
    pub fn places(self, rows: usize, columns: Range<usize>) -> [Range<usize>; 2] {
        let part = |start: usize, size: usize| {
            let at = |column: usize| start + column / P::CHUNK_INPUTS * rows * size;
            at(columns.start)..at(columns.end)
        };
        let scaling = if P::IS_SCALED { size_of::<Scaling>() } else { 0 };
        [part(0, size_of::<P::Chunk>()), part(rows * self.chunk_bytes(), scaling)]
    }

    /// Encodes `rows`, which are padded with zeros and lie side by side, as one tile. Their columns
    /// are taken in `order`, unless that is empty.
    #[inline(always)]
    pub fn write(self, rows: &[f32], order: &[u32], tile: &mut [u8]) {
        let width = self.chunks * P::CHUNK_INPUTS;
        let count = rows.len() / width;
        let mut gathered = [[0.0; GRAIN]; MAX_TILE_ROWS];
        for first in (0..width).step_by(GRAIN) {
            let places = tile.get_disjoint_mut(self.places(count, first..first + GRAIN));
            let places = places.expect("chunks and scalings lie apart");
            if order.is_empty() {
                self.write_grain(&rows[first..], width, count, places);
                continue;
            }
            for (gathered, row) in gathered.iter_mut().zip(rows.chunks(width)) {
                for (input, &column) in gathered.iter_mut().zip(&order[first..]) {
                    *input = row[column as usize];
                }
            }
            self.write_grain(gathered.as_flattened(), GRAIN, count, places);
        }
    }

    /// Encodes one grain of each of `count` rows, which begin `stride` apart, into its [places](Self::places).
    #[inline(always)]
    pub fn write_grain(
        self,
        rows: &[f32],
        stride: usize,
        count: usize,
        [chunks, scalings]: [&mut [u8]; 2],
    ) {
        let chunks: &mut [P::Chunk] = cast_slice_mut(chunks);
        let scalings: &mut [Scaling] = cast_slice_mut(scalings);
        for part in 0..GRAIN / P::CHUNK_INPUTS {
            let inputs = |row| &rows[row * stride + part * P::CHUNK_INPUTS..][..P::CHUNK_INPUTS];
            // Scales come first, so that no chunk waits for its own divisions.
            let mut scales = [1.0; MAX_TILE_ROWS];
            for (row, scale) in scales[..count].iter_mut().enumerate() {
                *scale = self.product.scale(inputs(row));
            }
            for (row, &scale) in scales[..count].iter().enumerate() {
                let at = part * count + row;
                let start = self.product.encode(inputs(row), scale.recip(), &mut chunks[at]);
                if P::IS_SCALED {
                    scalings[at] = Scaling { scale, start };
                }
            }
        }
    }

    /// Sets `totals` to the products of `tile`, which has `totals.len()` rows, and `panels`.
    #[inline(always)]
    pub fn multiply(
        self,
        tile: &[u8],
        panels: &[&[u8]],
        prefetcher: &mut Prefetcher,
        totals: &mut [Totals],
    ) {
        let product = self.product;
        let (chunks, rest) = tile.split_at(totals.len() * self.chunk_bytes());
        let scalings = &rest[..totals.len() * self.scaling_bytes()];
        let tile = Tile::<P> { chunks: cast_slice(chunks), scalings: cast_slice(scalings) };
        macro_rules! pass {
            ($rows:expr, $vectors:expr) => {
                for first in (0..panels.len()).step_by($vectors) {
                    // Entering again gives each shape a function, and so registers, of its own.
                    product.simd().enter(
                        #[inline(always)]
                        || {
                            tile.multiply::<$rows, $vectors>(
                                product, panels, first, prefetcher, totals,
                            )
                        },
                    );
                }
            };
        }
        with_tile!(P::Simd, P::ROWS, totals.len(), |ROWS, VECTORS| {
            if const { VECTORS > PANELS } && panels.len() < VECTORS {
                pass!(ROWS, PANELS);
            } else {
                pass!(ROWS, VECTORS);
            }
        });
    }
}

struct Tile<'a, P: Product> {
    chunks: &'a [P::Chunk],
    scalings: &'a [Scaling],
}

impl<P: Product> Tile<'_, P> {
    #[inline(always)]
    fn multiply<const ROWS: usize, const VECTORS: usize>(
        &self,
        product: P,
        panels: &[&[u8]],
        first: usize,
        prefetcher: &mut Prefetcher,
        totals: &mut [Totals],
    ) {
        assert!(first <= MAX_STRIPS * PANELS - VECTORS);
        let simd = product.simd();
        let totals = &mut totals[..ROWS];
        let chunks = self.chunks.as_chunks::<ROWS>().0;
        let scalings = self.scalings.as_chunks::<ROWS>().0;
        let panels: [&[P::Steps]; VECTORS] = std::array::from_fn(|panel| {
            &cast_slice(panels[first + panel])[..chunks.len() / P::SPAN]
        });
        for start in (0..chunks.len()).step_by(P::BLOCK) {
            let scalings = if P::IS_SCALED { &scalings[start] } else { &[Scaling::NONE; ROWS] };
            let mut sums = [[product.start(0); VECTORS]; ROWS];
            for row in 0..ROWS {
                sums[row] = [product.start(scalings[row].start); VECTORS];
            }
            let end = if P::BLOCK == 1 { start + 1 } else { chunks.len().min(start + P::BLOCK) };
            for chunk in start..end {
                if first == 0 {
                    prefetcher.turn();
                }
                let words = &chunks[chunk];
                let steps = panels.map(|panel| &panel[chunk / P::SPAN]);
                let passed = chunk % P::SPAN * P::STEPS;
                macro_rules! step {
                    ($step:expr) => {
                        let mut weights = [product.load(steps[0], passed + $step); VECTORS];
                        for panel in 1..VECTORS {
                            weights[panel] = product.load(steps[panel], passed + $step);
                        }
                        for row in 0..ROWS {
                            let word = words[row].as_ref()[$step];
                            for panel in 0..VECTORS {
                                let sum = &mut sums[row][panel];
                                *sum = product.multiply_add(*sum, weights[panel], word);
                            }
                        }
                    };
                }
                // Some formats pack two steps in a word. Written out, neither has to test which it is.
                for pair in 0..P::STEPS / 2 {
                    step!(2 * pair);
                    step!(2 * pair + 1);
                }
            }
            // Loops with less in them are unrolled early enough for the sums to stay in registers.
            let mut finished = [[simd.splat(0.0); ROWS]; VECTORS];
            for panel in 0..VECTORS {
                let factors = product.factors(&panels[panel][start / P::SPAN]);
                for row in 0..ROWS {
                    finished[panel][row] =
                        product.finish(sums[row][panel], scalings[row].start, factors);
                }
            }
            macro_rules! join {
                (|$total:ident| $so_far:expr) => {
                    for row in 0..ROWS {
                        let scale = simd.splat(scalings[row].scale);
                        for panel in 0..VECTORS {
                            let $total = &mut totals[row][first + panel];
                            *$total = finished[panel][row].mul_add(scale, $so_far).lanes();
                        }
                    }
                };
            }
            if start == 0 {
                join!(|total| simd.splat(0.0));
            } else {
                join!(|total| simd.load(total));
            }
        }
    }
}
