//! Prefetching what a task will need next, a little at each chunk that it multiplies.

use std::ops::Range;

use super::format::Geometry;
use crate::simd::{prefetch, prefetch_all_to_write};
use crate::sizes::{CACHE_LINE, GRAIN};

pub const GRAIN_BYTES: usize = GRAIN * size_of::<f32>();

/// A core draws more bandwidth from several places at once than from one.
const STREAMS: usize = 8;

/// Where a matrix lies in memory. Its addresses are only used as prefetch hints, so it borrows
/// nothing.
#[derive(Clone, Copy)]
pub struct PrefetchTarget {
    pub address: usize,
    pub geometry: Geometry,
}

impl PrefetchTarget {
    /// The addresses of some strips, as far as they exist.
    pub fn strips(&self, strips: Range<usize>) -> Range<usize> {
        let address = |strip: usize| {
            self.address + strip.min(self.geometry.strips()) * self.geometry.strip_bytes()
        };
        address(strips.start)..address(strips.end)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Prefetcher {
    /// The next line of the first stream of weights, and where that stream ends.
    next: usize,
    end: usize,
    stream_bytes: usize,
    /// Bytes of each stream that a turn adds, and the address up to which they are due.
    pace: usize,
    due: usize,
    pub results: Results,
}

/// Where the current tile's results will go. Each turn fetches one grain of floats there.
#[derive(Clone, Copy, Default)]
pub struct Results {
    pub address: usize,
    pub stride: usize,
    pub grains: usize,
}

impl Prefetcher {
    /// Prefetches `weights` evenly over `turns`.
    pub fn new(weights: Range<usize>, turns: usize) -> Self {
        let stream_bytes = weights.len().div_ceil(STREAMS * CACHE_LINE) * CACHE_LINE;
        let next = weights.start;
        let pace = stream_bytes.div_ceil(turns);
        Self { next, end: next + stream_bytes, stream_bytes, pace, due: next, ..Self::default() }
    }

    #[inline(always)]
    pub fn turn(&mut self) {
        self.due += self.pace;
        while self.next < self.due.min(self.end) {
            (0..STREAMS).for_each(|stream| prefetch(self.next + stream * self.stream_bytes));
            self.next += CACHE_LINE;
        }
        let Results { address, stride, grains } = &mut self.results;
        if *grains > 0 {
            prefetch_all_to_write(*address, GRAIN_BYTES);
            (*address, *grains) = (*address + *stride, *grains - 1);
        }
    }
}
