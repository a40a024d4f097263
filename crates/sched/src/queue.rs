//! The waiting queue, which also bounds how many jobs the engine holds.

use std::collections::VecDeque;

use crate::{Bounds, Failure, Job, JobId};

/// A job that the scheduler has accepted, waiting or running.
pub struct Ticket {
    pub id: JobId,
    pub job: Box<Job>,
    /// The grammar mask for the next token. Empty until it arrives.
    pub mask: Vec<u32>,
}

impl Ticket {
    pub fn awaits_mask(&self) -> bool {
        self.job.masked && self.mask.is_empty()
    }
}

pub struct Queue {
    /// The jobs that have not started, oldest first.
    pub waiting: VecDeque<Ticket>,
    /// A preallocated mask buffer for each further job that may be accepted. When none is left, the
    /// queue is full.
    places: Vec<Vec<u32>>,
}

impl Queue {
    pub fn bytes(bounds: &Bounds) -> usize {
        let place = size_of::<Vec<u32>>() + bounds.capacity.mask_words() * size_of::<u32>();
        bounds.jobs * (size_of::<Ticket>() + place)
    }

    pub fn new(bounds: &Bounds) -> Self {
        let place = |_| Vec::with_capacity(bounds.capacity.mask_words());
        Self {
            waiting: VecDeque::with_capacity(bounds.jobs),
            places: (0..bounds.jobs).map(place).collect(),
        }
    }

    pub fn push(&mut self, id: JobId, job: Box<Job>) -> Result<(), Failure> {
        let mask = self.places.pop().ok_or(Failure::QueueFull)?;
        self.waiting.push_back(Ticket { id, job, mask });
        Ok(())
    }

    pub fn remove(&mut self, id: JobId) -> Option<Ticket> {
        self.waiting.remove(self.waiting.iter().position(|ticket| ticket.id == id)?)
    }

    /// Frees the place of a job that is over.
    pub fn give_back(&mut self, mut ticket: Ticket) -> Box<Job> {
        ticket.mask.clear();
        self.places.push(ticket.mask);
        ticket.job
    }
}
