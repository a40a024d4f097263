//! Generation with no cache and no batch. Rules rewrite a whole row of scores, one after another.

use ir::{Candidate, Edit, Pick, Sampling};
use plimsoll_sched::{Event, Failure, Finish, FrequencyPenalty, Job};

use crate::model::Model;
use crate::naive_beams;

pub const BANNED: f32 = f32::NEG_INFINITY;

/// The events of a job that starts from nothing.
pub fn generate(model: &Model, job: &Job) -> Vec<Event> {
    let mut events = vec![Event::Started];
    let result = score_prompt(model, job, &mut events).and_then(|()| match job.beams {
        Some(beams) => naive_beams::search(model, job, beams, &mut events),
        None if job.choices.is_some() => score_choices(model, job, &mut events),
        None => sample(model, job, &mut events),
    });
    events.extend(result.err().map(Event::Failed));
    events
}

pub fn forward(model: &Model, job: &Job, history: &[u32]) -> Result<Vec<f32>, Failure> {
    let logits = model.forward(&job.source, history);
    if logits.iter().any(|logit| logit.is_nan()) { Err(Failure::NotFinite) } else { Ok(logits) }
}

pub fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let pick = Pick { candidates: logits.len(), ..Pick::default() };
    let mut all = plain::pick(logits, &pick, &[], &[]).candidates;
    all.sort_by_key(|candidate| candidate.token);
    all.iter().map(|candidate| candidate.logprob).collect()
}

/// Filters and ranks finished scores. Edits are the only way to hand a pick minus infinity.
pub fn rank(
    job: &Job,
    scores: &[f32],
    position: usize,
    beam: usize,
    keep: u32,
) -> plain::PickResult {
    let assign =
        |(&amount, token)| [Edit::Boost { token, factor: 1.0 }, Edit::Add { token, amount }];
    let edits: Vec<_> = scores.iter().zip(0..).flat_map(assign).collect();
    let pick = Pick {
        beam: job.beams.is_some(),
        unnormalized: job.beams.is_some(),
        edits: 0..edits.len(),
        sampling: job.sampling.map(|sampling| Sampling { keep, ..sampling }),
        stream: plimsoll_sched::stream(job.seed, position, beam),
        candidates: scores.len(),
        alternatives: job.alternatives,
        ..Pick::default()
    };
    plain::pick(&vec![0.0; scores.len()], &pick, &edits, &[])
}

fn score_prompt(model: &Model, job: &Job, events: &mut Vec<Event>) -> Result<(), Failure> {
    for length in (1..job.prompt.len()).filter(|_| job.score_prompt) {
        let logits = forward(model, job, &job.prompt[..length])?;
        let pick = Pick { alternatives: job.alternatives, ..Pick::default() };
        for Candidate { token, logprob, .. } in plain::pick(&logits, &pick, &[], &[]).alternatives {
            events.push(Event::PromptAlternative { token, logprob });
        }
        let logprobs = log_softmax(&logits);
        events.push(Event::PromptScore { logprob: logprobs[job.prompt[length] as usize] });
    }
    Ok(())
}

/// A round reports nothing unless all of it is sound.
fn score_choices(model: &Model, job: &Job, events: &mut Vec<Event>) -> Result<(), Failure> {
    let choices = job.choices.as_ref().unwrap();
    let mut left = choices.tokens.len();
    for round in choices.tokens.chunks(choices.width) {
        let mut reported = Vec::new();
        for choice in round {
            for (position, &token) in choice.iter().enumerate() {
                let logits = forward(model, job, &[&job.prompt, &choice[..position]].concat())?;
                reported
                    .push(Event::Token { token, logprob: log_softmax(&logits)[token as usize] });
            }
            left -= 1;
            reported.push(Event::Finished { reason: Finish::EndToken, last: left == 0 });
        }
        events.append(&mut reported);
    }
    Ok(())
}

fn sample(model: &Model, job: &Job, events: &mut Vec<Event>) -> Result<(), Failure> {
    let mut history = job.prompt.clone();
    let reason = loop {
        let mut scores = forward(model, job, &history)?;
        process(model, job, &history, 0, &mut scores);
        let ranked = rank(job, &scores, history.len(), 0, 1);
        let &Candidate { token, logprob, .. } =
            ranked.candidates.first().ok_or(Failure::NoTokenLeft)?;
        for other in ranked.alternatives {
            events.push(Event::Alternative { token: other.token, logprob: other.logprob });
        }
        events.push(Event::Token { token, logprob });
        history.push(token);
        if job.end_tokens.contains(&token) {
            break Finish::EndToken;
        } else if history.len() >= job.prompt.len() + job.max_new_tokens {
            break Finish::Length;
        }
    };
    events.push(Event::Finished { reason, last: true });
    Ok(())
}

