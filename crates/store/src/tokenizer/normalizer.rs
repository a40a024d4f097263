//! Normalizing as SentencePiece itself does, which Marian needs.
//!
//! The library's `Precompiled` replaces a whole grapheme by the rule for its shortest prefix, and
//! so drops the second of two combining marks. SentencePiece takes the longest rule that matches.

use super::proto::NormalizerSpec;

pub struct Normalizer {
    /// A double-array trie of what the rules replace. A leaf is a place in `replacements`.
    trie: Vec<u32>,
    /// The replacement strings, each ending with a NUL.
    replacements: String,
    adds_prefix: bool,
    squeezes_spaces: bool,
}

/// A text with `▁` for each space.
#[derive(Default)]
pub struct Normalized {
    pub text: String,
    /// The offset in the original text of each normalized byte, and of the end.
    pub origins: Vec<usize>,
}

impl Normalized {
    fn push(&mut self, character: char, origin: usize) {
        self.text.push(if character == ' ' { '▁' } else { character });
        self.origins.resize(self.text.len(), origin);
    }
}

impl Normalizer {
    pub fn new(spec: &NormalizerSpec) -> tokenizers::Result<Self> {
        // The trie's length in bytes, the trie, and the replacements.
        let (trie, replacements) = match spec.precompiled_charsmap().split_first_chunk() {
            None => Default::default(),
            Some((length, rest)) => rest
                .split_at_checked(u32::from_le_bytes(*length) as usize)
                .ok_or("its map of characters is cut short")?,
        };
        Ok(Self {
            trie: trie.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            replacements: std::str::from_utf8(replacements)?.into(),
            adds_prefix: spec.add_dummy_prefix(),
            squeezes_spaces: spec.remove_extra_whitespaces(),
        })
    }

    pub fn normalize(&self, text: &str) -> Normalized {
        let mut normalized = Normalized::default();
        let mut drops_spaces = self.squeezes_spaces;
        let mut at = 0;
        while let Some(first) = text[at..].chars().next() {
            let unchanged = (first.len_utf8(), &text[at..at + first.len_utf8()]);
            let (length, new) = self.longest_rule(&text[at..]).unwrap_or(unchanged);
            let new = if drops_spaces { new.trim_start_matches(' ') } else { new };
            if self.adds_prefix && normalized.text.is_empty() {
                normalized.push(' ', at);
            }
            for character in new.chars() {
                normalized.push(character, at);
                drops_spaces = self.squeezes_spaces && character == ' ';
            }
            at += length;
        }
        normalized.origins.push(at);
        if self.squeezes_spaces {
            normalized.text.truncate(normalized.text.trim_end_matches('▁').len());
        }
        normalized
    }

    /// How many bytes at the start of `text` a rule replaces, and by what.
    fn longest_rule(&self, text: &str) -> Option<(usize, &str)> {
        // A unit has its byte in the lowest eight bits, and in the ninth whether a rule ends there.
        // The rest says where its children are. A leaf has the highest bit set, and so no byte.
        const LEAF: u32 = 1 << 31;
        let children = |unit: u32| (unit >> 10 << if unit & 0x200 == 0 { 0 } else { 8 }) as usize;
        let mut node = children(*self.trie.first()?);
        let mut longest = None;
        for (byte, length) in text.bytes().zip(1..).take_while(|&(byte, _)| byte != 0) {
            node ^= usize::from(byte);
            let is_child = |unit: &&u32| **unit & (LEAF | 0xff) == u32::from(byte);
            let Some(&unit) = self.trie.get(node).filter(is_child) else { break };
            node ^= children(unit);
            if unit & 0x100 != 0 && text.is_char_boundary(length) {
                longest = Some((length, self.trie.get(node)? & !LEAF));
            }
        }
        let (length, place) = longest?;
        Some((length, self.replacements.get(place as usize..)?.split('\0').next()?))
    }
}
