//! A response, whole or as events. Both are made of the same deltas, in the same way.

use std::sync::Arc;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tasks::{Answer, Delta, Error, Event, Finish, Reason, Streamed, ToolCall, Update, Usage};

use super::read::with_own_names;
use crate::call::{Context, Updates, Writer};
use crate::format::Format;
use crate::openai::write::now;
use crate::part::Part;

#[derive(Clone)]
pub struct Response {
    id: u128,
    created_at: u64,
    model: String,
    format: Format,
    /// The request's parameters, as members of a JSON object.
    echoed: Arc<str>,
}

/// One item of the output.
struct Item {
    id: String,
    kind: Kind,
    /// The reasoning, the content or the arguments.
    text: String,
    status: &'static str,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { id: String, name: String },
}

/// A response in the making.
struct Output {
    response: Response,
    items: Vec<Item>,
    /// Those that are yet to be sent, if it is a stream.
    events: Option<Vec<String>>,
    sequence_number: usize,
    /// Why it ended, and its tokens of reasoning.
    end: Option<(Finish, usize)>,
    choices: Vec<tasks::Choice>,
}

impl Response {
    pub fn new(context: &Context, model: String, echoed: String, is_streamed: bool) -> Self {
        let format = if is_streamed { Format::Json } else { context.format };
        Self { id: fastrand::u128(..), created_at: now(), model, format, echoed: echoed.into() }
    }

    fn output(self, events: Option<Vec<String>>) -> Output {
        Output {
            response: self,
            items: Vec::new(),
            events,
            sequence_number: 0,
            end: None,
            choices: Vec::new(),
        }
    }

    pub fn events(self, streamed: Streamed<Event>) -> Updates {
        let mut output = self.output(Some(Vec::new()));
        output.send_response("created", None);
        output.send_response("in_progress", None);
        let first = output.take_events();
        let later = streamed.updates.flat_map(move |update| {
            let last = match update {
                Ok(Update::Event(Event { deltas, end, .. })) => {
                    deltas.into_iter().for_each(|delta| output.add(delta));
                    if let Some(end) = end {
                        output.end(end.finish, end.message.reasoning_tokens);
                        output.choices = end.choices;
                    }
                    None
                }
                Ok(Update::Done(usage)) => {
                    output.send_response(output.status(), Some(&usage));
                    Some(Ok(Update::Done(usage)))
                }
                Err(error) => Some(Err(error)),
            };
            stream::iter(output.take_events().chain(last))
        });
        stream::iter(first).chain(later).boxed()
    }
}

impl Writer for Response {
    fn item(&self, _: usize, answer: &Answer) -> Part {
        let Answer::Texts(texts) = answer else { unreachable!("only texts were asked for") };
        let sequence = &texts.sequences[0];
        if self.format == Format::Text {
            return self.format.record().text("output", &sequence.as_text()).end();
        }
        let mut output = self.clone().output(None);
        output.add(Delta::Reasoning(sequence.message.reasoning.clone()));
        output.add(Delta::Content(sequence.text.clone()));
        for (index, ToolCall { id, name, arguments }) in
            sequence.message.calls.iter().cloned().enumerate()
        {
            output.add(Delta::Call { index, id, name });
            output.add(Delta::Arguments { index, text: arguments });
            output.close("completed");
        }
        output.end(sequence.finish, sequence.message.reasoning_tokens);
        output.choices.clone_from(&sequence.choices);
        Part::Json(output.json(Some(&texts.summary.usage)))
    }

    fn whole(&self, answers: Part, _: &Usage) -> Part {
        answers.into_items().swap_remove(0)
    }

    fn if_too_long(&self) -> Option<&'static str> {
        None
    }

    fn reword(&self, error: Error) -> Error {
        Error {
            problem: with_own_names(&error.problem.replace("max_new_tokens", "max_tokens")),
            ..error
        }
    }
}

impl Output {
    fn add(&mut self, delta: Delta) {
        let (kind, text) = match delta {
            Delta::Reasoning(text) => (Some(Kind::Reasoning), text),
            Delta::Content(text) => (Some(Kind::Message), text),
            Delta::Arguments { text, .. } => (None, text),
            Delta::Call { id, name, .. } => return self.open(Kind::Call { id, name }),
            Delta::Broken { had_begun: true } => return self.close("incomplete"),
            Delta::Broken { had_begun: false } => return,
        };
        if text.is_empty() {
            return;
        }
        if let Some(kind) = kind.filter(|kind| self.current().is_none_or(|it| it.kind != *kind)) {
            self.open(kind);
        }
        if let Some(item) = self.current() {
            item.text += &text;
            let name = format!("{}.delta", item.stem());
            self.send_within(&name, json!({"delta": text}));
        }
    }

    fn current(&mut self) -> Option<&mut Item> {
        self.items.last_mut().filter(|item| item.status == "in_progress")
    }

