//! What lets a short request through beside long ones, without starving them.
//!
//! A job *starts short* if its input and its first tokens take few rows, and *is short* if all of
//! it does. The first kind may overtake in the queue, and is *urgent* until it has those tokens.
//! The second, which is sure to be over soon, may also take sequences and pages from long jobs.

use crate::group::SequenceGroup;
use crate::{Bounds, Job};

/// The tokens for which a job that starts short is urgent.
const FIRST_TOKENS: usize = 32;
/// So many urgent jobs fill a step by themselves, and then gain little from slowing the others.
const CROWD: usize = 16;
/// The short jobs for which a plan keeps places beyond its limits, and that may preempt long ones.
pub const SHORT_JOBS: usize = 4;

impl Job {
    /// The rows that this job takes until it has generated `tokens`, or has reached its limit.
    fn rows_until(&self, tokens: usize) -> usize {
        let generated = self.max_new_tokens.min(self.resumed.len().saturating_add(tokens));
        let scored = self.choices.iter().flat_map(|choices| &choices.tokens).map(Vec::len).sum();
        self.source.len() + self.prompt.len() + (self.width() * generated).max(scored)
    }
}

impl Bounds {
    pub fn is_short(&self, job: &Job) -> bool {
        job.rows_until(usize::MAX) <= self.short_rows
    }

    pub(crate) fn starts_short(&self, job: &Job) -> bool {
        job.rows_until(FIRST_TOKENS) <= self.short_rows
    }

    /// Which of some waiting jobs has the best claim to overtake the others.
    pub fn shortest<'a>(&self, jobs: impl Iterator<Item = &'a Job>) -> Option<usize> {
        let candidates = jobs.enumerate().filter(|(_, job)| self.starts_short(job));
        let claim = |job: &Job| (!self.is_short(job), job.rows_until(FIRST_TOKENS));
        candidates.min_by_key(|(_, job)| claim(job)).map(|(index, _)| index)
    }

    pub(crate) fn is_urgent(&self, group: &SequenceGroup) -> bool {
        group.generated() < FIRST_TOKENS && self.starts_short(&group.entry.job)
    }

    /// The most prefill rows, and the most rows of beams, that a step gives to jobs that are not
    /// urgent. An urgent job needs a step for each token, so this keeps its steps quick.
    pub(crate) fn allowance(&self, groups: &[SequenceGroup]) -> usize {
        let is_awaited = |group: &&SequenceGroup| self.is_urgent(group) && !group.entry.job.bulk;
        match groups.iter().filter(is_awaited).count() {
            count @ 1..CROWD => (count * self.prefill_tokens).div_ceil(CROWD),
            _ => usize::MAX,
        }
    }
}
