//! Sharing one product between threads.
//!
//! Rows are encoded as *tiles*. A task is then one *band* of tiles times a few strips, and the band
//! stays in a core's cache while the strips stream past.

use std::ops::Range;

use bytemuck::cast_slice;

use super::epilogue::Channels;
use super::format::Geometry;
use super::prefetch::{GRAIN_BYTES, Prefetcher, Results};
use super::product::Product;
use super::tile::{Encoded, MAX_STRIPS, Totals};
use super::{Form, Linear};
use crate::disjoint::Disjoint;
use crate::pool::Tasks;
use crate::rows::Rows;
use crate::simd::{Aligned, LANES, Lanes, MAX_TILE_ROWS, Simd};
use crate::sizes::{GRAIN, padded};
use crate::split::Split;
use crate::workers::Workers;

/// The size of a band of encoded rows: half of the smallest second-level cache that we expect.
const BAND_BYTES: usize = 256 << 10;
/// With fewer rows, reading the weights again for each band would cost more than the cache saves.
const MIN_BAND_ROWS: usize = 48;
/// Up to this many rows, each thread encodes the inputs for itself, which is quicker than waiting
/// for the others.
pub const FEW_ROWS: usize = 4;
/// Bands shrink until each thread has this many tasks, so that threads finish together.
const TASKS_PER_THREAD: usize = 4;

/// The scratch that each thread needs to multiply by a matrix, on any instruction set.
pub fn scratch_bytes(inputs: usize) -> usize {
    BAND_BYTES.max(MIN_BAND_ROWS * padded(inputs) * size_of::<f32>())
}

pub fn multiply<P: Product>(
    linear: &Linear,
    product: P,
    workers: &mut Workers,
    input: &Rows,
    output: Rows,
) {
    let geometry = linear.matrix.geometry;
    let encoded = Encoded::new(product, geometry.inputs);
    let tiles = Split::new(0..input.count(), P::ROWS);
    let is_few = input.count() <= FEW_ROWS.min(P::ROWS);
    let least_tasks = TASKS_PER_THREAD * workers.pool.threads();
    let output = Disjoint::new(output.values.as_chunks_mut().0);
    let needs_hints = !(P::IS_DIRECT && input.count() == 1 && workers.isa.streams_unaided());
    let work = Work { linear, encoded, tiles, is_few, needs_hints, least_tasks, output };
    let columns = work.columns(geometry);
    let row_bytes = encoded.bytes();
    if is_few {
        return workers.run(columns, |tasks, scratch| {
            work.encode(input.values, scratch);
            // SAFETY: each task is given out once.
            unsafe { work.run(tasks, Split::new(0..1, 1), scratch) };
        });
    }
    let least_bands = least_tasks.div_ceil(columns);
    let band_tiles = (BAND_BYTES / row_bytes).max(MIN_BAND_ROWS) / P::ROWS;
    let room = match linear.input {
        Form::Floats => workers.scratch.len() / (P::ROWS * row_bytes),
        Form::Tiles => tiles.parts,
    };
    for slice in Split::new(0..tiles.parts, room).iter() {
        let inputs = match linear.input {
            Form::Tiles => cast_slice(input.values),
            Form::Floats => {
                let first = tiles.part(slice.start).start;
                let scratch = Disjoint::new(workers.scratch);
                workers.pool.run(slice.len(), &mut [], |tasks, _| {
                    for tile in tasks.map(|task| tiles.part(slice.start + task)) {
                        let offset = (tile.start - first) * row_bytes;
                        // SAFETY: each tile is given out once.
                        let bytes = unsafe { scratch.part(offset, tile.len() * row_bytes) };
                        work.encode(input.rows(tile), bytes);
                    }
                });
                &*workers.scratch
            }
        };
        let bands = Split::new(slice.clone(), (slice.len() / least_bands).clamp(1, band_tiles));
        workers.pool.run(bands.parts * columns, &mut [], |tasks, _| {
            // SAFETY: each task is given out once.
            unsafe { work.run(tasks, bands, inputs) };
        });
    }
}

/// What the threads of one product share.
struct Work<'a, P> {
    linear: &'a Linear<'a>,
    encoded: Encoded<P>,
    tiles: Split,
    is_few: bool,
    /// Whether to prefetch weights.
    needs_hints: bool,
    least_tasks: usize,
    output: Disjoint<'a, Lanes>,
}

