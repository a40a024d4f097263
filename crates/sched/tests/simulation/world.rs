//! A scheduler and its back end, with every call watched.

use std::collections::{BTreeMap, VecDeque};

use ir::{Backend, Capacity, Step};
use plimsoll_sched::{Bounds, DraftModel, Event, Failure, Job, JobId, Layers, Scheduler, StepCost};

use crate::backend::Fake;
use crate::model::Model;
use crate::promises;

/// Bounds that are generous for short jobs, with no reuse, drafts or overtaking. `source_length` is zero
/// for a decoder-only model.
pub fn roomy(vocabulary: usize, sequences: usize, source_length: usize) -> Bounds {
    let own_length = 256;
    let capacity = Capacity {
        vocabulary,
        sequences,
        source_length,
        own_length,
        encoder_rows: source_length,
        decoder_rows: sequences + 32,
        logit_rows: sequences,
        edits: Bounds::edits_for(sequences, own_length, source_length),
        pages: 512,
        window_pages: 0,
        float_width: 0,
        head_width: None,
    };
    let encoder_ops = if source_length == 0 { 0 } else { 24 };
    Bounds {
        capacity,
        layers: Layers::default(),
        running_jobs: sequences,
        long_jobs: sequences,
        long_sequences: sequences,
        jobs: 64,
        prefill_tokens: 32,
        short_rows: 0,
        encoder_ops,
        prefix_caching: false,
        speculate: 0,
        cost: roofline(8.0),
        draft_model: None,
    }
}

/// Steps whose weights take as long to read as so many rows take to multiply.
pub fn roofline(rows: f32) -> StepCost {
    let steps = std::array::from_fn(|index| rows.hypot((1 << index) as f32));
    StepCost { steps, row: 0.5, key: 0.0 }
}

/// A draft model whose steps take this share of the time of those of `bounds`.
pub fn draft_model(bounds: &Bounds, share: f32) -> DraftModel {
    let StepCost { steps, row, key } = bounds.cost;
    DraftModel {
        vocabulary: bounds.capacity.vocabulary,
        positions: usize::MAX,
        encoder_ops: bounds.encoder_ops.div_ceil(2),
        cost: StepCost { steps: steps.map(|it| share * it), row: share * row, key: share * key },
    }
}

pub fn without_allocating<T>(call: impl FnOnce() -> T) -> T {
    let mut result = None;
    assert_eq!(allocation_counter::measure(|| result = Some(call())).count_total, 0);
    result.unwrap()
}

pub struct World {
    pub bounds: Bounds,
    pub model: Model,
    pub scheduler: Scheduler,
    /// The latest step.
    pub step: Step,
    /// The jobs that run or wait.
    pub open: BTreeMap<JobId, Job>,
    pub events: BTreeMap<JobId, Vec<Event>>,
    /// The latest step before it that interrupted no input.
    previous: Step,
    /// Steps that have been scheduled but have not run, and the most that there may be.
    pub in_flight: VecDeque<Step>,
    overlap: usize,
    backend: Fake,
    /// The draft model's bounds and back end, and the steps that it has run.
    draft: Option<(Bounds, Fake)>,
    pub draft_steps: Vec<Step>,
}

impl World {
    pub fn new(bounds: Bounds, breaks_every: Option<u64>) -> Self {
        Self::with_habit(bounds, breaks_every, 0.0)
    }

    pub fn with_habit(bounds: Bounds, breaks_every: Option<u64>, habit: f32) -> Self {
        let model = Model { vocabulary: bounds.capacity.vocabulary, breaks_every, habit };
        Self {
            bounds,
            model,
            scheduler: Scheduler::new(bounds),
            step: Step::with_capacity(&bounds.capacity),
            open: BTreeMap::new(),
            events: BTreeMap::new(),
            previous: Step::with_capacity(&bounds.capacity),
            in_flight: VecDeque::new(),
            overlap: 1,
            backend: Fake::new(model, &bounds),
            draft: None,
            draft_steps: Vec::new(),
        }
    }

    /// Runs `model` for the draft model of the bounds. With the model's own habit it is always right.
    pub fn drafting(self, model: Model) -> Self {
        let DraftModel { vocabulary, positions, encoder_ops, .. } =
            self.bounds.draft_model.unwrap();
        let mut bounds = Bounds { encoder_ops, layers: Layers::default(), ..self.bounds };
        bounds.capacity.vocabulary = vocabulary;
        bounds.capacity.own_length = bounds.capacity.own_length.min(positions);
        bounds.capacity.source_length = bounds.capacity.source_length.min(positions);
        Self { draft: Some((bounds, Fake::new(Model { vocabulary, ..model }, &bounds))), ..self }
    }