/// transformers' list of processors, in its order.
pub fn process(model: &Model, job: &Job, history: &[u32], beam: usize, scores: &mut [f32]) {
    let rules = &job.rules;
    let length = history.len();
    let prompt = job.prompt.len();
    let input = if job.source.is_empty() { &job.prompt } else { &job.source };

    if let Some(watermark) = rules.watermark {
        for token in green_list(scores.len(), watermark.gamma, history[length - 1]) {
            scores[token] += watermark.delta;
        }
    }
    add_biases(scores, history, &rules.sequence_bias);
    if let Some(penalty) = rules.encoder_repetition_penalty
        && (beam == 0 || rules.penalizes_every_beam)
    {
        penalize(scores, input, (1.0 / f64::from(penalty)) as f32);
    }
    if let Some(penalty) = rules.repetition_penalty {
        penalize(scores, history, penalty);
    }
    penalize_frequency(scores, job, history);
    ban_ngrams(scores, history, history, rules.no_repeat_ngram_size);
    ban_ngrams(scores, history, input, rules.encoder_no_repeat_ngram_size);
    let bad_words = rules.bad_words.iter().filter(|w| job.end_tokens.iter().all(|&e| **w != [e]));
    add_biases(scores, history, &bad_words.map(|w| (w.clone(), BANNED)).collect::<Vec<_>>());
    if length - prompt < job.min_new_tokens {
        ban(scores, |token| job.end_tokens.contains(&token));
    }
    if job.masked {
        let mask = model.mask(job.seed, length - prompt);
        ban(scores, |t| mask.get(t as usize / 32).is_none_or(|word| word & (1 << (t % 32)) == 0));
    }
    let max_length = prompt + job.max_new_tokens;
    for (forced, at) in [(rules.forced_second, 1), (rules.forced_last, max_length - 1)] {
        if let Some(token) = forced.filter(|_| length == at) {
            scores.fill(BANNED);
            scores[token as usize] = 0.0;
        }
    }
    if let Some((start, decay)) = rules.exponential_decay_length_penalty {
        let growth = f64::from(decay).powf(length.saturating_sub(prompt + start) as f64);
        for (score, token) in scores.iter_mut().zip(0..) {
            if job.end_tokens.contains(&token) && *score != BANNED {
                *score += score.abs() * (growth - 1.0) as f32;
            }
        }
    }
    ban(scores, |token| rules.suppress_tokens.contains(&token));
    if length == if prompt > 1 || rules.forced_second.is_none() { prompt } else { prompt + 1 } {
        ban(scores, |token| rules.begin_suppress_tokens.contains(&token));
    }
}

fn ban(scores: &mut [f32], is_banned: impl Fn(u32) -> bool) {
    scores.iter_mut().zip(0..).filter(|(_, token)| is_banned(*token)).for_each(|s| *s.0 = BANNED);
}

fn add_biases(scores: &mut [f32], history: &[u32], list: &[(Vec<u32>, f32)]) {
    let mut dictionary = Vec::<(&Vec<u32>, f32)>::new();
    for (phrase, bias) in list {
        match dictionary.iter_mut().find(|entry| entry.0 == phrase) {
            Some(entry) => entry.1 = *bias,
            None => dictionary.push((phrase, *bias)),
        }
    }
    dictionary.sort_by_key(|(phrase, _)| phrase.len() > 1);
    let mut total = vec![0.0; scores.len()];
    for (phrase, bias) in dictionary {
        let stem = phrase.len() - 1;
        if phrase.len() <= history.len() && history[history.len() - stem..] == phrase[..stem] {
            total[phrase[stem] as usize] += bias;
        }
    }
    scores.iter_mut().zip(total).for_each(|(score, bias)| *score += bias);
}

fn penalize(scores: &mut [f32], tokens: &[u32], penalty: f32) {
    let before = scores.to_vec();
    for &token in tokens {
        let score = before[token as usize];
        scores[token as usize] = if score < 0.0 { score * penalty } else { score / penalty };
    }
}

fn penalize_frequency(scores: &mut [f32], job: &Job, history: &[u32]) {
    let generated = &history[job.prompt.len()..];
    for (score, token) in scores.iter_mut().zip(0..) {
        let count = |tokens: &[u32]| tokens.iter().filter(|&&other| other == token).count() as f32;
        *score -= match job.rules.frequency_penalty {
            Some(FrequencyPenalty::Share(p)) => count(history) / history.len() as f32 * p,
            Some(FrequencyPenalty::Count(p)) => count(generated) * p,
            None => 0.0,
        };
        *score -= job.rules.presence_penalty.map_or(0.0, |p| count(generated).min(1.0) * p);
    }
}

fn ban_ngrams(scores: &mut [f32], history: &[u32], text: &[u32], size: usize) {
    if size == 0 || history.len() + 1 < size {
        return;
    }
    for end in size - 1..text.len() {
        if text[end + 1 - size..end] == history[history.len() + 1 - size..] {
            scores[text[end] as usize] = BANNED;
        }
    }
}

fn green_list(vocabulary: usize, gamma: f64, previous: u32) -> Vec<usize> {
    let mut generator = rand_mt::Mt::new((15_485_863 * u64::from(previous)) as u32);
    let mut tokens: Vec<_> = (0..vocabulary).collect();
    for place in 0..vocabulary - 1 {
        tokens.swap(place, place + generator.next_u32() as usize % (vocabulary - place));
    }
    tokens.truncate((gamma * vocabulary as f64) as usize);
    tokens.sort_unstable();
    tokens
}

/// The lists are those of `WatermarkLogitsProcessor` in transformers 5.27.1, on a CPU.
#[test]
fn green_lists_are_those_of_transformers() {
    assert_eq!(green_list(40, 0.25, 39), [0, 2, 3, 13, 15, 18, 26, 35, 37, 39]);
    assert_eq!(green_list(1000, 0.01, 999), [143, 156, 244, 404, 446, 452, 467, 770, 808, 979]);
}
