//! From a file's bytes to lines of UTF-8.

use std::io::{self, BufRead, BufReader, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::file::InputFile;
use super::{MAX_RECORD_BYTES, too_large};

const GZIP: &[u8] = b"\x1f\x8b";
const BUFFER_BYTES: usize = 64 << 10;

pub type Text = Box<dyn BufRead>;

/// The first bytes of something.
pub fn head(reader: impl Read, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn unpacked(file: &InputFile) -> io::Result<Box<dyn Read>> {
    if head(file.read()?, GZIP.len())? == GZIP {
        return Ok(Box::new(MultiGzDecoder::new(file.read()?)));
    }
    Ok(Box::new(file.read()?))
}

/// What should be UTF-8 is not checked here, so that a bad byte spoils only its own record.
pub fn decoded(file: &InputFile, encoding: &'static Encoding) -> io::Result<Text> {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(Some(encoding).filter(|&encoding| encoding != UTF_8));
    builder.strip_bom(true).utf8_passthru(true);
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, builder.build(unpacked(file)?))))
}

/// Of the encodings that bytes cannot prove, only Windows-1252 is taken unasked.
pub fn detect(file: &InputFile, given: Option<&'static Encoding>) -> io::Result<&'static Encoding> {
    let start = head(unpacked(file)?, 4)?;
    match (Encoding::for_bom(&start).map(|(marked, _)| marked).or(given), &start[..]) {
        (Some(encoding), _) => return Ok(encoding),
        (None, [1..=255, 0, _, 0]) => return Ok(UTF_16LE),
        (None, [0, 1..=255, 0, _]) => return Ok(UTF_16BE),
        _ => {}
    }
    let mut sample = Vec::new();
    for line in Lines::new(decoded(file, UTF_8)?) {
        let Line { bytes, cut: false, .. } = line? else { continue };
        if !bytes.is_ascii() && std::str::from_utf8(&bytes).is_ok() {
            return Ok(UTF_8);
        } else if !bytes.is_ascii() && sample.len() < BUFFER_BYTES {
            sample.extend(bytes.into_iter().chain([b'\n']));
        }
    }
    if sample.is_empty() {
        return Ok(UTF_8);
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, true);
    let (name, guess) = (&file.name, detector.guess(None, Utf8Detection::Deny));
    if guess.decode(&sample).0 == WINDOWS_1252.decode(&sample).0 {
        tracing::warn!("{name} is not UTF-8, and is read as Windows-1252; --encoding overrides");
        return Ok(WINDOWS_1252);
    }
    tracing::warn!("{name} has lines that are not UTF-8; try --encoding {}", guess.name());
    Ok(UTF_8)
}

pub fn utf8(bytes: &[u8]) -> Result<&str, String> {
    std::str::from_utf8(bytes)
        .map_err(|_| "the text is not UTF-8. Name its encoding with --encoding.".into())
}

#[derive(Clone)]
pub struct Line {
    /// From 1.
    pub number: usize,
    pub bytes: Vec<u8>,
    /// Whether it was longer than a record may be.
    pub cut: bool,
}

impl Line {
    pub fn text(&self) -> Result<&str, String> {
        if self.cut { Err(too_large()) } else { utf8(&self.bytes) }
    }

    pub fn is_blank(&self) -> bool {
        !self.cut && self.bytes.trim_ascii().is_empty()
    }
}

/// Lines that end with LF, CRLF or CR, in any mixture.
pub struct Lines {
    text: Text,
    number: usize,
}

impl Lines {
    pub fn new(text: Text) -> Self {
        Self { text, number: 0 }
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        if self.text.fill_buf()?.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        let mut line = Line { number: self.number, bytes: Vec::new(), cut: false };
        loop {
            let buffer = self.text.fill_buf()?;
            let length = memchr::memchr2(b'\n', b'\r', buffer).unwrap_or(buffer.len());
            line.cut |= line.bytes.len() + length > MAX_RECORD_BYTES;
            if !line.cut {
                line.bytes.extend_from_slice(&buffer[..length]);
            }
            let (ending, at_end) = (buffer.get(length).copied(), buffer.is_empty());
            self.text.consume(length + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.text.fill_buf()?.starts_with(b"\n") {
                self.text.consume(1);
            }
            if ending.is_some() || at_end {
                return Ok(Some(line));
            }
        }
    }
}

impl Iterator for Lines {
    type Item = io::Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
