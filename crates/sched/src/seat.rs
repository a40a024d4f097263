//! The buffers that a job borrows for as long as it runs, and keeps when it is preempted.

use ir::Capacity;

use crate::lane::{Hypothesis, Lane};
use crate::pages::pages_for;
use crate::{Bounds, MAX_BEAMS};

pub struct Seat {
    /// A sequence for each beam, best first.
    pub lanes: Vec<Lane>,
    /// A beam search's finished hypotheses, best first. There is one for each sequence.
    pub hypotheses: Vec<Hypothesis>,
    /// The page table of the encoder's input.
    pub source: Vec<u32>,
}

/// The preallocated buffers that no job has borrowed.
pub struct Seats {
    empty: Vec<Seat>,
    lanes: Vec<Lane>,
    hypotheses: Vec<Hypothesis>,
}

impl Seats {
    /// How many jobs can run at once.
    pub fn count(bounds: &Bounds) -> usize {
        bounds.running_jobs.min(bounds.capacity.sequences)
    }

    pub fn bytes(bounds: &Bounds) -> usize {
        let Capacity { sequences, own_length, source_length, .. } = bounds.capacity;
        let handles = size_of::<Lane>() + size_of::<Hypothesis>();
        let seat = size_of::<Seat>()
            + sequences.min(MAX_BEAMS) * handles
            + pages_for(source_length) * size_of::<u32>();
        let sequence = handles + Lane::bytes(own_length) + Hypothesis::bytes(own_length);
        Self::count(bounds) * seat + sequences * sequence
    }

    pub fn new(bounds: &Bounds) -> Self {
        let Capacity { sequences, own_length, source_length, .. } = bounds.capacity;
        let seat = |_| Seat {
            lanes: Vec::with_capacity(sequences.min(MAX_BEAMS)),
            hypotheses: Vec::with_capacity(sequences.min(MAX_BEAMS)),
            source: Vec::with_capacity(pages_for(source_length)),
        };
        Self {
            empty: (0..Self::count(bounds)).map(seat).collect(),
            lanes: (0..sequences).map(|_| Lane::new(own_length)).collect(),
            hypotheses: (0..sequences).map(|_| Hypothesis::new(own_length)).collect(),
        }
    }

    pub fn free_lanes(&self) -> usize {
        self.lanes.len()
    }

    pub fn take(&mut self, width: usize) -> Option<Seat> {
        let left = self.lanes.len().checked_sub(width)?;
        let mut seat = self.empty.pop()?;
        seat.lanes.extend(self.lanes.drain(left..));
        seat.hypotheses.extend(self.hypotheses.drain(left..));
        Some(seat)
    }

    pub fn give_back(&mut self, mut seat: Seat) {
        seat.lanes.iter_mut().for_each(Lane::reset);
        seat.hypotheses.iter_mut().for_each(Hypothesis::reset);
        self.lanes.append(&mut seat.lanes);
        self.hypotheses.append(&mut seat.hypotheses);
        self.empty.push(seat);
    }
}
