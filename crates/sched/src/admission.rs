//! Admission and preemption: which jobs hold pages of the KV cache.
//!
//! Pages go to jobs strictly by age and are taken back from the youngest, so the jobs that hold any
//! are always the oldest ones. The very oldest can have them all, and [`crate::Bounds::check`] has
//! made sure that this is enough for it.
//!
//! All of this is settled before a step gets its first row. A job takes pages only after the last
//! chance to preempt it has passed, so no page of a step's copies is freed within that step.
//! Drafts come later, but only borrow pages that are left over, until the step ends.

use ir::{PAGE_TOKENS, PageCopy};

use crate::group::{SequenceGroup, State};
use crate::pages::pages_for;
use crate::{Event, Failure, Job, JobId, Scheduler};

/// A job is admitted only if every sequence could then grow by this much without a preemption.
const HEADROOM_TOKENS: usize = 2 * PAGE_TOKENS;

impl Scheduler {
    /// Allocates pages for the running jobs' next tokens, oldest job first. Returns how many jobs
    /// got them.
    pub(crate) fn allocate_pages(&mut self, copies: &mut Vec<PageCopy>) -> usize {
        let count = self.running.len();
        (0..count).find(|&index| !self.allocate_pages_for(index, copies)).unwrap_or(count)
    }

    fn allocate_pages_for(&mut self, index: usize, copies: &mut Vec<PageCopy>) -> bool {
        let group = &self.running[index];
        if group.awaited_step.is_some() {
            return true;
        }
        if group.state == State::Evicted {
            let headroom = self.running[..=index].iter().map(SequenceGroup::headroom).sum();
            let fits = self.has_room(index, group.pages_to_restore(&self.pages), headroom);
            if fits {
                self.counts.reused_tokens += self.running[index].restore(&mut self.pages);
            }
            return fits;
        }
        // The youngest job that holds pages has none to preempt. It waits, keeping what it has
        // computed.
        let fits = self.preempt_after(index, group.pages_to_extend());
        if fits {
            self.running[index].extend(&mut self.pages, copies);
        }
        fits
    }

    /// Evicts jobs younger than `index` until `needed` pages are free, and says whether they are.
    fn preempt_after(&mut self, index: usize, needed: usize) -> bool {
        let mut holders = self.running[index + 1..]
            .iter_mut()
            .rev()
            .filter(|group| group.state != State::Evicted);
        while self.pages.free() < needed {
            let Some(youngest) = holders.next() else { return false };
            youngest.evict(&mut self.pages);
            self.counts.preemptions += 1;
        }
        true
    }

    /// Starts waiting jobs in order of arrival, while the step can use more work. None overtakes
    /// another, so a wide or long job gets its turn.
    pub(crate) fn admit(&mut self, report: &mut impl FnMut(JobId, Event)) {
        if self.bounds.capacity.head_width.is_some() {
            return self.encoder_jobs.admit(&self.bounds, &mut self.queue, report);
        }
        let mut headroom: usize = self.running.iter().map(SequenceGroup::headroom).sum();
        let mut work: usize = self.running.iter().map(SequenceGroup::prefill).sum();
        while work < self.bounds.prefill_tokens
            && let Some(entry) = self.queue.waiting.front()
        {
            let job = &entry.job;
            let length = job.prompt.len() + job.resumed.len();
            let skippable = &job.prompt[..job.skippable(length, 0).min(job.prompt.len())];
            let shared = self.pages.in_use(skippable);
            let needed = pages_for(job.source.len()) + pages_for(length) - shared;
            headroom += job.headroom(length);
            if !self.has_room(self.running.len(), needed, headroom) {
                return;
            }
            let Some(buffers) = self.buffer_pool.take(job.width()) else { return };
            let entry = self.queue.waiting.pop_front().expect("it was just seen");
            report(entry.id, Event::Started);
            let mut group = SequenceGroup::new(entry, buffers);
            self.counts.reused_tokens += group.restore(&mut self.pages);
            work += group.prefill();
            self.running.push(group);
        }
    }

    /// Starts a job at once, with no [`Event::Started`], or returns it if there is no room. This is
    /// how several replicas' schedulers take from one shared queue, so their own queues must be
    /// empty.
    pub fn start(&mut self, id: JobId, job: Box<Job>) -> Result<Option<Box<Job>>, Failure> {
        let is_short = |group: &SequenceGroup| group.state == State::Evicted;
        if self.running.len() == self.bounds.jobs || self.running.iter().any(is_short) {
            return Ok(Some(job));
        }
        self.submit(id, job)?;
        self.admit(&mut |_, _| ());
        Ok(self.queue.remove(id).map(|entry| self.queue.give_back(entry)))
    }

    /// Whether a job with `older` jobs ahead of it may take `needed` pages.
    fn has_room(&self, older: usize, needed: usize, headroom: usize) -> bool {
        needed + if older == 0 { 0 } else { headroom } <= self.pages.free()
    }
}

impl SequenceGroup {
    fn headroom(&self) -> usize {
        self.entry.job.headroom(self.length())
    }

    /// The prefill rows still to be computed, in the encoder and in the decoder.
    fn prefill(&self) -> usize {
        let encoded = self.state == State::Decoding;
        self.prefill_left() + if encoded { 0 } else { self.entry.job.source.len() }
    }
}

impl Job {
    /// The pages that this job may soon need, beyond those that its sequences have at `length`
    /// tokens.
    fn headroom(&self, length: usize) -> usize {
        let soon = (length + HEADROOM_TOKENS).min(self.prompt.len() + self.max_new_tokens - 1);
        let forks = self.width() - 1;
        self.width() * (pages_for(soon) - pages_for(length)) + forks
    }
}
