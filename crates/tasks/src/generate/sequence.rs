//! Runs a prompt's jobs, and turns their events into sequences of text.

use std::sync::Arc;
use std::time::Instant;

use engine::Event as Report;
use futures::future::try_join_all;
use tokio::sync::mpsc::UnboundedSender;

use super::options::Options;
use super::prompt::Prompt;
use crate::answer::{
    End, Event, Finish, Output, PromptToken, Reason, Sequence, Summary, Token, Usage,
};
use crate::budget::Lease;
use crate::chat::{Delta, Message, Parser};
use crate::cost;
use crate::error::Error;
use crate::model::ModelInfo;
use crate::service::Service;
use crate::settings::Dialect;
use crate::text::Decoder;
use crate::text::stop::Watch;
use engine::client::Delivery;

/// Where a stream's events go, and the choice that the next sequence is.
#[derive(Clone, Copy)]
pub struct Emitter<'a> {
    pub sender: &'a UnboundedSender<(Event, Lease)>,
    pub lease: &'a Lease,
    pub choice: usize,
}

impl Emitter<'_> {
    pub fn later(self, sequences: usize) -> Self {
        Self { choice: self.choice + sequences, ..self }
    }

    /// `ended` is the sequence, if this is its last token.
    pub fn send(self, index: usize, token: Token, deltas: Vec<Delta>, ended: Option<&Sequence>) {
        let end = ended.map(|sequence| End {
            text: sequence.text.clone(),
            message: sequence.message.clone(),
            choices: sequence.choices.clone(),
            finish: sequence.finish,
            seed: sequence.seed,
            confidence: sequence.confidence(),
        });
        let event = Event { choice: self.choice, index, token, deltas, end };
        // If this overdraws, it is the next token that fails.
        let mut lease = self.lease.sibling();
        lease.settle(cost::streamed(&event));
        // A reader that has gone is about to cancel this request.
        let _ = self.sender.send((event, lease));
    }
}

/// What one job gave.
struct Drawn {
    pub sequences: Vec<Sequence>,
    /// The scores of the prompt's tokens, from the second on, each with its alternatives.
    pub prompt_scores: Vec<(f32, Vec<Token>)>,
    /// When the engine started on it.
    pub started: Instant,
    /// The length of the prompt without tools, if the model declined them.
    pub asked_again: Option<usize>,
}

/// A sequence in the making.
struct SequenceBuilder<'a> {
    service: &'a Service,
    options: &'a Options,
    prompt: &'a Prompt,
    decoder: Decoder,
    watch: Watch<'a>,
    /// For a chat with tools or reasoning. It takes all that `watch` releases.
    parser: Option<Parser>,
    /// What it has given that is yet to be streamed.
    deltas: Vec<Delta>,
    /// The length of the text so far.
    bytes: usize,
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

/// Runs one prompt's jobs side by side. The output's usage has only their times, and the
/// length of a prompt that took this one's place.
pub async fn run_prompt(
    service: &Service,
    options: &Options,
    prompt: Prompt,
    emitter: Option<Emitter<'_>>,
) -> Result<Output, Error> {
    let began = Instant::now();
    let draws = seeds(options.parameters.seed).take(options.draws).enumerate();
    let draws =
        draws.map(|(n, seed)| draw(service, options, &prompt, seed, emitter.map(|s| s.later(n))));
    let mut drawn = try_join_all(draws).await?;
    let started = drawn.iter().map(|drawn| drawn.started).min().unwrap_or(began);
    let input_tokens = drawn.iter().filter_map(|drawn| drawn.asked_again).max().unwrap_or(0);
    let usage = Usage {
        input_tokens,
        queue: started - began,
        inference: started.elapsed(),
        ..Usage::default()
    };
    let prefill = match drawn.first_mut().map(|drawn| std::mem::take(&mut drawn.prompt_scores)) {
        Some(scores) if options.job.score_prompt => prefill(&service.model, &prompt, scores),
        _ => Vec::new(),
    };

    let mut sequences: Vec<_> = drawn.into_iter().flat_map(|drawn| drawn.sequences).collect();
    if options.parameters.best_of > Some(1) {
        let mean = |sequence: &Sequence| sequence.logprob() / sequence.tokens.len() as f64;
        sequences.sort_by(|a, b| mean(b).total_cmp(&mean(a)));
    }
    let runners_up = sequences.split_off(options.returned.min(sequences.len()));
    for sequence in sequences.iter_mut().filter(|_| options.prompt_only) {
        sequence.text.clear();
        sequence.tokens.clear();
        sequence.finish.reason = Reason::Length;
    }
    let prompt_ids = prompt.start;
    Ok(Output {
        sequences,
        runners_up,
        prompt_ids,
        prefill,
        summary: Summary { usage, ..Summary::default() },
        ..Output::default()
    })
}

