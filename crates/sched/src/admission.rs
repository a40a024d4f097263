//! Admission and preemption: which jobs hold pages of the KV cache.
//!
//! Pages go to the running jobs strictly in their order and are taken back from the last, so the
//! jobs that hold any are always the first ones. The very first can have them all, and
//! [`crate::Bounds::check`] has made sure that this is enough for it. The order is that in which
//! they started, except that short jobs pass all long ones but the first.
//!
//! All of this is settled before a step gets its first row. A job takes pages only after the last
//! chance to preempt it has passed, so no page of a step's copies is freed within that step.
//! Drafts come later, but only borrow pages that are left over, until the step ends.

use ir::{PAGE_TOKENS, PageCopy};

use crate::group::{SequenceGroup, State};
use crate::index::Lineage;
use crate::pages::pages_for;
use crate::{Bounds, Event, Failure, Job, JobId, SHORT_JOBS, Scheduler};

/// A job is admitted only if every sequence could then grow by this much without a preemption.
const HEADROOM_TOKENS: usize = 2 * PAGE_TOKENS;

impl Scheduler {
    /// Allocates pages for the running jobs' next tokens, in order. Returns how many jobs got them.
    pub(crate) fn allocate_pages(&mut self, copies: &mut Vec<PageCopy>) -> usize {
        // The first job alone is within the pool for windows too.
        self.preempt_after(0, |it| it.claims(0) <= it.bounds.claimable());
        let count = self.running.len();
        (0..count).find(|&index| !self.allocate_pages_for(index, copies)).unwrap_or(count)
    }

    fn allocate_pages_for(&mut self, index: usize, copies: &mut Vec<PageCopy>) -> bool {
        self.running[index].fork_choices(&mut self.pages);
        let group = &self.running[index];
        if group.awaited_step.is_some() {
            return true;
        }
        // Only a short job that has just started is evicted while jobs behind it hold pages.
        if group.state == State::Evicted {
            let headroom = self.running[..=index].iter().map(SequenceGroup::headroom).sum();
            let fits = self.preempt_after(index, |it| {
                let group = &it.running[index];
                it.has_room(index, group.pages_to_restore(&it.pages), headroom)
                    && it.has_twins_for(&group.entry.job, group.length())
            });
            if fits {
                self.counts.reused_tokens += self.running[index].restore(&mut self.pages);
            }
            return fits;
        }
        // The last job that holds pages has none to preempt. It waits, keeping what it has
        // computed.
        let needed = group.pages_to_extend();
        let fits = self.preempt_after(index, |it| needed <= it.pages.free());
        if fits {
            self.running[index].extend(&mut self.pages, copies);
        }
        fits
    }

    /// Evicts jobs behind `index`, from the last, until it `fits`. Says whether it does.
    fn preempt_after(&mut self, index: usize, fits: impl Fn(&Self) -> bool) -> bool {
        while !fits(self) {
            let holds_pages = |group: &&mut SequenceGroup| group.state != State::Evicted;
            let Some(last) = self.running[index + 1..].iter_mut().rfind(holds_pages) else {
                return false;
            };
            last.evict(&mut self.pages);
            self.counts.preemptions += 1;
        }
        true
    }

    /// Starts waiting jobs while the step can use more work: first a few of the shortest, and then
    /// others in order of arrival.
    pub(crate) fn admit(&mut self, report: &mut impl FnMut(JobId, Event)) {
        let bounds = self.bounds;
        if bounds.capacity.head_width.is_some() {
            return self.encoder_jobs.admit(&bounds, &mut self.queue, report);
        }
        while let Some(index) = self.queue.shortest(&bounds)
            && self.prefill(|group| bounds.is_urgent(group)) < bounds.short_rows
            && (index == 0
                || self.may_overtake(&self.queue.waiting[index].job, self.queue.waiting[0].id))
            && self.begin(index, report)
        {}
        while !self.queue.waiting.is_empty()
            && self.prefill(|_| true) < bounds.prefill_tokens
            && self.begin(0, report)
        {}
    }

    /// Whether `job` may start before `oldest`, the job that has waited longest. It may only while
    /// something runs that `oldest` could be waiting for anyway, so that a wide or long job gets
    /// its turn however many short ones follow it.
    pub fn may_overtake(&self, job: &Job, oldest: JobId) -> bool {
        let is_short = self.bounds.is_short(job);
        let outlasts = |group: &SequenceGroup| is_short && self.is_long(group);
        self.bounds.capacity.head_width.is_some()
            || self.running.iter().any(|group| group.entry.id < oldest || outlasts(group))
    }

