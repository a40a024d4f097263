//! OpenAI's answers, whole or in chunks.

use std::time::SystemTime;

use futures::{StreamExt, stream};
use serde_json::{Map, Value, json};
use tasks::{Event, Finish, Generated, Input, PromptToken, Streamed, Token, Update, Usage};

use super::Api;
use super::read::Ask;

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "-native");

pub struct Writer {
    api: Api,
    id: String,
    created: u64,
    model: String,
    logprobs: bool,
    include_usage: bool,
    role_once: bool,
    /// The prompts, if each choice starts with its own.
    echoes: Vec<String>,
    choices_per_prompt: usize,
}

impl Writer {
    pub fn new(api: Api, ask: &Ask, model: &str, role_once: bool) -> Self {
        let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
        let echoes = ask.request.inputs.iter().filter_map(|input| match input {
            Input::Text(prompt) if ask.echo => Some(prompt.clone()),
            _ => None,
        });
        Self {
            api,
            id: format!("{prefix}-{:032x}", fastrand::u128(..)),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
            model: model.to_owned(),
            logprobs: ask.logprobs,
            include_usage: ask.include_usage,
            role_once,
            echoes: echoes.collect(),
            choices_per_prompt: ask.request.parameters.num_return_sequences.unwrap_or(1).max(1),
        }
    }

    pub fn whole(&self, generated: &Generated) -> String {
        let sequences = generated.outputs.iter().flat_map(|output| {
            output.sequences.iter().map(|sequence| (&output.prefill[..], sequence))
        });
        let choices = sequences.enumerate().map(|(index, (prefill, sequence))| {
            let (key, content) = match self.api {
                Api::Chat => ("message", json!({"role": "assistant", "content": sequence.text})),
                Api::Completions => {
                    ("text", format!("{}{}", self.echo(index), sequence.text).into())
                }
            };
            json!({
                "index": index,
                key: content,
                "logprobs": self.logprobs(prefill, &sequence.tokens, 0),
                "finish_reason": finish_reason(sequence.finish),
            })
        });
        let object = if self.api == Api::Chat { "chat.completion" } else { "text_completion" };
        self.envelope(object, choices.collect(), Some(&generated.usage))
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
        let (key, content) = match self.api {
            Api::Chat if self.role_once && !first => ("delta", json!({"content": event.text})),
            Api::Chat => ("delta", json!({"role": "assistant", "content": event.text})),
            Api::Completions => {
                let echo = if first { self.echo(event.choice) } else { "" };
                ("text", format!("{echo}{}", event.text).into())
            }
        };
        let offset = progress.advance(event);
        let choice = json!({
            "index": event.choice,
            key: content,
            "logprobs": self.logprobs(&[], std::slice::from_ref(&event.token), offset),
            "finish_reason": event.end.as_ref().map(|end| finish_reason(end.finish)),
        });
        // TGI's completions carry the usage on their last chunk unasked.
        let has_usage = self.api == Api::Completions && event.end.is_some() && !self.include_usage;
        self.chunk_of(vec![choice], has_usage.then_some(&progress.usage))
    }

    fn chunk_of(&self, choices: Vec<Value>, usage: Option<&Usage>) -> String {
        let object =
            if self.api == Api::Chat { "chat.completion.chunk" } else { "text_completion" };
        self.envelope(object, choices, usage)
    }

    fn envelope(&self, object: &str, choices: Vec<Value>, usage: Option<&Usage>) -> String {
        let mut envelope = json!({
            "object": object,
            "id": self.id,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": FINGERPRINT,
        });
        envelope["choices"] = choices.into();
        envelope["usage"] = usage.map_or(Value::Null, |usage| {
            json!({
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.generated_tokens,
                "total_tokens": usage.input_tokens + usage.generated_tokens,
            })
        });
        envelope.to_string()
    }

    fn echo(&self, choice: usize) -> &str {
        self.echoes.get(choice / self.choices_per_prompt).map_or("", String::as_str)
    }

    /// `offset` is the number of characters before the first of these tokens.
    fn logprobs(&self, prefill: &[PromptToken], tokens: &[Token], mut offset: usize) -> Value {
        if !self.logprobs {
            return Value::Null;
        }
        if self.api == Api::Chat {
            let entry = |token: &Token| json!({"token": token.text, "logprob": token.logprob, "bytes": token.text.as_bytes()});
            let content = tokens.iter().filter(|token| !token.special).map(|token| {
                let mut chosen = entry(token);
                chosen["top_logprobs"] = token.top.iter().map(entry).collect();
                chosen
            });
            return json!({"content": Value::from_iter(content)});
        }
        let prompt = prefill.iter().map(|token| (&token.text, token.logprob, Value::Null));
        let generated = tokens.iter().filter(|token| !token.special).map(|token| {
            let top = token.top.iter().chain([token]).map(|t| (t.text.clone(), t.logprob.into()));
            (&token.text, Some(token.logprob), Map::from_iter(top).into())
        });
        let mut columns: [Vec<Value>; 4] = Default::default();
        for (text, logprob, top) in prompt.chain(generated) {
            let row = [text.as_str().into(), logprob.into(), top, offset.into()];
            columns.iter_mut().zip(row).for_each(|(column, cell)| column.push(cell));
            offset += text.chars().count();
        }
        let names = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];
        names.into_iter().zip(columns).collect()
    }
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
        self.characters[event.choice] += event.token.text.chars().count();
        before
    }
}

fn finish_reason(finish: Finish) -> &'static str {
    match finish {
        Finish::Length => "length",
        Finish::EosToken | Finish::StopSequence => "stop",
    }
}
