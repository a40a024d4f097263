//! From an input to the tokens and lengths that the engine gets.

use std::ops::Range;
use std::sync::Arc;

use engine::Job;
use serde_json::Value;
use store::Decoding;

use super::length::{fit, too_long};
use super::options::{Generate, Options};
use super::turn::{Reading, Turn};
use crate::answer::{Answer, Sink, Summary, TextToken, Usage};
use crate::budget::{Lease, Leased, Shortage};
use crate::cost;
use crate::error::Error;
use crate::input::{Input, Notices};
use crate::model::ModelInfo;
use crate::parameters::Parameters;
use crate::service::Service;
use crate::text::chat::{self, Rendering};
use crate::text::grammar::Constraint;
use crate::text::{Count, Cut, Encoded, Keep, Passage};

/// Tokens are counted exactly in this much of an input that is being refused.
const COUNTED_BYTES: usize = 1 << 20;
/// The longest text whose tokens are listed, unless the model can take more.
const LISTED_BYTES: usize = 256 << 10;

/// What a job adds to [`Options::job`].
pub struct Prompt {
    source: Vec<u32>,
    /// What the decoder starts from.
    pub start: Vec<u32>,
    pub max_new_tokens: usize,
    min_new_tokens: usize,
    /// For a chat with tools or reasoning.
    pub reading: Option<Reading>,
    /// What to ask if the model declines the tools.
    pub otherwise: Option<Box<Prompt>>,
    _lease: Lease,
}

impl Prompt {
    pub fn job(&self, options: &Options, seed: u64) -> Job {
        Job {
            source: self.source.clone(),
            prompt: self.start.clone(),
            max_new_tokens: self.max_new_tokens,
            min_new_tokens: self.min_new_tokens,
            seed,
            masked: self.constraint(options).is_some(),
            ..options.job.clone()
        }
    }

    pub fn constraint<'a>(&'a self, options: &'a Options) -> Option<&'a Constraint> {
        self.reading.as_ref().map_or(&options.constraint, |it| &it.constraint).as_ref()
    }

    pub fn input_tokens(&self) -> usize {
        if self.source.is_empty() { self.start.len() } else { self.source.len() }
    }
}

/// An input that has passed validation.
pub struct Prepared {
    /// One, or the pieces of a chunked translation.
    pub prompts: Vec<Prompt>,
    pub summary: Summary,
}

pub fn prepare_tokens(
    model: &ModelInfo,
    options: &Options,
    mut ids: Vec<u32>,
) -> Result<Prepared, Error> {
    let mut notices = Notices::default();
    if let Some(Cut { tokens, keep }) = options.lengths.cut.filter(|cut| ids.len() > cut.tokens) {
        ids.drain(if keep == Keep::Start { tokens..ids.len() } else { 0..ids.len() - tokens });
        notices.push(truncated(keep, tokens));
    }
    let input_tokens = ids.len();
    if input_tokens > model.limits.max_input_tokens {
        return Err(too_long(
            model,
            Count::Exactly(input_tokens),
            &options.lengths,
            options.dialect,
        ));
    }
    let prompt = prompt(model, options, ids, &mut notices)?;
    let usage = Usage { input_tokens, max_new_tokens: prompt.max_new_tokens, ..Usage::default() };
    Ok(Prepared { prompts: vec![prompt], summary: Summary { usage, notices } })
}

/// A passage's tokens, and its number of characters.
pub async fn encode(
    service: &Service,
    passage: &Passage,
    cut: Option<Cut>,
    limit: usize,
) -> Result<(Encoded, usize), Error> {
    let passage = passage.clone();
    service
        .work_on(passage.bytes(), move |model: &ModelInfo| {
            Ok((
                model.tokenizer.encode_passage(&passage, cut, limit)?,
                passage.text.chars().count(),
            ))
        })
        .await
}

