//! The rows of a Parquet file, as JSON objects.
//!
//! A few bytes of a file can stand for a page of any size, so a helper decodes it, under a cap.

mod decoder;
mod spelling;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use engine::Bytes;
use engine::helper::{CODE_BYTES, Failure, Helper};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use wire::table::Edition;
use wire::text::Unreadable;

pub use self::decoder::ParquetWork;
use self::decoder::{Decoded, Request};
use super::file::{InputFile, Reader};
use super::json;
use super::record::{Row, Rows};

/// The most rows in one reply.
const BATCH_ROWS: u64 = 1024;
/// The processor time for one reply.
const TIME: Duration = Duration::from_secs(60);
/// What one pass over the input may take beyond another, since a heap's gaps vary.
const MARGIN_BYTES: usize = 4 << 20;
/// What a codec may ask for at once. One that is refused does not end the helper, but fails as it
/// does on damage.
const CODEC_BYTES: usize = 1 << 20;

/// The memory for decoding. The first pass over the input may take all that `--parquet-memory`
/// allows. What it did take is the cap from then on, and so all that the plan has to hold.
#[derive(Clone)]
pub struct ParquetMemory {
    allowed: usize,
    cap: usize,
    taken: Arc<AtomicUsize>,
}

impl Default for ParquetMemory {
    fn default() -> Self {
        Self::new(1 << 30)
    }
}

impl ParquetMemory {
    pub fn new(allowed: usize) -> Self {
        Self { allowed, cap: allowed, taken: Arc::default() }
    }

    pub(super) fn end_first_pass(&mut self) {
        let taken = self.taken.load(Relaxed);
        self.cap = self.allowed.min(taken + taken / 16 + MARGIN_BYTES);
    }

    pub(super) fn planned_bytes(&self) -> usize {
        self.cap + CODE_BYTES
    }

    fn explain(&self, failure: Failure) -> String {
        match failure {
            Failure::Memory => format!(
                "decoding needs more than its cap of {} of memory. Raise --parquet-memory, or \
                 write the file with smaller row groups or without its largest columns.",
                Bytes(self.allowed)
            ),
            Failure::Time => format!(
                "decoding needs more than {TIME:?} of processor time. Write the file with smaller \
                 row groups."
            ),
            Failure::Lost(cause) => cause,
        }
    }
}

/// A file that a helper has opened.
struct Opened<'a> {
    helper: Helper<ParquetWork>,
    reader: Reader,
    memory: &'a ParquetMemory,
    respells: bool,
}

impl<'a> Opened<'a> {
    fn new(file: &InputFile, memory: &'a ParquetMemory, respells: bool) -> io::Result<Self> {
        let reader = file.read()?;
        let helper = Helper::new(memory.cap).reading(reader.extent().0.try_clone()?);
        Ok(Self { helper, reader, memory, respells })
    }

    /// The outer error is the file's, and the inner one that of these rows.
    fn decode(&mut self, rows: Range<u64>) -> io::Result<Result<Decoded, Failure>> {
        let request = Request { extent: self.reader.extent().1, respells: self.respells, rows };
        let reply = self.helper.call(&request, TIME);
        self.reader.check_unchanged()?;
        let (decoded, taken) = match reply {
            Ok(reply) => reply,
            Err(failure) => return Ok(Err(failure)),
        };
        self.memory.taken.fetch_max(taken, Relaxed);
        let is_full = taken + CODEC_BYTES > self.memory.cap;
        let cause = |problem| if is_full { self.memory.explain(Failure::Memory) } else { problem };
        decoded.map(Ok).map_err(|problem| io::Error::other(cause(problem)))
    }

    fn footer(&mut self) -> io::Result<Decoded> {
        self.decode(0..0)?.map_err(|failure| io::Error::other(self.memory.explain(failure)))
    }
}

pub fn has_respelt_column(file: &InputFile, memory: &ParquetMemory) -> bool {
    let footer = Opened::new(file, memory, true).and_then(|mut opened| opened.footer());
    footer.is_ok_and(|footer| footer.has_respelt_column)
}

/// The columns that a file's folders name, as `year=2024/` does. The file itself lacks them.
pub fn partitions(name: &str) -> Map<String, Value> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let column = |(name, value)| {
        let value = decode(value);
        let number = value.parse::<i64>().ok().filter(|number| number.to_string() == value);
        let text = (value != "__HIVE_DEFAULT_PARTITION__").then_some(value);
        (decode(name), number.map_or(text.into(), Value::from))
    };
    let folders = name.rsplit_once('/').into_iter().flat_map(|(folders, _)| folders.split('/'));
    folders.filter_map(|folder| folder.split_once('=')).map(column).collect()
}

/// A row that passes a cap fails, and so does the rest of its row group, to which the only way is
/// through it.
pub fn rows<'a>(
    file: &InputFile,
    edition: Edition,
    memory: &'a ParquetMemory,
) -> io::Result<Rows<'a>> {
    let mut opened = Opened::new(file, memory, edition != Edition::First)?;
    let mut group_ends = opened.footer()?.group_ends.into_iter();
    let mut left = 0..0;
    let mut is_one_by_one = false;
    let mut next_rows = move || -> io::Result<Option<Rows<'a>>> {
        if left.is_empty() {
            let Some(end) = group_ends.next() else { return Ok(None) };
            left = left.end..end;
            is_one_by_one = false;
        }
        let first = left.start as usize + 1;
        let most = if is_one_by_one { 1 } else { BATCH_ROWS };
        Ok(Some(match opened.decode(left.start..left.end.min(left.start + most))? {
            Ok(Decoded { rows, .. }) => {
                left.start += rows.len() as u64;
                Box::new((first..).zip(rows).map(|(number, text)| Ok(row(number, text))))
            }
            // A new helper finds which row it was.
            Err(_) if !std::mem::replace(&mut is_one_by_one, true) => Box::new(std::iter::empty()),
            Err(Failure::Lost(cause)) => return Err(io::Error::other(cause)),
            Err(failure) => {
                left.start = left.end;
                let problem = memory.explain(failure);
                Box::new(
                    (first..=left.end as usize).map(move |it| Ok(Row::bad(it, problem.clone()))),
                )
            }
        }))
    };
    let batches = std::iter::from_fn(move || next_rows().transpose());
    let rows = batches.flat_map(|it| it.unwrap_or_else(|error| Box::new([Err(error)].into_iter())));
    let partitions = if edition == Edition::First { Map::new() } else { partitions(&file.name) };
    let complete = move |mut row: Row| {
        for (name, value) in &partitions {
            row.fields
                .iter_mut()
                .for_each(|fields| _ = fields.entry(name).or_insert(value.clone()));
        }
        row
    };
    Ok(Box::new(rows.map(move |row| row.map(&complete))))
}

fn row(number: usize, text: Option<String>) -> Row {
    json::row(number, text.as_deref().ok_or(Unreadable::TooLarge))
}
