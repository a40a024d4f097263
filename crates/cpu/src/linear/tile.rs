//! The inner loop: a few rows times one strip, with the sums in registers.

use bytemuck::{cast_slice, cast_slice_mut};

use super::format::{PANELS, Strip};
use super::product::{Block, Chunk, Product};
use crate::simd::{Floats, LANES, Lanes, Simd, prefetch, with_tile};
use crate::sizes::{CACHE_LINE, padded};

/// The encoded inputs of a tile's rows, as `[chunk][row]` and `[block][row]`, so that the inner
/// loop reads them through one pointer.
pub struct Tile<'a> {
    chunks: &'a [Chunk],
    blocks: &'a [Block],
}

/// Weights to fetch from memory while a tile is multiplied.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// The distance from a panel to the bytes to fetch for it.
    pub offset: usize,
    /// Bytes to fetch at each step.
    pub pace: usize,
}

/// The bytes of a tile of `rows` rows, and how many of them are chunks.
pub const fn tile_bytes(rows: usize, inputs: usize, depth: usize) -> (usize, usize) {
    let chunks = rows * padded(inputs) / (LANES * depth);
    let chunk_bytes = chunks * size_of::<Chunk>();
    (chunk_bytes + (chunks * size_of::<Block>()).next_multiple_of(CACHE_LINE), chunk_bytes)
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], chunk_bytes: usize) -> Self {
        let (chunks, blocks) = bytes.split_at(chunk_bytes);
        Self { chunks: cast_slice(chunks), blocks: cast_slice(blocks) }
    }
}

/// Encodes `inputs`, which are padded with zeros, as row `row` of the tile in `bytes`.
#[inline(always)]
pub fn encode<P: Product>(
    product: P,
    inputs: &[f32],
    row: usize,
    bytes: &mut [u8],
    chunk_bytes: usize,
) {
    let (chunks, blocks) = bytes.split_at_mut(chunk_bytes);
    let (chunks, blocks): (&mut [Chunk], &mut [Block]) =
        (cast_slice_mut(chunks), cast_slice_mut(blocks));
    let rows = P::Simd::TILE_ROWS;
    for (block, inputs) in inputs.chunks(P::BLOCK * LANES * P::DEPTH).enumerate() {
        let scale = product.scale(inputs);
        let (factor, mut start) = (scale.recip(), 0);
        for (chunk, inputs) in (block * P::BLOCK..).zip(inputs.chunks_exact(LANES * P::DEPTH)) {
            start += product.encode(inputs, factor, &mut chunks[chunk * rows + row]);
        }
        blocks[block * rows + row] = Block { scale, start: start.cast_unsigned() };
    }
}

/// Adds the products of the tile's first `totals.len()` rows and `strip` to `totals`.
#[inline(always)]
pub fn multiply<P: Product>(
    product: P,
    tile: &Tile,
    strip: &Strip,
    ahead: Ahead,
    totals: &mut [[Lanes; PANELS]],
) {
    with_tile!(P::Simd, totals.len(), |ROWS, VECTORS| {
        for first in (0..PANELS).step_by(VECTORS) {
            // Entering again gives each shape a function, and so registers, of its own.
            product.simd().enter(
                #[inline(always)]
                || multiply_panels::<P, ROWS, VECTORS>(product, tile, strip, first, ahead, totals),
            );
        }
    });
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "these loops unroll, to index registers")]
fn multiply_panels<P: Product, const ROWS: usize, const VECTORS: usize>(
    product: P,
    tile: &Tile,
    strip: &Strip,
    first: usize,
    ahead: Ahead,
    totals: &mut [[Lanes; PANELS]],
) {
    let (simd, stride) = (product.simd(), P::Simd::TILE_ROWS);
    let panels: [&[P::Steps]; VECTORS] =
        std::array::from_fn(|panel| cast_slice(strip.panels[first + panel]));
    let mut fetched = panels.map(|panel| panel.as_ptr().cast::<u8>().wrapping_add(ahead.offset));
    let blocks = tile.chunks.chunks(P::BLOCK * stride).zip(tile.blocks.chunks_exact(stride));
    for (block, (chunks, scales)) in blocks.enumerate() {
        let mut sums = [[product.start(0); VECTORS]; ROWS];
        for row in 0..ROWS {
            sums[row] = [product.start(scales[row].start); VECTORS];
        }
        for (chunk, words) in (block * P::BLOCK..).zip(chunks.chunks_exact(stride)) {
            let steps = panels.map(|panel| &panel[chunk]);
            for step in 0..LANES {
                for panel in 0..VECTORS {
                    prefetch(fetched[panel]);
                    fetched[panel] = fetched[panel].wrapping_add(ahead.pace);
                    let weights = product.load(steps[panel], step);
                    for row in 0..ROWS {
                        let sum = &mut sums[row][panel];
                        *sum = product.multiply_add(*sum, weights, words[row][step]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            let scale = simd.splat(scales[row].scale);
            for panel in 0..VECTORS {
                let total = &mut totals[row][first + panel];
                let sums = product.finish(sums[row][panel], &panels[panel][block * P::BLOCK]);
                *total = sums.mul_add(scale, simd.load(total)).lanes();
            }
        }
    }
}
