//! Reads an answer as it is generated, into reasoning, content and calls.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Waker};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::harmony;
use super::message::{Delta, Message};
use super::notation::{gemma, json, tags};
use super::offer::Offer;
use super::protocol::{Protocol, Start};
use super::reader::{Pipe, Reader};
use super::syntax::{NO_TOOL, Notation, Reasoning, Several, Step, Syntax};
use crate::parameters::tools::is_in_name;

/// The parser of one sequence.
pub struct Parser {
    pipe: Pipe,
    protocol: Arc<Protocol>,
    /// Absent once it has read all that it wants.
    reading: Option<BoxFuture<'static, ()>>,
    /// The special tokens whose place the text has not reached, each with the bytes before it.
    marks: VecDeque<(usize, &'static str)>,
    /// The bytes of text so far.
    bytes: usize,
    pub content: String,
    pub message: Message,
}

impl Parser {
    /// The ids of calls come from `seed`.
    pub fn new(protocol: &Arc<Protocol>, start: Start, seed: u64) -> Self {
        let pipe = Pipe::default();
        let reader = Reader::new(pipe.clone(), Arc::clone(protocol), seed);
        Self {
            pipe,
            protocol: Arc::clone(protocol),
            reading: Some(answer(reader, start).boxed()),
            marks: VecDeque::new(),
            bytes: 0,
            content: String::new(),
            message: Message::default(),
        }
    }

    /// Notes a special token, which has no text, after this many bytes of text.
    pub fn push_special(&mut self, id: u32, after: usize) {
        let mark = self.protocol.specials.iter().find(|(_, special)| *special == id);
        self.marks.extend(mark.map(|&(mark, _)| (after, mark)));
    }

    /// Reads more text, which has taken `tokens` in all, and gives what has become certain.
    pub fn push(&mut self, mut text: &str, tokens: usize, is_last: bool) -> Vec<Delta> {
        let mut queues = self.pipe.lock();
        let end = self.bytes + text.len();
        while let Some((after, mark)) = self.marks.pop_front_if(|(after, _)| *after <= end) {
            let before;
            (before, text) =
                text.split_at(text.floor_char_boundary(after.saturating_sub(self.bytes)));
            self.bytes += before.len();
            queues.input.extend(before.chars().map(|it| (it, false)));
            queues.input.extend(mark.chars().map(|it| (it, true)));
        }
        queues.input.extend(text.chars().map(|it| (it, false)));
        queues.is_closed = is_last;
        self.bytes = end;
        drop(queues);

        let mut context = Context::from_waker(Waker::noop());
        self.reading.take_if(|reading| reading.poll_unpin(&mut context).is_ready());
        let mut deltas = std::mem::take(&mut self.pipe.lock().output);
        for delta in &deltas {
            self.message.add(delta);
            match delta {
                Delta::Content(text) => self.content += text,
                Delta::Reasoning(_) => self.message.reasoning_tokens = tokens,
                _ => {}
            }
        }
        deltas.retain(|delta| *delta != Delta::Reasoning(String::new()));
        deltas
    }

    /// Whether the answer is over, whatever the model would go on to write.
    pub fn is_done(&self) -> bool {
        self.reading.is_none()
    }

    /// Whether the model has declined every tool. `None` until that shows.
    pub fn declines(&self) -> Option<bool> {
        match &self.protocol.tools {
            Some((offer, _)) if self.protocol.may_decline() => {
                let name = &self.message.calls.first()?.name;
                Some(name == NO_TOOL && offer.find(name).is_none())
            }
            _ => Some(false),
        }
    }

