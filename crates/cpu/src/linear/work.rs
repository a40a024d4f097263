//! Sharing one product between threads.
//!
//! Rows are encoded into scratch as *tiles*. A task is then one *band* of tiles times one or two
//! strips, and the band stays in a core's cache while the strips stream past.

use std::ops::Range;

use ir::{Activation, Epilogue};

use super::Linear;
use super::format::PANELS;
use super::prefetch::{Prefetcher, Results};
use super::product::Product;
use super::tile::{Encoded, MAX_STRIPS, Totals};
use crate::disjoint::Disjoint;
use crate::pool::Tasks;
use crate::rows::Rows;
use crate::simd::math::activate;
use crate::simd::{Aligned, Floats, Lanes, MAX_TILE_ROWS, Simd};
use crate::sizes::padded;
use crate::split::Split;
use crate::workers::Workers;

/// The size of a band of encoded rows: half of the smallest second-level cache that we expect.
const BAND_BYTES: usize = 256 << 10;
/// With fewer rows, reading the weights again for each band would cost more than the cache saves.
const MIN_BAND_ROWS: usize = 48;
/// Up to this many rows, each thread encodes the inputs for itself, which is quicker than waiting
/// for the others.
const FEW_ROWS: usize = 4;
/// Bands shrink until each thread has this many tasks, so that threads finish together.
const TASKS_PER_THREAD: usize = 4;

/// The scratch that each thread needs to multiply by a matrix, on any instruction set.
pub fn scratch_bytes(inputs: usize) -> usize {
    BAND_BYTES.max(MIN_BAND_ROWS * Encoded::new(inputs, 1).bytes())
}

pub fn multiply<P: Product>(
    linear: &Linear,
    product: P,
    workers: &mut Workers,
    input: &Rows,
    output: Rows,
) {
    let geometry = linear.matrix.geometry;
    let encoded = Encoded::new(geometry.inputs, P::DEPTH);
    let is_few = input.count() <= FEW_ROWS.min(P::ROWS);
    let least_tasks = TASKS_PER_THREAD * workers.pool.threads();
    let span = if is_few && geometry.strips() < 4 * least_tasks { 1 } else { MAX_STRIPS };
    let work = Work { linear, product, encoded, span, output: Disjoint::new(output.values) };
    let columns = geometry.strips().div_ceil(span);
    let row_bytes = encoded.bytes();
    if is_few {
        let tile = Split::new(0..input.count(), P::ROWS);
        let band = Split::new(0..1, 1);
        return workers.run(columns, |tasks, scratch| {
            work.encode(input.values, scratch);
            // SAFETY: each task is given out once.
            unsafe { work.run(tasks, tile, band, scratch) };
        });
    }
    let least_bands = least_tasks.div_ceil(columns);
    let band_tiles = (BAND_BYTES / row_bytes).max(MIN_BAND_ROWS) / P::ROWS;
    for rows in Split::new(0..input.count(), workers.scratch.len() / row_bytes).iter() {
        let tiles = Split::new(rows.clone(), P::ROWS);
        let scratch = Disjoint::new(workers.scratch);
        workers.pool.run(tiles.parts, &mut [], |tasks, _| {
            for tile in tasks.map(|task| tiles.part(task)) {
                let offset = (tile.start - rows.start) * row_bytes;
                // SAFETY: each tile is given out once.
                let bytes = unsafe { scratch.part(offset, tile.len() * row_bytes) };
                work.encode(input.rows(tile), bytes);
            }
        });
        let bands = Split::new(0..tiles.parts, (tiles.parts / least_bands).clamp(1, band_tiles));
        let scratch = &*workers.scratch;
        workers.pool.run(bands.parts * columns, &mut [], |tasks, _| {
            // SAFETY: each task is given out once.
            unsafe { work.run(tasks, tiles, bands, scratch) };
        });
    }
}

/// What the threads of one product share.
struct Work<'a, P> {
    linear: &'a Linear<'a>,
    product: P,
    encoded: Encoded,
    /// How many strips one task multiplies.
    span: usize,
    output: Disjoint<'a, f32>,
}

