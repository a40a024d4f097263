//! The ledger against a pretend engine, which dies at random and at certain jobs.

use std::collections::{BTreeMap, VecDeque};

use crate::{Beams, Command, EarlyStopping, Event, Failure, Finish, Job, JobId};
use fastrand::Rng;

use super::ledger::{Delivery, Key, Ledger};

const END: u32 = 0;

/// All that any engine says of a job. Its seed stands for its input.
fn events(job: &Job) -> Vec<Event> {
    let mut events = vec![Event::Started];
    let scores = if job.score_prompt { 1..job.prompt.len() } else { 0..0 };
    for logprob in scores.map(|index| index as f32) {
        let others = 0..job.alternatives as u32;
        events.extend(others.map(|token| Event::PromptAlternative { token, logprob }));
        events.push(Event::PromptScore { logprob });
    }
    let sequences = job.beams.map_or(1, |beams| beams.returned);
    for sequence in 0..sequences {
        let mut reason = Finish::Length;
        for position in job.resumed.len()..job.max_new_tokens {
            let token = Rng::with_seed(job.seed + (100 * sequence + position) as u64).u32(..30);
            let logprob = position as f32;
            let others = 0..job.alternatives as u32;
            events.extend(others.map(|token| Event::Alternative { token, logprob }));
            events.push(Event::Token { token, logprob });
            if token == END {
                reason = Finish::EndToken;
                break;
            }
        }
        events.push(Event::Finished { reason, last: sequence + 1 == sequences });
    }
    events
}

fn random_job(rng: &mut Rng) -> Job {
    let early_stopping = EarlyStopping::Eager;
    let beams = Beams { width: 2, returned: 2, length_penalty: 1.0, early_stopping };
    let beams = (rng.u8(..4) == 0).then_some(beams);
    Job {
        prompt: vec![1; rng.usize(1..4)],
        max_new_tokens: rng.usize(1..30),
        end_tokens: vec![END],
        seed: rng.u64(..1 << 40),
        alternatives: if beams.is_none() { rng.usize(..3) } else { 0 },
        score_prompt: rng.bool(),
        masked: beams.is_none() && rng.bool(),
        beams,
        ..Job::default()
    }
}

struct Running {
    script: VecDeque<Event>,
    awaits_mask: bool,
    job: Box<Job>,
}

#[derive(Default)]
struct World {
    engine: BTreeMap<JobId, Running>,
    /// Events on their way to the ledger.
    wire: VecDeque<(JobId, Event)>,
    /// By seed, the event at which a job kills the engine.
    poisons: BTreeMap<u64, Event>,
    jobs: Vec<(Key, Job)>,
    heard: Vec<Vec<Event>>,
    deaths: usize,
}

impl World {
    fn add(&mut self, ledger: &mut Ledger<usize>, job: Job) {
        let key = ledger.add(job.clone(), Delivery::AtTheEnd, self.jobs.len());
        if job.masked {
            ledger.mask(key, vec![1]);
        }
        self.jobs.push((key, job));
        self.heard.push(Vec::new());
    }

    /// Has each job say one thing more, and delivers some of what has been said.
    fn step(&mut self, ledger: &mut Ledger<usize>, rng: &mut Rng) {
        for command in ledger.commands() {
            match command {
                Command::Submit(id, job) => {
                    let (script, awaits_mask) = (events(&job).into(), job.masked);
                    assert!(self.engine.insert(id, Running { script, awaits_mask, job }).is_none());
                }
                Command::Mask(id, _) => {
                    self.engine.entry(id).and_modify(|running| running.awaits_mask = false);
                }
                Command::Cancel(id) => drop(self.engine.remove(&id)),
                Command::Adapt(..) | Command::Coalesce(_) | Command::Ping => {}
            }
        }
        for (&id, running) in &mut self.engine {
            let event = running.script[0];
            if self.poisons.get(&running.job.seed) == Some(&event) {
                self.deliver(ledger, usize::MAX);
                return self.kill(ledger);
            }
            let is_token = matches!(event, Event::Token { .. });
            if !(is_token && running.awaits_mask) {
                running.awaits_mask |= is_token && running.job.masked;
                self.wire.extend(running.script.pop_front().map(|event| (id, event)));
            }
        }
        self.engine.retain(|_, running| !running.script.is_empty());
        self.deliver(ledger, rng.usize(..=self.wire.len()));
    }

