//! A Parquet row as JSON, with its values written as people write them.

use parquet::basic::{LogicalType, TimeUnit, Type as Physical};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;
use tasks::python_json;

pub fn object(row: parquet::record::Row, schema: Option<&Type>) -> Value {
    let column = |(index, (name, field)): (usize, (String, Field))| {
        let kind = schema.map(|schema| &schema.get_fields()[index]).filter(|it| is_respelt(it));
        let value = match (kind, &field) {
            (Some(kind), _) => respell(&field, kind),
            // Older writers do not mark their strings as such.
            (None, Field::Bytes(bytes)) if let Ok(text) = bytes.as_utf8() => text.into(),
            (None, _) => plain(&field),
        };
        (name, value)
    };
    row.into_columns().into_iter().enumerate().map(column).collect()
}

/// As the library writes it, except that the library would make an infinity null.
fn plain(field: &Field) -> Value {
    match field {
        Field::ListInternal(list) => list.elements().iter().map(plain).collect(),
        Field::Group(row) => row.get_column_iter().map(|(name, it)| (name, plain(it))).collect(),
        Field::MapInternal(map) => {
            let name = |key| match plain(key) {
                Value::String(name) => name,
                other => python_json::to_string(&other),
            };
            map.entries().iter().map(|(key, value)| (name(key), plain(value))).collect()
        }
        _ if let Some(number) = float(field).filter(|it| it.is_infinite()) => {
            python_json::infinity(number > 0.0)
        }
        _ => field.to_json_value(),
    }
}

fn float(field: &Field) -> Option<f64> {
    match *field {
        Field::Float16(number) => Some(number.into()),
        Field::Float(number) => Some(number.into()),
        Field::Double(number) => Some(number),
        _ => None,
    }
}

/// Whether it is or holds a type that the library does not write as people do.
pub fn is_respelt(kind: &Type) -> bool {
    match kind.get_basic_info().logical_type_ref() {
        _ if kind.is_group() => kind.get_fields().iter().any(|kind| is_respelt(kind)),
        Some(LogicalType::Timestamp(time)) => time.unit == TimeUnit::NANOS,
        Some(LogicalType::Time(time)) => time.unit == TimeUnit::NANOS,
        Some(LogicalType::Uuid) => true,
        _ if kind.get_physical_type() == Physical::FLOAT || is_bare_bytes(kind) => true,
        _ => kind.get_precision() > 0 && kind.get_scale() <= 0,
    }
}

/// Whether it is so many bytes with no stated meaning, as a hash is, or Polars' `Int128`.
fn is_bare_bytes(kind: &Type) -> bool {
    kind.get_physical_type() == Physical::FIXED_LEN_BYTE_ARRAY
        && kind.get_basic_info().logical_type_ref().is_none()
        && kind.get_precision() <= 0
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
        _ if !is_respelt(kind) => plain(field),
        (Field::ListInternal(list), _) => {
            list.elements().iter().map(|item| respell(item, kind)).collect()
        }
        (Field::Group(row), _) => {
            let first = row.get_column_iter().next().map_or("", |(name, _)| name);
            let members = row.get_column_iter().zip(members(kind, first));
            members.map(|((name, field), kind)| (name, respell(field, kind))).collect()
        }
        (Field::MapInternal(map), _) => {
            let [keys, values] = members(kind, "") else { return plain(field) };
            let entry = |(key, value): &(_, _)| {
                (wire::table::cell(&respell(key, keys)), respell(value, values))
            };
            map.entries().iter().map(entry).collect()
        }
        _ if kind.is_group() => {
            kind.get_fields().first().map_or(Value::Null, |it| respell(field, it))
        }
        // The shortest digits that give this float32 back, not those of the double that it widens to.
        (Field::Float(number), _) if number.is_finite() => {
            number.to_string().parse::<f64>().ok().into()
        }
        (Field::Decimal(_), _) => field.to_string().trim_end_matches('.').into(),
        (&Field::Long(nanos), Some(LogicalType::Time(_))) => {
            precise(Field::TimeMicros(nanos / 1000), nanos)
        }
        (&Field::Long(nanos), _) => precise(Field::TimestampMicros(nanos.div_euclid(1000)), nanos),
        (Field::Bytes(bytes), logical) => {
            let dashes: &[_] =
                if let Some(LogicalType::Uuid) = logical { &[4, 6, 8, 10] } else { &[] };
            let dash = |index| if dashes.contains(&index) { "-" } else { "" };
            let digits = |(index, byte)| format!("{}{byte:02x}", dash(index));
            bytes.data().iter().enumerate().map(digits).collect::<String>().into()
        }
        _ => plain(field),
    }
}
