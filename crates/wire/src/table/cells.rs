//! Splits a row of CSV or TSV into its cells.

use crate::text::{Line, MAX_RECORD_BYTES};

/// What a cell takes besides its text and its column's name.
pub const CELL_BYTES: usize = 128;
pub(super) const MAX_CELLS: usize = MAX_RECORD_BYTES / CELL_BYTES;

/// Which edition of the rules reads an input. A job keeps the one that it began with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Edition {
    First,
    #[default]
    Second,
}

/// A quote that closes a cell begun on an earlier line is followed by more text.
pub(super) struct StrayQuote;

/// Splits a row, a line at a time.
pub(super) struct Cells {
    /// `None` if there is one column, so that a comma can only be text.
    pub delimiter: Option<u8>,
    pub done: Vec<Vec<u8>>,
    /// A quoted cell that the last line left open.
    pub open: Option<Vec<u8>>,
}

impl Cells {
    pub fn new(delimiter: Option<u8>) -> Self {
        Self { delimiter, done: Vec::new(), open: None }
    }

    /// The cells of one line, if it is a whole row.
    pub fn of(line: &Line, delimiter: Option<u8>) -> Option<Vec<String>> {
        let mut cells = Self::new(delimiter);
        cells.add(&line.bytes).ok().filter(|()| cells.open.is_none())?;
        Some(cells.done.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect())
    }

    pub fn add(&mut self, mut rest: &[u8]) -> Result<(), StrayQuote> {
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
