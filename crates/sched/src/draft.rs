//! Speculative decoding: rows for tokens that a sequence has not chosen yet.
//!
//! A drafted token gets the row and the pick that it would get once chosen, with the same edits and
//! the same noise. `output` uses that pick only if the pick before it chose the drafted token. So
//! drafts change how soon tokens come, but never which tokens.

use ir::{Edit, Pick, Step};

use crate::group::SequenceGroup;
use crate::pages::{Pages, pages_for};
use crate::token_sums::TokenSums;
use crate::{Bounds, batch, picks};

/// At about this many rows, a CPU takes as long over the arithmetic as over reading the weights.
const BALANCED_ROWS: f32 = 8.0;
/// No row is quite free, so a draft that is less likely than this is never made.
const LEAST_CHANCE: f32 = 0.1;

/// The time that a step takes, in units of one row's arithmetic: a roofline with a round corner.
fn cost(rows: usize) -> f32 {
    BALANCED_ROWS.hypot(rows as f32)
}

/// Adds draft tokens to one step, for as long as each raises the expected tokens per unit of time.
pub struct Drafter<'a> {
    bounds: &'a Bounds,
    pages: &'a mut Pages,
    /// The most draft tokens for one sequence.
    depth: usize,
    /// The rows that the step is to have, and the tokens that they are expected to give.
    rows: usize,
    tokens: f32,
    /// How many of those rows are drafts.
    pub drafted: usize,
}

impl<'a> Drafter<'a> {
    /// A step that has prefill rows is compute-bound already, and gets no drafts.
    pub fn new(
        bounds: &'a Bounds,
        pages: &'a mut Pages,
        groups: &[SequenceGroup],
        step: &Step,
    ) -> Self {
        let has_prefill =
            step.encoder.rows() > 0 || groups.iter().any(|group| group.prefill_left() > 0);
        let depth = if has_prefill || bounds.layers.is_recurrent { 0 } else { bounds.speculate };
        let rows = groups.iter().map(|group| group.live).sum();
        Self { bounds, pages, depth, rows, tokens: rows as f32, drafted: 0 }
    }

    /// Appends drafts after the step's last row and pick, which must be `group`'s. Returns how
    /// many.
    pub fn extend(
        &mut self,
        group: &mut SequenceGroup,
        token_sums: &mut TokenSums,
        step: &mut Step,
    ) -> usize {
        let job = &group.entry.job;
        if self.depth == 0 || job.beams.is_some() || job.masks() > 0 || !self.is_worthwhile(1.0) {
            return 0;
        }
        let Some(mut found) = group.lookup.find(&job.source, &group.buffers.sequences[0].tokens)
        else {
            return 0;
        };
        // Drafts are appended to the sequence for now, so that penalties and bans see them as
        // history.
        let length = group.length();
        let before = self.drafted;
        let mut chance = group.lookup.chance(found);
        while self.drafted - before < self.depth
            && self.is_worthwhile(chance)
            && let Some(token) =
                found.prediction(&group.entry.job.source, &group.buffers.sequences[0].tokens)
            && self.add(group, token, token_sums, step)
        {
            self.rows += 1;
            self.drafted += 1;
            self.tokens += chance;
            found = found.extended();
            chance *= group.lookup.chance(found);
        }
        group.buffers.sequences[0].tokens.truncate(length);
        self.drafted - before
    }

    /// Whether a draft that is accepted with probability `chance` is worth its row.
    fn is_worthwhile(&self, chance: f32) -> bool {
        chance >= LEAST_CHANCE
            && self.rows < self.bounds.capacity.decoder_rows
            && (self.tokens + chance) * cost(self.rows) > self.tokens * cost(self.rows + 1)
    }

    /// Gives `token` a row and a pick, if a token can follow it and there is room to spare.
    fn add(
        &mut self,
        group: &mut SequenceGroup,
        token: u32,
        token_sums: &mut TokenSums,
        step: &mut Step,
    ) -> bool {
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
            return false;
        };
        let sequence = &mut group.buffers.sequences[0];
        self.pages.grow(&mut sequence.table, position + 1);
        let rows = batch::push_rows(&mut step.decoder, &sequence.tokens, position..position + 1);
        picks::next_token(group, 0, rows.start, edits, token_sums, step);
        true
    }
}

/// Whether `pick` could choose `token` at all. Drafts repeat earlier text, which is just what
/// `no_repeat_ngram_size` bans, so this saves many wasted rows.
fn allows(pick: &Pick, token: u32, edits: &[Edit]) -> bool {
    let ban = Edit::Add { token, amount: f32::NEG_INFINITY };
    pick.forced.is_none_or(|forced| forced == token) && !edits[pick.edits.clone()].contains(&ban)
}
