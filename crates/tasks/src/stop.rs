//! Watches growing text for stop strings, wherever they fall among the tokens.

/// A sequence's text so far.
pub struct Watch<'a> {
    stops: &'a [String],
    keep_stop: bool,
    text: String,
    /// How much of `text` has been given out.
    released: usize,
}

impl<'a> Watch<'a> {
    pub fn new(stops: &'a [String], keep_stop: bool) -> Self {
        Self { stops, keep_stop, text: String::new(), released: 0 }
    }

    /// Appends a token's text. If that completes a stop string, cuts `piece` at its end and
    /// returns true. The first to be completed counts, so the split into tokens does not matter.
    pub fn push(&mut self, piece: &mut String) -> bool {
        let before = self.text.len();
        self.text.push_str(piece);
        let found = self.stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| {
            let from = self.text.floor_char_boundary(before.saturating_sub(stop.len()));
            let start = from + self.text[from..].find(stop)?;
            Some((start + stop.len(), start))
        });
        let Some((end, start)) = found.min() else { return false };
        piece.truncate(end - before);
        self.text.truncate(if self.keep_stop { end } else { start });
        true
    }

    /// Takes back the last bytes, which must not have been released.
    pub fn retract(&mut self, bytes: usize) {
        self.text.truncate(self.text.len() - bytes);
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
        pending[..certain].into()
    }

    pub fn text(&self) -> &str {
        &self.text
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
            assert_eq!((watch.text(), &streamed), (&*expected, &expected), "{pieces:?} {stops:?}");
        }
    }
}
