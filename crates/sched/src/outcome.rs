//! What a job makes of the results of its picks.

use ir::{Candidate, Picked, Step};

use crate::beams::Search;
use crate::pages::Pages;
use crate::run::Run;
use crate::{Event, Failure, Finish, Job, MAX_BEAMS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Continues,
    Over,
}

impl Run {
    /// Reports what the step gave this job, and appends its next tokens.
    pub fn advance<'a>(
        &mut self,
        step: &Step,
        picked: impl Fn(usize) -> Picked<'a>,
        pages: &mut Pages,
        report: &mut impl FnMut(Event),
    ) -> Result<Progress, Failure> {
        let mut lanes = [Picked::default(); MAX_BEAMS];
        let mut count = 0;
        for index in std::mem::take(&mut self.picks) {
            let result = finite(picked(index))?;
            if step.picks[index].scored.is_some() {
                report(Event::PromptScore { logprob: result.scored });
                self.scored += 1;
            } else {
                lanes[count] = result;
                count += 1;
            }
        }
        match self.ticket.job.beams {
            _ if count == 0 => Ok(Progress::Continues),
            Some(beams) => Search::new(self, beams).advance(&lanes[..count], pages, report),
            None => self.append(lanes[0], report),
        }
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
        self.seat.lanes[0].tokens.push(token);
        self.ticket.mask.clear();
        let Some(reason) = self.ticket.job.finish(token, self.generated()) else {
            return Ok(Progress::Continues);
        };
        report(Event::Finished { reason, last: true });
        Ok(Progress::Over)
    }
}

impl Job {
    /// Why a sequence stops, if it does, once it has `generated` tokens and the last is `token`.
    pub(crate) fn finish(&self, token: u32, generated: usize) -> Option<Finish> {
        if self.end_tokens.contains(&token) {
            Some(Finish::EndToken)
        } else {
            (generated == self.max_new_tokens).then_some(Finish::Length)
        }
    }
}

/// Extreme penalties can overflow a score even when the logits were sound.
fn finite(picked: Picked<'_>) -> Result<Picked<'_>, Failure> {
    let overflowed = picked.candidates.iter().any(|candidate| !candidate.logprob.is_finite());
    if picked.broken || overflowed { Err(Failure::NotFinite) } else { Ok(picked) }
}
