//! Builds a step's picks: what the back end is to do with each row of logits.

use std::ops::Range;

use ir::{Favored, MAX_CANDIDATES, Pick, Sampling, Step};

use crate::edits::Position;
use crate::group::SequenceGroup;
use crate::token_sums::TokenSums;
use crate::{Job, MAX_BEAMS, MAX_END_TOKENS};

const _: () = assert!((MAX_END_TOKENS + 1) * MAX_BEAMS <= MAX_CANDIDATES);

/// Seeds the noise that draws the token at `position` of a sequence, the prompt counted. It
/// depends on nothing else, so a sample survives batching, preemption and a restart.
pub fn stream(seed: u64, position: usize, beam: usize) -> u64 {
    // Each part goes through MurmurHash3's finalizer, so neighbouring seeds share no streams.
    [seed, position as u64, beam as u64].into_iter().fold(0x9E37_79B9_7F4A_7C15, |state, part| {
        let mut bits = state ^ part;
        bits = (bits ^ (bits >> 33)).wrapping_mul(0xFF51_AFD7_ED55_8CCD);
        bits = (bits ^ (bits >> 33)).wrapping_mul(0xC4CE_B9FE_1A85_EC53);
        bits ^ (bits >> 33)
    })
}

/// Adds the logit edits of each of a job's sequences to the step, and returns their ranges. If the
/// step would then have more than `limit`, adds none and returns `None`.
pub fn edit(
    group: &SequenceGroup,
    token_sums: &mut TokenSums,
    step: &mut Step,
    limit: usize,
) -> Option<[Range<usize>; MAX_BEAMS]> {
    let before = step.edits.len();
    let mut ranges = [const { 0..0 }; MAX_BEAMS];
    for (beam, range) in ranges[..group.live].iter_mut().enumerate() {
        let start = step.edits.len();
        let mut fits = true;
        group.position(beam).edits(token_sums, &mut |edit| {
            fits &= step.edits.len() < limit;
            if fits {
                step.edits.push(edit);
            }
        });
        if !fits {
            step.edits.truncate(before);
            return None;
        }
        *range = start..step.edits.len();
    }
    Some(ranges)
}

/// Adds a pick for each prompt log-probability that `positions` have yet to report. Their rows
/// start at `first_row`.
pub fn score_prompt(
    group: &SequenceGroup,
    positions: Range<usize>,
    first_row: usize,
    step: &mut Step,
) {
    let job = &group.entry.job;
    if !job.score_prompt {
        return;
    }
    for position in positions.start.max(group.scored)..positions.end.min(job.prompt.len() - 1) {
        let row = first_row + position - positions.start;
        let scored = job.prompt[position + 1];
        step.picks.push(Pick {
            row,
            alternatives: job.alternatives,
            scored: Some(scored),
            ..Pick::default()
        });
    }
}

/// Adds the pick that chooses the token after a sequence's last one, which is in `row`.
pub fn next_token(
    group: &SequenceGroup,
    beam: usize,
    row: usize,
    edits: Range<usize>,
    token_sums: &mut TokenSums,
    step: &mut Step,
) {
    if let scored @ Some(_) = group.token_to_score(beam) {
        return step.picks.push(Pick { row, scored, ..Pick::default() });
    }
    let job = &group.entry.job;
    let position = group.position(beam);
    let first_word = step.masks.len();
    let mask = (job.masked || job.rules.timestamps.is_some()).then_some(first_word);
    step.masks.extend_from_slice(&group.entry.mask);
    if let Some(timestamps) = job.rules.timestamps {
        step.masks.resize(first_word + token_sums.scratch().len().div_ceil(32), 0);
        timestamps.allow(&position.history[job.prompt.len()..], &mut step.masks[first_word..]);
    }
    let favored = job.rules.watermark.map(|watermark| {
        let order = token_sums.scratch();
        let mask = step.masks.len();
        step.masks.resize(mask + order.len().div_ceil(32), 0);
        watermark.mark_green(position.history[group.length() - 1], order, &mut step.masks[mask..]);
        Favored { mask, amount: watermark.delta }
    });
    let keep = |sampling: Sampling| sampling.keep.max(job.candidates_per_beam() as u32);
    step.picks.push(Pick {
        row,
        beam: job.beams.is_some(),
        unnormalized: job.beams.is_some() && !job.rules.renormalize_logits,
        favored,
        edits,
        mask,
        timestamps: job.rules.timestamps.map(|timestamps| timestamps.first),
        forced: position.forced(),
        sampling: job.sampling.map(|sampling| Sampling { keep: keep(sampling), ..sampling }),
        stream: stream(job.seed, group.length(), beam),
        candidates: if position.is_dead_end() { 0 } else { job.candidates() },
        alternatives: job.alternatives,
        scored: None,
    });
}

impl SequenceGroup {
    fn position(&self, beam: usize) -> Position<'_> {
        Position { job: &self.entry.job, history: &self.buffers.sequences[beam].tokens, beam }
    }
}

impl Job {
    /// The candidates that each pick returns: transformers' `beams_to_keep`, since any one beam may
    /// supply them all.
    pub(crate) fn candidates(&self) -> usize {
        self.width() * self.candidates_per_beam()
    }

    /// transformers' `min_tokens_to_keep`: a beam can go on even if every end token comes first.
    fn candidates_per_beam(&self) -> usize {
        if self.beams.is_some() { self.end_tokens.len().max(1) + 1 } else { 1 }
    }
}
