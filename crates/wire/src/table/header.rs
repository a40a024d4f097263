//! Finds a table's header, and with it the delimiter.

use std::io;

use super::cells::{Cells, Edition};
use super::prompt::{self, INPUTS, Prompt, same_name};
use crate::text::{Line, excerpt};

/// How much of a file's start a sample may be taken from.
pub const SAMPLE_BYTES: usize = 256 << 10;
const SAMPLE_LINES: usize = 64;
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down a header is looked for, in lines that are not blank.
const SEARCHED_LINES: usize = 16;

pub struct Header {
    pub line: usize,
    pub delimiter: Option<u8>,
    /// As they were written, up to the last that is not blank.
    pub cells: Vec<String>,
    /// Of every column. They are distinct, and none is empty.
    pub names: Vec<String>,
}

#[derive(Debug)]
pub enum NoHeader {
    /// No line names the prompt's column. This quotes the first.
    Absent(String),
    /// One does, but may be a record or a title. This says why.
    Doubtful(String),
}

/// The first lines that are not blank, and those up to `header_line`.
pub fn sample(
    lines: impl Iterator<Item = io::Result<Line>>,
    header_line: Option<usize>,
) -> Vec<Line> {
    let lines = lines.map_while(Result::ok).filter(|line| !line.is_blank());
    lines.take(SAMPLE_LINES.saturating_add(header_line.unwrap_or(0))).collect()
}

/// A line as it splits into the most cells.
struct Split {
    line: usize,
    delimiter: Option<u8>,
    cells: Vec<String>,
}

impl Split {
    /// Of the ways to split a line, only those that `accept` their cells.
    fn best(line: &Line, accept: impl Fn(&[String]) -> bool) -> Option<Self> {
        // Among equals the last wins, and a line with no delimiter in it has one column.
        let delimiters = DELIMITERS.into_iter().rev().map(Some).chain([None]);
        let splits = delimiters.filter_map(|delimiter| {
            let cells = Cells::of(line, delimiter).filter(|cells| accept(cells))?;
            Some(Self { line: line.number, delimiter, cells })
        });
        splits.max_by_key(|split| split.cells.len())
    }

    /// The first of these lines that names the prompt's column.
    fn naming(lines: &[Line], prompt: &Prompt) -> Option<Self> {
        lines.iter().find_map(|line| Self::best(line, |cells| prompt.is_among(cells)))
    }

    fn known(&self) -> usize {
        self.cells.iter().filter(|name| prompt::is_known(name)).count()
    }

    /// Whether its known name stands above a column of single words, and either comes again there
    /// or has a phrase beside it.
    fn is_text_with_label(&self, below: &[Line]) -> bool {
        let Some(column) = self.cells.iter().position(|name| prompt::is_known(name)) else {
            return false;
        };
        let words = |cell: &String| cell.split_whitespace().count();
        let cell = |line| Cells::of(line, self.delimiter)?.into_iter().nth(column);
        let labels: Vec<_> = below.iter().filter_map(cell).collect();
        let recurs = filled(&self.cells) > 1 && labels.contains(&self.cells[column]);
        // Chinese or a protein's sequence has no spaces either.
        let is_word = |cell: &String| words(cell) <= 1 && cell.is_ascii() && cell.len() <= 32;
        !labels.is_empty()
            && labels.iter().all(is_word)
            && (recurs || self.cells.iter().any(|cell| words(cell) > 2))
    }

    /// Whether most of the lines below have as many cells.
    fn heads(&self, sample: &[Line]) -> bool {
        let below = sample.iter().filter(|line| line.number > self.line);
        let rows: Vec<_> = below.filter_map(|line| Cells::of(line, self.delimiter)).collect();
        let alike = rows.iter().filter(|cells| cells.len() == self.cells.len());
        2 * alike.count() > rows.len()
    }
}