fn prefill(model: &ModelInfo, prompt: &Prompt, scores: Vec<(f32, Vec<Token>)>) -> Vec<PromptToken> {
    let later = scores.into_iter().map(|(logprob, top)| (Some(logprob), top));
    let scores = [(None, Vec::new())].into_iter().chain(later);
    let scored = |(&id, (logprob, top))| {
        let Token { text, bytes, .. } = spelled(model, id, 0.0);
        PromptToken { id, text, bytes, logprob, top }
    };
    prompt.start.iter().zip(scores).map(scored).collect()
}

/// A seed for each job. The first is the caller's, so that any seed that is reported gives its sequence again.
fn seeds(first: Option<u64>) -> impl Iterator<Item = u64> {
    let first = first.unwrap_or_else(|| fastrand::u64(..));
    let mut derived = fastrand::Rng::with_seed(first);
    [first].into_iter().chain(std::iter::repeat_with(move || derived.u64(..)))
}

/// Runs one job, and a second without tools if the model declines them.
async fn draw(
    service: &Service,
    options: &Options,
    prompt: &Prompt,
    seed: u64,
    emitter: Option<Emitter<'_>>,
) -> Result<Drawn, Error> {
    let first = run_job(service, options, prompt, seed, emitter).await?;
    let Some(prompt) = prompt.otherwise.as_ref().filter(|_| first.sequences.is_empty()) else {
        return Ok(first);
    };
    let second = run_job(service, options, prompt, seed, emitter).await?;
    Ok(Drawn { started: first.started, asked_again: Some(prompt.input_tokens()), ..second })
}

