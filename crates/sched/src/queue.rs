//! The waiting queue, which also bounds how many jobs the engine holds.

use std::collections::VecDeque;

use crate::{Bounds, Failure, Job, JobId};

/// A job that the scheduler has accepted, waiting or running.
pub struct QueueEntry {
    pub id: JobId,
    pub job: Box<Job>,
    /// The grammar mask for the next token. Empty until it arrives.
    pub mask: Vec<u32>,
}

impl QueueEntry {
    pub fn awaits_mask(&self) -> bool {
        self.job.masked && self.mask.is_empty()
    }
}

pub struct Queue {
    /// The jobs that have not started, oldest first.
    pub waiting: VecDeque<QueueEntry>,
    /// A preallocated mask buffer for each further job that may be accepted. When none is left, the
    /// queue is full.
    spare_masks: Vec<Vec<u32>>,
}

impl Queue {
    pub fn bytes(bounds: &Bounds) -> usize {
        let place = size_of::<Vec<u32>>() + bounds.capacity.mask_words() * size_of::<u32>();
        bounds.jobs * (size_of::<QueueEntry>() + place)
    }

    pub fn new(bounds: &Bounds) -> Self {
        let place = |_| Vec::with_capacity(bounds.capacity.mask_words());
        Self {
            waiting: VecDeque::with_capacity(bounds.jobs),
            spare_masks: (0..bounds.jobs).map(place).collect(),
        }
    }

    pub fn push(&mut self, id: JobId, job: Box<Job>) -> Result<(), Failure> {
        let mask = self.spare_masks.pop().ok_or(Failure::QueueFull)?;
        self.waiting.push_back(QueueEntry { id, job, mask });
        Ok(())
    }

    /// The index of the waiting job that has the best claim to overtake the others.
    pub fn shortest(&self, bounds: &Bounds) -> Option<usize> {
        bounds.shortest(self.waiting.iter().map(|entry| &*entry.job))
    }

    pub fn remove(&mut self, id: JobId) -> Option<QueueEntry> {
        self.waiting.remove(self.waiting.iter().position(|entry| entry.id == id)?)
    }

    /// Frees the place of a job that is over.
    pub fn give_back(&mut self, mut entry: QueueEntry) -> Box<Job> {
        entry.mask.clear();
        self.spare_masks.push(entry.mask);
        entry.job
    }
}
