//! How a vocabulary writes bytes.

use serde_json::Value;

use super::{byte_level, stages};

pub enum Spelling {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Text with `▁` for a space, and perhaps `<0x0A>` for a byte, as in SentencePiece.
    Pieces { byte_fallback: bool },
}

impl Spelling {
    /// The spelling that a decoder, in the form of `tokenizer.json`, undoes.
    pub fn of(decoder: &Value) -> Self {
        let has = |kind: &str| stages::steps(decoder, "decoders").any(|step| step["type"] == kind);
        match has("ByteLevel") {
            true => Self::ByteLevel,
            false => Self::Pieces { byte_fallback: has("ByteFallback") },
        }
    }

    pub fn bytes(&self, token: &str) -> Vec<u8> {
        match (self, self.fallback_byte(token)) {
            (Self::ByteLevel, _) => byte_level::bytes(token).unwrap_or_else(|| token.into()),
            (_, Some(byte)) => vec![byte],
            (_, None) => token.replace('▁', " ").into(),
        }
    }

    pub fn fallback_byte(&self, token: &str) -> Option<u8> {
        let Self::Pieces { byte_fallback: true } = self else { return None };
        let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|text| text.len() == 2)?;
        u8::from_str_radix(digits, 16).ok()
    }
}
