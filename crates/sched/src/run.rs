//! A job that has left the queue, and how it gains and loses its pages.

use std::ops::Range;

use ir::{PAGE_TOKENS, PageCopy};

use crate::echo::Echo;
use crate::lane::Lane;
use crate::pages::{Pages, common_prefix, pages_for};
use crate::queue::Ticket;
use crate::seat::Seat;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Holds no pages: it has been preempted, or is just starting.
    Evicted,
    /// Has been through this many of the encoder's operations.
    Encoding(usize),
    Decoding,
}

/// A running job and its sequences: one, or one for each beam.
pub struct Run {
    pub ticket: Ticket,
    pub seat: Seat,
    pub state: State,
    /// How many of the sequences are in use. All are of one length. A beam search starts with one,
    /// and has fewer than `num_beams` whenever the rules leave too few tokens.
    pub live: usize,
    /// After a preemption, the leading tokens, in whole pages, that the first sequence recomputes
    /// for all of them.
    trunk: usize,
    /// How many leading pages are in the prefix cache, and so never written again. Every sequence
    /// shares them.
    pub indexed: usize,
    /// How many prompt scores have been reported.
    pub scored: usize,
    /// The job's range of picks in the step numbered `awaited_step`. It is left out of other steps
    /// until their results come back.
    pub picks: Range<usize>,
    pub awaited_step: Option<usize>,
    pub echo: Echo,
}

impl Run {
    pub fn new(ticket: Ticket, mut seat: Seat) -> Self {
        seat.lanes[0].tokens.extend_from_slice(&ticket.job.prompt);
        seat.lanes[0].tokens.extend_from_slice(&ticket.job.resumed);
        Self {
            ticket,
            seat,
            state: State::Evicted,
            live: 1,
            trunk: 0,
            indexed: 0,
            scored: 0,
            picks: 0..0,
            awaited_step: None,
            echo: Echo::new(),
        }
    }

    pub fn lanes(&self) -> &[Lane] {
        &self.seat.lanes[..self.live]
    }

    /// The tokens in each of its sequences, the prompt's included.
    pub fn length(&self) -> usize {
        self.seat.lanes[0].tokens.len()
    }

    pub fn generated(&self) -> usize {
        self.length() - self.ticket.job.prompt.len()
    }

    /// The decoder's prefill rows still to be computed before the job can pick its next token.
    pub fn backlog(&self) -> usize {
        self.lanes().iter().map(Lane::backlog).sum()
    }

    /// How many sequences may have rows in a step. While the first is still computing their shared
    /// prefix, the others must wait.
    pub fn runnable(&self) -> usize {
        if self.seat.lanes[0].computed < self.trunk { 1 } else { self.live }
    }

    /// How many pages [`Self::restore`] takes.
    pub fn pages_to_restore(&self, pages: &Pages) -> usize {
        let shared = self.common_pages();
        let own = pages_for(self.length()) - shared;
        let all = pages_for(self.ticket.job.source.len()) + shared + self.live * own;
        all - pages.in_use(self.skippable())
    }

    /// Allocates pages for every token so far, at admission or after a preemption. Those not in the
    /// prefix cache will be computed again. Returns how many tokens were found there.
    pub fn restore(&mut self, pages: &mut Pages) -> usize {
        let (source, length) = (self.ticket.job.source.len(), self.length());
        let shared = self.common_pages();
        self.state = if source == 0 { State::Decoding } else { State::Encoding(0) };
        self.trunk = shared * PAGE_TOKENS;
        (self.indexed, self.seat.lanes[0].computed) = (0, 0);
        // Look in the prefix cache first, or allocating could evict the very pages that would
        // match.
        let reused = self.reuse(pages);
        pages.grow(&mut self.seat.source, source);

        let (first, others) = self.seat.lanes[..self.live].split_at_mut(1);
        pages.grow(&mut first[0].table, length);
        for lane in others {
            pages.share(&mut lane.table, &first[0].table[..shared]);
            pages.grow(&mut lane.table, length);
            lane.computed = self.trunk;
        }
        reused
    }

    /// How many pages [`Self::extend`] takes. Where sequences share a last page, all but one need a
    /// copy.
    pub fn pages_to_extend(&self) -> usize {
        let lanes = self.lanes();
        let last = |index: usize| lanes[index].table.get(lanes[index].last_page());
        let is_short = |&index: &usize| {
            last(index).is_none() || (0..index).any(|other| last(other) == last(index))
        };
        (0..lanes.len()).filter(is_short).count()
    }

    /// Gives each sequence a page of its own for its last token.
    pub fn extend(&mut self, pages: &mut Pages, copies: &mut Vec<PageCopy>) {
        for lane in &mut self.seat.lanes[..self.live] {
            pages.grow(&mut lane.table, lane.tokens.len());
            let last = lane.last_page();
            copies.extend(pages.unshare(&mut lane.table[last]));
        }
    }

    /// Gives up every page, and any picks that are in flight.
    pub fn evict(&mut self, pages: &mut Pages) {
        (self.state, self.picks, self.awaited_step) = (State::Evicted, 0..0, None);
        pages.release(&mut self.seat.source);
        for lane in &mut self.seat.lanes {
            pages.release(&mut lane.table);
        }
    }

    /// The leading pages on which every sequence agrees, short of the one that holds the last
    /// token.
    fn common_pages(&self) -> usize {
        let first = &self.seat.lanes[0];
        let agreed = |lane: &Lane| common_prefix(&first.tokens, &lane.tokens) / PAGE_TOKENS;
        self.lanes()[1..].iter().map(agreed).fold(first.last_page(), usize::min)
    }
}
