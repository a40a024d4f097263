//! A file with holes in a pax archive, as macOS's tar and `tar --sparse --format=posix` store it.
//!
//! The entry holds only the file's runs of data. The map of where they belong is in its pax header
//! in versions 0.0 and 0.1 of GNU's format, and before the data in 1.0. The `tar` crate reads neither.

use std::io::{self, Read};

use tar::Entry;

const BLOCK_BYTES: usize = 512;
const MAX_RUNS: u64 = 1 << 19;
const MAX_DIGITS: usize = 20;

#[derive(Default)]
pub struct Sparse {
    /// The file's own name. The entry's is then one for readers that know no holes.
    name: Option<Vec<u8>>,
    bytes: u64,
    /// The entry's size.
    stored_bytes: u64,
    /// Each run's offset and length, in turn.
    map: Vec<u64>,
    is_map_in_data: bool,
}

impl Sparse {
    /// `None` if the entry is of another kind.
    pub fn of(entry: &mut Entry<impl Read>) -> io::Result<Option<Self>> {
        let stored_bytes = entry.size();
        let mut sparse = None;
        if !entry.header().entry_type().is_file() {
            return Ok(None);
        }
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let Some(key) = record.key_bytes().strip_prefix(b"GNU.sparse.") else { continue };
            let sparse = sparse.get_or_insert_with(|| Self { stored_bytes, ..Self::default() });
            let value = record.value_bytes();
            match key {
                b"name" => sparse.name = Some(value.into()),
                b"size" | b"realsize" => sparse.bytes = number(value)?,
                b"offset" | b"numbytes" | b"map" => {
                    for text in value.split(|&byte| byte == b',') {
                        sparse.map.push(number(text)?);
                    }
                }
                b"major" if number(value)? > 1 => return Err(bad("is of an unknown version")),
                b"major" => sparse.is_map_in_data = value == b"1",
                _ => {}
            }
        }
        Ok(sparse)
    }

    pub fn name(&self) -> Option<&[u8]> {
        self.name.as_deref()
    }

    /// The file's size, with its holes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The file's bytes, given the entry's.
    pub fn fill<R: Read>(self, entry: R) -> io::Result<impl Read> {
        let mut data = entry.take(self.stored_bytes);
        let map = if self.is_map_in_data { read_map(&mut data)? } else { self.map };
        let (runs, []) = map.as_chunks() else { return Err(bad("lacks a length")) };
        let mut ends = Vec::new();
        let mut held = 0;
        for &[offset, length] in runs {
            let end = offset.checked_add(length).filter(|&end| end <= self.bytes);
            let end = end.filter(|_| ends.last().is_none_or(|&last| last <= offset));
            ends.extend([offset, end.ok_or_else(|| bad("has a run out of place"))?]);
            held += length;
        }
        if held != data.limit() {
            return Err(bad("does not agree with the entry's size"));
        }
        ends.push(self.bytes);
        Ok(Filled { data, ends, index: 0, position: 0 })
    }
}

/// Decimal numbers, one to a line: the count of runs, and then the map. Zeros fill the last block.
fn read_map(data: &mut impl Read) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut line = Vec::new();
    loop {
        let mut block = [0; BLOCK_BYTES];
        data.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' && line.len() <= MAX_DIGITS {
                line.push(byte);
                continue;
            }
            numbers.push(number(&line)?);
            line.clear();
            if numbers[0] > MAX_RUNS {
                return Err(bad(&format!("has over {MAX_RUNS} runs")));
            } else if numbers.len() as u64 > 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

fn number(text: &[u8]) -> io::Result<u64> {
    let text = str::from_utf8(text).ok().filter(|text| text.len() <= MAX_DIGITS);
    text.and_then(|text| text.parse().ok()).ok_or_else(|| bad("holds what is not a number"))
}

fn bad(problem: &str) -> io::Error {
    io::Error::other(format!("the map of this sparse file {problem}"))
}

struct Filled<R> {
    data: R,
    /// Where each stretch of the file ends. Holes and runs alternate, and a hole comes first.
    ends: Vec<u64>,
    index: usize,
    position: u64,
}

impl<R: Read> Read for Filled<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ends.get(self.index) == Some(&self.position) {
            self.index += 1;
        }
        let left = self.ends.get(self.index).map_or(0, |end| end - self.position);
        let count = match self.index % 2 {
            0 => io::repeat(0).take(left).read(buffer)?,
            _ => (&mut self.data).take(left).read(buffer)?,
        };
        self.position += count as u64;
        Ok(count)
    }
}
