//! The rows of a Parquet file, as JSON objects.

use std::io::{self, BufReader, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use parquet::file::reader::{ChunkReader, Length, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use serde_json::Value;

use super::file::{InputFile, Reader};
use super::{MAX_RECORD_BYTES, Row, Rows, too_large};

/// Values that are decoded at a time, for each column.
const BATCH: usize = 64;

impl Length for InputFile {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for InputFile {
    type T = BufReader<Reader>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::new(self.read_from(start)?))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        if start.saturating_add(length as u64) > self.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.read_from(start)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

pub fn rows(file: &InputFile) -> io::Result<Rows<'_>> {
    let reader = contain(|| SerializedFileReader::new(file.clone()))?;
    let mut rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH);
    let objects = std::iter::from_fn(move || {
        contain(|| Ok(rows.next().transpose()?.map(object))).transpose()
    });
    Ok(Box::new((1..).zip(objects).map(|(number, object)| Ok(row(number, object?)))))
}

/// The library panics on types that it lacks, and on some damage.
fn contain<T>(work: impl FnOnce() -> parquet::errors::Result<T>) -> io::Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    let result = result.map_err(|_| "it is damaged, or has a column of an unknown type".into());
    result.and_then(|result| result.map_err(|error| error.to_string())).map_err(io::Error::other)
}

fn object(row: parquet::record::Row) -> Value {
    let value = |field: Field| match &field {
        // Older writers do not mark their strings as such.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| field.to_json_value(), Value::from),
        _ => field.to_json_value(),
    };
    row.into_columns().into_iter().map(|(name, field)| (name, value(field))).collect()
}

fn row(number: usize, object: Value) -> Row {
    match (object.to_string(), object) {
        (text, Value::Object(fields)) if text.len() <= MAX_RECORD_BYTES => {
            Row::new(number, fields, tasks::parsing_cost(text.as_bytes()))
        }
        _ => Row::bad(number, too_large()),
    }
}
