//! Watches growing text for stop strings, wherever they fall among the tokens.

use std::collections::HashMap;
use std::ops::Range;

/// A sequence's text so far.
pub struct Watch<'a> {
    stops: &'a [String],
    keep_stop: bool,
    text: String,
    /// The special tokens in `text`, in order. Stop strings match them, but nobody is given them.
    hidden: Vec<Range<usize>>,
    /// How much of `text` has been given out.
    released: usize,
    /// What [`Self::awaits`] has found.
    awaited: HashMap<String, bool>,
}

impl<'a> Watch<'a> {
    pub fn new(stops: &'a [String], keep_stop: bool) -> Self {
        Self {
            stops,
            keep_stop,
            text: String::new(),
            hidden: Vec::new(),
            released: 0,
            awaited: HashMap::new(),
        }
    }

    /// Appends a token's text. If that completes a stop string, cuts `piece` at its end and
    /// returns true. The first to be completed counts, so the split into tokens does not matter.
    pub fn push(&mut self, piece: &mut String) -> bool {
        let before = self.text.len();
        self.text.push_str(piece);
        // Only a match that ends in `piece` is new, so the time does not grow with a stop's length.
        let found = piece.char_indices().find_map(|(at, last)| {
            let text = &self.text[..before + at + last.len_utf8()];
            let stops = self.stops.iter().filter(|stop| !stop.is_empty() && text.ends_with(*stop));
            Some((text.len(), text.len() - stops.map(String::len).max()?))
        });
        let Some((end, start)) = found else { return false };
        piece.truncate(end - before);
        self.text.truncate(if self.keep_stop { end } else { start });
        true
    }

    /// Takes back the last bytes that are shown, which must not have been released.
    pub fn retract(&mut self, bytes: usize) {
        let mut end = self.text.len() - bytes;
        while let Some(hidden) = self.hidden.pop_if(|hidden| hidden.end > end) {
            end -= hidden.len();
        }
        self.text.truncate(end);
    }

    /// Whether a stop string holds the whole name of this special token. A part is not enough,
    /// or `s` would stop every text of BART's at its first token, `<s>`.
    pub fn awaits(&mut self, name: &str) -> bool {
        let search = || self.stops.iter().any(|stop| stop.contains(name));
        *self.awaited.entry(name.into()).or_insert_with(search)
    }

    /// As [`Self::push`], for the name of a special token.
    pub fn push_hidden(&mut self, mut name: String) -> bool {
        self.hidden.push(self.text.len()..self.text.len() + name.len());
        self.push(&mut name)
    }

    /// The text that has become certain since the last call: all of it, once the sequence is over.
    pub fn release(&mut self, over: bool) -> String {
        let pending = &self.text[self.released..];
        let may_be_stop = |&at: &usize| self.stops.iter().any(|s| s.starts_with(&pending[at..]));
        let certain = if over || self.keep_stop {
            pending.len()
        } else {
            pending.char_indices().map(|(at, _)| at).find(may_be_stop).unwrap_or(pending.len())
        };
        self.released += certain;
        self.shown(self.released - certain..self.released)
    }

    pub fn text(&self) -> String {
        self.shown(0..self.text.len())
    }

    fn shown(&self, Range { mut start, end }: Range<usize>) -> String {
        let mut shown = String::new();
        for hidden in &self.hidden[self.hidden.partition_point(|hidden| hidden.end <= start)..] {
            shown += &self.text[start..hidden.start.clamp(start, end)];
            start = hidden.end.min(end);
        }
        shown + &self.text[start..end]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plain twin: grow the text a character at a time.
    fn expected(text: &str, stops: &[String], keep_stop: bool) -> String {
        for end in (1..=text.len()).filter(|&end| text.is_char_boundary(end)) {
            let ending = stops.iter().filter(|stop| text[..end].ends_with(*stop));
            if let Some(length) = ending.map(String::len).max() {
                return text[..if keep_stop { end } else { end - length }].into();
            }
        }
        text.into()
    }

    #[test]
    fn a_special_token_is_matched_and_never_shown() {
        for (stop, keep_stop, expected) in [
            ("<x>", true, "a"),
            ("<x>", false, "a"),
            ("b<x>c", true, "abc"),
            ("b<x>c", false, "a"),
            ("<x>d", false, "abcd"),
        ] {
            let stops = [stop.to_owned()];
            let (mut watch, mut streamed) = (Watch::new(&stops, keep_stop), String::new());
            for piece in ["a", "<x>", "b", "<x>", "cd"] {
                let stopped = match piece == "<x>" {
                    true => watch.push_hidden(piece.into()),
                    false => watch.push(&mut piece.into()),
                };
                streamed += &watch.release(stopped || piece == "cd");
                if stopped {
                    break;
                }
            }
            assert_eq!((&*watch.text(), &*streamed), (expected, expected), "{stop}");
        }
    }

    #[test]
    fn any_split_into_tokens_stops_at_the_same_place() {
        let mut rng = fastrand::Rng::with_seed(1);
        let word = |rng: &mut fastrand::Rng, least| -> String {
            (0..rng.usize(least..5)).map(|_| ['a', 'b', 'é', '🎉'][rng.usize(..4)]).collect()
        };
        for _ in 0..5000 {
            let stops = [word(&mut rng, 1), word(&mut rng, 2)];
            let pieces: Vec<String> = (0..6).map(|_| word(&mut rng, 0)).collect();
            let keep_stop = rng.bool();
            let mut watch = Watch::new(&stops, keep_stop);
            let mut streamed = String::new();
            for (index, piece) in pieces.iter().enumerate() {
                let stopped = watch.push(&mut piece.clone());
                streamed += &watch.release(stopped || index == 5);
                if stopped {
                    break;
                }
            }
            let expected = expected(&pieces.concat(), &stops, keep_stop);
            assert_eq!((&watch.text(), &streamed), (&expected, &expected), "{pieces:?} {stops:?}");
        }
    }
}
