//! OpenAI's answers, whole or in chunks.

use std::time::SystemTime;

use futures::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tasks::{
    Answer, Delta, Event, Finish, Input, Leased, Message, PromptToken, Reason, Streamed, Token,
    Update, Usage,
};

use super::api::{Api, Client};
use super::message::Calls;
use super::read::Ask;
use super::scores::{self, Scores};
use crate::call::{Context, Updates, Writer};
use crate::format::Format;
use crate::part::Part;

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "-native");

#[derive(Clone)]
pub struct Choices {
    format: Format,
    /// Whether a stream is made of the whole answer, as a prompt's scores come only with that.
    pub is_replayed: bool,
    api: Api,
    id: String,
    created: u64,
    model: String,
    logprobs: bool,
    include_usage: bool,
    client: Client,
    calls: Calls,
    choices_per_prompt: usize,
}

impl Choices {
    pub(super) fn new(
        api: Api,
        ask: &Ask,
        context: &Context,
        client: Client,
        calls: Calls,
    ) -> Self {
        let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            api,
            id: format!("{prefix}-{:032x}", fastrand::u128(..)),
            created: now(),
            model: context.model_id.to_owned(),
            format: if ask.stream { Format::Json } else { context.format },
            is_replayed: ask.stream
                && (ask.request.prompt_only || (ask.request.echo && ask.logprobs)),
            logprobs: ask.logprobs,
            include_usage: ask.include_usage,
            client,
            calls,
            choices_per_prompt: ask.request.parameters.num_return_sequences.unwrap_or(1).max(1),
        }
    }

    pub fn chunks(self, streamed: Streamed<Event>, echoes: Vec<Leased<Input>>) -> Updates {
        let mut progress = Progress { usage: streamed.summary.usage, characters: Vec::new() };
        let updates = streamed.updates.flat_map(move |update| {
            let (chunks, last) = match update {
                Ok(Update::Event(event)) => {
                    let echo = text_of(echoes.get(event.choice / self.choices_per_prompt));
                    (self.chunks_of_token(&event, echo, &mut progress), None)
                }
                Ok(Update::Done(usage)) => {
                    let summary = self.include_usage.then(|| self.chunk_of(vec![], Some(&usage)));
                    (Vec::from_iter(summary), Some(Ok(Update::Done(usage))))
                }
                Err(error) => (Vec::new(), Some(Err(error))),
            };
            stream::iter(chunks.into_iter().map(|chunk| Ok(Update::Event(chunk))).chain(last))
        });
        updates.boxed()
    }

    /// The first chunk has the token's scores, and the last its finish reason.
    fn chunks_of_token(
        &self,
        event: &Event,
        echo: Option<&str>,
        progress: &mut Progress,
    ) -> Vec<String> {
        let contents = match self.api {
            Api::Chat => self.deltas(event),
            Api::Completions => {
                let echo = echo.filter(|_| event.index == 1).into_iter();
                vec![
                    json!({"text": String::from_iter(echo.chain(event.deltas.iter().map(Delta::text)))}),
                ]
            }
        };
        let offset = progress.advance(event);
        let mut logprobs = self.logprobs(echo, &[], std::slice::from_ref(&event.token), offset);
        // TGI's completions carry the usage on their last chunk unasked.
        let has_usage = self.api == Api::Completions && event.end.is_some() && !self.include_usage;
        let count = contents.len();
        let chunk = |(content, number)| {
            let end = event.end.as_ref().filter(|_| number == count);
            let choice = Choice {
                index: event.choice,
                content,
                logprobs: logprobs.take(),
                finish_reason: end.map(|end| self.finish_reason(end.finish, &end.message)),
                choices: end.map_or(&[], |end| &end.choices),
            };
            self.chunk_of(vec![Part::json(&choice)], has_usage.then_some(&progress.usage))
        };
        contents.into_iter().zip(1..).map(chunk).collect()
    }

    /// A token whose text is held back gets no chunk, unless there is something else to say.
    fn deltas(&self, event: &Event) -> Vec<Value> {
        let mut deltas = Vec::from_iter(event.deltas.iter().filter_map(|it| self.calls.delta(it)));
        if deltas.is_empty() && (event.index == 1 || event.end.is_some() || self.logprobs) {
            deltas.push(Map::new());
        }
        // A message with no calls has content, even if that is empty.
        if let Some(last) = deltas.last_mut()
            && event.end.as_ref().is_some_and(|end| end.message.calls.is_empty())
        {
            last.entry("content").or_insert("".into());
        }
        let complete = |(position, mut delta): (usize, Map<_, _>)| {
            // TGI's clients expect these keys in every chunk, but OpenAI's would join the roles.
            if self.client != Client::OpenAi || (event.index, position) == (1, 0) {
                delta.shift_insert(0, "role".into(), "assistant".into());
            }
            if self.client != Client::OpenAi {
                let calls = delta.entry("tool_calls").or_insert(Value::Null);
                // `text_generation` takes a call, and no list of them.
                if let Some(call) = calls.get_mut(0).filter(|_| self.client == Client::Tgi) {
                    *calls = call.take();
                }
            }
            Value::from_iter([("delta", delta)])
        };
        deltas.into_iter().enumerate().map(complete).collect()
    }

    fn finish_reason(&self, finish: Finish, message: &Message) -> &'static str {
        match finish.reason {
            Reason::Length => "length",
            _ if self.calls == Calls::OpenAi && !message.calls.is_empty() => "tool_calls",
            Reason::EosToken | Reason::StopSequence => "stop",
        }
    }

    fn chunk_of(&self, choices: Vec<Part>, usage: Option<&Usage>) -> String {
        let object =
            if self.api == Api::Chat { "chat.completion.chunk" } else { "text_completion" };
        self.envelope(Format::Json, object, choices, usage).into_json()
    }

    fn envelope(
        &self,
        format: Format,
        object: &str,
        choices: Vec<Part>,
        usage: Option<&Usage>,
    ) -> Part {
        let usage = usage.map(|usage| {
            json!({
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.generated_tokens,
                "total_tokens": usage.input_tokens + usage.generated_tokens,
            })
        });
        let record = format
            .record()
            .text("object", object)
            .text("id", &self.id)
            .json("created", &self.created);
        let record = record.text("model", &self.model).text("system_fingerprint", FINGERPRINT);
        record.part("choices", Part::List(choices)).json("usage", &usage).end()
    }

    /// `offset` is the number of characters that were generated before these tokens.
    fn logprobs(
        &self,
        echo: Option<&str>,
        prefill: &[PromptToken],
        tokens: &[Token],
        offset: usize,
    ) -> Option<Scores> {
        // Evaluation tools count on one score after an echo, even if it is the end token's.
        let tokens = tokens.iter().filter(|token| !token.special || echo.is_some());
        self.logprobs.then(|| match self.api {
            Api::Chat => scores::of_chat(tokens),
            Api::Completions => {
                scores::of_completion(echo.unwrap_or_default(), prefill, tokens, offset)
            }
        })
    }
}

