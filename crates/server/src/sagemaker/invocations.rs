//! `POST /invocations`: one request, or a record on each line, in any of four formats.

use axum::http::header;
use handler::{Runner, Served};
use serde_json::{Value, json};
use tasks::{EncoderTask, Leased, Priority, Summary, Task};
use wire::body::{self, Body, off_thread_if_long};
use wire::sagemaker::records::{self, Content, Record};
use wire::sagemaker::rows::{self, Table};
use wire::sheet::Line;
use wire::{ApiError, Call, Format, Kind, Media, Reply, Written, format, toolkit};

use super::each::{Tally, Unit, answer_lines};
use super::handled;
use crate::config::BatchStrategy;
use crate::exchange::Exchange;

pub async fn answer(exchange: &Exchange, body: Body) -> Result<Reply, ApiError> {
    let task = match &exchange.model.served {
        Served::Engine(service) => &service.model.task,
        Served::Hooks(_, handler) | Served::Python(handler) => {
            // Only a script that has its own model could act on the header.
            if exchange.adapter().is_some() && exchange.model.serving.runner != Runner::Script {
                return Err(ApiError::invalid(
                    "a header cannot choose an adapter when requests go through Python",
                )
                .fix("Have the handler pass `adapter_id` among the model's parameters."));
            }
            return handled::answer(exchange, body, handler).await;
        }
    };
    // Any other task's answer would be a pickle.
    let wants_npy = *task == Task::Encoder(EncoderTask::Features)
        && exchange.headers.get(header::ACCEPT).is_some_and(|it| it == Media::NPY.name);
    let wanted = if wants_npy {
        Some(Media::NPY)
    } else {
        format::wanted(&exchange.headers, exchange.dialect)?
    };
    let takes_files = exchange.model.service()?.model.takes_files();
    if takes_files && format::is_file(&exchange.headers, &body) {
        let wanted = wanted.unwrap_or(Media::JSON);
        let context = exchange.context(wanted.format)?.1;
        let call = body.try_map(|file| Ok(toolkit::read_file(&context, file)?));
        return answer_call(exchange, call, wanted).await;
    }
    let (format, encoding) = format::content_type(&exchange.headers)?;
    let body = body::decode(body, encoding)?;
    let is_job = exchange.is_job();
    if body.trim_ascii().is_empty() && !is_job {
        return Err(
            ApiError::new(Kind::Malformed, "the body is empty").fix(r#"Send {"inputs": "TEXT"}."#)
        );
    }
    let document = match format {
        Format::Csv => return answer_table(exchange, task, body, wanted).await,
        Format::Text if text_has_lines(exchange, wanted) => {
            return answer_lines(exchange, &body, records::text_lines, wanted).await;
        }
        Format::Text => plain_text(exchange, body),
        Format::Json
            if !off_thread_if_long(body.len(), || records::holds_json_lines(&body, is_job)) =>
        {
            body::parse(body)
        }
        _ => return answer_lines(exchange, &body, records::json_lines, wanted).await,
    };
    answer_document(exchange, document, wanted.unwrap_or(Media::JSON)).await
}

/// Answers a job's request for which no model could be chosen, with that error for each record.
pub fn refuse_records(
    exchange: &Exchange,
    body: Body,
    error: &ApiError,
) -> Result<Reply, ApiError> {
    let (format, encoding) = format::content_type(&exchange.headers)?;
    let wanted = format::wanted(&exchange.headers, exchange.dialect)?;
    let body = body::decode(body, encoding)?;
    let has_lines = match format {
        Format::Json => off_thread_if_long(body.len(), || records::holds_json_lines(&body, true)),
        Format::Text => text_has_lines(exchange, wanted),
        _ => true,
    };
    if !has_lines {
        let tally = Tally::of_failure(exchange, error.clone());
        return tally.reply_as_document(exchange, wanted.unwrap_or(Media::JSON));
    }
    let count = records::lines(&body).count();
    let mut lease = exchange.lease.sibling();
    lease.grow(count * (size_of::<Line>() + error.message().len()))?;
    let lines = lease.hold((0..count).map(|_| Line::Failure(error.clone())).collect());
    Tally { lines, summary: Summary::default() }
        .reply(exchange, wanted.unwrap_or(Media::JSON_LINES))
}

/// Plain text is one input, unless a job may have packed several or lines are wanted back.
fn text_has_lines(exchange: &Exchange, wanted: Option<Media>) -> bool {
    let single = exchange.app.config.batch_strategy == Some(BatchStrategy::SingleRecord);
    let wants_lines = wanted.is_some_and(|media| media.format == Format::JsonLines);
    if exchange.is_job() { !single } else { wants_lines }
}

fn plain_text(exchange: &Exchange, body: Body) -> Result<Leased<Value>, ApiError> {
    let mut lease = body.lease.sibling();
    lease.grow(body.len())?;
    let text = records::utf8(&body)?.trim_end_matches(['\r', '\n']);
    Ok(lease.hold(records::plain_body(text, &exchange.model.parameters)))
}

async fn answer_document(
    exchange: &Exchange,
    document: Result<Leased<Value>, ApiError>,
    wanted: Media,
) -> Result<Reply, ApiError> {
    let context = exchange.context(wanted.format)?.1;
    let read = |mut body: Value| {
        body.as_object_mut().filter(|_| exchange.is_job()).map(|body| body.shift_remove("stream"));
        wire::sagemaker::read(&context, exchange.choosing(body))
    };
    answer_call(exchange, document.and_then(|body| body::read(body, read)), wanted).await
}

async fn answer_call(
    exchange: &Exchange,
    call: Result<Leased<Call>, ApiError>,
    wanted: Media,
) -> Result<Reply, ApiError> {
    let service = exchange.model.service()?;
    if !exchange.is_job() {
        return Reply::to(call?, service, wanted).await;
    }
    let written = async {
        let Leased { value: call, lease: _lease } = call?;
        Ok(call.write(service, Priority::Interactive).await?)
    };
    let tally = match exchange.run_record(written).await? {
        Ok(Written { answer, summary }) => {
            Tally { lines: answer.lease.hold(vec![Line::Answer(answer.value)]), summary }
        }
        Err(error) => Tally::of_failure(exchange, error),
    };
    tally.reply_as_document(exchange, wanted)
}

async fn answer_table(
    exchange: &Exchange,
    task: &Task,
    body: Body,
    wanted: Option<Media>,
) -> Result<Reply, ApiError> {
    let is_job = exchange.is_job();
    let mut lease = exchange.lease.sibling();
    let Table { records, has_header, notices } = off_thread_if_long(body.len(), || {
        records::reserve(&mut lease, &body)?;
        rows::read(&body, task, is_job, &mut lease)
    })?;
    drop(body);
    // With a header this is a whole file, which the toolkit answers as one list.
    let as_list = match wanted.map_or(Format::Json, |media| media.format) {
        Format::Json | Format::Npy => has_header || !is_job,
        Format::Csv => has_header && !is_job,
        Format::JsonLines | Format::HeadedJsonLines | Format::Text => false,
    };
    let has_parameters = |record: &Record| match &record.content {
        Ok(Content::Request(body)) => {
            body["parameters"].as_object().is_some_and(|it| !it.is_empty())
        }
        _ => false,
    };
    let wanted = wanted.unwrap_or(if as_list { Media::JSON } else { Media::JSON_LINES });
    let mut reply = if !as_list {
        let is_headed = is_job && has_header && wanted.format == Format::JsonLines;
        let format = if is_headed { Format::HeadedJsonLines } else { wanted.format };
        Tally::of(exchange, &records, format, Unit::Request).await?.reply(exchange, wanted)?
    } else if records.iter().any(has_parameters) {
        answer_apart(exchange, task, records, wanted).await?
    } else {
        let inputs = |record| Some(request_of(record)?.map(|mut body| body["inputs"].take()));
        let list: Result<Vec<_>, _> = records.into_iter().filter_map(inputs).collect();
        let document =
            list.map(|list| lease.hold(records::plain_body(list, &exchange.model.parameters)));
        answer_document(exchange, document, wanted).await?
    };
    reply.summary.notices.merge(notices);
    Ok(reply)
}

fn request_of(record: Record) -> Option<Result<Value, ApiError>> {
    match record.content {
        Ok(Content::Text(text)) => Some(Ok(json!({"inputs": text}))),
        Ok(Content::Request(body)) => Some(Ok(*body)),
        Ok(_) => None,
        Err(error) => Some(Err(error.at_line(record.line))),
    }
}

/// Rows with parameters of their own cannot be one request. Each is sent as a list of one, and
/// the answers are joined into the list that one request would have given.
async fn answer_apart(
    exchange: &Exchange,
    task: &Task,
    mut records: Vec<Record<'_>>,
    wanted: Media,
) -> Result<Reply, ApiError> {
    for Record { content, .. } in &mut records {
        if let Ok(Content::Request(body)) = content {
            body["inputs"] = Value::Array(vec![body["inputs"].take()]);
        }
    }
    let Tally { mut lines, summary } =
        Tally::of(exchange, &records, wanted.format, Unit::PartOfList).await?;
    let mut parts = Vec::new();
    for line in lines.value {
        match line {
            Line::Answer(part) => parts.push(part),
            Line::Failure(error) => return answer_document(exchange, Err(error), wanted).await,
            Line::Header => {}
        }
    }
    // They are copied into one list.
    lines.lease.grow(lines.lease.bytes())?;
    let answer = lines.lease.hold(toolkit::join(task, parts.into_iter(), wanted.format));
    Reply::written(Written { answer, summary }, wanted)
}
