//! What speculation has gained or lost for one job.
//!
//! Drafts are chosen for the tokens a second of the whole step. But only a draft's own job gains if
//! it is accepted, and every job waits for it if it is not. So while one job is behind, those that
//! are ahead look up no drafts.

/// The share of its time that a job may lose before it counts as behind.
const TOLERANCE: f32 = 0.01;

/// Time is counted in steps that have no drafts.
#[derive(Default)]
pub struct Lead {
    /// How far the job is ahead of where it would be without speculation, with the tolerance.
    steps: f32,
    /// Its drafts in the step in flight, and the time of each.
    drafts: usize,
    price: f32,
}

impl Lead {
    pub fn is_behind(&self) -> bool {
        self.steps < 0.0
    }

    pub fn stake(&mut self, drafts: usize, price: f32) {
        (self.drafts, self.price) = (drafts, price);
    }

    /// Counts a step in which the job had picks. Returns the time that its rejected drafts wasted.
    /// An accepted one wastes none, since it would have had its row in a later step.
    pub fn settle(&mut self, accepted: usize) -> f32 {
        self.steps += accepted as f32 + TOLERANCE;
        std::mem::take(&mut self.drafts).saturating_sub(accepted) as f32 * self.price
    }

    pub fn lose(&mut self, steps: f32) {
        self.steps -= steps;
    }
}
