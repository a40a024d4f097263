//! The steps of a draft model. A *round* of them comes before a step of the model itself, and each
//! adds one to the `proposals` of the jobs that take part.
//!
//! The draft model has a cache of its own, with the same page numbers, so it shares the page tables
//! and the prefix cache. It fills that cache only for a job that is about to use it, and `pages`
//! knows how far. Nothing here can change an answer, since `draft` verifies every proposal.

use std::ops::Range;

use ir::{Edit, PAGE_TOKENS, Picked, Step};
use serde::{Deserialize, Serialize};

use crate::cost::Forecast;
use crate::group::{SequenceGroup, State};
use crate::pages::{Pages, pages_for};
use crate::proposals::{MOST_PROPOSALS, Record};
use crate::token_sums::TokenSums;
use crate::{Bounds, StepCost, batch, picks};

/// A job is expected to go on for this many more tokens, or for as many as it has, within its limit.
const USUAL_TOKENS_LEFT: usize = 128;

/// What the scheduler is told about a draft model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DraftModel {
    /// It may be padded to another size than the model's.
    pub vocabulary: usize,
    /// The longest input or sequence that it can take.
    pub positions: usize,
    pub encoder_ops: usize,
    pub cost: StepCost,
}

/// What the draft model has done since the model's latest step.
#[derive(Default)]
pub struct Round {
    has_caught_up: bool,
    /// The steps that have proposed, and their time.
    depth: usize,
    seconds: f32,
}

impl Round {
    pub fn seconds(&self) -> f32 {
        self.seconds
    }
}

/// Makes one step of the draft model.
pub struct Proposer<'a> {
    pub bounds: &'a Bounds,
    pub model: DraftModel,
    pub pages: &'a mut Pages,
    pub token_sums: &'a mut TokenSums,
    pub round: &'a mut Round,
    pub record: Record,
}

