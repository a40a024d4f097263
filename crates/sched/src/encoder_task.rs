//! Encoder tasks, such as classification and embedding, which generate nothing. Each input passes
//! through the model whole, in one step, beside as many of those that wait behind it as the step
//! can hold.

use std::collections::VecDeque;

use ir::{Pick, Picked, Span, Step};

use crate::batch::{assign_slot, push_rows};
use crate::buffers::BufferPool;
use crate::pages::pages_for;
use crate::queue::Queue;
use crate::{Bounds, EVENT_VALUES, EncodeParams, Event, Failure, Finish, Job, JobId, Rows};

/// The encoder-task jobs that have left the queue.
pub struct EncoderJobs {
    /// Oldest first. A job that has been cancelled keeps its place, but has no id.
    started: VecDeque<(Option<JobId>, Box<Job>)>,
    /// How many of `started` are in steps in flight. The rest make up the next step.
    fed: usize,
    /// The job that was oldest in the queue when it was last overtaken.
    overtaken: Option<JobId>,
}

impl EncoderJobs {
    pub fn bytes(bounds: &Bounds) -> usize {
        bounds.jobs * size_of::<(Option<JobId>, Box<Job>)>()
    }

    pub fn new(bounds: &Bounds) -> Self {
        Self { started: VecDeque::with_capacity(bounds.jobs), fed: 0, overtaken: None }
    }

    pub fn len(&self) -> usize {
        self.started.len()
    }

    /// Starts waiting jobs while the next step has room: first a few of the shortest, and then
    /// others in order of arrival. A job that is overtaken in one step is the first in the next.
    pub fn admit(
        &mut self,
        bounds: &Bounds,
        queue: &mut Queue,
        report: &mut impl FnMut(JobId, Event),
    ) {
        let capacity = bounds.capacity;
        let rows = bounds.prefill_tokens.min(capacity.decoder_rows);
        let room = [
            BufferPool::count(bounds),
            rows,
            capacity.encoder_rows,
            capacity.pages,
            capacity.logit_rows,
        ];
        let with = |taken: [usize; 5], job: &Job| {
            let prompt = job.prompt.len();
            let source = job.source.len();
            let needs = [
                1,
                prompt,
                source,
                pages_for(prompt) + pages_for(source),
                job.encode_params().picks(job),
            ];
            std::array::from_fn(|index| taken[index] + needs[index])
        };
        let mut taken =
            self.started.range(self.fed..).fold([0; 5], |taken, (_, job)| with(taken, job));
        while self.len() < bounds.jobs
            && let Some(oldest) = queue.waiting.front().map(|entry| entry.id)
        {
            let is_due = self.len() == self.fed && self.overtaken == Some(oldest);
            let may_overtake = !is_due && taken[1] < bounds.short_rows;
            let index = may_overtake.then(|| queue.shortest(bounds)).flatten().unwrap_or(0);
            taken = with(taken, &queue.waiting[index].job);
            let is_full = taken.iter().zip(&room).any(|(taken, room)| taken > room);
            // A job is always admitted to an empty step, even if it exceeds the prefill budget. A
            // step goes through one tower, so its jobs all have floats or all have none.
            if let Some((_, first)) = self.started.get(self.fed)
                && (is_full
                    || first.floats.is_empty() != queue.waiting[index].job.floats.is_empty())
            {
                return;
            }
            self.overtaken = (index > 0).then_some(oldest);
            let entry = queue.waiting.remove(index).expect("it was just seen");
            report(entry.id, Event::Started);
            self.started.push_back((Some(entry.id), queue.give_back(entry)));
        }
    }

    pub fn cancel(&mut self, id: JobId) {
        self.started.iter_mut().for_each(|(own, _)| *own = own.filter(|&own| own != id));
    }

    pub fn feed(&mut self, bounds: &Bounds, step: &mut Step) {
        self.started.range(self.fed..).for_each(|(_, job)| feed(bounds, job, step));
        self.fed = self.len();
        step.encoder_ops = 0..bounds.encoder_ops * step.encoder.rows().min(1);
    }

