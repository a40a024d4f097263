//! What the helper does: only this runs the Parquet library.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use engine::helper::Work;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::reader::RowIter;
use parquet::schema::types::TypePtr;
use serde::{Deserialize, Serialize};
use wire::text::MAX_RECORD_BYTES;

use super::spelling::{is_respelt, object};
use crate::input::file::{InputFile, Reader};

/// Values that are decoded at a time, for each column. Each keeps its whole page in memory.
const BATCH_VALUES: usize = 8;
/// A reply ends with the row that takes it past this.
const REPLY_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Where the Parquet file lies in the one that the helper was given.
    pub extent: Range<u64>,
    pub respells: bool,
    /// `0..0` asks for what the footer says.
    pub rows: Range<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Decoded {
    /// For each row group, the number of rows up to its end.
    pub group_ends: Vec<u64>,
    pub has_respelt_column: bool,
    /// The first of the rows that were asked for, as JSON. `None` is one that is too large.
    pub rows: Vec<Option<String>>,
}

pub struct ParquetWork {
    file: Arc<File>,
    mapped_at_first: usize,
    /// The rows from this index on, and their schema.
    rest: Option<(u64, RowIter<'static>, TypePtr)>,
}

impl Work for ParquetWork {
    const NAME: &str = "parquet";
    type Request = Request;
    /// With the most of its cap that the helper takes until this reply is sent.
    type Reply = (Result<Decoded, String>, usize);

    fn new(file: File) -> Self {
        let mapped_at_first = engine::os::address_space().map_or(0, |(now, _)| now);
        Self { file: Arc::new(file), mapped_at_first, rest: None }
    }

    fn answer(&mut self, request: Request) -> Self::Reply {
        // The library panics on types that it lacks, and on some damage.
        let decoded = match catch_unwind(AssertUnwindSafe(|| self.decode(request))) {
            Ok(decoded) => decoded.map_err(|error| error.to_string()),
            Err(_) => Err("it is damaged, or has a column of an unknown type".into()),
        };
        let most = engine::os::address_space().map_or(0, |(_, most)| most);
        // The reply has yet to be copied into its frame, a buffer that grows by doubling.
        let texts = decoded.iter().flat_map(|decoded| decoded.rows.iter().flatten());
        let frame = 2 * texts.map(String::len).sum::<usize>();
        (decoded, most.saturating_sub(self.mapped_at_first) + frame)
    }
}

impl ParquetWork {
    fn decode(&mut self, Request { extent, respells, rows }: Request) -> Result<Decoded> {
        let file = InputFile::within(&self.file, extent);
        if rows == (0..0) {
            return footer(file);
        }
        let (next, rest, schema) = match self.rest.take().filter(|rest| rest.0 == rows.start) {
            Some(rest) => self.rest.insert(rest),
            None => self.rest.insert(rows_from(file, rows.start)?),
        };
        let spelling = Some(&**schema).filter(|schema| respells && is_respelt(schema));
        let mut decoded = Decoded::default();
        let mut bytes = 0;
        while *next < rows.end && bytes < REPLY_BYTES {
            let short = || ParquetError::EOF("it has fewer rows than its footer says".into());
            let text =
                tasks::python_json::to_string(&object(rest.next().ok_or_else(short)??, spelling));
            *next += 1;
            bytes += text.len();
            decoded.rows.push(Some(text).filter(|text| text.len() <= MAX_RECORD_BYTES));
        }
        Ok(decoded)
    }
}

fn footer(file: InputFile) -> Result<Decoded> {
    let reader = SerializedFileReader::new(file)?;
    let ends = reader.metadata().row_groups().iter().scan(0u64, |end, group| {
        *end = end.saturating_add(group.num_rows().try_into().unwrap_or(0));
        Some(*end)
    });
    Ok(Decoded {
        group_ends: ends.collect(),
        has_respelt_column: is_respelt(reader.metadata().file_metadata().schema()),
        rows: Vec::new(),
    })
}

fn rows_from(file: InputFile, first: u64) -> Result<(u64, RowIter<'static>, TypePtr)> {
    let ends = footer(file.clone())?.group_ends;
    let passed = ends.partition_point(|&end| end <= first);
    let later = ReadOptionsBuilder::new().with_predicate(Box::new(move |_, group| group >= passed));
    let reader = SerializedFileReader::new_with_options(file, later.build())?;
    let schema = reader.metadata().file_metadata().schema_descr().root_schema_ptr();
    let mut rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_VALUES);
    let skipped = first - ends[..passed].last().unwrap_or(&0);
    rows.by_ref().take(skipped as usize).try_for_each(|row| row.map(drop))?;
    Ok((first, rows, schema))
}

impl Length for InputFile {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for InputFile {
    type T = BufReader<Reader>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        Ok(BufReader::new(self.read_from(start)?))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        if start.saturating_add(length as u64) > self.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.read_from(start)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
