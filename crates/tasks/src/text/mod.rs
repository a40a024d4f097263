//! The tokenizer, used a window at a time so that no input can make it take much memory.

pub mod chat;
pub mod grammar;
pub mod stop;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use engine::Limits;
use store::{Decoding, Encoding, Side, StreamDecoder, Tokenizer};

use crate::answer::TextToken;
use crate::budget::Lease;
use crate::error::Error;

/// What the tokenizers crate may take for each byte that it encodes. Prose takes about 100, and
/// text whose every byte is a word about 440.
const BYTES_PER_BYTE: usize = 512;
/// The longest text that is encoded while a longer one is.
pub const SHORT_BYTES: usize = 8 << 10;
/// Text beside a window that is encoded with it, so that the tokens at its edges are right.
const CONTEXT_BYTES: usize = 512;
/// Tokens at the open edge of a window that may differ from those of the whole text.
const EDGE_TOKENS: usize = 64;

/// The most text that is encoded at once. Prose has about four bytes to a token.
fn window(limits: &Limits) -> usize {
    (8 * limits.max_input_tokens).max(48 << 10)
}

/// The most memory that these workers take: only one at a time has more than a short text.
pub fn working_bytes(limits: &Limits, workers: usize) -> usize {
    BYTES_PER_BYTE * (window(limits) + workers.saturating_sub(1) * SHORT_BYTES)
}

/// Text to encode. Clones share it.
#[derive(Clone)]
pub struct Passage {
    /// Goes before the text, and survives any cut.
    pub prefix: Arc<str>,
    pub text: Arc<String>,
    /// Goes after the text, and survives any cut.
    pub suffix: Arc<str>,
    pub special_tokens: bool,
    /// For what a chat template has added to the request's own text.
    pub _lease: Option<Arc<Lease>>,
}

impl Passage {
    /// A text that has its special tokens already.
    pub fn verbatim(text: String, lease: Option<Lease>) -> Self {
        let _lease = lease.map(Arc::new);
        Self {
            prefix: "".into(),
            text: Arc::new(text),
            suffix: "".into(),
            special_tokens: false,
            _lease,
        }
    }

    pub fn bytes(&self) -> usize {
        self.prefix.len() + self.text.len() + self.suffix.len()
    }

    /// The last of its parts that has any text.
    pub fn ending(&self) -> &str {
        if self.suffix.is_empty() { &self.text } else { &self.suffix }
    }
}

/// A length to cut an input to, its special tokens, prefix and suffix included.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub tokens: usize,
    pub keep: Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Start,
    End,
}

pub enum Encoded {
    /// With the end that was kept, if it was cut.
    Fits { ids: Vec<u32>, kept: Option<Keep> },
    /// With the count, if the whole text was encoded.
    Long(Option<usize>),
}

/// The length of an input that may have been too long to count.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    Exactly(usize),
    Over(usize),
}

impl Count {
    pub fn at_least(self) -> usize {
        let (Self::Exactly(count) | Self::Over(count)) = self;
        count
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(count) => write!(f, "{count}"),
            Self::Over(count) => write!(f, "over {count}"),
        }
    }
}

/// A token, and where in its text it is from.
#[derive(Clone, Debug)]
pub struct Piece {
    pub id: u32,
    pub starts_word: bool,
    pub bytes: Range<usize>,
}

/// It derefs to the plain tokenizer, for all that takes no memory.
pub struct WindowedTokenizer {
    tokenizer: Tokenizer,
    window: usize,
    /// The special tokens that go before and after a text.
    frame: (Vec<u32>, Vec<u32>),
}

impl std::ops::Deref for WindowedTokenizer {
    type Target = Tokenizer;

    fn deref(&self) -> &Tokenizer {
        &self.tokenizer
    }
}

