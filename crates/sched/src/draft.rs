//! Speculative decoding: rows for tokens that a sequence has not chosen yet.
//!
//! A drafted token gets the row and the pick that it would get once chosen, with the same edits and
//! the same noise. `output` uses that pick only if the pick before it chose the drafted token. So
//! drafts change how soon tokens come, but never which tokens.

use ir::{Edit, Pick, Step};

use crate::cost::Forecast;
use crate::group::SequenceGroup;
use crate::pages::{Pages, pages_for};
use crate::proposals::Proposal;
use crate::token_sums::TokenSums;
use crate::{Bounds, Job, batch, picks};

/// A job that has lost time makes no long shots, such as those after a match of one token.
const CHANCE_WHEN_BEHIND: f32 = 0.3;

/// Adds draft tokens to one step, for as long as each raises the expected tokens per unit of time.
pub struct Drafter<'a> {
    bounds: &'a Bounds,
    pages: &'a mut Pages,
    /// The most draft tokens for one sequence.
    depth: usize,
    forecast: Forecast<'a>,
    /// The step's time without drafts.
    plain_seconds: f32,
    is_any_behind: bool,
    /// How many of the step's rows are drafts.
    pub drafted: usize,
}

impl<'a> Drafter<'a> {
    /// A step that has prefill rows is compute-bound already, and gets no drafts. `spent` is the time
    /// that the draft model has taken for this one.
    pub fn new(
        bounds: &'a Bounds,
        pages: &'a mut Pages,
        groups: &[SequenceGroup],
        spent: f32,
        step: &Step,
    ) -> Self {
        let has_prefill =
            step.encoder.rows() > 0 || groups.iter().any(|group| group.prefill_left() > 0);
        let depth = if has_prefill || bounds.layers.is_recurrent { 0 } else { bounds.speculate };
        let mut forecast = Forecast::new(&bounds.cost, groups);
        let plain_seconds = forecast.seconds;
        forecast.seconds += spent;
        let is_any_behind = groups.iter().any(|group| group.lead.is_behind());
        Self { bounds, pages, depth, forecast, plain_seconds, is_any_behind, drafted: 0 }
    }

    /// Appends drafts after the step's last row and pick, which must be `group`'s. Returns how
    /// many.
    pub fn extend(
        &mut self,
        group: &mut SequenceGroup,
        token_sums: &mut TokenSums,
        step: &mut Step,
    ) -> usize {
        if self.depth == 0 || !group.entry.job.may_draft() {
            return 0;
        }
        // Drafts are appended to the sequence for now, so that penalties and bans see them as
        // history.
        let length = group.length();
        let before = self.forecast.seconds;
        match group.proposals.list() {
            [] => self.look_up(group, token_sums, step),
            _ => self.take_proposals(group, token_sums, step),
        }
        let count = group.length() - length;
        group.buffers.sequences[0].tokens.truncate(length);
        if count > 0 {
            group
                .lead
                .stake(count, (self.forecast.seconds - before) / self.plain_seconds / count as f32);
        }
        self.drafted += count;
        count
    }

    fn take_proposals(
        &mut self,
        group: &mut SequenceGroup,
        token_sums: &mut TokenSums,
        step: &mut Step,
    ) {
        for index in 0..group.proposals.list().len() {
            let Proposal { token, chance } = group.proposals.list()[index];
            if !self.add(group, token, chance, token_sums, step) {
                break;
            }
        }
    }

    fn look_up(&mut self, group: &mut SequenceGroup, token_sums: &mut TokenSums, step: &mut Step) {
        if !self.is_worthwhile(group, 1.0) {
            return;
        }
        // A match is followed even while it is not drafted, so that the job learns how far to trust it.
        let found = group.lookup.find(&group.entry.job.source, &group.buffers.sequences[0].tokens);
        let gives_way = self.is_any_behind && !group.lead.is_behind();
        let Some(mut found) = found.filter(|_| !gives_way) else { return };
        let mut chance = 1.0;
        for _ in 0..self.depth {
            chance *= group.lookup.chance(found);
            if group.lead.is_behind() && chance < CHANCE_WHEN_BEHIND {
                break;
            }
            let token =
                found.prediction(&group.entry.job.source, &group.buffers.sequences[0].tokens);
            if !token.is_some_and(|token| self.add(group, token, chance, token_sums, step)) {
                break;
            }
            found = found.extended();
        }
    }

    /// Whether a draft that is accepted with probability `chance` is worth its row.
    fn is_worthwhile(&self, group: &SequenceGroup, chance: f32) -> bool {
        self.forecast.rows < self.bounds.capacity.decoder_rows
            && self.forecast.gains(chance, self.forecast.price(group))
    }

    /// Gives `token` a row and a pick, if it is worth them, a token can follow it, and there is room
    /// to spare.
    fn add(
        &mut self,
        group: &mut SequenceGroup,
        token: u32,
        chance: f32,
        token_sums: &mut TokenSums,
        step: &mut Step,
    ) -> bool {
        if !self.is_worthwhile(group, chance) {
            return false;
        }
        let position = group.length();
        let is_last = group.entry.job.finish(token, group.generated() + 1).is_some();
        let is_possible = step.picks.last().is_some_and(|pick| allows(pick, token, &step.edits));
        let sequence = &mut group.buffers.sequences[0];
        let has_page = pages_for(position + 1) <= sequence.table.len() + self.pages.free();
        let is_alike = self.bounds.layers.is_extended(position + 1) == group.lineage.is_extended;
        if is_last || !is_possible || !has_page || !is_alike {
            return false;
        }
        sequence.tokens.push(token);
        // Drafts may fill only half of the step's edits. Younger jobs would have to wait without
        // the rest.
        let Some([edits, ..]) =
            picks::edit(group, token_sums, step, self.bounds.capacity.edits / 2)
        else {
            group.buffers.sequences[0].tokens.pop();
            return false;
        };
        let sequence = &mut group.buffers.sequences[0];
        self.pages.grow(&mut sequence.table, position + 1);
        let rows = batch::push_rows(&mut step.decoder, &sequence.tokens, position..position + 1);
        picks::next_token(group, 0, rows.start, edits, token_sums, step);
        self.forecast.add(group, chance);
        true
    }
}

impl Job {
    /// A mask depends on the token before it, and beams change places at every step.
    pub(crate) fn may_draft(&self) -> bool {
        !self.forks() && self.masks() == 0
    }
}

/// Whether `pick` could choose `token` at all. Drafts repeat earlier text, which is just what
/// `no_repeat_ngram_size` bans, so this saves many wasted rows.
fn allows(pick: &Pick, token: u32, edits: &[Edit]) -> bool {
    let ban = Edit::Add { token, amount: f32::NEG_INFINITY };
    pick.forced.is_none_or(|forced| forced == token) && !edits[pick.edits.clone()].contains(&ban)
}
