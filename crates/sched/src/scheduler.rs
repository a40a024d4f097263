//! The scheduler as its engine drives it.

use ir::{Capacity, Picked, Step};
use serde::{Deserialize, Serialize};

use crate::buffers::BufferPool;
use crate::draft::Drafter;
use crate::draft_model::{self, Proposer, Round};
use crate::encoder_task::EncoderJobs;
use crate::group::SequenceGroup;
use crate::output::Progress;
use crate::pages::Pages;
use crate::proposals::Record;
use crate::queue::Queue;
use crate::token_sums::TokenSums;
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
    /// The generation jobs that have started, in the order of their claim to pages.
    pub(crate) running: Vec<SequenceGroup>,
    pub(crate) encoder_jobs: EncoderJobs,
    pub(crate) buffer_pool: BufferPool,
    pub(crate) pages: Pages,
    /// The counters of [`Self::load`], which cannot be derived from the other fields.
    pub(crate) counts: Load,
    token_sums: TokenSums,
    round: Round,
    /// How the draft model has fared, over all jobs.
    record: Record,
    /// Whether an urgent input went first in the encoder's latest step.
    urgent_led: bool,
    /// The most steps in flight, and how many have been scheduled and advanced so far.
    overlap: usize,
    scheduled: usize,
    advanced: usize,
}

impl Scheduler {
    /// The memory that [`Self::new`] allocates.
    pub fn bytes(bounds: &Bounds) -> usize {
        Queue::bytes(bounds)
            + BufferPool::count(bounds) * size_of::<SequenceGroup>()
            + EncoderJobs::bytes(bounds)
            + BufferPool::bytes(bounds)
            + Pages::bytes(bounds)
            + TokenSums::bytes(bounds.capacity.vocabulary)
    }

    /// # Panics
    ///
    /// If under these bounds a job could be accepted and never run.
    pub fn new(bounds: Bounds) -> Self {
        let Capacity { sequences, own_length, source_length, .. } = bounds.capacity;
        assert!(BufferPool::count(&bounds) > 0 && bounds.prefill_tokens > 0);
        assert!(bounds.capacity.encoder_rows >= source_length);
        assert!(bounds.capacity.decoder_rows >= sequences);
        assert!(bounds.long_jobs > 0 && (1..=sequences).contains(&bounds.long_sequences));
        assert!(bounds.short_rows <= ir::INTERRUPTING_ROWS);
        let edits = Bounds::edits_for(sequences, own_length, source_length);
        assert!(bounds.capacity.edits >= edits || bounds.capacity.head_width.is_some());
        Self {
            bounds,
            queue: Queue::new(&bounds),
            running: Vec::with_capacity(BufferPool::count(&bounds)),
            encoder_jobs: EncoderJobs::new(&bounds),
            buffer_pool: BufferPool::new(&bounds),
            pages: Pages::new(&bounds),
            counts: Load::default(),
            token_sums: TokenSums::new(bounds.capacity.vocabulary),
            round: Round::default(),
            record: Record::default(),
            urgent_led: false,
            overlap: 1,
            scheduled: 0,
            advanced: 0,
        }
    }

    /// Lets up to `steps` be scheduled before the first is advanced, with commands in between.
    /// They must be advanced in order, and reach each layer of the cache in order: that is what
    /// makes it safe to hand on a page that a step in flight still uses. A draft model
    /// allows only one.
    pub fn overlapping(self, steps: usize) -> Self {
        assert!(steps == 1 || self.bounds.draft_model.is_none());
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
        let running = self.running.iter_mut().map(|group| &mut group.entry);
        let mut entries = running.chain(&mut self.queue.waiting);
        if let Some(entry) = entries.find(|entry| entry.id == id && entry.job.masked) {
            let padded = words.iter().copied().chain(std::iter::repeat(0));
            entry.mask.clear();
            entry.mask.extend(padded.take(self.bounds.capacity.mask_words()));
        }
    }

    /// Ends a job with no further event, and frees all that it holds. It may already be over.
    pub fn cancel(&mut self, id: JobId) {
        self.encoder_jobs.cancel(id);
        if let Some(index) = self.running.iter().position(|group| group.entry.id == id) {
            self.retire(index);
        } else if let Some(entry) = self.queue.remove(id) {
            self.queue.give_back(entry);
        }
    }