impl WindowedTokenizer {
    pub fn new(tokenizer: Tokenizer, limits: &Limits) -> Result<Self, store::Error> {
        let sample = tokenizer.encode("a", true)?;
        let added = &sample.special_tokens_mask;
        let start = added.iter().take_while(|&&added| added).count();
        let end = added.len() - added[start..].iter().rev().take_while(|&&added| added).count();
        let frame = (sample.ids[..start].to_vec(), sample.ids[end..].to_vec());
        Ok(Self { tokenizer, window: window(limits), frame })
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// Ranges of a size that [`Self::tokens_in`] can take, which cover this many bytes.
    pub fn windows(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let window = self.window;
        (0..bytes).step_by(window).map(move |start| start..bytes.min(start + window))
    }

    pub fn frame(&self, special_tokens: bool) -> (&[u32], &[u32]) {
        if special_tokens { (&self.frame.0, &self.frame.1) } else { (&[], &[]) }
    }

    /// The tokens that a passage has besides those of its text.
    pub fn overhead(&self, passage: &Passage) -> Result<usize, Error> {
        let (before, after) = self.frame(passage.special_tokens);
        let prefix = self.ids(passage.prefix.trim_end_matches(' '))?.len();
        Ok(before.len() + prefix + self.ids(&passage.suffix)?.len() + after.len())
    }

    /// The longest input that the tokenizer says the model was made for.
    pub fn trained_length(&self) -> usize {
        self.tokenizer.model_max_length().unwrap_or(usize::MAX)
    }

    /// What transformers' `truncation` keeps.
    pub fn kept_side(&self) -> Keep {
        if self.tokenizer.truncation_side() == Side::Left { Keep::End } else { Keep::Start }
    }

    /// The tokens of a short text, without special tokens.
    pub fn ids(&self, phrase: &str) -> Result<Vec<u32>, Error> {
        Ok(self.tokenizer.encode(phrase, false)?.ids)
    }

    /// A passage's tokens if there are at most `limit` after any cut. Only one window of it is
    /// encoded, which is enough to cut it or to know that it is too long.
    pub fn encode_passage(
        &self,
        passage: &Passage,
        cut: Option<Cut>,
        limit: usize,
    ) -> Result<Encoded, Error> {
        let text = passage.text.as_str();
        let Passage { prefix, suffix, .. } = passage;
        // The plan has room for a short prefix beside a window.
        let window = self.window - (prefix.len() + suffix.len()).saturating_sub(SHORT_BYTES);
        let seen = match cut.map(|cut| cut.keep) {
            Some(Keep::End) => &text[text.ceil_char_boundary(text.len().saturating_sub(window))..],
            _ => &text[..text.floor_char_boundary(window)],
        };
        let whole = seen.len() == text.len();
        let mut ids =
            self.tokenizer.encode(&format!("{prefix}{seen}{suffix}"), passage.special_tokens)?.ids;
        let most = cut.map_or(limit, |cut| cut.tokens.min(limit));
        if !whole && ids.len() <= most + EDGE_TOKENS {
            return Err(Error::invalid(format!(
                "`inputs` with so few tokens must have at most {} bytes. Given: {}",
                self.window,
                text.len()
            ))
            .fix(
                "Remove long runs of white space and of characters that the model does not know.",
            ));
        }
        if ids.len() <= most {
            return Ok(Encoded::Fits { ids, kept: None });
        }
        let Some(Cut { keep, .. }) = cut else {
            return Ok(Encoded::Long(whole.then_some(ids.len())));
        };

        let overhead = self.overhead(passage)?;
        if overhead > most {
            return Err(Error::invalid(format!(
                "the input cannot be cut to {most} tokens: its prefix, template and special \
                 tokens take {overhead}"
            ))
            .fix("Raise `truncate`, or shorten `prefix`, `max_new_tokens`, or a template's other columns."));
        }
        let excess = ids.len() - most;
        let after = self.ids(suffix)?.len() + self.frame(passage.special_tokens).1.len();
        let first = if keep == Keep::End { overhead - after } else { most - after };
        ids.drain(first..first + excess);
        Ok(Encoded::Fits { ids, kept: Some(keep) })
    }

    /// The tokens of a passage's text that start in `range`, which is at most a window long.
    pub fn tokens_in(
        &self,
        passage: &Passage,
        range: Range<usize>,
    ) -> Result<Vec<TextToken>, Error> {
        let token = |Piece { id, bytes, .. }| {
            let text = passage.text.get(bytes.clone()).unwrap_or_default().into();
            TextToken { id, text, start: bytes.start, stop: bytes.end }
        };
        Ok(self.pieces_in(&passage.text, range)?.into_iter().map(token).collect())
    }

    pub fn pieces_in(&self, text: &str, range: Range<usize>) -> Result<Vec<Piece>, Error> {
        let from = text.floor_char_boundary(range.start.saturating_sub(CONTEXT_BYTES));
        let to = text.floor_char_boundary(range.end + CONTEXT_BYTES);
        let Encoding { ids, offsets, word_starts, .. } =
            self.tokenizer.encode(&text[from..to], false)?;
        let pieces =
            ids.into_iter().zip(offsets).zip(word_starts).map(|((id, at), starts_word)| {
                let start = text.floor_char_boundary(from + at.start);
                Piece {
                    id,
                    starts_word,
                    bytes: start..text.ceil_char_boundary(from + at.end).max(start),
                }
            });
        // Some tokenizers give trailing white space an empty range at the very end.
        let last = text.len().saturating_sub(1);
        Ok(pieces.filter(|piece| range.contains(&piece.bytes.start.min(last))).collect())
    }

    /// The pipelines' new text: that of all the ids, less as many characters as the `known` give.
    pub fn continuation(&self, ids: &[u32], known: usize, clean_up: bool) -> Result<String, Error> {
        let prompt = self.tokenizer.decode(&ids[..known], decoding(clean_up))?;
        let all = self.tokenizer.decode(ids, decoding(clean_up))?;
        Ok(all.chars().skip(prompt.chars().count()).collect())
    }

    pub fn decoder(&self, prompt: &[u32], clean_up: bool) -> Decoder {
        Decoder {
            stream: self.tokenizer.stream(prompt, decoding(clean_up)),
            clean_up,
            early: String::new(),
        }
    }
}

fn decoding(clean_up: bool) -> Decoding {
    Decoding { skip_special_tokens: true, clean_up_tokenization_spaces: clean_up }
}

/// Gives each token's text as soon as it is whole characters. Llama spells a newline as a byte,
/// and the tokenizer would hold that back in case more bytes follow. Such text is provisional: one
/// bad byte turns its whole run into U+FFFD.
pub struct Decoder {
    stream: StreamDecoder,
    clean_up: bool,
    /// Text given out that `stream` still holds.
    early: String,
}

impl Decoder {
    /// The token's text, and how many bytes of provisional text it replaces. With `last`, nothing
    /// is held back.
    pub fn push(&mut self, id: Option<u32>, last: bool) -> Result<(String, usize), Error> {
        let settled = id.map(|id| self.stream.push(id)).transpose()?.unwrap_or_default();
        let held = self.stream.rest()?;
        // Clean-up may yet take a space out of what is held.
        let ready = last || !(self.clean_up || held.ends_with(char::REPLACEMENT_CHARACTER));
        if settled.is_empty() && !ready {
            return Ok((String::new(), 0));
        }
        let early = std::mem::replace(&mut self.early, if ready { held } else { String::new() });
        let known = settled + &self.early;
        Ok(match known.strip_prefix(&early) {
            Some(new) => (new.into(), 0),
            None => (known, early.len()),
        })
    }

    /// Whether a later token may replace text that has been given out.
    pub fn is_provisional(&self) -> bool {
        !self.early.is_empty()
    }
}
