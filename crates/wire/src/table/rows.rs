//! The rows of CSV and TSV.
//!
//! The csv crate never refuses a row: a stray quote swallows the records after it, and the quotes
//! of `"Hello" she said` vanish. Here the first is an error of one line, and the second is text.

use std::collections::VecDeque;
use std::io;

use super::Edition;
use super::header::{Header, is_spaced};
use crate::text::{Line, MAX_RECORD_BYTES, Unreadable};

/// Bounds the search for a closing quote, which a file of stray quotes would repeat for each line.
const MAX_ROW_LINES: usize = 10_000;
/// What a cell takes besides its text and its column's name.
pub const CELL_BYTES: usize = 128;
const MAX_CELLS: usize = MAX_RECORD_BYTES / CELL_BYTES;

/// Splits a row, a line at a time.
pub(super) struct Cells {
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

pub struct Row {
    /// Where it starts, from 1.
    pub line: usize,
    /// No more than the header has names, and none if the row is blank.
    pub cells: Result<Vec<String>, Unreadable>,
    /// What is odd about it, if it is read all the same.
    pub notice: Option<String>,
}

/// The rows below a header.
pub struct Rows<'a, L> {
    lines: L,
    header: &'a Header,
    edition: Edition,
    /// The most lines that a row may have after its first.
    reach: usize,
    /// Lines that were read in search of a closing quote, in vain.
    unread: VecDeque<Line>,
    /// The bytes that such searches may still read. Each row adds some, so the time is linear.
    allowance: usize,
}

impl<'a, L: Iterator<Item = io::Result<Line>>> Rows<'a, L> {
    pub fn new(lines: L, header: &'a Header, edition: Edition) -> Self {
        let allowance = if edition == Edition::First { usize::MAX } else { 4 * MAX_RECORD_BYTES };
        Self { lines, header, edition, reach: MAX_ROW_LINES, unread: VecDeque::new(), allowance }
    }

    /// For a piece of a file that was cut at line breaks, in which no quote can span one.
    pub fn of_one_line(self) -> Self {
        Self { reach: 0, ..self }
    }

    fn line(&mut self) -> io::Result<Option<Line>> {
        self.unread.pop_front().map(Ok).or_else(|| self.lines.next()).transpose()
    }

    fn read(&mut self) -> io::Result<Option<Row>> {
        while let Some(first) = self.line()? {
            if first.number > self.header.line {
                return self.row(&first).map(Some);
            }
        }
        Ok(None)
    }

    fn delimiters(&self, line: &Line) -> usize {
        self.header.delimiter.map_or(0, |it| memchr::memchr_iter(it, &line.bytes).count())
    }

    fn is_vast(&self, line: &Line) -> bool {
        line.cut || self.delimiters(line) > 8 * MAX_CELLS
    }

    fn row(&mut self, first: &Line) -> io::Result<Row> {
        let bad = |problem| Ok(Row { line: first.number, cells: Err(problem), notice: None });
        if self.is_vast(first) {
            return bad(Unreadable::TooLarge);
        }
        self.allowance = self.allowance.saturating_add(4 * (first.bytes.len() + 1));
        let mut cells = Cells::new(self.header.delimiter);
        let mut fine = cells.add(&first.bytes).is_ok();
        let mut bytes = first.bytes.len();
        let mut more = Vec::new();
        while fine && cells.open.is_some() {
            let Some(line) = self.line()? else { break };
            bytes += line.bytes.len();
            fine = !self.is_vast(&line)
                && bytes <= MAX_RECORD_BYTES.min(self.allowance)
                && more.len() < self.reach.min(self.allowance)
                && cells.done.len() < MAX_CELLS
                && cells.add(&line.bytes).is_ok();
            more.push(line);
        }
        let swallowed = self.swallowed(first, &more).map(Unreadable::SwallowsRows);
        // Text is full of commas, so between those this may well be one cell. It has few tabs.
        let is_stray = matches!(self.header.delimiter, Some(b'\t' | b'|'));
        let problem = match swallowed {
            _ if !fine || cells.open.is_some() => Unreadable::OpenQuote,
            Some(problem) if is_stray => problem,
            _ => return Ok(self.fit(first.number, cells.done, swallowed)),
        };
        self.allowance = self.allowance.saturating_sub(bytes + more.len());
        more.into_iter().rev().for_each(|line| self.unread.push_front(line));
        bad(problem)
    }

    /// The last of a row's lines, if the first, the last and most of all would each be a whole
    /// row without their quotes. A writer of TSV often quotes nothing.
    fn swallowed(&self, first: &Line, more: &[Line]) -> Option<usize> {
        let (last, delimiter) = (more.last()?, self.header.delimiter?);
        let is_whole = |line: &&Line| {
            self.delimiters(line) + 1 == self.header.names.len()
                && line.bytes.first() != Some(&delimiter)
                && !(is_spaced(line) && b",;".contains(&delimiter))
        };
        let filled = more.iter().filter(|line| !line.is_blank());
        let is_most = 2 * filled.clone().filter(is_whole).count() > filled.count();
        let is_suspect = is_most && is_whole(&first) && is_whole(&last);
        (is_suspect && self.edition != Edition::First).then_some(last.number)
    }

    fn fit(&self, line: usize, mut cells: Vec<Vec<u8>>, mut notice: Option<Unreadable>) -> Row {
        let (count, named) = (cells.len(), self.header.cells.len());
        let counts = || Unreadable::Cells { row: count, header: named };
        let filled = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        if cells.iter().all(|cell| cell.trim_ascii().is_empty()) {
            cells.clear();
        } else if filled > named && count != self.header.names.len() {
            // The last columns may have no name, but only in a row as wide as the header.
            return Row { line, cells: Err(counts()), notice: None };
        } else if count < named {
            notice = Some(counts());
        }
        cells.truncate(filled.max(named));
        let text = |cell| String::from_utf8(cell).map_err(|_| Unreadable::NotUtf8);
        let notice = notice.as_ref().map(Unreadable::to_string);
        Row { line, cells: cells.into_iter().map(text).collect(), notice }
    }
}

impl<L: Iterator<Item = io::Result<Line>>> Iterator for Rows<'_, L> {
    type Item = io::Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
