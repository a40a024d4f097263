//! The tasks that generate text: a request's inputs go through a window, each to its own jobs.

mod check;
mod choices;
mod chunk;
pub mod conversation;
mod length;
mod options;
pub mod prompt;
mod sequence;
mod shorten;
mod turn;

use std::sync::Arc;
use std::time::Instant;

use engine::client::Priority;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;

use self::chunk::{chunk, run_joined, unchunked_limit};
use self::length::too_long;
pub use self::options::{Generate, search};
use self::options::{Options, resolve};
use self::prompt::{
    Prepared, Prompt, begun, count_tokens, encode, passage, prepare_tokens, prompt, truncated,
};
use self::sequence::{Emitter, run_prompt};
use self::turn::Turn;
use crate::answer::{Answer, Event, Output, Reason, Sink, Streamed, Summary, Update, Usage};
use crate::budget::Leased;
use crate::cost;
use crate::error::Error;
use crate::input::{Input, Inputs};
use crate::parameters::Parameters;
use crate::service::Service;
use crate::settings::Dialect;
use crate::text::{Count, Encoded, SHORT_BYTES};
use crate::workers::spawn;

/// The most sequences in one stream, all of whose events may have to wait for a slow reader.
const MAX_STREAMED: usize = 128;

/// How the notice of `whole_answers` begins.
pub const UNFINISHED: &str = "the answer was cut at its length limit";

/// Fails as a whole if any input does.
pub async fn answer(
    service: &Service,
    mut request: Generate,
    priority: Priority,
    sink: Sink<'_>,
) -> Result<Summary, Error> {
    let (options, mut summary) = begin(service, &mut request, priority).await?;
    let Generate { inputs: Inputs { items, is_list }, echo, .. } = request;
    service.model.check_count(items.len())?;
    let options = &options;
    let generate = |input: Arc<Input>| async move {
        // An input that may be run again is copied.
        let mut copy = options.lease.sibling();
        copy.grow(if Arc::strong_count(&input) > 1 { cost::input(&input) } else { 0 })?;
        let input = Arc::unwrap_or_clone(input);
        let (prepared, echo) = prepare_echoed(service, options, input, echo, false).await?;
        drop(copy);
        Ok(Output { echo, ..run(service, options, prepared, None).await? })
    };
    let keep = |index, output: Output| {
        let own = output.summary.clone();
        sink(is_list.then_some(index), &Answer::Texts(Box::new(output)))
            .map(|()| summary.merge(&own))
    };
    let is_several = items.len() > 1;
    let items = items.into_iter().map(Arc::new).collect();
    service.inputs.each(items, is_several, options.draws, generate, keep).await?;
    Ok(summary)
}

/// Validates every input, so that a refusal comes before any event, and gives those that are to be
/// echoed. Beams and chunked translations have no tokens to give until they are done.
pub async fn stream(
    service: &Arc<Service>,
    mut request: Generate,
) -> Result<(Streamed<Event>, Vec<Leased<Input>>), Error> {
    check_streamable(&request)?;
    let (options, mut summary) = begin(service, &mut request, Priority::Interactive).await?;
    let is_several = request.inputs.items.len() > 1;
    let mut ready = Vec::new();
    let mut echoes = Vec::new();
    for (index, input) in request.inputs.items.into_iter().enumerate() {
        let prepared = prepare_echoed(service, &options, input, request.echo, true).await;
        let (prepared, echo) =
            prepared.map_err(|error| if is_several { error.at(index) } else { error })?;
        summary.merge(&prepared.summary);
        ready.push(prepared);
        echoes.extend(echo);
    }

    let (sender, mut receiver) = mpsc::unbounded_channel();
    let service = Arc::clone(service);
    let running = spawn(async move {
        let runs = ready.into_iter().enumerate().map(|(index, prepared)| {
            let choice = index * options.returned;
            run(
                &service,
                &options,
                prepared,
                Some(Emitter { sender: &sender, lease: &options.lease, choice }),
            )
        });
        let mut usage = Usage::default();
        try_join_all(runs).await?.iter().for_each(|output| usage.merge(&output.summary.usage));
        Ok(Update::Done(usage))
    });
    let events = stream::poll_fn(move |context| receiver.poll_recv(context));
    let events = events.map(|(event, _lease)| Ok(Update::Event(event)));
    Ok((Streamed { summary, updates: events.chain(stream::once(running)).boxed() }, echoes))
}

