//! One request's way through a worker, with the calls that its hooks make on the engine.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::Value;
use tasks::{Error, ErrorKind, Priority, Summary};
use tokio::sync::mpsc;
use tokio::time::timeout;
use wire::{Format, Written};

use crate::Fault;
use crate::frame::{Completion, Frame, ToWorker};
use crate::launch::Backing;
use crate::pool::{Blame, Event, Guest, LOOK_EVERY, Link, Loss, Pool};
use crate::settings::Settings;

/// A request that has seen this many workers die under it fails, though none died in its turn.
const MOST_LOSSES: usize = 8;
/// A request with fewer calls on the engine is not in a loop, however long they wait there.
const MANY_CALLS: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub id: String,
    /// `content-type` and `accept` among them. Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Bytes,
    /// For sampling that names no seed of its own.
    pub seed: Option<u64>,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// As the hooks set them, unchecked, and then `content-type`.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// The usage and notices of the hooks' calls on the engine.
    pub summary: Summary,
}

impl Request {
    pub fn json(body: &Value, seed: Option<u64>) -> Self {
        let headers = ["content-type", "accept"].map(|it| (it.into(), "application/json".into()));
        Self {
            headers: headers.into(),
            body: tasks::python_json::to_string(body).into(),
            seed,
            ..Self::default()
        }
    }
}

impl Response {
    /// The body on one line: compact if it is JSON, and else as a JSON string.
    pub(crate) fn line(&self) -> Result<String, Fault> {
        let Ok(text) = std::str::from_utf8(&self.body) else {
            return Err(Fault::Raised("the handler's answer is not text".into()));
        };
        if !(200..300).contains(&self.status) {
            let problem = format!("the handler answered with status {}: {text}", self.status);
            return Err(Fault::Raised(problem));
        }
        Ok(match serde_json::from_str::<serde::de::IgnoredAny>(text) {
            // In JSON, a line break is never inside a string. Numbers stay as they were written.
            Ok(_) => text.split(['\r', '\n']).map(str::trim).collect(),
            Err(_) => Value::from(text).to_string(),
        })
    }
}

impl Pool {
    /// Waits for a worker, in order of arrival. Callers limit how many wait, and for how long:
    /// dropping the future cancels the request and its calls on the engine.
    pub async fn answer(&self, request: &Request) -> Result<Response, Fault> {
        let mut losses = 0;
        let mut is_alone = self.launch.width(&self.backing) == 1;
        loop {
            let seat = tokio::select! {
                biased;
                cause = self.until_stopped() => {
                    let problem = format!("the Python worker has stopped: {cause}");
                    return Err(Error::new(ErrorKind::Unavailable, problem).into());
                }
                seat = self.seat(request, is_alone) => seat,
            };
            let Loss { cause, blame } = match seat.attend(request.seed).await {
                Ok(result) => return result,
                Err(_) if self.stopped.borrow().is_some() => continue,
                Err(loss) => loss,
            };
            losses += usize::from(blame != Blame::None);
            if blame == Blame::Certain || losses > MOST_LOSSES {
                return Err(Fault::Died(cause));
            }
            // Alone, a suspect shows its guilt, and a bystander is safe from any number of them.
            is_alone |= blame == Blame::Likely || losses > 1;
        }
    }
}

/// A request's place in a worker.
struct Seat<'a> {
    pool: &'a Pool,
    worker: usize,
    id: u64,
    events: mpsc::UnboundedReceiver<Event>,
}

/// Counts a request among those that wait, until it is dropped.
struct Waiting<'a>(&'a Pool);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

