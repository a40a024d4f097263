//! One request's way through the engine: its lists, its jobs, and what it holds meanwhile.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use engine::client::{Delivery, Priority, acquire};
use engine::{Event, Job, Rows};
use futures::{StreamExt, TryStreamExt, stream};

use crate::answer::{Answer, Sink, Summary, Usage};
use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::head::Head;
use crate::input::Inputs;
use crate::list::FEW_JOBS;
use crate::model::ModelInfo;
use crate::service::{OUTPUT_BYTES, Service};
use crate::task::EncoderTask;

/// The jobs of one input, such as its windows, that are in progress at once.
const PARTS: usize = 16;

/// An input as the model gets it.
pub struct EncodedInput {
    pub ids: Vec<u32>,
    pub second_segment: usize,
    /// Where the tokens of its last text begin.
    pub start: usize,
}

/// Runs the jobs of one request for an encoder task.
pub struct Encoder<'a> {
    pub service: &'a Service,
    pub head: &'a Head,
    pub task: EncoderTask,
    /// All that the request holds is in siblings of this.
    lease: Lease,
    state: Mutex<State>,
}

struct State {
    priority: Priority,
    summary: Summary,
}

impl<'a> Encoder<'a> {
    pub fn new(service: &'a Service, task: EncoderTask, priority: Priority) -> Result<Self, Error> {
        let state = Mutex::new(State { priority, summary: Summary::default() });
        Ok(Self {
            service,
            head: service.model.head()?,
            task,
            lease: service.budget.lease(),
            state,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn summary(&self) -> Summary {
        self.state().summary.clone()
    }

    pub fn notice(&self, notice: impl Into<String>) {
        self.state().summary.notices.push(notice);
    }

    pub fn count(&self, usage: Usage) {
        self.state().summary.usage.merge(&usage);
    }

    /// Takes bytes of the budget until the lease is dropped.
    pub fn borrow(&self, bytes: usize) -> Result<Lease, Error> {
        let mut lease = self.lease.sibling();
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
    pub async fn answer_each<I, F: Future<Output = Result<Answer, Error>>>(
        &self,
        inputs: Inputs<I>,
        sink: Sink<'_>,
        answer: impl Fn(I) -> F,
    ) -> Result<(), Error> {
        let is_list = inputs.is_list;
        self.each(inputs, answer, |index, answer| {
            self.deliver(sink, is_list.then_some(index), answer)
        })
        .await
    }

    /// Runs the inputs side by side, and gives each result to `keep` as it comes.
    pub async fn each<I, T, F: Future<Output = Result<T, Error>>>(
        &self,
        inputs: Inputs<I>,
        run: impl Fn(I) -> F,
        keep: impl FnMut(usize, T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.service.model.check_count(inputs.items.len())?;
        self.expect_jobs(inputs.items.len());
        self.service.inputs.each(inputs.items, inputs.is_list, 1, run, keep).await
    }

    /// Runs the jobs of one input side by side, and gives their results in order.
    pub async fn parts<T, F>(&self, count: usize, run: impl Fn(usize) -> F) -> Result<Vec<T>, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.expect_jobs(count);
        stream::iter(0..count).map(run).buffered(PARTS).try_collect().await
    }

    /// If so many jobs are bulk work, all of the request's are from now on.
    fn expect_jobs(&self, jobs: usize) {
        if jobs > FEW_JOBS {
            self.state().priority = Priority::Bulk;
        }
    }

    /// The logits of the token that stands for a whole input: an encoder's first, or the last
    /// end token of an encoder-decoder.
    pub async fn logits(&self, encoded: EncodedInput) -> Result<Vec<f32>, Error> {
        let end = self.head.decoder_start.and(self.service.model.tokenizer.eos_token_id());
        let position = encoded.ids.iter().rposition(|&id| Some(id) == end).unwrap_or(0);
        Ok(self.outputs(&encoded, Rows::At(vec![position])).await?.0)
    }

    /// Has the engine encode an input, and gives its rows to `digest` on a worker.
    pub async fn digest<T: Send + 'static>(
        &self,
        encoded: EncodedInput,
        rows: Rows,
        digest: impl FnOnce(&ModelInfo, &EncodedInput, Vec<f32>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (outputs, _held) = self.outputs(&encoded, rows).await?;
        self.service.work(move |model| digest(model, &encoded, outputs)).await
    }

    /// The rows one after another, and what holds their memory.
    pub async fn outputs(
        &self,
        encoded: &EncodedInput,
        rows: Rows,
    ) -> Result<(Vec<f32>, impl Send + use<>), Error> {
        let length = encoded.ids.len();
        let bounds = &self.service.model.bounds;
        let count = bounds.capacity.head_width.unwrap_or(0)
            * match &rows {
                Rows::At(positions) => positions.len(),
                Rows::All => length,
                Rows::Mean => 1,
            };
        let encode = Some(engine::EncodeParams { second_segment: encoded.second_segment, rows });
        let (source, prompt) = match self.head.decoder_start {
            Some(start) => (
                encoded.ids.clone(),
                [start].iter().chain(&encoded.ids).take(length).copied().collect(),
            ),
            None => (Vec::new(), encoded.ids.clone()),
        };
        let job = Job { source, prompt, encode, ..Job::default() };
        bounds.check(&job)?;

        let began = Instant::now();
        let bytes = cost::outputs(count);
        let priority = self.state().priority;
        let room = acquire(&self.service.outputs, bytes.min(OUTPUT_BYTES)).await;
        let lease = self.borrow(cost::job(&job, 2 * length) + bytes)?;
        let mut ticket =
            self.service.engine.submit(priority, length, Delivery::AtTheEnd, || job).await?;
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
        Ok((outputs, (room, lease)))
    }
}