impl<P: Product> Work<'_, P> {
    fn encode(&self, rows: &[f32], tile: &mut [u8]) {
        self.product.simd().enter(
            #[inline(always)]
            || self.encoded.write(self.product, rows, self.linear.matrix.order(), tile),
        );
    }

    /// `inputs` holds the encoded `tiles`, which `bands` divides.
    ///
    /// # Safety
    ///
    /// No other thread may have any of these tasks.
    unsafe fn run(&self, mut tasks: Tasks, tiles: Split, bands: Split, inputs: &[u8]) {
        let Linear { matrix, upcoming, .. } = self.linear;
        let span = self.span;
        let columns = matrix.geometry.strips().div_ceil(span);
        let mut totals = Aligned([Totals::default(); MAX_TILE_ROWS]);
        while let Some(task) = tasks.next() {
            let band = bands.part(task / columns);
            let first = task % columns * span;
            let next = match (tasks.likely_next(), upcoming) {
                (Some(task), _) => matrix.prefetch_target().strips(task % columns, span),
                (None, Some(matrix)) => {
                    matrix.strips(tasks.first_of(matrix.geometry.strips().div_ceil(span)), span)
                }
                (None, None) => 0..0,
            };
            let mut prefetcher = Prefetcher::new(next, band.len() * self.encoded.chunks);
            let strips = first..matrix.geometry.strips().min(first + span);
            for rows in band.map(|tile| tiles.part(tile)) {
                let tile = &inputs[(rows.start - tiles.start) * self.encoded.bytes()..];
                let totals = &mut totals.0[..rows.len()];
                self.product.simd().enter(
                    #[inline(always)]
                    // SAFETY: no other task has both these strips and these rows.
                    || unsafe {
                        self.run_tile(strips.clone(), rows, tile, &mut prefetcher, totals)
                    },
                );
            }
        }
    }

    /// # Safety
    ///
    /// Nothing else may use the strips' columns of these rows of the output.
    #[inline(always)]
    unsafe fn run_tile(
        &self,
        strips: Range<usize>,
        rows: Range<usize>,
        tile: &[u8],
        prefetcher: &mut Prefetcher,
        totals: &mut [Totals],
    ) {
        let simd = self.product.simd();
        let Linear { matrix, bias, addend, epilogue, .. } = self.linear;
        let stride = padded(matrix.geometry.width);
        let width = matrix.geometry.strip_width();
        let columns = |row: usize, strip: usize| {
            // SAFETY: the caller's promise.
            unsafe { self.output.part(row * stride + strip * width, width) }.as_chunks_mut().0
        };
        prefetcher.results = Results {
            address: columns(rows.start, strips.start).as_ptr().addr(),
            bytes: strips.len() * width * size_of::<f32>(),
            stride: stride * size_of::<f32>(),
            rows: rows.len(),
        };
        totals.fill(Totals::default());
        let mut panels = [[&[][..]; PANELS]; MAX_STRIPS];
        for (panels, strip) in panels.iter_mut().zip(strips.clone()) {
            *panels = matrix.strip(strip).panels;
        }
        let panels = panels[..strips.len()].as_flattened();
        self.encoded.multiply(self.product, tile, panels, prefetcher, totals);

        for (index, strip) in strips.enumerate() {
            let scales = matrix.strip(strip).scales;
            let mut biases = [simd.splat(0.0); PANELS];
            let mut firsts = [0; PANELS];
            for (panel, lanes) in biases.iter_mut().enumerate() {
                let first = matrix.geometry.channels(strip, panel).start;
                firsts[panel] = first;
                if let Some(bias) = bias.and_then(|bias| bias[first..].first_chunk()) {
                    *lanes = simd.load(bias);
                }
            }
            // A loop for each epilogue, so that none of them branches.
            macro_rules! finish {
                ($($epilogue:pat),*) => {
                    match *epilogue {
                        $(epilogue @ $epilogue => for (row, totals) in rows.clone().zip(&*totals) {
                            let mut results = biases;
                            for (panel, result) in results.iter_mut().enumerate() {
                                let total = simd.load(&totals[index * PANELS + panel]);
                                if let Some(addend) = addend
                                    && let Some(lanes) = addend.row(row)[firsts[panel]..].first_chunk()
                                {
                                    *result = *result + simd.load(lanes);
                                }
                                *result = total.mul_add(simd.load(&scales[panel]), *result);
                            }
                            finish(simd, epilogue, results, columns(row, strip));
                        })*
                    }
                };
            }
            finish!(
                Epilogue::None,
                Epilogue::Add,
                Epilogue::Activate(_),
                Epilogue::Gate(_),
                Epilogue::ClampedGate { .. }
            );
        }
    }
}

#[inline(always)]
fn finish<S: Simd>(
    simd: S,
    epilogue: Epilogue,
    [first, second]: [S::Floats; PANELS],
    columns: &mut [Lanes],
) {
    let finished = match epilogue {
        Epilogue::None => [first, second],
        Epilogue::Add => [first + simd.load(&columns[0]), second + simd.load(&columns[1])],
        Epilogue::Activate(how) => [activate(simd, how, first), activate(simd, how, second)],
        Epilogue::Gate(how) => return columns[0] = (activate(simd, how, first) * second).lanes(),
        Epilogue::ClampedGate { slope, limit } => {
            let gate = simd.splat(limit).min(first);
            let opening = activate(simd, Activation::Sigmoid, simd.splat(slope) * gate);
            let up = activate(simd, Activation::Clamp(limit), second) + simd.splat(1.0);
            return columns[0] = (gate * opening * up).lanes();
        }
    };
    (columns[0], columns[1]) = (finished[0].lanes(), finished[1].lanes());
}
