//! `POST /invocations` for a model that has a Python handler, or that the fallback serves.

use axum::http::{self, HeaderName, HeaderValue, StatusCode, header};
use handler::{Fault, Handler, Request, Response};
use tasks::{Lease, Leased, python_json};
use wire::body::{self, Body, off_thread_if_long};
use wire::sagemaker::records;
use wire::{ApiError, Content, Format, Kind, Media, Reply, format};

use super::each::{Tally, answer_lines, heading};
use crate::app::Models;
use crate::exchange::Exchange;

/// These describe the connection, which is the server's.
const NOT_THE_HANDLERS: [HeaderName; 4] =
    [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::UPGRADE];

/// A script that reads bodies itself gets them as they came. For the default `input_fn`, each line
/// of JSON Lines is a request, and JSON has `--parameters` beneath its own.
pub async fn answer(
    exchange: &Exchange,
    mut body: Body,
    handler: &Handler,
) -> Result<Reply, ApiError> {
    let is_job = exchange.is_job();
    let is_json = |format| matches!(format, Format::Json | Format::JsonLines);
    let given = format::content_type(&exchange.headers).ok();
    let given = given.filter(|&(format, _)| is_json(format) && !handler.reads_body());
    let wanted = format::wanted(&exchange.headers, exchange.dialect).ok();
    let wanted =
        wanted.filter(|wanted| given.is_some() && wanted.is_none_or(|it| is_json(it.format)));
    if let Some((format, encoding)) = given {
        body = body::decode(body, encoding)?;
        let has_lines = || {
            format == Format::JsonLines
                || off_thread_if_long(body.len(), || records::holds_json_lines(&body, is_job))
        };
        if let Some(wanted) = wanted.filter(|_| has_lines()) {
            return answer_lines(exchange, &body, records::json_lines, wanted).await;
        }
        body = with_defaults(exchange, body)?;
    }
    let Leased { value: body, lease } = body;
    let request = Request { body: body.into(), ..heading(exchange) };
    let may_be_unloaded = matches!(exchange.ready.models, Models::Many(_));
    let refusal = |fault| match fault {
        // SageMaker then unloads an idle model.
        Fault::OutOfMemory(_) if may_be_unloaded => {
            let mut error = ApiError::from(fault);
            error.kind = Kind::NoRoom;
            error
        }
        fault => fault.into(),
    };
    let answering = async { Ok(reply(handler.answer(&request).await.map_err(refusal)?, lease)) };
    if !is_job || wanted.is_none() {
        return answering.await;
    }
    let as_line =
        |error| Tally::of_failure(exchange, error).reply_as_document(exchange, Media::JSON);
    exchange.run_record(answering).await?.or_else(as_line)
}

/// A body that does not parse stays as it is, for Python to read or refuse.
fn with_defaults(exchange: &Exchange, mut body: Body) -> Result<Body, ApiError> {
    let defaults = &exchange.model.parameters;
    if defaults.is_empty() {
        return Ok(body);
    }
    off_thread_if_long(body.len(), || {
        // The body is parsed, and written once more.
        body.lease.grow(tasks::parsing_cost(&body) + body.len())?;
        if let Ok(parsed) = python_json::from_slice(&body) {
            body.value = python_json::to_string(&wire::with_defaults(parsed, defaults)).into();
        }
        Ok(body)
    })
}

fn reply(response: Response, mut lease: Lease) -> Reply {
    let Response { status, headers, body, mut summary } = response;
    lease.settle(body.len());
    let mut response = http::Response::new(lease.hold(vec![body]));
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    for (name, value) in headers {
        let header = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
        let header = header.filter(|(name, _)| !NOT_THE_HANDLERS.contains(name));
        if header
            .is_none_or(|(name, value)| response.headers_mut().try_insert(name, value).is_err())
        {
            summary
                .notices
                .push(format!("the handler cannot set the header {name:?} to that value"));
        }
    }
    Reply { content: Content::Whole(response), summary }
}
