//! What transformers 4.51.3 generates from the hash model, as `record.py` wrote it down.

use plimsoll_sched::{Event, Job};
use serde::Deserialize;
use serde_json::Value;

use crate::naive;
use crate::world::{World, roomy};

#[derive(Deserialize)]
struct Case {
    vocabulary: usize,
    /// The fields of a [`Job`] that differ from the default.
    job: Value,
    /// For each returned sequence, its tokens and the sum of their log-probabilities.
    sequences: Vec<(Vec<u32>, f32)>,
}

fn overlay(base: &mut Value, changes: Value) {
    match changes {
        Value::Object(fields) => fields.into_iter().for_each(|(k, v)| overlay(&mut base[k], v)),
        other => *base = other,
    }
}

fn sequences(events: &[Event]) -> Vec<(Vec<u32>, f32)> {
    let mut sequences = vec![(Vec::new(), 0.0)];
    for &event in events {
        let (tokens, total) = sequences.last_mut().unwrap();
        match event {
            Event::Token { token, logprob } => {
                tokens.push(token);
                *total += logprob;
            }
            Event::Finished { last: false, .. } => sequences.push((Vec::new(), 0.0)),
            _ => {}
        }
    }
    sequences
}

#[test]
fn answers_equal_those_of_transformers() {
    let lines: Vec<_> = include_str!("recorded.jsonl").lines().collect();
    assert!(lines.len() >= 300);
    for line in lines {
        let case: Case = serde_json::from_str(line).unwrap();
        let mut job = serde_json::to_value(Job::default()).unwrap();
        overlay(&mut job, case.job);
        let job: Job = serde_json::from_value(job).unwrap();

        let mut world = World::new(roomy(case.vocabulary, job.width(), job.source.len()), None);
        let events = world.solo(&job);
        assert_eq!(events, naive::generate(&world.model, &job), "{line}");
        let found = sequences(&events);
        assert_eq!(found.len(), case.sequences.len(), "{line}");
        for ((tokens, total), (expected, sum)) in found.iter().zip(&case.sequences) {
            assert_eq!(tokens, expected, "{line}");
            assert!((total - sum).abs() < 1e-3 * sum.abs().max(1.0), "{total} for {line}");
        }
    }
}
