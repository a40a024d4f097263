//! Beam search, as transformers 4.51.3's `_beam_search` does it, in the same float32 arithmetic.
//!
//! Two things that transformers leaves to chance are settled here. Ties go to the better beam, then
//! to the candidate that it ranked first. Tokens at minus infinity, which transformers uses as
//! filler and can never return, are not followed at all.

use ir::{Candidate, MAX_CANDIDATES, Picked};

use crate::group::SequenceGroup;
use crate::output::Progress;
use crate::pages::Pages;
use crate::sequence::Hypothesis;
use crate::{Beams, EarlyStopping, Event, Failure, Finish, MAX_BEAMS};

const RULED_OUT: f32 = Hypothesis::RULED_OUT;

/// A beam and one more token.
#[derive(Clone, Copy, Default)]
struct Continuation {
    /// Its place among the step's continuations, from zero for the best.
    rank: usize,
    /// The index of the sequence that it continues.
    parent: usize,
    token: u32,
    logprob: f32,
    score: f32,
    stops: bool,
}

impl Continuation {
    fn running_score(&self) -> f32 {
        if self.stops { self.score + RULED_OUT } else { self.score }
    }
}

/// One step of a search.
pub struct Search<'a> {
    group: &'a mut SequenceGroup,
    beams: Beams,
    /// Generated tokens, this step's included.
    length: usize,
}

impl<'a> Search<'a> {
    pub fn new(group: &'a mut SequenceGroup, beams: Beams) -> Self {
        Self { length: group.generated() + 1, group, beams }
    }

