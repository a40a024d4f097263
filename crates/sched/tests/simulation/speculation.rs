//! The steps that drafts save, and the rows that they may waste.

use ir::Sampling;
use plimsoll_sched::{Bounds, Job, Load, Rules, StepCost};

use crate::naive;
use crate::policy::{VOCABULARY, job, with_beams, with_pages};
use crate::world::{World, roofline, roomy};

/// With this habit the model counts, and with none it cannot be predicted.
const COUNTS: f32 = 8.0;

fn speculating(speculate: usize, source_length: usize) -> Bounds {
    Bounds { speculate, ..roomy(VOCABULARY, 32, source_length) }
}

/// A prompt that shows how counting goes on.
fn counting(max_new_tokens: usize) -> Job {
    Job { prompt: (0..VOCABULARY as u32).chain(0..20).collect(), ..job(0, 0, max_new_tokens) }
}

/// Runs jobs together and checks their answers. Returns the steps that had no prompt in them.
fn run(bounds: Bounds, habit: f32, jobs: &[Job]) -> (usize, Load) {
    let mut world = World::with_habit(bounds, None, habit);
    let ids: Vec<_> = jobs.iter().map(|job| world.submit(job).unwrap()).collect();
    let mut steps = 0;
    while world.turn() {
        steps += usize::from(world.scheduler.load().prefill_rows == 0);
    }
    for (id, job) in ids.iter().zip(jobs) {
        assert_eq!(world.events[id], naive::generate(&world.model, job));
    }
    (steps, world.scheduler.load())
}

#[test]
fn text_that_repeats_its_prompt_takes_a_step_for_several_tokens() {
    assert_eq!(run(speculating(0, 0), COUNTS, &[counting(121)]).0, 120);
    for depth in [1, 2, 3] {
        let (steps, load) = run(speculating(depth, 0), COUNTS, &[counting(121)]);
        assert_eq!(steps, 120 / (depth + 1));
        assert_eq!((load.drafted_tokens, load.accepted_tokens), (120 - steps, 120 - steps));
    }
    assert!(run(speculating(16, 0), COUNTS, &[counting(121)]).0 < 120 / 4);
}

#[test]
fn drafts_come_from_the_encoders_input_too() {
    let copy = Job { source: (0..VOCABULARY as u32).collect(), ..job(0, 1, 33) };
    let (steps, load) = run(speculating(3, 64), COUNTS, &[copy]);
    assert!(steps <= 10 && load.accepted_tokens == load.drafted_tokens, "{steps}, {load:?}");
}

#[test]
fn samples_and_penalized_text_gain_too() {
    let rules = Rules { repetition_penalty: Some(1.1), ..Rules::default() };
    let sampled = Job { sampling: Some(Sampling::default()), seed: 7, rules, ..counting(121) };
    let (steps, load) = run(speculating(3, 0), COUNTS, &[sampled]);
    assert!(steps < 90 && load.accepted_tokens < load.drafted_tokens, "{steps}, {load:?}");
}

#[test]
fn drafts_that_keep_missing_become_rare() {
    // Every token has occurred before, so a job that never backed off would draft at every step.
    let (steps, load) = run(speculating(8, 0), 0.0, &[counting(190)]);
    assert!((1..steps / 3).contains(&load.drafted_tokens), "{load:?}");
}

#[test]
fn a_large_batch_of_doubtful_drafts_gets_few() {
    let drafted = |count: u32| {
        let varied = |first| Job { prompt: vec![first], ..job(0, 0, 150) };
        let jobs: Vec<_> = (0..count).map(varied).collect();
        run(speculating(8, 0), 4.0, &jobs).1.drafted_tokens / count as usize
    };
    let alone = drafted(1);
    let crowded = drafted(32);
    assert!(alone > 100 && crowded < 5, "{alone} and {crowded} for each job");
}

#[test]
fn a_banned_token_is_never_drafted() {
    let rules = Rules { no_repeat_ngram_size: 2, ..Rules::default() };
    let (_, load) = run(speculating(8, 0), COUNTS, &[Job { rules, ..counting(100) }]);
    assert_eq!(load.drafted_tokens, 0);
}

#[test]
fn drafts_stop_short_of_an_end_token() {
    let ended = Job { end_tokens: vec![27], ..counting(100) };
    let (steps, load) = run(speculating(16, 0), COUNTS, &[ended]);
    assert_eq!((steps + load.accepted_tokens, load.drafted_tokens), (7, load.accepted_tokens));
}

#[test]
fn drafts_need_no_more_pages_than_the_job_does() {
    let bounds = with_pages(counting(101).most_pages(), speculating(3, 0));
    assert_eq!(run(bounds, COUNTS, &[counting(101)]).0, 25);
}

#[test]
fn beams_draft_nothing() {
    assert_eq!(run(speculating(3, 0), COUNTS, &[with_beams(2, counting(40))]).1.drafted_tokens, 0);
}

#[test]
fn drafts_follow_the_cost_of_a_row() {
    let drafted =
        |cost| run(Bounds { cost, ..speculating(8, 0) }, 4.0, &[counting(150)]).1.drafted_tokens;
    // As with experts, where each further row has weights of its own to read.
    let steep =
        StepCost { steps: std::array::from_fn(|it| 1.0 + (1 << it) as f32), ..roofline(8.0) };
    let long_attention = StepCost { key: 1.0, ..roofline(8.0) };
    let usual = drafted(roofline(8.0));
    assert!(drafted(roofline(100.0)) > usual && usual > 2 * drafted(steep));
    assert!(usual > 10 * drafted(long_attention));
    assert_eq!(drafted(StepCost::default()), 0);
}

#[test]
fn a_job_that_cannot_draft_loses_under_two_percent_to_those_that_do() {
    // Every row costs the same, so only rejected drafts can delay the last job.
    let cost =
        StepCost { steps: std::array::from_fn(|it| 8.0 + (1 << it) as f32), row: 1.0, key: 0.0 };
    let time = |speculate, habit| {
        let mut world =
            World::with_habit(Bounds { cost, ..speculating(speculate, 0) }, None, habit);
        let rules = Rules { no_repeat_ngram_size: 2, ..Rules::default() };
        world.submit(&Job { rules, ..job(0, 1, 240) }).unwrap();
        for first in 0..4 {
            world.submit(&Job { prompt: vec![first], ..job(0, 0, 240) }).unwrap();
        }
        let mut time = 0;
        while world.turn() {
            time += 8 + world.step.decoder.rows();
        }
        (time as f32, world.scheduler.load().accepted_tokens)
    };
    for habit in [5.0, 6.0, 7.0] {
        let ((off, _), (on, accepted)) = (time(0, habit), time(8, habit));
        assert!(on < 1.02 * off && accepted > 0, "{on} against {off}, with {accepted} accepted");
    }
}
