//! What has been heard of one job, so that another engine can take it up and repeat nothing.

use crate::{Event, Finish, Job};

pub struct Transcript {
    /// With the tokens so far as `resumed`. A search cannot resume, so it runs again.
    job: Job,
    started: bool,
    scores: Replay,
    /// The alternatives to the next token, or all of a search's results.
    pending: Replay,
}

/// Events that every engine gives alike, from the first on.
#[derive(Default)]
struct Replay {
    delivered: usize,
    /// From the present engine.
    heard: usize,
}

impl Replay {
    fn is_news(&mut self) -> bool {
        self.heard += 1;
        let is_news = self.heard > self.delivered;
        self.delivered = self.delivered.max(self.heard);
        is_news
    }
}

impl Transcript {
    pub fn new(job: Job) -> Self {
        Self { job, started: false, scores: Replay::default(), pending: Replay::default() }
    }

    /// The job as an engine should get it now.
    pub fn resume(&mut self) -> Box<Job> {
        (self.scores.heard, self.pending.heard) = (0, 0);
        let score_prompt = self.job.score_prompt && self.job.resumed.is_empty();
        Box::new(Job { score_prompt, ..self.job.clone() })
    }

    /// Notes an event, and says whether the job's owner has yet to hear it.
    pub fn is_news(&mut self, event: &Event) -> bool {
        match *event {
            Event::Started => !std::mem::replace(&mut self.started, true),
            Event::PromptAlternative { .. } | Event::PromptScore { .. } => self.scores.is_news(),
            Event::Token { token, .. } if !self.job.forks() => {
                self.job.resumed.push(token);
                self.pending = Replay::default();
                true
            }
            _ => event.is_final() || self.pending.is_news(),
        }
    }

    pub fn is_search(&self) -> bool {
        self.job.forks()
    }

    /// Tokens that no engine has to generate again.
    pub fn tokens(&self) -> usize {
        self.job.resumed.len()
    }

    /// The final event, if that is all that is missing.
    pub fn ending(&self) -> Option<Event> {
        let Job { resumed, end_tokens, max_new_tokens, .. } = &self.job;
        let reason = Finish::after(*resumed.last()?, resumed.len(), end_tokens, *max_new_tokens)?;
        Some(Event::Finished { reason, last: true })
    }
}
