//! From a row's logits to its candidates, by the numbered steps of [`Pick`].

mod filter;
mod scores;

use bytemuck::cast_slice_mut;
use ir::{Candidate, Edit, Favored, MAX_CANDIDATES, Pick, Picked, Step, noise, noise_ceiling};

use self::scores::{BANNED, Normalizer, Ranked, Scores, TopK};
use crate::disjoint::Disjoint;
use crate::isa::with_simd;
use crate::rows::Rows;
use crate::simd::{Floats, LANES, Simd};
use crate::sizes::padded;
use crate::workers::Workers;

/// Edited scores are clamped to this, so that a score divided by the lowest temperature is still
/// finite.
const SCORE_LIMIT: f32 = 1e30;

/// The scratch that each thread needs.
pub fn scratch_bytes(vocabulary: usize) -> usize {
    padded(vocabulary) * size_of::<Ranked>()
}

/// Preallocated storage for the result of one pick.
#[derive(Clone)]
pub struct PickResult {
    broken: bool,
    candidates: List,
    alternatives: List,
    scored: f32,
}

#[derive(Clone)]
struct List {
    items: [Candidate; MAX_CANDIDATES],
    count: usize,
}

impl PickResult {
    pub fn new() -> Self {
        let empty = List { items: [Candidate::default(); MAX_CANDIDATES], count: 0 };
        Self { broken: false, candidates: empty.clone(), alternatives: empty, scored: 0.0 }
    }

    pub fn as_picked(&self) -> Picked<'_> {
        Picked {
            broken: self.broken,
            candidates: &self.candidates.items[..self.candidates.count],
            alternatives: &self.alternatives.items[..self.alternatives.count],
            scored: self.scored,
            head_output: &[],
        }
    }
}

impl List {
    fn fill(&mut self, ranked: &[Ranked], candidate: impl Fn(Ranked) -> Candidate) {
        self.count = ranked.len();
        self.items.iter_mut().zip(ranked).for_each(|(item, &ranked)| *item = candidate(ranked));
    }
}

/// Makes `picks`, which are some of the step's, from a row of `logits` each. It overwrites the
/// logits.
pub fn pick_rows(
    workers: &mut Workers,
    step: &Step,
    picks: &[Pick],
    mut logits: Rows,
    outcomes: &mut [PickResult],
) {
    logits.fill_padding(BANNED);
    let isa = workers.isa;
    let vocabulary = logits.width;
    let stride = padded(logits.width);
    let logits = Disjoint::new(logits.values);
    workers.for_chunks(&mut outcomes[..picks.len()], 1, |index, outcome, scratch| {
        // SAFETY: each row is given out once.
        let vectors = unsafe { logits.part(index * stride, stride) }.as_chunks_mut().0;
        let room = cast_slice_mut(&mut scratch[..scratch_bytes(vocabulary)]);
        let pick = &picks[index];
        let outcome = &mut outcome[0];
        with_simd!(isa, |simd| simd.enter(
            #[inline(always)]
            || pick_row(Scores { simd, vectors }, vocabulary, pick, step, room, outcome)
        ));
    });
}

#[inline(always)]
fn pick_row<S: Simd>(
    mut scores: Scores<S>,
    vocabulary: usize,
    pick: &Pick,
    step: &Step,
    room: &mut [Ranked],
    outcome: &mut PickResult,
) {
    let mut broken = false;
    for logit in &scores.all()[..vocabulary] {
        broken |= !logit.is_finite();
    }
    (outcome.candidates.count, outcome.alternatives.count) = (0, 0);
    (outcome.broken, outcome.scored) = (broken, 0.0);
    if broken {
        return;
    }
    if pick.beam {
        let normalizer = scores.normalizer();
        scores.update(|score| normalizer.logprob(score));
    }
    constrain(&mut scores.all()[..vocabulary], pick, step);
    if let Some(sampling) = &pick.sampling {
        filter::filter(&mut scores, sampling, room);
    }
    let normalizer = if pick.unnormalized { Normalizer::default() } else { scores.normalizer() };
    let likeliest = |Ranked { key, token }| Candidate {
        token,
        logprob: normalizer.logprob(key),
        key: normalizer.logprob(key),
    };
    if pick.sampling.is_some() {
        outcome.candidates.fill(draw(&scores, normalizer, pick, room), |Ranked { key, token }| {
            Candidate { token, logprob: normalizer.logprob(scores.get(token)), key }
        });
    } else if pick.candidates > 0 {
        outcome.candidates.fill(scores.best(pick.candidates, room), likeliest);
    }
    if pick.alternatives > 0 {
        outcome.alternatives.fill(scores.best(pick.alternatives, room), likeliest);
    }
    outcome.scored = pick.scored.map_or(0.0, |token| normalizer.logprob(scores.get(token)));
}

/// Raises the favored tokens, and applies the edits, the mask, the timestamps' rule and the forced token.
#[inline(always)]
fn constrain(scores: &mut [f32], pick: &Pick, step: &Step) {
    if let Some(Favored { mask, amount }) = pick.favored {
        for (scores, word) in scores.chunks_mut(32).zip(&step.masks[mask..]) {
            for (bit, score) in scores.iter_mut().enumerate() {
                *score += if word >> bit & 1 == 1 { amount } else { 0.0 };
            }
        }
    }
    for &edit in &step.edits[pick.edits.clone()] {
        let (Edit::Add { token, .. } | Edit::Penalize { token, .. } | Edit::Boost { token, .. }) =
            edit;
        let score = &mut scores[token as usize];
        let edited = match edit {
            _ if *score == BANNED => continue,
            Edit::Add { amount, .. } => *score + amount,
            Edit::Penalize { factor, .. } if *score < 0.0 => *score * factor,
            Edit::Penalize { factor, .. } => *score / factor,
            Edit::Boost { .. } if *score == 0.0 => continue,
            Edit::Boost { factor, .. } => *score + score.abs() * factor,
        };
        *score = if edited == BANNED { BANNED } else { edited.clamp(-SCORE_LIMIT, SCORE_LIMIT) };
    }
    if let Some(start) = pick.mask {
        for (scores, word) in scores.chunks_mut(32).zip(&step.masks[start..]) {
            for (bit, score) in scores.iter_mut().enumerate() {
                *score = if word >> bit & 1 == 1 { *score } else { BANNED };
            }
        }
    }
    if let Some(first) = pick.timestamps {
        let (others, timestamps) = scores.split_at_mut(first as usize);
        let best =
            others.iter().fold(BANNED, |best, &score| if score > best { score } else { best });
        if timestamps.iter().map(|score| (score - best).exp()).sum::<f32>() > 1.0 {
            others.fill(BANNED);
        }
    }
    if let Some(token) = pick.forced {
        scores.fill(BANNED);
        scores[token as usize] = 0.0;
    }
}

/// The best tokens by log-probability plus noise.
#[inline(always)]
fn draw<'r, S: Simd>(
    scores: &Scores<S>,
    normalizer: Normalizer,
    pick: &Pick,
    room: &'r mut [Ranked],
) -> &'r [Ranked] {
    let mut top_k = TopK::new(pick.candidates, room);
    for (first, lanes) in (0..).step_by(LANES).zip(&*scores.vectors) {
        if !scores.simd.load(lanes).any_above(scores.simd.splat(BANNED)) {
            continue;
        }
        for (token, &score) in (first..).zip(lanes) {
            let logprob = normalizer.logprob(score);
            if logprob + noise_ceiling(pick.stream, token) > top_k.floor {
                top_k.offer(Ranked { key: logprob + noise(pick.stream, token), token });
            }
        }
    }
    top_k.finish()
}
