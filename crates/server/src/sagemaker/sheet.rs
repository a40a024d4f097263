//! Writes answers, which start as JSON, in the format that the caller wants.

use serde_json::{Map, Value};
use tasks::{Dialect, Notices, cell, result_text, results};
use wire::table::{is_formula, write_row};

use super::format::Format;
use crate::error::ApiError;

/// What became of one line of input.
pub enum Outcome {
    /// As JSON.
    Answer(String),
    Failure(ApiError),
    Header,
}

impl Outcome {
    /// The memory that this takes, with the line that it will become.
    pub fn cost(&self) -> usize {
        match self {
            Self::Answer(json) => 2 * json.len(),
            Self::Failure(error) => 3 * error.message().len() + 128,
            Self::Header => 0,
        }
    }
}

/// The answer to one request, which may have a list of inputs.
pub fn document(json: String, format: Format, listed: bool, notices: &mut Notices) -> String {
    if format == Format::Json || (format == Format::JsonLines && !listed) {
        return if format == Format::Json { json } else { json + "\n" };
    }
    let answer = if format == Format::JsonLines { parse(&json) } else { tabulate(&json) };
    let results = results(&answer);
    match format {
        Format::Csv => {
            let names = results.first().into_iter().flat_map(|first| first.keys().cloned());
            let rows = results.iter().map(|result| result.values().map(cell).collect());
            let rows = [names.collect()].into_iter().chain(rows);
            csv(rows.filter(|row: &Vec<_>| !row.is_empty()), true, notices)
        }
        Format::Text => results.into_iter().map(result_text).collect::<Vec<_>>().join("\n"),
        _ => match &answer {
            Value::Array(items) => items.iter().map(|item| format!("{item}\n")).collect(),
            _ => json + "\n",
        },
    }
}

/// Exactly one line for each outcome.
pub fn lines(
    outcomes: &[Outcome],
    format: Format,
    dialect: Dialect,
    notices: &mut Notices,
) -> String {
    let names = column_names(outcomes);
    if format == Format::Csv {
        return csv(csv_rows(outcomes, names), false, notices);
    }
    let line = |outcome: &Outcome| match (outcome, format) {
        (Outcome::Answer(json), Format::Text) => one_line(
            &results(&tabulate(json)).into_iter().map(result_text).collect::<Vec<_>>().join("\t"),
        ),
        (Outcome::Failure(error), Format::Text) => error_cell(error),
        (Outcome::Header, Format::Text) => names[0].clone(),
        (Outcome::Answer(json), _) => json.clone(),
        (Outcome::Failure(error), _) => error.body(dialect).to_string(),
        (Outcome::Header, _) => Value::from(&names[..]).to_string(),
    };
    outcomes.iter().map(|outcome| line(outcome) + "\n").collect()
}

/// Several results of one record stand side by side, and an error in a column after them.
fn csv_rows(outcomes: &[Outcome], names: Vec<String>) -> impl Iterator<Item = Vec<String>> {
    let any_failed = outcomes.iter().any(|outcome| matches!(outcome, Outcome::Failure(_)));
    outcomes.iter().map(move |outcome| {
        let (mut row, last) = match outcome {
            Outcome::Answer(json) => {
                let answer = tabulate(json);
                let cells = results(&answer).into_iter().flat_map(Map::values);
                (cells.map(|value| one_line(&cell(value))).collect(), String::new())
            }
            Outcome::Failure(error) => (vec![String::new(); names.len()], error_cell(error)),
            Outcome::Header => (names.clone(), "error".to_owned()),
        };
        row.extend(any_failed.then_some(last));
        row
    })
}

fn column_names(outcomes: &[Outcome]) -> Vec<String> {
    let names = outcomes.iter().find_map(|outcome| {
        let Outcome::Answer(json) = outcome else { return None };
        let answer = tabulate(json);
        let names: Vec<_> = results(&answer).into_iter().flat_map(Map::keys).cloned().collect();
        (!names.is_empty()).then_some(names)
    });
    names.unwrap_or_else(|| vec!["output".to_owned()])
}

/// A chat that is echoed can be nested too deeply to read back, and is then shown as JSON.
fn parse(json: &str) -> Value {
    tasks::python_json::from_slice(json.as_bytes())
        .unwrap_or_else(|_| serde_json::json!({"output": json}))
}

/// Bare numbers, such as features, make one cell.
fn tabulate(json: &str) -> Value {
    let answer = parse(json);
    let is_bare = results(&answer).is_empty() && json.contains(|it: char| it.is_ascii_digit());
    if is_bare { serde_json::json!({"output": json}) } else { answer }
}

fn error_cell(error: &ApiError) -> String {
    one_line(&format!("error: {}", error.message()))
}

fn one_line(text: &str) -> String {
    text.replace('\r', "\\r").replace('\n', "\\n")
}

fn csv(rows: impl Iterator<Item = Vec<String>>, crlf: bool, notices: &mut Notices) -> String {
    let write = |row: Vec<String>| {
        if row.iter().any(|cell| is_formula(cell)) {
            notices.push("an apostrophe was put before text that a spreadsheet would run");
        }
        write_row(row, b',', crlf)
    };
    rows.map(write).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcomes() -> [Outcome; 4] {
        let answer = |text: &str| Outcome::Answer(format!(r#"[{{"generated_text":"{text}"}}]"#));
        let failure = Outcome::Failure(ApiError::invalid("bad\nline").at_line(3));
        [Outcome::Header, answer(r"a,\nb"), failure, answer("=1+1")]
    }

    #[test]
    fn every_format_has_one_line_for_each_outcome() {
        for format in [Format::Json, Format::JsonLines, Format::Csv, Format::Text] {
            let text = lines(&outcomes(), format, Dialect::Toolkit, &mut Notices::default());
            assert_eq!(text.lines().count(), 4, "{text}");
        }
    }

    #[test]
    fn a_cell_stays_text_in_a_spreadsheet() {
        let mut notices = Notices::default();
        let expected = "generated_text,error\n\"a,\\nb\",\n,error: line 3: bad\\nline\n'=1+1,\n";
        assert_eq!(lines(&outcomes(), Format::Csv, Dialect::Toolkit, &mut notices), expected);
        assert_eq!(notices.len(), 1);
    }
}
