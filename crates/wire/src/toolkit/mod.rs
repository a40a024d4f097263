//! The protocol of the toolkit's pipelines, whose bodies and answers TGI shares.

pub(crate) mod read;
pub(crate) mod write;

use serde_json::{Map, Value, json};
use tasks::{
    Dialect, EncoderTask, Error, File, Given, ModelInfo, Notices, Priority, Request, Service,
    StartError, Task, Transcribe,
};

use self::read::{Parsed, parse, parse_pipeline};
use self::write::Pipeline;
use crate::call::{Call, Context, Written};
use crate::format::Format;
use crate::part::Part;

/// Reads a body for the model's own task and dialect. Also says whether it asks for a stream.
pub fn read(model: &ModelInfo, body: Value, format: Format) -> Result<(Call, bool), Error> {
    let Parsed { mut request, notices, stream } = parse(model, &model.task, model.dialect, body)?;
    let echoes = match (model.dialect, &model.pipeline_tag) {
        (Dialect::Toolkit, _) => !model.is_encoder_decoder,
        (Dialect::Tgi, Some(tag)) => tag == "text-generation",
        // A Hub model's tag is unknown offline, so go by what it would be.
        (Dialect::Tgi, None) => !(model.is_from_hub && model.is_encoder_decoder),
    };
    match &mut request {
        Request::Generate(request) | Request::Converse(_, request) => {
            let p = &request.parameters;
            request.echo = p.return_full_text.unwrap_or(echoes && p.choices.is_none())
        }
        _ => {}
    }
    let writer = Pipeline::new(&model.task, &request, format, false);
    Ok((Call::new(request, notices, writer), stream))
}

/// Reads a body that is an image or a recording, and so has only the operator's parameters.
pub fn read_file(context: &Context, file: Vec<u8>) -> Result<Call, Error> {
    let Context { model, defaults, format, .. } = *context;
    let file = File::of_bytes(file, model.settings.files)?;
    let body = Map::from_iter([("parameters".into(), defaults.clone().into())]);
    let Parsed { request, notices, .. } =
        parse_pipeline(model, &model.task, body, None, Some(file))?;
    let writer = Pipeline::new(&model.task, &request, format, false);
    Ok(Call::new(request, notices, writer))
}

/// The whole answer to a record, or to a hook's call, whatever its `stream` says.
pub async fn answer(
    service: &Service,
    body: Value,
    format: Format,
    priority: Priority,
) -> Result<Written, Error> {
    read(&service.model, body, format)?.0.write(service, priority).await
}

/// The text that the model would get for a body, if it generates from one.
pub async fn render(service: &Service, body: Value) -> Option<String> {
    match read(&service.model, body, Format::Json).ok()?.0.request {
        Request::Generate(request) => tasks::render(service, request).await.ok(),
        _ => None,
    }
}

/// As [`answer`], for a list that is a part of a longer one, which [`join`] puts together.
pub async fn answer_part(
    service: &Service,
    body: Value,
    format: Format,
    priority: Priority,
) -> Result<Written, Error> {
    let call = read(&service.model, body, format)?.0;
    let mut writer = Pipeline::new(&service.model.task, &call.request, format, false);
    writer.key = None;
    Call::new(call.request, call.notices, writer).write(service, priority).await
}

pub fn join(task: &Task, parts: impl Iterator<Item = Part>, format: Format) -> Part {
    write::under(write::key(task), Part::List(parts.flat_map(Part::into_items).collect()), format)
}

/// Refuses `--parameters` that no model would generate with, so that an operator's mistake shows
/// before the first request and not in every one. An encoder task needs [`try_parameters`].
pub fn check_parameters(task: &Task, given: &Map<String, Value>) -> Result<(), StartError> {
    read::check(task, given).map_err(|error| unsuited(task, &error))
}

/// Tries `--parameters` on a short input, if the model takes no prompts.
pub async fn try_parameters(
    service: &Service,
    given: &Map<String, Value>,
) -> Result<(), StartError> {
    let ModelInfo { task, tokenizer, .. } = &*service.model;
    if *task == Task::Transcription {
        let read = Transcribe::read(
            &service.model,
            Given::Json(json!([])),
            given.clone(),
            true,
            &mut Notices::default(),
        );
        return read.map(drop).map_err(|error| unsuited(task, &error));
    }
    let (Task::Encoder(encoder_task), false) = (task, given.is_empty()) else { return Ok(()) };
    let mut parameters = given.clone();
    let inputs = match encoder_task {
        EncoderTask::Questions => json!({"question": "a", "context": "a"}),
        EncoderTask::Similarity => json!({"source_sentence": "a", "sentences": ["a"]}),
        EncoderTask::Rank => json!(["a", "a"]),
        EncoderTask::FillMask => {
            json!(tokenizer.named("mask_token").and_then(|id| tokenizer.id_to_token(id)))
        }
        _ if task.takes_files() => json!([]),
        _ => json!("a"),
    };
    if matches!(encoder_task, EncoderTask::ZeroShot | EncoderTask::ZeroShotImage) {
        // Each record of a job may bring its own.
        parameters.entry("candidate_labels").or_insert("a".into());
    }
    let body = json!({"inputs": inputs, "parameters": parameters});
    answer(service, body, Format::Json, Priority::Interactive)
        .await
        .map(drop)
        .map_err(|error| unsuited(task, &error))
}

fn unsuited(task: &Task, error: &Error) -> StartError {
    StartError::Setting(format!("--parameters (PLIMSOLL_PARAMETERS) does not suit {task}: {error}"))
}
