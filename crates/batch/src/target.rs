//! What answers the records.

use std::sync::Arc;

use handler::{Handler, Served};
use tasks::{ErrorKind, Route};

use crate::error::Error;
use crate::input::Request;
use crate::remote::Remote;

#[derive(Clone)]
pub enum Target {
    Local(Served),
    Remote(Arc<Remote>),
}

pub(crate) struct Answer {
    /// On one line.
    pub json: String,
    pub notices: Vec<String>,
    pub input_tokens: u64,
    pub generated_tokens: u64,
}

pub(crate) enum Fault {
    /// The record's own, which its line reports.
    Record(String),
    /// No record could be answered now, so this one is left for the next run.
    Job(Error),
}

impl Target {
    /// How many records to have in progress.
    pub(crate) fn width(&self) -> usize {
        match self {
            // One waits for each that runs, so that no place in a step is ever empty.
            Self::Local(Served::Engine(service)) => 2 * service.limits().max_batch_size,
            Self::Local(Served::Hooks(_, handler) | Served::Python(handler)) => 2 * handler.width(),
            Self::Remote(remote) => remote.width(),
        }
    }

    pub(crate) async fn answer(&self, request: Request) -> Result<Answer, Fault> {
        let service = match self {
            Self::Local(Served::Engine(service)) => service,
            Self::Local(Served::Hooks(_, handler) | Served::Python(handler)) => {
                return through(handler, request).await;
            }
            Self::Remote(remote) => return remote.answer(request).await,
        };
        let answer =
            async { service.answer(service.parse(request.into_body(), Route::Invocations)?).await };
        match answer.await {
            Ok(answer) => Ok(answer.into()),
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Overloaded) => {
                Err(Fault::Job(Error::Failed(error.problem)))
            }
            Err(error) => Err(Fault::Record(error.to_string())),
        }
    }
}

/// The seed goes beside the body, since a pipeline has no such parameter.
async fn through(handler: &Handler, mut request: Request) -> Result<Answer, Fault> {
    let seed = request.seed.take();
    let request = handler::Request::json(&request.into_body(), seed);
    match handler.answer(&request).await.and_then(handler::Response::into_answer) {
        Ok(answer) => Ok(answer.into()),
        Err(fault) if fault.is_passing() => Err(Fault::Job(Error::Failed(fault.to_string()))),
        Err(fault) => Err(Fault::Record(fault.to_string())),
    }
}

impl From<tasks::Answer> for Answer {
    fn from(tasks::Answer { json, usage, notices }: tasks::Answer) -> Self {
        Self {
            json,
            notices: notices.to_vec(),
            input_tokens: usage.input_tokens as u64,
            generated_tokens: usage.generated_tokens as u64,
        }
    }
}
