//! The rows of a Parquet file, as JSON objects.

use std::io::{self, BufReader, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use serde_json::Value;
use wire::table::Edition;
use wire::text::{MAX_RECORD_BYTES, Unreadable};

use super::file::{InputFile, Reader};
use super::record::{Row, Rows, explain};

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

pub fn rows(file: &InputFile, edition: Edition) -> io::Result<Rows<'_>> {
    let reader = contain(|| SerializedFileReader::new(file.clone()))?;
    let schema = reader.metadata().file_metadata().schema_descr().root_schema_ptr();
    let spelling = Some(schema).filter(|schema| edition != Edition::First && is_respelt(schema));
    let mut rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH);
    let objects = std::iter::from_fn(move || {
        contain(|| Ok(rows.next().transpose()?.map(|row| object(row, spelling.as_deref()))))
            .transpose()
    });
    Ok(Box::new((1..).zip(objects).map(|(number, object)| Ok(row(number, object?)))))
}

/// The library panics on types that it lacks, and on some damage.
fn contain<T>(work: impl FnOnce() -> parquet::errors::Result<T>) -> io::Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    let result = result.map_err(|_| "it is damaged, or has a column of an unknown type".into());
    result.and_then(|result| result.map_err(|error| error.to_string())).map_err(io::Error::other)
}

fn object(row: parquet::record::Row, schema: Option<&Type>) -> Value {
    let value = |field: Field| match &field {
        // Older writers do not mark their strings as such.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| field.to_json_value(), Value::from),
        _ => field.to_json_value(),
    };
    let column = |(index, (name, field)): (usize, (String, Field))| match schema
        .map(|schema| &schema.get_fields()[index])
        .filter(|kind| is_respelt(kind))
    {
        Some(kind) => (name, respell(&field, kind)),
        None => (name, value(field)),
    };
    row.into_columns().into_iter().enumerate().map(column).collect()
}

pub fn has_respelt_column(file: &InputFile) -> bool {
    let reader = contain(|| SerializedFileReader::new(file.clone()));
    reader.is_ok_and(|reader| is_respelt(reader.metadata().file_metadata().schema()))
}

/// Whether it is or holds a type that the library does not write as people do.
fn is_respelt(kind: &Type) -> bool {
    match kind.get_basic_info().logical_type_ref() {
        _ if kind.is_group() => kind.get_fields().iter().any(|kind| is_respelt(kind)),
        Some(LogicalType::Timestamp(time)) => time.unit == TimeUnit::NANOS,
        Some(LogicalType::Time(time)) => time.unit == TimeUnit::NANOS,
        Some(LogicalType::Uuid) => true,
        _ => kind.get_precision() > 0 && kind.get_scale() <= 0,
    }
}

/// The types of the fields that `kind` holds, below the groups in which a list or a map wraps them.
fn members<'a>(kind: &'a Type, first: &str) -> &'a [parquet::schema::types::TypePtr] {
    match if kind.is_group() { kind.get_fields() } else { &[] } {
        [only] if only.name() != first => members(only, first),
        fields => fields,
    }
}

fn respell(field: &Field, kind: &Type) -> Value {
    // As the library writes microseconds, with three more digits if they are needed.
    let precise = |micros: Field, nanos: i64| {
        let mut text = micros.to_string();
        if let Some(point) = text.rfind('.').filter(|_| nanos.rem_euclid(1000) != 0) {
            text.insert_str(point + 7, &format!("{:03}", nanos.rem_euclid(1000)));
        }
        Value::from(text)
    };
    match (field, kind.get_basic_info().logical_type_ref()) {
        _ if !is_respelt(kind) => field.to_json_value(),
        (Field::ListInternal(list), _) => {
            list.elements().iter().map(|item| respell(item, kind)).collect()
        }
        (Field::Group(row), _) => {
            let first = row.get_column_iter().next().map_or("", |(name, _)| name);
            let members = row.get_column_iter().zip(members(kind, first));
            members.map(|((name, field), kind)| (name, respell(field, kind))).collect()
        }
        (Field::MapInternal(map), _) => {
            let [keys, values] = members(kind, "") else { return field.to_json_value() };
            let entry = |(key, value): &(_, _)| {
                (wire::table::cell(&respell(key, keys)), respell(value, values))
            };
            map.entries().iter().map(entry).collect()
        }
        _ if kind.is_group() => {
            kind.get_fields().first().map_or(Value::Null, |it| respell(field, it))
        }
        (Field::Decimal(_), _) => field.to_string().trim_end_matches('.').into(),
        (&Field::Long(nanos), Some(LogicalType::Time(_))) => {
            precise(Field::TimeMicros(nanos / 1000), nanos)
        }
        (&Field::Long(nanos), _) => precise(Field::TimestampMicros(nanos.div_euclid(1000)), nanos),
        (Field::Bytes(uuid), _) => {
            let dash = |index| if [4, 6, 8, 10].contains(&index) { "-" } else { "" };
            let digits = |(index, byte)| format!("{}{byte:02x}", dash(index));
            uuid.data().iter().enumerate().map(digits).collect::<String>().into()
        }
        _ => field.to_json_value(),
    }
}

fn row(number: usize, object: Value) -> Row {
    match (object.to_string(), object) {
        (text, Value::Object(fields)) if text.len() <= MAX_RECORD_BYTES => {
            Row::new(number, fields, tasks::parsing_cost(text.as_bytes()))
        }
        _ => Row::bad(number, explain(Unreadable::TooLarge)),
    }
}
