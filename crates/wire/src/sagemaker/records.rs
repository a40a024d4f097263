//! Bodies that hold a record on each line.

use crate::layering::with_defaults;
use crate::sheet::Line;
use crate::text::Unreadable;
use serde_json::{Map, Value, json};
use tasks::{Lease, python_json};

use crate::error::{ApiError, Kind};

/// What a record and its line of the answer take, with a short reason for refusing it.
const RECORD_BYTES: usize = size_of::<Record>() + size_of::<Line>() + 96;
/// More records than the service has in progress for one request at its usual limits.
pub const WINDOW: usize = 256;

/// One line of input, or one row of a table.
#[derive(Debug)]
pub struct Record<'a> {
    /// The line that it starts on, from 1.
    pub line: usize,
    pub content: Result<Content<'a>, ApiError>,
}

#[derive(Debug, PartialEq)]
pub enum Content<'a> {
    Json(&'a [u8]),
    Text(std::borrow::Cow<'a, str>),
    /// A table's row that is more than a text: it has several parts, or `parameters`.
    Request(Box<Value>),
    /// A table's row of column names.
    Header,
}

impl Record<'_> {
    /// About the length of its text.
    pub fn bytes(&self) -> usize {
        match &self.content {
            Ok(Content::Json(line)) => line.len(),
            Ok(Content::Text(text)) => text.len(),
            Ok(Content::Request(body)) => tasks::cost::value(body),
            Ok(Content::Header) | Err(_) => 0,
        }
    }
}

/// A last line break ends the last line, and starts no other.
pub fn lines(body: &[u8]) -> impl Iterator<Item = &[u8]> + Send {
    let end = if body.contains(&b'\n') { b'\n' } else { b'\r' };
    body.split_inclusive(move |&byte| byte == end).map(|line| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        line.strip_suffix(b"\r").unwrap_or(line)
    })
}

/// Takes the memory for a body's records, and for those that are parsed at one time.
pub fn reserve(lease: &mut Lease, body: &[u8]) -> Result<(), ApiError> {
    let (mut count, mut total, mut most) = (0, 0, 0);
    for cost in lines(body).map(tasks::parsing_cost) {
        (count, total, most) = (count + 1, total + cost, most.max(cost));
    }
    Ok(lease.grow(count * RECORD_BYTES + total.min(most * WINDOW))?)
}

/// Each line as the body of a request.
pub fn json_lines(body: &[u8]) -> Vec<Record<'_>> {
    each_line(body, |line| Ok(Content::Json(line)))
}

/// Each line as an input.
pub fn text_lines(body: &[u8]) -> Vec<Record<'_>> {
    each_line(body, |line| Ok(Content::Text(utf8(line)?.into())))
}

fn each_line<'a>(
    body: &'a [u8],
    read: impl Fn(&'a [u8]) -> Result<Content<'a>, ApiError>,
) -> Vec<Record<'a>> {
    let record = |(line, text): (_, &'a [u8])| Record {
        line,
        content: if text.trim_ascii().is_empty() { Err(blank()) } else { read(text) },
    };
    (1..).zip(lines(body)).map(record).collect()
}

/// Whether a body that is no JSON document is several. Batch transform sends those as JSON,
/// and in a `job` they are taken for lines even if none of them is whole.
pub fn holds_json_lines(body: &[u8], job: bool) -> bool {
    // In a document with a mistake in it, a line with a whole object would be indented.
    let is_object = |line: &[u8]| line.starts_with(b"{") && python_json::is_valid(line);
    lines(body).nth(1).is_some()
        && !python_json::is_valid(body)
        && (job || lines(body).any(is_object))
}

/// The request that a record stands for, if any.
pub fn body(
    content: &Content,
    parameters: &Map<String, Value>,
) -> Option<Result<Value, tasks::Error>> {
    Some(match content {
        Content::Json(line) => match python_json::from_slice(line) {
            Ok(Value::String(text)) => Ok(plain_body(text, parameters)),
            Ok(body) => Ok(with_defaults(body, parameters)),
            Err(error) => {
                let problem = format!("not JSON: {error}").replace("line 1 column", "column");
                Err(tasks::Error::invalid(problem))
            }
        },
        Content::Text(text) => Ok(plain_body(text.as_ref(), parameters)),
        Content::Request(body) => Ok(with_defaults(Value::clone(body), parameters)),
        Content::Header => return None,
    })
}

/// The request for inputs that came without parameters.
pub fn plain_body(inputs: impl Into<Value>, parameters: &Map<String, Value>) -> Value {
    let mut body = json!({"parameters": parameters});
    body["inputs"] = inputs.into();
    body
}

pub fn utf8(bytes: &[u8]) -> Result<&str, ApiError> {
    crate::text::utf8(bytes).map_err(unreadable)
}

pub fn unreadable(problem: Unreadable) -> ApiError {
    let charset = "Name its encoding in the content type, as in `; charset=windows-1252`.";
    let kind = if let Unreadable::Cells { .. } = problem { Kind::Invalid } else { Kind::Malformed };
    ApiError::new(kind, problem.to_string()).fix(problem.fix().unwrap_or(charset))
}

pub fn blank() -> ApiError {
    ApiError::invalid("the line is empty")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_line_break_gives_the_same_lines() {
        for body in ["a\n\nb", "a\n\nb\n", "a\r\n\r\nb\r\n", "a\r\rb\r"] {
            assert_eq!(lines(body.as_bytes()).collect::<Vec<_>>(), [&b"a"[..], b"", b"b"]);
        }
    }

    #[test]
    fn a_broken_document_is_not_taken_for_lines() {
        assert!(holds_json_lines(b"{\"inputs\": \n{\"inputs\": \"b\"}\n", false));
        assert!(!holds_json_lines(b"{\"inputs\": \"a\"}\n\n", false));
        assert!(!holds_json_lines(b"{\"inputs\": [\n  {\"role\": \"user\"}\n", false));
    }
}
