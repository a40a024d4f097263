//! The routes of text-generation-inference, which follow TGI whatever the model's dialect is.

mod stream;

use serde_json::Value;
use tasks::{Answer, Dialect, Generate, Leased, Priority, Request, Service, Summary, Task};

pub use self::stream::streamed;
use crate::call::{Call, Context, Writer, Written};
use crate::error::ApiError;
use crate::format::Format;
use crate::layering::with_defaults;
use crate::openai::Api;
use crate::part::Part;
use crate::toolkit::read::{Parsed, parse};
use crate::toolkit::write::Pipeline;

/// TGI's limit on the prompts of one request.
pub const MAX_CLIENT_BATCH_SIZE: usize = 4;

/// Also says whether the body asks for a stream.
fn read(context: &Context, body: Value) -> Result<(Call, bool), ApiError> {
    let task = &Task::TextGeneration;
    let Parsed { mut request, notices, stream } =
        parse(context.model, task, Dialect::Tgi, with_defaults(body, context.defaults))?;
    if let Request::Generate(request) = &mut request {
        request.echo = request.parameters.return_full_text == Some(true);
    }
    let writer = Pipeline::new(task, &request, Format::Json, true);
    Ok((Call::new(request, notices, writer), stream))
}

pub fn generate(context: &Context, body: Value) -> Result<Call, ApiError> {
    let (mut call, stream) = read(context, body)?;
    if stream {
        call.notices.ignored("stream", "streams come from /generate_stream");
    }
    Ok(call)
}

pub fn generate_stream(context: &Context, body: Value) -> Result<Call, ApiError> {
    Ok(streamed(read(context, body)?.0)?)
}

/// TEI has this route too, for the models that take no prompts.
pub fn tokenize(context: &Context, body: Value) -> Result<Call, ApiError> {
    if matches!(context.model.task, Task::Encoder(_)) {
        return crate::tei::tokenize(context, body);
    }
    let call = read(context, body)?.0;
    Ok(Call { request: change(call.request, Request::Tokenize), ..call })
}

pub fn chat_tokenize(context: &Context, body: Value) -> Result<Call, ApiError> {
    let Call { request, notices, .. } = Api::Chat.read(context, body)?;
    Ok(Call::new(change(request, Request::Tokenize), notices, Plain))
}

fn change(request: Request, change: impl FnOnce(Generate) -> Request) -> Request {
    if let Request::Generate(request) = request { change(request) } else { request }
}

/// Writes a chat's tokens, or a list of generated texts.
struct Plain;

impl Writer for Plain {
    fn item(&self, _: usize, answer: &Answer) -> Part {
        match answer {
            Answer::Tokens { text, tokens } => Format::Json
                .record()
                .json("tokenize_response", tokens)
                .text("templated_text", text)
                .end(),
            Answer::Texts(output) => {
                Part::List(output.sequences.iter().map(|it| Part::json(&it.as_text())).collect())
            }
            _ => unreachable!("these routes ask only for tokens or texts"),
        }
    }

    fn if_too_long(&self) -> Option<&'static str> {
        None
    }
}

/// Google Cloud's shape: `{"instances": [BODY, …]}` in, `{"predictions": [TEXT, …]}` out.
pub async fn vertex(
    context: &Context<'_>,
    service: &Service,
    body: Leased<Value>,
) -> Result<Written, ApiError> {
    let Leased { value: mut body, mut lease } = body;
    let most = context.max_client_batch_size.unwrap_or(MAX_CLIENT_BATCH_SIZE);
    let instances = match body.get_mut("instances").map(Value::take) {
        Some(Value::Array(instances)) if (1..=most).contains(&instances.len()) => instances,
        _ => {
            let problem = format!("`instances` must be a list of 1 to {most} request bodies");
            return Err(
                ApiError::invalid(problem).fix("For longer lists, raise --max-client-batch-size.")
            );
        }
    };
    let runs = instances.into_iter().map(|instance| async move {
        let call = match Api::of(&instance) {
            Some(api) => api.read(context, instance)?,
            None => read(context, instance)?.0,
        };
        let request = change(call.request, |it| Request::Generate(Generate { echo: false, ..it }));
        Ok::<_, ApiError>(
            Call::new(request, call.notices, Plain).write(service, Priority::Interactive).await?,
        )
    });
    let mut texts = Vec::new();
    let mut summary = Summary::default();
    for written in futures::future::try_join_all(runs).await? {
        summary.merge(&written.summary);
        texts.extend(written.answer.value.into_items().into_iter().flat_map(Part::into_items));
    }
    let answer = Format::Json.record().part("predictions", Part::List(texts)).end();
    lease.settle(answer.bytes());
    Ok(Written { answer: lease.hold(answer), summary })
}
