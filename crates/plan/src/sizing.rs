//! Finds the settings, the placement and the number of instances that serve a workload.

use std::ops::RangeInclusive;

use ir::PAGE_TOKENS;

use crate::estimate::Estimator;
use crate::fit::Fitter;
use crate::limits::{LARGEST_SETTING, USUAL_CACHE_TOKENS, USUAL_REQUESTS, USUAL_SEQUENCES};
use crate::{
    Conflict, Demand, Limits, Placement, Plan, PlanInputs, Rates, RequestMemory, Requested, Speed,
    Workload,
};

/// The most users that one instance is given. Each has a connection and a place in every step.
pub const MOST_USERS_EACH: usize = 4096;

/// Sizes one kind of machine for a workload.
#[derive(Clone)]
pub struct Sizer<'a> {
    /// The settings that the user gave are kept. Others are chosen.
    pub inputs: PlanInputs<'a>,
    pub workload: Workload,
    /// Without rates there is no estimate, and any speed will do.
    pub rates: Option<Rates>,
    /// The memory for request handling under another `--max-concurrent-requests`, if the server's
    /// settings allow that many.
    pub edge_for: &'a dyn Fn(usize) -> Option<RequestMemory<'a>>,
}

/// Some instances of one type, each with the same plan and an equal share of the workload.
#[derive(Clone, Debug)]
pub struct Fleet {
    pub count: usize,
    /// The work of all the instances, as a multiple of the busiest one's. It is under `count` if the
    /// workload does not divide evenly.
    pub load: f64,
    /// The flags that make this plan when they are added to the settings that were given.
    pub flags: Vec<String>,
    pub plan: Plan,
    /// The requests that each instance is to run at once.
    pub at_once: usize,
    /// The most that it has room for.
    pub room: usize,
    /// The speed of an instance that has `at_once` requests.
    pub speed: Option<Speed>,
    /// Whether it serves the workload.
    pub serves: bool,
    /// What was planned with.
    requested: Requested,
}

impl Fleet {
    pub fn tokens_per_second(&self) -> Option<f64> {
        self.speed.map(|speed| self.load * speed.tokens_per_second)
    }

    pub fn prompt_tokens_per_second(&self) -> Option<f64> {
        self.speed.map(|speed| self.load * speed.prompt_tokens_per_second)
    }

    /// The time that a bulk job takes, once the instances have started.
    pub fn hours(&self, demand: Demand) -> Option<f64> {
        let Demand::Records { count, .. } = demand else { return None };
        Some(count as f64 / (self.load * self.speed?.requests_per_second) / 3600.0)
    }
}

impl<'a> Sizer<'a> {
    /// The best that `count` instances can do, whether or not it serves the workload.
    pub fn fleet(&self, count: usize) -> Result<Fleet, Conflict> {
        let demand = self.workload.demand;
        let (Demand::Users { count: requests, .. } | Demand::Records { count: requests, .. }) =
            demand;
        let share = requests.div_ceil(count);
        let (at_once, deadline) = match demand {
            Demand::Users { .. } => (share, f64::INFINITY),
            Demand::Records { at_once, hours, .. } => (share.min(at_once), hours),
        };
        let mut fleet =
            Fleet { count, load: requests as f64 / share as f64, ..self.best(at_once)? };
        fleet.serves &= fleet.hours(demand).is_none_or(|hours| hours <= deadline);
        Ok(fleet)
    }

    /// The fewest instances that serve the workload, if `most` do.
    pub fn fewest(&self, most: usize) -> Option<Fleet> {
        let serving = |count| self.fleet(count).ok().filter(|fleet| fleet.serves);
        match self.workload.demand {
            Demand::Users { count, .. } => {
                serving(count.div_ceil(self.most_users(count.div_ceil(most)..=count)?))
            }
            Demand::Records { count, hours, .. } => {
                let alone = self.fleet(1).ok()?.hours(self.workload.demand)?;
                let most = most.min(count);
                let least = ((alone / hours).ceil() as usize).clamp(1, most);
                // Smaller shares make smaller batches, which are slower, so that may be too few.
                serving(least)
                    .or_else(|| serving(most).and_then(|_| (least + 1..=most).find_map(serving)))
            }
        }
    }

