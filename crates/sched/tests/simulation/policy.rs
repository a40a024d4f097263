//! Who runs when, and at what cost.

use std::collections::HashSet;

use ir::PAGE_TOKENS;
use plimsoll_sched::{
    Beams, Bounds, EarlyStopping, Event, Failure, Job, MAX_RULE_TOKENS, Rules, Scheduler,
};

use crate::naive;
use crate::world::{World, roomy};

pub const VOCABULARY: usize = 40;

pub fn job(source: u32, prompt: u32, max_new_tokens: usize) -> Job {
    let tokens = |count| (0..count).map(|at| at * 7 % VOCABULARY as u32).collect();
    Job { source: tokens(source), prompt: tokens(prompt), max_new_tokens, ..Job::default() }
}

pub fn with_beams(width: usize, job: Job) -> Job {
    let early_stopping = EarlyStopping::Heuristic;
    Job { beams: Some(Beams { width, returned: 1, length_penalty: 1.0, early_stopping }), ..job }
}

pub fn with_pages(pages: usize, mut bounds: Bounds) -> Bounds {
    bounds.capacity.pages = pages;
    bounds
}

/// Runs every open job to its end, checks the answers, and returns the rows spent on prefill.
pub fn drain(world: &mut World) -> usize {
    let jobs = world.open.clone();
    let mut prefill = 0;
    while world.turn() {
        prefill += world.scheduler.load().prefill_rows;
    }
    for (id, job) in &jobs {
        assert_eq!(world.events[id], naive::generate(&world.model, job));
    }
    prefill
}

#[test]
fn bytes_is_what_new_allocates() {
    for bounds in [roomy(VOCABULARY, 1, 0), roomy(32_128, 5, 100), roomy(50_257, 128, 1024)] {
        for bounds in [bounds, Bounds { prefix_caching: true, speculate: 4, ..bounds }] {
            let allocated = allocation_counter::measure(|| drop(Scheduler::new(bounds)));
            assert_eq!(allocated.bytes_total as usize, Scheduler::bytes(&bounds));
        }
    }
}

#[test]
fn a_refused_job_takes_no_place() {
    let mut world = World::new(Bounds { jobs: 1, ..roomy(VOCABULARY, 4, 0) }, None);
    assert_eq!(world.submit(&job(0, 0, 5)), Err(Failure::Invalid));
    let first = world.submit(&job(0, 3, 5)).unwrap();
    assert_eq!(world.submit(&job(0, 3, 5)), Err(Failure::QueueFull));
    world.cancel(first);
    world.submit(&job(0, 3, 5)).unwrap();
    drain(&mut world);
}

#[test]
fn a_sliced_prompt_never_delays_a_running_sequence() {
    let mut world = World::new(roomy(VOCABULARY, 4, 0), None);
    let running = world.submit(&job(0, 1, 50)).unwrap();
    let long = world.submit(&job(0, 6 * 32, 5)).unwrap();
    for steps in 1..=6 {
        world.turn();
        assert_eq!((world.tokens(running), world.tokens(long)), (steps, steps / 6));
        let load = world.scheduler.load();
        assert_eq!((load.decode_rows, load.prefill_rows), (1, 32));
    }
}

#[test]
fn a_long_input_is_encoded_between_the_steps_of_others() {
    let mut world = World::new(roomy(VOCABULARY, 4, 128), None);
    let running = world.submit(&job(5, 1, 50)).unwrap();
    world.turn();
    let long = world.submit(&job(4 * 32, 1, 5)).unwrap();
    for steps in 1..=4 {
        world.turn();
        assert_eq!(world.step.encoder_ops, 6 * (steps - 1)..6 * steps);
        assert_eq!((world.tokens(running), world.tokens(long)), (1 + steps, steps / 4));
    }
}

#[test]
fn short_inputs_are_encoded_together_and_decoded_at_once() {
    let mut world = World::new(roomy(VOCABULARY, 4, 128), None);
    let ids = [10, 10, 12, 1].map(|length| world.submit(&job(length, 1, 5)).unwrap());
    world.turn();
    assert_eq!(ids.map(|id| world.tokens(id)), [1, 1, 1, 0]);
}

