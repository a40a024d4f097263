//! Random traffic through engines that are too small for it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use plimsoll_sched::{DraftModel, Event, Failure, Job, JobId};

use crate::model::Model;
use crate::naive;
use crate::random::Dice;
use crate::world::{World, draft_model};

const JOBS: usize = 16;
/// More steps than the jobs could need even at one row to a step.
const PATIENCE: usize = 50_000;

/// How often each thing that the simulation is meant to exercise has happened.
#[derive(Debug, Default)]
struct Seen(BTreeMap<&'static str, usize>);

impl Seen {
    fn note(&mut self, what: &'static str, count: impl Into<usize>) {
        *self.0.entry(what).or_default() += count.into();
    }
}

struct Case {
    job: Job,
    expected: Vec<Event>,
}

impl Case {
    /// Starts from some of the expected tokens, as after a restart, and expects only the rest.
    fn resume(&mut self, dice: &mut Dice) {
        let is_token = |&at: &usize| matches!(self.expected[at], Event::Token { .. });
        let tokens: Vec<_> = (0..self.expected.len()).filter(is_token).collect();
        if self.job.forks() || tokens.len() < 2 {
            return;
        }
        for event in self.expected.drain(1..=tokens[dice.rng.usize(..tokens.len() - 1)]) {
            if let Event::Token { token, .. } = event {
                self.job.resumed.push(token);
            }
        }
        self.job.score_prompt = false;
    }
}

struct Traffic<'a> {
    dice: Dice,
    world: World,
    cases: Vec<Case>,
    cancelled: BTreeSet<JobId>,
    /// For each masked job, how many tokens it had when it last got a mask.
    masked_at: BTreeMap<JobId, usize>,
    seen: &'a mut Seen,
}

impl<'a> Traffic<'a> {
    fn new(seed: u64, overlap: usize, has_draft_model: bool, seen: &'a mut Seen) -> Self {
        let mut dice = Dice::new(seed);
        let mut bounds = dice.bounds();
        let mut jobs: Vec<_> = (0..JOBS).map(|_| dice.job(&bounds.capacity)).collect();
        for job in jobs.iter_mut().filter(|job| job.seed.is_multiple_of(6)) {
            *job = dice.with_choices(job.clone(), &bounds.capacity);
        }
        let has_rounds =
            |job: &&Job| job.choices.as_ref().is_some_and(|it| it.tokens.len() > it.width);
        seen.note("choices in rounds", jobs.iter().filter(has_rounds).count());
        if dice.one_in(2) || has_draft_model && dice.one_in(2) {
            bounds.capacity.pages = jobs.iter().map(Job::most_pages).max().unwrap();
        }
        if bounds.encoder_ops == 0 && !seed.is_multiple_of(3) {
            dice.add_layers(&mut bounds, &mut jobs);
        }
        let habit = dice.among(&[0.0, 4.0, 6.0, 8.0]);
        if has_draft_model && !bounds.layers.is_recurrent {
            let usual = draft_model(&bounds, dice.among(&[0.01, 0.01, 0.2]));
            let vocabulary = usual.vocabulary + dice.among(&[2, 2, 2, 0, 5]) - 2;
            let positions = dice.among(&[40, usize::MAX, usize::MAX]);
            bounds.draft_model = Some(DraftModel { vocabulary, positions, ..usual });
        }
        let world = World::with_habit(bounds, dice.one_in(6).then_some(300), habit);
        let mut world = world.overlapping(overlap);
        if bounds.draft_model.is_some() {
            let habit = dice.among(&[habit, habit, 3.0]);
            let model = Model { habit, breaks_every: dice.one_in(4).then_some(20), ..world.model };
            world = world.drafting(model);
        }
        let case = |job| {
            let mut case = Case { expected: naive::generate(&world.model, &job), job };
            if dice.one_in(5) {
                case.resume(&mut dice);
            }
            case
        };
        let cases = jobs.into_iter().map(case).collect();
        Self { dice, world, cases, cancelled: BTreeSet::new(), masked_at: BTreeMap::new(), seen }
    }

    fn run(&mut self) {
        let arrivals = self.dice.rng.usize(1..8);
        let cancellations = self.dice.rng.usize(20..600);
        for _ in 0..PATIENCE {
            if self.world.open.is_empty() && self.world.events.len() == JOBS {
                let load = self.world.scheduler.load();
                self.seen.note("preemptions", load.preemptions);
                self.seen.note("reused tokens", load.reused_tokens);
                self.seen.note("reuse and preemption", load.reused_tokens.min(load.preemptions));
                let ir::Capacity { window_pages, pages, .. } = self.world.bounds.capacity;
                let has_twins = usize::from((1..pages).contains(&window_pages));
                self.seen.note("reuse within windows", has_twins * load.reused_tokens);
                self.seen.note("preemptions with windows", has_twins * load.preemptions);
                self.seen.note("accepted drafts", load.accepted_tokens);
                self.seen.note("rejected drafts", load.drafted_tokens - load.accepted_tokens);
                for step in &self.world.draft_steps {
                    self.seen.note("proposals for several jobs", step.picks.len() > 1);
                    self.seen.note("inputs for the draft model", step.encoder.source.len());
                    self.seen
                        .note("its prefills", step.picks.is_empty() && step.decoder.rows() > 0);
                    self.seen.note("its edits", step.edits.len());
                }
                return;
            }
            while self.dice.one_in(arrivals) && self.arrive() {}
            if self.dice.one_in(if self.paused_at() > 0 { 20 } else { cancellations }) {
                self.cancel();
            }
            let oldest_may_run = self.send_masks();
            self.turn(oldest_may_run);
        }
        panic!("jobs starve: {:?}", self.world.open.keys());
    }

