//! Decoding a token at a time.

use super::cleanup::Cleanup;
use super::{Decoding, Tokenizer};
use crate::error::Result;

/// Gives out text as soon as no later token can change it. Made by [`Tokenizer::stream`].
#[derive(Clone)]
pub struct StreamDecoder {
    tokenizer: Tokenizer,
    how: Decoding,
    /// The tokens last given out. Decoders treat the start of a text specially, so new tokens are
    /// decoded after these.
    context: Vec<String>,
    /// Tokens whose text may still change.
    open: Vec<String>,
    cleanup: Cleanup,
}

impl StreamDecoder {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32], mut how: Decoding) -> Self {
        how.clean_up_tokenization_spaces &= tokenizer.can_clean_up();
        let mut context = Vec::new();
        for token in prompt.iter().rev().filter_map(|&id| tokenizer.shown(id, how)) {
            // A whole token is best, as a byte would join the run of bytes that may follow.
            if tokenizer.0.spelling.fallback_byte(&token).is_none() {
                context = vec![token];
                break;
            }
            context.push(token);
        }
        context.reverse();
        Self { tokenizer, how, context, open: Vec::new(), cleanup: Cleanup::default() }
    }

    /// Adds a token, and gives the text that it settles, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let Some(token) = self.tokenizer.shown(id, self.how) else { return Ok(String::new()) };
        // One bad byte spoils a whole run of `<0x..>` tokens, so a run is open until it ends.
        let in_run = self.tokenizer.0.spelling.fallback_byte(&token).is_some();
        self.open.push(token);
        if in_run {
            return Ok(String::new());
        }
        let text = self.open_text()?;
        // ByT5 shows nothing of half a character, and Marian nothing of a space at the end.
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.context = std::mem::take(&mut self.open);
        Ok(if self.how.clean_up_tokenization_spaces { self.cleanup.push(text) } else { text })
    }

    /// The text held back, as it reads if no token follows. Append it when the sequence ends;
    /// before that, it lets a stop string be seen without delay.
    pub fn rest(&self) -> Result<String> {
        let text = if self.open.is_empty() { String::new() } else { self.open_text()? };
        Ok(if self.how.clean_up_tokenization_spaces { self.cleanup.finish(text) } else { text })
    }

    fn open_text(&self) -> Result<String> {
        let before = self.tokenizer.join(self.context.clone())?;
        let after = self.tokenizer.join([&self.context[..], &self.open].concat())?;
        // All of `before` is shared, unless the prompt ended inside a character.
        let shared = before.chars().zip(after.chars()).take_while(|(old, new)| old == new);
        Ok(after.chars().skip(shared.count()).collect())
    }
}
