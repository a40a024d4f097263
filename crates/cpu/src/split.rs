//! A range cut into the fewest parts of at most some size, all nearly equal.

use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Split {
    pub start: usize,
    pub parts: usize,
    /// The size of a short part, and how many parts before those are longer by one.
    size: usize,
    longer: usize,
}

impl Split {
    /// `range` must not be empty.
    pub fn new(range: Range<usize>, most: usize) -> Self {
        let parts = range.len().div_ceil(most);
        Self { start: range.start, parts, size: range.len() / parts, longer: range.len() % parts }
    }

    #[inline(always)]
    pub fn part(self, index: usize) -> Range<usize> {
        let start = self.start + index * self.size + index.min(self.longer);
        start..start + self.size + usize::from(index < self.longer)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |index| self.part(index))
    }
}
