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

use crate::pages::pages_for;
use crate::run::{Run, State};
use crate::{Event, Failure, Job, JobId, Scheduler};

/// A job is admitted only if every sequence could then grow by this much without a preemption.
const HEADROOM_TOKENS: usize = 2 * PAGE_TOKENS;

impl Scheduler {
    /// Allocates pages for the running jobs' next tokens, oldest job first. Returns how many jobs
    /// got them.
    pub(crate) fn provide(&mut self, copies: &mut Vec<PageCopy>) -> usize {
        let count = self.running.len();
        (0..count).find(|&index| !self.provide_for(index, copies)).unwrap_or(count)
    }

    fn provide_for(&mut self, index: usize, copies: &mut Vec<PageCopy>) -> bool {
        let run = &self.running[index];
        if run.awaited_step.is_some() {
            return true;
        }
        if run.state == State::Evicted {
            let headroom = self.running[..=index].iter().map(Run::headroom).sum();
            let fits = self.has_room(index, run.pages_to_restore(&self.pages), headroom);
            if fits {
                self.counts.reused_tokens += self.running[index].restore(&mut self.pages);
            }
            return fits;
        }
        // The youngest job that holds pages has none to preempt. It waits, keeping what it has
        // computed.
        let fits = self.preempt_after(index, run.pages_to_extend());
        if fits {
            self.running[index].extend(&mut self.pages, copies);
        }
        fits
    }

    /// Evicts jobs younger than `index` until `needed` pages are free, and says whether they are.
    fn preempt_after(&mut self, index: usize, needed: usize) -> bool {
        let mut holders =
            self.running[index + 1..].iter_mut().rev().filter(|run| run.state != State::Evicted);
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
        if self.bounds.capacity.numbers.is_some() {
            return self.readings.admit(&self.bounds, &mut self.queue, report);
        }
        let mut headroom: usize = self.running.iter().map(Run::headroom).sum();
        let mut work: usize = self.running.iter().map(Run::prefill).sum();
        while work < self.bounds.prefill_tokens
            && let Some(ticket) = self.queue.waiting.front()
        {
            let job = &ticket.job;
            let length = job.prompt.len() + job.resumed.len();
            let skippable = &job.prompt[..job.skippable(length, 0).min(job.prompt.len())];
            let shared = self.pages.in_use(skippable);
            let needed = pages_for(job.source.len()) + pages_for(length) - shared;
            headroom += job.headroom(length);
            if !self.has_room(self.running.len(), needed, headroom) {
                return;
            }
            let Some(seat) = self.seats.take(job.width()) else { return };
            let ticket = self.queue.waiting.pop_front().expect("it was just seen");
            report(ticket.id, Event::Started);
            let mut run = Run::new(ticket, seat);
            self.counts.reused_tokens += run.restore(&mut self.pages);
            work += run.prefill();
            self.running.push(run);
        }
    }

    /// Starts a job at once, with no [`Event::Started`], or returns it if there is no room. This is
    /// how several replicas' schedulers take from one shared queue, so their own queues must be
    /// empty.
    pub fn start(&mut self, id: JobId, job: Box<Job>) -> Result<Option<Box<Job>>, Failure> {
        let is_short = |run: &Run| run.state == State::Evicted;
        if self.running.len() == self.bounds.jobs || self.running.iter().any(is_short) {
            return Ok(Some(job));
        }
        self.submit(id, job)?;
        self.admit(&mut |_, _| ());
        Ok(self.queue.remove(id).map(|ticket| self.queue.give_back(ticket)))
    }

    /// Whether a job with `older` jobs ahead of it may take `needed` pages.
    fn has_room(&self, older: usize, needed: usize, headroom: usize) -> bool {
        needed + if older == 0 { 0 } else { headroom } <= self.pages.free()
    }
}

impl Run {
    fn headroom(&self) -> usize {
        self.ticket.job.headroom(self.length())
    }

    /// The prefill rows still to be computed, in the encoder and in the decoder.
    fn prefill(&self) -> usize {
        let encoded = self.state == State::Decoding;
        self.backlog() + if encoded { 0 } else { self.ticket.job.source.len() }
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
