//! The Unigram model, over a sorted list of its pieces.
//!
//! The library's own has a hash map in each node of a trie, which takes 28 MiB for T5. This one
//! takes 2 MiB and splits every text in the same way, ties included.

use tokenizers::{Result, Token};

/// How much less likely than the rarest piece an unknown character is.
const UNKNOWN_PENALTY: f64 = 10.0;
const NO_UNKNOWN: &str = "it has a character that the vocabulary lacks, and no token for such";

pub struct Unigram {
    /// Each piece and its score, indexed by id.
    pieces: Vec<(String, f64)>,
    /// The ids in the order of their pieces. Of equal pieces, only the last.
    sorted: Vec<u32>,
    unknown: Option<u32>,
    unknown_score: f64,
    byte_fallback: bool,
    sums_in_float32: bool,
}

/// The last piece of the best split of the text up to some point.
#[derive(Clone, Copy)]
struct Link {
    start: usize,
    id: u32,
    score: f64,
}

impl Unigram {
    pub fn new(
        pieces: Vec<(String, f64)>,
        unknown: Option<usize>,
        byte_fallback: bool,
    ) -> Result<Self> {
        if unknown.is_some_and(|id| id >= pieces.len()) {
            return Err("`unk_id` is outside the vocabulary".into());
        }
        let mut sorted: Vec<u32> = (0..pieces.len().try_into()?).rev().collect();
        sorted.sort_by_key(|&id| &pieces[id as usize].0);
        sorted.dedup_by_key(|&mut id| &pieces[id as usize].0);
        let rarest = pieces.iter().map(|&(_, score)| score).fold(f64::INFINITY, f64::min);
        let unknown = unknown.map(|id| id as u32);
        let unknown_score = rarest - UNKNOWN_PENALTY;
        Ok(Self { pieces, sorted, unknown, unknown_score, byte_fallback, sums_in_float32: false })
    }

    /// Sums scores in float32, as SentencePiece does and the `tokenizers` crate does not. The
    /// rounding decides between splits that tie.
    pub fn sum_in_float32(&mut self) {
        self.sums_in_float32 = true;
        self.unknown_score = (self.unknown_score as f32).into();
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, id: u32) -> Option<&str> {
        self.pieces.get(id as usize).map(|(piece, _)| piece.as_str())
    }

    pub fn id(&self, piece: &str) -> Option<u32> {
        let index = self.sorted.binary_search_by_key(&piece.as_bytes(), |&id| self.bytes(id));
        index.ok().map(|index| self.sorted[index])
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for offsets in self.split(text)? {
            let part = &text[offsets.0..offsets.1];
            let known = |piece: String| Some(Token::new(self.id(&piece)?, piece, offsets));
            let spelled = || -> Option<Vec<_>> {
                part.bytes().map(|byte| known(format!("<0x{byte:02X}>"))).collect()
            };
            if let Some(token) = known(part.into()) {
                tokens.push(token);
            } else if let Some(bytes) = self.byte_fallback.then(spelled).flatten() {
                tokens.extend(bytes);
            } else {
                tokens.push(Token::new(self.unknown.ok_or(NO_UNKNOWN)?, part.into(), offsets));
            }
        }
        Ok(tokens)
    }

    /// The likeliest split, by Viterbi's algorithm. A run of unknown characters is one part.
    fn split(&self, text: &str) -> Result<Vec<(usize, usize)>> {
        let mut best: Vec<Option<Link>> = vec![None; text.len() + 1];
        for (start, character) in text.char_indices() {
            let before = best[start].map_or(0.0, |link| link.score);
            let width = character.len_utf8();
            let mut offer = |length: usize, id: Option<u32>, score: f64| -> Result<()> {
                let sum = score + before;
                let score = if self.sums_in_float32 { (sum as f32).into() } else { sum };
                let end = &mut best[start + length];
                if end.is_none_or(|rival| score > rival.score) {
                    *end = Some(Link { start, id: id.ok_or(NO_UNKNOWN)?, score });
                }
                Ok(())
            };
            let mut is_known = false;
            for (length, id) in self.prefixes(&text.as_bytes()[start..]) {
                is_known |= length == width;
                offer(length, Some(id), self.pieces[id as usize].1)?;
            }
            if !is_known {
                offer(width, self.unknown, self.unknown_score)?;
            }
        }
        let mut parts = Vec::new();
        let mut end = text.len();
        let mut was_unknown = false;
        while let Some(Link { start, id, .. }) = best[end] {
            let is_unknown = Some(id) == self.unknown;
            match parts.last_mut() {
                Some((later, _)) if is_unknown && was_unknown => *later = start,
                _ => parts.push((start, end)),
            }
            (end, was_unknown) = (start, is_unknown);
        }
        parts.reverse();
        Ok(parts)
    }

    /// The length and id of each piece that `text` starts with, shortest first.
    fn prefixes(&self, text: &[u8]) -> impl Iterator<Item = (usize, u32)> {
        let mut range = &self.sorted[..];
        let narrow = move |(at, byte): (usize, &u8)| {
            range = &range[range.partition_point(|&id| self.bytes(id).get(at) < Some(byte))..];
            range = &range[..range.partition_point(|&id| self.bytes(id).get(at) == Some(byte))];
            Some((at + 1, *range.first()?))
        };
        let shortest = text.iter().enumerate().map_while(narrow);
        shortest.filter(|&(length, id)| self.bytes(id).len() == length)
    }

    fn bytes(&self, id: u32) -> &[u8] {
        self.pieces[id as usize].0.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use tokenizers::Model;
    use tokenizers::models::unigram::Unigram as Library;

    use super::*;

    #[test]
    fn every_short_text_is_split_as_the_library_splits_it() {
        // With ties, a repeat, an empty piece, and characters that are known only within a piece.
        let pieces = ["?", "a", "b", "ab", "ba", "aa", "aba", "éa", "", "ab", "<0xC3>", "<0xA9>"];
        let scores = [0.0, -1.0, -1.0, -9.0, -2.0, -2.0, -3.0, -30.0, -1.0, -2.0, -5.0, -5.0];
        let pieces: Vec<_> = pieces.map(String::from).into_iter().zip(scores).collect();
        let letters = ['a', 'b', 'é', 'z', '?'];
        for (unknown, fallback) in [(Some(0), false), (Some(0), true), (None, false)] {
            let ours = Unigram::new(pieces.clone(), unknown, fallback).unwrap();
            let theirs = Library::from(pieces.clone(), unknown, fallback).unwrap();
            let mut texts = vec![String::new()];
            for _ in 0..=5 {
                for text in &texts {
                    assert_eq!(ours.tokenize(text).ok(), theirs.tokenize(text).ok(), "{text}");
                    assert_eq!(ours.id(text), theirs.token_to_id(text));
                }
                texts =
                    texts.iter().flat_map(|text| letters.map(|c| format!("{text}{c}"))).collect();
            }
        }
    }
}
