//! The prefix cache's index, which finds a filled page by the tokens that it holds.

use std::hash::{BuildHasher, RandomState};
use std::iter::successors;

use ir::PAGE_TOKENS;

use crate::{Bounds, Job, Scope};

/// What a sequence's pages depend on, beside its tokens.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lineage {
    scope: Scope,
    pub is_extended: bool,
}

impl Lineage {
    pub fn new(bounds: &Bounds, job: &Job, length: usize) -> Self {
        Self { scope: job.scope, is_extended: bounds.layers.is_extended(length) }
    }
}

/// All that a page's contents depend on. The page before it is in the index too, so it stands for
/// every earlier token, exactly.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageKey {
    lineage: Lineage,
    previous: Option<u32>,
    tokens: [u32; PAGE_TOKENS],
}

impl PageKey {
    /// The key for page `number` of a sequence.
    pub fn new(lineage: Lineage, previous: Option<u32>, tokens: &[u32], number: usize) -> Self {
        Self { lineage, previous, tokens: tokens.as_chunks().0[number] }
    }
}

#[derive(Clone, Copy)]
struct Entry {
    key: PageKey,
    /// The next page in its bucket.
    next: Option<u32>,
}

/// A hash table that is chained through the pages themselves, so its size never changes.
pub struct PrefixIndex {
    /// Indexed by page. `None` for a page that is not in the prefix cache.
    entries: Vec<Option<Entry>>,
    buckets: Vec<Option<u32>>,
    /// Randomly keyed, because users choose the tokens. No result depends on it.
    hasher: RandomState,
}

impl PrefixIndex {
    pub fn bytes(pages: usize) -> usize {
        pages * (size_of::<Option<Entry>>() + size_of::<Option<u32>>())
    }

    pub fn new(pages: usize) -> Self {
        Self { entries: vec![None; pages], buckets: vec![None; pages], hasher: RandomState::new() }
    }

    pub fn contains(&self, page: u32) -> bool {
        self.entries[page as usize].is_some()
    }

    pub fn find(&self, key: &PageKey) -> Option<u32> {
        self.chain(self.bucket(key)).find(|&page| self.entry(page).key == *key)
    }

    /// Adds a page. Neither the page nor the key may be in the index already.
    pub fn insert(&mut self, page: u32, key: PageKey) {
        let bucket = self.bucket(&key);
        self.entries[page as usize] = Some(Entry { key, next: self.buckets[bucket].replace(page) });
    }

    pub fn forget(&mut self, page: u32) {
        let Some(Entry { key, next }) = self.entries[page as usize] else { return };
        let bucket = self.bucket(&key);
        let before = self.chain(bucket).find(|&other| self.entry(other).next == Some(page));
        match before.and_then(|before| self.entries[before as usize].as_mut()) {
            Some(before) => before.next = next,
            None => self.buckets[bucket] = next,
        }
        self.entries[page as usize] = None;
    }

    fn bucket(&self, key: &PageKey) -> usize {
        self.hasher.hash_one(key) as usize % self.buckets.len()
    }

    fn chain(&self, bucket: usize) -> impl Iterator<Item = u32> {
        successors(self.buckets[bucket], |&page| self.entry(page).next)
    }

    fn entry(&self, page: u32) -> &Entry {
        self.entries[page as usize].as_ref().expect("a chained page has an entry")
    }
}
