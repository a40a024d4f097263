//! Lines, each of which may be unreadable alone.

use std::fmt;
use std::io::{self, BufRead};

pub const MAX_RECORD_BYTES: usize = 4 << 20;

/// Why a record cannot be read.
#[derive(Debug)]
pub enum Unreadable {
    /// The caller adds how to name the encoding.
    NotUtf8,
    TooLarge,
    OpenQuote,
    /// A quoted cell goes on to this line, over lines that look like rows.
    SwallowsRows(usize),
    Cells {
        row: usize,
        header: usize,
    },
}

impl Unreadable {
    pub fn fix(&self) -> Option<&'static str> {
        match self {
            Self::NotUtf8 => None,
            Self::TooLarge => Some("Split it."),
            Self::OpenQuote | Self::SwallowsRows(_) => Some("Inside quotes, write a quote twice."),
            Self::Cells { .. } => Some("Quote any text that holds the delimiter."),
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotUtf8 => write!(f, "the text is not UTF-8"),
            Self::TooLarge => write!(f, "the record is over the limit of {MAX_RECORD_BYTES} bytes"),
            Self::OpenQuote => write!(f, "a quote is never closed"),
            Self::SwallowsRows(last) => {
                write!(f, "a quote is closed only on line {last}, after lines that look like rows")
            }
            Self::Cells { row, header } => {
                write!(f, "the row has {row} cells, but the header {header}")
            }
        }
    }
}

pub fn utf8(bytes: &[u8]) -> Result<&str, Unreadable> {
    std::str::from_utf8(bytes).map_err(|_| Unreadable::NotUtf8)
}

#[derive(Clone)]
pub struct Line {
    /// From 1.
    pub number: usize,
    pub bytes: Vec<u8>,
    /// Whether it was longer than a record may be.
    pub cut: bool,
}

impl Line {
    pub fn text(&self) -> Result<&str, Unreadable> {
        if self.cut { Err(Unreadable::TooLarge) } else { utf8(&self.bytes) }
    }

    pub fn is_blank(&self) -> bool {
        !self.cut && self.bytes.trim_ascii().is_empty()
    }
}

/// Lines that end with LF, CRLF or CR, in any mixture.
pub struct Lines<R> {
    text: R,
    number: usize,
}

impl<R: BufRead> Lines<R> {
    pub fn new(text: R) -> Self {
        Self { text, number: 0 }
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        if self.text.fill_buf()?.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        let mut line = Line { number: self.number, bytes: Vec::new(), cut: false };
        loop {
            let buffer = self.text.fill_buf()?;
            let length = memchr::memchr2(b'\n', b'\r', buffer).unwrap_or(buffer.len());
            line.cut |= line.bytes.len() + length > MAX_RECORD_BYTES;
            if !line.cut {
                line.bytes.extend_from_slice(&buffer[..length]);
            }
            let (ending, at_end) = (buffer.get(length).copied(), buffer.is_empty());
            self.text.consume(length + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.text.fill_buf()?.starts_with(b"\n") {
                self.text.consume(1);
            }
            if ending.is_some() || at_end {
                return Ok(Some(line));
            }
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = io::Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