/// Gives an input's tokens their lengths, and has the result checked as the engine will.
pub fn prompt(
    model: &ModelInfo,
    options: &Options,
    mut ids: Vec<u32>,
    notices: &mut Notices,
) -> Result<Prompt, Error> {
    let p = &options.parameters;
    if let Some(language) = options.language {
        // It comes first, but last in mBART and with NLLB's `legacy_behaviour`.
        let place =
            if model.tokenizer.frame(true).0.is_empty() { ids.last_mut() } else { ids.first_mut() };
        let usual = model.tokenizer.language_token_id();
        place.into_iter().filter(|id| Some(**id) == usual).for_each(|id| *id = language);
    }
    let (source, prompt) = if model.is_encoder_decoder {
        (ids, Vec::from_iter(p.decoder_start_token_id.or(p.bos_token_id)))
    } else if ids.is_empty() {
        (ids, Vec::from_iter(p.bos_token_id))
    } else {
        (Vec::new(), ids)
    };
    if prompt.is_empty() || (model.is_encoder_decoder && source.is_empty()) {
        return Err(Error::invalid("`inputs` cannot be empty"));
    }
    let mut job = Job { source, prompt, ..options.job.clone() };
    fit(model, &mut job, &options.lengths, notices)?;
    model.bounds.check(&job)?;
    let Job { mut source, prompt: mut start, max_new_tokens, min_new_tokens, .. } = job;
    // An input that was cut still has room for a whole window's tokens.
    source.shrink_to_fit();
    start.shrink_to_fit();
    let mut _lease = options.lease.sibling();
    _lease.grow(cost::ids(source.len() + start.len()))?;
    Ok(Prompt {
        source,
        start,
        max_new_tokens,
        min_new_tokens,
        reading: None,
        otherwise: None,
        _lease,
    })
}

/// The text that stands for an input. A chat's template supplies its own special tokens.
pub async fn passage(
    service: &Service,
    input: Input,
    p: &Parameters,
    turn: Option<&Arc<Turn>>,
) -> Result<Passage, Error> {
    match input {
        Input::Text(text) => Ok(Passage {
            prefix: p.prefix.as_deref().unwrap_or_default().into(),
            text: Arc::new(text),
            suffix: "".into(),
            special_tokens: p.add_special_tokens.unwrap_or(true),
            _lease: None,
        }),
        Input::Tokens(ids) => {
            let how = Decoding { skip_special_tokens: false, clean_up_tokenization_spaces: false };
            let text = service
                .work(move |model: &ModelInfo| Ok(model.tokenizer.decode(&ids, how)?))
                .await?;
            Ok(Passage::verbatim(text, None))
        }
        Input::Chat(messages) => {
            let continued = continues(&messages, p.continue_final_message);
            let variables = p.chat_template_kwargs.clone();
            let turn = turn.cloned();
            let mut lease = service.budget.lease();
            let write = move |_: &ModelInfo| {
                let Leased { value: (messages, tools), lease: _copies } = match turn {
                    Some(turn) => turn.prepare(plain(messages)?)?,
                    None => lease.sibling().hold((plain(messages)?, None)),
                };
                let chat = Rendering { messages, tools, continued, is_closed: false, variables };
                Ok(Leased { value: chat::write(&chat, &mut lease)?, lease })
            };
            let chat = service.work(write).await?;
            let prompt = chat::render(&service.helpers, &service.model.tokenizer, chat).await?;
            Ok(Passage::verbatim(prompt.value, Some(prompt.lease)))
        }
    }
}

/// The tokens that start in `range`. Other requests get the workers between such calls.
async fn tokens_in(
    service: &Service,
    passage: &Passage,
    range: Range<usize>,
) -> Result<Vec<TextToken>, Error> {
    let passage = passage.clone();
    service
        .work_on(range.len(), move |model: &ModelInfo| model.tokenizer.tokens_in(&passage, range))
        .await
}

pub async fn count_tokens(service: &Service, passage: &Passage) -> Result<Count, Error> {
    let bytes = passage.text.len().min(COUNTED_BYTES.max(service.model.tokenizer.window()));
    let mut count = service.model.tokenizer.overhead(passage)?;
    for range in service.model.tokenizer.windows(bytes) {
        count += tokens_in(service, passage, range).await?.len();
    }
    Ok(if bytes == passage.text.len() { Count::Exactly(count) } else { Count::Over(count) })
}