/// Gives no sequence if the model declines the tools. Returning early, as at a stop string, drops
/// the ticket and so cancels the job.
async fn run_job(
    service: &Service,
    options: &Options,
    prompt: &Prompt,
    seed: u64,
    emitter: Option<Emitter<'_>>,
) -> Result<Drawn, Error> {
    let (mut lease, length) = (options.lease.sibling(), prompt.input_tokens());
    lease.extend(
        cost::job(&options.job, length) + prompt.reading.as_ref().map_or(0, |_| cost::CHAT_PARSER),
    )?;
    let has_stops = options.parameters.stop.iter().flatten().next().is_some()
        || options.parameters.stop_token_ids.iter().flatten().next().is_some();
    let has_tools = prompt.reading.as_ref().is_some_and(|it| it.protocol.tools.is_some());
    let may_intervene = has_stops || has_tools || options.max_time.is_some() || options.job.masked;
    let delivery =
        if emitter.is_some() || may_intervene { Delivery::EachToken } else { Delivery::AtTheEnd };
    let lora = options.adapter.as_ref().map(|adapter| &adapter.lora);
    let job = || prompt.job(options, seed);
    let mut ticket = service.engine.submit(options.priority, length, delivery, lora, job).await?;
    let forces_next = options.job.rules.forced_second.is_some() && prompt.start.len() == 1;
    let mut guide = prompt
        .constraint(options)
        .map(|grammar| grammar.guide(&service.grammars, &options.job.end_tokens, forces_next));
    if let Some(guide) = &mut guide {
        ticket.send_mask(guide.mask_after(None).await?);
    }
    let wanted = options.job.beams.map_or(1, |beams| beams.returned);
    let (mut sequences, mut prompt_scores) = (Vec::new(), Vec::new());
    let mut started = Instant::now();
    let mut builder = SequenceBuilder::new(service, options, prompt, seed);
    while sequences.len() < wanted {
        let report = ticket.next().await?;
        builder.lease.extend(cost::kept(
            &report,
            options.parameters.details == Some(true),
            options.job.masked,
        ))?;
        match report {
            Report::HeadOutput { .. } => {}
            Report::Started => started = Instant::now(),
            Report::PromptScore { logprob } => {
                prompt_scores.push((logprob, std::mem::take(&mut builder.top)))
            }
            Report::Alternative { token, logprob }
            | Report::PromptAlternative { token, logprob } => {
                builder.top.push(spelled(&service.model, token, logprob))
            }
            Report::Token { .. } if builder.finish.is_some() => {}
            Report::Token { token, logprob } => {
                builder.push(spelled(&service.model, token, logprob), started)?;
                let declines = builder.parser.as_ref().map_or(Some(false), Parser::declines);
                if declines == Some(true) {
                    break;
                }
                let ended = builder.conclude(seed).await?;
                match emitter {
                    // None of this is the answer if the model goes on to decline.
                    Some(_) if declines.is_none() && ended.is_none() => {}
                    Some(emitter) => builder.report(emitter.later(sequences.len()), ended.as_ref()),
                    None => builder.deltas.clear(),
                }
                if let (None, Some(guide)) = (&ended, &mut guide) {
                    ticket.send_mask(guide.mask_after(Some(token)).await?);
                }
                sequences.extend(ended);
            }
            Report::Finished { last: false, .. } => {
                builder = SequenceBuilder::new(service, options, prompt, seed)
            }
            // A search that ran out of allowed tokens has fewer sequences than were wanted.
            Report::Finished { .. } if !sequences.is_empty() => break,
            Report::Finished { .. } => return Err(engine::Failure::NoTokenLeft.into()),
            Report::Failed(failure) => return Err(failure.into()),
        }
    }
    Ok(Drawn { sequences, prompt_scores, started, asked_again: None })
}

/// A token with the text that it has on its own.
pub fn spelled(model: &ModelInfo, id: u32, logprob: f32) -> Token {
    let bytes = model.tokenizer.token_bytes(id).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes).into();
    let special = model.tokenizer.is_special(id);
    Token { id, text, bytes: bytes.into(), logprob, special, top: Vec::new() }
}

impl<'a> SequenceBuilder<'a> {
    fn new(service: &'a Service, options: &'a Options, prompt: &'a Prompt, seed: u64) -> Self {
        let stops = options.parameters.stop.as_deref().unwrap_or_default();
        let parser = prompt.reading.as_ref().map(|reading| {
            // A seed repeats its calls' ids, and each turn of a chat has others.
            let mix = |seed: u64, &id: &u32| seed.wrapping_mul(31).wrapping_add(id.into());
            Parser::new(&reading.protocol, reading.start, prompt.start.iter().fold(seed, mix))
        });
        Self {
            parser,
            deltas: Vec::new(),
            bytes: 0,
            service,
            options,
            prompt,
            decoder: service.model.tokenizer.decoder(&prompt.start, options.clean_up),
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
        let generated = self.tokens.len() + 1;
        let most = self.prompt.max_new_tokens;
        let reason =
            match engine::Finish::after(token.id, generated, &self.options.job.end_tokens, most) {
                Some(engine::Finish::EndToken) => Some(Reason::EosToken),
                Some(engine::Finish::Length) => Some(Reason::Length),
                None => late.then_some(Reason::Length),
            };
        let is_full = generated == most;
        self.finish = reason.map(|reason| Finish { reason, is_full });
        let may_stop = reason != Some(Reason::EosToken);
        let stop_tokens = self.options.parameters.stop_token_ids.as_deref().unwrap_or_default();
        let is_stop_token = may_stop && stop_tokens.contains(&token.id);
        // The text has no special tokens, but a stop string may name one.
        let tokenizer = &self.service.model.tokenizer;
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
            self.finish = Some(Finish { reason: Reason::StopSequence, is_full });
        }
        if let Some(parser) = &mut self.parser {
            self.lease.extend(cost::parsed_chat(token.bytes.len()))?;
            self.bytes = self.bytes + piece.len() - replaced;
            if token.special && self.finish.is_none_or(|it| it.reason != Reason::StopSequence) {
                parser.push_special(token.id, self.bytes);
            }
        }
        if !token.special && !drops_text {
            token.text = piece;
        }
        self.tokens.push(Token { top: std::mem::take(&mut self.top), ..token });
        if self.finish.is_some() || !self.decoder.is_provisional() {
            self.settled = self.tokens.len();
            self.parse(is_full);
        }
        Ok(())
    }