    fn open(&mut self, kind: Kind) {
        self.close("completed");
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { .. } => "fc",
        };
        let id = format!("{prefix}_{:032x}", fastrand::u128(..));
        let item = Item { id, kind, text: String::new(), status: "in_progress" };
        let part = item.part();
        self.send(
            "output_item.added",
            json!({"output_index": self.items.len(), "item": item.json()}),
        );
        self.items.push(item);
        if let Some(part) = part {
            self.send_within("content_part.added", json!({"part": part}));
        }
    }

    fn close(&mut self, status: &'static str) {
        let Some(item) = self.current() else { return };
        item.status = status;
        let text = match &item.kind {
            Kind::Call { name, .. } => json!({"name": name, "arguments": item.text}),
            Kind::Reasoning | Kind::Message => json!({"text": item.text}),
        };
        let (name, part, item) = (format!("{}.done", item.stem()), item.part(), item.json());
        self.send_within(&name, text);
        if let Some(part) = part {
            self.send_within("content_part.done", json!({"part": part}));
        }
        self.send("output_item.done", json!({"output_index": self.items.len() - 1, "item": item}));
    }

    fn end(&mut self, finish: Finish, reasoning_tokens: usize) {
        self.end = Some((finish, reasoning_tokens));
        if self.items.is_empty() {
            self.open(Kind::Message);
        }
        // A call that was cut off has been closed as such.
        let is_call = self.current().is_some_and(|it| matches!(it.kind, Kind::Call { .. }));
        self.close(if is_call { "completed" } else { self.status() });
    }

    fn status(&self) -> &'static str {
        match self.end {
            None => "in_progress",
            Some((Finish { reason: Reason::Length, .. }, _)) => "incomplete",
            Some(_) => "completed",
        }
    }

    fn json(&self, usage: Option<&Usage>) -> String {
        let Response { id, created_at, model, echoed, .. } = &self.response;
        let status = self.status();
        let usage = usage.map(|usage| {
            json!({
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self.end.map_or(0, |end| end.1)},
                "total_tokens": usage.input_tokens + usage.generated_tokens,
            })
        });
        let mut own = json!({
            "id": format!("resp_{id:032x}"),
            "object": "response",
            "created_at": created_at,
            "model": model,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "output": Value::from_iter(self.items.iter().map(Item::json)),
            "usage": usage,
            "previous_response_id": null,
            "store": false,
        });
        if !self.choices.is_empty() {
            own["choices"] = json!(self.choices);
        }
        joined(&own, echoed)
    }

    /// Sends an event about the text of the latest item.
    fn send_within(&mut self, name: &str, mut event: Value) {
        let Some(item) = self.items.last() else { return };
        event["item_id"] = item.id.as_str().into();
        event["output_index"] = (self.items.len() - 1).into();
        if !matches!(item.kind, Kind::Call { .. }) {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        self.send(name, event);
    }

    fn send(&mut self, name: &str, event: Value) {
        let event = event.to_string();
        self.send_members(name, &event[1..event.len() - 1]);
    }

    fn send_response(&mut self, name: &str, usage: Option<&Usage>) {
        self.send_members(name, &format!("\"response\":{}", self.json(usage)));
    }

    fn send_members(&mut self, name: &str, members: &str) {
        let head =
            json!({"type": format!("response.{name}"), "sequence_number": self.sequence_number});
        self.sequence_number += 1;
        self.events.iter_mut().for_each(|events| events.push(joined(&head, members)));
    }

    fn take_events(&mut self) -> impl Iterator<Item = Result<Update<String>, Error>> + use<> {
        let events = self.events.as_mut().map(std::mem::take).unwrap_or_default();
        events.into_iter().map(|event| Ok(Update::Event(event)))
    }
}

/// An object with more members, which are JSON already.
fn joined(object: &Value, members: &str) -> String {
    let object = object.to_string();
    [&object[..object.len() - 1], ",", members, "}"].concat()
}

impl Item {
    /// What the names of the events about its text begin with.
    fn stem(&self) -> &'static str {
        match self.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Message => "output_text",
            Kind::Call { .. } => "function_call_arguments",
        }
    }

    fn part(&self) -> Option<Value> {
        let part = match self.kind {
            Kind::Reasoning => json!({"type": self.stem(), "text": self.text}),
            Kind::Message => json!({"type": self.stem(), "text": self.text, "annotations": []}),
            Kind::Call { .. } => return None,
        };
        Some(part)
    }

    fn json(&self) -> Value {
        let Self { id, kind, text, status } = self;
        // A part has an event of its own, after its item's.
        let content = Vec::from_iter(self.part().filter(|_| *status != "in_progress"));
        let mut item = match kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": text})
            }
        };
        item["id"] = id.as_str().into();
        item["status"] = (*status).into();
        item
    }
}
