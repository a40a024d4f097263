//! Beam search over whole rows and whole copies of sequences, tokens at minus infinity included.

use ir::Candidate;
use plimsoll_sched::{Beams, EarlyStopping, Event, Failure, Finish, Job};

use crate::model::Model;
use crate::naive::{BANNED, forward, log_softmax, process, rank};

#[derive(Clone, Default)]
struct Beam {
    generated: Vec<(u32, f32)>,
    score: f32,
    stops: bool,
    finished: bool,
}

fn top<T>(mut items: Vec<T>, count: usize, key: impl Fn(&T) -> f32) -> Vec<T> {
    items.sort_by(|left, right| key(right).partial_cmp(&key(left)).unwrap());
    items.truncate(count);
    items
}

fn rule_out(condition: bool) -> f32 {
    if condition { -1e9 } else { 0.0 }
}

pub fn search(
    model: &Model,
    job: &Job,
    beams: Beams,
    events: &mut Vec<Event>,
) -> Result<(), Failure> {
    let Beams { width, returned, length_penalty, early_stopping } = beams;
    let penalty = |length: usize| (length as f64).powf(length_penalty) as f32;
    let start = |score| Beam { score, ..Beam::default() };
    let mut running: Vec<_> = (0..width).map(|index| start(rule_out(index > 0))).collect();
    let mut kept = vec![start(-1e9); width];

    for length in 1.. {
        let best = continuations(model, job, &running)?;
        if best[0].score == BANNED && kept.iter().all(|beam| !beam.finished) {
            return Err(Failure::NoTokenLeft);
        }
        let go_on = |beam: &Beam| Beam { score: beam.score + rule_out(beam.stops), ..beam.clone() };
        running = top(best.iter().map(go_on).collect(), width, |beam| beam.score);
        kept.extend(best.iter().enumerate().map(|(index, beam)| {
            let finished = beam.stops && index < width;
            let score = beam.score / penalty(length) + rule_out(!finished);
            Beam { score, finished, ..beam.clone() }
        }));
        kept = top(kept, width, |beam| beam.score);

        let never = early_stopping == EarlyStopping::Never && length_penalty > 0.0;
        let possible = running[0].score / penalty(if never { job.max_new_tokens } else { length });
        let worst = kept.iter().map(|beam| beam.score).fold(f32::INFINITY, f32::min);
        let may_improve =
            kept.iter().any(|beam| possible > if beam.finished { worst } else { -1e9 });
        let is_full = kept.iter().all(|b| b.finished) && early_stopping == EarlyStopping::Eager;
        if !may_improve || is_full || best.iter().all(|beam| beam.stops) {
            break;
        }
    }

    for (index, Beam { generated, .. }) in kept[..returned].iter().enumerate() {
        events.extend(generated.iter().map(|&(token, logprob)| Event::Token { token, logprob }));
        let ended = generated.last().is_some_and(|(token, _)| job.end_tokens.contains(token));
        let reason = if ended { Finish::EndToken } else { Finish::Length };
        events.push(Event::Finished { reason, last: index == returned - 1 });
    }
    Ok(())
}

fn continuations(model: &Model, job: &Job, running: &[Beam]) -> Result<Vec<Beam>, Failure> {
    let mut all = Vec::new();
    for (index, beam) in running.iter().enumerate() {
        // The first beam's copies tie at -1e9 on every token, so any order will do: take its own.
        let mut row = row(model, job, beam, if beam.generated.is_empty() { 0 } else { index })?;
        row.resize(model.vocabulary, Candidate { token: u32::MAX, logprob: BANNED, key: BANNED });
        all.extend(row.into_iter().map(|candidate| (beam, candidate)));
    }
    let count = (1 + job.end_tokens.len()).max(2) * running.len();
    let best = top(all, count, |(beam, candidate)| beam.score + candidate.key);
    let extend = |(beam, Candidate { token, logprob, .. }): (&Beam, Candidate)| {
        let generated = [&beam.generated[..], &[(token, logprob)]].concat();
        let stops = job.end_tokens.contains(&token) || generated.len() >= job.max_new_tokens;
        Beam { generated, score: beam.score + logprob, stops, finished: false }
    };
    Ok(best.into_iter().map(extend).collect())
}

fn row(model: &Model, job: &Job, beam: &Beam, index: usize) -> Result<Vec<Candidate>, Failure> {
    if beam.score == BANNED {
        return Ok(Vec::new());
    }
    let generated = beam.generated.iter().map(|&(token, _)| token);
    let history: Vec<_> = job.prompt.iter().copied().chain(generated).collect();
    let mut scores = log_softmax(&forward(model, job, &history)?);
    process(model, job, &history, index, &mut scores);
    let keep = if job.end_tokens.is_empty() { 2 } else { job.end_tokens.len() as u32 + 1 };
    Ok(rank(job, &scores, history.len(), index, keep).candidates)
}
