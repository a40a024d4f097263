//! Passes over one row of scores.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

use crate::simd::math::exp_negative;
use crate::simd::{Floats, LANES, Lanes, Simd};

pub const BANNED: f32 = f32::NEG_INFINITY;

/// A score for each token, and [`BANNED`] in the padding.
pub struct Scores<'a, S> {
    pub simd: S,
    pub vectors: &'a mut [Lanes],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ranked {
    pub key: f32,
    pub token: u32,
}

/// The highest key first, and among equals the lowest token. Adding zero makes -0 equal to 0.
pub fn by_rank(a: &Ranked, b: &Ranked) -> Ordering {
    (b.key + 0.0).total_cmp(&(a.key + 0.0)).then(a.token.cmp(&b.token))
}

/// What turns scores into log-probabilities, kept in two parts so that neither rounds the other.
#[derive(Clone, Copy, Default)]
pub struct Normalizer {
    largest: f32,
    log_sum: f32,
}

impl Normalizer {
    #[inline(always)]
    pub fn logprob(self, score: f32) -> f32 {
        if score == BANNED { BANNED } else { score - self.largest - self.log_sum }
    }

    /// The score that has this probability.
    pub fn score(self, probability: f32) -> f32 {
        probability.ln() + self.log_sum + self.largest
    }
}

impl<S: Simd> Scores<'_, S> {
    #[inline(always)]
    pub fn all(&mut self) -> &mut [f32] {
        self.vectors.as_flattened_mut()
    }

    #[inline(always)]
    pub fn get(&self, token: u32) -> f32 {
        self.vectors.as_flattened()[token as usize]
    }

    #[inline(always)]
    pub fn update(&mut self, change: impl Fn(f32) -> f32) {
        for score in self.all() {
            *score = change(*score);
        }
    }

    #[inline(always)]
    pub fn largest(&self) -> f32 {
        let mut largest = self.simd.splat(BANNED);
        for lanes in &*self.vectors {
            largest = largest.max(self.simd.load(lanes));
        }
        largest.largest()
    }

    #[inline(always)]
    pub fn normalizer(&self) -> Normalizer {
        let simd = self.simd;
        let largest = self.largest();
        // In two levels, or the largest terms would swallow thousands of small ones.
        let mut sum = 0.0;
        for vectors in self.vectors.chunks(16) {
            let mut sums = simd.splat(0.0);
            for lanes in vectors {
                sums = sums + exp_negative(simd, [simd.load(lanes) - simd.splat(largest)])[0];
            }
            sum += f64::from(sums.sum());
        }
        Normalizer { largest, log_sum: sum.ln() as f32 }
    }

    #[inline(always)]
    pub fn entropy(&self, normalizer: Normalizer) -> f32 {
        let simd = self.simd;
        let mut sum = 0.0;
        for lanes in &*self.vectors {
            let logprobs =
                simd.load(lanes) - simd.splat(normalizer.largest) - simd.splat(normalizer.log_sum);
            sum -= f64::from(
                (exp_negative(simd, [logprobs])[0] * logprobs.max(simd.splat(f32::MIN))).sum(),
            );
        }
        sum as f32
    }

    /// The tokens with a score above `floor`, keyed by it.
    #[inline(always)]
    pub fn above<'r>(&self, floor: f32, room: &'r mut [Ranked]) -> &'r mut [Ranked] {
        let mut count = 0;
        for (first, lanes) in (0..).step_by(LANES).zip(&*self.vectors) {
            if self.simd.load(lanes).any_above(self.simd.splat(floor)) {
                for (token, &key) in (first..).zip(lanes) {
                    room[count] = Ranked { key, token };
                    count += usize::from(key > floor);
                }
            }
        }
        &mut room[..count]
    }

    /// The best `count` tokens that are not banned, best first.
    #[inline(always)]
    pub fn best<'r>(&self, count: usize, room: &'r mut [Ranked]) -> &'r [Ranked] {
        let mut top_k = TopK::new(count, room);
        for (first, lanes) in (0..).step_by(LANES).zip(&*self.vectors) {
            if self.simd.load(lanes).any_above(self.simd.splat(top_k.floor)) {
                for (token, &key) in (first..).zip(lanes) {
                    top_k.offer(Ranked { key, token });
                }
            }
        }
        top_k.finish()
    }
}

/// Keeps the best of the tokens that it is offered in ascending order, in linear time.
pub struct TopK<'r> {
    wanted: usize,
    room: &'r mut [Ranked],
    held: usize,
    /// A token is kept only if its key is above this.
    pub floor: f32,
}

impl<'r> TopK<'r> {
    /// `room` is scratch space, with a place for every token.
    pub fn new(wanted: usize, room: &'r mut [Ranked]) -> Self {
        Self { wanted, room, held: 0, floor: if wanted == 0 { f32::INFINITY } else { BANNED } }
    }

    #[inline(always)]
    pub fn offer(&mut self, ranked: Ranked) {
        if ranked.key > self.floor {
            self.room[self.held] = ranked;
            self.held += 1;
            if self.held == 2 * self.wanted {
                self.cull();
            }
        }
    }

    fn cull(&mut self) {
        self.floor = self.room[..self.held].select_nth_unstable_by(self.wanted - 1, by_rank).1.key;
        self.held = self.wanted;
    }

    pub fn finish(self) -> &'r [Ranked] {
        self.room[..self.held].sort_unstable_by(by_rank);
        &self.room[..self.held.min(self.wanted)]
    }
}
