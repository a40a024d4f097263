//! The state of one sequence, running or finished. Neither kind ever outgrows its first allocation.

use ir::PAGE_TOKENS;

use crate::pages::{Pages, pages_for};

/// A running sequence.
pub struct Sequence {
    /// The prompt, then what has been generated. The last token's row picks the next.
    pub tokens: Vec<u32>,
    /// How many of `tokens` need no row, because they are in the KV cache.
    pub computed: usize,
    /// The page table (vLLM's block table): the sequence's pages, in order.
    pub table: Vec<u32>,
    /// For a beam, the log-probability of each generated token.
    pub logprobs: Vec<f32>,
    /// For a beam, its running score.
    pub score: f32,
    /// For a beam, its place in the search, from zero for the best. For a choice, its place in the round.
    pub rank: usize,
    /// Which of the back end's recurrent states it has.
    pub state: u32,
}

impl Sequence {
    pub fn bytes(length: usize) -> usize {
        (length + pages_for(length)) * size_of::<u32>() + length * size_of::<f32>()
    }

    pub fn new(length: usize, state: u32) -> Self {
        Self {
            state,
            tokens: Vec::with_capacity(length),
            computed: 0,
            table: Vec::with_capacity(pages_for(length)),
            logprobs: Vec::with_capacity(length),
            score: 0.0,
            rank: 0,
        }
    }

    /// The prefill rows still to be computed before the last token's row, which picks the next
    /// token.
    pub fn prefill_left(&self) -> usize {
        (self.tokens.len() - 1).saturating_sub(self.computed)
    }

    /// The index in the page table of the page that holds the last token.
    pub fn last_page(&self) -> usize {
        (self.tokens.len() - 1) / PAGE_TOKENS
    }

    /// Becomes a copy of `parent` that shares its pages.
    pub fn fork(&mut self, parent: &Self, pages: &mut Pages) {
        self.tokens.clone_from(&parent.tokens);
        self.logprobs.clone_from(&parent.logprobs);
        self.computed = parent.computed;
        pages.share(&mut self.table, &parent.table);
    }

    /// Clears the sequence for reuse. Its pages must have been released.
    pub fn reset(&mut self) {
        debug_assert!(self.table.is_empty());
        self.tokens.clear();
        self.logprobs.clear();
        self.score = 0.0;
    }
}

/// A sequence that a beam search may return. It holds generated tokens only, and no pages.
pub struct Hypothesis {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    /// The sum of the log-probabilities, after the length penalty.
    pub score: f32,
    /// False while this is only a placeholder.
    pub finished: bool,
}

impl Hypothesis {
    /// What transformers adds to a score to rule it out. Being finite, it can still be chosen
    /// when nothing else is left.
    pub const RULED_OUT: f32 = -1e9;

    pub fn bytes(length: usize) -> usize {
        length * (size_of::<u32>() + size_of::<f32>())
    }

    pub fn new(length: usize) -> Self {
        Self {
            tokens: Vec::with_capacity(length),
            logprobs: Vec::with_capacity(length),
            score: Self::RULED_OUT,
            finished: false,
        }
    }

    pub fn reset(&mut self) {
        self.tokens.clear();
        self.logprobs.clear();
        self.score = Self::RULED_OUT;
        self.finished = false;
    }
}
