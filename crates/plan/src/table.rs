//! Reads the tables that are compiled in.

use std::str::{FromStr, Split};

/// The cells of a row, from left to right.
pub struct Cells(Split<'static, char>);

impl Cells {
    pub fn text(&mut self) -> Option<&'static str> {
        self.0.next()
    }

    pub fn parse<T: FromStr>(&mut self) -> Option<T> {
        self.text()?.parse().ok()
    }

    /// A figure that the table gives in billions.
    pub fn billions(&mut self) -> Option<f64> {
        Some(self.parse::<f64>()? * 1e9)
    }
}

/// Every row below the header.
pub fn rows<T>(csv: &'static str, read: impl Fn(&mut Cells) -> Option<T>) -> Vec<T> {
    let row = |line: &'static str| read(&mut Cells(line.split(','))).expect("it is well formed");
    csv.lines().skip(1).map(row).collect()
}