/// The text that the model would get, a chat being rendered by its template, and its tokens.
/// Of the parameters, `truncate`, `add_special_tokens` and `continue_final_message` count.
pub async fn tokenize(
    service: &Service,
    request: Generate,
    sink: Sink<'_>,
) -> Result<Summary, Error> {
    let Generate { inputs, mut parameters, openai, .. } = request;
    let mut notices = Notices::default();
    let turn = Turn::new(service, &inputs.items, &mut parameters, openai, &mut notices).await?;
    let Ok([input]) = <[Input; 1]>::try_from(inputs.items) else {
        return Err(Error::invalid("`inputs` must be one text, not a list"));
    };
    let passage =
        passage(service, input, &Parameters { prefix: None, ..parameters }, turn.as_ref()).await?;
    let (bytes, most) = (passage.text.len(), LISTED_BYTES.max(service.model.tokenizer.window()));
    if bytes > most {
        return Err(Error::invalid(format!(
            "`inputs` must have at most {most} bytes to be tokenized. Given: {bytes}"
        ))
        .fix("Send it in parts."));
    }
    let mut lease = service.budget.lease();
    // A text that is longer, and within the limit, is one of long tokens.
    lease.grow(cost::listed_tokens(bytes.min(LISTED_BYTES))).map_err(Shortage::of_body)?;
    let (before, after) = service.model.tokenizer.frame(passage.special_tokens);
    let special = |&id| TextToken { id, text: String::new(), start: 0, stop: 0 };
    let mut tokens: Vec<_> = before.iter().map(special).collect();
    for range in service.model.tokenizer.windows(bytes) {
        tokens.extend(tokens_in(service, &passage, range).await?);
    }
    tokens.extend(after.iter().map(special));
    let kept = parameters.truncate.unwrap_or(usize::MAX).max(before.len());
    tokens.drain(before.len()..before.len() + tokens.len().saturating_sub(kept));
    let usage = Usage {
        input_characters: passage.text.chars().count(),
        input_tokens: tokens.len(),
        ..Usage::default()
    };
    sink(None, &Answer::Tokens { text: Arc::unwrap_or_clone(passage.text), tokens })?;
    Ok(Summary { usage, notices })
}

/// The text that the model would get for a request's first input, before any cut.
pub async fn render(service: &Service, request: Generate) -> Result<String, Error> {
    let Generate { inputs, mut parameters, openai, dialect, .. } = request;
    let notices = &mut Notices::default();
    let turn = Turn::new(service, &inputs.items, &mut parameters, openai, notices).await?;
    let parameters = parameters.or(service.model.defaults.of(dialect));
    let Some(input) = inputs.items.into_iter().next() else { return Ok(String::new()) };
    let passage = passage(service, input, &parameters, turn.as_ref()).await?;
    Ok([&*passage.prefix, passage.text.as_str()].concat())
}

pub fn truncated(kept: Keep, tokens: usize) -> String {
    let side = if kept == Keep::Start { "first" } else { "last" };
    format!("input was truncated to its {side} {tokens} tokens")
}

/// Whether the answer continues a chat's last message rather than following it.
pub fn continues(messages: &[Value], continue_final_message: Option<bool>) -> bool {
    continue_final_message
        .unwrap_or_else(|| messages.last().is_some_and(|last| last["role"] == "assistant"))
}

/// The text of the message that the answer continues, if there is one.
pub fn begun(input: &Input, p: &Parameters) -> Option<String> {
    let Input::Chat(messages) = input else { return None };
    content(messages.last().filter(|_| continues(messages, p.continue_final_message))?)
}

/// Checks a chat, and makes each message's content one string, as text models' templates expect.
fn plain(mut messages: Vec<Value>) -> Result<Vec<Value>, Error> {
    let example = r#"Send messages such as {"role": "user", "content": "TEXT"}."#;
    if messages.is_empty() {
        return Err(Error::invalid("a chat needs at least one message").fix(example));
    }
    for (index, message) in messages.iter_mut().enumerate() {
        let (true, Some(content)) = (message["role"].is_string(), content(message)) else {
            let problem = format!("message {index} must have a `role`, and text as its `content`");
            return Err(Error::invalid(problem).fix(example));
        };
        message["content"] = content.into();
    }
    Ok(messages)
}

pub fn content(message: &Value) -> Option<String> {
    match &message["content"] {
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        Value::Null if message["tool_calls"].is_array() => Some(String::new()),
        _ => None,
    }
}
