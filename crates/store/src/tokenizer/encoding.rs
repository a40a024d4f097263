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
    /// Bytes of the text. Tokens that share a character each cover all of it.
    pub offsets: Vec<Range<usize>>,
    /// Whether `add_special_tokens` added the token. False for one that the text spells out.
    pub special_tokens_mask: Vec<bool>,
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
        self.ids.drain(cut.clone());
        self.offsets.drain(cut.clone());
        self.special_tokens_mask.drain(cut);
    }
}

impl From<&tokenizers::Encoding> for Encoding {
    fn from(encoding: &tokenizers::Encoding) -> Self {
        let mask = encoding.get_special_tokens_mask();
        Self {
            ids: encoding.get_ids().to_vec(),
            offsets: encoding.get_offsets().iter().map(|&(start, end)| start..end).collect(),
            special_tokens_mask: mask.iter().map(|&special| special == 1).collect(),
        }
    }
}
