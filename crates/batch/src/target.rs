//! What answers the records.

use std::sync::Arc;

use handler::Served;
use tasks::Summary;

use crate::answer::{Answer, Fault};
use crate::error::Error;
use crate::input::Request;
use crate::remote::Remote;

#[derive(Clone)]
pub enum Target {
    Local(Served),
    Remote(Arc<Remote>),
}

impl Target {
    /// How many records to have in progress.
    pub(crate) fn width(&self) -> usize {
        match self {
            // One waits for each that runs, so that no place in a step is ever empty.
            Self::Local(Served::Engine(service)) => 2 * service.model.limits.max_batch_size,
            Self::Local(Served::Hooks(_, handler) | Served::Python(handler)) => 2 * handler.width(),
            Self::Remote(remote) => remote.width(),
        }
    }

    pub(crate) async fn answer(&self, mut request: Request) -> Result<Answer, Fault> {
        let served = match self {
            Self::Local(served) => served,
            Self::Remote(remote) => return remote.answer(request).await,
        };
        let seed = request.seed.take();
        match served.answer(request.into_body(), seed).await {
            Ok((json, Summary { usage, notices })) => Ok(Answer {
                json,
                notices: notices.to_vec(),
                input_tokens: usage.input_tokens as u64,
                generated_tokens: usage.generated_tokens as u64,
            }),
            Err(fault) if fault.is_passing() => Err(Fault::Job(Error::Failed(fault.to_string()))),
            Err(fault) => Err(Fault::Record(fault.to_string())),
        }
    }
}