/// Resolves the request's parameters, and compiles its grammar.
async fn begin(
    service: &Service,
    request: &mut Generate,
    priority: Priority,
) -> Result<(Options, Summary), Error> {
    let mut summary = Summary::default();
    let notices = &mut summary.notices;
    let choices = choices::prepare(service, request, notices).await?;
    let Generate { inputs, parameters, openai, .. } = request;
    let turn = Turn::new(service, &inputs.items, parameters, *openai, notices).await?;
    let mut options =
        resolve(&service.model, request, turn, service.budget.lease(), priority, notices)?;
    options.job.choices = choices;
    if let Some(grammar) = options.parameters.grammar.take().filter(|_| options.turn.is_none()) {
        let (constraint, notices) = service.compile(grammar, options.lease.sibling()).await?;
        options.constraint = Some(constraint);
        summary.notices.merge(notices);
    }
    Ok((options, summary))
}

/// Prepares an input and, with `echo`, keeps a copy for the answer to repeat.
/// Token ids are repeated as their text.
async fn prepare_echoed(
    service: &Service,
    options: &Options,
    input: Input,
    echo: bool,
    is_streamed: bool,
) -> Result<(Prepared, Option<Leased<Input>>), Error> {
    if !echo {
        return Ok((prepare(service, options, input).await?, None));
    }
    let mut lease = options.lease.sibling();
    lease.grow(cost::echo(cost::input(&input), options.returned, is_streamed))?;
    let mut copy = input.clone();
    let prepared = prepare(service, options, input).await?;
    if let Input::Tokens(_) = copy {
        let text = passage(service, copy, &Parameters::default(), None).await?.text;
        lease.settle(cost::echo(text.len(), options.returned, is_streamed));
        copy = Input::Text(Arc::unwrap_or_clone(text));
    }
    Ok((prepared, Some(lease.hold(copy))))
}

/// A chat whose model may decline the tools gets a second prompt, without them.
async fn prepare(service: &Service, options: &Options, input: Input) -> Result<Prepared, Error> {
    let turn = options.turn.as_ref();
    let Some(otherwise) = turn.and_then(|turn| turn.otherwise.as_ref()) else {
        return prepare_turn(service, options, input, turn).await;
    };
    let mut lease = options.lease.sibling();
    lease.grow(cost::input(&input))?;
    let mut prepared = prepare_turn(service, options, input.clone(), turn).await?;
    let mut second = prepare_turn(service, options, input, Some(otherwise)).await?;
    prepared.summary.notices.merge(second.summary.notices);
    prepared.prompts[0].otherwise = second.prompts.pop().map(Box::new);
    Ok(prepared)
}

