//! Short requests beside heavy loads, at the limits that a CPU has by default.
//!
//! Only who runs when matters here, so there is no model. A step's time is its rows, and an
//! encoder's rows count by the share of its operations that they go through.

use std::collections::BTreeMap;

use fastrand::Rng;
use ir::{Candidate, Capacity, INTERRUPTING_ROWS, MAX_CANDIDATES, Picked, Step};
use plimsoll_sched::{Bounds, EncodeParams, Job, JobId, Rows, SHORT_JOBS, Scheduler};

use crate::policy::with_beams;

const VOCABULARY: u32 = 1000;
const LONGEST: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Model {
    Decoder,
    EncoderDecoder,
    Encoder,
}

const GENERATORS: [Model; 2] = [Model::Decoder, Model::EncoderDecoder];

impl Model {
    fn bounds(self) -> Bounds {
        let source_length = if self == Self::EncoderDecoder { LONGEST } else { 0 };
        let capacity = Capacity {
            window_pages: 0,
            vocabulary: VOCABULARY as usize,
            sequences: 128 + 2 * SHORT_JOBS,
            source_length,
            own_length: LONGEST,
            encoder_rows: source_length,
            decoder_rows: 512 + 128 + 2 * SHORT_JOBS,
            logit_rows: 128,
            edits: Bounds::edits_for(128, LONGEST, source_length),
            pages: 1025,
            float_width: 0,
            head_width: (self == Self::Encoder).then_some(1),
        };
        Bounds {
            capacity,
            layers: Default::default(),
            running_jobs: 128 + SHORT_JOBS,
            long_jobs: 128,
            long_sequences: 128,
            jobs: 256,
            prefill_tokens: 512,
            short_rows: INTERRUPTING_ROWS,
            encoder_ops: if source_length == 0 { 0 } else { 96 },
            prefix_caching: true,
            speculate: 0,
            cost: Default::default(),
            draft_model: None,
        }
    }

    fn job(self, rng: &mut Rng, input: usize, max_new_tokens: usize) -> Job {
        let input = (0..input).map(|_| rng.u32(..VOCABULARY)).collect();
        let encode = Some(EncodeParams { second_segment: 0, padding: 0, rows: Rows::At(vec![0]) });
        match self {
            Self::Decoder => Job { prompt: input, max_new_tokens, ..Job::default() },
            Self::EncoderDecoder => {
                Job { source: input, prompt: vec![0], max_new_tokens, ..Job::default() }
            }
            Self::Encoder => Job { prompt: input, encode, ..Job::default() },
        }
    }

    /// Loads that use up the prefill rows, the sequences and the pages in turn.
    fn heavy_loads(self, rng: &mut Rng) -> Vec<(&'static str, Vec<Job>)> {
        let mut many = |count, input, new| (0..count).map(|_| self.job(rng, input, new)).collect();
        if self == Self::Encoder {
            return vec![("long inputs", many(100, 512, 0)), ("short inputs", many(200, 200, 0))];
        }
        let searches: Vec<_> = many(10, 10, 60);
        vec![
            ("four long prompts", many(4, 3600, 8)),
            ("ten searches", searches.into_iter().map(|job| with_beams(16, job)).collect()),
            ("more prompts than the cache holds", many(12, 2000, 100)),
            ("answers that outgrow the cache", many(60, 10, 600)),
            ("more answers than there are sequences", many(200, 5, 260)),
            ("many prompts of middling length", many(200, 200, 2)),
        ]
    }
}

struct Engine {
    bounds: Bounds,
    scheduler: Scheduler,
    step: Step,
    /// When each job came and, once it is over, when it ended.
    times: BTreeMap<JobId, (usize, Option<usize>)>,
    steps: usize,
    time: usize,
}

