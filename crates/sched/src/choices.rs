//! Scoring whole continuations of one prompt.
//!
//! The prompt is computed once, short of its last token. The job then forks into a sequence for each
//! choice of a *round*, which shares the prompt's pages as beams do and is scored a token to a step.
//! If there are more choices than sequences, the next round starts from the prompt again.

use ir::Picked;

use crate::group::{SequenceGroup, State};
use crate::output::Progress;
use crate::pages::{Pages, pages_for};
use crate::{Choices, Event, Failure, Finish, Layers};

/// Where a job stands among its choices.
#[derive(Clone, Copy, Default)]
pub struct ChoiceRound {
    /// The choices of earlier rounds.
    done: usize,
    /// The choices of this one. Zero until it has forked.
    count: usize,
}

impl Choices {
    pub(crate) fn longest(&self) -> usize {
        self.tokens.iter().map(Vec::len).max().unwrap_or(0)
    }
}

impl SequenceGroup {
    /// Whether it must fork before it has another pick.
    pub fn awaits_fork(&self) -> bool {
        self.entry.job.choices.is_some() && self.round.count == 0
    }

    /// Begins a round, once the prompt is computed. This takes no page. A job that has lost its pages
    /// forks at once, since getting them back may leave it no prompt to compute.
    pub fn fork_choices(&mut self, pages: &mut Pages) {
        let is_due =
            self.awaits_fork() && (self.state == State::Evicted || self.prefill_left() == 0);
        let Some(choices) = self.entry.job.choices.as_ref().filter(|_| is_due) else { return };
        self.round.count = choices.width.min(choices.tokens.len() - self.round.done);
        self.live = self.round.count;
        let (first, others) = self.buffers.sequences[..self.live].split_at_mut(1);
        let first = &mut first[0];
        if self.state != State::Evicted {
            pages.truncate(&mut first.table, pages_for(first.computed));
        }
        first.rank = 0;
        for (sequence, rank) in others.iter_mut().zip(1..) {
            sequence.fork(first, pages);
            sequence.rank = rank;
        }
    }

    /// The token that a sequence's next pick scores, if the job has choices.
    pub fn token_to_score(&self, sequence: usize) -> Option<u32> {
        let choice = self.round.done + self.buffers.sequences[sequence].rank;
        Some(self.entry.job.choices.as_ref()?.tokens[choice][self.generated()])
    }

    /// Takes the score of a token for each live sequence.
    pub fn advance_choices(
        &mut self,
        picked: &[Picked<'_>],
        pages: &mut Pages,
        report: &mut impl FnMut(Event),
    ) -> Result<Progress, Failure> {
        if picked.iter().any(|it| !it.scored.is_finite()) {
            return Err(Failure::NotFinite);
        }
        let position = self.generated();
        let job = &self.entry.job;
        let all = &job.choices.as_ref().expect("only a job with choices comes here").tokens;
        let choices = &all[self.round.done..][..self.round.count];
        let sequences = &mut self.buffers.sequences[..self.live];
        let mut going_on = 0;
        for (index, picked) in picked.iter().enumerate() {
            let sequence = &mut sequences[index];
            let choice = &choices[sequence.rank];
            self.buffers.hypotheses[sequence.rank].logprobs.push(picked.scored);
            if position + 1 < choice.len() {
                sequence.tokens.push(choice[position]);
                sequences.swap(going_on, index);
                going_on += 1;
            }
        }
        // After the last of a round, one keeps the prompt for the next.
        self.live = going_on.max(1);
        sequences[self.live..].iter_mut().for_each(|ended| pages.release(&mut ended.table));
        if going_on > 0 {
            return Ok(Progress::Continues);
        }

        for (choice, scores) in choices.iter().zip(&mut self.buffers.hypotheses) {
            for (&token, logprob) in choice.iter().zip(scores.logprobs.drain(..)) {
                report(Event::Token { token, logprob });
            }
            self.round.done += 1;
            report(Event::Finished {
                reason: Finish::EndToken,
                last: self.round.done == all.len(),
            });
        }
        self.round.count = 0;
        Ok(if self.round.done == all.len() { Progress::Over } else { Progress::Continues })
    }

    /// Goes back to the prompt, if a round has just ended.
    pub fn rewind_choices(&mut self, layers: Layers, pages: &mut Pages) {
        let prompt = self.entry.job.prompt.len();
        if !self.awaits_fork() || self.buffers.sequences[0].computed < prompt {
            return;
        }
        let first = &mut self.buffers.sequences[0];
        first.tokens.truncate(prompt);
        first.computed = prompt - 1;
        pages.truncate(&mut first.table, pages_for(prompt - 1));
        self.common_tokens = 0;
        // These layers may no longer have what the prompt left in them.
        if layers.is_recurrent || layers.window.is_some() || self.lineage.is_extended {
            self.lineage.is_extended = layers.is_extended(prompt);
            self.evict(pages);
        }
    }
}
