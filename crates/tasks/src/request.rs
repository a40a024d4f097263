//! The one request type that every protocol is read into, and where each kind of it goes.

use engine::Limits;
use engine::client::Priority;
use futures::FutureExt;

use crate::answer::{Answer, Sink, Summary};
use crate::encode::{self, Encode};
use crate::error::Error;
use crate::generate::conversation::Conversation;
use crate::generate::prompt::tokenize;
use crate::generate::{self, Generate};
use crate::input::{Input, Inputs};
use crate::model::Chosen;
use crate::parameters::Parameters;
use crate::service::Service;
use crate::settings::Dialect;
use crate::speech::{self, Transcribe};
use crate::spell::Spell;
use crate::task::Task;

pub enum Request {
    Generate(Generate),
    /// The earlier turns, and the request for the next response.
    Converse(Conversation, Generate),
    /// Only list the tokens that this request would start from.
    Tokenize(Generate),
    Encode(Encode, Chosen),
    Transcribe(Transcribe),
    Spell(Spell),
}

/// Gives `sink` the answer to each of the request's inputs, and fails as a whole if any does.
pub async fn answer(
    service: &Service,
    request: Request,
    priority: Priority,
    sink: Sink<'_>,
) -> Result<Summary, Error> {
    // Boxed, so that a request is not as large as the largest task.
    let answering = match request {
        Request::Generate(request) => generate::answer(service, request, priority, sink).boxed(),
        Request::Converse(turns, request) => turns.answer(service, request, priority, sink).boxed(),
        Request::Tokenize(request) => tokenize(service, request, sink).boxed(),
        Request::Encode(request, chosen) => request.answer(service, chosen, priority, sink).boxed(),
        Request::Transcribe(request) => request.answer(service, priority, sink).boxed(),
        Request::Spell(request) => request.answer(service, sink).boxed(),
    };
    answering.await
}

/// Takes a short text through tokenizer, engine and decoder, under the model's own defaults.
pub async fn warm_up(service: &Service) -> Result<(), Error> {
    let model = &service.model;
    if let Task::Encoder(task) = model.task {
        return encode::warm_up(service, task).await;
    }
    if model.task == Task::Transcription {
        return speech::warm_up(service).await;
    }
    let Limits { max_input_tokens, max_total_tokens, max_output_tokens, .. } = model.limits;
    let new_tokens = max_output_tokens.min(max_total_tokens / 2).min(2);
    let parameters = Parameters {
        max_new_tokens: Some(new_tokens),
        truncate: Some(max_input_tokens.min(max_total_tokens - new_tokens)),
        // Each request may bring its own.
        tgt_lang: model.tokenizer.languages().next().map(String::from),
        ..Parameters::default()
    };
    // A handler may replace any default.
    let dialect = if model.settings.has_handler { Dialect::Tgi } else { model.dialect };
    let request = Generate::new(dialect, Inputs::one(Input::Text("Hello".into())), parameters);
    generate::answer(service, request, Priority::Interactive, &mut |_, _: &Answer| Ok(()))
        .await
        .map(drop)
}
