//! Reads a finished job's lines.

use std::io::{self, BufRead, BufReader};

use serde_json::Value;

use crate::input::InputFile;

/// What each line has under `key`, and the line's length.
pub fn each(
    lines: &InputFile,
    key: &'static str,
) -> io::Result<impl Iterator<Item = io::Result<(Value, usize)>>> {
    Ok(BufReader::new(lines.read()?).lines().map(move |line| {
        let line = line?;
        let mut parsed: Value =
            tasks::python_json::from_slice(line.as_bytes()).map_err(io::Error::other)?;
        Ok((parsed[key].take(), line.len()))
    }))
}
