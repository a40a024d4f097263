//! A model that is only a hash: any change to its input changes every logit.

pub fn mix(state: u64, value: u64) -> u64 {
    let bits = (state ^ value).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (bits ^ (bits >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_left(31)
}

pub fn digest(cells: impl Iterator<Item = u64>) -> u64 {
    cells.fold(0, mix)
}

/// What the cache holds for one token. `source` is the digest of the encoder's cells, or zero.
pub fn cell(source: u64, position: usize, token: u32) -> u64 {
    mix(mix(source, position as u64), token.into())
}

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub vocabulary: usize,
    /// About one row in this many has a NaN.
    pub breaks_every: Option<u64>,
    /// Added to the logit of the token that is one more than the last. Eight outweighs the hash,
    /// so that the model just counts; less makes text that repeats itself now and then.
    pub habit: f32,
}

impl Model {
    pub fn logits(&self, digest: u64, last: u32) -> Vec<f32> {
        let logit = |token| (mix(digest, token) >> 44) as f32 / (1 << 17) as f32 - 4.0;
        let mut logits: Vec<_> = (0..self.vocabulary as u64).map(logit).collect();
        logits[(last as usize + 1) % self.vocabulary] += self.habit;
        if self.breaks_every.is_some_and(|period| digest.is_multiple_of(period)) {
            logits[0] = f32::NAN;
        }
        logits
    }

    /// The logits after `history`, with no cache.
    pub fn forward(&self, source: &[u32], history: &[u32]) -> Vec<f32> {
        let whole = |source, tokens: &[u32]| {
            digest(tokens.iter().enumerate().map(|(at, &token)| cell(source, at, token)))
        };
        self.logits(whole(whole(0, source), history), history[history.len() - 1])
    }

    /// A stand-in for a grammar. Its last word is sometimes missing or surplus.
    pub fn mask(&self, seed: u64, generated: usize) -> Vec<u32> {
        let state = mix(seed, generated as u64);
        let words = self.vocabulary.div_ceil(32) + (state % 3) as usize - 1;
        (0..words.max(1) as u64).map(|word| mix(state, word) as u32).collect()
    }
}
