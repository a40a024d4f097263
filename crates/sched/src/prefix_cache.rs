//! Prefix caching: sequences that start alike share the whole pages of that start.
//!
//! A row's arithmetic does not depend on its batch, so a page holds the same bits whichever job
//! filled it. A job therefore takes any page that the index has for it, even one that it has just
//! computed for itself, and the cache never keeps a prefix twice.

use ir::PAGE_TOKENS;

use crate::Job;
use crate::group::{SequenceGroup, State};
use crate::index::PageKey;
use crate::pages::Pages;

impl SequenceGroup {
    /// Shares the pages that the prefix cache has for this job, and adds those that it has filled
    /// itself. This takes free pages only where it lengthens the page tables. Returns how many
    /// tokens it saves computing.
    pub fn reuse(&mut self, pages: &mut Pages) -> usize {
        let before = self.buffers.sequences[0].computed;
        if self.state == State::Decoding && pages.index.is_some() {
            self.index_up_to(self.filled_pages(), pages);
            let table = &self.buffers.sequences[0].table[..self.indexed];
            self.index_up_to(pages.usable(self.lineage, self.skippable(), table), pages);
        }
        self.buffers.sequences[0].computed - before
    }

    /// Takes each page before `end` from the index, or else gives it to the index if it is filled.
    fn index_up_to(&mut self, end: usize, pages: &mut Pages) {
        while self.indexed < end
            && let Some(index) = &mut pages.index
        {
            let first = &self.buffers.sequences[0];
            let number = self.indexed;
            let filled = (number < self.filled_pages()).then(|| first.table[number]);
            let previous = first.table[..number].last().copied();
            let key = PageKey::new(self.lineage, previous, &first.tokens, number);
            match (index.find(&key), filled) {
                (Some(page), _) => {
                    pages
                        .twins
                        .iter_mut()
                        .zip(filled)
                        .for_each(|(twins, own)| twins.inherit(page, own));
                    self.adopt(page, pages);
                }
                (None, Some(own)) => index.insert(own, key),
                (None, None) => break,
            }
            self.indexed += 1;
        }
    }

    /// Whether the next page that this needs is one that `older` fills in the step being made.
    /// Skipping that step is how samples of one prompt, which arrive together, compute it once.
    pub fn waits_for_prefix(&self, older: &SequenceGroup) -> bool {
        let shared = ..(self.indexed + 1) * PAGE_TOKENS;
        self.lineage == older.lineage
            && self.indexed < self.skippable_pages()
            && (older.indexed..older.filled_pages()).contains(&self.indexed)
            && self.buffers.sequences[0].tokens[shared] == older.buffers.sequences[0].tokens[shared]
    }

    /// The leading tokens that need no row if their pages can be found.
    pub fn skippable(&self) -> &[u32] {
        &self.buffers.sequences[0].tokens[..self.entry.job.skippable(self.length(), self.scored)]
    }

    fn skippable_pages(&self) -> usize {
        self.skippable().len() / PAGE_TOKENS
    }

    fn filled_pages(&self) -> usize {
        self.entry.job.shareable(self.buffers.sequences[0].computed) / PAGE_TOKENS
    }

    fn adopt(&mut self, page: u32, pages: &mut Pages) {
        for sequence in &mut self.buffers.sequences[..self.live] {
            pages.put(&mut sequence.table, self.indexed, page);
            sequence.computed = sequence.computed.max((self.indexed + 1) * PAGE_TOKENS);
        }
    }
}

impl Job {
    /// How many of `length` tokens the prefix cache may supply, once `scored` prompt
    /// log-probabilities have been reported. The cache keeps no logits, so the last token is always
    /// computed, as is any whose logits score the prompt.
    pub(crate) fn skippable(&self, length: usize, scored: usize) -> usize {
        let is_scoring = self.score_prompt && scored + 1 < self.prompt.len();
        if is_scoring { scored } else { self.shareable(length - 1) }
    }

    /// How many of the first `tokens` all of the job's sequences have in common.
    fn shareable(&self, tokens: usize) -> usize {
        if self.forks() { tokens.min(self.before_fork()) } else { tokens }
    }
}
