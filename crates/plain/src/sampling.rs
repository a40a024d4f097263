//! The filters of [`Sampling`], each as its warper in transformers has it.

use ir::Sampling;

use crate::math::{log_softmax, max, softmax, sum};

pub const BANNED: f32 = f32::NEG_INFINITY;

/// Tokens in falling order of score. Ties go to the lower token.
pub fn best_first(scores: &[f32]) -> Vec<usize> {
    let mut tokens: Vec<_> = (0..scores.len()).collect();
    // Adding zero makes the two zeros equal.
    tokens.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    tokens
}

pub fn filter(scores: &mut [f32], sampling: &Sampling) {
    let Sampling { temperature, top_k, top_p, min_p, typical_p, .. } = *sampling;
    let Sampling { epsilon_cutoff, eta_cutoff, keep, .. } = *sampling;
    let keep = keep as usize;
    if max(scores) == BANNED {
        return;
    }
    scores.iter_mut().for_each(|score| *score /= temperature);
    if top_k > 0 {
        let least = nth_best(scores, keep.max(top_k as usize));
        scores.iter_mut().filter(|score| **score < least).for_each(|score| *score = BANNED);
    }
    if top_p < 1.0 {
        nucleus(scores, top_p, keep);
    }
    if min_p > 0.0 {
        let probabilities = softmax(scores);
        let least = min_p * max(&probabilities);
        ban_after(scores, &best_first(scores), keep, |token| probabilities[token] < least);
    }
    if typical_p < 1.0 {
        typical(scores, typical_p, keep);
    }
    if 0.0 < epsilon_cutoff && epsilon_cutoff < 1.0 {
        cut_off(scores, epsilon_cutoff, keep);
    }
    if 0.0 < eta_cutoff && eta_cutoff < 1.0 {
        cut_off(scores, eta_cutoff.min(eta_cutoff.sqrt() * (-entropy(scores)).exp()), keep);
    }
}

/// The `n`th highest score, counting from one.
fn nth_best(scores: &[f32], n: usize) -> f32 {
    scores[best_first(scores)[n.min(scores.len()) - 1]]
}

/// Bans those tokens that are `unwanted`, except for the first `keep` of `order`.
fn ban_after(scores: &mut [f32], order: &[usize], keep: usize, unwanted: impl Fn(usize) -> bool) {
    let banned = order.iter().skip(keep).filter(|&&token| unwanted(token));
    banned.for_each(|&token| scores[token] = BANNED);
}

/// For each token, its probability plus that of all before it in `order`.
fn cumulative<'a>(scores: &[f32], order: impl Iterator<Item = &'a usize>) -> Vec<f32> {
    let mut masses = softmax(scores);
    let mut total = 0.0;
    for &token in order {
        total += f64::from(masses[token]);
        masses[token] = total as f32;
    }
    masses
}

fn entropy(scores: &[f32]) -> f32 {
    let logprobs = log_softmax(scores).into_iter().filter(|&logprob| logprob > BANNED);
    -sum(logprobs.map(|logprob| logprob * logprob.exp()))
}

/// Drops the least likely tokens, up to a mass of `1 - top_p`.
fn nucleus(scores: &mut [f32], top_p: f32, keep: usize) {
    let order = best_first(scores);
    let tail = cumulative(scores, order.iter().rev());
    ban_after(scores, &order, keep, |token| tail[token] <= 1.0 - top_p);
}

/// Keeps the tokens whose surprise is nearest to the entropy, until they have enough `mass`.
fn typical(scores: &mut [f32], mass: f32, keep: usize) {
    let entropy = entropy(scores);
    let nearness: Vec<_> = log_softmax(scores).iter().map(|x| -(x + entropy).abs()).collect();
    let order = best_first(&nearness);
    let reached = cumulative(scores, order.iter());
    let last = order.iter().find(|&&token| reached[token] >= mass);
    let least = last.map_or(f32::NEG_INFINITY, |&token| nearness[token]);
    ban_after(scores, &order, keep, |token| nearness[token] < least);
}

/// Drops tokens less likely than `least`, unless they are as good as one of the best `keep`.
fn cut_off(scores: &mut [f32], least: f32, keep: usize) {
    let probabilities = softmax(scores);
    let spared = nth_best(scores, keep);
    for (score, probability) in scores.iter_mut().zip(probabilities) {
        if probability < least && *score < spared {
            *score = BANNED;
        }
    }
}
