//! A float32 array with a row for each record. That of a record in error is NaN.

use std::io::{self, Write};

use super::rows::each;
use crate::gist;
use crate::input::InputFile;

/// The magic, and version 1.0.
const OPENING: &[u8] = b"\x93NUMPY\x01\x00";
const ALIGNMENT: usize = 64;

pub fn write(lines: &InputFile, rows: u64, into: &mut dyn Write) -> io::Result<()> {
    let vectors =
        || each(lines, "output").map(|all| all.map(|line| line.map(|it| gist::vector(&it.0))));
    let width = vectors()?.find_map(Result::transpose).transpose()?.map_or(0, |it| it.len());
    let header =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width}), }}");
    let before = OPENING.len() + size_of::<u16>();
    let length = (before + header.len() + 1).next_multiple_of(ALIGNMENT) - before;
    into.write_all(&[OPENING, &(length as u16).to_le_bytes()].concat())?;
    writeln!(into, "{header:0$}", length - 1)?;
    for (row, vector) in vectors()?.enumerate() {
        let vector = vector?.unwrap_or_else(|| vec![f64::NAN; width]);
        if vector.len() != width {
            let problem =
                format!("row {row} has {} numbers, and the first has {width}", vector.len());
            return Err(io::Error::other(format!("{problem}; the answers are in {}", lines.name)));
        }
        into.write_all(&Vec::from_iter(
            vector.into_iter().flat_map(|it| (it as f32).to_le_bytes()),
        ))?;
    }
    Ok(())
}
