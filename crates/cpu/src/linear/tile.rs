//! The inner loop: a few rows times a few panels, with the sums in registers.

use bytemuck::{cast_slice, cast_slice_mut};

use super::format::PANELS;
use super::prefetch::Prefetcher;
use super::product::{Block, Chunk, Product};
use crate::simd::{Floats, LANES, Lanes, Simd, with_tile};
use crate::sizes::{CACHE_LINE, padded};

/// The most strips that a tile is multiplied by at once.
pub const MAX_STRIPS: usize = 2;

/// Reordered inputs are gathered this many at a time, which is whole blocks of every product.
const PIECE: usize = 1024;

/// One row's results for each panel of those strips.
pub type Totals = [Lanes; MAX_STRIPS * PANELS];

/// The size of a row once it is encoded.
///
/// A tile holds its rows' chunks as `[chunk][row]` and then their blocks as `[block][row]`, so
/// that the inner loop reads them through one pointer.
#[derive(Clone, Copy)]
pub struct Encoded {
    pub chunks: usize,
}

impl Encoded {
    pub const fn new(inputs: usize, depth: usize) -> Self {
        Self { chunks: padded(inputs) / (LANES * depth) }
    }

    pub const fn bytes(self) -> usize {
        self.chunk_bytes() + (self.chunks * size_of::<Block>()).next_multiple_of(CACHE_LINE)
    }

    const fn chunk_bytes(self) -> usize {
        self.chunks * size_of::<Chunk>()
    }

    /// Encodes `rows`, which are padded with zeros and lie side by side, as one tile. Their columns
    /// are taken in `order`, unless that is empty.
    #[inline(always)]
    pub fn write<P: Product>(self, product: P, rows: &[f32], order: &[u32], tile: &mut [u8]) {
        let chunk_inputs = LANES * P::DEPTH;
        const { assert!(PIECE.is_multiple_of(P::BLOCK * LANES * P::DEPTH)) };
        let rows = rows.chunks_exact(self.chunks * LANES * P::DEPTH);
        let count = rows.len();
        let (chunks, blocks) = tile.split_at_mut(count * self.chunk_bytes());
        let (chunks, blocks): (&mut [Chunk], &mut [Block]) =
            (cast_slice_mut(chunks), cast_slice_mut(blocks));
        let mut gathered = None;
        for (row, whole) in rows.enumerate() {
            for (piece, mut inputs) in whole.chunks(PIECE).enumerate() {
                if !order.is_empty() {
                    let gathered = &mut gathered.get_or_insert([0.0; PIECE])[..inputs.len()];
                    for (input, &column) in gathered.iter_mut().zip(&order[piece * PIECE..]) {
                        *input = whole[column as usize];
                    }
                    inputs = gathered;
                }
                let first = piece * PIECE / chunk_inputs;
                // Scales come first, so that no block waits for its own divisions.
                for (block, inputs) in
                    (first / P::BLOCK..).zip(inputs.chunks(P::BLOCK * chunk_inputs))
                {
                    blocks[block * count + row].scale = product.scale(inputs);
                }
                for (index, inputs) in (first..).zip(inputs.chunks_exact(chunk_inputs)) {
                    let block = &mut blocks[index / P::BLOCK * count + row];
                    let chunk = &mut chunks[index * count + row];
                    block.start =
                        product.encode(inputs, block.scale.recip(), chunk).cast_unsigned();
                }
            }
        }
    }

    /// Adds the products of `tile`, which has `totals.len()` rows, and `panels` to `totals`.
    #[inline(always)]
    pub fn multiply<P: Product>(
        self,
        product: P,
        tile: &[u8],
        panels: &[&[u8]],
        prefetcher: &mut Prefetcher,
        totals: &mut [Totals],
    ) {
        let (chunks, blocks) =
            tile[..totals.len() * self.bytes()].split_at(totals.len() * self.chunk_bytes());
        let tile = Tile { chunks: cast_slice(chunks), blocks: cast_slice(blocks) };
        macro_rules! pass {
            ($rows:expr, $vectors:expr) => {
                for first in (0..panels.len()).step_by($vectors) {
                    // Entering again gives each shape a function, and so registers, of its own.
                    product.simd().enter(
                        #[inline(always)]
                        || {
                            tile.multiply::<P, $rows, $vectors>(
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

struct Tile<'a> {
    chunks: &'a [Chunk],
    blocks: &'a [Block],
}

impl Tile<'_> {
    #[inline(always)]
    fn multiply<P: Product, const ROWS: usize, const VECTORS: usize>(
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
        let blocks = self.blocks.as_chunks::<ROWS>().0;
        let panels: [&[P::Steps]; VECTORS] = std::array::from_fn(|panel| {
            &cast_slice(panels[first + panel])[..chunks.len() / P::SPAN]
        });
        for (block, scales) in blocks[..chunks.len().div_ceil(P::BLOCK)].iter().enumerate() {
            let mut sums = [[product.start(0); VECTORS]; ROWS];
            for row in 0..ROWS {
                sums[row] = [product.start(scales[row].start); VECTORS];
            }
            let start = block * P::BLOCK;
            let end = if P::BLOCK == 1 { start + 1 } else { chunks.len().min(start + P::BLOCK) };
            for chunk in start..end {
                if first == 0 {
                    prefetcher.turn();
                }
                let words = &chunks[chunk];
                let steps = panels.map(|panel| &panel[chunk / P::SPAN]);
                let passed = chunk % P::SPAN * LANES;
                // Steps go in pairs, since some formats pack two in a word.
                for pair in 0..LANES / 2 {
                    for half in 0..2 {
                        let step = 2 * pair + half;
                        let mut weights = [product.load(steps[0], passed + step); VECTORS];
                        for panel in 1..VECTORS {
                            weights[panel] = product.load(steps[panel], passed + step);
                        }
                        for row in 0..ROWS {
                            for panel in 0..VECTORS {
                                let sum = &mut sums[row][panel];
                                *sum = product.multiply_add(*sum, weights[panel], words[row][step]);
                            }
                        }
                    }
                }
            }
            for row in 0..ROWS {
                let scale = simd.splat(scales[row].scale);
                for panel in 0..VECTORS {
                    let total = &mut totals[row][first + panel];
                    let steps = &panels[panel][start / P::SPAN];
                    let sums = product.finish(sums[row][panel], scales[row].start, steps);
                    *total = sums.mul_add(scale, simd.load(total)).lanes();
                }
            }
        }
    }
}
