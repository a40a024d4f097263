//! Adds up what a set of limits takes.

use ir::{Layout, Region, Sizes, Step};
use sched::{Bounds, Scheduler};
use serde::Serialize;

use crate::{Limits, Subject, allowance};

/// The memory of the host or of one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Memory {
    pub name: String,
    pub capacity_bytes: usize,
    pub planned_bytes: usize,
    pub parts: Parts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Parts {
    pub weights: usize,
    pub cache: usize,
    /// The largest step's values and logits, and the kernels' scratch, which loading borrows.
    pub activations: usize,
    /// The scheduler's tables, the step's description, and the tokens of waiting jobs.
    pub scheduler: usize,
    /// Bodies, tokenizing and queues.
    pub edge: usize,
    /// An allowance for code, stacks and the tokenizer.
    pub runtime: usize,
}

impl Parts {
    pub(crate) fn new(
        subject: Subject,
        limits: &Limits,
        bounds: &Bounds,
        layout: &Layout,
        sizes: &dyn Sizes,
    ) -> Self {
        let capacity = &bounds.capacity;
        let aligned = |region: &Region| region.bytes.next_multiple_of(Region::ALIGNMENT);
        let weights = layout.matrices.iter().chain(&layout.vectors).map(aligned).sum();
        let jobs = bounds.jobs * limits.max_input_tokens * size_of::<u32>();
        Self {
            weights,
            cache: layout.cache.bytes,
            activations: layout.bytes - weights - layout.cache.bytes + sizes.host(capacity),
            scheduler: Scheduler::bytes(bounds) + Step::bytes(capacity) + jobs,
            edge: limits.edge_bytes,
            runtime: allowance::runtime(subject),
        }
    }

    pub fn named(&self) -> [(&'static str, usize); 6] {
        [
            ("weights", self.weights),
            ("cache", self.cache),
            ("activations", self.activations),
            ("scheduler", self.scheduler),
            ("edge", self.edge),
            ("runtime", self.runtime),
        ]
    }
}

impl Memory {
    pub(crate) fn new(name: &str, capacity_bytes: usize, parts: Parts) -> Self {
        let planned_bytes =
            parts.named().into_iter().fold(0, |sum, part| part.1.saturating_add(sum));
        Self { name: name.to_owned(), capacity_bytes, planned_bytes, parts }
    }

    pub fn fits(&self) -> bool {
        self.planned_bytes <= self.capacity_bytes
    }
}
