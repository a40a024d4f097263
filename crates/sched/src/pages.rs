//! The KV cache's allocator (vLLM's block manager), which counts references to pages. One pool
//! serves encoder inputs and sequences alike.
//!
//! A page in the prefix cache's index stays there when it is freed, until it is allocated for
//! something else. Such pages are allocated last, least recently freed first. A page table that
//! holds one holds the pages before it too, and releases from its end, so no key ever names a page
//! that has left the index.

use std::ops::Range;

use ir::{PAGE_TOKENS, PageCopy};

use crate::Bounds;
use crate::free::FreeList;
use crate::index::{Lineage, PageKey, PrefixIndex};
use crate::window::Twins;

pub fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}

/// How many items two lists start with in common.
pub fn common_prefix(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// The pool of pages. Page tables change only through it, and a caller checks [`Self::free`] before
/// it allocates.
pub struct Pages {
    /// For each page, how many tables hold it.
    ref_counts: Vec<u32>,
    free: FreeList,
    /// The prefix cache's index, if prefix caching is on.
    pub index: Option<PrefixIndex>,
    pub twins: Option<Twins>,
    /// For each page, how many of its tokens the draft model has in its cache. Empty without one.
    drafted: Vec<u8>,
}

impl Pages {
    pub fn bytes(bounds: &Bounds) -> usize {
        let count = bounds.capacity.pages;
        let index = if bounds.reuses_prefixes() { PrefixIndex::bytes(count) } else { 0 };
        let drafted = bounds.draft_model.map_or(0, |_| count);
        count * size_of::<u32>() + drafted + FreeList::bytes(count) + index + Twins::bytes(bounds)
    }

    pub fn new(bounds: &Bounds) -> Self {
        let count = bounds.capacity.pages;
        let index = bounds.reuses_prefixes().then(|| PrefixIndex::new(count));
        Self {
            ref_counts: vec![0; count],
            free: FreeList::new(count),
            index,
            twins: Twins::new(bounds),
            drafted: vec![0; bounds.draft_model.map_or(0, |_| count)],
        }
    }

    /// How many pages are free, including those that only the prefix cache keeps.
    pub fn free(&self) -> usize {
        self.free.count()
    }

    pub fn used(&self) -> usize {
        self.ref_counts.len() - self.free()
    }

    /// How many leading pages of `tokens` are in use already, so that sharing them takes no free
    /// page.
    pub fn in_use(&self, lineage: Lineage, tokens: &[u32]) -> usize {
        let usable = self.cached(lineage, tokens, &[]).take(self.usable(lineage, tokens, &[]));
        usable.take_while(|&page| self.ref_counts[page as usize] > 0).count()
    }

    /// How many leading pages of `tokens` a sequence can skip, if it has the first ones in `table`. It
    /// can go on only from where the layers with a window still have all that they will read.
    pub fn usable(&self, lineage: Lineage, tokens: &[u32], table: &[u32]) -> usize {
        let Some(twins) = &self.twins else { return tokens.len() / PAGE_TOKENS };
        let (mut usable, mut whole_from) = (table.len(), 0);
        for (page, count) in self.cached(lineage, tokens, table).zip(table.len() + 1..) {
            if !twins.has(page) {
                whole_from = count;
            }
            if whole_from <= twins.needed(count * PAGE_TOKENS..0).start {
                usable = count;
            }
        }
        usable
    }

    /// The pages that the index has for `tokens`, after those in `table`.
    fn cached(&self, lineage: Lineage, tokens: &[u32], table: &[u32]) -> impl Iterator<Item = u32> {
        let mut page = table.last().copied();
        (table.len()..tokens.len() / PAGE_TOKENS).map_while(move |number| {
            page = self.index.as_ref()?.find(&PageKey::new(lineage, page, tokens, number));
            page
        })
    }

    pub fn is_shared(&self, page: u32) -> bool {
        self.ref_counts[page as usize] > 1
    }

    /// How many leading tokens of a table the draft model has in its cache.
    pub fn drafted(&self, table: &[u32]) -> usize {
        let mut counts = table.iter().map(|&page| usize::from(self.drafted[page as usize]));
        let whole = counts.clone().take_while(|&count| count == PAGE_TOKENS).count();
        whole * PAGE_TOKENS + counts.nth(whole).unwrap_or(0)
    }

    /// Notes that the draft model computes these positions of a table, and has all before them.
    pub fn mark_drafted(&mut self, table: &[u32], positions: Range<usize>) {
        let pages = table[..pages_for(positions.end)].iter().enumerate();
        for (number, &page) in pages.skip(positions.start / PAGE_TOKENS) {
            let count = &mut self.drafted[page as usize];
            *count = (*count).max((positions.end - number * PAGE_TOKENS).min(PAGE_TOKENS) as u8);
        }
    }

    /// Lengthens `table` until it has room for `tokens`.
    pub fn grow(&mut self, table: &mut Vec<u32>, tokens: usize) {
        while table.len() < pages_for(tokens) {
            table.push(self.take());
        }
    }

    /// Shortens `table` to at most `count` pages.
    pub fn truncate(&mut self, table: &mut Vec<u32>, count: usize) {
        table.drain(count.min(table.len())..).rev().for_each(|page| self.drop_ref(page));
    }

    pub fn release(&mut self, table: &mut Vec<u32>) {
        self.truncate(table, 0);
    }

    /// Makes `table` hold `shared` and nothing else.
    pub fn share(&mut self, table: &mut Vec<u32>, shared: &[u32]) {
        self.truncate(table, common_prefix(table, shared));
        for &page in &shared[table.len()..] {
            self.put(table, table.len(), page);
        }
    }

    /// Shares `page` as page `number` of a table, in place of another or just past its end.
    pub fn put(&mut self, table: &mut Vec<u32>, number: usize, page: u32) {
        self.add_ref(page);
        match table.get_mut(number) {
            Some(place) => self.drop_ref(std::mem::replace(place, page)),
            None => table.push(page),
        }
    }

    /// Copy-on-write: makes `page` safe to write to, replacing it with a copy if another table
    /// holds it.
    pub fn unshare(&mut self, page: &mut u32) -> Option<PageCopy> {
        let from = *page;
        self.is_shared(from).then(|| {
            self.drop_ref(from);
            *page = self.take();
            PageCopy { from, to: *page }
        })
    }

    fn take(&mut self) -> u32 {
        let page = self.free.first().expect("pages are counted before they are taken");
        if let Some(index) = &mut self.index {
            index.forget(page);
        }
        self.twins.iter_mut().for_each(|twins| twins.forget(page));
        if let Some(count) = self.drafted.get_mut(page as usize) {
            *count = 0;
        }
        self.add_ref(page);
        page
    }

    fn add_ref(&mut self, page: u32) {
        if self.ref_counts[page as usize] == 0 {
            self.free.remove(page);
        }
        self.ref_counts[page as usize] += 1;
    }

    fn drop_ref(&mut self, page: u32) {
        self.ref_counts[page as usize] -= 1;
        if self.ref_counts[page as usize] > 0 {
            return;
        }
        if self.index.as_ref().is_some_and(|index| index.contains(page)) {
            self.free.push_last(page);
        } else {
            self.free.push_first(page);
            self.twins.iter_mut().for_each(|twins| twins.forget(page));
        }
    }
}
