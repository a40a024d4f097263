//! The frames from and to an engine's process, and those from a Python worker.

// These modules are private to their crates and need nothing of them, so they are compiled here too.
#[allow(dead_code)]
#[path = "../../engine/src/process/frame.rs"]
mod engine_frame;
#[allow(dead_code)]
#[path = "../../handler/src/frame.rs"]
mod worker_frame;

use std::time::Duration;

use engine::{Command, Event, Job, JobId, Load, Report, Rules};
use engine_frame::{Reader, Writer};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn engine_seeds() -> Vec<Vec<u8>> {
    let rules = Rules { sequence_bias: vec![(vec![7], -1.0)], ..Rules::default() };
    let job = Box::new(Job { prompt: vec![0, u32::MAX], rules, ..Job::default() });
    let reports = vec![
        Report::Job(JobId(1), Event::Token { token: 50_000, logprob: -0.1 }),
        Report::Step { load: Load::default(), took: Duration::from_millis(3) },
        Report::Stopped("a reason".into()),
    ];
    let commands = [Command::Submit(JobId(1), job), Command::Mask(JobId(2), vec![5; 4])];
    commands.iter().map(framed).chain([framed(&reports)]).collect()
}

pub fn parse_engine(input: &[u8]) -> bool {
    // A change of size seldom comes with a new length, so the input is also tried under a true one.
    let message = input.get(size_of::<u32>()..).unwrap_or_default();
    let mended = [&(message.len() as u32).to_le_bytes(), message].concat();
    let accepted = [input, &mended].map(|it| survives::<Command>(it) | survives::<Vec<Report>>(it));
    accepted[0]
}

/// What is read can be written, and is then read as the same.
fn survives<T: Serialize + DeserializeOwned>(input: &[u8]) -> bool {
    let Ok(message) = Reader::new(input).read::<T>() else { return false };
    let written = framed(&message);
    assert_eq!(framed(&Reader::new(&written[..]).read::<T>().unwrap()), written);
    true
}

fn framed(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    Writer::new(&mut bytes, 0).write(message).unwrap();
    bytes
}

pub fn worker_seeds() -> Vec<Vec<u8>> {
    let heads = [
        r#"{"type": "imported", "hooks": ["model_fn"]}"#,
        r#"{"type": "failed", "cause": "a reason", "out_of_memory": false}"#,
    ];
    let frame = |head: &str| {
        [&(head.len() as u32).to_le_bytes(), b"\x02\0\0\0", head.as_bytes(), b"ab"].concat()
    };
    heads.map(frame).into()
}

pub fn parse_worker(mut input: &[u8]) -> bool {
    futures::executor::block_on(worker_frame::read(&mut input)).is_ok()
}
