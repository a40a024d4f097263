//! Follows one job's events, and turns them into sequences of text.

use std::time::Instant;

use engine::Event as Report;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::Error;
use crate::options::Options;
use crate::output::{End, Event, Finish, Sequence, Token};
use crate::prompt::Prompt;
use crate::service::Service;
use crate::settings::Dialect;
use crate::stop::Watch;
use crate::text::Decoder;

/// Where a stream's events go, and the choice that the next sequence is.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    pub sender: &'a UnboundedSender<Event>,
    pub choice: usize,
}

impl Sink<'_> {
    pub fn later(self, sequences: usize) -> Self {
        Self { choice: self.choice + sequences, ..self }
    }

    /// `ended` is the sequence, if this is its last token.
    pub fn send(self, index: usize, token: Token, text: String, ended: Option<&Sequence>) {
        let end = ended.map(|sequence| End {
            text: sequence.text.clone(),
            finish: sequence.finish,
            seed: sequence.seed,
            confidence: sequence.confidence(),
        });
        let event = Event { choice: self.choice, index, token, text, end };
        // A reader that has gone is about to cancel this request.
        let _ = self.sender.send(event);
    }
}

/// What one job gave.
pub struct Drawn {
    pub sequences: Vec<Sequence>,
    /// Of the prompt's tokens, from the second on.
    pub prompt_scores: Vec<f32>,
    /// When the engine started on it.
    pub started: Instant,
}

/// A sequence in the making.
struct Draft<'a> {
    decoder: Decoder,
    watch: Watch<'a>,
    tokens: Vec<Token>,
}

impl Service {
    /// Runs one job. Returning early, at a stop string, drops the ticket and so cancels the job.
    pub(crate) async fn draw(
        &self,
        options: &Options,
        prompt: &Prompt,
        seed: u64,
        sink: Option<Sink<'_>>,
    ) -> Result<Drawn, Error> {
        let mut guide = options.constraint.as_ref().map(|grammar| grammar.guide(options, prompt));
        let mut ticket = self.dispatch().submit(options.lane, || prompt.job(options, seed)).await?;
        let wanted = options.job.beams.map_or(1, |beams| beams.returned);
        let mut drawn =
            Drawn { sequences: Vec::new(), prompt_scores: Vec::new(), started: Instant::now() };
        let mut draft = Some(self.draft(options, prompt));
        let mut top = Vec::new();
        if let Some(guide) = &mut guide {
            ticket.send_mask(guide.mask_after(self, None).await?);
        }
        while drawn.sequences.len() < wanted {
            let (id, logprob) = match ticket.next().await? {
                Report::Token { token, logprob } => (token, logprob),
                Report::Failed(failure) => return Err(failure.into()),
                Report::Finished { last: true, .. } => break,
                other => {
                    match other {
                        Report::Started => drawn.started = Instant::now(),
                        Report::PromptScore { logprob } => drawn.prompt_scores.push(logprob),
                        Report::Alternative { token, logprob } => {
                            top.push(self.token(token, logprob))
                        }
                        _ => draft = Some(self.draft(options, prompt)),
                    }
                    continue;
                }
            };
            // The rest of a beam that has met a stop string is of no interest.
            let Some(current) = &mut draft else { continue };
            let token = Token { top: std::mem::take(&mut top), ..self.token(id, logprob) };
            let late = options.job.beams.is_none()
                && options.max_time.is_some_and(|most| drawn.started.elapsed() > most);
            let finish = current.push(token, options, prompt, late)?;
            let sequence = match finish {
                Some(finish) => Some(self.conclude(current, finish, options, prompt, seed).await?),
                None => None,
            };
            if let Some(sink) = sink {
                current.report(sink.later(drawn.sequences.len()), sequence.as_ref());
            }
            match (sequence, &mut guide) {
                (Some(sequence), _) => {
                    drawn.sequences.push(sequence);
                    draft = None;
                }
                (None, Some(guide)) => ticket.send_mask(guide.mask_after(self, Some(id)).await?),
                (None, None) => {}
            }
        }
        if drawn.sequences.is_empty() {
            return Err(engine::Failure::NoTokenLeft.into());
        }
        Ok(drawn)
    }

    fn draft<'a>(&'a self, options: &'a Options, prompt: &Prompt) -> Draft<'a> {
        let stops = options.parameters.stop.as_deref().unwrap_or_default();
        Draft {
            decoder: self.text().decoder(&prompt.start, options.clean_up),
            watch: Watch::new(stops, options.keep_stop),
            tokens: Vec::new(),
        }
    }

    /// A token with the text that it has on its own.
    fn token(&self, id: u32, logprob: f32) -> Token {
        let (text, special) = (self.text().piece(id), self.text().is_special(id));
        Token { id, text, logprob, special, top: Vec::new() }
    }

    async fn conclude(
        &self,
        draft: &mut Draft<'_>,
        finish: Finish,
        options: &Options,
        prompt: &Prompt,
        seed: u64,
    ) -> Result<Sequence, Error> {
        let tokens = std::mem::take(&mut draft.tokens);
        let text = if options.dialect == Dialect::Toolkit && finish != Finish::StopSequence {
            let new = tokens.iter().map(|token| token.id);
            let ids: Vec<u32> = prompt.start.iter().copied().chain(new).collect();
            let known = if self.is_encoder_decoder() { 0 } else { prompt.start.len() };
            let clean_up = options.clean_up;
            self.work(move |text| text.continuation(&ids, known, clean_up)).await?
        } else {
            draft.watch.text().into()
        };
        Ok(Sequence { text, tokens, finish, seed: options.job.sampling.map(|_| seed) })
    }
}

impl Draft<'_> {
    /// Adds a token, and says why the sequence ends there, if it does. The engine would say so
    /// next, but a stream's last token has to carry the reason.
    fn push(
        &mut self,
        mut token: Token,
        options: &Options,
        prompt: &Prompt,
        late: bool,
    ) -> Result<Option<Finish>, Error> {
        let finish = if options.job.end_tokens.contains(&token.id) {
            Some(Finish::EosToken)
        } else {
            (late || self.tokens.len() + 1 == prompt.max_new_tokens).then_some(Finish::Length)
        };
        let mut piece = self.decoder.push(token.id, finish.is_some())?;
        let stopped = self.watch.push(&mut piece);
        if !token.special {
            token.text = piece;
        }
        self.tokens.push(token);
        Ok(if stopped { Some(Finish::StopSequence) } else { finish })
    }

    /// Streams the latest token, which is in `ended` if the sequence is over.
    fn report(&mut self, sink: Sink<'_>, ended: Option<&Sequence>) {
        let tokens = ended.map_or(&self.tokens, |sequence| &sequence.tokens);
        if let Some(token) = tokens.last() {
            sink.send(tokens.len(), token.clone(), self.watch.release(ended.is_some()), ended);
        }
    }
}
