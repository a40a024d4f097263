//! A record's line: JSON, or a row for a spreadsheet.

use std::fmt::Write;
use std::io::{self, BufRead};
use std::str::FromStr;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wire::table::cell;
use wire::table::{distinct_names, write_row};

use crate::error::{Error, Result};
use crate::input::{MAX_COLUMNS, Record, Survey};
use crate::location::{Location, extension};

const JSON_OPENING: &str = r#"{"index":"#;
const CONFIDENCE: &str = "confidence_score";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputFormat {
    Jsonl,
    Csv,
    Tsv,
}

impl FromStr for OutputFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        serde_json::from_value(name.into()).map_err(|_| "it takes one of jsonl, csv, tsv")
    }
}

impl OutputFormat {
    /// The format that the output's extension implies, if any. An extension of a format that we
    /// cannot write is refused.
    pub(crate) fn promised_by(output: &Location) -> Result<Option<Self>> {
        match extension(&output.to_string()).as_str() {
            ending @ ("gz" | "zst" | "zip" | "parquet" | "xlsx" | "xls") => Err(Error::Usage(
                format!("--output cannot be a .{ending} file; it is JSON Lines, CSV or TSV"),
            )),
            ending => Ok(ending.parse().ok()),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Style {
    pub format: OutputFormat,
    /// The input's columns, which CSV and TSV output repeat.
    pub columns: Vec<String>,
    pub confidence: bool,
}

impl Style {
    pub fn new(format: OutputFormat, survey: &Survey) -> Result<Self> {
        let columns = if format == OutputFormat::Jsonl { &[][..] } else { &survey.columns };
        if columns.len() > MAX_COLUMNS {
            let problem = format!("the input has over {MAX_COLUMNS} columns; write JSON Lines");
            return Err(Error::Usage(problem));
        }
        Ok(Self { format, columns: columns.to_vec(), confidence: survey.asks_for_confidence })
    }

    pub fn header(&self) -> String {
        if self.format == OutputFormat::Jsonl {
            return String::new();
        }
        let mut names = self.columns.clone();
        let ours = ["output"].into_iter().chain(self.confidence.then_some(CONFIDENCE));
        names.extend(ours.chain(["error", "notices"]).map(String::from));
        // A JSON key may be empty, and stays so.
        let names = names.iter().zip(distinct_names(&names));
        let names =
            names.map(|(name, distinct)| if name.is_empty() { name.clone() } else { distinct });
        // Without the byte-order mark, Excel would not read the file as UTF-8.
        format!("\u{feff}{}", self.row(names.collect()))
    }

    /// How any output in this style begins.
    pub fn opening(&self) -> String {
        if self.format == OutputFormat::Jsonl { JSON_OPENING.into() } else { self.header() }
    }

    /// `outcome` is the answer as compact JSON, or why there is none.
    pub fn line(&self, record: &Record, outcome: std::result::Result<&str, &str>) -> String {
        let outcome = outcome.map_err(|problem| format!("{}: {problem}", record.place));
        if self.format == OutputFormat::Jsonl {
            return json_line(record, outcome);
        }
        let given = |name| {
            record.fields.get(name).filter(|value| !value.is_null()).map(cell).unwrap_or_default()
        };
        let mut cells: Vec<_> = self.columns.iter().map(given).collect();
        let (output, confidence) = outcome.as_deref().map(answer_cells).unwrap_or_default();
        cells.push(output);
        cells.extend(self.confidence.then_some(confidence));
        cells.extend([outcome.err().unwrap_or_default(), record.notices.join("; ")]);
        self.row(cells)
    }

    /// The next record's line of an output. It lacks a line break if the output ends first.
    pub fn read_line(&self, output: &mut impl BufRead) -> io::Result<String> {
        let mut line = String::new();
        let mut quotes = 0;
        loop {
            let start = line.len();
            if output.read_line(&mut line)? == 0 || self.format == OutputFormat::Jsonl {
                return Ok(line);
            }
            quotes += line[start..].matches('"').count();
            if quotes.is_multiple_of(2) {
                return Ok(line);
            }
        }
    }

    /// Whether a record's line reports an error.
    pub fn is_error(&self, line: &str) -> bool {
        #[derive(Deserialize)]
        struct Keys {
            error: Option<IgnoredAny>,
        }
        if self.format == OutputFormat::Jsonl {
            return serde_json::from_str(line).is_ok_and(|Keys { error }| error.is_some());
        }
        let mut builder = csv::ReaderBuilder::new();
        let rows =
            builder.has_headers(false).delimiter(self.delimiter()).from_reader(line.as_bytes());
        // The last two cells are `error` and `notices`.
        let row = rows.into_byte_records().next().and_then(|row| row.ok());
        row.is_some_and(|row| row.iter().nth_back(1).is_some_and(|error| !error.is_empty()))
    }

    /// Whether `line` could be record `index`'s. A JSON line names its record, but a table's row
    /// does not.
    pub fn may_be_of(&self, index: u64, line: &str) -> bool {
        self.format != OutputFormat::Jsonl || line.starts_with(&format!("{JSON_OPENING}{index},"))
    }

    fn row(&self, cells: Vec<String>) -> String {
        write_row(cells, self.delimiter(), true)
    }

    fn delimiter(&self) -> u8 {
        if self.format == OutputFormat::Tsv { b'\t' } else { b',' }
    }
}

fn json_line(record: &Record, outcome: std::result::Result<&str, String>) -> String {
    let mut line = format!("{JSON_OPENING}{}", record.index);
    let mut add = |key, json: &dyn std::fmt::Display| {
        write!(line, r#","{key}":{json}"#).expect("memory takes any line");
    };
    if let Some(id) = &record.id {
        add("id", id);
    }
    match outcome {
        Ok(answer) => add("output", &answer),
        Err(message) => add("error", &json!({"message": message})),
    }
    if !record.notices.is_empty() {
        add("notices", &json!(record.notices));
    }
    line + "}\n"
}

/// The text and its confidence; or, of an answer that holds more than those, all the JSON.
///
/// It goes by the JSON, since a handler and a remote server give nothing else, and a record's row
/// must not depend on what answered it.
fn answer_cells(json: &str) -> (String, String) {
    let answer: Value = serde_json::from_str(json).unwrap_or_default();
    let [result] = objects(&answer)[..] else { return (json.into(), String::new()) };
    let confidence = result.get(CONFIDENCE);
    let is_plain = result.len() == 1 + usize::from(confidence.is_some());
    let text = result.values().next().filter(|_| is_plain).map(|only| {
        let last_message = only.as_array().and_then(|messages| messages.last()?.get("content"));
        cell(last_message.unwrap_or(only))
    });
    (text.unwrap_or_else(|| json.into()), confidence.map(cell).unwrap_or_default())
}

/// The objects of an answer, out of however many lists hold them.
fn objects(answer: &Value) -> Vec<&serde_json::Map<String, Value>> {
    match answer {
        Value::Array(items) => items.iter().flat_map(objects).collect(),
        _ => answer.as_object().into_iter().collect(),
    }
}