impl Proposer<'_> {
    /// Fills `step` and returns true, or else ends the round and leaves the free pages as it found them.
    pub fn schedule(&mut self, groups: &mut [SequenceGroup], step: &mut Step) -> bool {
        if self.round.depth == 0 {
            groups.iter_mut().for_each(|group| group.proposals.clear());
        }
        let is_decoding =
            |it: &SequenceGroup| it.state == State::Decoding && it.prefill_left() == 0;
        if groups.iter().all(is_decoding) {
            self.fill(groups, step);
        }
        if !step.is_empty() {
            keep_within(self.model.vocabulary, step);
            return true;
        }
        for group in groups {
            if let Some(count) = group.own_pages.take() {
                self.pages.truncate(&mut group.buffers.sequences[0].table, count);
            }
        }
        false
    }

    fn fill(&mut self, groups: &mut [SequenceGroup], step: &mut Step) {
        let mut forecast = Forecast::new(&self.bounds.cost, groups);
        forecast.seconds += self.round.seconds;
        for group in &*groups {
            group.proposals.list().iter().for_each(|it| forecast.add(group, it.chance));
        }
        let mut room = self.bounds.capacity.decoder_rows.saturating_sub(forecast.rows);
        for group in groups.iter_mut() {
            let (chance, seconds) = self.bet(group, &forecast);
            group.is_proposing =
                room > 0 && forecast.gains(chance, seconds) && self.may_propose(group, chance);
            room -= usize::from(group.is_proposing);
        }
        let Some(saving) = self.saving(groups, &forecast) else { return };
        // Catching up leaves some jobs out, and the rest may not pay for the step.
        if self.round.depth == 0
            && (self.catch_up(groups, saving, step) || self.saving(groups, &forecast).is_none())
        {
            return;
        }
        for group in groups.iter_mut().filter(|group| group.is_proposing) {
            self.propose(group, step);
        }
        if !step.is_empty() {
            self.round.depth += 1;
            self.round.seconds += self.model.cost.of(step.picks.len());
        }
    }

    /// The chance that a job's next proposal is accepted, and the time of its row in both models.
    fn bet(&self, group: &SequenceGroup, forecast: &Forecast) -> (f32, f32) {
        let chance = group.proposals.reach() * group.proposals.usual_chance(self.record);
        (chance, forecast.price(group) + self.model.cost.row + self.model.cost.attention(group))
    }

    /// The time that a step would save for each token of each job that is proposing, if any.
    fn saving(&self, groups: &[SequenceGroup], forecast: &Forecast) -> Option<f32> {
        let bets = groups.iter().filter(|it| it.is_proposing).map(|it| self.bet(it, forecast));
        let tokens = bets.clone().map(|(chance, _)| chance).sum();
        let rows: f32 = bets.clone().map(|(_, seconds)| seconds).sum();
        // The estimate of a step has one row already.
        let seconds = self.model.cost.of(1) - self.model.cost.row + rows;
        let saving = || forecast.saving(tokens, seconds) / bets.count() as f32;
        forecast.gains(tokens, seconds).then(saving)
    }

    /// Whether a further proposal, which has this `chance`, could be used and is the best bet.
    fn may_propose(&self, group: &mut SequenceGroup, chance: f32) -> bool {
        let job = &group.entry.job;
        let depth = self.round.depth;
        let last = group.proposals.list().last();
        if !job.may_draft()
            || group.proposals.list().len() != depth
            || depth == self.bounds.speculate.min(MOST_PROPOSALS)
            || group.generated() + depth + 1 >= job.max_new_tokens
            || last.is_some_and(|last| job.end_tokens.contains(&last.token))
            || job.source.len().max(group.length() + depth) > self.model.positions
        {
            return false;
        }
        let found = group.lookup.find(&job.source, &group.buffers.sequences[0].tokens);
        depth > 0 || found.is_none_or(|found| group.lookup.chance(found) < chance)
    }

    /// Leaves out the jobs that the draft model is too far behind. One of them a round may get a step
    /// to itself, if `saving` seconds for each of its tokens will repay all that it needs. Says
    /// whether one did.
    fn catch_up(&mut self, groups: &mut [SequenceGroup], saving: f32, step: &mut Step) -> bool {
        for group in groups.iter_mut().filter(|group| group.is_proposing) {
            let (job, sequence) = (&group.entry.job, &group.buffers.sequences[0]);
            let is_encoded = self.pages.drafted(&group.buffers.source) == job.source.len();
            let unseen = self.pages.drafted(&sequence.table)..sequence.computed;
            // Two jobs must not write to a page that they share in the same step.
            let is_shared = || self.pages.is_shared(sequence.table[unseen.start / PAGE_TOKENS]);
            if is_encoded && (unseen.is_empty() || unseen.len() <= 2 * PAGE_TOKENS && !is_shared())
            {
                continue;
            }
            group.is_proposing = false;
            let cost = &self.model.cost;
            let rows = unseen.len() + if is_encoded { 0 } else { job.source.len() };
            let seconds = cost.of(rows) + rows as f32 * cost.attention(group) / 2.0;
            let generated = group.generated();
            let left = USUAL_TOKENS_LEFT.max(generated).min(job.max_new_tokens - generated);
            if self.round.has_caught_up || left as f32 * saving <= seconds {
                continue;
            }
            self.round.has_caught_up = true;
            if is_encoded {
                let most = self.bounds.prefill_tokens.min(self.bounds.capacity.decoder_rows);
                let end = unseen.end.min(unseen.start + most);
                self.feed(group, unseen.start..end, step);
                self.pages.mark_drafted(&group.buffers.sequences[0].table, unseen.start..end);
            } else {
                let (source, table) = (&job.source, &group.buffers.source);
                let rows = batch::push_rows(&mut step.encoder, source, 0..source.len());
                step.encoder.source.push(batch::span(&mut step.pages, rows, table, source.len()));
                step.encoder_ops = 0..self.model.encoder_ops;
                self.pages.mark_drafted(table, 0..source.len());
            }
            return true;
        }
        false
    }

    /// Adds the rows and the pick for a job's next proposal, if there is room. The pick has the edits
    /// and the noise that the model's own will have, so that the two agree as often as they can.
    fn propose(&mut self, group: &mut SequenceGroup, step: &mut Step) {
        let length = group.length();
        let sequence = &mut group.buffers.sequences[0];
        let end = length + self.round.depth;
        let start = match self.round.depth {
            0 => self.pages.drafted(&sequence.table).min(length - 1),
            _ => end - 1,
        };
        if pages_for(end) > sequence.table.len() + self.pages.free()
            || step.decoder.rows() + end - start > self.bounds.capacity.decoder_rows
        {
            return;
        }
        sequence.tokens.extend(group.proposals.list().iter().map(|proposal| proposal.token));
        if let Some([edits, ..]) =
            picks::edit(group, self.token_sums, step, self.bounds.capacity.edits)
        {
            let table = &mut group.buffers.sequences[0].table;
            group.own_pages.get_or_insert(table.len());
            self.pages.grow(table, end);
            // A proposal may be wrong, so its row is computed again once it has been accepted.
            self.pages.mark_drafted(table, start..length);
            self.feed(group, start..end, step);
            group.picks = step.picks.len()..step.picks.len() + 1;
            picks::next_token(group, 0, step.decoder.rows() - 1, edits, self.token_sums, step);
        }
        group.buffers.sequences[0].tokens.truncate(length);
    }

    fn feed(&self, group: &SequenceGroup, positions: Range<usize>, step: &mut Step) {
        let sequence = &group.buffers.sequences[0];
        let rows = batch::push_rows(&mut step.decoder, &sequence.tokens, positions.clone());
        let own = batch::span(&mut step.pages, rows.clone(), &sequence.table, positions.end);
        step.decoder.own.push(own);
        if let length @ 1.. = group.entry.job.source.len() {
            let source = batch::span(&mut step.pages, rows, &group.buffers.source, length);
            step.decoder.source.push(source);
        }
    }
}

/// Takes the results of a step of the draft model. A pick that failed just proposes nothing.
pub fn advance<'a>(
    groups: &mut [SequenceGroup],
    picked: impl Fn(usize) -> Picked<'a>,
    vocabulary: usize,
    record: Record,
) {
    for group in groups {
        let sound = std::mem::take(&mut group.picks).map(&picked).find(|picked| !picked.broken);
        if let Some(best) = sound.and_then(|picked| picked.candidates.first())
            && (best.token as usize) < vocabulary
            && best.logprob.is_finite()
        {
            group.proposals.push(best.token, best.logprob.exp(), record);
        }
    }
}

/// Replaces the ids that only the model's own padding has. At worst that spoils a proposal.
fn keep_within(vocabulary: usize, step: &mut Step) {
    let edited = step.edits.iter_mut().map(|edit| {
        let (Edit::Add { token, .. } | Edit::Penalize { token, .. } | Edit::Boost { token, .. }) =
            edit;
        token
    });
    let forced = step.picks.iter_mut().filter_map(|pick| pick.forced.as_mut());
    let fed = step.encoder.tokens.iter_mut().chain(&mut step.decoder.tokens);
    fed.chain(edited).chain(forced).for_each(|token| *token = (*token).min(vocabulary as u32 - 1));
}
