//! A piece of an answer that has been written, in the format that the caller wants.

use serde::Serialize;
use serde_json::Value;
use tasks::{cost, python_json};

use crate::format::Format;

/// A name and a cell in their vectors, with the allocator's share.
const CELL_BYTES: usize = 96;

pub enum Part {
    /// Compact. Bare numbers are JSON in a table too.
    Json(String),
    /// A row of a table. In plain text its one cell is the text that the result is about, and
    /// in headed JSON Lines the whole object.
    Row {
        names: Vec<&'static str>,
        cells: Vec<String>,
    },
    /// Little-endian doubles.
    Array {
        shape: Vec<usize>,
        bytes: Vec<u8>,
    },
    List(Vec<Part>),
}

impl Part {
    pub fn json(value: &impl Serialize) -> Self {
        let mut json = python_json::to_string(value);
        json.shrink_to_fit();
        Self::Json(json)
    }

    /// Rows of `width` floats as Python prints them, with all the digits of a double.
    pub fn floats(values: &[f32], width: Option<usize>) -> Self {
        struct Doubles<'a>(&'a [f32]);
        impl Serialize for Doubles<'_> {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(self.0.iter().copied().map(f64::from))
            }
        }
        let mut json = Vec::with_capacity(values.len() * cost::FLOAT);
        let written = match width {
            Some(width) => serde_json::to_writer(
                &mut json,
                &[Vec::from_iter(values.chunks(width).map(Doubles))],
            ),
            None => serde_json::to_writer(&mut json, &Doubles(values)),
        };
        written.expect("memory takes any write");
        json.shrink_to_fit();
        Self::Json(String::from_utf8(json).expect("JSON is UTF-8"))
    }

    /// The memory that it takes, which for JSON is its length.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(json) => json.len(),
            Self::Row { names, cells } => {
                names.len() * CELL_BYTES + cells.iter().map(String::len).sum::<usize>()
            }
            Self::Array { bytes, .. } => bytes.len(),
            Self::List(parts) => 2 + parts.iter().map(|part| part.bytes() + 1).sum::<usize>(),
        }
    }

    /// The items of a list, or else the part itself.
    pub fn into_items(self) -> Vec<Self> {
        if let Self::List(items) = self { items } else { vec![self] }
    }

    /// For a part that holds only JSON.
    pub fn into_json(self) -> String {
        if let Self::Json(json) = self {
            return json;
        }
        let mut json = String::with_capacity(self.bytes());
        self.append_to(&mut json);
        json
    }

    fn append_to(self, text: &mut String) {
        match self {
            Self::Json(json) => *text += &json,
            Self::List(parts) => {
                text.push('[');
                for (index, part) in parts.into_iter().enumerate() {
                    text.extend((index > 0).then_some(','));
                    part.append_to(text);
                }
                text.push(']');
            }
            Self::Row { cells, .. } => text.extend(cells),
            Self::Array { .. } => *text += "null",
        }
    }
}

impl Format {
    pub(crate) fn is_json(self) -> bool {
        !matches!(self, Self::Csv | Self::Text)
    }

    /// A list within the answer to one input. JSON is joined at once, since that is smaller.
    pub(crate) fn list(self, parts: impl Iterator<Item = Part>) -> Part {
        let list = Part::List(parts.collect());
        if self.is_json() && self != Self::HeadedJsonLines {
            Part::Json(list.into_json())
        } else {
            list
        }
    }

    pub(crate) fn record(self) -> Record {
        Record { format: self, json: Vec::new(), names: Vec::new(), cells: Vec::new() }
    }
}

/// One result that is being written: an object in JSON, or a row of a table.
pub struct Record {
    format: Format,
    json: Vec<u8>,
    names: Vec<&'static str>,
    cells: Vec<String>,
}

impl Record {
    fn field(
        mut self,
        name: &'static str,
        json: impl FnOnce(&mut Vec<u8>),
        cell: impl FnOnce() -> String,
    ) -> Self {
        if self.format.is_json() {
            let opening = if self.json.is_empty() { "{\"" } else { ",\"" };
            self.json.extend([opening, name, "\":"].into_iter().flat_map(str::bytes));
            json(&mut self.json);
            self.names.extend((self.format == Format::HeadedJsonLines).then_some(name));
        } else {
            self.cells.extend((self.format == Format::Csv || self.names.is_empty()).then(cell));
            self.names.push(name);
        }
        self
    }

    pub fn text(self, name: &'static str, text: &str) -> Self {
        self.field(name, |json| write(json, &text), || text.into())
    }

    /// A field that is JSON in a cell too.
    pub fn json(self, name: &'static str, value: &impl Serialize) -> Self {
        self.field(name, |json| write(json, value), || python_json::to_string(value))
    }

    pub fn maybe(self, name: &'static str, value: Option<impl Serialize>) -> Self {
        match value {
            Some(value) => self.json(name, &value),
            None => self,
        }
    }

    /// A field that may be text or a number, as a label may.
    pub fn value(self, name: &'static str, value: &Value) -> Self {
        self.field(name, |json| write(json, value), || crate::table::cell(value))
    }

    /// A score with all the digits of a double, as Python prints it.
    pub fn score(self, score: f32) -> Self {
        self.json("score", &f64::from(score))
    }

    /// A field whose JSON has been written already.
    pub fn part(self, name: &'static str, part: Part) -> Self {
        let text = part.into_json();
        let append = |json: &mut Vec<u8>| {
            // With room for the few fields that follow, so that a long text is not moved again.
            json.reserve_exact(text.len() + 1024);
            json.extend_from_slice(text.as_bytes());
        };
        self.field(name, append, || text.clone())
    }

    /// Says which text the result is about, if that is not its first field.
    pub fn about(mut self, text: &str) -> Self {
        if self.format == Format::Text {
            self.cells = vec![text.into()];
        }
        self
    }

    pub fn end(self) -> Part {
        let Self { format, mut json, names, cells } = self;
        if !format.is_json() {
            return Part::Row { names, cells };
        }
        json.reserve_exact(1);
        json.push(b'}');
        json.shrink_to_fit();
        let json = String::from_utf8(json).expect("JSON is UTF-8");
        if names.is_empty() { Part::Json(json) } else { Part::Row { names, cells: vec![json] } }
    }
}

fn write(json: &mut Vec<u8>, value: &impl Serialize) {
    // A chat that is echoed may hold a `NaN` of the caller's.
    python_json::to_writer(json, value).expect("every key is a string");
}
