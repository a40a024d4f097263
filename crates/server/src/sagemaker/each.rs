//! Answers a body's records, each on its own, with one line for each.

use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use tasks::{Answer, Notices, Route, Usage};

use super::format::Media;
use super::handled;
use super::records::{self, Content, Record};
use super::sheet::{self, Outcome};
use crate::admission::{Lease, Shortage};
use crate::error::{ApiError, Kind};
use crate::exchange::Exchange;
use crate::json::off_thread_if_long;
use crate::reply::Reply;

/// What a record and its outcome take, with a short reason for refusing it.
const RECORD_BYTES: usize = size_of::<Record>() + size_of::<Outcome>() + 96;
/// More records than the service has in progress for one request at its usual limits.
const WINDOW: usize = 256;
/// Records stop this long before the deadline, so that the finished ones are still delivered.
const MARGIN: Duration = Duration::from_millis(50);

/// Takes the memory for a body's records, and for those that are parsed at one time.
pub fn reserve(lease: &mut Lease, body: &[u8]) -> Result<(), ApiError> {
    let (mut count, mut total, mut most) = (0, 0, 0);
    for cost in records::lines(body).map(tasks::parsing_cost) {
        (count, total, most) = (count + 1, total + cost, most.max(cost));
    }
    Ok(lease.grow(count * RECORD_BYTES + total.min(most * WINDOW))?)
}

pub async fn answer_records(
    exchange: &mut Exchange,
    records: &[Record<'_>],
    wanted: Option<Media>,
) -> Result<Reply, ApiError> {
    let (outcomes, usage, mut notices) = outcomes(exchange, records).await?;
    let failed = outcomes.iter().filter(|outcome| matches!(outcome, Outcome::Failure(_))).count();
    notices.merge(failures_notice(failed, outcomes.len()));
    let wanted = wanted.unwrap_or(Media::JSON_LINES);
    let write = || sheet::lines(&outcomes, wanted.format, exchange.dialect, &mut notices);
    let text = off_thread_if_long(outcomes.len() * RECORD_BYTES, write);
    Ok(Reply::whole(text, wanted.name, usage, notices))
}

/// Records that the deadline cuts off fail, and the rest are kept.
pub async fn outcomes(
    exchange: &mut Exchange,
    records: &[Record<'_>],
) -> Result<(Vec<Outcome>, Usage, Notices), ApiError> {
    let heading = handled::heading(exchange);
    let Exchange { app, model, lease, deadline, .. } = exchange;
    let bodies = (0..records.len()).filter_map(|index| {
        records::body(records[index].content.as_ref().ok()?, &app.config.parameters)
    });
    let answers = match model.served.handler() {
        Some(handler) => {
            let answers = bodies.map(|body| handled::answer_record(handler, &heading, body));
            stream::iter(answers).buffered(handler.width().min(WINDOW)).left_stream()
        }
        None => {
            let service = model.service()?;
            let calls = bodies.map(|body| service.parse(body?, Route::Invocations));
            service.answer_each(calls).right_stream()
        }
    };
    let outcomes = Vec::with_capacity(records.len());
    let mut tally = Tally { lease, outcomes, usage: Usage::default(), notices: Notices::default() };
    let late = tokio::select! {
        done = tally.gather(records, answers) => done.map(|()| None)?,
        late = deadline.passed(MARGIN) => Some(late),
    };
    if let Some(late) = late {
        // If the server is stopping, another instance can answer them all.
        if late.kind == Kind::Unavailable {
            return Err(late);
        }
        for record in &records[tally.outcomes.len()..] {
            tally.push(Outcome::Failure(late.clone().at_line(record.line)))?;
        }
    }
    Ok((tally.outcomes, tally.usage, tally.notices))
}

/// What has become of the records so far.
struct Tally<'a> {
    lease: &'a mut Lease,
    outcomes: Vec<Outcome>,
    usage: Usage,
    notices: Notices,
}

impl Tally<'_> {
    /// `answers` has one for each record that stands for a request.
    async fn gather(
        &mut self,
        records: &[Record<'_>],
        answers: impl Stream<Item = Result<Answer, tasks::Error>>,
    ) -> Result<(), Shortage> {
        let mut answers = pin!(answers);
        for Record { line, content } in records {
            let result = match content {
                Ok(Content::Header) => Ok(Outcome::Header),
                Err(error) => Err(error.clone()),
                Ok(_) => match answers.next().await.expect("each request has a result") {
                    Ok(answer) => {
                        self.usage.merge(&answer.usage);
                        self.notices.merge(answer.notices);
                        Ok(Outcome::Answer(answer.json))
                    }
                    Err(error) => Err(error.into()),
                },
            };
            self.push(result.unwrap_or_else(|error| Outcome::Failure(error.at_line(*line))))?;
        }
        Ok(())
    }

    fn push(&mut self, outcome: Outcome) -> Result<(), Shortage> {
        self.lease.grow(outcome.cost())?;
        self.outcomes.push(outcome);
        Ok(())
    }
}

pub fn failures_notice(failed: usize, records: usize) -> Notices {
    let mut notices = Notices::default();
    if failed > 0 {
        notices.push(format!("{failed} of {records} records failed"));
    }
    notices
}
