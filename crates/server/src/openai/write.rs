//! OpenAI's answers, whole or in chunks.

use std::time::SystemTime;

use futures::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tasks::{Event, Finish, Generated, PromptToken, Streamed, Token, Update, Usage};

use super::read::Ask;
use super::scores::{self, Scores};
use super::{Api, Client};

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "-native");

pub struct Writer {
    api: Api,
    id: String,
    created: u64,
    model: String,
    logprobs: bool,
    include_usage: bool,
    client: Client,
    /// The prompts, if each choice starts with its own.
    pub echoes: Vec<String>,
    choices_per_prompt: usize,
}

impl Writer {
    pub(super) fn new(api: Api, ask: &Ask, model: &str, client: Client) -> Self {
        let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            api,
            id: format!("{prefix}-{:032x}", fastrand::u128(..)),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
            model: model.to_owned(),
            logprobs: ask.logprobs,
            include_usage: ask.include_usage,
            client,
            echoes: Vec::new(),
            choices_per_prompt: ask.request.parameters.num_return_sequences.unwrap_or(1).max(1),
        }
    }

    pub fn whole(&self, generated: &Generated) -> String {
        let object = if self.api == Api::Chat { "chat.completion" } else { "text_completion" };
        self.envelope(object, self.choices(generated).collect(), Some(&generated.usage))
    }

    /// Completions that are over, as a stream with one chunk for each.
    pub fn whole_as_chunks(&self, generated: Generated) -> Streamed<String> {
        let usage = generated.usage;
        let unasked = (!self.include_usage).then_some(&usage);
        let chunks = self.choices(&generated).map(|choice| self.chunk_of(vec![choice], unasked));
        let summary = self.include_usage.then(|| self.chunk_of(vec![], Some(&usage)));
        let updates: Vec<_> = chunks.chain(summary).map(Update::Event).collect();
        let Generated { outputs, notices, .. } = generated;
        // The outputs hold the memory that stands for these chunks.
        let done = stream::once(async move {
            drop(outputs);
            Update::Done(usage)
        });
        Streamed { notices, usage, updates: stream::iter(updates).chain(done).map(Ok).boxed() }
    }

    fn choices(&self, generated: &Generated) -> impl Iterator<Item = Choice> {
        let sequences = generated.outputs.iter().flat_map(|output| {
            output.sequences.iter().map(|sequence| (&output.prefill[..], sequence))
        });
        sequences.enumerate().map(|(index, (prefill, sequence))| {
            let text = format!("{}{}", self.echo(index), sequence.text);
            let content = match self.api {
                Api::Chat => json!({"message": {"role": "assistant", "content": text}}),
                Api::Completions => json!({"text": text}),
            };
            let logprobs = self.logprobs(index, prefill, &sequence.tokens, 0);
            Choice { index, content, logprobs, finish_reason: Some(finish_reason(sequence.finish)) }
        })
    }

    pub fn chunks(self, streamed: Streamed<Event>) -> Streamed<String> {
        let Streamed { notices, usage, updates } = streamed;
        let mut progress = Progress { usage, characters: Vec::new() };
        let updates = updates.flat_map(move |update| {
            let (chunk, last) = match update {
                Ok(Update::Event(event)) => (Some(self.chunk(&event, &mut progress)), None),
                Ok(Update::Done(usage)) => {
                    let summary = self.include_usage.then(|| self.chunk_of(vec![], Some(&usage)));
                    (summary, Some(Ok(Update::Done(usage))))
                }
                Err(error) => (None, Some(Err(error))),
            };
            stream::iter(chunk.map(|chunk| Ok(Update::Event(chunk))).into_iter().chain(last))
        });
        Streamed { notices, usage, updates: updates.boxed() }
    }

    fn chunk(&self, event: &Event, progress: &mut Progress) -> String {
        let first = event.index == 1;
        let text = format!("{}{}", if first { self.echo(event.choice) } else { "" }, event.text);
        let content = match self.api {
            // TGI's clients expect these keys in every chunk, but OpenAI's would join the roles.
            Api::Chat if self.client != Client::OpenAi => {
                json!({"delta": {"role": "assistant", "content": text, "tool_calls": null}})
            }
            Api::Chat if first => json!({"delta": {"role": "assistant", "content": text}}),
            Api::Chat => json!({"delta": {"content": text}}),
            Api::Completions => json!({"text": text}),
        };
        let offset = progress.advance(event);
        let choice = Choice {
            index: event.choice,
            content,
            logprobs: self.logprobs(event.choice, &[], std::slice::from_ref(&event.token), offset),
            finish_reason: event.end.as_ref().map(|end| finish_reason(end.finish)),
        };
        // TGI's completions carry the usage on their last chunk unasked.
        let has_usage = self.api == Api::Completions && event.end.is_some() && !self.include_usage;
        self.chunk_of(vec![choice], has_usage.then_some(&progress.usage))
    }

    fn chunk_of(&self, choices: Vec<Choice>, usage: Option<&Usage>) -> String {
        let object =
            if self.api == Api::Chat { "chat.completion.chunk" } else { "text_completion" };
        self.envelope(object, choices, usage)
    }

    fn envelope(&self, object: &str, choices: Vec<Choice>, usage: Option<&Usage>) -> String {
        let usage = usage.map(|usage| {
            json!({
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.generated_tokens,
                "total_tokens": usage.input_tokens + usage.generated_tokens,
            })
        });
        let Self { id, created, model, .. } = self;
        let system_fingerprint = FINGERPRINT;
        let envelope =
            Envelope { object, id, created: *created, model, system_fingerprint, choices, usage };
        serde_json::to_string(&envelope).expect("every key is a string")
    }

    fn echo(&self, choice: usize) -> &str {
        self.echoes.get(choice / self.choices_per_prompt).map_or("", String::as_str)
    }

    /// `offset` is the number of characters that were generated before these tokens.
    fn logprobs(
        &self,
        choice: usize,
        prefill: &[PromptToken],
        tokens: &[Token],
        offset: usize,
    ) -> Option<Scores> {
        // Evaluation tools count on one score after an echo, even if it is the end token's.
        let tokens = tokens.iter().filter(|token| !token.special || !self.echoes.is_empty());
        self.logprobs.then(|| match self.api {
            Api::Chat => scores::of_chat(tokens),
            Api::Completions => scores::of_completion(self.echo(choice), prefill, tokens, offset),
        })
    }
}

#[derive(Serialize)]
struct Envelope<'a> {
    object: &'a str,
    id: &'a str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'a str,
    choices: Vec<Choice>,
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    /// One entry: `message`, `delta` or `text`.
    #[serde(flatten)]
    content: Value,
    logprobs: Option<Scores>,
    finish_reason: Option<&'static str>,
}

/// What a stream has delivered so far.
struct Progress {
    usage: Usage,
    /// For each choice.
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

fn finish_reason(finish: Finish) -> &'static str {
    match finish {
        Finish::Length => "length",
        Finish::EosToken | Finish::StopSequence => "stop",
    }
}
