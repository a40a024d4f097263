//! The rows and pages that equal prefixes save. `drain` holds every answer to the naive one.

use ir::{PAGE_TOKENS, Sampling};
use plimsoll_sched::{Bounds, Event, Job};

use crate::naive;
use crate::policy::{VOCABULARY, drain, job, with_beams, with_pages};
use crate::world::{World, roomy};

fn reusing(pages: usize) -> World {
    let bounds = Bounds { prefix_caching: true, ..roomy(VOCABULARY, 8, 0) };
    World::new(with_pages(pages, bounds), None)
}

/// A page of each of these tokens, and then one token more.
fn paged(pages: &[u32]) -> Job {
    let prompt = pages.iter().flat_map(|&token| [token; PAGE_TOKENS]).chain([0]).collect();
    Job { prompt, ..job(0, 0, 1) }
}

/// The prompt rows that a job takes.
fn rows(world: &mut World, job: &Job) -> usize {
    let before = world.scheduler.load().reused_tokens;
    world.submit(job).unwrap();
    let prefill = drain(world);
    let rows = job.prompt.len() - (world.scheduler.load().reused_tokens - before);
    // A last row that runs alone counts as decoding.
    assert!((rows - 1..=rows).contains(&prefill), "{prefill} rows ran, not {rows}");
    rows
}

#[test]
fn a_finished_job_leaves_its_whole_pages_and_they_count_as_free() {
    let mut world = reusing(64);
    assert_eq!(rows(&mut world, &job(0, 100, 5)), 100);
    assert_eq!(world.scheduler.load().pages_used, 0);
    assert_eq!(rows(&mut world, &job(0, 100, 5)), 4);
    assert_eq!(rows(&mut world, &with_beams(3, job(0, 70, 5))), 6);
    assert_eq!(rows(&mut world, &job(0, 96, 5)), PAGE_TOKENS, "the last token needs its row");
}

#[test]
fn a_page_matches_only_after_the_same_tokens() {
    let mut world = reusing(64);
    rows(&mut world, &paged(&[1, 2, 3]));
    assert_eq!(rows(&mut world, &paged(&[4, 2, 3])), 3 * PAGE_TOKENS + 1);
    assert_eq!(rows(&mut world, &paged(&[1, 3, 3])), 2 * PAGE_TOKENS + 1);
    assert_eq!(rows(&mut world, &paged(&[4, 3, 3])), 2 * PAGE_TOKENS + 1);
    let mut nearly = paged(&[1, 2, 3]);
    nearly.prompt[3 * PAGE_TOKENS - 1] = 4;
    assert_eq!(rows(&mut world, &nearly), PAGE_TOKENS + 1);
}

#[test]
fn the_next_turn_of_a_conversation_reuses_the_answer_too() {
    let mut world = reusing(64);
    let first = job(0, 10, 60);
    let answer = world.solo(&first).into_iter().filter_map(|event| match event {
        Event::Token { token, .. } => Some(token),
        _ => None,
    });
    let prompt = first.prompt.iter().copied().chain(answer).chain([1; 10]).collect();
    assert_eq!(rows(&mut world, &Job { prompt, ..job(0, 0, 5) }), 80 - 64);
}

#[test]
fn samples_compute_and_hold_their_prompt_once() {
    // Apart, four of these would need 28 pages.
    let mut world = reusing(12);
    for seed in 0..4 {
        world.submit(&Job { sampling: Some(Sampling::default()), seed, ..job(0, 100, 8) }).unwrap();
    }
    let mut prefill = 0;
    while world.scheduler.load().decode_rows < 4 {
        assert!(world.turn());
        prefill += world.scheduler.load().prefill_rows;
    }
    assert_eq!((prefill, world.scheduler.load().pages_used), (100 + 3 * 4, 6 + 4));
    drain(&mut world);
}

#[test]
fn samples_that_start_in_one_step_share_too() {
    let bounds = Bounds { prefill_tokens: 200, ..reusing(64).bounds };
    let capacity = ir::Capacity { decoder_rows: 208, ..bounds.capacity };
    let mut world = World::new(Bounds { capacity, ..bounds }, None);
    for _ in 0..4 {
        world.submit(&job(0, 40, 5)).unwrap();
    }
    assert_eq!(drain(&mut world), 40 + 3 * 8);
}

#[test]
fn the_least_recently_used_pages_go_first_and_from_the_end() {
    let mut world = reusing(7);
    for pages in [[1, 1], [2, 2], [3, 3], [1, 1]] {
        rows(&mut world, &paged(&pages));
    }
    rows(&mut world, &paged(&[4]));
    assert_eq!(rows(&mut world, &paged(&[1, 1])), 1);
    assert_eq!(rows(&mut world, &paged(&[3, 3])), 1);
    assert_eq!(rows(&mut world, &paged(&[2, 2])), PAGE_TOKENS + 1);
}

#[test]
fn a_scored_prompt_takes_every_row_and_serves_others() {
    let mut world = reusing(64);
    let scored = Job { score_prompt: true, ..job(0, 100, 5) };
    assert_eq!(rows(&mut world, &scored), 100);
    assert_eq!(rows(&mut world, &scored), 100);
    assert_eq!(rows(&mut world, &job(0, 100, 5)), 4);
}

#[test]
fn a_preempted_job_finds_the_pages_that_nobody_took() {
    let mut world = reusing(14);
    let jobs = [job(0, 1, 130), Job { prompt: vec![5], ..job(0, 0, 200) }];
    jobs.iter().for_each(|job| _ = world.submit(job).unwrap());
    drain(&mut world);
    let load = world.scheduler.load();
    assert_eq!((load.preemptions, load.reused_tokens), (1, (14 - 9) * PAGE_TOKENS));
}

#[test]
fn nothing_is_shared_behind_an_encoder() {
    let mut world = World::new(Bounds { prefix_caching: true, ..roomy(VOCABULARY, 4, 32) }, None);
    for job in [job(10, 40, 5), job(11, 40, 5)] {
        assert_eq!(world.solo(&job), naive::generate(&world.model, &job));
    }
    assert_eq!(world.scheduler.load().reused_tokens, 0);
}

#[test]
fn choices_compute_their_prompt_once_without_the_prefix_cache() {
    let mut world = World::new(roomy(50, 4, 0), None);
    let choices =
        plimsoll_sched::Choices { tokens: (0..10).map(|it| vec![it, 1, 2]).collect(), width: 4 };
    let job =
        Job { prompt: vec![3; 100], max_new_tokens: 3, choices: Some(choices), ..Job::default() };
    world.submit(&job).unwrap();
    let mut rows = 0;
    while world.turn() {
        rows += world.step.decoder.rows();
    }
    assert_eq!(rows, 99 + 10 * 3);
}
