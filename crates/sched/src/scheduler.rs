//! The scheduler as its engine drives it.

use ir::{Capacity, Picked, Step};
use serde::{Deserialize, Serialize};

use crate::draft::Drafter;
use crate::outcome::Progress;
use crate::pages::Pages;
use crate::queue::Queue;
use crate::reading::Readings;
use crate::run::Run;
use crate::seat::Seats;
use crate::tally::Tally;
use crate::{Bounds, Event, Failure, Job, JobId, batch};

/// How busy the engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// Jobs that have not started.
    pub waiting: usize,
    /// Jobs that have started, preempted ones included.
    pub running: usize,
    /// The sequences of the running jobs. Each beam is one.
    pub sequences: usize,
    /// Pages that jobs hold. Those that only the prefix cache keeps count as free.
    pub pages_used: usize,
    pub pages: usize,
    /// Rows of the latest step that went to encoder inputs, prompts and recomputing.
    pub prefill_rows: usize,
    /// The latest step's other rows: one for each decoding sequence, and one for each draft.
    pub decode_rows: usize,
    /// This and the fields below are totals since the engine started.
    pub preemptions: usize,
    /// Prefix cache hits: tokens that were not computed, because their pages were already filled.
    pub reused_tokens: usize,
    pub drafted_tokens: usize,
    /// Drafted tokens that were accepted.
    pub accepted_tokens: usize,
}

/// Call [`Self::schedule`], run the step, call [`Self::advance`], and repeat. Commands belong
/// between one `advance` and the next `schedule`. Only [`Self::new`] allocates.
pub struct Scheduler {
    pub(crate) bounds: Bounds,
    pub(crate) queue: Queue,
    /// The generation jobs that have started, oldest first.
    pub(crate) running: Vec<Run>,
    pub(crate) readings: Readings,
    pub(crate) seats: Seats,
    pub(crate) pages: Pages,
    /// The counters of [`Self::load`], which cannot be derived from the other fields.
    pub(crate) counts: Load,
    tally: Tally,
    /// The most steps in flight, and how many have been scheduled and advanced so far.
    overlap: usize,
    scheduled: usize,
    advanced: usize,
}

impl Scheduler {
    /// The memory that [`Self::new`] allocates.
    pub fn bytes(bounds: &Bounds) -> usize {
        Queue::bytes(bounds)
            + Seats::count(bounds) * size_of::<Run>()
            + Readings::bytes(bounds)
            + Seats::bytes(bounds)
            + Pages::bytes(bounds)
            + Tally::bytes(bounds.capacity.vocabulary)
    }

    /// # Panics
    ///
    /// If under these bounds a job could be accepted and never run.
    pub fn new(bounds: Bounds) -> Self {
        let Capacity { sequences, own_length, source_length, .. } = bounds.capacity;
        assert!(Seats::count(&bounds) > 0 && bounds.prefill_tokens > 0);
        assert!(bounds.capacity.encoder_rows >= source_length);
        assert!(bounds.capacity.decoder_rows >= sequences);
        let edits = Bounds::edits_for(sequences, own_length, source_length);
        assert!(bounds.capacity.edits >= edits || bounds.capacity.numbers.is_some());
        Self {
            bounds,
            queue: Queue::new(&bounds),
            running: Vec::with_capacity(Seats::count(&bounds)),
            readings: Readings::new(&bounds),
            seats: Seats::new(&bounds),
            pages: Pages::new(&bounds),
            counts: Load::default(),
            tally: Tally::new(bounds.capacity.vocabulary),
            overlap: 1,
            scheduled: 0,
            advanced: 0,
        }
    }

    /// Lets up to `steps` be scheduled before the first is advanced, with commands in between.
    /// They must be advanced in order, and reach each layer of the cache in order: that is what
    /// makes it safe to hand on a page that a step in flight still uses.
    pub fn overlapping(self, steps: usize) -> Self {
        Self { overlap: steps, ..self }
    }

    /// Queues a job. A job that is refused gets no events.
    pub fn submit(&mut self, id: JobId, mut job: Box<Job>) -> Result<(), Failure> {
        self.bounds.check(&job).map_err(|_| Failure::Invalid)?;
        job.rules.merge_repeated_phrases();
        self.queue.push(id, job)
    }

