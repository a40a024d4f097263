//! The rows of CSV and TSV.
//!
//! The csv crate never refuses a row: a stray quote swallows the records after it, and the quotes
//! of `"Hello" she said` vanish. Here the first is an error of one line, and the second is text.

use std::collections::VecDeque;
use std::io;

use super::cells::{Cells, Edition, MAX_CELLS};
use super::header::{Header, is_spaced};
use crate::text::{Line, MAX_RECORD_BYTES, Unreadable};

/// Bounds the search for a closing quote, which a file of stray quotes would repeat for each line.
const MAX_ROW_LINES: usize = 10_000;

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
        let swallowed =
            self.swallowed(first, &more, cells.done.len()).map(Unreadable::SwallowsRows);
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
    /// row without their quotes. A writer of TSV often quotes nothing. `width` is the count of cells
    /// that they make together.
    fn swallowed(&self, first: &Line, more: &[Line], width: usize) -> Option<usize> {
        let last = more.last().filter(|_| self.edition != Edition::First)?;
        // With one column, any line is a whole row.
        let Some(delimiter) = self.header.delimiter else { return Some(last.number) };
        // Rows may all leave out their last columns.
        let width = width.clamp(2, self.header.names.len().max(2));
        let is_indented = |line: &Line| line.bytes.first() == Some(&delimiter);
        let is_whole = |line: &&Line| {
            [width, self.header.names.len()].contains(&(self.delimiters(line) + 1))
                && (is_indented(first) || !is_indented(line))
                && !(is_spaced(line) && b",;".contains(&delimiter))
        };
        let filled = more.iter().filter(|line| !line.is_blank());
        let is_most = 2 * filled.clone().filter(is_whole).count() > filled.count();
        (is_most && is_whole(&first) && is_whole(&last)).then_some(last.number)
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