impl Engine {
    fn with(bounds: Bounds, jobs: &[Job]) -> Self {
        let step = Step::with_capacity(&bounds.capacity);
        let scheduler = Scheduler::new(bounds);
        let mut engine =
            Self { bounds, scheduler, step, times: BTreeMap::new(), steps: 0, time: 0 };
        jobs.iter().for_each(|job| _ = engine.submit(job.clone()));
        engine
    }

    fn submit(&mut self, job: Job) -> JobId {
        let id = JobId(self.times.len() as u64);
        self.scheduler.submit(id, Box::new(job)).unwrap();
        self.times.insert(id, (self.time, None));
        id
    }

    fn turn(&mut self) {
        self.scheduler.schedule(&mut self.step, &mut |_, _| ());
        assert!(!self.step.is_empty(), "nothing runs");
        let Step { encoder, encoder_ops, decoder, .. } = &self.step;
        self.steps += 1;
        self.time += decoder.rows();
        self.time += encoder.rows() * encoder_ops.len() / self.bounds.encoder_ops.max(1);
        let candidates: [_; MAX_CANDIDATES] = std::array::from_fn(|rank| {
            let logprob = -1.0 - rank as f32;
            Candidate { token: rank as u32, logprob, key: logprob }
        });
        let picked =
            |_| Picked { candidates: &candidates[..32], head_output: &[0.0], ..Picked::default() };
        self.scheduler.advance(&self.step, picked, &mut |id, event| {
            if event.is_final() {
                self.times.get_mut(&id).unwrap().1 = Some(self.time);
            }
        });
    }

    fn is_over(&self, id: JobId) -> bool {
        self.times[&id].1.is_some()
    }

    /// Whether any of the first `count` jobs is unfinished.
    fn works_on(&self, count: usize) -> bool {
        self.times.values().take(count).any(|(_, ended)| ended.is_none())
    }

    fn finish(bounds: Bounds, jobs: &[Job]) -> Self {
        let mut engine = Self::with(bounds, jobs);
        while engine.works_on(jobs.len()) {
            engine.turn();
        }
        engine
    }
}

#[test]
fn a_short_request_takes_a_few_steps_and_under_a_tenth_of_the_heavy_ones_time() {
    let rng = &mut Rng::with_seed(1);
    for model in [Model::Decoder, Model::EncoderDecoder, Model::Encoder] {
        for (load, jobs) in model.heavy_loads(rng) {
            let heavy_time = Engine::finish(model.bounds(), &jobs).time;
            // Jobs that are short themselves are not slowed for one that is shorter still.
            let is_heavy = !model.bounds().is_short(&jobs[0]);
            let mut engine = Engine::with(model.bounds(), &jobs);
            let mut probes = 0;
            while engine.works_on(jobs.len()) {
                // It arrives just after a step has begun, and so waits for all of that step.
                let arrived = engine.time;
                engine.turn();
                if engine.steps > 1 && rng.u8(..3) > 0 {
                    continue;
                }
                let tokens = rng.usize(1..=8);
                let input = rng.usize(1..=16);
                let began = engine.steps;
                let short = engine.submit(model.job(rng, input, tokens));
                while !engine.is_over(short) {
                    engine.turn();
                }
                let steps = engine.steps - began;
                let time = engine.time - arrived;
                assert!(
                    steps <= tokens + 2,
                    "{model:?}, {load}: {steps} steps for {tokens} tokens"
                );
                assert!(
                    !is_heavy || 10 * time < heavy_time,
                    "{model:?}, {load}: {time} of {heavy_time}"
                );
                probes += 1;
            }
            assert!(probes >= 5, "{model:?}, {load}: only {probes} short requests");
        }
    }
}