fn top(sample: &[Line]) -> &[Line] {
    &sample[..sample.len().min(SEARCHED_LINES)]
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

/// Prose has a space after its commas.
pub(super) fn is_spaced(line: &Line) -> bool {
    line.bytes.windows(2).any(|pair| pair == b", " || pair == b"; ")
}

/// Whether a file whose name does not say is a table, as opposed to a prompt on each line.
pub fn is_table(sample: &[Line], prompt: &Prompt) -> bool {
    let Some(first) = sample.first() else { return false };
    let Some(header) = Split::naming(top(sample), prompt) else {
        let header = Split::best(first, |cells| cells.len() > 1);
        return !is_spaced(first) && header.is_some_and(|header| header.heads(sample));
    };
    let is_prose = sample.iter().any(|line| line.number == header.line && is_spaced(line));
    let is_placed = header.line == first.number || header.delimiter.is_some();
    !prompt.suits_plain_text()
        || (header.known() > 1 || !is_prose) && is_placed && header.heads(sample)
}

impl Header {
    /// The first line of `sample` that names the prompt's column. Of a sample of one line, there
    /// is no doubt.
    pub fn find(sample: &[Line], prompt: &Prompt, edition: Edition) -> Result<Self, NoHeader> {
        let Some(split) = Split::naming(top(sample), prompt) else {
            let quote = |first: &Line| {
                let text = excerpt(&String::from_utf8_lossy(&first.bytes), 200);
                format!("{}; line {} is `{text}`", prompt.absence(), first.number)
            };
            return Err(NoHeader::Absent(sample.first().map(quote).unwrap_or_default()));
        };
        let Split { line, delimiter, mut cells } = confirm(split, sample, prompt, edition)?;
        let mut names = distinct_names(&cells);
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        if edition == Edition::First {
            names.truncate(cells.len());
        }
        Ok(Self { line, delimiter, cells, names })
    }

    /// For rows that have no header, and so must have one cell.
    pub fn none() -> Self {
        let names = vec![INPUTS.to_owned()];
        Self { line: 0, delimiter: Some(b','), cells: names.clone(), names }
    }
}

/// Lines above the header are dropped, so they must not look like records; and a title must not
/// be taken for a header.
fn confirm(
    header: Split,
    sample: &[Line],
    prompt: &Prompt,
    edition: Edition,
) -> Result<Split, NoHeader> {
    let (above, rest) = sample.split_at(sample.partition_point(|line| line.number < header.line));
    let doubt = |other| {
        let line = header.line;
        Err(NoHeader::Doubtful(format!("line {line} looks like the header, but {other}")))
    };
    let width = filled(&header.cells);
    let has_number = header.cells.iter().any(|cell| cell.parse::<u64>().is_ok());
    let has_inputs = |split: &Split| split.cells.iter().any(|name| same_name(name, INPUTS));
    // A name such as `question` may well be a record's text, unlike one that the user chose.
    let is_guess = edition != Edition::First
        && matches!(prompt, Prompt::Obvious | Prompt::Question)
        && !has_inputs(&header);
    let is_row = |line: &Line| {
        let cells = Cells::of(line, header.delimiter).unwrap_or_default();
        let is_next = line.number + 1 == header.line;
        // A real header may have gaps, as over pandas' index, and a record may hold `question`.
        let is_like_it = cells.len() == header.cells.len()
            && (has_number || filled(&cells) > 1 && (is_next || 2 * filled(&cells) > width));
        is_next && filled(&cells) >= width || is_guess && is_like_it && header.known() < 2
    };
    if above.iter().any(is_row) || is_guess && header.delimiter.is_none() && above.len() > 1 {
        return doubt("a line above looks like a record, or like the real header");
    }
    let number = |line: &Line| Cells::of(line, header.delimiter)?.first()?.parse::<u32>().ok();
    let counts_on = rest.get(1).and_then(number).and_then(|next| next.checked_sub(1));
    if is_guess && counts_on.is_some() && counts_on == number(&rest[0]) {
        return doubt("it is numbered like the records below");
    }
    if is_guess && header.known() == 1 && header.is_text_with_label(&rest[1..]) {
        return doubt("it reads like a text and its label, as the records below do");
    }
    // A row that fits this header says nothing, however else it could be split.
    let fits = |line: &Line| {
        let count = Cells::of(line, header.delimiter).map(|cells| cells.len());
        width > 1 && count.is_none_or(|count| count == header.cells.len())
    };
    let below = rest.get(1..2).filter(|next| !fits(&next[0]));
    let below = below.and_then(|next| Split::naming(next, prompt));
    let Some(below) = below.filter(|next| next.cells.len() > width && next.known() > 0) else {
        return Ok(header);
    };
    if has_inputs(&below) && !has_inputs(&header) && !is_spaced(&rest[1]) && below.heads(sample) {
        return Ok(below);
    }
    doubt("the line below does too")
}

/// The names made distinct: a second `name` becomes `name_2`, and so on. A blank is `column`.
pub fn distinct_names(names: &[String]) -> Vec<String> {
    // For each name that is taken, the last number that was tried after it.
    let mut taken = std::collections::HashMap::new();
    let distinct = |name: &String| {
        let stem = if name.is_empty() { "column" } else { name };
        let mut name = stem.to_owned();
        while taken.contains_key(&name) {
            let number: &mut usize = taken.get_mut(stem).expect("the stem was tried first");
            *number += 1;
            name = format!("{stem}_{number}");
        }
        taken.insert(name.clone(), 1);
        name
    };
    names.iter().map(distinct).collect()
}
