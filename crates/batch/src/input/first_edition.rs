//! The encoding in which a job of the first edition has read its input, and must go on reading.
//! Its progress does not say which that was.

use std::io;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use wire::text::{Line, Lines, decoded};

use super::file::{InputFile, head};

pub fn encoding(file: &InputFile) -> io::Result<&'static Encoding> {
    match head(file.unpacked()?, 4)?[..] {
        [1..=255, 0, _, 0] => return Ok(UTF_16LE),
        [0, 1..=255, 0, _] => return Ok(UTF_16BE),
        _ => {}
    }
    let mut sample = Vec::new();
    for line in Lines::new(decoded(file.unpacked()?, UTF_8)) {
        let Line { bytes, cut: false, .. } = line? else { continue };
        if !bytes.is_ascii() && std::str::from_utf8(&bytes).is_ok() {
            return Ok(UTF_8);
        } else if !bytes.is_ascii() && sample.len() < 64 << 10 {
            sample.extend(bytes.into_iter().chain([b'\n']));
        }
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, true);
    let guess = detector.guess(None, Utf8Detection::Deny);
    Ok(if guess.decode(&sample).0 == WINDOWS_1252.decode(&sample).0 { WINDOWS_1252 } else { UTF_8 })
}