/// Tokenizes an input, and gives it its lengths.
async fn prepare_turn(
    service: &Service,
    options: &Options,
    input: Input,
    turn: Option<&Arc<Turn>>,
) -> Result<Prepared, Error> {
    if let Input::Tokens(ids) = input {
        return prepare_tokens(&service.model, options, ids);
    }
    let began = Instant::now();
    let begun = begun(&input, &options.parameters).filter(|_| turn.is_some());
    let mut prepared = Prepared { prompts: Vec::new(), summary: Summary::default() };
    let passage = match options.lengths.keeps_frame {
        true => {
            shorten::framed(service, options, input, turn, &mut prepared.summary.notices).await?
        }
        false => passage(service, input, &options.parameters, turn).await?,
    };
    if passage.text.is_empty() && options.dialect == Dialect::Tgi {
        return Err(Error::invalid("`inputs` cannot be empty"));
    }
    let is_chunked = options.lengths.chunk && turn.is_none();
    let limit = if is_chunked {
        unchunked_limit(&service.model, options)
    } else {
        service.model.limits.max_input_tokens
    };
    // A list's long inputs take turns, so that it is refused without the others being read.
    let is_long = passage.text.len() > SHORT_BYTES;
    let alone = if is_long { Some(options.long_input_turn.lock().await) } else { None };
    let (encoded, characters) = encode(service, &passage, options.lengths.cut, limit).await?;
    prepared.summary.usage.input_characters = characters;
    match encoded {
        Encoded::Fits { ids, kept } => {
            if let Some(kept) = kept {
                prepared.summary.notices.push(match passage.suffix.is_empty() {
                    true => truncated(kept, ids.len()),
                    false => {
                        format!("input was truncated to {} tokens, inside its template", ids.len())
                    }
                });
            }
            prepared.prompts =
                vec![prompt(&service.model, options, ids, &mut prepared.summary.notices)?];
            prepared.summary.usage.input_tokens = prepared.prompts[0].input_tokens();
            if let Some(turn) = turn {
                let start = turn.protocol.start(passage.ending(), begun.as_deref());
                let reading = turn.reading(service, start, &mut prepared.summary.notices).await?;
                prepared.prompts[0].reading = Some(reading);
            }
        }
        Encoded::Long(_) if is_chunked => {
            drop(alone);
            chunk(service, options, passage, &mut prepared).await?
        }
        Encoded::Long(count) => {
            let count = match count {
                Some(count) => Count::Exactly(count),
                None => count_tokens(service, &passage).await?,
            };
            return Err(too_long(&service.model, count, &options.lengths, options.dialect));
        }
    }
    let Prepared { prompts, summary: Summary { usage, .. } } = &mut prepared;
    usage.max_new_tokens = prompts.iter().map(|prompt| prompt.max_new_tokens).sum();
    usage.validation = began.elapsed().saturating_sub(usage.queue + usage.inference);
    Ok(prepared)
}

async fn run(
    service: &Service,
    options: &Options,
    prepared: Prepared,
    emitter: Option<Emitter<'_>>,
) -> Result<Output, Error> {
    let Prepared { prompts, mut summary } = prepared;
    let output = match <[Prompt; 1]>::try_from(prompts) {
        Ok([prompt]) if options.job.choices.is_some() => {
            choices::run(service, options, prompt, emitter).await?
        }
        Ok([prompt]) => run_prompt(service, options, prompt, emitter).await?,
        Err(pieces) => run_joined(service, options, pieces, emitter).await?,
    };
    summary.usage.generated_tokens = output.sequences.iter().map(|it| it.tokens.len()).sum();
    if let asked_again @ 1.. = output.summary.usage.input_tokens {
        summary.usage.input_tokens = asked_again;
    }
    if output.sequences.iter().any(|sequence| sequence.message.has_broken_call) {
        summary.notices.push("a tool call is malformed or cut off, and its text is in the content");
    }
    // A model that is made to end at its limit has been cut too.
    let is_forced = options.job.rules.forced_last.is_some();
    let unfinished = output.sequences.iter().find(|sequence| {
        sequence.finish.reason == Reason::Length || is_forced && sequence.finish.is_full
    });
    if let Some(sequence) = unfinished.filter(|_| options.parameters.whole_answers == Some(true)) {
        let tokens = sequence.tokens.len();
        summary.notices.push(format!("{UNFINISHED}, {tokens} tokens: raise `max_new_tokens`"));
    }
    summary.usage.queue += output.summary.usage.queue;
    summary.usage.inference += output.summary.usage.inference;
    let Options { parameters, job, .. } = options;
    // transformers' beam search takes a pad token of 0 for none.
    let pad_id = parameters.pad_token_id.filter(|&pad| pad != 0 || job.beams.is_none());
    let pad_id = pad_id.or(job.end_tokens.first().map(|&end| end.into())).unwrap_or(-1);
    Ok(Output { summary, pad_id, is_single: options.returned == 1, ..output })
}

fn check_streamable(request: &Generate) -> Result<(), Error> {
    let p = &request.parameters;
    let sequences = request.inputs.items.len().saturating_mul(p.num_return_sequences.unwrap_or(1));
    let problem = if p.best_of > Some(1) {
        "`best_of` != 1 is not supported when streaming tokens".into()
    } else if p.decoder_input_details == Some(true) {
        "`decoder_input_details` == true is not supported when streaming tokens".into()
    } else if sequences > MAX_STREAMED {
        format!("a stream must have at most {MAX_STREAMED} sequences. Given: {sequences}")
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem).fix("Ask for the whole answer instead of a stream."))
}
