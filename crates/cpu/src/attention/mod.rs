//! Attention over the paged cache, for prompts and for decoding alike.
//!
//! A task is a tile of queries that share a key-value head and a page table: neighbouring rows,
//! the heads of a group, or the beams over one source. Its scores are the only ones that exist,
//! so memory is linear in the length. Each query sums its keys in the order of their positions,
//! and keys that it may not see add nothing, so its result does not depend on the tile.

mod history;
mod products;
mod softmax;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ir::{Bias, Heads, PAGE_TOKENS, Span};

use self::history::{History, Prefetcher};
use crate::cache::{Format, Paging, Square, squares_per_head, with_format, zero_padded};
use crate::disjoint::Disjoint;
use crate::pool::Tasks;
use crate::rows::Rows;
use crate::simd::{
    Element, Floats, LANES, Lanes, MAX_TILE_ROWS, Simd, prefetch_all, prefetch_all_to_write,
    with_tile,
};
use crate::sizes::padded;
use crate::workers::Workers;

/// The scratch that each thread needs for sequences of up to `length` tokens.
pub fn scratch_bytes(heads: Heads, length: usize) -> usize {
    MAX_TILE_ROWS * (squares_per_head(heads) + length.div_ceil(PAGE_TOKENS)) * size_of::<Lanes>()
}

pub struct Attention<'a> {
    pub op: &'a ir::Attention,
    pub paging: Paging<'a>,
    /// The table or the slopes of the operation's bias.
    pub bias: &'a [f32],
    pub sinks: Option<&'a [f32]>,
    pub query: &'a Rows<'a>,
    pub cache: &'a [u8],
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
    position: usize,
    /// The positions of the keys that the query attends to, from `first` up to `end`.
    first: usize,
    end: usize,
}

/// The queries that one task computes, which share a history of keys and values.
struct Tile<'a, E> {
    task: usize,
    queries: [Query; MAX_TILE_ROWS],
    count: usize,
    /// The pages that any of its queries sees.
    history: History<'a, E>,
    /// Whether this tile is the first to read these pages, so they are likely to be in main memory.
    cold: bool,
}

/// Finds each task's tile. Tasks go by span and then by key-value head, so that a thread mostly has
/// the rows that it had in the operations before.
#[derive(Clone, Copy)]
struct Tiles<'a, E> {
    attention: &'a Attention<'a>,
    cache: &'a [Square<E>],
    /// The most queries in a tile.
    size: usize,
    /// The span that the last search found, and its first tile. Tasks mostly come in order, so the
    /// next search starts there.
    found: (usize, usize),
}

impl<'a, E: Element> Tiles<'a, E> {
    fn new(attention: &'a Attention<'a>, cache: &'a [Square<E>], size: usize) -> Self {
        Self { attention, cache, size, found: (0, 0) }
    }

    /// A span's tiles for one key-value head.
    #[inline(always)]
    fn count(&self, span: &Span) -> usize {
        (span.rows.len() * self.attention.op.heads.group()).div_ceil(self.size)
    }

    fn get(&mut self, task: usize) -> Tile<'a, E> {
        let Attention { op, paging, .. } = *self.attention;
        let tasks = |span: usize| op.heads.key_value * self.count(&paging.spans[span]);
        let (mut span, mut passed) = if task < self.found.1 { (0, 0) } else { self.found };
        while task >= passed + tasks(span) {
            (span, passed) = (span + 1, passed + tasks(span));
        }
        self.found = (span, passed);
        let span = &paging.spans[span];
        let key_value_head = (task - passed) / self.count(span);
        let first = (task - passed) % self.count(span) * self.size;
        let group = op.heads.group();
        let count = self.size.min(span.rows.len() * group - first);
        let mut queries = [Query::default(); MAX_TILE_ROWS];
        let mut row = span.rows.start + first / group;
        let mut member = first % group;
        for query in &mut queries[..count] {
            let position = paging.positions[row] as usize;
            let Range { start: first, end } = op.visible(position, span.length);
            *query = Query { row, head: key_value_head * group + member, position, first, end };
            (row, member) = if member + 1 < group { (row, member + 1) } else { (row + 1, 0) };
        }
        let pages = &paging.pages[span.pages.clone()];
        let visible = queries[0].first..queries[count - 1].end;
        let history = History::new(op, paging.shape, self.cache, key_value_head, pages, visible);
        Tile { task, queries, count, history, cold: first == 0 }
    }
}