    fn deliver(&mut self, ledger: &mut Ledger<usize>, most: usize) {
        for (id, event) in self.wire.drain(..most.min(self.wire.len())) {
            let mut told = None;
            ledger.hear(id, event, |owner, _| told = Some(*owner));
            let Some(owner) = told else { continue };
            self.heard[owner].push(event);
            if self.jobs[owner].1.masked && matches!(event, Event::Token { .. }) {
                ledger.mask(self.jobs[owner].0, vec![1]);
            }
        }
    }

    fn kill(&mut self, ledger: &mut Ledger<usize>) {
        self.deaths += 1;
        self.engine.clear();
        self.wire.clear();
        ledger.commands().for_each(drop);
        for (owner, event) in ledger.engine_lost() {
            self.heard[owner].push(event);
        }
        ledger.engine_ready();
    }

    fn finish(&mut self, ledger: &mut Ledger<usize>, rng: &mut Rng) {
        let is_over = (0..100_000).any(|_| {
            self.step(ledger, rng);
            ledger.len() == 0
        });
        assert!(is_over, "a job is stuck");
    }
}

fn ready() -> Ledger<usize> {
    let mut ledger = Ledger::new();
    ledger.engine_ready();
    ledger
}

#[test]
fn only_poison_fails_and_the_rest_hear_each_event_once() {
    for seed in 0..300 {
        let (rng, ledger, mut world) = (&mut Rng::with_seed(seed), &mut ready(), World::default());
        // Outside kills could pass for a job's own doing, but fewer than three cannot.
        let (mut kills, mut cancelled) = (2, Vec::new());
        while world.jobs.len() < 30 {
            match rng.u8(..20) {
                0..4 => {
                    let job = random_job(rng);
                    if rng.u8(..10) == 0 {
                        // Of the tokens and scores, which say where in the job they are.
                        let mut all = events(&job);
                        all.retain(|event| !matches!(event, Event::Finished { .. }));
                        world.poisons.insert(job.seed, all[rng.usize(..all.len())]);
                    }
                    world.add(ledger, job);
                }
                4 if kills > 0 && rng.u8(..3) == 0 => {
                    kills -= 1;
                    world.kill(ledger);
                }
                5 if !world.jobs.is_empty() => {
                    let key = world.jobs[rng.usize(..world.jobs.len())].0;
                    cancelled.extend(ledger.cancel(key));
                }
                _ => world.step(ledger, rng),
            }
        }
        world.finish(ledger, rng);

        for (owner, ((_, job), heard)) in world.jobs.iter().zip(&world.heard).enumerate() {
            let expected = events(job);
            if cancelled.contains(&owner) {
                assert!(expected.starts_with(heard), "seed {seed}");
            } else if world.poisons.contains_key(&job.seed) {
                let (last, before) = heard.split_last().unwrap();
                assert_eq!(*last, Event::Failed(Failure::EngineLost), "seed {seed}");
                assert!(expected.starts_with(before), "seed {seed}");
            } else {
                assert_eq!(*heard, expected, "seed {seed}");
            }
        }
        assert!(world.deaths <= 2 + 10 * world.poisons.len(), "seed {seed}: {}", world.deaths);
    }
}

#[test]
fn a_job_that_is_alone_outlives_four_deaths_and_not_five() {
    let (rng, ledger, mut world) = (&mut Rng::with_seed(0), &mut ready(), World::default());
    let job = Job { prompt: vec![1], max_new_tokens: 1, ..Job::default() };
    world.poisons.insert(job.seed, events(&job)[1]);
    world.add(ledger, job);
    world.finish(ledger, rng);
    assert_eq!(world.deaths, 5);
}

#[test]
fn a_long_suspect_that_runs_well_does_not_hold_the_others_up() {
    let (rng, ledger, mut world) = (&mut Rng::with_seed(0), &mut ready(), World::default());
    let is_long = |job: &Job| events(job).len() > 25;
    let jobs = (0..).map(|seed| Job { max_new_tokens: 30, seed, ..Job::default() });
    jobs.filter(is_long).take(3).for_each(|job| world.add(ledger, job));
    for _ in 0..2 {
        world.step(ledger, rng);
        world.deliver(ledger, usize::MAX);
        world.kill(ledger);
    }
    assert_eq!((ledger.suspects(), ledger.held()), (3, 2));
    while ledger.held() > 0 {
        world.step(ledger, rng);
        assert!(world.engine.len() <= 1);
    }
    assert_eq!((ledger.suspects(), ledger.len()), (0, 3));
}
