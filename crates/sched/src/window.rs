//! The pool of the layers that attend within a sliding window, where it is smaller than the main one.
//!
//! Page tables name only pages of the main pool. Each of those may have a *twin* here, which it gets
//! when it is first written. Twins are reused least recently needed first, so one that has left every
//! window lasts as long as there is room, and serves the prefix cache.
//!
//! Each step first marks every twin that a running sequence still needs. Admission keeps the jobs'
//! [claims](Bounds::claim) within the pool, so a twin that is marked is never the oldest.

use std::ops::Range;

use ir::{PAGE_TOKENS, PageCopy, Step, first_in_window};

use crate::free::FreeList;
use crate::group::{SequenceGroup, State};
use crate::pages::pages_for;
use crate::{Bounds, Job};

impl Bounds {
    /// The window, if its pool is smaller. Otherwise both pools number their pages alike.
    pub(crate) fn own_window(&self) -> Option<usize> {
        self.layers.window.filter(|_| self.capacity.window_pages < self.capacity.pages)
    }

    /// The most twins that one sequence needs, apart from those that [`Self::spare_twins`] covers. A
    /// window may start and end within a page, and is read from an even one.
    pub const fn window_claim(window: usize) -> usize {
        window.div_ceil(PAGE_TOKENS) + 3
    }

    /// The twins that are kept for the whole pages that a step of so many rows writes.
    pub const fn spare_twins(decoder_rows: usize) -> usize {
        decoder_rows / PAGE_TOKENS
    }

    /// The twins that the jobs may claim between them.
    pub(crate) fn claimable(&self) -> usize {
        self.capacity.window_pages.saturating_sub(Self::spare_twins(self.capacity.decoder_rows))
    }

    /// The most twins that a job needs in a step, while its sequences have up to `length` tokens.
    pub(crate) fn claim(&self, job: &Job, length: usize) -> usize {
        let Some(window) = self.own_window() else { return 0 };
        let shared = job.before_fork() / PAGE_TOKENS;
        let own = pages_for(length.min(job.prompt.len() + job.max_new_tokens)) + 1 - shared;
        (shared + job.width() * own).min(job.width() * Self::window_claim(window))
    }
}

pub struct Twins {
    window: usize,
    /// For each page of the main pool.
    twins: Vec<Option<u32>>,
    /// For each twin.
    pages: Vec<Option<u32>>,
    /// Every twin, the first to be reused first.
    order: FreeList,
}

impl Twins {
    pub fn bytes(bounds: &Bounds) -> usize {
        let (pages, twins) = (bounds.capacity.pages, bounds.capacity.window_pages);
        bounds
            .own_window()
            .map_or(0, |_| (pages + twins) * size_of::<Option<u32>>() + FreeList::bytes(twins))
    }

    pub fn new(bounds: &Bounds) -> Option<Self> {
        let (window, twins) = (bounds.own_window()?, bounds.capacity.window_pages);
        Some(Self {
            window,
            twins: vec![None; bounds.capacity.pages],
            pages: vec![None; twins],
            order: FreeList::new(twins),
        })
    }

    pub fn has(&self, page: u32) -> bool {
        self.twins[page as usize].is_some()
    }

    /// The entries of a page table that must have twins for these positions to be computed.
    pub fn needed(&self, positions: Range<usize>) -> Range<usize> {
        first_in_window(positions.start, self.window)..pages_for(positions.end)
    }

    /// Frees the twin of a page whose tokens are gone.
    pub fn forget(&mut self, page: u32) {
        if let Some(twin) = self.twins[page as usize].take() {
            self.pages[twin as usize] = None;
            self.order.remove(twin);
            self.order.push_first(twin);
        }
    }

    /// Gives `heir` the twin of a page with the same tokens that it replaces, if it has none.
    pub fn inherit(&mut self, heir: u32, page: u32) {
        if !self.has(heir)
            && let Some(twin) = self.twins[page as usize].take()
        {
            (self.twins[heir as usize], self.pages[twin as usize]) = (Some(twin), Some(heir));
        }
    }

    /// Adds this pool's copies and page tables to a step that is otherwise complete.
    pub fn complete(&mut self, step: &mut Step, running: &[SequenceGroup]) {
        let holders = running.iter().filter(|group| group.state != State::Evicted);
        for sequence in holders.flat_map(SequenceGroup::sequences) {
            let needed = self.needed(sequence.computed..sequence.computed);
            sequence.table[needed].iter().for_each(|&page| self.mark(page));
        }
        // The sequences that have rows in this step count those as computed already.
        let Step { decoder, pages, copies, window_pages, window_copies, .. } = step;
        let tables = decoder
            .own
            .iter()
            .map(|span| (span.pages.start, span.length - span.rows.len()..span.length));
        for (start, positions) in tables.clone() {
            pages[start..][self.needed(positions)].iter().for_each(|&page| self.mark(page));
        }
        for &PageCopy { from, to } in &*copies {
            window_copies.push(PageCopy { from: self.twin_of(from), to: self.twin_of(to) });
        }
        window_pages.resize(pages.len(), 0);
        for (start, positions) in tables {
            self.needed(positions)
                .for_each(|at| window_pages[start + at] = self.twin_of(pages[start + at]));
        }
    }

    fn mark(&mut self, page: u32) {
        if let Some(twin) = self.twins[page as usize] {
            self.order.remove(twin);
            self.order.push_last(twin);
        }
    }

    /// Takes the oldest twin if the page has none.
    fn twin_of(&mut self, page: u32) -> u32 {
        self.twins[page as usize].unwrap_or_else(|| {
            let twin = self.order.first().expect("the pool has pages");
            if let Some(former) = self.pages[twin as usize].replace(page) {
                self.twins[former as usize] = None;
            }
            self.twins[page as usize] = Some(twin);
            self.mark(page);
            twin
        })
    }
}
