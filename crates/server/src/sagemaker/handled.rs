//! `POST /invocations` for a model that has a Python handler, or that the fallback serves.

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use handler::{Fault, Handler, Request, Response};
use serde_json::Value;
use tasks::{Answer, ErrorKind, Usage, python_json};

use super::each::{answer_records, failures_notice, reserve};
use super::format::{self, Format};
use super::records;
use crate::config::Platform;
use crate::error::{ApiError, Kind};
use crate::exchange::Exchange;
use crate::json::off_thread_if_long;
use crate::reply::{Content, Reply};

/// These describe the connection, which is the server's.
const NOT_THE_HANDLERS: [HeaderName; 4] =
    [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::UPGRADE];

/// A script that reads bodies itself gets them as they came. For the default `input_fn`, each line
/// of JSON Lines is a request, and JSON has `--parameters` beneath its own.
pub async fn answer(exchange: &mut Exchange, handler: &Handler) -> Result<Reply, ApiError> {
    let mut body = std::mem::take(&mut exchange.body);
    let is_job = exchange.app.config.platform == Platform::BatchTransform;
    let is_json = |format| matches!(format, Format::Json | Format::JsonLines);
    let given = format::content_type(&exchange.headers).ok().map(|(format, _)| format);
    let wanted = format::wanted(&exchange.headers, exchange.dialect).ok();
    let wanted = wanted.filter(|wanted| wanted.is_none_or(|media| is_json(media.format)));
    let is_ours_to_read = given.is_some_and(is_json) && !handler.reads_body();
    let wanted = wanted.filter(|_| is_ours_to_read);
    if is_ours_to_read {
        let Exchange { headers, lease, .. } = exchange;
        (_, body) = off_thread_if_long(body.len(), || format::read(headers, body, lease))?;
    }
    let has_lines = || {
        given == Some(Format::JsonLines)
            || off_thread_if_long(body.len(), || records::holds_json_lines(&body, is_job))
    };
    if let Some(wanted) = wanted.filter(|_| has_lines()) {
        let body = if is_job { &body } else { body.trim_ascii_end() };
        let read = || reserve(&mut exchange.lease, body).map(|()| records::json_lines(body));
        let records = off_thread_if_long(body.len(), read)?;
        return answer_records(exchange, &records, wanted).await;
    }
    let body = if is_ours_to_read { with_defaults(exchange, body)? } else { body };
    let request = Request { body: body.into(), ..heading(exchange) };
    let is_one_of_several = exchange.ready.models.only().is_err();
    let refusal = |fault| match fault {
        // SageMaker then unloads an idle model.
        Fault::OutOfMemory(_) if is_one_of_several => {
            let mut error = ApiError::from(fault);
            error.kind = Kind::NoRoom;
            error
        }
        fault => fault.into(),
    };
    match handler.answer(&request).await.map_err(refusal) {
        Ok(response) => Ok(reply(response)),
        // In a job, any other status would lose the whole file.
        Err(error) if is_job && wanted.is_some() && error.kind.is_bad_input() => {
            let line = error.body(exchange.dialect).to_string();
            Ok(Reply::json(line, Usage::default(), failures_notice(1, 1)))
        }
        Err(error) => Err(error),
    }
}

/// A body that does not parse stays as it is, for Python to read or refuse.
fn with_defaults(exchange: &mut Exchange, body: Vec<u8>) -> Result<Vec<u8>, ApiError> {
    let Exchange { app, lease, .. } = exchange;
    if app.config.parameters.is_empty() {
        return Ok(body);
    }
    off_thread_if_long(body.len(), || {
        lease.grow(tasks::parsing_cost(&body) + body.len())?;
        let parsed = python_json::from_slice(&body);
        let layered = parsed.map(|parsed| tasks::with_defaults(parsed, &app.config.parameters));
        Ok(layered.map_or(body, |layered| python_json::to_string(&layered).into()))
    })
}

/// The request, less its body and the server's own key.
pub fn heading(exchange: &Exchange) -> Request {
    let has_key = exchange.app.config.api_key.is_some();
    let headers = exchange.headers.iter();
    let headers = headers.filter(|(name, _)| !has_key || *name != header::AUTHORIZATION);
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let headers = headers.map(|(name, value)| (name.to_string(), text(value))).collect();
    Request { id: text(&exchange.id), headers, ..Request::default() }
}

/// One line of a body that `heading` came with.
pub async fn answer_record(
    handler: &Handler,
    heading: &Request,
    body: Result<Value, tasks::Error>,
) -> Result<Answer, tasks::Error> {
    let mut request = Request { id: heading.id.clone(), ..Request::json(&body?, None) };
    let others =
        heading.headers.iter().filter(|(name, _)| name != "content-type" && name != "accept");
    request.headers.extend(others.cloned());
    let answer = handler.answer(&request).await.and_then(Response::into_answer);
    answer.map_err(|fault| match fault {
        Fault::Model(error) => error,
        fault => tasks::Error::new(ErrorKind::Generation, fault.to_string()),
    })
}

fn reply(response: Response) -> Reply {
    let Response { status, headers: given, body, usage, mut notices } = response;
    let mut headers = HeaderMap::new();
    for (name, value) in given {
        let header = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
        let header = header.filter(|(name, _)| !NOT_THE_HANDLERS.contains(name));
        if header.is_none_or(|(name, value)| headers.try_insert(name, value).is_err()) {
            notices.push(format!("the handler cannot set the header {name:?} to that value"));
        }
    }
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    Reply { content: Content::Handled { status, headers, body }, usage, notices }
}
