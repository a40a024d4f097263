//! One head's keys and values for one sequence, and fetching them before they are needed.

use std::ops::Range;

use ir::PAGE_TOKENS;

use crate::cache::{CacheShape, Half, Square, squares_per_head};
use crate::simd::{Element, prefetch};
use crate::sizes::CACHE_LINE;

/// The most of the next tile's history to prefetch. More would push the current tile's out of a
/// core's cache.
const AHEAD_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct History<'a, E> {
    cache: &'a [Square<E>],
    shape: CacheShape,
    layer: usize,
    /// The head's first square, and how many it has.
    first: usize,
    pub squares: usize,
    table: &'a [u32],
    /// The position at which `table` begins. Pages that have left the window are not in it.
    pub start: usize,
    pub length: usize,
}

impl<'a, E: Element> History<'a, E> {
    pub fn new(
        op: &ir::Attention,
        shape: CacheShape,
        cache: &'a [Square<E>],
        head: usize,
        table: &'a [u32],
        positions: Range<usize>,
    ) -> Self {
        let squares = squares_per_head(op.heads);
        let length = positions.end;
        let table = &table[positions.start / PAGE_TOKENS..length.div_ceil(PAGE_TOKENS)];
        let start = positions.start / PAGE_TOKENS * PAGE_TOKENS;
        Self { cache, shape, layer: op.layer, first: head * squares, squares, table, start, length }
    }

    #[inline(always)]
    pub fn pages(&self) -> usize {
        self.table.len()
    }

    /// One square of the KV cache. An index past the last square or page repeats the last, to fill
    /// out a tile.
    #[inline(always)]
    pub fn square(&self, half: Half, square: usize, page: usize) -> &'a Square<E> {
        let square = self.first + square.min(self.squares - 1);
        &self.cache
            [self.shape.index(self.layer, half, square, self.table[page.min(self.pages() - 1)])]
    }

    /// How many pages [`Prefetcher`] prefetches while the previous tile is computed.
    #[inline(always)]
    pub fn early_pages(&self) -> usize {
        self.pages().min(AHEAD_BYTES / (2 * self.squares * size_of::<Square<E>>()))
    }

    /// Prefetches one square of each of two pages. Four places at once draw more bandwidth than
    /// one.
    #[inline(always)]
    pub fn fetch(&self, square: usize, [near, far]: [usize; 2]) {
        let address = |half, page| self.square(half, square, page).as_ptr().addr();
        let (keys, values) = (Half::Keys, Half::Values);
        let starts =
            [address(keys, near), address(keys, far), address(values, near), address(values, far)];
        for offset in (0..size_of::<Square<E>>()).step_by(CACHE_LINE) {
            starts.into_iter().for_each(|start| prefetch(start + offset));
        }
    }
}

/// Prefetches the early pages of a history evenly, over a number of turns.
pub struct Prefetcher<'a, E> {
    history: Option<History<'a, E>>,
    /// Half the count of early pages, since both halves are prefetched at once.
    half: usize,
    page: usize,
    square: usize,
    /// Paces the prefetches: each turn adds `income`, and each prefetch costs `price`.
    credit: usize,
    income: usize,
    price: usize,
}

impl<'a, E: Element> Prefetcher<'a, E> {
    pub fn new(history: Option<History<'a, E>>, turns: usize) -> Self {
        let half = history.map_or(0, |history| history.early_pages().div_ceil(2));
        let income = history.map_or(0, |history| half * history.squares);
        Self { history, half, page: 0, square: 0, credit: 0, income, price: turns }
    }

    #[inline(always)]
    pub fn turn(&mut self) {
        self.credit += self.income;
        if self.credit >= self.price {
            self.spend();
        }
    }

    #[inline(always)]
    fn spend(&mut self) {
        let Some(history) = &self.history else { return };
        while self.credit >= self.price && self.page < self.half {
            history.fetch(self.square, [self.page, self.page + self.half]);
            (self.credit, self.square) = (self.credit - self.price, self.square + 1);
            if self.square == history.squares {
                (self.page, self.square) = (self.page + 1, 0);
            }
        }
    }
}