    /// Sets the tokens that a masked job may generate next, in the form of [`ir::Pick::mask`].
    /// Tokens past the end of `words` are banned. Until this comes the job is left out of steps,
    /// but keeps its buffers and its pages.
    pub fn mask(&mut self, id: JobId, words: &[u32]) {
        let running = self.running.iter_mut().map(|run| &mut run.ticket);
        let mut tickets = running.chain(&mut self.queue.waiting);
        if let Some(ticket) = tickets.find(|ticket| ticket.id == id && ticket.job.masked) {
            let padded = words.iter().copied().chain(std::iter::repeat(0));
            ticket.mask.clear();
            ticket.mask.extend(padded.take(self.bounds.capacity.mask_words()));
        }
    }

    /// Ends a job with no further event, and frees all that it holds. It may already be over.
    pub fn cancel(&mut self, id: JobId) {
        self.readings.silence(id);
        if let Some(index) = self.running.iter().position(|run| run.ticket.id == id) {
            self.retire(index);
        } else if let Some(ticket) = self.queue.remove(id) {
            self.queue.give_back(ticket);
        }
    }

    /// Replaces `step` with the next one. If that is empty, nothing can run until a command comes
    /// or a step in flight is advanced.
    pub fn schedule(&mut self, step: &mut Step, report: &mut impl FnMut(JobId, Event)) {
        step.clear();
        if self.bounds.capacity.numbers.is_some() {
            self.admit(report);
            self.readings.feed(&self.bounds, step);
            self.counts.prefill_rows = step.decoder.rows();
            return;
        }
        let mut provided = self.provide(&mut step.copies);
        if provided == self.running.len() {
            self.admit(report);
            provided = self.running.len();
        }
        let runs = &mut self.running[..provided];
        batch::encode(&self.bounds, runs, step);
        let mut drafter = Drafter::new(&self.bounds, &mut self.pages, runs, step);
        let counts = &mut self.counts;
        counts.decode_rows =
            batch::decode(&self.bounds, self.overlap, runs, &mut drafter, &mut self.tally, step);
        counts.prefill_rows = step.encoder.rows() + step.decoder.rows() - counts.decode_rows;
        counts.drafted_tokens += drafter.drafted;
        for run in runs.iter_mut().filter(|run| !run.picks.is_empty()) {
            run.awaited_step.get_or_insert(self.scheduled);
        }
        self.scheduled += usize::from(!step.is_empty());
    }

    /// Takes the results of the oldest step in flight, with `picked(i)` for `step.picks[i]`.
    pub fn advance<'a>(
        &mut self,
        step: &Step,
        picked: impl Fn(usize) -> Picked<'a>,
        report: &mut impl FnMut(JobId, Event),
    ) {
        if self.bounds.capacity.numbers.is_some() {
            return self.readings.report(step, picked, report);
        }
        let (mut index, number) = (0, self.advanced);
        self.advanced += usize::from(!step.is_empty());
        while let Some(run) = self.running.get_mut(index) {
            if run.awaited_step.is_some_and(|awaited| awaited != number) {
                index += 1;
                continue;
            }
            run.awaited_step = None;
            let (id, accepted) = (run.ticket.id, &mut self.counts.accepted_tokens);
            let outcome =
                run.advance(step, &picked, &mut self.pages, accepted, &mut |e| report(id, e));
            self.counts.reused_tokens += run.reuse(&mut self.pages);
            if let Err(failure) = outcome {
                report(id, Event::Failed(failure));
            }
            if outcome == Ok(Progress::Continues) {
                index += 1;
            } else {
                self.retire(index);
            }
        }
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.queue.waiting.len(),
            running: self.running.len() + self.readings.len(),
            sequences: self.bounds.capacity.sequences - self.seats.free_lanes(),
            pages_used: self.pages.used(),
            pages: self.bounds.capacity.pages,
            ..self.counts
        }
    }

    fn retire(&mut self, index: usize) {
        let mut run = self.running.remove(index);
        run.evict(&mut self.pages);
        self.seats.give_back(run.seat);
        self.queue.give_back(run.ticket);
    }
}
