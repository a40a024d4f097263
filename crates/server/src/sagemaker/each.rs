//! Answers a body's records, each on its own, with one line for each.

use axum::http::{HeaderValue, header};
use futures::{StreamExt, stream};
use handler::{Fault, Handler, Request, Served};
use serde_json::{Map, Value};
use tasks::{ErrorKind, Leased, Priority, Service, Summary, Task};
use wire::body::off_thread_if_long;
use wire::sagemaker::records::{self, Content, Record, WINDOW};
use wire::sheet::{self, Line};
use wire::{ApiError, Context, Format, Kind, Media, Part, Reply, Written, toolkit};

use crate::exchange::Exchange;

/// What has become of a body's records.
pub struct Tally {
    pub lines: Leased<Vec<Line>>,
    pub summary: Summary,
}

/// What a record stands for.
#[derive(Clone, Copy)]
pub enum Unit {
    Request,
    /// See [`toolkit::answer_part`].
    PartOfList,
}

/// Answers each line of a body. Only a job counts on an answer to the blank lines at the end.
pub async fn answer_lines(
    exchange: &Exchange,
    body: &[u8],
    read: fn(&[u8]) -> Vec<Record<'_>>,
    wanted: Option<Media>,
) -> Result<Reply, ApiError> {
    let body = if exchange.is_job() { body } else { body.trim_ascii_end() };
    let mut lease = exchange.lease.sibling();
    let records =
        off_thread_if_long(body.len(), || records::reserve(&mut lease, body).map(|()| read(body)))?;
    let wanted = wanted.unwrap_or(Media::JSON_LINES);
    Tally::of(exchange, &records, wanted.format, Unit::Request).await?.reply(exchange, wanted)
}

impl Tally {
    /// Records that the deadline cuts off fail, and the rest are kept.
    pub async fn of(
        exchange: &Exchange,
        records: &[Record<'_>],
        format: Format,
        unit: Unit,
    ) -> Result<Self, ApiError> {
        let lease = exchange.lease.sibling();
        let mut gathered = Gathered {
            is_job: exchange.is_job(),
            records,
            lines: lease.hold(records.iter().map(|_| None).collect()),
            summary: Summary::default(),
        };
        let mut requests = Vec::new();
        for (index, Record { content, .. }) in records.iter().enumerate() {
            match content {
                Ok(Content::Header) => gathered.lines.value[index] = Some(Line::Header),
                Ok(_) => requests.push(index),
                Err(error) => gathered.fail(index, error.clone())?,
            }
        }
        let body = |index: usize, defaults: &Map<String, Value>| {
            let content = records[index].content.as_ref().expect("it is a request");
            let read = || records::body(content, defaults);
            off_thread_if_long(records[index].bytes(), read).expect("it is a request")
        };
        let answering = async {
            match &exchange.model.served {
                Served::Hooks(_, handler) | Served::Python(handler) => {
                    let heading = &heading(exchange);
                    let answer = |index: usize| async move {
                        let body = body(index, &exchange.model.parameters);
                        (index, through(exchange, handler, heading, body).await)
                    };
                    let answers = stream::iter(requests).map(answer);
                    let width = handler.width() + handler::MOST_STAND_INS;
                    let mut answers = answers.buffer_unordered(width.min(WINDOW));
                    while let Some((index, outcome)) = answers.next().await {
                        gathered.keep(index, outcome)?;
                    }
                    Ok(())
                }
                Served::Engine(service) => {
                    // What a record will generate is not known until it is read.
                    let tokens = match service.model.task {
                        Task::Encoder(_) => {
                            records.iter().map(Record::bytes).max().unwrap_or(0) / 4
                        }
                        _ => usize::MAX,
                    };
                    let is_bulk = tasks::is_bulk(requests.len(), tokens);
                    let priority = if is_bulk { Priority::Bulk } else { Priority::Interactive };
                    let (_, context) = &exchange.context(format)?;
                    let answer = |_, index| {
                        // Each protocol has its own way to apply the defaults.
                        let body = body(index, &Map::new()).map(|body| exchange.choosing(body));
                        unit.answer(context, service, body, priority)
                    };
                    let keep = |nth: usize, outcome| gathered.keep(requests[nth], outcome);
                    service.records.run(requests.clone().into_iter(), 1, answer, keep).await
                }
            }
        };
        match exchange.deadline.limit_early(answering).await {
            Ok(()) => {}
            Err(late) if late.kind == Kind::Deadline => {
                for index in 0..records.len() {
                    if gathered.lines[index].is_none() {
                        gathered.fail(index, late.clone())?;
                    }
                }
            }
            // If the server is stopping, another instance can answer them all.
            Err(error) => return Err(error),
        }
        let Gathered { lines: Leased { value: lines, lease }, summary, .. } = gathered;
        let lines = lines.into_iter().map(|line| line.expect("each record has its line"));
        Ok(Self { lines: lease.hold(lines.collect()), summary })
    }

    /// The one line for a request of a job that failed, since any other status would lose the file.
    pub fn of_failure(exchange: &Exchange, error: ApiError) -> Self {
        Self {
            lines: exchange.lease.sibling().hold(vec![Line::Failure(error)]),
            summary: Summary::default(),
        }
    }

    pub fn reply(self, exchange: &Exchange, wanted: Media) -> Result<Reply, ApiError> {
        let Self { mut lines, mut summary } = self;
        if let failed @ 1.. = lines.iter().filter(|line| matches!(line, Line::Failure(_))).count() {
            let mut failures = Summary::default();
            failures.notices.push(format!("{failed} of {} records failed", lines.len()));
            summary.merge(&failures);
        }
        // One line at a time is there both as its parts and as its text.
        let costs = lines.iter().map(Line::cost);
        let (bytes, largest) = costs.fold((0, 0), |(sum, most), it| (sum + it, it.max(most)));
        let needed = bytes + largest + sheet::joining_cost(largest, wanted.format);
        lines.lease.extend(needed.saturating_sub(lines.lease.bytes()))?;
        let join =
            |lines| sheet::lines(lines, wanted.format, exchange.dialect, &mut summary.notices);
        let body = off_thread_if_long(bytes, || lines.try_map(join))?;
        Ok(Reply::whole(body, wanted, summary))
    }

    /// The reply to a job's request that is one document.
    pub fn reply_as_document(self, exchange: &Exchange, wanted: Media) -> Result<Reply, ApiError> {
        let mut reply = self.reply(exchange, wanted)?;
        // Neither container ends JSON with a line break; a job adds its own.
        if let (Format::Json, wire::Content::Whole(response)) = (wanted.format, &mut reply.content)
        {
            response.body_mut().value.last_mut().and_then(Vec::pop);
        }
        Ok(reply)
    }
}

impl Unit {
    async fn answer(
        self,
        context: &Context<'_>,
        service: &Service,
        body: Result<Value, tasks::Error>,
        priority: Priority,
    ) -> Result<Written, tasks::Error> {
        match self {
            Self::Request => wire::sagemaker::answer_line(context, service, body?, priority).await,
            Self::PartOfList => {
                let body = wire::with_defaults(body?, context.defaults);
                toolkit::answer_part(service, body, context.format, priority).await
            }
        }
    }
}

/// The lines so far, which come in any order.
struct Gathered<'a> {
    is_job: bool,
    records: &'a [Record<'a>],
    lines: Leased<Vec<Option<Line>>>,
    summary: Summary,
}

