//! The `tojson` filter, which in transformers is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::python::invalid;

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

pub fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = match option("indent")? {
        Some(width) if width.is_number() => match width.as_usize() {
            Some(width @ ..=MAX_INDENT) => Some(" ".repeat(width)),
            _ => return Err(invalid(format!("indent is {width}; the limit is {MAX_INDENT}"))),
        },
        text => text.map(|text| text.to_string()),
    };
    let (comma, colon) = match option("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = option("ensure_ascii")?.or(ensure_ascii).is_some_and(|flag| flag.is_true());
    let sorted = option("sort_keys")?.is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    let mut writer = Writer { out: String::new(), indent, comma, colon, ascii, sorted };
    writer.value(value, 0)?;
    Ok(writer.out)
}

struct Writer {
    out: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sorted: bool,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.out += "null",
            ValueKind::Bool => write!(self.out, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(self.out, "{value}")?,
            ValueKind::Number => self.out += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.text(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable => self.container(value, false, depth)?,
            ValueKind::Map => self.container(value, true, depth)?,
            kind => {
                return Err(invalid(format!("a value that is {kind} cannot be written as JSON")));
            }
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, is_map: bool, depth: usize) -> Result<(), Error> {
        if depth == MAX_DEPTH {
            return Err(invalid(format!("JSON may nest {MAX_DEPTH} deep at most")));
        }
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sorted {
            items.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.text(&item.to_string())?;
                self.out += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn text(&mut self, text: &str) -> Result<(), Error> {
        for letter in serde_json::to_string(text).map_err(invalid)?.chars() {
            if self.ascii && letter > '~' {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    write!(self.out, "\\u{unit:04x}")?;
                }
            } else {
                self.out.push(letter);
            }
        }
        Ok(())
    }
}

/// Rust picks the same digits and notation as Python, but writes `1e-5` for `1e-05`.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}