    /// Starts the job at `index` of the queue if there is room, and says whether there was.
    fn begin(&mut self, index: usize, report: &mut impl FnMut(JobId, Event)) -> bool {
        let job = &self.queue.waiting[index].job;
        let lineage = Lineage::new(&self.bounds, job, job.prompt.len() + job.resumed.len());
        let has_pages = self.has_pages_for(job, lineage);
        let (may_start, place) = if self.bounds.is_short(job) {
            let short = self.running.iter().filter(|group| !self.is_long(group)).count();
            (has_pages || short < SHORT_JOBS && self.can_preempt_long(), self.place_for_short())
        } else {
            (has_pages && self.leaves_reserve(job), self.running.len())
        };
        let Some(buffers) = may_start.then(|| self.buffer_pool.take(job.width())).flatten() else {
            return false;
        };
        let entry = self.queue.waiting.remove(index).expect("it was just seen");
        report(entry.id, Event::Started);
        let mut group = SequenceGroup::new(entry, buffers, lineage);
        if has_pages {
            self.counts.reused_tokens += group.restore(&mut self.pages);
        }
        self.running.insert(place, group);
        true
    }

    /// Starts a job at once, with no [`Event::Started`], or returns it if there is no room. This is
    /// how several replicas' schedulers take from one shared queue, so their own queues must be
    /// empty.
    pub fn start(&mut self, id: JobId, job: Box<Job>) -> Result<Option<Box<Job>>, Failure> {
        if self.running.len() == self.bounds.jobs {
            return Ok(Some(job));
        }
        self.submit(id, job)?;
        self.admit(&mut |_, _| ());
        Ok(self.queue.remove(id).map(|entry| self.queue.give_back(entry)))
    }

    fn is_long(&self, group: &SequenceGroup) -> bool {
        !self.bounds.is_short(&group.entry.job)
    }

    /// Behind the other short jobs and the first long one. No job can ever pass that one, and every
    /// long job comes to be it.
    fn place_for_short(&self) -> usize {
        let first_long = self.running.iter().position(|group| self.is_long(group));
        let last_short = self.running.iter().rposition(|group| !self.is_long(group));
        first_long.max(last_short).map_or(0, |ahead| ahead + 1)
    }

    /// Whether a short job that starts now would have a long one to preempt.
    fn can_preempt_long(&self) -> bool {
        self.place_for_short() < self.running.len()
    }

    /// Whether the long jobs, with `job`, stay out of the places that are kept for short ones. A
    /// job that only starts short may have half of those sequences.
    fn leaves_reserve(&self, job: &Job) -> bool {
        let Bounds { long_jobs, long_sequences, capacity, .. } = self.bounds;
        let with_half = long_sequences.midpoint(capacity.sequences);
        let most = if self.bounds.starts_short(job) { with_half } else { long_sequences };
        let long = || self.running.iter().filter(|group| self.is_long(group));
        let sequences: usize = long().map(|group| group.entry.job.width()).sum();
        long().count() < long_jobs && sequences + job.width() <= most
    }

    /// Whether `job` can have pages that no running job needs, now or soon.
    fn has_pages_for(&self, job: &Job, lineage: Lineage) -> bool {
        if self.running.iter().any(|group| group.state == State::Evicted) {
            return false;
        }
        let length = job.prompt.len() + job.resumed.len();
        let skippable = &job.prompt[..job.skippable(length, 0).min(job.prompt.len())];
        let needed =
            pages_for(job.source.len()) + pages_for(length) - self.pages.in_use(lineage, skippable);
        let claims = self.running.iter().map(|group| group.pages_to_extend() + group.headroom());
        self.has_room(self.running.len(), needed, claims.sum::<usize>() + job.headroom(length))
            && self.has_twins_for(job, length)
    }

    /// The same in the pool for windows.
    fn has_twins_for(&self, job: &Job, length: usize) -> bool {
        self.claims(HEADROOM_TOKENS) + self.bounds.claim(job, length + HEADROOM_TOKENS)
            <= self.bounds.claimable()
    }

    /// What the jobs that hold pages claim of that pool, once they have grown by `tokens`.
    fn claims(&self, tokens: usize) -> usize {
        let holders = self.running.iter().filter(|group| group.state != State::Evicted);
        holders.map(|group| self.bounds.claim(&group.entry.job, group.length() + tokens)).sum()
    }

    /// Whether a job with `ahead` jobs before it may take `needed` pages.
    fn has_room(&self, ahead: usize, needed: usize, headroom: usize) -> bool {
        needed + if ahead == 0 { 0 } else { headroom } <= self.pages.free()
    }

    /// The prefill rows that some of the running jobs have still to compute.
    fn prefill(&self, counts: impl Fn(&SequenceGroup) -> bool) -> usize {
        self.running.iter().filter(|group| counts(group)).map(SequenceGroup::prefill).sum()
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