impl Gathered<'_> {
    /// Fails if the record found no memory through no fault of its own.
    fn keep(
        &mut self,
        index: usize,
        outcome: Result<Written, tasks::Error>,
    ) -> Result<(), ApiError> {
        let lease = &mut self.lines.lease;
        match outcome {
            Ok(Written { answer, summary }) => {
                self.summary.merge(&summary);
                let line = Line::Answer(answer.value);
                // The answer's own lease ends here.
                lease.settle(lease.bytes() + line.cost());
                self.lines.value[index] = Some(line);
                Ok(())
            }
            Err(error) if error.kind == ErrorKind::OverBudget && lease.holds_most() => {
                Err(ApiError::new(Kind::TooLarge, error.problem)
                    .fix("Send fewer records at once, or raise --edge-memory."))
            }
            Err(error) if error.kind == ErrorKind::Overloaded && !self.is_job => Err(error.into()),
            Err(error) => self.fail(index, error.into()),
        }
    }

    fn fail(&mut self, index: usize, error: ApiError) -> Result<(), ApiError> {
        let line = Line::Failure(error.at_line(self.records[index].line));
        self.lines.lease.extend(line.cost())?;
        self.lines.value[index] = Some(line);
        Ok(())
    }
}

/// The request as a handler gets it, less its body and the server's own key.
pub fn heading(exchange: &Exchange) -> Request {
    let has_key = exchange.app.config.api_key.is_some();
    let headers = exchange.headers.iter();
    let headers = headers.filter(|(name, _)| !has_key || *name != header::AUTHORIZATION);
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let headers = headers.map(|(name, value)| (name.to_string(), text(value))).collect();
    Request { id: text(&exchange.id), headers, ..Request::default() }
}

/// Has a handler answer one line of the body that `heading` came with.
async fn through(
    exchange: &Exchange,
    handler: &Handler,
    heading: &Request,
    body: Result<Value, tasks::Error>,
) -> Result<Written, tasks::Error> {
    let mut request = Request { id: heading.id.clone(), ..Request::json(&body?, None) };
    let others =
        heading.headers.iter().filter(|(name, _)| name != "content-type" && name != "accept");
    request.headers.extend(others.cloned());
    match handler.answer_record(&request).await {
        Ok((json, summary)) => {
            let mut lease = exchange.lease.sibling();
            lease.grow(json.len())?;
            Ok(Written { answer: lease.hold(Part::Json(json)), summary })
        }
        Err(Fault::Model(error)) => Err(error),
        Err(fault) => Err(tasks::Error::new(ErrorKind::Generation, fault.to_string())),
    }
}