    /// The most users that one instance serves, if that is within `counts`.
    pub fn most_users(&self, counts: RangeInclusive<usize>) -> Option<usize> {
        let serves = |users| self.placements(users).flatten().any(|fleet| fleet.serves);
        let (mut served, most) = (*counts.start(), MOST_USERS_EACH.min(*counts.end()));
        if served > most || !serves(served) {
            return None;
        }
        let mut too_many = most + 1;
        while served + 1 < too_many {
            let users = served.midpoint(too_many);
            *if serves(users) { &mut served } else { &mut too_many } = users;
        }
        Some(served)
    }

    /// The plan that `fleet` would need in order to serve its users, which shows what memory it lacks.
    pub fn needed(&self, fleet: &Fleet) -> Plan {
        let Fleet { plan, requested, at_once, .. } = fleet;
        let inputs = self.with(requested.clone());
        let tokens = self.cache_tokens(at_once.div_ceil(plan.replicas()));
        let max_batch_total_tokens = tokens.max(plan.limits.max_batch_total_tokens);
        let limits = Limits { max_batch_total_tokens, ..plan.limits };
        let fitter =
            Fitter::new(&inputs, plan.precision, plan.placement.unwrap_or(Placement::WHOLE));
        let needed = fitter.filter(|_| !inputs.spec.is_encoder_task).map(|it| it.plan(limits));
        Plan { fits: false, notes: Vec::new(), ..needed.unwrap_or_else(|| plan.clone()) }
    }

    /// The fastest placement that serves `share` requests on one instance, or else the roomiest.
    fn best(&self, share: usize) -> Result<Fleet, Conflict> {
        let merit = |fleet: &Fleet| match (fleet.serves, fleet.speed) {
            (true, speed) => (true, speed.map_or(0.0, |speed| speed.tokens_per_second)),
            // Of those that do not fit at all, the one with the most shards comes nearest.
            (false, _) => (false, fleet.room as f64 - fleet.plan.replicas() as f64 / 1e3),
        };
        let better = |best: Result<Fleet, _>, next: Result<Fleet, _>| match (&best, &next) {
            (Ok(old), Ok(new)) if merit(new) > merit(old) => next,
            (Err(_), Ok(_)) => next,
            _ => best,
        };
        self.placements(share).reduce(better).expect("one GPU to a replica is always tried")
    }

    /// One instance for `share` requests, with each number of shards that leaves no GPU idle.
    fn placements(&self, share: usize) -> impl Iterator<Item = Result<Fleet, Conflict>> {
        let gpus = self.inputs.machine.gpus.len();
        let choices: Vec<_> = match self.inputs.requested.shards {
            None if gpus > 1 => {
                (1..=gpus).filter(|&it| gpus.is_multiple_of(it)).map(Some).collect()
            }
            given => vec![given],
        };
        choices.into_iter().map(move |shards| self.placed(share, shards))
    }

    fn placed(&self, share: usize, shards: Option<usize>) -> Result<Fleet, Conflict> {
        let Workload { demand, size } = self.workload;
        let mut inputs = self.with(self.settings(share.min(MOST_USERS_EACH), shards));
        if matches!(demand, Demand::Users { .. }) {
            self.limit_length(&mut inputs.requested);
        }
        let mut plan = inputs.plan_without_fixes()?;
        // Records vary in length, so they get a limit only where the usual ones are too low.
        if matches!(demand, Demand::Records { .. }) && plan.room_for(size) == 0 {
            self.limit_length(&mut inputs.requested);
            plan = inputs.plan_without_fixes()?;
        }
        // Asking for the cache puts it before larger steps and faster placements, which at most
        // doubles it.
        let is_near =
            (share.div_ceil(2).saturating_sub(1).max(1)..share).contains(&plan.room_for(size));
        if is_near && matches!(demand, Demand::Users { .. }) && self.inputs.on_gpu() {
            let tokens = self.cache_tokens(share.div_ceil(plan.replicas()));
            inputs
                .requested
                .max_batch_total_tokens
                .get_or_insert(tokens.max(plan.limits.max_total_tokens));
            plan = inputs.plan_without_fixes()?;
        }
        let least_edge = inputs.edge.least + (inputs.edge.tokenizing)(&plan.limits);
        let room = if plan.limits.edge_bytes < least_edge { 0 } else { plan.room_for(size) };
        let (at_once, least_speed) = match demand {
            Demand::Users { least_speed, .. } => (share, least_speed),
            Demand::Records { .. } => (share.min(room).max(1), 0.0),
        };
        let rates = self.rates.as_ref().filter(|_| at_once <= room);
        let speed = rates.map(|rates| Estimator::new(&plan, rates).speed(size, at_once));
        let is_fast = speed.is_none_or(|it| it.tokens_per_second >= least_speed * at_once as f64);
        let flags = flags(&self.inputs.requested, &inputs.requested);
        let serves = at_once <= room && is_fast;
        Ok(Fleet {
            count: 1,
            load: 1.0,
            flags,
            plan,
            at_once,
            room,
            speed,
            serves,
            requested: inputs.requested,
        })
    }

