//! Output processing: appends a step's chosen tokens to a job, verifies its drafts, and finds
//! whether it has finished.

use ir::{Candidate, Picked, Step};

use crate::beams::Search;
use crate::group::SequenceGroup;
use crate::pages::{Pages, pages_for};
use crate::{Event, Failure, Finish, Job, MAX_BEAMS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Continues,
    Over,
}

impl SequenceGroup {
    /// Reports what the step gave this job, and appends its next tokens. Adds the count of accepted
    /// drafts to `accepted`. A draft never ends a sequence, since a token that would is not
    /// drafted.
    pub fn advance<'a>(
        &mut self,
        step: &Step,
        picked: impl Fn(usize) -> Picked<'a>,
        pages: &mut Pages,
        accepted: &mut usize,
        report: &mut impl FnMut(Event),
    ) -> Result<Progress, Failure> {
        let mut picks = std::mem::take(&mut self.picks);
        if !picks.is_empty() && self.detection().is_some() {
            return self.detect(finite(picked(picks.start))?, report).map(|()| Progress::Continues);
        }
        while self.entry.job.score_prompt
            && !picks.is_empty()
            && step.picks[picks.start].scored.is_some()
        {
            let position = finite(picked(picks.start))?;
            for &Candidate { token, logprob, .. } in position.alternatives {
                report(Event::PromptAlternative { token, logprob });
            }
            report(Event::PromptScore { logprob: position.scored });
            self.scored += 1;
            picks.start += 1;
        }
        if picks.is_empty() {
            return Ok(Progress::Continues);
        }
        if self.entry.job.forks() {
            let mut sequences = [Picked::default(); MAX_BEAMS];
            for (sequence, index) in sequences.iter_mut().zip(picks.clone()) {
                *sequence = finite(picked(index))?;
            }
            let sequences = &sequences[..picks.len()];
            return match self.entry.job.beams {
                Some(beams) => Search::new(self, beams).advance(sequences, pages, report),
                None => self.advance_choices(sequences, pages, report),
            };
        }
        let mut progress = self.append(finite(picked(picks.start))?, report)?;
        // Any further picks follow drafts. After a rejected draft they are ignored, even if they
        // hold NaN.
        for index in picks.skip(1) {
            let sequence = &mut self.buffers.sequences[0];
            if sequence.tokens.last() != Some(&step.decoder.tokens[step.picks[index].row]) {
                break;
            }
            sequence.computed += 1;
            *accepted += 1;
            progress = self.append(finite(picked(index))?, report)?;
        }
        let sequence = &mut self.buffers.sequences[0];
        pages.truncate(&mut sequence.table, pages_for(sequence.computed));
        Ok(progress)
    }

    fn append(
        &mut self,
        picked: Picked<'_>,
        report: &mut impl FnMut(Event),
    ) -> Result<Progress, Failure> {
        let &Candidate { token, logprob, .. } =
            picked.candidates.first().ok_or(Failure::NoTokenLeft)?;
        for &Candidate { token, logprob, .. } in picked.alternatives {
            report(Event::Alternative { token, logprob });
        }
        report(Event::Token { token, logprob });
        let history = &mut self.buffers.sequences[0].tokens;
        self.lookup.observe(&self.entry.job.source, history, token);
        history.push(token);
        self.entry.mask.clear();
        let Some(reason) = self.entry.job.finish(token, self.generated()) else {
            return Ok(Progress::Continues);
        };
        report(Event::Finished { reason, last: true });
        Ok(Progress::Over)
    }
}

impl Job {
    /// Why a sequence stops, if it does, once it has `generated` tokens and the last is `token`.
    pub(crate) fn finish(&self, token: u32, generated: usize) -> Option<Finish> {
        Finish::after(token, generated, &self.end_tokens, self.max_new_tokens)
    }
}

/// Fails on NaN or infinity. Extreme penalties can overflow a score even when the logits were
/// sound.
fn finite(picked: Picked<'_>) -> Result<Picked<'_>, Failure> {
    let overflowed = picked.candidates.iter().any(|candidate| !candidate.logprob.is_finite());
    if picked.broken || overflowed { Err(Failure::NotFinite) } else { Ok(picked) }
}
