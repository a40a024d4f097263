use std::ops::Range;

/// The end of a text that truncation cuts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Side {
    Left,
    #[default]
    Right,
}

/// A tokenized text. Each list has one entry per token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoding {
    pub ids: Vec<u32>,
    /// Each token's range of bytes in the text. Tokens that share a character each cover all of it.
    pub offsets: Vec<Range<usize>>,
    /// Whether `add_special_tokens` added the token. False for one that the text spells out.
    pub special_tokens_mask: Vec<bool>,
    /// Whether the token is the first of its word.
    pub word_starts: Vec<bool>,
}

/// The special tokens that go around a pair of texts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PairFrame {
    pub before: Vec<u32>,
    pub between: Vec<u32>,
    pub after: Vec<u32>,
    /// For a model that takes token types, how many tokens of `between` belong to the second
    /// segment.
    pub second_segment: Option<usize>,
}

impl PairFrame {
    /// Derives the frame from the encoding of any pair of non-empty texts.
    pub(super) fn of(sample: &tokenizers::Encoding, has_segments: bool) -> Self {
        let ids = sample.get_ids();
        let texts = sample.get_sequence_ids();
        let start = |text| texts.iter().position(|&it| it == Some(text)).unwrap_or(ids.len());
        let end =
            |text| texts.iter().rposition(|&it| it == Some(text)).map_or(ids.len(), |at| at + 1);
        let segment = sample.get_type_ids().iter().position(|&kind| kind == 1);
        Self {
            before: ids[..start(0)].into(),
            between: ids.get(end(0)..start(1)).unwrap_or_default().into(),
            after: ids[end(1)..].into(),
            second_segment: segment.filter(|_| has_segments).map(|at| start(1).saturating_sub(at)),
        }
    }
}

impl Encoding {
    /// Drops tokens of the text from `side` until `length` are left in all. The added special
    /// tokens stay, even if they alone are more than that.
    pub fn truncate(&mut self, length: usize, side: Side) {
        let mask = &self.special_tokens_mask;
        let start = mask.iter().take_while(|&&special| special).count();
        let end = start + mask[start..].iter().take_while(|&&special| !special).count();
        let excess = self.ids.len().saturating_sub(length).min(end - start);
        let cut = match side {
            Side::Left => start..start + excess,
            Side::Right => end - excess..end,
        };
        self.remove(cut);
    }

    pub(super) fn remove(&mut self, cut: Range<usize>) {
        self.ids.drain(cut.clone());
        self.offsets.drain(cut.clone());
        self.word_starts.drain(cut.clone());
        self.special_tokens_mask.drain(cut);
    }
}

impl From<&tokenizers::Encoding> for Encoding {
    fn from(encoding: &tokenizers::Encoding) -> Self {
        let mask = encoding.get_special_tokens_mask();
        let words = encoding.get_word_ids();
        let starts_word = |at: usize| at == 0 || mask[at] == 1 || words[at] != words[at - 1];
        Self {
            ids: encoding.get_ids().to_vec(),
            offsets: encoding.get_offsets().iter().map(|&(start, end)| start..end).collect(),
            special_tokens_mask: mask.iter().map(|&special| special == 1).collect(),
            word_starts: (0..words.len()).map(starts_word).collect(),
        }
    }
}
