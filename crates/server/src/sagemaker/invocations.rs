//! `POST /invocations`: one request, or a record on each line, in any of four formats.

use serde_json::{Value, json};
use tasks::{Dialect, Route, Usage};

use super::each::{answer_records, failures_notice, outcomes, reserve};
use super::format::{self, Format, Media};
use super::records::{self, Content, Record};
use super::sheet::{self, Outcome};
use super::table::{self, Table};
use super::{handled, npy};
use crate::config::{BatchStrategy, Platform};
use crate::error::{ApiError, Kind};
use crate::exchange::{Adapter, Exchange};
use crate::json::{self, off_thread_if_long};
use crate::model::Model;
use crate::openai::{Api, Embeddings};
use crate::reply::{self, Reply};
use crate::tgi;

#[derive(Clone, Copy)]
pub struct Invocations;

impl Adapter for Invocations {
    fn dialect(&self, model: &Model) -> Dialect {
        model.dialect()
    }

    async fn answer(self, exchange: &mut Exchange) -> Result<Reply, ApiError> {
        if let Some(handler) = exchange.model.served.handler().cloned() {
            return handled::answer(exchange, &handler).await;
        }
        if npy::is_wanted(&exchange.headers, exchange.service()?.task()) {
            let reply = Self::answer_in(exchange, Some(Media::JSON)).await?;
            return npy::convert(reply, &mut exchange.lease);
        }
        let wanted = format::wanted(&exchange.headers, exchange.dialect)?;
        Self::answer_in(exchange, wanted).await
    }
}

