//! One request's way through the engine: its lists, its jobs, and what it holds meanwhile.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use engine::client::{Delivery, Priority, acquire};
use engine::{Event, Job, Rows};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};

use crate::answer::{Answer, Sink, Summary, Usage};
use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::head::Head;
use crate::input::Inputs;
use crate::list::is_bulk;
use crate::model::{Chosen, ModelInfo};
use crate::service::{OUTPUT_BYTES, Service};
use crate::task::EncoderTask;

/// The jobs of one input, such as its windows, that are in progress at once.
const PARTS: usize = 16;

/// An input as the model gets it.
#[derive(Default)]
pub struct EncodedInput {
    pub ids: Vec<u32>,
    pub second_segment: usize,
    /// Where the tokens of its last text begin.
    pub start: usize,
    /// How many of its last tokens no row attends to.
    pub padding: usize,
    /// An image's patches.
    pub floats: Arc<[f32]>,
}

/// Runs the jobs of one request for an encoder task, or of one of its inputs.
pub struct Encoder<'a> {
    pub service: &'a Service,
    pub head: &'a Head,
    pub chosen: &'a Chosen,
    pub task: EncoderTask,
    priority: Priority,
    /// All that the request holds is in siblings of this.
    lease: Lease,
    /// What the whole request has sent to the engine. Its jobs lock this to be sent, so they go one
    /// at a time and take turns with those of other requests.
    sent: Arc<tokio::sync::Mutex<Sent>>,
    summary: Mutex<Summary>,
}

#[derive(Default)]
struct Sent {
    jobs: usize,
    tokens: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(
        service: &'a Service,
        chosen: &'a Chosen,
        task: EncoderTask,
        priority: Priority,
    ) -> Result<Self, Error> {
        Ok(Self {
            service,
            head: service.model.head()?,
            chosen,
            task,
            priority,
            lease: service.budget.lease(),
            sent: Arc::default(),
            summary: Mutex::default(),
        })
    }

    /// An encoder with a summary of its own, for work that is done twice and must count once.
    pub fn apart(&self) -> Arc<Self> {
        Arc::new(Self {
            lease: self.lease(),
            sent: Arc::clone(&self.sent),
            summary: Mutex::default(),
            ..*self
        })
    }

    pub fn summary(&self) -> MutexGuard<'_, Summary> {
        self.summary.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn notice(&self, notice: impl Into<String>) {
        self.summary().notices.push(notice);
    }

    pub fn count(&self, usage: Usage) {
        self.summary().usage.merge(&usage);
    }

    pub fn lease(&self) -> Lease {
        self.lease.sibling()
    }

    /// Takes bytes of the budget until the lease is dropped.
    pub fn borrow(&self, bytes: usize) -> Result<Lease, Error> {
        let mut lease = self.lease();
        lease.extend(bytes)?;
        Ok(lease)
    }

    /// Gives `sink` an answer, under a lease for writing it. So no task has to take one.
    pub fn deliver(
        &self,
        sink: Sink<'_>,
        position: Option<usize>,
        answer: Answer,
    ) -> Result<(), Error> {
        let _lease = self.borrow(cost::writing(&answer))?;
        sink(position, &answer)
    }

    /// Answers the inputs side by side.
    pub async fn answer_each<I: Clone, F: Future<Output = Result<Answer, Error>>>(
        &self,
        inputs: Inputs<I>,
        sink: Sink<'_>,
        answer: impl Fn(Arc<Self>, I) -> F,
    ) -> Result<(), Error> {
        let is_list = inputs.is_list;
        self.each(inputs, answer, |index, answer| {
            self.deliver(sink, is_list.then_some(index), answer)
        })
        .await
    }

    /// Runs the inputs side by side, and gives each result to `keep` as it comes.
    pub async fn each<I: Clone, T, F: Future<Output = Result<T, Error>>>(
        &self,
        inputs: Inputs<I>,
        run: impl Fn(Arc<Self>, I) -> F,
        mut keep: impl FnMut(usize, T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.service.model.check_count(inputs.items.len())?;
        let run = |input| {
            let own = self.apart();
            run(Arc::clone(&own), input).map_ok(|result| (result, own))
        };
        let keep = |index, (result, own): (T, Arc<Self>)| {
            keep(index, result).map(|()| self.summary().merge(&own.summary()))
        };
        self.service.inputs.each(inputs.items, inputs.is_list, 1, run, keep).await
    }

    /// Runs the jobs of one input side by side, and gives their results in order.
    pub async fn parts<T, F>(&self, count: usize, run: impl Fn(usize) -> F) -> Result<Vec<T>, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        stream::iter(0..count).map(run).buffered(PARTS).try_collect().await
    }

