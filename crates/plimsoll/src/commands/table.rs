//! Columns of text, for people to read.

use serde_json::{Value, json};

pub struct Table {
    /// A heading that begins with `>` is over numbers, which are aligned right.
    pub headings: Vec<&'static str>,
    /// A row may end early.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn columns(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.headings.iter().map(|it| (it.trim_start_matches('>'), it.starts_with('>')))
    }

    pub fn json(&self) -> Value {
        let column = |(heading, is_numeric)| json!({"heading": heading, "is_numeric": is_numeric});
        json!({"columns": Vec::from_iter(self.columns().map(column)), "rows": self.rows})
    }

    pub fn text(&self) -> String {
        let headings = Vec::from_iter(self.columns().map(|(heading, _)| heading.to_owned()));
        let rows = || std::iter::once(&headings).chain(&self.rows);
        let width = |column| {
            rows().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max()
        };
        let widths = Vec::from_iter((0..headings.len()).filter_map(width));
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).zip(self.columns());
            let cells = cells.map(|((cell, &width), (_, is_numeric))| match is_numeric {
                true => format!("{cell:>width$}  "),
                false => format!("{cell:width$}  "),
            });
            format!("{}\n", cells.collect::<String>().trim_end())
        };
        rows().map(line).collect()
    }
}

/// An estimate, with a decimal only where whole numbers would be too coarse.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 9.95))
}
