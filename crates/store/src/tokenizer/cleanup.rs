//! `clean_up_tokenization_spaces`, on text that may arrive in pieces.

/// The patterns whose spaces are removed, in this order; one removal can make room for a later one.
const PATTERNS: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/// A chain of replacements, each holding back text that may yet become its pattern.
#[derive(Clone, Default)]
pub struct Cleanup {
    held: [String; PATTERNS.len()],
}

impl Cleanup {
    /// Gives the text that nothing after `piece` can change.
    pub fn push(&mut self, piece: String) -> String {
        self.held.iter_mut().zip(PATTERNS).fold(piece, |piece, (held, pattern)| {
            held.push_str(&piece);
            let unmatched = held.split(pattern).last().unwrap_or_default();
            let open = (0..pattern.len()).rfind(|&length| unmatched.ends_with(&pattern[..length]));
            let rest = held.split_off(held.len() - open.unwrap_or(0));
            replace(std::mem::replace(held, rest), pattern)
        })
    }

    /// Gives all the remaining text, were `piece` the last.
    pub fn finish(&self, piece: String) -> String {
        let stages = self.held.iter().zip(PATTERNS);
        stages.fold(piece, |piece, (held, pattern)| replace(format!("{held}{piece}"), pattern))
    }
}

fn replace(text: String, pattern: &str) -> String {
    if text.contains(pattern) { text.replace(pattern, pattern.trim()) } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_join_to_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = [" ", " ", " '", "'", "n", "t", "s", "v", "e", ".", "é", " ' "];
        for _ in 0..5000 {
            let pieces: Vec<_> = (0..10).map(|_| parts[random.usize(..parts.len())]).collect();
            let whole = PATTERNS.into_iter().fold(pieces.concat(), replace);
            let mut cleanup = Cleanup::default();
            let streamed: String = pieces.iter().map(|&piece| cleanup.push(piece.into())).collect();
            assert_eq!(streamed + &cleanup.finish(String::new()), whole, "{pieces:?}");
        }
    }
}
