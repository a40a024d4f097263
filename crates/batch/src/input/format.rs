//! Tells how a file is laid out, from its name and its first lines.

use std::io::Cursor;
use std::str::FromStr;

use encoding_rs::Encoding;

use super::file::InputFile;
use super::header::{self, Header};
use super::text::{self, Line, Lines};
use super::{Prompt, Reading, json};
use crate::error::{Error, Result};
use crate::location::extension;

const SAMPLE_BYTES: usize = 256 << 10;
const SAMPLE_LINES: usize = 64;

/// Files that people try, by their first bytes, with what to do instead.
const FOREIGN: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a ZIP archive or a workbook; unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an old Excel workbook; save the sheet as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard; unpack it, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz; unpack it, or use gzip"),
    (b"BZh91AY&SY", "compressed with bzip2; unpack it, or use gzip"),
    (b"\x1f\x8b", "compressed twice; unpack it once"),
    (b"ARROW1", "an Arrow file; save it as Parquet"),
    (b"\xff\xff\xff\xff", "an Arrow stream; save it as Parquet"),
    (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
    (b"%PDF", "a PDF; extract its text first"),
];
const PARQUET: &[u8] = b"PAR1";
const TAR_MARK_AT: usize = 257;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Table,
    Lines,
    Parquet,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        match name {
            "json" | "jsonl" | "ndjson" | "jsonlines" => Ok(Self::Json),
            "csv" | "tsv" | "tab" => Ok(Self::Table),
            "lines" => Ok(Self::Lines),
            "parquet" | "pq" => Ok(Self::Parquet),
            _ => Err("it takes one of jsonl, json, csv, tsv, lines, parquet"),
        }
    }
}

fn inner_extension(name: &str) -> String {
    extension(name.to_lowercase().trim_end_matches(".gz"))
}

pub fn is_data(name: &str) -> bool {
    let extension = inner_extension(name);
    ["", "txt"].contains(&extension.as_str()) || extension.parse::<Format>().is_ok()
}

pub enum Layout {
    Parquet,
    Text(&'static Encoding, TextLayout),
}

pub enum TextLayout {
    Lines,
    JsonLines,
    /// An array, or values that span lines.
    JsonValues,
    Table(Header),
}

impl Layout {
    pub fn of(file: &InputFile, reading: &Reading) -> Result<Self> {
        let start = text::head(text::unpacked(file)?, 2 * TAR_MARK_AT)?;
        let is_tar = start.get(TAR_MARK_AT..).is_some_and(|rest| rest.starts_with(b"ustar"));
        let foreign = FOREIGN.iter().find(|(mark, _)| start.starts_with(mark)).map(|kind| kind.1);
        if let Some(kind) = foreign.or(is_tar.then_some("a tar archive; unpack it")) {
            return Err(Error::Failed(format!("this is {kind}")));
        }
        let named = reading.format.or(inner_extension(&file.name).parse().ok());
        if named == Some(Format::Parquet) || start.starts_with(PARQUET) && start.contains(&0) {
            return Ok(Self::Parquet);
        }

        let encoding = text::detect(file, reading.encoding)?;
        let sample = sample(text::decoded(file, encoding)?, reading.header_line.unwrap_or(0))?;
        let layout = match named.unwrap_or_else(|| sniff(&sample, reading)) {
            // Nothing but white space so far, which any reader of lines skips.
            Format::Json if sample.is_empty() => TextLayout::JsonLines,
            _ if sample.is_empty() => TextLayout::Lines,
            Format::Json if json::spans_lines(&sample) => TextLayout::JsonValues,
            Format::Json => TextLayout::JsonLines,
            Format::Table => TextLayout::Table(Header::find(&sample, reading)?),
            Format::Lines | Format::Parquet => TextLayout::Lines,
        };
        Ok(Self::Text(encoding, layout))
    }

    /// As the log says it.
    pub fn describe(&self) -> String {
        match self {
            Self::Parquet => "Parquet".into(),
            Self::Text(_, TextLayout::Lines) => "a prompt on each line".into(),
            Self::Text(_, TextLayout::JsonLines) => "JSON Lines".into(),
            Self::Text(_, TextLayout::JsonValues) => "JSON".into(),
            Self::Text(_, TextLayout::Table(Header { prompt: Prompt::Column(name), .. })) => {
                format!("a table whose prompts are in `{name}`")
            }
            Self::Text(_, TextLayout::Table(_)) => "a table".into(),
        }
    }
}

/// The first lines that are not blank, and those up to `line`. The last may be incomplete.
fn sample(text: text::Text, line: usize) -> Result<Vec<Line>> {
    let lines = Lines::new(Box::new(Cursor::new(text::head(text, SAMPLE_BYTES)?)));
    let lines = lines.flatten().filter(|line| !line.is_blank());
    Ok(lines.take(SAMPLE_LINES + line).collect())
}

fn sniff(sample: &[Line], reading: &Reading) -> Format {
    if json::starts(sample) {
        Format::Json
    } else if reading.header_line.is_some() || header::is_table(sample, &reading.prompt) {
        Format::Table
    } else if json::mostly_values(sample) {
        Format::Json
    } else {
        Format::Lines
    }
}
