//! The steps that a draft model saves, and those that it may take.

use ir::Sampling;
use plimsoll_sched::{Bounds, Job, Rules};

use crate::model::Model;
use crate::naive;
use crate::policy::{VOCABULARY, job, with_beams, with_pages};
use crate::world::{World, draft_model, roomy};

/// A draft model of this share of the model's cost. With equal `habits` it is always right.
fn world(bounds: Bounds, share: f32, [habit, draft_habit]: [f32; 2]) -> World {
    let draft_model = Some(draft_model(&bounds, share));
    let world = World::with_habit(Bounds { speculate: 4, draft_model, ..bounds }, None, habit);
    let model = Model { habit: draft_habit, ..world.model };
    world.drafting(model)
}

/// Runs a job and checks its answer. Returns the model's steps and the draft model's.
fn run(world: &mut World, job: &Job) -> (usize, usize) {
    world.draft_steps.clear();
    let id = world.submit(job).unwrap();
    let steps = std::iter::from_fn(|| world.turn().then_some(())).count();
    assert_eq!(world.events[&id], naive::generate(&world.model, job));
    (steps, world.draft_steps.len())
}

#[test]
fn a_good_draft_model_saves_most_steps_whatever_the_job() {
    let rules =
        Rules { repetition_penalty: Some(1.5), no_repeat_ngram_size: 2, ..Rules::default() };
    for source in [0, 40] {
        let plain = job(source, 5, 100);
        let sampled = Job { sampling: Some(Sampling::default()), seed: 3, ..plain.clone() };
        for job in [Job { rules: rules.clone(), ..plain.clone() }, sampled, plain] {
            let mut world = world(roomy(VOCABULARY, 4, source as usize), 0.05, [0.0, 0.0]);
            let (steps, _) = run(&mut world, &job);
            let load = world.scheduler.load();
            assert!(steps < 35, "{steps} steps for {job:?}");
            assert_eq!(load.accepted_tokens, load.drafted_tokens);
        }
    }
}

#[test]
fn a_useless_draft_model_is_soon_left_alone() {
    let mut world = world(roomy(VOCABULARY, 4, 0), 0.3, [0.0, 20.0]);
    let draft_steps: Vec<_> =
        (1..6).map(|prompt| run(&mut world, &job(0, prompt, 200)).1).collect();
    assert!((1..25).contains(&draft_steps[0]), "{draft_steps:?}");
    // Five in a hundred steps, at three tenths of the price.
    assert!(draft_steps[1..].iter().all(|&steps| steps <= 12), "{draft_steps:?}");
}

#[test]
fn a_draft_model_that_costs_as_much_as_the_model_never_runs() {
    assert_eq!(run(&mut world(roomy(VOCABULARY, 4, 0), 1.0, [0.0, 0.0]), &job(0, 5, 50)), (50, 0));
}

#[test]
fn a_long_prompt_is_not_read_for_a_short_answer() {
    let draft_steps =
        |new| run(&mut world(roomy(VOCABULARY, 4, 0), 0.2, [0.0; 2]), &job(0, 120, new)).1;
    assert!(draft_steps(5) == 0 && draft_steps(120) > 0);
}

#[test]
fn a_cached_prefix_is_not_read_again() {
    let bounds = Bounds { prefix_caching: true, ..roomy(VOCABULARY, 4, 0) };
    let mut world = world(bounds, 0.05, [0.0, 0.0]);
    let mut rows_of_prompt = || {
        run(&mut world, &job(0, 97, 40));
        let positions = world.draft_steps.iter().flat_map(|step| &step.decoder.positions);
        positions.filter(|&&position| position < 96).count()
    };
    assert_eq!([rows_of_prompt(), rows_of_prompt()], [96, 0]);
}

#[test]
fn text_that_repeats_itself_is_looked_up_instead() {
    let counting = Job { prompt: (0..VOCABULARY as u32).chain(0..20).collect(), ..job(0, 0, 100) };
    let (steps, draft_steps) = run(&mut world(roomy(VOCABULARY, 4, 0), 0.05, [8.0; 2]), &counting);
    assert!(steps < 30 && draft_steps == 0, "{steps} and {draft_steps}");
}

#[test]
fn proposals_need_no_more_pages_than_the_job_does() {
    let job = job(0, 5, 92);
    let bounds = with_pages(job.most_pages(), roomy(VOCABULARY, 4, 0));
    assert!(run(&mut world(bounds, 0.05, [0.0, 0.0]), &job).0 < 35);
}

#[test]
fn beams_get_no_proposals() {
    let mut world = world(roomy(VOCABULARY, 4, 0), 0.05, [0.0, 0.0]);
    assert_eq!(run(&mut world, &with_beams(2, job(0, 5, 40))).1, 0);
}
