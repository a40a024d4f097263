//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures::{StreamExt, stream};
use tasks::{Dialect, Leased, Update};
use wire::{ApiError, Kind, Style, Updates};

use crate::exchange::Deadline;
use crate::observe::Record;

/// A stream that is silent this long gets a comment, so that proxies leave it open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// One event. JSON allows these characters raw, but Python's `splitlines` ends a line at each.
fn data(json: &str, style: Style) -> String {
    let line = json
        .replace('\u{85}', r"\u0085")
        .replace('\u{2028}', r"\u2028")
        .replace('\u{2029}', r"\u2029");
    let name = style.name_of(json).map_or(String::new(), |name| format!("event: {name}\n"));
    format!("{name}data: {line}\n\n")
}

/// A stream in progress. Dropping it cancels the work and frees its place.
pub struct Events {
    pub updates: Leased<Updates>,
    pub style: Style,
    /// How many events have gone out.
    pub sent: usize,
    pub deadline: Deadline,
    pub record: Record,
    /// The request's place in the queue, its model and its connection.
    pub _held: Box<dyn Send>,
}

impl Events {
    pub fn into_body(self) -> Body {
        let chunks = stream::unfold(Some(self), |events| async move {
            let mut events = events?;
            let (chunk, more) = events.next().await;
            events.record.response_bytes += chunk.len();
            (!chunk.is_empty()).then(|| (Ok::<_, Infallible>(chunk), more.then_some(events)))
        });
        Body::from_stream(chunks)
    }

    /// The next chunk, and whether another follows.
    async fn next(&mut self) -> (String, bool) {
        let update = tokio::select! {
            biased;
            late = self.deadline.passed(Duration::ZERO) => Err(late),
            update = self.updates.value.next() => match update {
                Some(update) => update.map_err(ApiError::from),
                None => Err(ApiError::new(Kind::Unavailable, "Incomplete generation")),
            },
            () = tokio::time::sleep(KEEP_ALIVE) => return (":\n\n".to_owned(), true),
        };
        let ending = self.style.ending;
        match update {
            Ok(Update::Event(event)) => {
                self.sent += 1;
                (data(&event, self.style), true)
            }
            Ok(Update::Done(usage)) => {
                self.record.set_usage(usage);
                self.record.succeed(StatusCode::OK);
                (ending.to_owned(), false)
            }
            Err(error) => {
                self.record.fail(&error, Dialect::Tgi);
                let body = (self.style.error)(&error, self.sent);
                (data(&body.to_string(), self.style) + ending, false)
            }
        }
    }
}