impl<P: Product> Work<'_, P> {
    /// How many strips of a matrix one task multiplies. With many rows they make a grain of results.
    fn span(&self, geometry: Geometry) -> usize {
        match self.is_few {
            true if geometry.strips() < 2 * self.least_tasks => 1,
            true => MAX_STRIPS,
            false => GRAIN / geometry.strip_width(),
        }
    }

    fn columns(&self, geometry: Geometry) -> usize {
        geometry.strips().div_ceil(self.span(geometry))
    }

    fn strips(&self, geometry: Geometry, column: usize) -> Range<usize> {
        let span = self.span(geometry);
        column * span..geometry.strips().min((column + 1) * span)
    }

    fn encode(&self, rows: &[f32], tile: &mut [u8]) {
        self.encoded.product.simd().enter(
            #[inline(always)]
            || self.encoded.write(rows, self.linear.matrix.order(), tile),
        );
    }

    /// `inputs` holds the encoded tiles that `bands` divides.
    ///
    /// # Safety
    ///
    /// No other thread may have any of these tasks.
    unsafe fn run(&self, mut tasks: Tasks, bands: Split, inputs: &[u8]) {
        let Linear { matrix, upcoming, .. } = self.linear;
        let geometry = matrix.geometry;
        let columns = self.columns(geometry);
        let first_row = self.tiles.part(bands.start).start;
        let mut totals = Aligned([Totals::default(); MAX_TILE_ROWS]);
        let mut grains = Aligned([[0.0; GRAIN]; MAX_TILE_ROWS]);
        while let Some(task) = tasks.next() {
            let band = bands.part(task / columns);
            let strips = self.strips(geometry, task % columns);
            let next = match (tasks.likely_next(), upcoming) {
                _ if !self.needs_hints => 0..0,
                (Some(task), _) => {
                    matrix.prefetch_target().strips(self.strips(geometry, task % columns))
                }
                (None, Some(next)) => {
                    let column = tasks.first_of(bands.parts * self.columns(next.geometry));
                    next.strips(self.strips(next.geometry, column % self.columns(next.geometry)))
                }
                (None, None) => 0..0,
            };
            let passes = strips.len().div_ceil(MAX_STRIPS);
            let mut prefetcher = Prefetcher::new(next, band.len() * passes * self.encoded.chunks);
            self.encoded.product.simd().enter(
                #[inline(always)]
                || {
                    let channels = Channels::new(self.linear, strips);
                    for rows in band.map(|tile| self.tiles.part(tile)) {
                        let tile = &inputs[(rows.start - first_row) * self.encoded.bytes()..];
                        let buffers = (&mut totals.0[..rows.len()], &mut grains.0);
                        // SAFETY: no other task has both these strips and these rows.
                        unsafe { self.run_tile(&channels, rows, tile, &mut prefetcher, buffers) };
                    }
                },
            );
        }
    }

    /// # Safety
    ///
    /// Nothing else may use the channels' columns of these rows of the output.
    #[inline(always)]
    unsafe fn run_tile(
        &self,
        channels: &Channels,
        rows: Range<usize>,
        tile: &[u8],
        prefetcher: &mut Prefetcher,
        (totals, grains): (&mut [Totals], &mut [[f32; GRAIN]; MAX_TILE_ROWS]),
    ) {
        let simd = self.encoded.product.simd();
        let width = self.linear.matrix.geometry.width;
        let next = Encoded::new(self.encoded.product, width);
        let is_encoded = self.linear.output == Form::Tiles;
        let [chunks, scalings] = next.places(rows.len(), channels.columns.clone());
        let tile_start = rows.start * next.bytes();
        let bytes = self.output.as_bytes();
        let grains = grains.as_flattened_mut();
        let own = Disjoint::new(grains.as_chunks_mut().0);
        // Where the first row's results go, and how far apart the rows are.
        let (results, start, stride) = if is_encoded {
            prefetcher.results = Results {
                address: bytes.address(tile_start + chunks.start),
                stride: GRAIN_BYTES,
                grains: chunks.len().div_ceil(GRAIN_BYTES),
            };
            (&own, 0, GRAIN / LANES)
        } else {
            let stride = padded(width) / LANES;
            let start = rows.start * stride + channels.columns.start / LANES;
            prefetcher.results = Results {
                address: self.output.address(start),
                stride: stride * size_of::<Lanes>(),
                // Beside a few rows' results lie another thread's.
                grains: if self.is_few { 0 } else { rows.len() },
            };
            (&self.output, start, stride)
        };
        for pass in channels.passes() {
            pass.prefetch_addend(self.linear, rows.clone());
            self.encoded.multiply(tile, pass.panels(), prefetcher, totals);
            let start = start + (pass.columns.start - channels.columns.start) / LANES;
            // SAFETY: the caller's promise.
            unsafe { pass.finish(simd, self.linear, rows.start, totals, (results, start, stride)) };
        }
        if is_encoded {
            // SAFETY: likewise.
            let part =
                |place: Range<usize>| unsafe { bytes.part(tile_start + place.start, place.len()) };
            next.write_grain(grains, GRAIN, rows.len(), [part(chunks), part(scalings)]);
        }
    }
}