#[test]
fn a_wide_job_does_not_starve_among_narrow_ones() {
    let mut world = World::new(roomy(VOCABULARY, 4, 0), None);
    world.submit(&job(0, 1, 10)).unwrap();
    let wide = world.submit(&with_beams(4, job(0, 1, 5))).unwrap();
    for _ in 0..10 + 5 {
        world.submit(&job(0, 1, 3)).unwrap();
        world.turn();
    }
    assert_eq!(world.tokens(wide), 5);
}

#[test]
fn a_job_without_its_mask_holds_up_nobody() {
    let mut world = World::new(roomy(VOCABULARY, 2, 0), None);
    let masked = world.submit(&Job { masked: true, ..job(0, 20, 5) }).unwrap();
    let others = [(); 3].map(|()| world.submit(&job(0, 20, 5)).unwrap());
    while world.turn() {}
    assert_eq!(others.map(|id| world.tokens(id)), [5; 3]);
    assert_eq!(world.events[&masked], [Event::Started]);

    world.mask(masked);
    world.turn();
    assert_eq!((world.step.decoder.rows(), world.tokens(masked)), (1, 1));
    assert!(!world.turn(), "a mask serves for one token");
}

#[test]
fn jobs_wait_when_the_edits_run_out() {
    let mut world = World::new(roomy(VOCABULARY, 32, 0), None);
    let rules = Rules { suppress_tokens: vec![3; MAX_RULE_TOKENS], ..Rules::default() };
    for _ in 0..8 {
        world.submit(&with_beams(4, Job { rules: rules.clone(), ..job(0, 1, 4) })).unwrap();
    }
    world.turn();
    world.turn();
    let room = world.bounds.capacity.edits / MAX_RULE_TOKENS;
    assert!(room < 32);
    assert_eq!(world.step.picks.len(), room / 4 * 4, "the beams of a job pick together");
    drain(&mut world);
}

#[test]
fn beams_share_their_source_and_prompt() {
    let mut world = World::new(roomy(VOCABULARY, 4, 32), None);
    let id = world.submit(&with_beams(4, job(32, 32, 10))).unwrap();
    world.turn();
    assert_eq!(world.scheduler.load().prefill_rows, 32 + 32);
    world.turn();
    assert_eq!(world.step.pages.iter().collect::<HashSet<_>>().len(), 2 + 2 + 4);
    world.cancel(id);
    assert_eq!(world.scheduler.load().pages_used, 0);
}

#[test]
fn the_youngest_job_gives_way() {
    let mut world = World::new(with_pages(14, roomy(VOCABULARY, 4, 0)), None);
    let ids = [(); 3].map(|()| world.submit(&job(0, 1, 200)).unwrap());
    for _ in 0..7 * PAGE_TOKENS {
        world.turn();
    }
    assert_eq!(ids.map(|id| world.tokens(id)), [7, 7, 4].map(|pages| pages * PAGE_TOKENS));
    assert_eq!(world.scheduler.load().preemptions, 1);
    drain(&mut world);
}

#[test]
fn preempted_beams_recompute_their_prompt_once() {
    let older = job(0, 1, 250);
    let prompt = 160;
    let new = 90;
    let search = Job { score_prompt: true, ..with_beams(3, job(0, prompt, new)) };
    let mut world = World::new(with_pages(search.most_pages(), roomy(VOCABULARY, 4, 0)), None);
    world.submit(&older).unwrap();
    for _ in 0..100 {
        world.turn();
    }
    world.submit(&search).unwrap();
    let prefill = drain(&mut world);
    assert_eq!(world.scheduler.load().preemptions, 1);
    let prompt = prompt as usize;
    assert!((2 * prompt..2 * prompt + 3 * new).contains(&prefill), "{prefill}");
}

#[test]
fn headroom_spares_short_jobs_any_preemption() {
    let mut world = World::new(with_pages(10, roomy(VOCABULARY, 16, 0)), None);
    for prompt in 1..=40 {
        world.submit(&job(0, prompt, 30)).unwrap();
    }
    drain(&mut world);
    assert_eq!(world.scheduler.load().preemptions, 0);
}

#[test]
fn neighbouring_seeds_positions_and_beams_share_no_stream() {
    let streams = (0..1 << 16).map(|n| plimsoll_sched::stream(n as u64 >> 10, n >> 4 & 63, n & 15));
    assert_eq!(streams.collect::<HashSet<_>>().len(), 1 << 16);
}