    /// Reports the outputs of the oldest step in flight, which ends its jobs.
    pub fn report<'a>(
        &mut self,
        step: &Step,
        picked: impl Fn(usize) -> Picked<'a>,
        report: &mut impl FnMut(JobId, Event),
    ) {
        let jobs = step.decoder.own.len();
        let mut picks = 0..0;
        self.fed -= jobs;
        for (id, job) in self.started.drain(..jobs) {
            picks = picks.end..picks.end + job.encode_params().picks(&job);
            let Some(id) = id else { continue };
            let mut report = |event| report(id, event);
            let mut rows = picks.clone().map(|index| picked(index).head_output);
            let sent = match job.encode_params().rows {
                Rows::Mean => send_mean(rows, &mut report),
                Rows::Max => send_max(rows, &mut report),
                Rows::Columns(ref columns) => rows.try_for_each(|row| {
                    let value = |at| columns.get(at).map_or(0.0, |&column| row[column as usize]);
                    send(std::array::from_fn(value), columns.len(), &mut report)
                }),
                Rows::At(_) | Rows::All => {
                    rows.try_for_each(|row| send_mean([row].into_iter(), &mut report))
                }
            };
            let finished = Event::Finished { reason: Finish::Length, last: true };
            report(sent.map_or_else(Event::Failed, |()| finished));
        }
    }
}

fn feed(bounds: &Bounds, job: &Job, step: &mut Step) {
    // Nothing outlives the step, so its pages are simply the first ones.
    let mut span = |batch: &mut ir::Batch, tokens: &[u32]| {
        let pages = step.pages.len()..step.pages.len() + pages_for(tokens.len());
        step.pages.extend(pages.clone().map(|page| page as u32));
        Span { rows: push_rows(batch, tokens, 0..tokens.len()), pages, length: tokens.len() }
    };
    let own = span(&mut step.decoder, &job.prompt);
    // An encoder-only model, such as BERT, attends to its own input as the source.
    let mut source = own.clone();
    if !job.source.is_empty() {
        let encoded = span(&mut step.encoder, &job.source);
        source = Span { rows: own.rows.clone(), ..encoded.clone() };
        step.encoder.source.push(encoded);
    }
    let EncodeParams { second_segment, padding, rows } = job.encode_params();
    source.length -= if job.source.is_empty() { *padding } else { 0 };
    step.decoder.floats.extend_from_slice(&job.floats);
    step.is_second_tower = bounds.layers.has_towers && !job.floats.is_empty();
    step.decoder.segments.extend((0..own.length).map(|position| position >= *second_segment));
    let pick = |position| Pick { row: own.rows.start + position, ..Pick::default() };
    match rows {
        Rows::At(positions) => step.picks.extend(positions.iter().copied().map(pick)),
        Rows::Columns(_) => step.picks.push(pick(own.length - 1)),
        Rows::All | Rows::Mean | Rows::Max => step.picks.extend((0..own.length).map(pick)),
    }
    assign_slot(&mut step.encoder, job);
    assign_slot(&mut step.decoder, job);
    step.decoder.extended.resize(own.rows.end, bounds.layers.is_extended(own.length));
    step.decoder.own.push(own);
    step.decoder.source.push(source);
}

/// Reports the mean of one or more rows, summed in their order.
fn send_mean<'a>(
    rows: impl ExactSizeIterator<Item = &'a [f32]> + Clone,
    report: &mut impl FnMut(Event),
) -> Result<(), Failure> {
    let width = rows.clone().next().map_or(0, <[f32]>::len);
    for start in (0..width).step_by(EVENT_VALUES) {
        let mut sums = [0.0; EVENT_VALUES];
        for row in rows.clone() {
            sums.iter_mut().zip(&row[start..]).for_each(|(sum, number)| *sum += number);
        }
        send(sums.map(|sum| sum / rows.len() as f32), width - start, report)?;
    }
    Ok(())
}

fn send_max<'a>(
    rows: impl Iterator<Item = &'a [f32]> + Clone,
    report: &mut impl FnMut(Event),
) -> Result<(), Failure> {
    let width = rows.clone().next().map_or(0, <[f32]>::len);
    for start in (0..width).step_by(EVENT_VALUES) {
        let mut values = [f32::MIN; EVENT_VALUES];
        for row in rows.clone() {
            for (largest, &number) in values.iter_mut().zip(&row[start..]) {
                *largest = if number > *largest || number.is_nan() { number } else { *largest };
            }
        }
        send(values, width - start, report)?;
    }
    Ok(())
}

/// Reports `values`, or as many as are `left`.
fn send(
    values: [f32; EVENT_VALUES],
    left: usize,
    report: &mut impl FnMut(Event),
) -> Result<(), Failure> {
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Failure::NotFinite);
    }
    report(Event::HeadOutput { values, count: EVENT_VALUES.min(left) as u8 });
    Ok(())
}

impl Job {
    fn encode_params(&self) -> &EncodeParams {
        self.encode.as_ref().expect("the bounds admit only encoder tasks")
    }
}

impl EncodeParams {
    /// How many of the job's rows go through the head.
    pub(crate) fn picks(&self, job: &Job) -> usize {
        match &self.rows {
            Rows::At(positions) => positions.len(),
            Rows::Columns(_) => 1,
            Rows::All | Rows::Mean | Rows::Max => job.prompt.len(),
        }
    }
}