impl Pool {
    async fn seat(&self, request: &Request, is_alone: bool) -> Seat<'_> {
        self.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(self);
        let _first_in_line = self.door.lock().await;
        loop {
            if let Some(seat) = self.try_seat(request, is_alone) {
                return seat;
            }
            self.demand.notify_one();
            let _ = timeout(LOOK_EVERY, self.vacancy.notified()).await;
        }
    }

    fn try_seat(&self, request: &Request, is_alone: bool) -> Option<Seat<'_>> {
        let width = if is_alone { 1 } else { self.launch.width(&self.backing) };
        let has_room = |link: &Link| {
            link.requests.len() < width && !link.requests.values().any(|guest| guest.is_alone)
        };
        let mut state = self.state();
        state.requests += 1;
        let id = state.requests;
        let links = state.workers.iter_mut().enumerate();
        let (worker, link) = links
            .filter_map(|(index, worker)| Some((index, worker.link()?)))
            .filter(|(_, link)| !link.is_stuck(self.stuck_after()))
            .take(self.most_workers)
            .filter(|(_, link)| has_room(link))
            .min_by_key(|(_, link)| link.requests.len())?;
        let (sender, events) = mpsc::unbounded_channel();
        link.requests
            .insert(id, Guest { events: sender, since: Instant::now(), calls: 0, is_alone });
        let Request { id: request_id, headers, body, seed } = request;
        link.send(ToWorker::Request { id, request_id, headers, seed: *seed }.with(body.clone()));
        Some(Seat { pool: self, worker, id, events })
    }

    /// Each call on the engine starts the worker's timeout anew. Where there is no deadline, only
    /// this ends a hook that calls it for ever.
    fn endless(&self, calls: usize, lasted: Duration) -> Option<Fault> {
        let Settings { timeout, deadline, .. } = self.launch.settings;
        (deadline.is_none() && calls > MANY_CALLS && lasted > timeout).then(|| {
            Fault::Raised(format!(
                "the handler has called the model {calls} times in over {timeout:?} for one \
                 request; if that is right, raise --handler-timeout"
            ))
        })
    }

    async fn call(&self, body: Vec<u8>, seed: Option<u64>) -> Result<Written, Error> {
        let Backing::Engine(service) = &self.backing else {
            return Err(Error::invalid("there is no engine"));
        };
        let mut lease = service.budget.lease();
        lease.grow(tasks::parsing_cost(&body))?;
        let mut body: Value = tasks::python_json::from_slice(&body)
            .map_err(|error| Error::invalid(format!("the model cannot read its input: {error}")))?;
        if let (Some(seed), Some(Value::Object(parameters))) = (seed, body.get_mut("parameters")) {
            parameters.entry("seed").or_insert(seed.into());
        }
        wire::toolkit::answer(service, body, Format::Json, Priority::Interactive).await
    }
}

impl Seat<'_> {
    async fn attend(mut self, seed: Option<u64>) -> Result<Result<Response, Fault>, Loss> {
        let (pool, id) = (self.pool, self.id);
        let mut summary = Summary::default();
        let (mut calls, mut refusal) = (FuturesUnordered::new(), None);
        let seated = Instant::now();
        let mut call_count = 0;
        let (outcome, body) = loop {
            tokio::select! {
                event = self.events.recv() => match event {
                    Some(Event::Call { call, body }) => {
                        call_count += 1;
                        if let Some(fault) = pool.endless(call_count, seated.elapsed()) {
                            return Ok(Err(fault));
                        }
                        calls.push(async move { (call, pool.call(body, seed).await) });
                    }
                    Some(Event::Done { outcome, body }) => break (outcome, body),
                    Some(Event::Lost(loss)) => return Err(loss),
                    None => return Err(Loss { cause: "it is gone".into(), blame: Blame::Certain }),
                },
                Some((call, answer)) = calls.next() => self.send(match answer {
                    Ok(answer) => {
                        summary.merge(&answer.summary);
                        ToWorker::Answer { id, call, error: None }.with(answer.answer.value.into_json().into())
                    }
                    Err(error) => {
                        let error = Some(refusal.insert(error).to_string());
                        ToWorker::Answer { id, call, error }.alone()
                    }
                }),
            }
        };
        Ok(match (outcome, refusal) {
            (Completion::Answered { status, headers }, _) => {
                Ok(Response { status, headers, body, summary })
            }
            (Completion::Raised(text), Some(error)) if text == error.to_string() => {
                Err(error.into())
            }
            (Completion::OutOfMemory(text), _) => Err(Fault::OutOfMemory(text)),
            (Completion::Raised(text), _) => Err(Fault::Raised(text)),
        })
    }

    /// Unless the worker is done with the request, or has been replaced.
    fn send(&self, frame: Frame) {
        let mut state = self.pool.state();
        let link = state.workers[self.worker].link();
        if let Some(link) = link.filter(|link| link.requests.contains_key(&self.id)) {
            link.send(frame);
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.send(ToWorker::Abandon { id: self.id }.alone());
    }
}
