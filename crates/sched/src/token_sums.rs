//! A sum for each of a few tokens, such as a count or a bias, with no hashing and no allocation.

/// A sparse set: `places` may hold anything, and is believed only where `entries` agrees. That
/// makes it free to empty.
pub struct TokenSums {
    places: Vec<u32>,
    entries: Vec<(u32, f32)>,
}

impl TokenSums {
    pub fn bytes(vocabulary: usize) -> usize {
        vocabulary * (size_of::<u32>() + size_of::<(u32, f32)>())
    }

    pub fn new(vocabulary: usize) -> Self {
        Self { places: vec![0; vocabulary], entries: Vec::with_capacity(vocabulary) }
    }

    /// The token's sum, which starts at zero.
    pub fn entry(&mut self, token: u32) -> &mut f32 {
        let place = &mut self.places[token as usize];
        if self.entries.get(*place as usize).is_none_or(|entry| entry.0 != token) {
            *place = self.entries.len() as u32;
            self.entries.push((token, 0.0));
        }
        &mut self.entries[*place as usize].1
    }

    /// A place for every token, to use for anything while the set is empty.
    pub fn scratch(&mut self) -> &mut [u32] {
        debug_assert!(self.entries.is_empty());
        &mut self.places
    }

    /// Yields each token with its sum, and leaves the set empty.
    pub fn drain(&mut self) -> impl Iterator<Item = (u32, f32)> {
        self.entries.drain(..)
    }

    /// Yields each of `tokens` once, with how often it occurs.
    pub fn count(&mut self, tokens: &[u32]) -> impl Iterator<Item = (u32, f32)> {
        for &token in tokens {
            *self.entry(token) += 1.0;
        }
        self.drain()
    }
}
