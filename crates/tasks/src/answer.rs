//! The JSON that each container answers, whole or as TGI's stream events.

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use crate::body::{Call, Form, Route};
use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::options::Options;
use crate::output::{Event, Finish, Output, PromptToken, Sequence, Streamed, Token, Update, Usage};
use crate::prompt::{content, continues};
use crate::request::{Input, MAX_SEQUENCES, Notices};
use crate::service::Service;
use crate::settings::Dialect;
use crate::task::Task;
use crate::workers::spawn;
use engine::client::Priority;

#[derive(Clone, Debug)]
pub struct Answer {
    /// Compact, with no newline at the end.
    pub json: String,
    pub usage: Usage,
    pub notices: Notices,
}

impl Service {
    /// The whole answer, whatever `call.stream` says.
    pub async fn answer(&self, call: Call) -> Result<Answer, Error> {
        Ok(self.answer_in(call, Priority::Interactive).await?.0)
    }

    /// One result for each record, in order. A bad record fails alone. Records are pulled only
    /// as there is room for them, so the iterator may read and parse as it goes.
    pub fn answer_each<I>(
        &self,
        calls: I,
    ) -> impl Stream<Item = Result<Answer, Error>> + Send + use<I>
    where
        I: Iterator<Item = Result<Call, Error>> + Send,
    {
        let (service, window) = (self.clone(), self.inputs().ahead);
        let turns = stream::iter(calls).then(move |call| {
            let service = service.clone();
            async move { (service.records().turn().await, service, call) }
        });
        let answers = turns.map(|(turn, service, call)| {
            spawn(async move {
                let _turn = turn;
                // Boxed, so that a task that has finished out of turn is small.
                Box::pin(service.answer_in(call?, Priority::Bulk)).await
            })
        });
        answers.buffered(window).map_ok(|(answer, _lease)| answer)
    }

    /// TGI's stream events, in either dialect, each as compact JSON.
    pub async fn answer_stream(&self, call: Call) -> Result<Streamed<String>, Error> {
        let (request, p) = (&call.request, &call.request.parameters);
        let sequences = request.inputs.len().saturating_mul(p.num_return_sequences.unwrap_or(1));
        if sequences != 1 || p.return_tensors == Some(true) {
            return Err(Error::invalid("a stream must be of one input and one text")
                .fix("Send one input, without `num_return_sequences` or `return_tensors`."));
        }
        let (mut echoes, _lease) = self.echoes(&call)?;
        let prefix = match echoes.pop() {
            Some(Input::Text(text)) => text,
            _ => String::new(),
        };
        let (details, confidence) = (p.details == Some(true), p.confidence == Some(true));
        let mut request = call.request;
        request.parameters.num_return_sequences = Some(1);
        let Streamed { notices, usage, updates } = self.stream(request).await?;
        let shape = EventShape { prefix, details, confidence, usage, _lease };
        let updates = updates.map_ok(move |update| match update {
            Update::Event(event) => Update::Event(shape.json(&event)),
            Update::Done(usage) => Update::Done(usage),
        });
        Ok(Streamed { notices, usage, updates: updates.boxed() })
    }

    /// The lease is for the answer's text.
    async fn answer_in(&self, call: Call, priority: Priority) -> Result<(Answer, Lease), Error> {
        match call.form {
            Form::Reading(asked) => self.read(asked, call.request.notices, priority).await,
            Form::Conversation(turns) => Box::pin(self.converse(call.request, turns)).await,
            Form::Texts => self.answer_texts(call, priority).await,
        }
    }

    async fn answer_texts(&self, call: Call, priority: Priority) -> Result<(Answer, Lease), Error> {
        let (echoes, mut lease) = self.echoes(&call)?;
        let Call { mut request, route, listed, .. } = call;
        let options = self.options(&mut request, priority).await?;
        let is_toolkit = options.dialect == Dialect::Toolkit;
        let task = if is_toolkit { self.task() } else { &Task::TextGeneration };
        let bare = options.returned == 1
            && if listed {
                !is_toolkit || *task != Task::TextGeneration
            } else {
                route == Route::Generate
            };

        // Each output becomes text at once, since that is many times smaller.
        let (mut bytes, most) = (0, self.settings().max_answer_bytes);
        let keep = |index, output: Output| {
            let shape = Shape { task, options: &options, echo: echoes.get(index), output: &output };
            let records: Vec<_> = output.sequences.iter().map(|one| shape.record(one)).collect();
            let json = if bare { records.concat() } else { format!("[{}]", records.join(",")) };
            bytes += json.len();
            if listed {
                lease.extend(cost::item(&json))?;
            }
            if listed && bytes > most {
                return Err(Error::invalid(format!(
                    "the answer to a list must have at most {most} bytes"
                ))
                .fix("Send the list as several requests, or leave out `details`."));
            }
            Ok(json)
        };
        let mut notices = request.notices;
        let (items, usage) = self.run_all(&options, request.inputs, &mut notices, keep).await?;
        let json = if listed { format!("[{}]", items.join(",")) } else { items.concat() };
        lease.settle(json.len());
        Ok((Answer { json, usage, notices }, lease))
    }

