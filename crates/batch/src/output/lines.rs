//! A record's line: JSON, or a row of a table.

use std::fmt::Write;
use std::io::{self, BufRead};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tasks::python_json;
use wire::openai::batch as openai;
use wire::table::{Edition, INPUTS, cell, distinct_names, write_row};

use super::format::OutputFormat;
use crate::answer::Answer;
use crate::error::{Error, Result};
use crate::gist::{self, CHOICES, CONFIDENCE};
use crate::input::{MAX_COLUMNS, Record, Survey};

const JSON_OPENING: &str = r#"{"index":"#;
/// The plain columns that every table has.
const PLAIN: [&str; 5] = ["label", "score", "finish_reason", "input_tokens", "generated_tokens"];

/// An answer, or why there is none.
pub type Outcome<'a> = std::result::Result<&'a Answer, &'a str>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Style {
    pub format: OutputFormat,
    /// The input's columns, which a table repeats.
    pub columns: Vec<String>,
    pub confidence: bool,
    /// A table's last columns, which the first edition has none of.
    #[serde(default)]
    pub plain: Vec<String>,
    /// And after those, the properties of the answers' schemas.
    #[serde(default)]
    pub properties: Vec<String>,
}

impl Style {
    pub fn new(format: OutputFormat, survey: &Survey, edition: Edition) -> Result<Self> {
        let (columns, plain, properties) = Default::default();
        let mut style =
            Self { format, columns, confidence: survey.asks_for_confidence, plain, properties };
        if format.has_columns() {
            style.columns.clone_from(&survey.columns);
        }
        if format.has_columns() && edition != Edition::First {
            style.properties.clone_from(&survey.properties);
            let plain =
                PLAIN.into_iter().chain(survey.has_choices.then_some(CHOICES)).map(String::from);
            // A schema's own `label` or `score` is what the user means by that column.
            style.plain = plain.filter(|name| !survey.properties.contains(name)).collect();
        }
        if style.columns.len().max(style.properties.len()) > MAX_COLUMNS {
            let problem = format!("the input or its schemas have over {MAX_COLUMNS} columns");
            return Err(Error::Usage(format!("{problem}; write JSON Lines")));
        }
        Ok(style)
    }

    /// A table's columns, before they are made distinct.
    pub fn names(&self) -> Vec<String> {
        let ours = ["output"].into_iter().chain(self.confidence.then_some(CONFIDENCE));
        let ours = ours.chain(["error", "notices"]).map(String::from);
        self.columns
            .iter()
            .cloned()
            .chain(ours)
            .chain(self.plain.clone())
            .chain(self.properties.clone())
            .collect()
    }

    pub fn header(&self) -> String {
        if !self.format.is_sheet() {
            return String::new();
        }
        let names = self.names();
        // A JSON key may be empty, and stays so.
        let names = names.iter().zip(distinct_names(&names));
        let names =
            names.map(|(name, distinct)| if name.is_empty() { name.clone() } else { distinct });
        // Without the byte-order mark, Excel would not read the file as UTF-8.
        format!("\u{feff}{}", self.row(names.collect()))
    }

    /// How any output in this style begins.
    pub fn opening(&self) -> String {
        match self.format {
            OutputFormat::Csv | OutputFormat::Tsv => self.header(),
            OutputFormat::OpenAi => openai::OPENING.into(),
            OutputFormat::Jsonl | OutputFormat::Parquet | OutputFormat::Npy => JSON_OPENING.into(),
        }
    }

