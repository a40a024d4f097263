//! What answers the records.

use std::sync::Arc;

use tasks::{ErrorKind, Route, Service};

use crate::error::Error;
use crate::input::Request;
use crate::remote::Remote;

#[derive(Clone)]
pub enum Target {
    Engine(Service),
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
            Self::Engine(service) => 2 * service.limits().max_batch_size,
            Self::Remote(remote) => remote.width(),
        }
    }

    pub(crate) async fn answer(&self, request: Request) -> Result<Answer, Fault> {
        let service = match self {
            Self::Engine(service) => service,
            Self::Remote(remote) => return remote.answer(request).await,
        };
        let answer =
            async { service.answer(service.parse(request.into_body(), Route::Invocations)?).await };
        match answer.await {
            Ok(tasks::Answer { json, usage, notices }) => Ok(Answer {
                json,
                notices: notices.to_vec(),
                input_tokens: usage.input_tokens as u64,
                generated_tokens: usage.generated_tokens as u64,
            }),
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Overloaded) => {
                Err(Fault::Job(Error::Failed(error.problem)))
            }
            Err(error) => Err(Fault::Record(error.to_string())),
        }
    }
}