    /// The inputs if the answer repeats them, and else nothing.
    fn echoes(&self, call: &Call) -> Result<(Vec<Input>, Lease), Error> {
        let usual = match (call.request.dialect, call.route) {
            (Dialect::Toolkit, _) => !self.is_encoder_decoder(),
            (Dialect::Tgi, Route::Generate) => false,
            (Dialect::Tgi, Route::Invocations) => match self.pipeline_tag() {
                Some(tag) => tag == "text-generation",
                // A Hub model's tag is unknown offline, so go by what it would be.
                None => !(self.is_from_hub() && self.is_encoder_decoder()),
            },
        };
        let full = call.request.parameters.return_full_text.unwrap_or(usual);
        let (inputs, mut lease) = (&call.request.inputs, self.budget().lease());
        if !full {
            return Ok((Vec::new(), lease));
        }
        let sequences = call.request.parameters.num_return_sequences.unwrap_or(1);
        let longest = inputs.iter().map(cost::input).max().unwrap_or(0);
        lease.grow(cost::echo(longest, sequences.clamp(1, MAX_SEQUENCES), call.stream))?;
        Ok((inputs.clone(), lease))
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    // A chat that is echoed may hold a `NaN` of the caller's.
    store::python_json::to_string(value)
}

/// TGI tests the length before anything else.
fn tgi_finish(finish: Finish, generated: usize, usage: &Usage) -> Finish {
    if generated == usage.max_new_tokens { Finish::Length } else { finish }
}

/// How one input's sequences are written.
struct Shape<'a> {
    task: &'a Task,
    options: &'a Options,
    echo: Option<&'a Input>,
    output: &'a Output,
}

#[derive(Serialize)]
struct Record<'a> {
    /// One entry, under the task's key.
    #[serde(flatten)]
    result: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence_score: Option<f64>,
}

#[derive(Serialize)]
struct Details<'a> {
    /// Only in `best_of_sequences`.
    #[serde(skip_serializing_if = "Option::is_none")]
    generated_text: Option<Value>,
    finish_reason: Finish,
    generated_tokens: usize,
    seed: Option<u64>,
    prefill: &'a [PromptToken],
    tokens: &'a [Token],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<Details<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<&'a [Token]>,
}

impl<'a> Shape<'a> {
    fn record(&self, sequence: &'a Sequence) -> String {
        let p = &self.options.parameters;
        let (text_key, ids_key) = self.task.keys();
        let result = match p.return_tensors {
            Some(true) => json!({ids_key: self.ids(sequence)}),
            _ => json!({text_key: self.text(sequence)}),
        };
        let runner_up =
            |other| Details { generated_text: Some(self.text(other)), ..self.details(other) };
        let details = (p.details == Some(true) || self.options.job.score_prompt).then(|| Details {
            best_of_sequences: self.output.runners_up.iter().map(runner_up).collect(),
            ..self.details(sequence)
        });
        let confidence_score = (p.confidence == Some(true)).then(|| sequence.confidence());
        to_json(&Record { result, details, confidence_score })
    }

    fn text(&self, sequence: &Sequence) -> Value {
        let messages = match self.echo {
            None | Some(Input::Tokens(_)) => return sequence.text.as_str().into(),
            Some(Input::Text(input)) => return format!("{input}{}", sequence.text).into(),
            Some(Input::Chat(messages)) => messages,
        };
        let (earlier, role, begun) = match messages.split_last() {
            Some((last, earlier)) if continues(messages, &self.options.parameters) => {
                (earlier, last["role"].clone(), content(last).unwrap_or_default())
            }
            _ => (&messages[..], "assistant".into(), String::new()),
        };
        let reply = json!({"role": role, "content": begun + &sequence.text});
        earlier.iter().cloned().chain([reply]).collect()
    }

    /// A row of the tensor that `generate` returns: the prompt, the answer and any padding.
    fn ids(&self, sequence: &Sequence) -> Vec<i64> {
        let Options { parameters, job, .. } = self.options;
        // transformers' beam search takes a pad token of 0 for none.
        let pad = parameters.pad_token_id.filter(|&pad| pad != 0 || job.beams.is_none());
        let pad = pad.or(job.end_tokens.first().map(|&end| end.into())).unwrap_or(-1);
        let longest = self.output.sequences.iter().map(|other| other.tokens.len()).max();
        let new = sequence.tokens.iter().map(|token| token.id.into()).chain(std::iter::repeat(pad));
        let prompt = self.output.prompt_ids.iter().map(|&id| id.into());
        prompt.chain(new.take(longest.unwrap_or(0))).collect()
    }

    fn details(&self, sequence: &'a Sequence) -> Details<'a> {
        let tokens = &sequence.tokens;
        let top = tokens.iter().map(|token| &token.top[..]);
        Details {
            generated_text: None,
            finish_reason: tgi_finish(sequence.finish, tokens.len(), &self.output.usage),
            generated_tokens: tokens.len(),
            seed: sequence.seed,
            prefill: &self.output.prefill,
            tokens,
            best_of_sequences: Vec::new(),
            top_tokens: if self.options.job.alternatives > 0 { top.collect() } else { Vec::new() },
        }
    }
}

/// How a stream's events are written.
struct EventShape {
    /// The prompt, if the final text repeats it.
    prefix: String,
    details: bool,
    confidence: bool,
    usage: Usage,
    _lease: Lease,
}

#[derive(Serialize)]
struct StreamEvent<'a> {
    index: usize,
    token: &'a Token,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    top_tokens: &'a [Token],
    generated_text: Option<String>,
    details: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence_score: Option<f64>,
}

impl EventShape {
    fn json(&self, event: &Event) -> String {
        let end = event.end.as_ref();
        to_json(&StreamEvent {
            index: event.index,
            token: &event.token,
            top_tokens: &event.token.top,
            generated_text: end.map(|end| format!("{}{}", self.prefix, end.text)),
            details: end.filter(|_| self.details).map(|end| {
                json!({
                    "finish_reason": tgi_finish(end.finish, event.index, &self.usage),
                    "generated_tokens": event.index,
                    "seed": end.seed,
                    "input_length": self.usage.input_tokens,
                })
            }),
            confidence_score: end.filter(|_| self.confidence).map(|end| end.confidence),
        })
    }
}
