//! The cache's pages, counted by reference. One pool serves encoder inputs and sequences alike.

use ir::{PAGE_TOKENS, PageCopy};

pub fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}

/// How many items two lists start with in common.
pub fn common_prefix(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// Page tables change only through this, and callers look at [`Self::free`] before they take.
pub struct Pages {
    /// For each page, how many tables hold it.
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Pages {
    pub fn bytes(count: usize) -> usize {
        2 * count * size_of::<u32>()
    }

    pub fn new(count: usize) -> Self {
        Self { holders: vec![0; count], free: (0..count as u32).rev().collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn used(&self) -> usize {
        self.holders.len() - self.free.len()
    }

    /// Lengthens `table` until it has room for `tokens`.
    pub fn grow(&mut self, table: &mut Vec<u32>, tokens: usize) {
        while table.len() < pages_for(tokens) {
            table.push(self.take());
        }
    }

    /// Makes `table` hold `shared` and nothing else.
    pub fn share(&mut self, table: &mut Vec<u32>, shared: &[u32]) {
        let kept = common_prefix(table, shared);
        for page in table.drain(kept..).rev() {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
        for &page in &shared[kept..] {
            self.holders[page as usize] += 1;
            table.push(page);
        }
    }

    pub fn release(&mut self, table: &mut Vec<u32>) {
        self.share(table, &[]);
    }

    /// Makes `page` safe to write to, replacing it with a copy if another table holds it.
    pub fn unshare(&mut self, page: &mut u32) -> Option<PageCopy> {
        let from = *page;
        (self.holders[from as usize] > 1).then(|| {
            self.holders[from as usize] -= 1;
            *page = self.take();
            PageCopy { from, to: *page }
        })
    }

    fn take(&mut self) -> u32 {
        let page = self.free.pop().expect("pages are counted before they are taken");
        self.holders[page as usize] = 1;
        page
    }
}
