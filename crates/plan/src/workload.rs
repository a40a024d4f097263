//! What a model is wanted for, and how much of that a plan has room for.

use ir::PAGE_TOKENS;
use sched::Bounds;

use crate::{ModelSpec, Plan, PlanInputs};

/// A request is taken to end with a quarter of its context as output, but no more than this.
const USUAL_OUTPUT_TOKENS: usize = 256;
/// The tokens of a request of which nothing is known.
const USUAL_REQUEST_TOKENS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub demand: Demand,
    pub size: RequestSize,
}

#[derive(Clone, Copy, Debug)]
pub enum Demand {
    /// So many requests at once, each at no less than `least_speed` tokens a second.
    Users { count: usize, least_speed: f64 },
    /// A bulk job, which is to end within `hours`. An instance is sent up to `at_once` records.
    Records { count: usize, at_once: usize, hours: f64 },
}

/// The tokens of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestSize {
    pub input: usize,
    /// Zero for an encoder task.
    pub output: usize,
    pub beams: usize,
}

impl RequestSize {
    /// Divides a context into a prompt that the model takes, and its answer.
    pub fn of_context(inputs: &PlanInputs, context: usize, beams: usize) -> Self {
        if inputs.spec.is_encoder_task {
            return Self { input: context, output: 0, beams: 1 };
        }
        if let Some(rows) = inputs.spec.media_rows {
            let input = rows.min(context - 1);
            return Self { input, output: context - input, beams };
        }
        let longest_input = inputs.requested.max_input_tokens.or(inputs.spec.positions);
        let input = context.saturating_sub((context / 4).clamp(1, USUAL_OUTPUT_TOKENS));
        let input = input.min(longest_input.unwrap_or(input));
        Self { input, output: context - input, beams }
    }

    pub fn total(self) -> usize {
        self.input + self.output
    }

    /// The pages of KV cache that it has at its end.
    pub(crate) fn pages(self, has_encoder: bool) -> usize {
        let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS);
        if has_encoder || self.beams > 1 {
            pages(self.input) + self.beams * pages(self.output + 1)
        } else {
            pages(self.total())
        }
    }
}

impl ModelSpec<'_> {
    /// The most tokens of input and output that the model's positions allow one request.
    pub fn longest_request(&self) -> Option<usize> {
        let has_own_for_output = self.program.encoder.is_some() && !self.is_encoder_task;
        let fixed = self.fixed_lengths().map(|[input, output]| input + output);
        fixed.or(self.positions.map(|it| if has_own_for_output { 2 * it - 1 } else { it }))
    }
}

impl Plan {
    /// How many requests of this size run at once, over all replicas, with none preempted.
    pub fn room_for(&self, size: RequestSize) -> usize {
        let limits = &self.limits;
        let is_allowed = size.input <= limits.max_input_tokens
            && size.output <= limits.max_output_tokens
            && size.total() <= limits.max_total_tokens;
        if !self.fits || !is_allowed {
            return 0;
        }
        let Bounds { capacity, layers, long_jobs, long_sequences, encoder_ops, .. } = self.bounds;
        // An encoder task's request keeps nothing from one step to the next.
        if capacity.head_width.is_some() {
            return limits.max_concurrent_requests;
        }
        let pages = size.pages(encoder_ops > 0);
        let cached = (capacity.pages - 1) / pages;
        // The smallest cache has a spare page, for a request of the longest kind.
        let mut each = cached.max(usize::from(pages <= capacity.pages));
        if let Some(window) = layers.window.filter(|_| capacity.window_pages < capacity.pages) {
            let spare = Bounds::spare_twins(capacity.decoder_rows);
            let claim = pages.min(size.beams * Bounds::window_claim(window));
            each = each.min(capacity.window_pages.saturating_sub(spare) / claim);
        }
        let each = each.min(long_jobs).min(long_sequences / size.beams);
        limits.max_concurrent_requests.min(self.replicas() * each)
    }

    /// The same for requests of which nothing is known.
    pub fn usual_room(&self) -> usize {
        let total = USUAL_REQUEST_TOKENS.min(self.limits.max_total_tokens);
        let input = (total - total / 4).min(self.limits.max_input_tokens);
        let output = (total - input).min(self.limits.max_output_tokens);
        self.room_for(RequestSize { input, output, beams: 1 })
    }

    pub fn replicas(&self) -> usize {
        self.placement.map_or(1, |placement| placement.replicas)
    }

    /// The tokens that the KV caches of all replicas hold.
    pub fn tokens_in_flight(&self) -> usize {
        self.replicas() * self.limits.max_batch_total_tokens
    }
}