    fn arrive(&mut self) -> bool {
        let Some(case) = self.cases.get(self.world.events.len()) else { return false };
        let is_full = self.world.open.len() == self.world.bounds.jobs;
        assert_eq!(self.world.submit(&case.job).err(), is_full.then_some(Failure::QueueFull));
        self.seen.note("full queues", is_full);
        !is_full
    }

    /// Aims at a job that is partway through the encoder; else at any, even one over or unknown.
    fn cancel(&mut self) {
        let id = JobId(self.dice.rng.u64(..JOBS as u64));
        let is_encoded = |(_, job): &(&JobId, &Job)| job.source == self.world.step.encoder.tokens;
        let encoded = self.world.open.iter().find(is_encoded).filter(|_| self.paused_at() > 0);
        let id = encoded.map_or(id, |(&id, _)| id);
        if self.world.open.contains_key(&id) {
            self.cancelled.insert(id);
        }
        self.seen.note("cancellations", self.world.open.contains_key(&id));
        self.world.cancel(id);
    }

    /// Sends some of the masks that are due. Says whether the job with the first claim to pages
    /// has all that it needs.
    fn send_masks(&mut self) -> bool {
        let mut late = BTreeSet::new();
        let masked = self.world.open.iter().filter(|(_, job)| job.masked);
        for id in masked.map(|(&id, _)| id).collect::<Vec<_>>() {
            let tokens = self.world.tokens(id);
            if self.masked_at.get(&id) == Some(&tokens) {
                continue;
            } else if self.dice.one_in(2) {
                late.insert(id);
            } else {
                self.world.mask(id);
                self.masked_at.insert(id, tokens);
            }
        }
        self.seen.note("late masks", late.len());
        let oldest_has_it = self.world.open.keys().next().is_some_and(|id| !late.contains(id));
        // Where jobs may overtake, any of them may have that claim.
        oldest_has_it && (self.world.bounds.short_rows == 0 || late.is_empty())
    }

    /// The next operation of an encoder pass that is under way, else zero.
    fn paused_at(&self) -> usize {
        self.world.step.encoder_ops.end % self.world.bounds.encoder_ops.max(1)
    }

    fn turn(&mut self, oldest_may_run: bool) {
        let paused = self.paused_at();
        assert!(self.world.turn() || !oldest_may_run, "the oldest job is stuck");
        let step = &self.world.step;
        let load = self.world.scheduler.load();
        let seen = &mut *self.seen;
        let catches_up = |pair: &[ir::Span]| {
            let first_page = |span: &ir::Span| step.pages[span.pages.start];
            first_page(&pair[0]) == first_page(&pair[1]) && pair[1].rows.len() > 1
        };
        if !self.world.in_flight.is_empty() {
            let picking = self.world.in_flight.iter().filter(|step| !step.picks.is_empty());
            seen.note("picks in several steps", picking.count() > 1);
        }
        seen.note("copies", step.copies.len());
        seen.note("copies of twins", step.window_copies.len());
        seen.note("extended rows", step.decoder.extended.contains(&true));
        seen.note("beams catching up", step.decoder.own.windows(2).any(catches_up));
        seen.note("split passes", step.encoder_ops.start > 0);
        seen.note("abandoned passes", step.encoder_ops.start != paused);
        seen.note("interrupted passes", step.encoder_interrupts);
        seen.note("shared passes", step.encoder.source.len() > 1);
        seen.note("full caches", load.pages_used == load.pages);
    }

    fn check(&mut self) {
        for ((id, events), case) in self.world.events.iter().zip(&self.cases) {
            let length = if self.cancelled.contains(id) { events.len() } else { usize::MAX };
            let expected: Vec<_> = case.expected.iter().copied().take(length).collect();
            assert_eq!(*events, expected, "batched, {id:?}: {:?}", case.job);
            let failed = |failure| events.contains(&Event::Failed(failure));
            self.seen.note("broken picks", failed(Failure::NotFinite));
            self.seen.note("dead ends", failed(Failure::NoTokenLeft));
            self.seen.note("resumptions", !case.job.resumed.is_empty());
        }
        // The same scheduler serves, so anything that it has lost or left dirty shows.
        for case in &self.cases {
            assert_eq!(self.world.solo(&case.job), case.expected, "solo: {:?}", case.job);
        }
    }
}

fn simulate(seeds: Range<u64>, overlap: fn(u64) -> usize) {
    simulate_with(seeds, overlap, false);
}

fn simulate_with(seeds: Range<u64>, overlap: fn(u64) -> usize, has_draft_model: bool) -> Seen {
    let mut seen = Seen::default();
    for seed in seeds {
        // The test harness shows this only on failure, where the last line names the culprit.
        println!("seed {seed}");
        let mut traffic = Traffic::new(seed, overlap(seed), has_draft_model, &mut seen);
        traffic.run();
        traffic.check();
    }
    println!("{seen:#?}");
    assert!(seen.0.values().all(|&count| count >= 10), "something was hardly exercised");
    seen
}

#[test]
fn batched_equals_solo_equals_naive() {
    simulate(0..200, |_| 1);
}

#[test]
fn steps_in_flight_change_no_answer() {
    simulate(2000..2300, |seed| 2 + seed as usize % 3);
}

#[test]
fn a_draft_model_changes_no_answer() {
    assert!(simulate_with(3000..3300, |_| 1, true).0["proposals for several jobs"] > 100);
}

#[test]
#[ignore = "needs --full: thousands of seeds"]
fn batched_equals_solo_equals_naive_at_length() {
    simulate(200..2000, |seed| [1, 2, 1, 4][seed as usize % 4]);
    simulate_with(3300..4500, |_| 1, true);
}