    #[cfg(test)]
    pub fn looks(&self) -> usize {
        self.pipe.lock().looks
    }
}

async fn answer(mut reader: Reader, start: Start) {
    let protocol = Arc::clone(&reader.protocol);
    let reader = &mut reader;
    match protocol.reasoning {
        // Under TGI's method the call is the text of the final message.
        Some(Reasoning::Harmony) if !harmony::read(reader, start).await => return,
        Some(Reasoning::Marked(marks)) if start != Start::Answer => {
            let is_opened = reader.expect(marks.open).await.is_some();
            if is_opened || start == Start::Reasoning {
                reader.eat(if is_opened { marks.label } else { "" }).await;
                reader.skip_space().await;
                reader.reasoning_until(&[marks.close]).await;
                reader.has_more().await;
            }
        }
        _ => {}
    }
    match &protocol.tools {
        Some((offer, syntax)) => content_and_calls(reader, offer, syntax).await,
        None => _ = reader.text_until(&[], Delta::Content).await,
    }
}

async fn content_and_calls(reader: &mut Reader, offer: &Offer, syntax: &Syntax) {
    let mut is_bare = syntax.is_unmarked() && reader.sees(0, "{").await;
    while is_bare || reader.text_until(syntax.opens, Delta::Content).await.is_some() {
        let call = Call { offer, is_marked: !is_bare };
        let is_whole = match syntax.several {
            Several::Listed => call.list(reader, syntax.call).await,
            Several::Repeated(_) | Several::Never => call.read(reader, syntax.call).await,
        };
        if is_whole.is_none() {
            reader.give_up(call.is_marked);
            is_bare = false;
            continue;
        }
        if !offer.is_parallel {
            return;
        }
        // Llama joins calls so, though its template takes only one.
        if syntax.is_unmarked() {
            reader.expect(";").await;
        }
        if !reader.has_more().await {
            return;
        }
        is_bare = syntax.is_unmarked() && reader.sees(0, "{").await;
    }
}

/// Reads what follows an opening mark. `None` says that it is no whole call.
struct Call<'a> {
    offer: &'a Offer,
    /// Otherwise only the name of a tool tells a call from an answer in JSON.
    is_marked: bool,
}

impl Call<'_> {
    /// Models sometimes leave out the brackets around a single call.
    async fn list(&self, reader: &mut Reader, steps: &[Step]) -> Option<()> {
        reader.expect("[").await;
        self.read(reader, steps).await?;
        while self.offer.is_parallel && reader.expect(",").await.is_some() {
            self.read(reader, steps).await?;
        }
        reader.close("]").await;
        Some(())
    }

    async fn read(&self, reader: &mut Reader, steps: &[Step]) -> Option<()> {
        let mut name = String::new();
        let mut is_whole = false;
        let mut steps = Vec::from_iter(steps.iter().rev());
        while let Some(step) = steps.pop() {
            reader.skip_space().await;
            match step {
                Step::Space(_) => {}
                Step::Mark(mark) if is_whole => reader.close(mark).await,
                Step::Mark(mark) => reader.expect(mark).await?,
                Step::Name => {
                    name = Some(reader.take_while(is_in_name).await).filter(|it| !it.is_empty())?
                }
                // Models repeat their ids, so ours stand in.
                Step::Id => _ = reader.take_while(is_in_name).await,
                Step::Optional(inner) => {
                    if matches!(inner, [Step::Mark(mark), ..] if reader.sees(0, mark).await) {
                        steps.extend(inner.iter().rev());
                    }
                }
                Step::Object(_) => {
                    let is_tool = |name: &str| self.is_marked || self.offer.find(name).is_some();
                    json::read_object(reader, &is_tool).await?
                }
                Step::Arguments(Notation::Json) => json::read(reader, &name).await?,
                Step::Arguments(Notation::Named) => json::read_named(reader).await?,
                Step::Arguments(Notation::Gemma) => gemma::read(reader, &name).await?,
                Step::Arguments(Notation::Tags) => {
                    tags::read(reader, &name, self.offer.find(&name)).await?
                }
            }
            is_whole |= matches!(step, Step::Object(_) | Step::Arguments(_));
        }
        Some(())
    }
}