    /// Gives the parser the text that has settled, and ends the sequence if the answer is over.
    fn parse(&mut self, is_full: bool) {
        let Some(parser) = &mut self.parser else { return };
        let is_last = self.finish.is_some();
        let mut deltas = parser.push(&self.watch.release(is_last), self.tokens.len(), is_last);
        if self.options.parameters.include_reasoning == Some(false) {
            deltas.retain(|delta| !matches!(delta, Delta::Reasoning(_)));
            parser.message.reasoning.clear();
        }
        self.deltas.extend(deltas);
        if parser.is_done() {
            self.finish.get_or_insert(Finish { reason: Reason::EosToken, is_full });
        }
    }

    /// The sequence, if it is over.
    async fn conclude(&mut self, seed: u64) -> Result<Option<Sequence>, Error> {
        let Some(finish) = self.finish else { return Ok(None) };
        let Self { service, options, prompt, .. } = *self;
        let tokens = std::mem::take(&mut self.tokens);
        let mut message = Message::default();
        let text = if let Some(parser) = &mut self.parser {
            message = std::mem::take(&mut parser.message);
            std::mem::take(&mut parser.content)
        } else if options.dialect == Dialect::Toolkit && finish.reason != Reason::StopSequence {
            let new = tokens.iter().map(|token| token.id);
            let ids: Vec<u32> = prompt.start.iter().copied().chain(new).collect();
            let known = if service.model.is_encoder_decoder { 0 } else { prompt.start.len() };
            let clean_up = options.clean_up;
            service
                .work(move |model: &ModelInfo| model.tokenizer.continuation(&ids, known, clean_up))
                .await?
        } else {
            self.watch.text()
        };
        let seed = options.job.sampling.map(|_| seed);
        let _lease = Arc::new(std::mem::replace(&mut self.lease, options.lease.sibling()));
        Ok(Some(Sequence { text, message, tokens, choices: Vec::new(), finish, seed, _lease }))
    }

    /// Streams the tokens that have settled, which are in `ended` if the sequence is over.
    fn report(&mut self, emitter: Emitter<'_>, ended: Option<&Sequence>) {
        let tokens = ended.map_or(&self.tokens, |sequence| &sequence.tokens);
        let Some((last, earlier)) = tokens[self.reported..self.settled].split_last() else {
            return;
        };
        for (token, index) in earlier.iter().zip(self.reported + 1..) {
            emitter.send(index, token.clone(), Vec::new(), None);
        }
        let deltas = match self.parser {
            Some(_) => std::mem::take(&mut self.deltas),
            None => vec![Delta::Content(self.watch.release(ended.is_some()))],
        };
        emitter.send(self.settled, last.clone(), deltas, ended);
        self.reported = self.settled;
    }
}