    /// Why this answer cannot be written, if it cannot.
    pub fn refusal(&self, answer: &Answer) -> Option<&'static str> {
        (self.format == OutputFormat::Npy && gist::vector(&answer.value()).is_none())
            .then_some("its answer is not one vector, which is all that a row of .npy can hold")
    }

    pub fn line(&self, record: &Record, outcome: Outcome) -> String {
        let outcome = outcome.map_err(|problem| format!("{}: {problem}", record.place));
        let json = outcome.clone().map(|answer| answer.json.as_str());
        match self.format {
            OutputFormat::Jsonl | OutputFormat::Npy => json_line(record, json),
            OutputFormat::Csv | OutputFormat::Tsv => {
                let text =
                    |value: &Value| if value.is_null() { String::new() } else { cell(value) };
                self.row(self.cells(record, outcome).iter().map(text).collect())
            }
            OutputFormat::Parquet => {
                let error = json!(json.err());
                let row = python_json::to_string(&self.cells(record, outcome));
                format!("{JSON_OPENING}{},\"error\":{error},\"row\":{row}}}\n", record.index)
            }
            OutputFormat::OpenAi => {
                let id = record.id.as_ref().and_then(|id| serde_json::from_str(id).ok());
                let mut line = openai::line(record.index, id.unwrap_or_default(), json);
                // The answer itself says that it was cut.
                let notices =
                    Vec::from_iter(record.notices.iter().filter(|it| *it != tasks::UNFINISHED));
                if !notices.is_empty() {
                    line["notices"] = json!(notices);
                }
                format!("{line}\n")
            }
        }
    }

    fn cells(&self, record: &Record, outcome: std::result::Result<&Answer, String>) -> Vec<Value> {
        let answer = outcome.as_ref().ok().copied();
        let value = answer.map(Answer::value).unwrap_or_default();
        let only = gist::only(&value);
        let given = |name| record.fields.get(name).cloned().unwrap_or_default();
        let mut cells: Vec<_> = self.columns.iter().map(given).collect();
        cells.push(match only {
            Some(only) => only.clone(),
            None if self.format.is_sheet() => answer.map(|it| it.json.as_str()).into(),
            None => value.clone(),
        });
        cells.extend(self.confidence.then(|| gist::field(&value, CONFIDENCE).cloned().into()));
        let notices = Some(record.notices.join("; ")).filter(|it| !it.is_empty());
        cells.extend([outcome.err().into(), notices.into()]);

        // The labels of several inputs look like those of one.
        let is_one = !record.fields.get(INPUTS).is_some_and(|it| it[1].is_string());
        let best = gist::labels(&value).into_iter().next().filter(|_| is_one);
        let counted = answer.filter(|answer| answer.input_tokens > 0);
        cells.extend(self.plain.iter().map(|name| match name.as_str() {
            "label" => best.map(|best| best.0.clone()).into(),
            "score" => best.map(|best| best.1).or(only.and_then(Value::as_f64)).into(),
            "finish_reason" => answer.and_then(|_| finish_reason(record)).into(),
            "input_tokens" => counted.map(|it| it.input_tokens).into(),
            "generated_tokens" => counted.map(|it| it.generated_tokens).into(),
            name => gist::field(&value, name).cloned().into(),
        }));
        let text = only.and_then(Value::as_str).filter(|_| !self.properties.is_empty());
        let object: Value =
            text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        cells.extend(self.properties.iter().map(|name| object[name].clone()));
        cells
    }

    /// The next record's line of an output. It lacks a line break if the output ends first.
    pub fn read_line(&self, output: &mut impl BufRead) -> io::Result<String> {
        let mut line = String::new();
        let mut quotes = 0;
        loop {
            let start = line.len();
            if output.read_line(&mut line)? == 0 || !self.format.is_sheet() {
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
        if !self.format.is_sheet() {
            return python_json::from_slice(line.as_bytes())
                .is_ok_and(|Keys { error }| error.is_some());
        }
        let mut builder = csv::ReaderBuilder::new();
        let rows =
            builder.has_headers(false).delimiter(self.delimiter()).from_reader(line.as_bytes());
        let column = self.columns.len() + 1 + usize::from(self.confidence);
        let row = rows.into_byte_records().next().and_then(|row| row.ok());
        row.is_some_and(|row| row.get(column).is_some_and(|error| !error.is_empty()))
    }

    /// Whether `line` could be record `index`'s. A JSON line names its record, but a sheet's row
    /// does not.
    pub fn may_be_of(&self, index: u64, line: &str) -> bool {
        let rest = || line.strip_prefix(&format!("{}{index}", self.opening()));
        self.format.is_sheet() || rest().is_some_and(|rest| rest.starts_with([',', '"']))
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

/// In OpenAI's words, where it is known.
fn finish_reason(record: &Record) -> Option<&'static str> {
    let is_cut = record.notices.iter().any(|notice| notice.starts_with(tasks::UNFINISHED));
    record.reports_cuts.then_some(if is_cut { "length" } else { "stop" })
}