    /// Replaces `step` with one for the draft model, and says whether there is one. Before each
    /// [`Self::schedule`], call this and [`Self::advance_draft`] until there is none, with no command
    /// in between.
    pub fn schedule_draft(
        &mut self,
        step: &mut Step,
        report: &mut impl FnMut(JobId, Event),
    ) -> bool {
        let Some(model) = self.bounds.draft_model else { return false };
        step.clear();
        // A job that starts now brings prefill rows, and then no proposal would be used.
        self.admit(report);
        let Self { bounds, pages, token_sums, round, record, running, .. } = self;
        Proposer { bounds, model, pages, token_sums, round, record: *record }
            .schedule(running, step)
    }

    /// Takes the results of the draft model's step.
    pub fn advance_draft<'a>(&mut self, picked: impl Fn(usize) -> Picked<'a>) {
        let vocabulary = self.bounds.capacity.vocabulary;
        draft_model::advance(&mut self.running, picked, vocabulary, self.record);
    }

    /// Replaces `step` with the next one. If that is empty, nothing can run until a command comes
    /// or a step in flight is advanced.
    pub fn schedule(&mut self, step: &mut Step, report: &mut impl FnMut(JobId, Event)) {
        step.clear();
        self.admit(report);
        if self.bounds.capacity.head_width.is_some() {
            self.encoder_jobs.feed(&self.bounds, step);
            self.counts.prefill_rows = step.decoder.rows();
            return;
        }
        let spent = std::mem::take(&mut self.round).seconds();
        let allocated = self.allocate_pages(&mut step.copies);
        let groups = &mut self.running[..allocated];
        batch::encode(&self.bounds, groups, &mut self.urgent_led, step);
        let mut drafter = Drafter::new(&self.bounds, &mut self.pages, groups, spent, step);
        let counts = &mut self.counts;
        counts.decode_rows = batch::decode(
            &self.bounds,
            self.overlap,
            groups,
            &mut drafter,
            &mut self.token_sums,
            step,
        );
        counts.prefill_rows = step.encoder.rows() + step.decoder.rows() - counts.decode_rows;
        counts.drafted_tokens += drafter.drafted;
        for group in groups.iter_mut().filter(|group| !group.picks.is_empty()) {
            group.awaited_step.get_or_insert(self.scheduled);
        }
        if let Some(twins) = &mut self.pages.twins {
            twins.complete(step, &self.running);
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
        if self.bounds.capacity.head_width.is_some() {
            return self.encoder_jobs.report(step, picked, report);
        }
        let mut index = 0;
        let mut wasted = 0.0;
        let number = self.advanced;
        self.advanced += usize::from(!step.is_empty());
        while let Some(group) = self.running.get_mut(index) {
            if group.awaited_step.is_some_and(|awaited| awaited != number) {
                index += 1;
                continue;
            }
            let had_picks = group.awaited_step.take().is_some();
            let id = group.entry.id;
            let accepted = &mut 0;
            let length = group.length();
            let progress =
                group.advance(step, &picked, &mut self.pages, accepted, &mut |e| report(id, e));
            self.counts.accepted_tokens += *accepted;
            for &token in group.buffers.sequences[0].tokens.iter().skip(length) {
                group.proposals.observe(token, &mut self.record);
            }
            if had_picks {
                wasted += group.lead.settle(*accepted);
            }
            group.rewind_choices(self.bounds.layers, &mut self.pages);
            if !group.lineage.is_extended && self.bounds.layers.is_extended(group.length()) {
                // Every key so far was rotated by the other frequencies.
                group.lineage.is_extended = true;
                group.evict(&mut self.pages);
            }
            self.counts.reused_tokens += group.reuse(&mut self.pages);
            if let Err(failure) = progress {
                report(id, Event::Failed(failure));
            }
            if progress == Ok(Progress::Continues) {
                index += 1;
            } else {
                self.retire(index);
            }
        }
        self.running.iter_mut().for_each(|group| group.lead.lose(wasted));
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.queue.waiting.len(),
            running: self.running.len() + self.encoder_jobs.len(),
            sequences: self.bounds.capacity.sequences - self.buffer_pool.free_sequences(),
            pages_used: self.pages.used(),
            pages: self.bounds.capacity.pages,
            ..self.counts
        }
    }

    fn retire(&mut self, index: usize) {
        let mut group = self.running.remove(index);
        group.evict(&mut self.pages);
        self.buffer_pool.give_back(group.buffers);
        self.queue.give_back(group.entry);
    }
}
