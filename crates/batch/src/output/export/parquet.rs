//! A Parquet table. One pass over the rows finds each column's type, and a second writes them.

use std::io::{self, Write};
use std::sync::Arc;

use parquet::basic::{Compression, ConvertedType, Repetition, Type as Physical};
use parquet::data_type::{BoolType, ByteArrayType, DataType, DoubleType, FloatType, Int64Type};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;
use tasks::python_json;
use wire::table::{cell, distinct_names};

use super::rows::each;
use crate::input::InputFile;
use crate::output::lines::Style;

/// A row group ends after this much JSON. Parsed, that takes up to twenty times as much.
const GROUP_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Bool,
    Whole,
    /// A whole number that a double would round.
    Long,
    Number,
    /// A model's vector, in the float32 that it was computed in.
    Vector,
    /// Text, and as JSON whatever is nested or mixed.
    Text,
}

pub fn write(lines: &InputFile, style: &Style, into: &mut (dyn Write + Send)) -> io::Result<()> {
    let names = style.names();
    let output = style.columns.len();
    let mut seen = vec![None; names.len()];
    for row in each(lines, "row")? {
        let row = row?.0;
        for (column, kind) in seen.iter_mut().enumerate().filter(|(at, _)| !is_missing(&row[at])) {
            let own = Kind::of(&row[column], column == output);
            *kind = Some(kind.map_or(own, |kind: Kind| kind.or(own)));
        }
    }
    let empty = |column: usize| match names[column].as_str() {
        _ if column < output => Kind::Text,
        "score" | "confidence_score" => Kind::Number,
        "input_tokens" | "generated_tokens" => Kind::Whole,
        _ => Kind::Text,
    };
    let kinds: Vec<_> = (0..names.len()).map(|at| seen[at].unwrap_or_else(|| empty(at))).collect();

    let fields = kinds.iter().zip(distinct_names(&names)).map(|(kind, name)| kind.field(&name));
    let schema =
        Type::group_type_builder("schema").with_fields(fields.collect::<Result<_>>()?).build()?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut file = SerializedFileWriter::new(into, Arc::new(schema), Arc::new(properties))?;
    let mut rows = each(lines, "row")?.peekable();
    while rows.peek().is_some() {
        let mut group = Vec::new();
        let mut bytes = 0;
        while bytes < GROUP_BYTES
            && let Some((row, length)) = rows.next().transpose()?
        {
            group.push(row);
            bytes += length;
        }
        let mut writer = file.next_row_group()?;
        for (column, kind) in kinds.iter().enumerate() {
            let mut writer = writer.next_column()?.expect("the schema has a column for each kind");
            kind.write(&Vec::from_iter(group.iter().map(|row| &row[column])), &mut writer)?;
            writer.close()?;
        }
        writer.close()?;
    }
    file.close()?;
    Ok(())
}

/// pandas writes a missing value as `NaN`, in a column of any type.
fn is_missing(value: &Value) -> bool {
    value.is_null() || python_json::word(value) == Some("NaN")
}

impl Kind {
    fn of(value: &Value, is_output: bool) -> Self {
        match value {
            Value::Bool(_) => Self::Bool,
            _ if let Some(whole) = value.as_i64() => {
                if whole.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS {
                    Self::Whole
                } else {
                    Self::Long
                }
            }
            // Ids of over 63 bits stay exact, as text.
            _ if value.is_f64() => Self::Number,
            Value::Array(items)
                if is_output && !items.is_empty() && items.iter().all(Value::is_f64) =>
            {
                Self::Vector
            }
            _ => Self::Text,
        }
    }

    /// The kind that holds both.
    fn or(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Whole | Self::Number, Self::Whole | Self::Number) => Self::Number,
            (Self::Whole | Self::Long, Self::Whole | Self::Long) => Self::Long,
            _ => Self::Text,
        }
    }

    fn field(self, name: &str) -> Result<TypePtr> {
        let plain = |name, physical| {
            Type::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL)
        };
        let group = |name, repetition, only: Type| {
            Type::group_type_builder(name)
                .with_repetition(repetition)
                .with_fields(vec![Arc::new(only)])
        };
        let field = match self {
            Self::Bool => plain(name, Physical::BOOLEAN).build(),
            Self::Whole | Self::Long => plain(name, Physical::INT64).build(),
            Self::Number => plain(name, Physical::DOUBLE).build(),
            Self::Text => {
                plain(name, Physical::BYTE_ARRAY).with_converted_type(ConvertedType::UTF8).build()
            }
            Self::Vector => {
                let element =
                    plain("element", Physical::FLOAT).with_repetition(Repetition::REQUIRED);
                let list = group("list", Repetition::REPEATED, element.build()?).build()?;
                group(name, Repetition::OPTIONAL, list)
                    .with_converted_type(ConvertedType::LIST)
                    .build()
            }
        };
        field.map(Arc::new)
    }

    fn write(self, cells: &[&Value], writer: &mut SerializedColumnWriter) -> Result<usize> {
        match self {
            Self::Bool => write_plain::<BoolType>(cells, writer, Value::as_bool),
            Self::Whole | Self::Long => write_plain::<Int64Type>(cells, writer, Value::as_i64),
            Self::Number => write_plain::<DoubleType>(cells, writer, python_json::number),
            Self::Text => {
                write_plain::<ByteArrayType>(cells, writer, |it| Some(cell(it).into_bytes().into()))
            }
            Self::Vector => {
                let (mut values, mut defined, mut repeated) = (Vec::new(), Vec::new(), Vec::new());
                for cell in cells {
                    let numbers = cell.as_array().map_or(&[][..], Vec::as_slice);
                    values.extend(numbers.iter().filter_map(Value::as_f64).map(|it| it as f32));
                    // A missing vector takes one place, at the lowest level of definition.
                    let places = numbers.len().max(1);
                    defined.resize(defined.len() + places, if numbers.is_empty() { 0 } else { 2 });
                    repeated.extend((0..places).map(|place| i16::from(place > 0)));
                }
                writer.typed::<FloatType>().write_batch(&values, Some(&defined), Some(&repeated))
            }
        }
    }
}

fn write_plain<T: DataType>(
    cells: &[&Value],
    writer: &mut SerializedColumnWriter,
    read: impl Fn(&Value) -> Option<T::T>,
) -> Result<usize> {
    let values: Vec<_> =
        cells.iter().map(|cell| if is_missing(cell) { None } else { read(cell) }).collect();
    let defined: Vec<_> = values.iter().map(|value| i16::from(value.is_some())).collect();
    let values: Vec<_> = values.into_iter().flatten().collect();
    writer.typed::<T>().write_batch(&values, Some(&defined), None)
}
