//! Answers a body's records, each on its own, with one line for each.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderValue, header};
use futures::{FutureExt, Stream, StreamExt, stream};
use handler::{Fault, Handler, Request, Served};
use serde_json::Value;
use tasks::{ErrorKind, Leased, Priority, Shortage, Summary};
use wire::body::off_thread_if_long;
use wire::sagemaker::records::{self, Content, Record, WINDOW};
use wire::sheet::{self, Line};
use wire::{ApiError, Format, Kind, Media, Part, Reply, toolkit};

use crate::exchange::Exchange;

/// Records stop this long before the deadline, so that the finished ones are still delivered.
const MARGIN: Duration = Duration::from_millis(50);

type Answered = Result<(Part, Summary), tasks::Error>;

/// What has become of a body's records so far.
pub struct Tally {
    pub lines: Leased<Vec<Line>>,
    pub summary: Summary,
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
    Tally::of(exchange, &records, wanted.format).await?.reply(exchange, wanted)
}

impl Tally {
    /// Records that the deadline cuts off fail, and the rest are kept.
    pub async fn of(
        exchange: &Exchange,
        records: &[Record<'_>],
        format: Format,
    ) -> Result<Self, ApiError> {
        let heading = heading(exchange);
        let bodies = (0..records.len()).filter_map(|index| {
            records::body(records[index].content.as_ref().ok()?, &exchange.app.config.parameters)
        });
        let answers = match &exchange.model.served {
            Served::Hooks(_, handler) | Served::Python(handler) => {
                let answers = bodies.map(|body| through(handler, &heading, body));
                stream::iter(answers).buffered(handler.width().min(WINDOW)).boxed()
            }
            Served::Engine(service) => {
                let answer = move |body: Result<Value, tasks::Error>| {
                    let service = Arc::clone(service);
                    async move { toolkit::answer(&service, body?, format, Priority::Bulk).await }
                        .boxed()
                };
                // A record's own lease lasts until its line is counted with the body's.
                service
                    .records
                    .in_order(bodies.map(answer))
                    .map(|written| written.map(|it| (it.answer.value, it.summary)))
                    .boxed()
            }
        };
        let lines = exchange.lease.sibling().hold(Vec::with_capacity(records.len()));
        let mut tally = Self { lines, summary: Summary::default() };
        let late = tokio::select! {
            done = tally.gather(records, answers) => done.map(|()| None)?,
            late = exchange.deadline.passed(MARGIN) => Some(late),
        };
        if let Some(late) = late {
            // If the server is stopping, another instance can answer them all.
            if late.kind == Kind::Unavailable {
                return Err(late);
            }
            for record in &records[tally.lines.len()..] {
                tally.push(Line::Failure(late.clone().at_line(record.line)))?;
            }
        }
        Ok(tally)
    }

    /// The one line for a request of a job that failed, since any other status would lose the file.
    pub fn of_failure(exchange: &Exchange, error: ApiError) -> Self {
        Self {
            lines: exchange.lease.sibling().hold(vec![Line::Failure(error)]),
            summary: Summary::default(),
        }
    }

    /// `answers` has one for each record that stands for a request.
    async fn gather(
        &mut self,
        records: &[Record<'_>],
        answers: impl Stream<Item = Answered>,
    ) -> Result<(), Shortage> {
        let mut answers = pin!(answers);
        for Record { line, content } in records {
            let result = match content {
                Ok(Content::Header) => Ok(Line::Header),
                Err(error) => Err(error.clone()),
                Ok(_) => match answers.next().await.expect("each request has a result") {
                    Ok((answer, summary)) => {
                        self.summary.merge(&summary);
                        Ok(Line::Answer(answer))
                    }
                    Err(error) => Err(error.into()),
                },
            };
            self.push(result.unwrap_or_else(|error| Line::Failure(error.at_line(*line))))?;
        }
        Ok(())
    }

    fn push(&mut self, line: Line) -> Result<(), Shortage> {
        self.lines.lease.grow(line.cost())?;
        self.lines.value.push(line);
        Ok(())
    }

    pub fn reply(self, exchange: &Exchange, wanted: Media) -> Result<Reply, ApiError> {
        let Self { mut lines, mut summary } = self;
        if let failed @ 1.. = lines.iter().filter(|line| matches!(line, Line::Failure(_))).count() {
            let mut failures = Summary::default();
            failures.notices.push(format!("{failed} of {} records failed", lines.len()));
            summary.merge(&failures);
        }
        let bytes = lines.lease.bytes();
        // Each line has leased twice its size.
        lines.lease.grow(sheet::joining_cost(bytes / 2, wanted.format))?;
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
            response.body_mut().value.pop();
        }
        Ok(reply)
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
    handler: &Handler,
    heading: &Request,
    body: Result<Value, tasks::Error>,
) -> Answered {
    let mut request = Request { id: heading.id.clone(), ..Request::json(&body?, None) };
    let others =
        heading.headers.iter().filter(|(name, _)| name != "content-type" && name != "accept");
    request.headers.extend(others.cloned());
    match handler.answer_record(&request).await {
        Ok((json, summary)) => Ok((Part::Json(json), summary)),
        Err(Fault::Model(error)) => Err(error),
        Err(fault) => Err(tasks::Error::new(ErrorKind::Generation, fault.to_string())),
    }
}
