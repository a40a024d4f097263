//! Joins the parts of an answer into a body, in the format that the caller wants.

use serde_json::Value;
use tasks::{Dialect, Notices};

use crate::error::{ApiError, Kind};
use crate::format::Format;
use crate::part::Part;
use crate::table::{is_formula, write_row};

/// With the format's version, 1.0.
const NPY_MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
const NPY_HEADER_BYTES: u16 = 128 - NPY_MAGIC.len() as u16 - 2;

/// What became of one line of input.
pub enum Line {
    Answer(Part),
    Failure(ApiError),
    Header,
}

impl Line {
    /// The memory that this takes, or the text that takes its place. An error's body has its
    /// message twice, and five keys.
    pub fn cost(&self) -> usize {
        match self {
            Self::Answer(part) => part.bytes() + escapes(part),
            Self::Failure(error) => 3 * error.message().len() + 128,
            Self::Header => 0,
        }
    }
}

/// How many bytes of its cells are written as two.
fn escapes(part: &Part) -> usize {
    match part {
        Part::Row { cells, .. } => {
            cells.iter().map(|it| it.matches(['"', '\r', '\n']).count()).sum()
        }
        Part::List(parts) => parts.iter().map(escapes).sum(),
        Part::Json(_) | Part::Array { .. } => 0,
    }
}

/// What joining an answer of this size takes beyond the two copies that its lease covers. Cells are
/// quoted into a buffer that may double, and so is the body.
pub fn joining_cost(bytes: usize, format: Format) -> usize {
    if format.is_json() { 0 } else { 2 * bytes }
}

/// The answer to one request, which may have a list of inputs.
pub fn document(answer: Part, format: Format, notices: &mut Notices) -> Result<Vec<u8>, ApiError> {
    let bytes = answer.bytes();
    let text = match format {
        Format::Npy => return npy(answer),
        Format::Json => answer.into_json(),
        Format::JsonLines | Format::HeadedJsonLines => {
            join(answer.into_items().into_iter().map(|item| item.into_json() + "\n"), bytes)
        }
        Format::Text => Vec::from_iter(rows(answer).into_iter().flat_map(|row| row.1)).join("\n"),
        Format::Csv => {
            let rows = rows(answer);
            let header = rows.first().map(|row| row.0.iter().map(|&name| name.into()).collect());
            let rows = header.into_iter().chain(rows.into_iter().map(|row| row.1));
            rows.map(|row| csv_row(row, true, notices)).collect()
        }
    };
    Ok(text.into())
}

/// Exactly one line of text for each of these. Several results of one record stand side by side,
/// and in CSV an error is in a column after them.
pub fn lines(
    mut lines: Vec<Line>,
    format: Format,
    dialect: Dialect,
    notices: &mut Notices,
) -> Result<Vec<Vec<u8>>, ApiError> {
    if format == Format::Npy {
        return match (lines.pop(), lines.is_empty()) {
            (Some(Line::Answer(answer)), true) => Ok(vec![npy(answer)?]),
            _ => Err(not_one_array()),
        };
    }
    let names = lines.iter().find_map(|line| match line {
        Line::Answer(answer) => Some(column_names(answer)).filter(|names| !names.is_empty()),
        _ => None,
    });
    let names: Vec<String> =
        names.unwrap_or(vec!["output"]).into_iter().map(String::from).collect();
    let cells = |answer| rows(answer).into_iter().flat_map(|row| row.1).map(|cell| one_line(&cell));
    let any_failed = lines.iter().any(|line| matches!(line, Line::Failure(_)));
    let row = |line| {
        let (mut row, last): (Vec<_>, _) = match line {
            Line::Answer(answer) => (cells(answer).collect(), String::new()),
            Line::Failure(error) => (vec![String::new(); names.len()], error_cell(&error)),
            Line::Header => (names.clone(), "error".to_owned()),
        };
        row.extend(any_failed.then_some(last));
        row
    };
    let text = |line| match (line, format) {
        (Line::Answer(answer), Format::Text) => Vec::from_iter(cells(answer)).join("\t"),
        (Line::Failure(error), Format::Text) => error_cell(&error),
        (Line::Header, Format::Text) => names[0].clone(),
        (Line::Answer(answer), _) => answer.into_json(),
        (Line::Failure(error), _) => error.body(dialect).to_string(),
        (Line::Header, _) => Value::from(&names[..]).to_string(),
    };
    let write = |line| match format {
        Format::Csv => csv_row(row(line), false, notices).into(),
        _ => [&text(line), "\n"].concat().into(),
    };
    Ok(lines.into_iter().map(write).collect())
}