    pub fn overlapping(self, overlap: usize) -> Self {
        Self { scheduler: self.scheduler.overlapping(overlap), overlap, ..self }
    }

    /// Ids rise in order of arrival.
    pub fn submit(&mut self, job: &Job) -> Result<JobId, Failure> {
        let id = JobId(self.events.len() as u64);
        let boxed = Box::new(job.clone());
        without_allocating(|| self.scheduler.submit(id, boxed))?;
        self.open.insert(id, job.clone());
        self.events.insert(id, Vec::new());
        Ok(id)
    }

    pub fn cancel(&mut self, id: JobId) {
        without_allocating(|| self.scheduler.cancel(id));
        self.open.remove(&id);
        self.check_load();
    }

    /// Sends a masked job the mask for its next token.
    pub fn mask(&mut self, id: JobId) {
        let job = &self.open[&id];
        let words = self.model.mask(job.seed, job.resumed.len() + self.tokens(id));
        without_allocating(|| self.scheduler.mask(id, &words));
    }

    /// How many tokens a job has reported.
    pub fn tokens(&self, id: JobId) -> usize {
        self.events[&id].iter().filter(|event| matches!(event, Event::Token { .. })).count()
    }

    /// Schedules one step, and runs the oldest if no other can join it. Says whether it did either.
    pub fn turn(&mut self) -> bool {
        if !self.step.encoder_interrupts {
            std::mem::swap(&mut self.step, &mut self.previous);
        }
        let mut reported = Vec::new();
        let mut report = |id, event| allocation_counter::opt_out(|| reported.push((id, event)));
        while without_allocating(|| self.scheduler.schedule_draft(&mut self.step, &mut report)) {
            let (bounds, backend) = self.draft.as_mut().unwrap();
            promises::check(bounds, &self.previous, &self.step);
            backend.run(&self.step).unwrap();
            self.draft_steps.push(self.step.clone());
            without_allocating(|| self.scheduler.advance_draft(|index| backend.picked(index)));
        }
        without_allocating(|| self.scheduler.schedule(&mut self.step, &mut report));
        promises::check(&self.bounds, &self.previous, &self.step);
        self.in_flight.extend((!self.step.is_empty()).then(|| self.step.clone()));
        let is_busy = !self.in_flight.is_empty();
        if (self.step.is_empty() || self.in_flight.len() == self.overlap)
            && let Some(oldest) = self.in_flight.pop_front()
        {
            self.backend.run(&oldest).unwrap();
            let picked = |index| self.backend.picked(index);
            without_allocating(|| self.scheduler.advance(&oldest, picked, &mut report));
        }
        for (id, event) in reported {
            assert!(self.open.contains_key(&id), "{id:?} is over, but reported {event:?}");
            self.events.get_mut(&id).unwrap().push(event);
            if event.is_final() {
                self.open.remove(&id);
            }
        }
        self.check_load();
        is_busy
    }

    /// Runs a job with the engine to itself.
    pub fn solo(&mut self, job: &Job) -> Vec<Event> {
        let id = self.submit(job).unwrap();
        while self.open.contains_key(&id) {
            self.mask(id);
            assert!(self.turn(), "a job alone is stuck");
        }
        self.events[&id].clone()
    }

    /// Sequences and pages are held by started jobs only, and only short starts overtake.
    fn check_load(&self) {
        let load = self.scheduler.load();
        let started: Vec<_> = self.open.keys().map(|id| !self.events[id].is_empty()).collect();
        let mut later = self.open.values().zip(&started).skip_while(|(_, started)| **started);
        let is_long = |job: &Job| self.bounds.shortest([job].into_iter()).is_none();
        assert!(!later.any(|(job, &started)| started && is_long(job)), "a long job overtook");
        assert_eq!(load.running, started.iter().filter(|&&started| started).count());
        assert_eq!(load.running + load.waiting, self.open.len());
        let running = || self.open.values().zip(&started).filter(|it| *it.1).map(|it| it.0);
        assert_eq!(load.sequences, running().map(Job::width).sum::<usize>());
        assert!(load.pages_used <= running().map(Job::most_pages).sum::<usize>());
        assert!(load.running <= self.bounds.running_jobs);
        assert!(load.accepted_tokens <= load.drafted_tokens);
        assert!(self.bounds.prefix_caching || load.reused_tokens == 0);
        let rows = self.step.encoder.rows() + self.step.decoder.rows();
        assert_eq!(load.prefill_rows + load.decode_rows, rows);
        assert!(self.step.decoder.rows() - load.decode_rows <= self.bounds.prefill_tokens);
    }
}
