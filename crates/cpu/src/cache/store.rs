//! Writing a step's keys and values into their pages.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ir::{Heads, Memory, PAGE_TOKENS, Store};

use super::{Format, Half, Paging, Square, squares_per_head, with_format, zero_padded};
use crate::disjoint::Disjoint;
use crate::rows::Rows;
use crate::simd::{LANES, Lanes, Simd, prefetch_all, prefetch_all_to_write};
use crate::sizes::padded;
use crate::workers::Workers;

/// Rows that go into one page, from `slot` on.
struct Place {
    rows: Range<usize>,
    page: u32,
    slot: usize,
}

impl Paging<'_> {
    /// The rows of a span have consecutive positions.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = Place> {
        self.spans.iter().flat_map(move |span| {
            let mut row = span.rows.start;
            std::iter::from_fn(move || {
                let position = *self.positions[..span.rows.end].get(row)? as usize;
                let page = self.pages[span.pages.clone()][position / PAGE_TOKENS];
                let slot = position % PAGE_TOKENS;
                let rows = row..span.rows.end.min(row + PAGE_TOKENS - slot);
                row = rows.end;
                Some(Place { rows, page, slot })
            })
        })
    }
}

pub fn store(workers: &mut Workers, op: &Store, paging: Paging, input: &Rows, cache: &mut [u8]) {
    with_format!(workers.isa, paging.shape.precision, op.memory, |format| {
        let cache = Disjoint::new(cast_slice_mut(cache).as_chunks_mut().0.as_chunks_mut().0);
        Writer { format, op, paging, input, cache }.run(workers);
    });
}

struct Writer<'a, F: Format> {
    format: F,
    op: &'a Store,
    paging: Paging<'a>,
    input: &'a Rows<'a>,
    cache: Disjoint<'a, Square<F::Element>>,
}

impl<F: Format> Writer<'_, F> {
    /// Two sequences may write the same keys to a page that they share, so a task is a head.
    fn run(&self, workers: &mut Workers) {
        workers.run(self.op.heads.key_value, |heads, _| {
            for head in heads {
                self.format.simd().enter(
                    #[inline(always)]
                    || {
                        let mut places = self.paging.places().peekable();
                        while let Some(place) = places.next() {
                            for half in [Half::Keys, Half::Values] {
                                if let Some(next) = places.peek() {
                                    self.prefetch(next, half, head);
                                }
                                // SAFETY: each head is given out once.
                                unsafe { self.write(&place, half, head) };
                            }
                        }
                    },
                );
            }
        });
    }

    #[inline(always)]
    fn column(&self, half: Half, head: usize) -> usize {
        let Heads { key_value, size, .. } = self.op.heads;
        self.op.column + (half as usize * key_value + head) * size
    }

    #[inline(always)]
    fn columns(&self, row: usize, half: Half, head: usize) -> &[f32] {
        &self.input.row(row)[self.column(half, head)..][..self.op.heads.size]
    }

    #[inline(always)]
    fn index(&self, half: Half, head: usize, part: usize, page: u32) -> usize {
        let square = head * squares_per_head(self.op.heads) + part;
        self.paging.shape.index(self.op.layer, half, square, page)
    }

    /// A head's rows lie too far apart for the processor to foresee.
    #[inline(always)]
    fn prefetch(&self, place: &Place, half: Half, head: usize) {
        place.rows.clone().for_each(|row| prefetch_all(self.columns(row, half, head)));
        for part in 0..squares_per_head(self.op.heads) {
            let address = self.cache.address(self.index(half, head, part, place.page));
            let step = F::DEPTH * size_of::<Lanes<F::Element>>();
            match (half, place.rows.len()) {
                (Half::Values, 1) => {
                    prefetch_all_to_write(address + place.slot / F::DEPTH * step, step)
                }
                _ => prefetch_all_to_write(address, size_of::<Square<F::Element>>()),
            }
        }
    }

    /// # Safety
    ///
    /// Nothing else may use this head's squares.
    #[inline(always)]
    unsafe fn write(&self, &Place { ref rows, page, slot }: &Place, half: Half, head: usize) {
        let format = self.format;
        // An encoder's input is stored at once, so nothing follows it in its last page.
        let is_whole = rows.len() == PAGE_TOKENS || slot == 0 && self.op.memory == Memory::Source;
        for part in 0..squares_per_head(self.op.heads) {
            // SAFETY: the caller's promise.
            let square = unsafe { &mut self.cache.part(self.index(half, head, part, page), 1)[0] };
            let columns = |row| &self.columns(row, half, head)[part * LANES..];
            if is_whole {
                let mut tokens = [[0.0; LANES]; LANES];
                if (part + 1) * LANES <= self.op.heads.size {
                    let all: &[f32] = self.input.rows(rows.clone());
                    let first = self.column(half, head) + part * LANES;
                    for (token, row) in
                        tokens.iter_mut().zip(all.chunks_exact(padded(self.input.width)))
                    {
                        token.copy_from_slice(&row[first..first + LANES]);
                    }
                } else {
                    for (token, row) in tokens.iter_mut().zip(rows.clone()) {
                        *token = zero_padded(columns(row));
                    }
                }
                match half {
                    Half::Keys => format.write(&format.simd().transpose(&tokens), square),
                    Half::Values => format.write(&tokens, square),
                }
                continue;
            }
            for (slot, row) in (slot..PAGE_TOKENS).zip(rows.clone()) {
                let numbers = format.round(&zero_padded(columns(row)));
                match half {
                    Half::Keys => (0..LANES).for_each(|at| *F::at(square, at, slot) = numbers[at]),
                    Half::Values => {
                        (0..LANES).for_each(|at| *F::at(square, slot, at) = numbers[at])
                    }
                }
            }
        }
    }
}
