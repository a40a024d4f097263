//! A queue, and the metrics of the requests that pass through it.

use std::sync::Arc;

use super::queue::Queue;
use crate::model::Model;
use crate::observe::Metrics;

/// How many requests the operator lets run, and wait.
#[derive(Clone, Copy)]
pub struct Places {
    pub running: usize,
    pub queued: usize,
}

pub struct Traffic {
    /// How many requests may run, and how many wait.
    pub running: usize,
    pub waiting: usize,
    pub queue: Arc<Queue>,
    pub metrics: Metrics,
}

impl Traffic {
    /// For `model`, which may run fewer requests than there are places, or else for any number of
    /// models.
    pub fn new(places: Places, model: Option<&Model>, metrics: Metrics) -> Arc<Self> {
        let width = model.and_then(|Model { served, .. }| match served.service() {
            Some(service) => Some(service.model.limits.max_concurrent_requests),
            None => served.handler().map(|handler| handler.width()),
        });
        let running = places.running.min(width.unwrap_or(usize::MAX));
        // Requests that Python cannot run at once are admitted all the same, and wait.
        let waiting = places.queued + places.running - running;
        // Python sees some of those that wait, so that it can add a worker if its own are stuck.
        let passed_on = (places.running - running).min(handler::MOST_STAND_INS);
        let queue = Queue::new(running + passed_on, waiting - passed_on);
        Arc::new(Self { running, waiting, queue, metrics })
    }
}
