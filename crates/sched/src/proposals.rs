//! The tokens that the draft model expects next, and how often it has been right.

/// The most proposals for one sequence in one step, whatever `speculate` allows.
pub const MOST_PROPOSALS: usize = 16;

/// Hits and misses. They fade as tokens go by, so a model that was given up gets another try.
#[derive(Clone, Copy, Default)]
pub struct Record {
    hits: f32,
    trials: f32,
}

impl Record {
    /// The share of hits, starting from `prior`, which counts as `weight` trials.
    fn chance(self, prior: f32, weight: f32) -> f32 {
        (self.hits + weight * prior) / (self.trials + weight)
    }

    /// Notes a token, and whether it was proposed rightly if at all. `memory` is in tokens.
    fn note(&mut self, is_hit: Option<bool>, memory: f32) {
        let kept = 1.0 - memory.recip();
        self.hits = kept * self.hits + f32::from(is_hit == Some(true));
        self.trials = kept * self.trials + f32::from(is_hit.is_some());
    }
}

#[derive(Clone, Copy, Default)]
pub struct Proposal {
    pub token: u32,
    /// The chance that it is accepted, and all those before it.
    pub chance: f32,
}

/// One job's proposals for the next step.
#[derive(Default)]
pub struct Proposals {
    list: [Proposal; MOST_PROPOSALS],
    count: usize,
    /// How many have been compared with the model's own choices.
    seen: usize,
    record: Record,
}

impl Proposals {
    pub fn list(&self) -> &[Proposal] {
        &self.list[..self.count]
    }

    pub fn clear(&mut self) {
        (self.count, self.seen) = (0, 0);
    }

    /// The chance that a proposal is right. A job starts from the record of `all` jobs.
    pub fn usual_chance(&self, all: Record) -> f32 {
        self.record.chance(all.chance(0.75, 16.0), 8.0)
    }

    /// The chance that all proposals so far are accepted.
    pub fn reach(&self) -> f32 {
        self.list().last().map_or(1.0, |last| last.chance)
    }

    /// Adds a token to which the draft model gave `probability`. A model that is sure of itself is
    /// right more often.
    pub fn push(&mut self, token: u32, probability: f32, all: Record) {
        let chance = self.reach() * self.usual_chance(all).midpoint(probability);
        self.list[self.count] = Proposal { token, chance };
        self.count += 1;
    }

    /// Learns from the `token` that was chosen next.
    pub fn observe(&mut self, token: u32, all: &mut Record) {
        let is_hit = self.list().get(self.seen).map(|proposal| proposal.token == token);
        self.record.note(is_hit, 128.0);
        all.note(is_hit, 256.0);
        self.seen = if is_hit == Some(true) { self.seen + 1 } else { self.count };
    }
}
