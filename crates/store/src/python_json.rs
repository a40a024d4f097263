//! JSON as Python's `json` reads and writes it: with the words `NaN`, `Infinity` and `-Infinity`.
//!
//! A [`Value`] holds only finite numbers, so each word is read as a stand-in just below the
//! largest float. No count or 32-bit float can be made of one. Code that takes an `f64` or shows
//! a value asks [`word`], or writes with [`to_string`].

use std::borrow::Cow;
use std::io;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::ser::{CompactFormatter, Formatter, Serializer};

const STAND_INS: [(&str, f64); 3] = [
    ("NaN", 1.797_693_101e308),
    ("Infinity", 1.797_693_102e308),
    ("-Infinity", -1.797_693_102e308),
];

/// Parses JSON that may hold `NaN` or `Infinity`. A text that does is copied first. Nesting is
/// limited as by `serde_json`.
pub fn from_slice<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    let finite = respell(text, |_, number| format!("{number:e} "));
    serde_json::from_slice(&finite).map_err(|error| {
        let Cow::Owned(_) = finite else { return error };
        drop(finite);
        // With numbers as short as the words, a mistake has the column that its author sees.
        let aligned = respell(text, |word, _| format!("{:<1$}", 0, word.len()));
        serde_json::from_slice::<IgnoredAny>(&aligned).err().unwrap_or(error)
    })
}

pub fn is_valid(text: &[u8]) -> bool {
    from_slice::<IgnoredAny>(text).is_ok()
}

/// About how many values a text holds, found without parsing it. Keys are not values.
pub fn count_values(text: &[u8]) -> usize {
    let mut count = 1;
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        count += usize::from(matches!(byte, b',' | b'[' | b'{'));
        at += if byte == b'"' { string_length(&text[at..]) } else { 1 };
    }
    count
}

/// Writes compact JSON, with each stand-in written as its word.
pub fn to_writer(writer: impl io::Write, value: &impl Serialize) -> serde_json::Result<()> {
    value.serialize(&mut Serializer::with_formatter(writer, Words))
}

pub fn to_string(value: &impl Serialize) -> String {
    let mut text = Vec::new();
    to_writer(&mut text, value).expect("every key is a string");
    String::from_utf8(text).expect("JSON is UTF-8")
}

/// The word that a value was read from, if it is a stand-in.
pub fn word(value: &Value) -> Option<&'static str> {
    word_for(value.as_f64()?)
}

/// The number that a value holds or stands in for.
pub fn number(value: &Value) -> Option<f64> {
    word(value).map_or(value.as_f64(), |word| word.parse().ok())
}

/// The stand-in for an infinity.
pub fn infinity(is_positive: bool) -> Value {
    STAND_INS[if is_positive { 1 } else { 2 }].1.into()
}

/// Whether there is no stand-in at any depth.
pub fn is_finite(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_finite),
        Value::Object(entries) => entries.values().all(is_finite),
        _ => word(value).is_none(),
    }
}

fn word_for(number: f64) -> Option<&'static str> {
    STAND_INS.iter().find(|&&(_, stand_in)| stand_in == number).map(|&(word, _)| word)
}

/// Replaces a word only where a value may start, so a text grows by a few bytes for each value.
fn respell(text: &[u8], spell: fn(&str, f64) -> String) -> Cow<'_, [u8]> {
    let mut respelt = Vec::new();
    let mut copied = 0;
    let mut may_start = true;
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        if may_start
            && matches!(byte, b'N' | b'I' | b'-')
            && let Some(&(word, number)) =
                STAND_INS.iter().find(|(word, _)| text[at..].starts_with(word.as_bytes()))
        {
            respelt.extend_from_slice(&text[copied..at]);
            respelt.extend_from_slice(spell(word, number).as_bytes());
            copied = at + word.len();
        }
        may_start = matches!(byte, b':' | b',' | b'[') || (may_start && byte.is_ascii_whitespace());
        at += if byte == b'"' { string_length(&text[at..]) } else { 1 };
    }
    if copied == 0 {
        return text.into();
    }
    respelt.extend_from_slice(&text[copied..]);
    respelt.into()
}

/// The length of the string at the start of `text`, with its quotes.
fn string_length(text: &[u8]) -> usize {
    let mut length = 1;
    while let Some(plain) = text.get(length..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        length += plain + 1;
        if text[length - 1] == b'"' {
            return length;
        }
        length += 1;
    }
    text.len()
}

struct Words;

impl Formatter for Words {
    fn write_f64<W: io::Write + ?Sized>(&mut self, writer: &mut W, number: f64) -> io::Result<()> {
        match word_for(number) {
            Some(word) => writer.write_all(word.as_bytes()),
            None => CompactFormatter.write_f64(writer, number),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> serde_json::Result<Value> {
        from_slice(text.as_bytes())
    }

    #[test]
    fn the_words_come_back_as_they_were_written() {
        for text in [
            "NaN",
            r#"{"a":NaN,"b":[Infinity,-Infinity,-1,0.5],"NaN":"x:NaN"}"#,
            r#"["\\",NaN,"\",NaN"]"#,
        ] {
            let value = read(text).unwrap();
            assert_eq!((to_string(&value).as_str(), is_finite(&value)), (text, false));
        }
        assert_eq!(read("[\n NaN , \": NaN\"]").unwrap()[1], ": NaN");
        assert!(is_finite(&read("[1.7976931348623157e308, 1e308]").unwrap()));
    }

    #[test]
    fn what_python_refuses_is_refused() {
        for text in ["nan", "-NaN", "NaN1", "NaNNaN", "1NaN", "+Infinity", "{NaN:1}", "\"\\"] {
            assert!(read(text).is_err(), "{text}");
        }
        assert!(read(&format!("{}NaN{}", "[".repeat(200), "]".repeat(200))).is_err());
        assert_eq!(read("[NaN, ?]").unwrap_err().column(), 7);
    }
}
