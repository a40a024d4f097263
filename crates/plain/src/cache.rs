//! The paged cache. Reading a slot that was never written is a fault.

use std::collections::HashMap;

use ir::{Fault, PAGE_TOKENS, PageCopy};

/// A token's key heads and then its value heads, by layer and slot.
type Page = HashMap<(usize, usize), Vec<f32>>;

/// One pool.
pub struct Cache {
    pages: Vec<Page>,
}

impl Cache {
    pub fn new(pages: usize) -> Self {
        Self { pages: vec![Page::new(); pages] }
    }

    pub fn copy(&mut self, PageCopy { from, to }: PageCopy) {
        self.pages[to as usize] = self.pages[from as usize].clone();
    }

    pub fn write(&mut self, table: &[u32], layer: usize, position: usize, entry: &[f32]) {
        let page = table[position / PAGE_TOKENS] as usize;
        self.pages[page].insert((layer, position % PAGE_TOKENS), entry.to_vec());
    }

    pub fn read(&self, table: &[u32], layer: usize, position: usize) -> Result<&[f32], Fault> {
        let page = table[position / PAGE_TOKENS] as usize;
        let slot = position % PAGE_TOKENS;
        let entry = self.pages[page].get(&(layer, slot)).map(Vec::as_slice);
        entry.ok_or_else(|| Fault(format!("slot {slot} of page {page} is empty in layer {layer}")))
    }
}
