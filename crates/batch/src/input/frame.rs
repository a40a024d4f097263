//! JSON as pandas writes a DataFrame by default: `{"column": {"0": cell, "1": cell}, …}`.
//!
//! Each column is read by a cursor of its own, so the file may be of any size.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead};

use wire::table::{INPUTS, PARAMETERS};
use wire::text::utf8;

use super::json::{self, Values};
use super::record::Rows;

/// Each takes an open file.
const MAX_COLUMNS: usize = 256;

#[derive(Clone, Copy)]
pub struct Shape {
    columns: usize,
    /// Whether its rows' labels say more than their order, and so are kept as a column, `index`.
    has_index: bool,
}

struct Cursor(Values);

impl Cursor {
    fn new(text: Box<dyn BufRead>) -> io::Result<Option<Self>> {
        let mut values = Values::new(text);
        Ok(values.pass(b'{')?.then_some(Self(values)))
    }

    /// Enters the next column, and gives its name as JSON. `None` if no object comes next.
    fn column(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(name) = self.0.member(b':')? else { return Ok(None) };
        Ok((self.0.pass(b':')? && self.0.pass(b'{')?).then_some(name))
    }

    /// The column's next label and cell, as JSON.
    fn cell(&mut self) -> io::Result<Option<[Vec<u8>; 2]>> {
        let Some(label) = self.0.member(b':')? else { return self.0.pass(b'}').map(|_| None) };
        self.0.pass(b':')?;
        Ok(self.0.member(b',')?.map(|cell| [label, cell]))
    }
}

/// The text's shape, if it is one such frame and not one record. Rows are known by
/// labels that are numbers, or that several columns share.
pub fn shape(text: Box<dyn BufRead>) -> io::Result<Option<Shape>> {
    let Some(mut cursor) = Cursor::new(text)? else { return Ok(None) };
    let mut count = 0;
    let mut labels = None;
    let mut are_numbers = true;
    let mut is_request = false;
    let mut has_index = false;
    while !cursor.0.pass(b'}')? {
        let Ok(Some(name)) = cursor.column() else { return Ok(None) };
        is_request |= [INPUTS, PARAMETERS]
            .iter()
            .any(|it| name.trim_ascii() == format!("\"{it}\"").as_bytes());
        let mut hasher = DefaultHasher::new();
        for row in 0u64.. {
            let Ok(cell) = cursor.cell() else { return Ok(None) };
            let Some([label, _]) = cell else { break };
            are_numbers &= label.iter().all(|byte| b"\"-0123456789 ".contains(byte));
            has_index |= label.trim_ascii() != format!("\"{row}\"").as_bytes();
            label.hash(&mut hasher);
        }
        if *labels.get_or_insert(hasher.finish()) != hasher.finish() {
            return Ok(None);
        }
        count += 1;
    }
    let is_frame = count > 0 && cursor.0.is_at_end()? && (are_numbers || count > 1 || !is_request);
    if is_frame && count > MAX_COLUMNS {
        let problem = format!("it is a DataFrame of {count} columns, and may have {MAX_COLUMNS}");
        return Err(io::Error::other(format!(r#"{problem}; save it with orient="records""#)));
    }
    Ok(is_frame.then_some(Shape { columns: count, has_index }))
}

/// The rows of a text that has this [`shape`].
pub fn rows<'a>(
    Shape { columns: count, has_index }: Shape,
    open: impl Fn() -> io::Result<Box<dyn BufRead>>,
) -> io::Result<Rows<'a>> {
    let changed = || io::Error::other("it changed while the job was reading it");
    let mut columns = Vec::new();
    for earlier in 0..count {
        let mut cursor = Cursor::new(open()?)?.ok_or_else(changed)?;
        for _ in 0..earlier {
            cursor.column()?;
            while cursor.cell()?.is_some() {}
        }
        columns.push((cursor.column()?.ok_or_else(changed)?, cursor));
    }
    let mut next = move |number| {
        let mut members = Vec::new();
        for (name, cursor) in &mut columns {
            let Some([label, cell]) = cursor.cell()? else { return Ok(None) };
            if has_index && members.is_empty() {
                members.push([b"\"index\":", &label[..]].concat());
            }
            members.push([&name[..], b":", &cell].concat());
        }
        let object = [b"{", &members.join(&b',')[..], b"}"].concat();
        Ok::<_, io::Error>(Some(json::row(number, json::within_limit(&object).and_then(utf8))))
    };
    Ok(Box::new((1..).map_while(move |number| next(number).transpose())))
}
