//! The buffers that a job borrows for as long as it runs, and keeps when it is preempted.

use ir::Capacity;

use crate::pages::pages_for;
use crate::sequence::{Hypothesis, Sequence};
use crate::{Bounds, MAX_BEAMS};

pub struct Buffers {
    /// A sequence for each beam, best first.
    pub sequences: Vec<Sequence>,
    /// A beam search's finished hypotheses, best first. There is one for each sequence.
    pub hypotheses: Vec<Hypothesis>,
    /// The page table of the encoder's input.
    pub source: Vec<u32>,
}

/// The preallocated buffers that no job has borrowed.
pub struct BufferPool {
    empty: Vec<Buffers>,
    sequences: Vec<Sequence>,
    hypotheses: Vec<Hypothesis>,
}

impl BufferPool {
    /// How many jobs can run at once.
    pub fn count(bounds: &Bounds) -> usize {
        bounds.running_jobs.min(bounds.capacity.sequences)
    }

    pub fn bytes(bounds: &Bounds) -> usize {
        let Capacity { sequences, own_length, source_length, .. } = bounds.capacity;
        let handles = size_of::<Sequence>() + size_of::<Hypothesis>();
        let per_job = size_of::<Buffers>()
            + sequences.min(MAX_BEAMS) * handles
            + pages_for(source_length) * size_of::<u32>();
        let per_sequence = handles + Sequence::bytes(own_length) + Hypothesis::bytes(own_length);
        Self::count(bounds) * per_job + sequences * per_sequence
    }

    pub fn new(bounds: &Bounds) -> Self {
        let Capacity { sequences, own_length, source_length, .. } = bounds.capacity;
        let buffers = |_| Buffers {
            sequences: Vec::with_capacity(sequences.min(MAX_BEAMS)),
            hypotheses: Vec::with_capacity(sequences.min(MAX_BEAMS)),
            source: Vec::with_capacity(pages_for(source_length)),
        };
        Self {
            empty: (0..Self::count(bounds)).map(buffers).collect(),
            sequences: (0..sequences as u32)
                .map(|state| Sequence::new(own_length, state))
                .collect(),
            hypotheses: (0..sequences).map(|_| Hypothesis::new(own_length)).collect(),
        }
    }

    pub fn free_sequences(&self) -> usize {
        self.sequences.len()
    }

    pub fn take(&mut self, width: usize) -> Option<Buffers> {
        let left = self.sequences.len().checked_sub(width)?;
        let mut buffers = self.empty.pop()?;
        buffers.sequences.extend(self.sequences.drain(left..));
        buffers.hypotheses.extend(self.hypotheses.drain(left..));
        Some(buffers)
    }

    pub fn give_back(&mut self, mut buffers: Buffers) {
        buffers.sequences.iter_mut().for_each(Sequence::reset);
        buffers.hypotheses.iter_mut().for_each(Hypothesis::reset);
        self.sequences.append(&mut buffers.sequences);
        self.hypotheses.append(&mut buffers.hypotheses);
        self.empty.push(buffers);
    }
}