    /// The logits of the token that stands for a whole input.
    pub async fn logits(&self, encoded: EncodedInput) -> Result<Vec<f32>, Error> {
        let row = self.head.summary_row.of(&encoded.ids);
        Ok(self.outputs(&encoded, Rows::At(vec![row])).await?.0)
    }

    /// Has the engine encode an input, and gives its rows to `digest` on a worker. That takes about
    /// as long as encoding a text of `effort` bytes.
    pub async fn digest<T: Send + 'static>(
        &self,
        encoded: EncodedInput,
        rows: Rows,
        effort: usize,
        digest: impl FnOnce(&ModelInfo, &EncodedInput, Vec<f32>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (outputs, _held) = self.outputs(&encoded, rows).await?;
        self.service.work_on(effort, move |model| digest(model, &encoded, outputs)).await
    }

    /// The rows one after another, and what holds their memory.
    pub async fn outputs(
        &self,
        encoded: &EncodedInput,
        rows: Rows,
    ) -> Result<(Vec<f32>, impl Send + use<>), Error> {
        let length = encoded.ids.len();
        let bounds = &self.service.model.bounds;
        if length == 0 {
            return Err(Error::invalid("`inputs` cannot be empty"));
        }
        let width = bounds.capacity.head_width.unwrap_or(0);
        let count = match &rows {
            Rows::At(positions) => width * positions.len(),
            Rows::All => width * length,
            Rows::Mean | Rows::Max => width,
            Rows::Columns(columns) => columns.len(),
        };
        let EncodedInput { second_segment, padding, .. } = *encoded;
        let encode = Some(engine::EncodeParams { second_segment, padding, rows });
        let (source, prompt) = match self.head.decoder_start {
            Some(start) => (
                encoded.ids.clone(),
                [start].iter().chain(&encoded.ids).take(length).copied().collect(),
            ),
            None => (Vec::new(), encoded.ids.clone()),
        };
        let job =
            Job { source, prompt, floats: Arc::clone(&encoded.floats), encode, ..Job::default() };
        bounds.check(&job)?;

        let began = Instant::now();
        let bytes = cost::outputs(count);
        let (mut ticket, held) = {
            let mut sent = self.sent.lock().await;
            sent.jobs += 1;
            sent.tokens += length;
            // However many follow, a request's first jobs are as urgent as those of a short one.
            let is_bulk =
                self.priority == Priority::Bulk || is_bulk(sent.jobs, sent.tokens / sent.jobs);
            let priority = if is_bulk { Priority::Bulk } else { Priority::Interactive };
            let room = {
                let _turn = if is_bulk { Some(self.service.bulk_turn.lock().await) } else { None };
                acquire(&self.service.outputs, bytes.min(OUTPUT_BYTES)).await
            };
            let lease = self.borrow(cost::job(&job, 2 * length) + bytes)?;
            let lora = self.chosen.adapter.as_ref().map(|adapter| &adapter.lora);
            let ticket =
                self.service.engine.submit(priority, length, Delivery::AtTheEnd, lora, || job);
            (ticket.await?, (room, lease))
        };
        let (mut outputs, mut started) = (Vec::with_capacity(count), began);
        while outputs.len() < count {
            match ticket.next().await? {
                Event::Started => started = Instant::now(),
                Event::HeadOutput { values, count } => outputs.extend(&values[..count.into()]),
                Event::Failed(failure) => return Err(failure.into()),
                _ => {}
            }
        }
        let (queue, inference) = (started - began, started.elapsed());
        self.count(Usage { input_tokens: length, queue, inference, ..Usage::default() });
        // With slots, the engine gives as many logits as any adapter may have labels.
        if let labels @ 1.. = self.chosen.labels.names.len()
            && labels < width
        {
            let mut columns = (0..width).cycle();
            outputs.retain(|_| columns.next() < Some(labels));
        }
        Ok((outputs, held))
    }
}
