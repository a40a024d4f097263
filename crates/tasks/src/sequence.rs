//! Follows one job's events, and turns them into sequences of text.

use std::sync::Arc;
use std::time::Instant;

use engine::Event as Report;
use tokio::sync::mpsc::UnboundedSender;

use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::options::Options;
use crate::output::{End, Event, Finish, Sequence, Token};
use crate::prompt::Prompt;
use crate::service::Service;
use crate::settings::Dialect;
use crate::stop::Watch;
use crate::text::Decoder;
use engine::client::Delivery;

/// Where a stream's events go, and the choice that the next sequence is.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    pub sender: &'a UnboundedSender<(Event, Lease)>,
    pub lease: &'a Lease,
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
        // If this overdraws, it is the next token that fails.
        let mut lease = self.lease.sibling();
        lease.settle(cost::streamed(&event));
        // A reader that has gone is about to cancel this request.
        let _ = self.sender.send((event, lease));
    }
}

/// What one job gave.
pub struct Drawn {
    pub sequences: Vec<Sequence>,
    /// Of the prompt's tokens, from the second on, each with its alternatives.
    pub prompt_scores: Vec<(f32, Vec<Token>)>,
    /// When the engine started on it.
    pub started: Instant,
}

/// A sequence in the making.
struct Draft<'a> {
    service: &'a Service,
    options: &'a Options,
    prompt: &'a Prompt,
    decoder: Decoder,
    watch: Watch<'a>,
    tokens: Vec<Token>,
    /// How many of the tokens have text that no later one can change.
    settled: usize,
    /// How many of them have been streamed.
    reported: usize,
    /// The alternatives to the token that comes next.
    top: Vec<Token>,
    /// Set at the last token. A beam that has met a stop string has more, of no interest.
    finish: Option<Finish>,
    lease: Lease,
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
        let (mut lease, length) = (options.lease.sibling(), prompt.input_tokens());
        lease.extend(cost::job(&options.job, length))?;
        let has_stops = options.parameters.stop.iter().flatten().next().is_some()
            || options.parameters.stop_token_ids.iter().flatten().next().is_some();
        let may_intervene = has_stops || options.max_time.is_some() || options.job.masked;
        let delivery =
            if sink.is_some() || may_intervene { Delivery::EachToken } else { Delivery::AtTheEnd };
        let job = || prompt.job(options, seed);
        let mut ticket = self.engine().submit(options.priority, length, delivery, job).await?;
        let mut guide = options.constraint.as_ref().map(|grammar| grammar.guide(options, prompt));
        if let Some(guide) = &mut guide {
            ticket.send_mask(guide.mask_after(self, None).await?);
        }
        let wanted = options.job.beams.map_or(1, |beams| beams.returned);
        let (mut sequences, mut prompt_scores) = (Vec::new(), Vec::new());
        let mut started = Instant::now();
        let mut draft = Draft::new(self, options, prompt);
        while sequences.len() < wanted {
            let report = ticket.next().await?;
            draft.lease.extend(cost::kept(&report, options))?;
            match report {
                Report::Numbers { .. } => {}
                Report::Started => started = Instant::now(),
                Report::PromptScore { logprob } => {
                    prompt_scores.push((logprob, std::mem::take(&mut draft.top)))
                }
                Report::Alternative { token, logprob }
                | Report::PromptAlternative { token, logprob } => {
                    draft.top.push(self.token(token, logprob))
                }
                Report::Token { .. } if draft.finish.is_some() => {}
                Report::Token { token, logprob } => {
                    draft.push(self.token(token, logprob), started)?;
                    let ended = draft.conclude(seed).await?;
                    if let Some(sink) = sink {
                        draft.report(sink.later(sequences.len()), ended.as_ref());
                    }
                    if let (None, Some(guide)) = (&ended, &mut guide) {
                        ticket.send_mask(guide.mask_after(self, Some(token)).await?);
                    }
                    sequences.extend(ended);
                }
                Report::Finished { last: false, .. } => draft = Draft::new(self, options, prompt),
                // A search that ran out of allowed tokens has fewer sequences than were wanted.
                Report::Finished { .. } if !sequences.is_empty() => break,
                Report::Finished { .. } => return Err(engine::Failure::NoTokenLeft.into()),
                Report::Failed(failure) => return Err(failure.into()),
            }
        }
        Ok(Drawn { sequences, prompt_scores, started })
    }

    /// A token with the text that it has on its own.
    pub(crate) fn token(&self, id: u32, logprob: f32) -> Token {
        let bytes = self.text().tokenizer().token_bytes(id).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes).into();
        let special = self.text().is_special(id);
        Token { id, text, bytes: bytes.into(), logprob, special, top: Vec::new() }
    }
}

