//! The filters of [`Sampling`]. All but one come down to a lowest score, found with little sorting.

use ir::Sampling;

use super::scores::{BANNED, Ranked, Scores, by_rank};
use crate::simd::Simd;

#[inline(always)]
pub fn filter<S: Simd>(scores: &mut Scores<S>, sampling: &Sampling, room: &mut [Ranked]) {
    let Sampling { temperature, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, keep } =
        *sampling;
    let keep = keep as usize;
    if temperature != 1.0 {
        scores.update(|score| score / temperature);
    }
    if top_k > 0 {
        ban_below(scores, f32::INFINITY, keep.max(top_k as usize), room);
    }
    if top_p < 1.0 {
        ban_below(scores, nucleus_floor(scores, top_p, room), keep, room);
    }
    if min_p > 0.0 {
        ban_below(scores, scores.largest() + min_p.ln(), keep, room);
    }
    if typical_p < 1.0 {
        ban_atypical(scores, typical_p, keep, room);
    }
    if 0.0 < epsilon_cutoff && epsilon_cutoff < 1.0 {
        ban_below(scores, scores.normalizer().score(epsilon_cutoff), keep, room);
    }
    if 0.0 < eta_cutoff && eta_cutoff < 1.0 {
        let normalizer = scores.normalizer();
        let eta = eta_cutoff.min(eta_cutoff.sqrt() * (-scores.entropy(normalizer)).exp());
        ban_below(scores, normalizer.score(eta), keep, room);
    }
}

/// Bans the tokens that score below `floor`, except the best `keep` and any that tie with them.
#[inline(always)]
fn ban_below<S: Simd>(scores: &mut Scores<S>, floor: f32, keep: usize, room: &mut [Ranked]) {
    let floor = floor.min(scores.best(keep, room).last().map_or(BANNED, |last| last.key));
    scores.update(|score| if score < floor { BANNED } else { score });
}

/// The lowest score among the fewest tokens whose probabilities add up to `mass`.
#[inline(always)]
fn nucleus_floor<S: Simd>(scores: &Scores<S>, mass: f32, room: &mut [Ranked]) -> f32 {
    let normalizer = scores.normalizer();
    // All the tokens this unlikely together cannot make up the rest, so none needs sorting.
    let negligible = normalizer.score((1.0 - mass) / (2 * room.len()) as f32).next_down();
    let likely = scores.above(negligible, room);
    likely.sort_unstable_by(by_rank);
    let logprobs = likely.iter().map(|ranked| normalizer.logprob(ranked.key));
    likely.get(reaching(mass, logprobs)).map_or(negligible, |last| last.key)
}

/// Keeps the tokens whose surprise is nearest the entropy, until they add up to `mass`.
#[inline(always)]
fn ban_atypical<S: Simd>(scores: &mut Scores<S>, mass: f32, keep: usize, room: &mut [Ranked]) {
    let normalizer = scores.normalizer();
    let entropy = scores.entropy(normalizer);
    let left = scores.above(BANNED, room);
    for ranked in &mut *left {
        ranked.key = -(normalizer.logprob(ranked.key) + entropy).abs();
    }
    left.sort_unstable_by(by_rank);
    let logprobs = left.iter().map(|ranked| normalizer.logprob(scores.get(ranked.token)));
    let Some(last) = left.get(reaching(mass, logprobs)) else { return };
    for ranked in left.iter().skip(keep).filter(|ranked| ranked.key < last.key) {
        scores.all()[ranked.token as usize] = BANNED;
    }
}

/// The index at which the probabilities first add up to `mass`, or their count if they never do.
fn reaching(mass: f32, logprobs: impl Iterator<Item = f32>) -> usize {
    let mut sum = 0.0;
    let short = logprobs.take_while(|logprob| {
        sum += f64::from(logprob.exp());
        sum < f64::from(mass)
    });
    short.count()
}
