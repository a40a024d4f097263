//! From a row's logits to its candidates, by the numbered steps of [`Pick`].

use ir::{Candidate, Edit, Pick, Picked, noise};

use crate::math::{log_softmax, max, sum};
use crate::sampling::{BANNED, best_first, filter};

/// A [`Picked`] that owns its candidates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PickResult {
    pub broken: bool,
    pub candidates: Vec<Candidate>,
    pub alternatives: Vec<Candidate>,
    pub scored: f32,
}

impl PickResult {
    pub fn as_picked(&self) -> Picked<'_> {
        let Self { broken, ref candidates, ref alternatives, scored } = *self;
        Picked { broken, candidates, alternatives, scored, head_output: &[] }
    }
}

/// Makes one pick from a row of logits. `edits` and `masks` are the whole step's, which `pick`
/// points into.
pub fn pick(logits: &[f32], pick: &Pick, edits: &[Edit], masks: &[u32]) -> PickResult {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return PickResult { broken: true, ..PickResult::default() };
    }
    let mut scores = if pick.beam { log_softmax(logits) } else { logits.to_vec() };
    let has = |mask: usize, token: usize| masks[mask + token / 32] >> (token % 32) & 1 == 1;
    for (token, score) in scores.iter_mut().enumerate() {
        if let Some(favored) = pick.favored.filter(|favored| has(favored.mask, token)) {
            *score += favored.amount;
        }
    }
    edits[pick.edits.clone()].iter().for_each(|&edit| apply(edit, &mut scores));
    for (token, score) in scores.iter_mut().enumerate() {
        if pick.mask.is_some_and(|mask| !has(mask, token)) {
            *score = BANNED;
        }
    }
    if let Some(first) = pick.timestamps {
        let logprobs = log_softmax(&scores);
        let (others, timestamps) = logprobs.split_at(first as usize);
        if sum(timestamps.iter().map(|it| it.exp())) > max(others).exp() {
            scores[..first as usize].fill(BANNED);
        }
    }
    if let Some(token) = pick.forced {
        scores.fill(BANNED);
        scores[token as usize] = 0.0;
    }
    if let Some(sampling) = &pick.sampling {
        filter(&mut scores, sampling);
    }
    let logprobs = if pick.unnormalized { scores } else { log_softmax(&scores) };
    let noise = |token| pick.sampling.map_or(0.0, |_| noise(pick.stream, token));
    PickResult {
        broken: false,
        candidates: best(&logprobs, pick.candidates, noise),
        alternatives: best(&logprobs, pick.alternatives, |_| 0.0),
        scored: pick.scored.map_or(0.0, |token| logprobs[token as usize]),
    }
}

fn apply(edit: Edit, scores: &mut [f32]) {
    let (Edit::Add { token, .. } | Edit::Penalize { token, .. } | Edit::Boost { token, .. }) = edit;
    let score = scores[token as usize];
    scores[token as usize] = match edit {
        _ if score == BANNED => BANNED,
        Edit::Add { amount: BANNED, .. } => BANNED,
        Edit::Add { amount, .. } => score + amount,
        Edit::Penalize { factor, .. } if score < 0.0 => score * factor,
        Edit::Penalize { factor, .. } => score / factor,
        Edit::Boost { factor, .. } => score + score.abs() * factor,
    };
}

fn best(logprobs: &[f32], count: usize, noise: impl Fn(u32) -> f32) -> Vec<Candidate> {
    let keys: Vec<_> =
        logprobs.iter().zip(0..).map(|(logprob, token)| logprob + noise(token)).collect();
    let left = best_first(&keys).into_iter().filter(|&token| logprobs[token] > BANNED);
    let candidate =
        |token| Candidate { token: token as u32, logprob: logprobs[token], key: keys[token] };
    left.take(count).map(candidate).collect()
}
