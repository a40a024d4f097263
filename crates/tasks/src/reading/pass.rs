//! One request's way through the engine: its lists, its jobs, and what it holds meanwhile.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use engine::{Event, Job, Rows};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::Reader;
use super::tokens::Laid;
use crate::body::kind;
use crate::budget::Lease;
use crate::cost;
use crate::error::Error;
use crate::list::FEW_JOBS;
use crate::output::Usage;
use crate::request::Notices;
use crate::service::Service;
use crate::task::Reading;
use engine::client::Delivery;
use engine::client::{Priority, acquire};

/// What the numbers of all jobs take at once, unless a single job's take more.
pub const ROOM_BYTES: usize = 8 << 20;
/// The jobs of one input, such as its windows, that are in progress at once.
const PARTS: usize = 16;

pub struct Pass<'a> {
    pub service: &'a Service,
    pub reader: &'a Reader,
    pub task: Reading,
    state: Mutex<State>,
}

struct State {
    priority: Priority,
    usage: Usage,
    notices: Notices,
    /// For what is kept until the answer is made.
    lease: Lease,
}

impl<'a> Pass<'a> {
    pub fn new(
        service: &'a Service,
        task: Reading,
        notices: Notices,
        priority: Priority,
    ) -> Result<Self, Error> {
        let state =
            State { priority, usage: Usage::default(), notices, lease: service.budget().lease() };
        Ok(Self { service, reader: service.reader()?, task, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn finish(self) -> (Usage, Notices, Lease) {
        let state = self.state.into_inner().unwrap_or_else(PoisonError::into_inner);
        (state.usage, state.notices, state.lease)
    }

    pub fn notice(&self, notice: impl Into<String>) {
        self.state().notices.push(notice);
    }

    pub fn count(&self, usage: Usage) {
        self.state().usage.merge(&usage);
    }

    /// Takes bytes of the budget until the request is over.
    pub fn hold(&self, bytes: usize) -> Result<(), Error> {
        Ok(self.state().lease.extend(bytes)?)
    }

    /// Takes them until the lease is dropped.
    pub fn borrow(&self, bytes: usize) -> Result<Lease, Error> {
        let mut lease = self.state().lease.sibling();
        lease.extend(bytes)?;
        Ok(lease)
    }

    /// The refusal of an input that is not what `name` must be.
    pub fn misshapen(&self, name: &str, expected: &str, given: &Value) -> Error {
        Error::invalid(format!("`{name}` must be {expected}. Given: {}", kind(given)))
            .fix(self.task.example())
    }

    pub fn text(&self, name: &str, value: Value) -> Result<String, Error> {
        match value {
            Value::String(text) => Ok(text),
            other => Err(self.misshapen(name, "a string", &other)),
        }
    }

    pub fn texts(&self, name: &str, value: Value) -> Result<Vec<String>, Error> {
        let Value::Array(items) = value else {
            return Err(self.misshapen(name, "a list of strings", &value));
        };
        let name = format!("{name}[]");
        items.into_iter().map(|item| self.text(&name, item)).collect()
    }

    /// The answer to one input, or the list of the answers to a list of them.
    pub async fn one_or_list<F>(
        &self,
        inputs: Value,
        answer: impl Fn(Value) -> F,
    ) -> Result<String, Error>
    where
        F: Future<Output = Result<String, Error>>,
    {
        let Value::Array(items) = inputs else { return answer(inputs).await };
        let mut bytes = 0;
        let keep = |json: &String| {
            bytes += json.len();
            self.check_answer(bytes)?;
            self.hold(cost::item(json))
        };
        Ok(format!("[{}]", self.each(items, answer, keep).await?.join(",")))
    }

    pub fn check_answer(&self, bytes: usize) -> Result<(), Error> {
        let most = self.service.settings().max_answer_bytes;
        if bytes <= most {
            return Ok(());
        }
        Err(Error::invalid(format!("the answer to a list must have at most {most} bytes"))
            .fix("Send the list as several requests."))
    }

    /// Runs the items of a list side by side, showing each result to `keep` as it comes.
    pub async fn each<I, T, F>(
        &self,
        items: Vec<I>,
        run: impl Fn(I) -> F,
        mut keep: impl FnMut(&T) -> Result<(), Error>,
    ) -> Result<Vec<T>, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (count, dispatch, run) = (items.len(), self.service.inputs(), &run);
        self.service.check_count(count)?;
        let turns = dispatch.turns(count, self.is_bulk(count).into());
        let runs = stream::iter(items.into_iter().enumerate()).zip(turns).map(
            |((index, item), turn)| async move {
                let _turn = turn;
                Ok::<_, Error>((index, run(item).await.map_err(|error| error.at(index))?))
            },
        );
        let (mut runs, mut results) = (runs.buffer_unordered(dispatch.ahead), Vec::new());
        while let Some((index, result)) = runs.try_next().await? {
            keep(&result)?;
            results.push((index, result));
        }
        results.sort_unstable_by_key(|&(index, _)| index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// The same for the jobs of one input.
    pub async fn parts<T, F>(&self, count: usize, run: impl Fn(usize) -> F) -> Result<Vec<T>, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.is_bulk(count);
        stream::iter(0..count).map(run).buffered(PARTS).try_collect().await
    }

    /// Whether so many jobs are bulk work. If so, all of the request's are from now on.
    fn is_bulk(&self, jobs: usize) -> bool {
        if jobs > FEW_JOBS {
            self.state().priority = Priority::Bulk;
        }
        jobs > FEW_JOBS
    }

    /// The numbers of the token that stands for a whole input: an encoder's first, or the last
    /// end token of an encoder-decoder.
    pub async fn summary(&self, laid: Laid) -> Result<Vec<f32>, Error> {
        let end = self.reader.decoder_start.and(self.service.text().end_token());
        let position = laid.ids.iter().rposition(|&id| Some(id) == end).unwrap_or(0);
        Ok(self.numbers(&laid, Rows::At(vec![position])).await?.0)
    }

    /// Has the engine read an input, and gives its rows to `digest` on a worker.
    pub async fn digest<T: Send + 'static>(
        &self,
        laid: Laid,
        rows: Rows,
        digest: impl FnOnce(&Service, &Laid, Vec<f32>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (numbers, _held) = self.numbers(&laid, rows).await?;
        let service = self.service.clone();
        self.service.work(move |_| digest(&service, &laid, numbers)).await
    }

    /// The rows one after another, and what holds their memory.
    pub async fn numbers(
        &self,
        laid: &Laid,
        rows: Rows,
    ) -> Result<(Vec<f32>, impl Send + use<>), Error> {
        let (length, bounds) = (laid.ids.len(), self.service.bounds());
        let count = bounds.capacity.numbers.unwrap_or(0)
            * match &rows {
                Rows::At(positions) => positions.len(),
                Rows::All => length,
                Rows::Mean => 1,
            };
        let reading = Some(engine::Reading { second_segment: laid.second_segment, rows });
        let (source, prompt) = match self.reader.decoder_start {
            Some(start) => {
                (laid.ids.clone(), [start].iter().chain(&laid.ids).take(length).copied().collect())
            }
            None => (Vec::new(), laid.ids.clone()),
        };
        let job = Job { source, prompt, reading, ..Job::default() };
        bounds.check(&job)?;

        let (began, bytes, priority) =
            (Instant::now(), cost::numbers(count), self.state().priority);
        let room = acquire(&self.reader.room, bytes.min(ROOM_BYTES)).await;
        let lease = self.borrow(cost::job(&job, 2 * length) + bytes)?;
        let mut ticket =
            self.service.engine().submit(priority, length, Delivery::AtTheEnd, || job).await?;
        let (mut numbers, mut started) = (Vec::with_capacity(count), began);
        while numbers.len() < count {
            match ticket.next().await? {
                Event::Started => started = Instant::now(),
                Event::Numbers { values, count } => numbers.extend(&values[..count.into()]),
                Event::Failed(failure) => return Err(failure.into()),
                _ => {}
            }
        }
        let (queue, inference) = (started - began, started.elapsed());
        self.count(Usage { input_tokens: length, queue, inference, ..Usage::default() });
        Ok((numbers, (room, lease)))
    }
}
