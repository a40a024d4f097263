//! Runs the scheduler's steps on a device and on the plain interpreter, and compares every pick.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use engine::{
    Beams, Bounds, Command, Device, EarlyStopping, EncodeParams, Event, Job, JobId, MAX_CANDIDATES,
    Pipeline, Report, Rows, Rules, Runner, Sampling,
};
use ir::{Backend, Fault, Float, Picked, Step};
use plain::{CoarseWeights, Interpreter};

use super::cases::{Case, VOCABULARY};

/// Prompts are cut into slices of this many tokens when they run alone.
const SLICE_TOKENS: usize = 29;

/// The largest error, if that is within the tolerance and no batch changes a bit of any answer.
pub fn check(case: &Case) -> Result<f32> {
    let blueprint = engine::prepare(&case.config, &case.options)?;
    let bounds = blueprint.plan.bounds;
    let has_encoder = blueprint.model.is_encoder_decoder();
    let jobs = if blueprint.model.is_encoder_task() {
        encoder_jobs(has_encoder, case.longest_input)
    } else {
        jobs(has_encoder, !bounds.layers.is_recurrent, case.longest_input)
    };
    let mut device = blueprint.load_unchecked(&CoarseWeights)?;
    let mut plain = Interpreter::new(&blueprint.model.program, &bounds.capacity, &CoarseWeights)?;
    // A little rounding can move a token across a filter's edge, and so change all the others.
    let can_filter = blueprint.plan.precision.float == Float::Float32;

    let mut error = 0f32;
    let mut has_overlapped = false;
    let together = generate(&mut device, bounds, &jobs, |device, step, later_steps| {
        has_overlapped |= later_steps > 0;
        plain.run(&step)?;
        for (index, pick) in step.picks.iter().enumerate() {
            if can_filter || pick.sampling.is_none() {
                let is_head_output = bounds.capacity.head_width.is_some();
                let found = device.picked(index);
                error = error.max(plain::distance(found, plain.picked(index), is_head_output));
            }
        }
        Ok(())
    })?;
    ensure!(error <= case.tolerance, "it is off by {error}, and {} is allowed", case.tolerance);
    let has_finished = |events: &Vec<_>| matches!(events.last(), Some(Event::Finished { .. }));
    ensure!(together.iter().all(has_finished), "a job did not finish");
    ensure!(has_overlapped == (device.depth() > 1), "the devices took turns");

    let one_at_a_time =
        Bounds { running_jobs: 1, prefill_tokens: SLICE_TOKENS, short_rows: 0, ..bounds };
    let alone = generate(&mut device, one_at_a_time, &jobs, |_, _, _| Ok(()))?;
    ensure!(alone == together, "the batch changed an answer");
    Ok(error)
}

/// A device that shows each step to `observe` once it is over, with the count of those in flight.
struct Observed<'a, F> {
    device: &'a mut Device,
    in_flight: VecDeque<Step>,
    observe: F,
}

impl<F> Backend for Observed<'_, F> {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        self.device.run(step)
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        self.device.picked(index)
    }
}

impl<F: FnMut(&Device, Step, usize) -> Result<(), Fault>> Pipeline for Observed<'_, F> {
    fn depth(&self) -> usize {
        self.device.depth()
    }

    fn begin(&mut self, step: &Step) -> Result<(), Fault> {
        self.in_flight.push_back(step.clone());
        self.device.begin(step)
    }

    fn finish(&mut self) -> Result<(), Fault> {
        self.device.finish()?;
        let step = self.in_flight.pop_front().expect("it has begun");
        (self.observe)(self.device, step, self.in_flight.len())
    }
}

/// The events of each job, run as a server would. `observe` follows every step.
pub fn generate(
    device: &mut Device,
    bounds: Bounds,
    jobs: &[Job],
    observe: impl FnMut(&Device, Step, usize) -> Result<(), Fault>,
) -> Result<Vec<Vec<Event>>> {
    let mut events = vec![Vec::new(); jobs.len()];
    let listener = |reports: &[Report]| {
        for report in reports {
            if let &Report::Job(JobId(id), event) = report {
                events[id as usize].push(event);
            }
        }
    };
    let observed = Observed { device, in_flight: VecDeque::new(), observe };
    let mut runner = Runner::new(observed, bounds, listener);
    for (job, id) in jobs.iter().zip(0..) {
        bounds.check(job)?;
        runner.handle(Command::Submit(JobId(id), Box::new(job.clone())));
    }
    while runner.step()? {}
    Ok(events)
}

/// A job whose input has `length` tokens, which differ with the `seed`.
pub fn job(has_encoder: bool, length: usize, seed: usize, vocabulary: usize) -> Job {
    let input = (0..length).map(|index| ((seed + 7 * index * (index + seed)) % vocabulary) as u32);
    let (source, prompt) =
        if has_encoder { (input.collect(), vec![0]) } else { (Vec::new(), input.collect()) };
    Job { source, prompt, max_new_tokens: 3, ..Job::default() }
}

/// The same for an encoder task, as a pair of texts.
pub fn encoder_job(has_encoder: bool, length: usize, vocabulary: usize, rows: Rows) -> Job {
    let Job { prompt, .. } = job(false, length, length, vocabulary);
    let source = if has_encoder { prompt.clone() } else { Vec::new() };
    let encode = Some(EncodeParams { second_segment: length / 2, rows, padding: 0 });
    Job { source, prompt, encode, ..Job::default() }
}

/// They need two steps, so that GPUs with whole layers can overlap.
fn encoder_jobs(has_encoder: bool, long: usize) -> [Job; 4] {
    let kinds = [
        (long, Rows::At(vec![0, long / 2 + 9])),
        (1, Rows::All),
        (17, Rows::All),
        (long, Rows::Mean),
    ];
    kinds.map(|(length, rows)| encoder_job(has_encoder, length, VOCABULARY, rows))
}

fn jobs(has_encoder: bool, has_beams: bool, long: usize) -> [Job; 4] {
    let job = |length| job(has_encoder, length, length, VOCABULARY);
    let rules =
        Rules { repetition_penalty: Some(1.3), suppress_tokens: vec![3, 270], ..Rules::default() };
    let early_stopping = EarlyStopping::Heuristic;
    let beams =
        has_beams.then_some(Beams { width: 3, returned: 2, length_penalty: 1.0, early_stopping });
    let sampling = Sampling {
        temperature: 0.8,
        top_k: 90,
        top_p: 0.9,
        min_p: 0.02,
        typical_p: 0.9,
        epsilon_cutoff: 0.005,
        eta_cutoff: 0.01,
        keep: 1,
    };
    let alternatives = MAX_CANDIDATES;
    // An encoder's decoder gets a prompt too, long enough to cross a page.
    let prompt = (0..18).map(|index| 5 * index).collect();
    [
        // At its longest, it has more picks than there are rows of logits.
        Job { alternatives, rules, score_prompt: true, ..job(long) },
        Job { alternatives, prompt, ..job(3) },
        Job { beams, ..job(15) },
        Job { alternatives, sampling: Some(sampling), ..job(6) },
    ]
}