fn join(texts: impl Iterator<Item = String>, bytes: usize) -> String {
    let mut joined = String::with_capacity(bytes);
    joined.extend(texts);
    joined
}

fn column_names(part: &Part) -> Vec<&'static str> {
    match part {
        Part::Row { names, .. } => names.clone(),
        Part::List(parts) => parts.iter().flat_map(column_names).collect(),
        Part::Json(_) | Part::Array { .. } => Vec::new(),
    }
}

/// Each result's names and cells. Bare numbers, such as features, make one cell.
fn rows(part: Part) -> Vec<(Vec<&'static str>, Vec<String>)> {
    match part {
        Part::Row { names, cells } => vec![(names, cells)],
        Part::List(parts) if !matches!(parts.first(), Some(Part::Json(_))) => {
            parts.into_iter().flat_map(rows).collect()
        }
        bare => vec![(vec!["output"], vec![bare.into_json()])],
    }
}

/// Hidden states as the toolkit writes them: one array, or a list of arrays of one shape.
fn npy(answer: Part) -> Result<Vec<u8>, ApiError> {
    let mut body = Vec::with_capacity(128 + answer.bytes());
    let count = if let Part::List(items) = &answer { Some(items.len()) } else { None };
    let items = answer.into_items();
    let inner = if let Some(Part::Array { shape, .. }) = items.first() {
        shape.clone()
    } else {
        Vec::new()
    };
    let sizes: String = count.iter().chain(&inner).map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({sizes})}}");
    let header = format!("{header:0$}\n", usize::from(NPY_HEADER_BYTES) - 1);
    body.extend([NPY_MAGIC, &NPY_HEADER_BYTES.to_le_bytes(), header.as_bytes()].concat());
    for item in items {
        match item {
            Part::Array { shape, bytes } if shape == inner => body.extend(bytes),
            _ => return Err(not_one_array()),
        }
    }
    Ok(body)
}

fn not_one_array() -> ApiError {
    ApiError::new(Kind::NotAcceptable, "the answer is not one array of numbers")
        .fix("Send one input, or inputs of one length, or ask for application/json.")
}

fn error_cell(error: &ApiError) -> String {
    one_line(&format!("error: {}", error.message()))
}

fn one_line(text: &str) -> String {
    text.replace('\r', "\\r").replace('\n', "\\n")
}

fn csv_row(row: Vec<String>, crlf: bool, notices: &mut Notices) -> String {
    if row.iter().any(|cell| is_formula(cell)) {
        notices.push("an apostrophe was put before text that a spreadsheet would run");
    }
    write_row(row, b',', crlf)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(format: Format, notices: &mut Notices) -> String {
        let answer = |text| Line::Answer(format.record().text("generated_text", text).end());
        let failure = Line::Failure(ApiError::invalid("bad\nline").at_line(3));
        let all = vec![Line::Header, answer("a,\nb"), failure, answer("=1+1")];
        String::from_utf8(lines(all, format, Dialect::Toolkit, notices).unwrap().concat()).unwrap()
    }

    #[test]
    fn every_format_has_one_line_for_each_record() {
        for format in [Format::Json, Format::JsonLines, Format::Csv, Format::Text] {
            let text = written(format, &mut Notices::default());
            assert_eq!(text.lines().count(), 4, "{text}");
        }
    }

    #[test]
    fn a_header_in_json_lines_lists_the_keys() {
        let text = written(Format::HeadedJsonLines, &mut Notices::default());
        assert!(text.starts_with("[\"generated_text\"]\n{\"generated_text\":\"a,"), "{text}");
    }

    #[test]
    fn a_cell_stays_text_in_a_spreadsheet() {
        let mut notices = Notices::default();
        let expected = "generated_text,error\n\"a,\\nb\",\n,error: line 3: bad\\nline\n'=1+1,\n";
        assert_eq!(written(Format::Csv, &mut notices), expected);
        assert_eq!(notices.len(), 1);
    }
}
