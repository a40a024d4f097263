//! A job that has left the queue, and how it gains and loses its pages.

use std::ops::Range;

use ir::{PAGE_TOKENS, PageCopy};

use crate::buffers::Buffers;
use crate::choices::ChoiceRound;
use crate::index::Lineage;
use crate::lead::Lead;
use crate::pages::{Pages, common_prefix, pages_for};
use crate::prompt_lookup::PromptLookup;
use crate::proposals::Proposals;
use crate::queue::QueueEntry;
use crate::sequence::Sequence;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Holds no pages: it has been preempted, or is just starting.
    Evicted,
    /// Has been through this many of the encoder's operations.
    Encoding(usize),
    Decoding,
}

/// A running job and its sequences: one, or one for each beam or choice.
pub struct SequenceGroup {
    pub entry: QueueEntry,
    pub buffers: Buffers,
    pub state: State,
    pub lineage: Lineage,
    /// How many of the sequences are in use. All are of one length. A beam search starts with one,
    /// and has fewer than `num_beams` whenever the rules leave too few tokens.
    pub live: usize,
    /// After a preemption, the leading tokens, in whole pages, that the first sequence recomputes
    /// for all of them.
    pub common_tokens: usize,
    /// How many leading pages are in the prefix cache, and so never written again. Every sequence
    /// shares them.
    pub indexed: usize,
    /// How many prompt scores have been reported.
    pub scored: usize,
    pub has_detected: bool,
    pub round: ChoiceRound,
    /// The job's range of picks in the step numbered `awaited_step`. It is left out of other steps
    /// until their results come back.
    pub picks: Range<usize>,
    pub awaited_step: Option<usize>,
    pub lookup: PromptLookup,
    pub lead: Lead,
    pub proposals: Proposals,
    /// Whether it takes part in the draft model's step that is being made.
    pub is_proposing: bool,
    /// The length of its page table, before the draft model's round borrowed pages for it.
    pub own_pages: Option<usize>,
}

impl SequenceGroup {
    pub fn new(entry: QueueEntry, mut buffers: Buffers, lineage: Lineage) -> Self {
        buffers.sequences[0].tokens.extend_from_slice(&entry.job.prompt);
        buffers.sequences[0].tokens.extend_from_slice(&entry.job.resumed);
        Self {
            entry,
            buffers,
            state: State::Evicted,
            lineage,
            live: 1,
            common_tokens: 0,
            indexed: 0,
            scored: 0,
            has_detected: false,
            round: ChoiceRound::default(),
            picks: 0..0,
            awaited_step: None,
            lookup: PromptLookup::new(),
            lead: Lead::default(),
            proposals: Proposals::default(),
            is_proposing: false,
            own_pages: None,
        }
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.buffers.sequences[..self.live]
    }

    /// The tokens in each of its sequences, the prompt's included.
    pub fn length(&self) -> usize {
        self.buffers.sequences[0].tokens.len()
    }

    pub fn generated(&self) -> usize {
        self.length() - self.entry.job.prompt.len()
    }

    /// The decoder's prefill rows still to be computed before the job can pick its next token.
    pub fn prefill_left(&self) -> usize {
        self.sequences().iter().map(Sequence::prefill_left).sum()
    }

    /// How many sequences may have rows in a step. While the first is still computing their shared
    /// prefix, the others must wait.
    pub fn runnable(&self) -> usize {
        if self.buffers.sequences[0].computed < self.common_tokens { 1 } else { self.live }
    }

    /// How many pages [`Self::restore`] takes.
    pub fn pages_to_restore(&self, pages: &Pages) -> usize {
        let shared = self.common_pages();
        let own = pages_for(self.length()) - shared;
        let all = pages_for(self.entry.job.source.len()) + shared + self.live * own;
        all - pages.in_use(self.lineage, self.skippable())
    }

    /// Allocates pages for every token so far, at admission or after a preemption. Those not in the
    /// prefix cache will be computed again. Returns how many tokens were found there.
    pub fn restore(&mut self, pages: &mut Pages) -> usize {
        let source = self.entry.job.source.len();
        let length = self.length();
        let shared = self.common_pages();
        self.state = if source == 0 { State::Decoding } else { State::Encoding(0) };
        self.common_tokens = shared * PAGE_TOKENS;
        (self.indexed, self.buffers.sequences[0].computed) = (0, 0);
        // Look in the prefix cache first, or allocating could evict the very pages that would
        // match.
        let reused = self.reuse(pages);
        pages.grow(&mut self.buffers.source, source);

        let (first, others) = self.buffers.sequences[..self.live].split_at_mut(1);
        pages.grow(&mut first[0].table, length);
        for sequence in others {
            pages.share(&mut sequence.table, &first[0].table[..shared]);
            pages.grow(&mut sequence.table, length);
            sequence.computed = self.common_tokens;
        }
        reused
    }

    /// How many pages [`Self::extend`] takes. Where sequences share a last page, all but one need a
    /// copy.
    pub fn pages_to_extend(&self) -> usize {
        let sequences = self.sequences();
        let last = |index: usize| sequences[index].table.get(sequences[index].last_page());
        let is_short = |&index: &usize| {
            last(index).is_none() || (0..index).any(|other| last(other) == last(index))
        };
        (0..sequences.len()).filter(is_short).count()
    }

    /// Gives each sequence a page of its own for its last token.
    pub fn extend(&mut self, pages: &mut Pages, copies: &mut Vec<PageCopy>) {
        for sequence in &mut self.buffers.sequences[..self.live] {
            pages.grow(&mut sequence.table, sequence.tokens.len());
            let last = sequence.last_page();
            copies.extend(pages.unshare(&mut sequence.table[last]));
        }
    }

    /// Gives up every page, and any picks that are in flight.
    pub fn evict(&mut self, pages: &mut Pages) {
        (self.state, self.picks, self.awaited_step) = (State::Evicted, 0..0, None);
        pages.release(&mut self.buffers.source);
        for sequence in &mut self.buffers.sequences {
            pages.release(&mut sequence.table);
        }
    }

    /// The leading pages on which every sequence agrees, short of the one that holds the last
    /// token.
    fn common_pages(&self) -> usize {
        let first = &self.buffers.sequences[0];
        let agreed =
            |sequence: &Sequence| common_prefix(&first.tokens, &sequence.tokens) / PAGE_TOKENS;
        self.sequences()[1..].iter().map(agreed).fold(first.last_page(), usize::min)
    }
}