    /// Advances the search by one token. `picked` has an entry for each live beam.
    pub fn advance(
        mut self,
        picked: &[Picked<'_>],
        pages: &mut Pages,
        report: &mut impl FnMut(Event),
    ) -> Result<Progress, Failure> {
        let mut room = [Continuation::default(); MAX_CANDIDATES];
        let count = self.rank(picked, &mut room[..self.group.entry.job.candidates()]);
        let continuations = &mut room[..count];
        if count == 0 && !self.group.buffers.hypotheses.iter().any(|kept| kept.finished) {
            return Err(Failure::NoTokenLeft);
        }
        for continuation in &*continuations {
            self.offer(continuation);
        }
        continuations.sort_unstable_by(|left, right| {
            right.running_score().total_cmp(&left.running_score()).then(left.rank.cmp(&right.rank))
        });
        if continuations.first().is_some_and(|best| self.goes_on(best.running_score())) {
            self.branch(&continuations[..count.min(self.beams.width)], pages);
            return Ok(Progress::Continues);
        }
        self.report(report);
        Ok(Progress::Over)
    }

    /// Fills `best` with the best candidates over all beams, and returns how many there are. When
    /// sampling, the keys make that a draw without replacement over all the beams at once.
    fn rank(&self, picked: &[Picked<'_>], best: &mut [Continuation]) -> usize {
        // At the first step one sequence stands for every beam. The others would be its copies, so
        // they are ruled out.
        let is_first = self.length == 1;
        let count = if is_first { self.beams.width } else { picked.len() };
        let sequence = |beam| if is_first { 0 } else { beam };
        let score = |beam| match beam {
            1.. if is_first => RULED_OUT,
            _ => self.group.buffers.sequences[beam].score,
        };
        let mut taken = [0; MAX_BEAMS];
        for (rank, slot) in best.iter_mut().enumerate() {
            let heads = (0..count).filter_map(|beam| {
                Some((beam, picked[sequence(beam)].candidates.get(taken[beam])?))
            });
            let key = |(beam, candidate): (usize, &Candidate)| score(beam) + candidate.key;
            let head = heads.reduce(|best, next| if key(next) > key(best) { next } else { best });
            let Some((beam, &Candidate { token, logprob, .. })) = head else { return rank };
            taken[beam] += 1;
            let stops = self.group.entry.job.finish(token, self.length).is_some();
            let parent = sequence(beam);
            let score = score(beam) + logprob;
            *slot = Continuation { rank, parent, token, logprob, score, stops };
        }
        best.len()
    }

    /// Keeps a continuation as a hypothesis, if it beats one. Only the best `width` may finish;
    /// the others are spares, to replace those that do.
    fn offer(&mut self, continuation: &Continuation) {
        let finished = continuation.stops && continuation.rank < self.beams.width;
        let penalized = self.penalize(continuation.score, self.length);
        let score = if finished { penalized } else { penalized + RULED_OUT };
        let buffers = &mut self.group.buffers;
        let Some(place) = buffers.hypotheses.iter().position(|kept| score > kept.score) else {
            return;
        };
        buffers.hypotheses[place..].rotate_right(1);
        let kept = &mut buffers.hypotheses[place];
        let parent = &buffers.sequences[continuation.parent];
        kept.reset();
        kept.tokens.extend_from_slice(&parent.tokens[self.group.entry.job.prompt.len()..]);
        kept.tokens.push(continuation.token);
        kept.logprobs.extend_from_slice(&parent.logprobs);
        kept.logprobs.push(continuation.logprob);
        (kept.score, kept.finished) = (score, finished);
    }

    fn penalize(&self, score: f32, length: usize) -> f32 {
        score / (length as f64).powf(self.beams.length_penalty) as f32
    }

    /// Whether a beam with the score `best` is worth another step.
    fn goes_on(&self, best: f32) -> bool {
        let Beams { width, early_stopping, length_penalty, .. } = self.beams;
        let hypotheses = &self.group.buffers.hypotheses;
        let longest = self.group.entry.job.max_new_tokens;
        let is_full = hypotheses.iter().all(|kept| kept.finished);
        if self.length == longest || (is_full && early_stopping == EarlyStopping::Eager) {
            return false;
        }
        let may_grow = early_stopping == EarlyStopping::Never && length_penalty > 0.0;
        let hope = self.penalize(best, if may_grow { longest } else { self.length });
        hope > if is_full { hypotheses[width - 1].score } else { RULED_OUT }
    }

    /// Makes the sequences hold `next`, in order. A parent's best child reuses the parent's
    /// sequence, and its other children fork into those of beams that have no child.
    fn branch(&mut self, next: &[Continuation], pages: &mut Pages) {
        let sequences = &mut self.group.buffers.sequences;
        let heir = |sequence| next.iter().position(|child| child.parent == sequence);
        let mut childless = (0..sequences.len()).filter(|&sequence| heir(sequence).is_none());
        for (rank, child) in next.iter().enumerate() {
            let mut home = child.parent;
            if heir(child.parent) != Some(rank) {
                home = childless.next().expect("there is a lane for every beam");
                let pair = sequences.get_disjoint_mut([home, child.parent]);
                let [sequence, parent] = pair.expect("a parent is not childless");
                sequence.fork(parent, pages);
            }
            sequences[home].rank = rank;
        }
        for unused in childless {
            pages.release(&mut sequences[unused].table);
            sequences[unused].rank = usize::MAX;
        }
        sequences.sort_unstable_by_key(|sequence| sequence.rank);
        for (sequence, child) in sequences.iter_mut().zip(next) {
            sequence.tokens.push(child.token);
            sequence.logprobs.push(child.logprob);
            sequence.score = child.running_score();
        }
        self.group.live = next.len();
    }

    /// Reports the best hypotheses. If too few have finished, the rest are reported empty, as in
    /// transformers.
    fn report(&self, report: &mut impl FnMut(Event)) {
        let job = &self.group.entry.job;
        for (index, kept) in self.group.buffers.hypotheses[..self.beams.returned].iter().enumerate()
        {
            for (&token, &logprob) in kept.tokens.iter().zip(&kept.logprobs) {
                report(Event::Token { token, logprob });
            }
            let finish = kept.tokens.last().and_then(|&last| job.finish(last, kept.tokens.len()));
            let reason = finish.unwrap_or(Finish::Length);
            report(Event::Finished { reason, last: index + 1 == self.beams.returned });
        }
    }
}
