//! The rows of CSV and TSV.
//!
//! The csv crate never refuses a row: a stray quote swallows the records after it, and the quotes
//! of `"Hello" she said` vanish. Here the first is an error of one line, and the second is text.

use std::collections::VecDeque;
use std::io;

use serde_json::Value;

use super::header::Header;
use super::text::{Line, Lines, utf8};
use super::{MAX_RECORD_BYTES, Row, too_large};

/// Bounds the search for a closing quote, which a file of stray quotes would repeat for each line.
const MAX_ROW_LINES: usize = 10_000;
/// What a cell takes besides its text and its column's name.
const CELL_BYTES: usize = 128;

/// Splits a row, a line at a time.
pub struct Cells {
    /// `None` if there is one column, so that a comma can only be text.
    delimiter: Option<u8>,
    done: Vec<Vec<u8>>,
    /// A quoted cell that the last line left open.
    open: Option<Vec<u8>>,
}

/// A quote that closes a cell begun on an earlier line is followed by more text.
struct StrayQuote;

impl Cells {
    fn new(delimiter: Option<u8>) -> Self {
        Self { delimiter, done: Vec::new(), open: None }
    }

    /// The cells of one line, if it is a whole row.
    pub fn of(line: &Line, delimiter: Option<u8>) -> Option<Vec<String>> {
        let mut cells = Self::new(delimiter);
        cells.add(&line.bytes).ok().filter(|()| cells.open.is_none())?;
        Some(cells.done.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect())
    }

    fn add(&mut self, mut rest: &[u8]) -> Result<(), StrayQuote> {
        loop {
            let quoted = match (self.open.take(), self.skip_padding(rest).strip_prefix(b"\"")) {
                (Some(begun), _) => Some(self.quoted(begun, rest).ok_or(StrayQuote)?),
                (None, Some(inside)) => self.quoted(Vec::new(), inside),
                (None, None) => None,
            };
            let (cell, after) = match quoted {
                Some((mut cell, None)) => {
                    cell.push(b'\n');
                    self.open = Some(cell);
                    return Ok(());
                }
                Some((cell, Some(after))) => (cell, after),
                None => {
                    let end = rest.iter().position(|&byte| Some(byte) == self.delimiter);
                    let (cell, after) = rest.split_at(end.unwrap_or(rest.len()));
                    (cell.trim_ascii().to_vec(), after)
                }
            };
            self.done.push(cell);
            let Some((_delimiter, next)) = after.split_first() else { return Ok(()) };
            rest = next;
        }
    }

    /// A quoted cell's text and, if it closes on this line, what follows. `None` if that is text.
    fn quoted<'a>(
        &self,
        mut cell: Vec<u8>,
        mut rest: &'a [u8],
    ) -> Option<(Vec<u8>, Option<&'a [u8]>)> {
        while let Some(at) = memchr::memchr(b'"', rest) {
            cell.extend_from_slice(&rest[..at]);
            if rest.get(at + 1) != Some(&b'"') {
                let after = self.skip_padding(&rest[at + 1..]);
                let ends = after.is_empty() || after.first() == self.delimiter.as_ref();
                return ends.then_some((cell, Some(after)));
            }
            cell.push(b'"');
            rest = &rest[at + 2..];
        }
        cell.extend_from_slice(rest);
        Some((cell, None))
    }

    fn skip_padding<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[text.iter().take_while(|&&byte| byte == b' ').count()..]
    }
}

pub struct Rows<'a> {
    lines: Lines,
    /// Lines that were read in search of a closing quote, in vain.
    unread: VecDeque<Line>,
    header: &'a Header,
}

impl<'a> Rows<'a> {
    pub fn new(lines: Lines, header: &'a Header) -> Self {
        Self { lines, unread: VecDeque::new(), header }
    }

    fn line(&mut self) -> io::Result<Option<Line>> {
        self.unread.pop_front().map(Ok).or_else(|| self.lines.next()).transpose()
    }

    fn read(&mut self) -> io::Result<Option<Row>> {
        while let Some(line) = self.line()? {
            let number = line.number;
            if number <= self.header.line {
                continue;
            }
            let row = match self.cells(line)? {
                Ok(cells) if cells.iter().all(|cell| cell.trim_ascii().is_empty()) => continue,
                cells => cells.and_then(|cells| self.name(number, &cells)),
            };
            return Ok(Some(row.unwrap_or_else(|problem| Row::bad(number, problem))));
        }
        Ok(None)
    }

    fn cells(&mut self, first: Line) -> io::Result<Result<Vec<Vec<u8>>, String>> {
        let delimiter = self.header.delimiter;
        let most_cells = MAX_RECORD_BYTES / CELL_BYTES;
        let is_vast = |line: &Line| {
            let count = |delimiter| memchr::memchr_iter(delimiter, &line.bytes).count();
            line.cut || delimiter.map_or(0, count) > 8 * most_cells
        };
        if is_vast(&first) {
            return Ok(Err(too_large()));
        }
        let mut cells = Cells::new(delimiter);
        let (mut fine, mut bytes) = (cells.add(&first.bytes).is_ok(), first.bytes.len());
        let mut more = Vec::new();
        while fine && cells.open.is_some() {
            let Some(line) = self.line()? else { break };
            bytes += line.bytes.len();
            fine = !is_vast(&line)
                && bytes <= MAX_RECORD_BYTES
                && more.len() < MAX_ROW_LINES
                && cells.done.len() < most_cells
                && cells.add(&line.bytes).is_ok();
            more.push(line);
        }
        if fine && cells.open.is_none() {
            return Ok(Ok(cells.done));
        }
        more.into_iter().rev().for_each(|line| self.unread.push_front(line));
        Ok(Err("a quote is never closed. Inside quotes, write a quote twice.".into()))
    }

    fn name(&self, line: usize, cells: &[Vec<u8>]) -> Result<Row, String> {
        let names = &self.header.names;
        let counts =
            || format!("the row has {} cells, but the header {}", cells.len(), names.len());
        if cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            return Err(format!("{}. Quote any text that holds the delimiter.", counts()));
        }
        let field =
            |(name, cell): (&String, &Vec<u8>)| Ok((name.clone(), Value::from(utf8(cell)?)));
        let fields = names.iter().zip(cells).map(field).collect::<Result<_, String>>()?;
        let sizes =
            names.iter().zip(cells).map(|(name, cell)| CELL_BYTES + name.len() + cell.len());
        let notice = (cells.len() < names.len()).then(counts);
        Ok(Row { notice, ..Row::new(line, fields, sizes.sum()) })
    }
}

impl Iterator for Rows<'_> {
    type Item = io::Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