    /// Raises those defaults that would keep `share` requests from running at once.
    fn settings(&self, share: usize, shards: Option<usize>) -> Requested {
        let PlanInputs { spec, requested, machine, .. } = &self.inputs;
        let mut requested = Requested { shards, ..requested.clone() };
        if share > USUAL_REQUESTS && (self.edge_for)(share).is_some() {
            requested.max_concurrent_requests.get_or_insert(share);
        }
        if spec.is_encoder_task {
            return requested;
        }
        let each = share.div_ceil((machine.gpus.len() / shards.unwrap_or(1).max(1)).max(1));
        let sequences = each * self.workload.size.beams;
        // A recurrent state is large, so there should be no more than are needed.
        if sequences > USUAL_SEQUENCES || spec.program.is_recurrent() {
            requested.max_batch_size.get_or_insert(sequences);
        }
        // On a GPU the cache takes the rest of the card in any case.
        let tokens = self.cache_tokens(each);
        if machine.gpus.is_empty() && tokens > USUAL_CACHE_TOKENS {
            let longest =
                requested.max_total_tokens.max(requested.max_input_tokens.map(|it| it + 1));
            requested.max_batch_total_tokens.get_or_insert(tokens.max(longest.unwrap_or(0)));
        }
        requested
    }

    /// Demands room for a request of the workload's size, in whole pages if the model has the positions.
    fn limit_length(&self, requested: &mut Requested) {
        let spec = self.inputs.spec;
        // A model for images or recordings has lengths of its own.
        if spec.media_rows.is_some() {
            return;
        }
        let size = self.workload.size;
        let whole = if spec.is_encoder_task { size.input } else { self.cache_tokens(1) };
        let most = [spec.longest_request(), requested.max_batch_total_tokens];
        let after_input = requested.max_input_tokens.map_or(0, |input| input + 1);
        let total = most.into_iter().flatten().fold(whole, usize::min).max(after_input).max(2);
        requested.max_total_tokens.get_or_insert(total);
    }

    fn cache_tokens(&self, requests: usize) -> usize {
        let pages = self.workload.size.pages(self.inputs.spec.program.encoder.is_some());
        (requests * pages * PAGE_TOKENS).min(LARGEST_SETTING)
    }

    fn with(&self, requested: Requested) -> PlanInputs<'a> {
        let edge = requested.max_concurrent_requests.and_then(self.edge_for);
        PlanInputs { requested, edge: edge.unwrap_or(self.inputs.edge), ..self.inputs.clone() }
    }
}

/// The flags that turn the `given` settings into the `chosen` ones.
fn flags(given: &Requested, chosen: &Requested) -> Vec<String> {
    let values = |it: &Requested| {
        [
            ("--num-shard", it.shards),
            ("--max-total-tokens", it.max_total_tokens),
            ("--max-batch-total-tokens", it.max_batch_total_tokens),
            ("--max-batch-size", it.max_batch_size),
            ("--max-concurrent-requests", it.max_concurrent_requests),
        ]
    };
    let changed = values(chosen).into_iter().zip(values(given)).filter(|(new, old)| new != old);
    changed
        .filter_map(|((flag, value), _)| Some([flag.into(), value?.to_string()]))
        .flatten()
        .collect()
}
