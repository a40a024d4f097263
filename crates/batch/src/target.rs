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
    /// With the model's name.
    Local(Served, Arc<str>),
    Remote(Arc<Remote>),
}

impl Target {
    /// How many records to have in progress.
    pub(crate) fn width(&self) -> usize {
        match self {
            // One waits for each that runs, so that no place in a step is ever empty.
            Self::Local(Served::Engine(service), _) => 2 * service.model.limits.max_batch_size,
            Self::Local(Served::Hooks(_, handler) | Served::Python(handler), _) => {
                2 * handler.width()
            }
            Self::Remote(remote) => remote.width(),
        }
    }

    /// The prompt as the model will get it, as far as that is known here.
    pub(crate) async fn render(&self, request: Request) -> String {
        let body = match ["messages", "prompt", "input"].iter().find_map(|it| request.body.get(*it))
        {
            Some(inputs) if request.route.is_some() => serde_json::json!({"inputs": inputs}),
            _ => request.into_body(),
        };
        let given = wire::table::cell(body.get(wire::table::INPUTS).unwrap_or(&body));
        let Self::Local(Served::Engine(service), _) = self else { return given };
        wire::toolkit::render(service, body).await.unwrap_or(given)
    }

    pub(crate) async fn answer(&self, mut request: Request) -> Result<Answer, Fault> {
        let defaults =
            request.parameters.clone().filter(|_| request.route.is_some()).unwrap_or_default();
        let answered = match (self, request.route) {
            (Self::Remote(_), Some(_)) if !defaults.is_empty() => {
                let problem = "a server gets OpenAI's requests as they are; leave out --parameters and --choices";
                return Err(Fault::Job(Error::Usage(problem.into())));
            }
            (Self::Remote(remote), _) => return remote.answer(request).await,
            (Self::Local(served, _), None) => {
                let seed = request.seed.take();
                served.answer(request.into_body(), seed).await
            }
            (
                Self::Local(Served::Engine(service) | Served::Hooks(service, _), name),
                Some(route),
            ) => {
                let written = wire::openai::batch::answer(
                    service,
                    name,
                    route,
                    request.into_body(),
                    &defaults,
                )
                .await;
                written
                    .map(|it| (it.answer.value.into_json(), it.summary))
                    .map_err(handler::Fault::from)
            }
            (Self::Local(Served::Python(_), _), Some(_)) => {
                return Err(Fault::Record(
                    "OpenAI's requests need the engine, and Python runs this model".into(),
                ));
            }
        };
        match answered {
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
