//! Where bytes become text.
//!
//! A byte-order mark wins over any other encoding, and is dropped. What should be UTF-8 already is
//! not checked here, so that a bad byte spoils only the record that holds it.

mod lines;

use std::io::{self, BufRead, BufReader, Read};
use std::str::Utf8Chunk;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
pub use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

pub use lines::{Line, Lines, MAX_RECORD_BYTES, Unreadable, utf8};

const BUFFER_BYTES: usize = 64 << 10;

/// The encoding of a file that names none, from a buffer of its lines that are not ASCII.
pub fn detect(bytes: impl Read) -> io::Result<&'static Encoding> {
    let mut text = decoded(bytes, UTF_8);
    let mut sample = Vec::new();
    while sample.len() < BUFFER_BYTES {
        let start = sample.len();
        if text.by_ref().take(BUFFER_BYTES as u64).read_until(b'\n', &mut sample)? == 0 {
            break;
        }
        if sample[start..].is_ascii() {
            sample.truncate(start);
        }
    }
    // The detector rules UTF-8 out at one bad byte, which would garble every other record.
    let count = |of: fn(Utf8Chunk) -> usize| sample.utf8_chunks().map(of).sum::<usize>();
    let sound = count(|chunk| chunk.valid().chars().filter(|it| !it.is_ascii()).count());
    if sound >= count(|chunk| usize::from(!chunk.invalid().is_empty())) {
        return Ok(UTF_8);
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let is_whole = sample.len() < BUFFER_BYTES;
    // A last line may lack its line break, without which a cut character would not show.
    sample.extend(is_whole.then_some(b'\n'));
    detector.feed(&sample, is_whole);
    // The detector leans to the encoding of a site's country, and this one's is Windows-1252.
    Ok(detector.guess(Some(b"fr"), Utf8Detection::Deny))
}

/// A stream as UTF-8.
pub fn decoded<R: Read>(bytes: R, encoding: &'static Encoding) -> impl BufRead + use<R> {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(Some(encoding).filter(|&encoding| encoding != UTF_8));
    builder.bom_override(true).strip_bom(true).utf8_passthru(encoding == UTF_8);
    BufReader::with_capacity(BUFFER_BYTES, builder.build(bytes))
}

/// A body as UTF-8, or the encoding that it is not valid in.
pub fn decode(mut bytes: Vec<u8>, given: &'static Encoding) -> Result<Vec<u8>, &'static Encoding> {
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((given, 0));
    bytes.drain(..mark);
    if encoding == UTF_8 {
        return Ok(bytes);
    }
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes);
    Ok(text.ok_or(encoding)?.into_owned().into_bytes())
}

/// The memory that [`decode`] adds. One byte may become three.
pub fn decoding_cost(bytes: &[u8], given: &'static Encoding) -> usize {
    let encoding = Encoding::for_bom(bytes).map_or(given, |(marked, _)| marked);
    if encoding == UTF_8 { 0 } else { 3 * bytes.len() }
}

/// A user's text, short enough for a message.
pub fn excerpt(text: &str, most_bytes: usize) -> String {
    let end = text.floor_char_boundary(most_bytes);
    format!("{}{}", &text[..end], if end < text.len() { "..." } else { "" })
}

#[cfg(test)]
mod tests {
    use encoding_rs::{SHIFT_JIS, WINDOWS_1251, WINDOWS_1252};

    use super::*;

    fn read(bytes: &[u8]) -> String {
        io::read_to_string(decoded(bytes, detect(bytes).unwrap())).unwrap()
    }

    #[test]
    fn what_excel_and_notepad_save_is_read_unasked() {
        let texts =
            "café|£5|naïve|It’s “fine” – ok…|Größe|mañana|São João|5 €|à la|20 °C|Ærø|½ cup";
        for text in texts.split('|') {
            let marked = format!("\u{feff}{text}");
            for bytes in [
                text.into(),
                WINDOWS_1252.encode(text).0.into(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                marked.into_bytes(),
            ] {
                assert_eq!(read(&bytes), text);
            }
        }
    }

    #[test]
    fn utf_8_stays_so_despite_a_long_line_or_a_bad_byte() {
        for start in ["", "a", "ab"] {
            let text = format!("{start}{}", "今日はいい天気ですね。".repeat(3000));
            assert_eq!(read(text.as_bytes()), text);
        }
        let damaged = [b"inputs\n\xe6\x9c\n", "Größe\n".as_bytes()].concat();
        assert_eq!(detect(&damaged[..]).unwrap(), UTF_8);
    }

    #[test]
    fn a_mark_wins_over_the_encoding_that_is_given() {
        let marked = "\u{feff}é".as_bytes();
        assert_eq!(io::read_to_string(decoded(marked, WINDOWS_1251)).unwrap(), "é");
        assert_eq!(decode(marked.into(), WINDOWS_1251).unwrap(), "é".as_bytes());
    }

    #[test]
    fn other_encodings_are_detected_too() {
        for (encoding, text) in [
            (WINDOWS_1251, "Привет, как твои дела сегодня?"),
            (SHIFT_JIS, "今日はいい天気ですね。"),
        ] {
            assert_eq!(read(&encoding.encode(text).0), text);
        }
    }
}