impl<'a> Draft<'a> {
    fn new(service: &'a Service, options: &'a Options, prompt: &'a Prompt) -> Self {
        let stops = options.parameters.stop.as_deref().unwrap_or_default();
        Self {
            service,
            options,
            prompt,
            decoder: service.text().decoder(&prompt.start, options.clean_up),
            watch: Watch::new(stops, options.keep_stop),
            tokens: Vec::new(),
            settled: 0,
            reported: 0,
            top: Vec::new(),
            finish: None,
            lease: options.lease.sibling(),
        }
    }

    /// Adds a token, and notes why the sequence ends there, if it does. The engine would say so
    /// next, but a stream's last token has to carry the reason.
    fn push(&mut self, mut token: Token, started: Instant) -> Result<(), Error> {
        let late = self.options.max_time.is_some_and(|most| started.elapsed() > most);
        if self.options.job.end_tokens.contains(&token.id) {
            self.finish = Some(Finish::EosToken);
        } else if late || self.tokens.len() + 1 == self.prompt.max_new_tokens {
            self.finish = Some(Finish::Length);
        }
        let may_stop = self.finish != Some(Finish::EosToken);
        let stop_tokens = self.options.parameters.stop_token_ids.as_deref().unwrap_or_default();
        let is_stop_token = may_stop && stop_tokens.contains(&token.id);
        // The text has no special tokens, but a stop string may name one.
        let tokenizer = self.service.text().tokenizer();
        let name = (may_stop && token.special).then(|| tokenizer.id_to_token(token.id)).flatten();
        let name = name.filter(|name| self.watch.awaits(name));
        let drops_text = is_stop_token && !self.options.keep_stop;
        let may_be_last = self.finish.is_some() || is_stop_token || name.is_some();
        let (mut piece, replaced) =
            self.decoder.push((!drops_text).then_some(token.id), may_be_last)?;
        if replaced > 0 {
            self.watch.retract(replaced);
            let provisional = self.tokens[self.settled..].iter_mut();
            provisional.filter(|token| !token.special).for_each(|token| token.text.clear());
        }
        if self.watch.push(&mut piece)
            || name.is_some_and(|name| self.watch.push_hidden(name))
            || is_stop_token
        {
            self.finish = Some(Finish::StopSequence);
        }
        if !token.special && !drops_text {
            token.text = piece;
        }
        self.tokens.push(Token { top: std::mem::take(&mut self.top), ..token });
        if self.finish.is_some() || !self.decoder.is_provisional() {
            self.settled = self.tokens.len();
        }
        Ok(())
    }

    /// The sequence, if it is over.
    async fn conclude(&mut self, seed: u64) -> Result<Option<Sequence>, Error> {
        let Some(finish) = self.finish else { return Ok(None) };
        let Self { service, options, prompt, .. } = *self;
        let tokens = std::mem::take(&mut self.tokens);
        let text = if options.dialect == Dialect::Toolkit && finish != Finish::StopSequence {
            let new = tokens.iter().map(|token| token.id);
            let ids: Vec<u32> = prompt.start.iter().copied().chain(new).collect();
            let known = if service.is_encoder_decoder() { 0 } else { prompt.start.len() };
            let clean_up = options.clean_up;
            service.work(move |text| text.continuation(&ids, known, clean_up)).await?
        } else {
            self.watch.text()
        };
        let seed = options.job.sampling.map(|_| seed);
        let _lease = Arc::new(std::mem::replace(&mut self.lease, options.lease.sibling()));
        Ok(Some(Sequence { text, tokens, finish, seed, _lease }))
    }

    /// Streams the tokens that have settled, which are in `ended` if the sequence is over.
    fn report(&mut self, sink: Sink<'_>, ended: Option<&Sequence>) {
        let tokens = ended.map_or(&self.tokens, |sequence| &sequence.tokens);
        let Some((last, earlier)) = tokens[self.reported..self.settled].split_last() else {
            return;
        };
        for (token, index) in earlier.iter().zip(self.reported + 1..) {
            sink.send(index, token.clone(), String::new(), None);
        }
        sink.send(self.settled, last.clone(), self.watch.release(ended.is_some()), ended);
        self.reported = self.settled;
    }
}