#[test]
fn a_short_question_with_no_limit_on_its_answer_starts_at_once() {
    let rng = &mut Rng::with_seed(2);
    for model in GENERATORS {
        for (load, jobs) in model.heavy_loads(rng).into_iter().take(2) {
            let mut engine = Engine::with(model.bounds(), &jobs);
            (0..3).for_each(|_| engine.turn());
            let question = engine.submit(model.job(rng, 20, LONGEST - 20));
            let mut events = 0;
            for _ in 0..2 {
                let Engine { scheduler, step, .. } = &mut engine;
                let candidates = &[Candidate::default(); 32];
                scheduler.schedule(step, &mut |id, _| events += usize::from(id == question));
                let picked = |_| Picked { candidates, ..Picked::default() };
                scheduler.advance(step, picked, &mut |id, _| events += usize::from(id == question));
            }
            assert!(events >= 2, "{model:?}, {load}: it has not started and got a token");
        }
    }
}

#[test]
fn no_flood_of_short_requests_starves_the_heavy_ones() {
    let rng = &mut Rng::with_seed(3);
    for model in [Model::Decoder, Model::EncoderDecoder, Model::Encoder] {
        for (load, jobs) in model.heavy_loads(rng) {
            let alone = Engine::finish(model.bounds(), &jobs);
            for (callers, longest) in [(1, 16), (40, 16), (40, 240)] {
                let mut engine = Engine::with(model.bounds(), &jobs);
                let mut open = Vec::new();
                while engine.works_on(jobs.len()) {
                    open.retain(|&id| !engine.is_over(id));
                    while open.len() < callers {
                        let input = rng.usize(1..=longest);
                        open.push(engine.submit(model.job(rng, input, 3)));
                    }
                    engine.turn();
                    // A crowd makes steps slower, and a lone caller makes them smaller.
                    let keeps_up = engine.time < 5 * alone.time || engine.steps < 2 * alone.steps;
                    assert!(keeps_up, "{model:?}, {load}, {callers} callers of {longest} tokens");
                }
            }
        }
    }
}

#[test]
fn a_job_that_needs_every_sequence_or_page_gets_them_in_a_flood() {
    let rng = &mut Rng::with_seed(4);
    for model in GENERATORS {
        let mut bounds = model.bounds();
        bounds.capacity.sequences = 16;
        bounds.long_sequences = 16;
        bounds.capacity.pages = LONGEST / 16 + 1;
        for heavy in [with_beams(16, model.job(rng, 10, 60)), model.job(rng, 4000, 90)] {
            let mut engine = Engine::with(bounds, &[model.job(rng, 5, 30), heavy]);
            while engine.works_on(2) {
                if engine.scheduler.load().waiting < 50 {
                    let new = *rng.choice(&[3, 30, 300]).unwrap();
                    engine.submit(model.job(rng, 5, new));
                }
                engine.turn();
                assert!(engine.steps < 2000, "{model:?}: it starves");
            }
        }
    }
}

#[test]
fn ordinary_traffic_loses_under_3_percent() {
    // Each step also reads the weights, which on a CPU takes as long as this many rows.
    const STEP_ROWS: usize = 8;
    for (model, callers) in [(Model::EncoderDecoder, 64), (Model::Decoder, 32)] {
        let cost = |short_rows, seed| {
            let rng = &mut Rng::with_seed(seed);
            let mut engine = Engine::with(Bounds { short_rows, ..model.bounds() }, &[]);
            while engine.times.len() < 64 || engine.works_on(64) {
                let open = engine.times.values().filter(|(_, ended)| ended.is_none()).count();
                for _ in 0..(callers - open).min(64 - engine.times.len()) {
                    // As in the benchmarks, most requests are small and a few are 16 times that.
                    let mut skewed = |least: f32| (least * 16f32.powf(rng.f32().powi(2))) as usize;
                    let input = skewed(36.0);
                    let new = skewed(8.0);
                    engine.submit(model.job(rng, input, new));
                }
                engine.turn();
            }
            engine.time + STEP_ROWS * engine.steps
        };
        let total = |short_rows| (0..10).map(|seed| cost(short_rows, seed)).sum::<usize>();
        let in_order = total(0);
        let overtaking = total(INTERRUPTING_ROWS);
        println!("{model:?}: {overtaking} against {in_order}");
        assert!(100 * overtaking < 103 * in_order);
    }
}
