//! JSON Lines, and JSON whose values span lines.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tasks::python_json;
use wire::table::ID;
use wire::text::{Line, MAX_RECORD_BYTES, Unreadable, utf8};

use super::record::{Row, explain};

/// What a record may take once parsed. A list of small numbers grows nearly a hundredfold.
const MAX_PARSED_BYTES: usize = 3 * MAX_RECORD_BYTES;

/// The first two bytes that are not white space.
fn opening(sample: &[Line]) -> Vec<u8> {
    let bytes = sample.iter().flat_map(|line| &line.bytes);
    bytes.copied().filter(|byte| !byte.is_ascii_whitespace()).take(2).collect()
}

pub fn starts(sample: &[Line]) -> bool {
    matches!(opening(sample)[..], [b'{', b'"'] | [b'[', b'{' | b'"' | b']'])
}

fn is_value(line: &Line) -> bool {
    matches!(line.bytes.first(), Some(b'{' | b'[' | b'"')) && python_json::is_valid(&line.bytes)
}

pub fn mostly_values(sample: &[Line]) -> bool {
    2 * sample.iter().filter(|line| is_value(line)).count() > sample.len()
}

/// Whether this is an array or indented objects, and not JSON Lines with a bad first line.
pub fn spans_lines(sample: &[Line]) -> bool {
    let first = sample[0].bytes.trim_ascii();
    let is_indented = sample.get(1).is_some_and(|next| next.bytes[0].is_ascii_whitespace());
    if first.starts_with(b"[") {
        // An array would have a comma between two values.
        !sample.windows(2).any(|pair| pair.iter().all(is_value))
    } else {
        first == b"{" && is_indented
    }
}

pub fn row(line: usize, text: Result<&str, Unreadable>) -> Row {
    text.map_err(explain)
        .and_then(|text| parse(line, text))
        .unwrap_or_else(|problem| Row::bad(line, problem))
}

fn parse(line: usize, text: &str) -> Result<Row, String> {
    let weight = tasks::parsing_cost(text.as_bytes());
    if weight > MAX_PARSED_BYTES {
        return Err(format!(
            "the record needs {weight} bytes of memory, but may have {MAX_PARSED_BYTES}. \
             Give it fewer values."
        ));
    }
    let not_json = |error| format!("not JSON: {error}").replace("line 1 column", "column");
    match python_json::from_slice(text.as_bytes()).map_err(not_json)? {
        Value::String(text) => Ok(Row::text(line, text)),
        Value::Object(fields) => {
            Ok(Row { exact: exact(&fields, text), ..Row::new(line, fields, weight) })
        }
        _ => Err(r#"a record must be a string, or an object such as {"inputs": "TEXT"}"#.into()),
    }
}

/// The digits of a fractional id, and of each whole number of over 64 bits. As floats, those could
/// come out as other numbers.
fn exact(fields: &Map<String, Value>, text: &str) -> Map<String, Value> {
    let is_at_risk = |name: &str| {
        let float = fields.get(name).filter(|it| it.is_f64() && python_json::is_finite(it));
        float.and_then(Value::as_f64).is_some_and(|it| name == ID || it.abs() >= i64::MAX as f64)
    };
    if !fields.keys().any(|name| is_at_risk(name)) {
        return Map::new();
    }
    let raw: HashMap<String, Box<RawValue>> =
        python_json::from_slice(text.as_bytes()).unwrap_or_default();
    let at_risk = raw.into_iter().filter(|(name, _)| is_at_risk(name));
    at_risk.map(|(name, digits)| (name, digits.get().into())).collect()
}

/// Cuts an array into its items, or a run of values into those, without parsing them. So the file
/// may be of any size, and a mistake inside one item spoils only that.
pub struct Values {
    text: Box<dyn BufRead>,
    line: usize,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Start,
    InArray,
    AfterArray,
    Bare,
}

impl Values {
    pub fn new(text: Box<dyn BufRead>) -> Self {
        Self { text, line: 1, state: State::Start }
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.text.fill_buf()?.first().copied())
    }

    fn take(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.text.read_exact(&mut byte)?;
        let ends_line = byte == *b"\n" || byte == *b"\r" && self.peek()? != Some(b'\n');
        self.line += usize::from(ends_line);
        Ok(byte[0])
    }

    fn broken(&self, problem: &str) -> io::Error {
        io::Error::other(format!("line {}: {problem}", self.line))
    }

    fn read(&mut self) -> io::Result<Option<Row>> {
        loop {
            self.state = match (self.state, self.peek()?) {
                (State::InArray, None) => return Err(self.broken("the JSON array is not closed")),
                (_, None) => return Ok(None),
                (state, Some(b' ' | b'\t' | b'\r' | b'\n' | b',')) => state,
                (State::Start, Some(b'[')) => State::InArray,
                (State::InArray, Some(b']')) => State::AfterArray,
                (State::AfterArray, _) => return Err(self.broken("more follows the JSON array")),
                (_, Some(b']' | b'}')) => return Err(self.broken("this bracket closes nothing")),
                (state, _) => {
                    self.state = if state == State::Start { State::Bare } else { state };
                    return self.value().map(Some);
                }
            };
            self.take()?;
        }
    }

    /// Passes white space and commas, and then `byte` if it comes next. Says whether it did.
    pub fn pass(&mut self, byte: u8) -> io::Result<bool> {
        let is_next = !self.is_at_end()? && self.peek()? == Some(byte);
        if is_next {
            self.take()?;
        }
        Ok(is_next)
    }

    /// Passes white space and commas.
    pub fn is_at_end(&mut self) -> io::Result<bool> {
        while self.peek()?.is_some_and(|byte| byte == b',' || byte.is_ascii_whitespace()) {
            self.take()?;
        }
        Ok(self.peek()?.is_none())
    }

    /// An object's next key or value, which ends before `stop`. `None` if the object ends first.
    pub fn member(&mut self, stop: u8) -> io::Result<Option<Vec<u8>>> {
        self.is_at_end()?;
        Ok(Some(self.bytes(stop)?).filter(|bytes| !bytes.is_empty()))
    }

    fn value(&mut self) -> io::Result<Row> {
        let line = self.line;
        Ok(row(line, within_limit(&self.bytes(b',')?).and_then(utf8)))
    }

    /// The next value's text, of which no more is kept than shows that it is over the limit.
    fn bytes(&mut self, stop: u8) -> io::Result<Vec<u8>> {
        let line = self.line;
        let mut bytes = Vec::new();
        let mut depth = 0usize;
        let mut quoted = false;
        let mut escaped = false;
        loop {
            let within = depth > 0 || quoted;
            match self.peek()? {
                None if within => {
                    self.line = line;
                    return Err(self.broken("a JSON value starts here and is never closed"));
                }
                None | Some(b',' | b']' | b'}' | b'\r' | b'\n') if !within => break,
                Some(byte) if byte == stop && !within => break,
                _ => {}
            }
            let byte = self.take()?;
            match byte {
                _ if escaped => escaped = false,
                b'\\' if quoted => escaped = true,
                b'"' => quoted = !quoted,
                b'[' | b'{' if !quoted => depth += 1,
                b']' | b'}' if !quoted => depth -= 1,
                _ => {}
            }
            if bytes.len() <= MAX_RECORD_BYTES {
                bytes.push(byte);
            }
        }
        Ok(bytes)
    }
}

pub fn within_limit(bytes: &[u8]) -> Result<&[u8], Unreadable> {
    if bytes.len() > MAX_RECORD_BYTES { Err(Unreadable::TooLarge) } else { Ok(bytes) }
}

impl Iterator for Values {
    type Item = io::Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
