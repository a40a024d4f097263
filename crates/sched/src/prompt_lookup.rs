//! Prompt lookup (n-gram speculation). Predicts that a sequence goes on as its last tokens did when
//! they occurred before, in the encoder's input or in the sequence itself, and learns how far to
//! trust that.

/// The chance that a prediction holds, before a job has shown otherwise, after a match of 1, 2 to
/// 3, 4 to 7, 8 to 15, and more tokens.
const USUAL_CHANCES: [f32; 5] = [0.25, 0.55, 0.75, 0.85, 0.95];
const LONGEST_MATCH: usize = 1 << (USUAL_CHANCES.len() - 1);
/// How far each hit or miss moves a chance.
const LEARNING_RATE: f32 = 0.125;

/// An earlier occurrence of a sequence's last `length` tokens, which stops short of `end`.
#[derive(Clone, Copy)]
pub struct Match {
    in_source: bool,
    end: usize,
    length: usize,
}

impl Match {
    /// The token that followed the earlier occurrence.
    pub fn prediction(self, source: &[u32], history: &[u32]) -> Option<u32> {
        (if self.in_source { source } else { history }).get(self.end).copied()
    }

    /// The match, one token longer, after its prediction has held.
    pub fn extended(self) -> Self {
        Self { end: self.end + 1, length: LONGEST_MATCH.min(self.length + 1), ..self }
    }

    fn class(self) -> usize {
        self.length.ilog2() as usize
    }
}

/// One job's current match, and how often its predictions have held for each length of match.
pub struct PromptLookup {
    /// The match that is followed for as long as it holds, so that only a miss costs a search.
    current: Option<Match>,
    chances: [f32; USUAL_CHANCES.len()],
}

impl PromptLookup {
    pub fn new() -> Self {
        Self { current: None, chances: USUAL_CHANCES }
    }

    /// Finds the longest match. Among equals, one in the encoder's input beats one in the sequence,
    /// and then the latest wins.
    pub fn find(&mut self, source: &[u32], history: &[u32]) -> Option<Match> {
        if self.current.is_none() {
            let all = matches(history, false, history).chain(matches(source, true, history));
            self.current = all.max_by_key(|found| found.length);
        }
        self.current
    }

    pub fn chance(&self, found: Match) -> f32 {
        self.chances[found.class()]
    }

    /// Learns from `token`, which was chosen after `history`. A prediction counts even if it was
    /// not drafted, so a job that has stopped drafting can start again.
    pub fn observe(&mut self, source: &[u32], history: &[u32], token: u32) {
        let Some(found) = self.current else { return };
        let is_hit = found.prediction(source, history) == Some(token);
        let chance = &mut self.chances[found.class()];
        *chance += LEARNING_RATE * (f32::from(is_hit) - *chance);
        self.current = is_hit.then(|| found.extended());
    }
}

/// The occurrences in `text` of the end of `history` that some token follows.
fn matches(text: &[u32], in_source: bool, history: &[u32]) -> impl Iterator<Item = Match> {
    let last = history[history.len() - 1];
    (1..text.len()).filter(move |&end| text[end - 1] == last).map(move |end| {
        let pairs = text[..end].iter().rev().zip(history.iter().rev()).take(LONGEST_MATCH);
        Match { in_source, end, length: pairs.take_while(|(then, now)| then == now).count() }
    })
}