impl Attention<'_> {
    pub fn run(&self, workers: &mut Workers, output: Rows) {
        let output = Disjoint::new(output.values);
        with_format!(workers.isa, self.paging.shape.precision, self.op.memory, |format| {
            self.share(format, workers, &output);
        });
    }

    fn share<F: Format>(&self, format: F, workers: &mut Workers, output: &Disjoint<f32>) {
        let cache = cast_slice(self.cache).as_chunks().0.as_chunks().0;
        let tiles = Tiles::new(self, cache, F::Simd::TILE_ROWS);
        let per_head: usize = self.paging.spans.iter().map(|span| tiles.count(span)).sum();
        workers.run(self.op.heads.key_value * per_head, |tasks, scratch| {
            // SAFETY: each task is given out once.
            unsafe { self.run_tasks(format, tasks, tiles, cast_slice_mut(scratch), output) }
        });
    }

    /// # Safety
    ///
    /// No other thread may have any of these tasks.
    unsafe fn run_tasks<F: Format>(
        &self,
        format: F,
        mut tasks: Tasks,
        mut tiles: Tiles<F::Element>,
        scratch: &mut [Lanes],
        output: &Disjoint<f32>,
    ) {
        let mut next: Option<Tile<F::Element>> = None;
        while let Some(task) = tasks.next() {
            let foreseen = next.take().filter(|tile| tile.task == task);
            let is_foreseen = foreseen.is_some();
            let tile = foreseen.unwrap_or_else(|| tiles.get(task));
            next = tasks.likely_next().map(|task| tiles.get(task));
            if !is_foreseen {
                Prefetcher::new(Some(tile.history), 1).turn();
            }
            for query in next.iter().flat_map(|tile| &tile.queries[..tile.count]) {
                prefetch_all(self.columns(query));
            }
            let cold = next.as_ref().filter(|tile| tile.cold).map(|tile| tile.history);
            let mut prefetcher = Prefetcher::new(cold, 2 * tile.history.pages());
            // SAFETY: each query of each row is in one tile only.
            unsafe { self.attend(format, &tile, &mut prefetcher, scratch, output) };
        }
    }

    #[inline(always)]
    fn columns(&self, query: &Query) -> &[f32] {
        &self.query.row(query.row)[query.head * self.op.heads.size..][..self.op.heads.size]
    }

    /// # Safety
    ///
    /// Nothing else may use the part of `output` that belongs to the tile's queries.
    unsafe fn attend<F: Format>(
        &self,
        format: F,
        tile: &Tile<F::Element>,
        prefetcher: &mut Prefetcher<F::Element>,
        scratch: &mut [Lanes],
        output: &Disjoint<f32>,
    ) {
        let simd = format.simd();
        let Heads { query: heads, size, .. } = self.op.heads;
        let queries = &tile.queries[..tile.count];
        let history = &tile.history;
        // Both are `[square or page][query]`. The first holds the queries, and later the results.
        let (vectors, scores) = scratch.split_at_mut(history.squares * queries.len());
        let scores = &mut scores[..history.pages() * queries.len()];
        // SAFETY: the caller's promise.
        let results = |query: &Query| unsafe {
            output.part(query.row * padded(heads * size) + query.head * size, size)
        };
        simd.enter(
            #[inline(always)]
            || {
                for (index, query) in queries.iter().enumerate() {
                    let results = results(query);
                    prefetch_all_to_write(results.as_ptr().addr(), size_of_val(results));
                    for (square, columns) in self.columns(query).chunks(LANES).enumerate() {
                        vectors[square * queries.len() + index] =
                            format.factors(simd.load(&zero_padded(columns)));
                    }
                }
            },
        );
        with_tile!(F::Simd, F::Simd::TILE_ROWS, queries.len(), |ROWS, VECTORS| simd.enter(
            #[inline(always)]
            || products::score::<F, ROWS, VECTORS>(format, history, prefetcher, vectors, scores)
        ));
        if let Bias::Disentangled { reach, table: _ } = self.op.bias {
            simd.enter(
                #[inline(always)]
                || products::add_disentangled(format, self, reach, history, queries, scores),
            );
        }
        let sums = softmax::exponentiate(format, self, queries, history.start, scores);
        let common = products::seen_by_all::<F>(history, queries);
        let mix_each = |steps: Range<usize>, mixed: &mut [Lanes]| {
            simd.enter(
                #[inline(always)]
                || products::mix_each(format, history, queries, steps, scores, mixed),
            )
        };
        simd.enter(
            #[inline(always)]
            || vectors.fill([0.0; LANES]),
        );
        if common.start > 0 {
            mix_each(0..common.start, vectors);
        }
        with_tile!(F::Simd, F::Simd::TILE_ROWS, queries.len(), |ROWS, VECTORS| simd.enter(
            #[inline(always)]
            || products::mix::<F, ROWS, VECTORS>(
                format,
                history,
                prefetcher,
                common.clone(),
                scores,
                vectors
            )
        ));
        if history.start + common.end * F::DEPTH < history.length {
            mix_each(common.end..usize::MAX, vectors);
        }
        simd.enter(
            #[inline(always)]
            || {
                for (index, query) in queries.iter().enumerate() {
                    let factor = simd.splat(sums[index].recip());
                    for (square, columns) in results(query).chunks_mut(LANES).enumerate() {
                        let mixed = simd.load(&vectors[square * queries.len() + index]);
                        let lanes = (mixed * factor).lanes();
                        match columns.first_chunk_mut() {
                            Some(whole) => *whole = lanes,
                            None => columns.copy_from_slice(&lanes[..columns.len()]),
                        }
                    }
                }
            },
        );
    }
}