impl Writer for Choices {
    fn item(&self, input: usize, answer: &Answer) -> Part {
        let Answer::Texts(output) = answer else { unreachable!("only texts were asked for") };
        let echo = text_of(output.echo.as_ref());
        let choice = |(sequence, index): (&tasks::Sequence, _)| {
            if self.format == Format::Text {
                return self
                    .format
                    .record()
                    .text("object", &[echo.unwrap_or_default(), &sequence.as_text()].concat())
                    .end();
            }
            let content = match self.api {
                Api::Chat => Value::from_iter([(
                    "message",
                    self.calls.message(&sequence.text, &sequence.message),
                )]),
                Api::Completions => Value::from_iter([(
                    "text",
                    [echo.unwrap_or_default(), &sequence.text].concat(),
                )]),
            };
            let logprobs = self.logprobs(echo, &output.prefill, &sequence.tokens, 0);
            Part::json(&Choice {
                index,
                content,
                logprobs,
                finish_reason: Some(self.finish_reason(sequence.finish, &sequence.message)),
                choices: &sequence.choices,
            })
        };
        Part::List(
            output.sequences.iter().zip(input * self.choices_per_prompt..).map(choice).collect(),
        )
    }

    fn whole(&self, answers: Part, usage: &Usage) -> Part {
        let choices = answers.into_items().into_iter().flat_map(Part::into_items);
        if self.format == Format::Text {
            return Part::List(choices.take(1).collect());
        }
        if self.is_replayed {
            let unasked = (!self.include_usage).then_some(usage);
            let chunks = choices.map(|choice| self.chunk_of(vec![choice], unasked));
            let summary = self.include_usage.then(|| self.chunk_of(vec![], Some(usage)));
            return Part::List(chunks.chain(summary).map(Part::Json).collect());
        }
        let object = if self.api == Api::Chat { "chat.completion" } else { "text_completion" };
        self.envelope(self.format, object, choices.collect(), Some(usage))
    }

    fn if_too_long(&self) -> Option<&'static str> {
        None
    }
}

/// In seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

fn text_of(echo: Option<&Leased<Input>>) -> Option<&str> {
    if let Input::Text(text) = &echo?.value { Some(text) } else { None }
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    /// One entry: `message`, `delta` or `text`.
    #[serde(flatten)]
    content: Value,
    logprobs: Option<Scores>,
    finish_reason: Option<&'static str>,
    /// The request's `choices`, with their scores.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    choices: &'a [tasks::Choice],
}

/// What a stream has delivered so far.
struct Progress {
    usage: Usage,
    /// The length of each choice's text.
    characters: Vec<usize>,
}

impl Progress {
    /// Counts an event, and gives the characters that its choice had before it.
    fn advance(&mut self, event: &Event) -> usize {
        self.usage.generated_tokens += 1;
        self.characters.resize(self.characters.len().max(event.choice + 1), 0);
        let before = self.characters[event.choice];
        self.characters[event.choice] += scores::characters(&event.token);
        before
    }
}
