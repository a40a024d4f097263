//! What a step costs, and whether a draft is worth its share of that.

use serde::{Deserialize, Serialize};

use crate::group::SequenceGroup;

/// No row is quite free, whatever an estimate says, so a draft that is less likely is never made.
const LEAST_CHANCE: f32 = 0.1;

/// The plan's estimate of one model's steps, in seconds. Only their ratios matter. The default is
/// for a plan that has not been priced, and allows no drafts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepCost {
    /// A step of 1, 2, 4 and so on rows, apart from attention.
    pub steps: [f32; 12],
    /// One row's arithmetic. A draft pays all of it, even where the estimate hides it behind the
    /// reading of weights, since kernels overlap the two only in part.
    pub row: f32,
    /// Attention, for each key that a row sees.
    pub key: f32,
}

impl StepCost {
    /// A step of so many rows, apart from attention.
    pub(crate) fn of(&self, rows: usize) -> f32 {
        let index = (rows.max(1).ilog2() as usize).min(self.steps.len() - 2);
        let beyond = rows as f32 / (1 << index) as f32 - 1.0;
        self.steps[index] + beyond * (self.steps[index + 1] - self.steps[index])
    }

    /// One row's attention over a job's tokens.
    pub(crate) fn attention(&self, group: &SequenceGroup) -> f32 {
        self.key * (group.entry.job.source.len() + group.length()) as f32
    }
}

/// The step that is being made: its rows, its time, and the tokens that it is expected to give.
#[derive(Clone, Copy)]
pub struct Forecast<'a> {
    cost: &'a StepCost,
    pub rows: usize,
    pub seconds: f32,
    pub tokens: f32,
}

impl<'a> Forecast<'a> {
    /// With one row for each sequence, and no drafts.
    pub fn new(cost: &'a StepCost, groups: &[SequenceGroup]) -> Self {
        let rows = groups.iter().map(|group| group.live).sum();
        let attention: f32 = groups.iter().map(|it| it.live as f32 * cost.attention(it)).sum();
        Self { cost, rows, seconds: cost.of(rows) + attention, tokens: rows as f32 }
    }

    /// The time of one more row for `group`. With experts it may have further weights to read.
    pub fn price(&self, group: &SequenceGroup) -> f32 {
        let growth = self.cost.of(self.rows + 1) - self.cost.of(self.rows);
        growth.max(self.cost.row) + self.cost.attention(group)
    }

    /// Whether so many more tokens, for so much more time, raise the tokens a second.
    pub fn gains(&self, tokens: f32, seconds: f32) -> bool {
        tokens >= LEAST_CHANCE && tokens * self.seconds > seconds * self.tokens
    }

    /// The time that they save for each token that one sequence generates.
    pub fn saving(&self, tokens: f32, seconds: f32) -> f32 {
        self.seconds - (self.seconds + seconds) * self.tokens / (self.tokens + tokens)
    }

    /// Adds the row of a draft that is accepted with probability `chance`.
    pub fn add(&mut self, group: &SequenceGroup, chance: f32) {
        self.seconds += self.price(group);
        self.rows += 1;
        self.tokens += chance;
    }
}