impl Invocations {
    async fn answer_in(exchange: &mut Exchange, wanted: Option<Media>) -> Result<Reply, ApiError> {
        let (body, bytes) = (std::mem::take(&mut exchange.body), exchange.body_bytes);
        let (format, body) = off_thread_if_long(bytes, || {
            format::read(&exchange.headers, body, &mut exchange.lease)
        })?;
        let batch = is_batch(exchange);
        if body.trim_ascii().is_empty() && !batch {
            return Err(ApiError::new(Kind::Malformed, "the body is empty")
                .fix(r#"Send {"inputs": "TEXT"}."#));
        }
        let has_lines = match format {
            Format::Json => off_thread_if_long(bytes, || records::holds_json_lines(&body, batch)),
            Format::JsonLines => true,
            Format::Csv => return answer_table(exchange, &body, wanted).await,
            Format::Text => text_has_lines(exchange, wanted),
        };
        if !has_lines {
            let request = read_document(exchange, format, body);
            return answer_document(exchange, request, wanted.unwrap_or(Media::JSON)).await;
        }
        // Only a job counts on an answer to the blank lines at the end of a file.
        let body = if batch { &body } else { body.trim_ascii_end() };
        let read = if format == Format::Text { records::text_lines } else { records::json_lines };
        let records =
            off_thread_if_long(bytes, || reserve(&mut exchange.lease, body).map(|()| read(body)))?;
        answer_records(exchange, &records, wanted).await
    }
}

/// In batch transform an error status would lose a whole file, and lines must match one to one.
fn is_batch(exchange: &Exchange) -> bool {
    exchange.app.config.platform == Platform::BatchTransform
}

/// Plain text is one input, unless a job may have packed several or lines are wanted back.
fn text_has_lines(exchange: &Exchange, wanted: Option<Media>) -> bool {
    let single = exchange.app.config.batch_strategy == Some(BatchStrategy::SingleRecord);
    let wants_lines = wanted.is_some_and(|media| media.format == Format::JsonLines);
    if is_batch(exchange) { !single } else { wants_lines }
}

fn read_document(
    exchange: &mut Exchange,
    format: Format,
    body: Vec<u8>,
) -> Result<Value, ApiError> {
    if format == Format::Json {
        return json::parse_under(&mut exchange.lease, &body);
    }
    exchange.lease.grow(body.len())?;
    let text = records::utf8(&body)?.trim_end_matches(['\r', '\n']);
    Ok(records::plain_body(text, &exchange.app.config.parameters))
}

async fn answer_document(
    exchange: &mut Exchange,
    request: Result<Value, ApiError>,
    wanted: Media,
) -> Result<Reply, ApiError> {
    if !is_batch(exchange) {
        return answer_as(exchange, request?, wanted).await;
    }
    let answered = async {
        let mut request = request?;
        request.as_object_mut().map(|body| body.shift_remove("stream"));
        answer_as(exchange, request, Media::JSON).await
    };
    let (outcome, usage, mut notices) = match answered.await {
        Ok(Reply { content: reply::Content::Whole { text, .. }, usage, notices }) => {
            (Outcome::Answer(text), usage, notices)
        }
        Err(error) if error.kind.is_bad_input() => {
            (Outcome::Failure(error), Usage::default(), failures_notice(1, 1))
        }
        other => return other,
    };
    let mut text = sheet::lines(&[outcome], wanted.format, exchange.dialect, &mut notices);
    // Neither container ends JSON with a line break; a job adds its own.
    if wanted.format == Format::Json {
        text.pop();
    }
    Ok(Reply::whole(text, wanted.name, usage, notices))
}

async fn answer_as(exchange: &mut Exchange, body: Value, wanted: Media) -> Result<Reply, ApiError> {
    let task = exchange.service()?.task();
    let listed = task.lists(&body["inputs"]);
    let mut reply = match Api::of(&body) {
        Some(api) => api.answer_body(exchange, body).await?,
        None if Embeddings::is_asked(&body, task) => {
            Embeddings::answer_body(exchange, body).await?
        }
        None => {
            let body = tasks::with_defaults(body, &exchange.app.config.parameters);
            let call = exchange.service()?.parse(body, Route::Invocations)?;
            tgi::answer(exchange, call).await?
        }
    };
    if let reply::Content::Whole { text, media_type } = &mut reply.content
        && wanted != Media::JSON
    {
        *text = off_thread_if_long(text.len(), || {
            exchange.lease.grow(tasks::parsing_cost(text.as_bytes()))?;
            let json = std::mem::take(text);
            Ok::<_, ApiError>(sheet::document(json, wanted.format, listed, &mut reply.notices))
        })?;
        *media_type = wanted.name;
    }
    Ok(reply)
}

async fn answer_table(
    exchange: &mut Exchange,
    body: &[u8],
    wanted: Option<Media>,
) -> Result<Reply, ApiError> {
    let batch = is_batch(exchange);
    let task = exchange.service()?.task().clone();
    let Table { records, has_header, notices } = off_thread_if_long(body.len(), || {
        reserve(&mut exchange.lease, body)?;
        table::read(body, &task, batch, &mut exchange.lease)
    })?;
    // With a header this is a whole file, which the toolkit answers as one list.
    let as_list = match wanted.map_or(Format::Json, |media| media.format) {
        Format::Json => has_header || !batch,
        Format::Csv => has_header && !batch,
        Format::JsonLines | Format::Text => false,
    };
    let has_parameters = |record: &Record| match &record.content {
        Ok(Content::Request(body)) => body.get("parameters").is_some(),
        _ => false,
    };
    let list_media = wanted.unwrap_or(Media::JSON);
    let mut reply = if !as_list {
        answer_records(exchange, &records, wanted).await?
    } else if records.iter().any(has_parameters) {
        answer_apart(exchange, records, list_media).await?
    } else {
        let inputs = |record| Some(request_of(record)?.map(|mut body| body["inputs"].take()));
        let list: Result<Vec<_>, _> = records.into_iter().filter_map(inputs).collect();
        let request = list.map(|list| records::plain_body(list, &exchange.app.config.parameters));
        answer_document(exchange, request, list_media).await?
    };
    reply.notices.merge(notices);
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
    exchange: &mut Exchange,
    mut records: Vec<Record<'_>>,
    wanted: Media,
) -> Result<Reply, ApiError> {
    let task = exchange.service()?.task().clone();
    let mut listed = Vec::new();
    records.retain(|record| !matches!(record.content, Ok(Content::Header)));
    for Record { content, .. } in &mut records {
        let Ok(Content::Request(body)) = content else { continue };
        body["inputs"] = json!([body["inputs"].take()]);
        listed.push(task.lists(&body["inputs"]));
    }
    let (outcomes, usage, mut notices) = outcomes(exchange, &records).await?;
    let mut items = Vec::new();
    for (index, outcome) in outcomes.iter().enumerate() {
        match outcome {
            Outcome::Answer(json) => {
                let inner = json.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
                items.push(inner.filter(|_| listed[index]).unwrap_or(json));
            }
            Outcome::Failure(error) => {
                return answer_document(exchange, Err(error.clone()), wanted).await;
            }
            Outcome::Header => {}
        }
    }
    let json = format!("[{}]", items.join(","));
    let text = off_thread_if_long(json.len(), || {
        exchange.lease.grow(tasks::parsing_cost(json.as_bytes()))?;
        Ok::<_, ApiError>(sheet::document(json, wanted.format, true, &mut notices))
    })?;
    Ok(Reply::whole(text, wanted.name, usage, notices))
}
