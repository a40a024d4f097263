//! Whisper's rules for decoding, as transformers has them.

use std::ops::Range;

use ir::{Pick, Picked, Step};
use serde::{Deserialize, Serialize};

use crate::group::SequenceGroup;
use crate::{Event, Failure};

/// Timestamps come in pairs around each segment, and never go back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timestamps {
    /// The token for no time at all. Later times follow it, and `<|notimestamps|>` precedes it.
    pub first: u32,
    /// The end token. Those before it are text.
    pub end: u32,
    /// `max_initial_timestamp_index`.
    pub latest_start: Option<u32>,
}

/// Language detection: before the prompt runs, the decoder is asked what follows its start token
/// alone. As a part of the job, that needs no second pass through the encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Detection {
    /// Where the start token is in the prompt.
    pub start: usize,
    /// The likeliest of these replaces the prompt's next token, and is reported as a
    /// [`Event::PromptAlternative`]. If there are none, the prompt stays as it is.
    pub languages: Vec<u32>,
    /// Its log-probability is reported as a [`Event::PromptScore`].
    pub no_speech: u32,
}

impl Timestamps {
    /// Fills `mask` with the tokens that may follow those `generated` so far.
    pub(crate) fn allow(self, generated: &[u32], mask: &mut [u32]) {
        let Self { first, end, latest_start } = self;
        let past = u32::MAX;
        let latest = generated.iter().rfind(|&&token| token >= first);
        let later = latest.map_or(first, |latest| latest + 1);
        let (others, timestamps) = match *generated {
            [] => (0..0, first..latest_start.map_or(past, |it| it.saturating_add(first + 1))),
            [.., last] if last < first => (0..first - 1, later..past),
            // A segment has just ended. The next may start at the same time.
            [.., before, last] if before < first => (end..first - 1, last..past),
            _ => (0..first - 1, 0..0),
        };
        for (word, start) in mask.iter_mut().zip((0..).step_by(32)) {
            let below = |bound: u32| ((1u64 << bound.saturating_sub(start).min(32)) - 1) as u32;
            let bits = |tokens: &Range<u32>| below(tokens.end) & !below(tokens.start);
            *word = bits(&others) | bits(&timestamps);
        }
    }
}

impl Detection {
    /// Adds the pick for the start token's `row`.
    pub(crate) fn pick(&self, row: usize, mask_words: usize, step: &mut Step) {
        let mask = step.masks.len();
        step.masks.resize(mask + mask_words, 0);
        for &token in self.languages.iter().chain([&self.no_speech]) {
            step.masks[mask + token as usize / 32] |= 1 << (token % 32);
        }
        // As for a beam, the scores are those from before the mask.
        step.picks.push(Pick {
            row,
            beam: true,
            unnormalized: true,
            mask: Some(mask),
            candidates: 2,
            scored: Some(self.no_speech),
            ..Pick::default()
        });
    }
}

impl SequenceGroup {
    /// The job's detection, until its result has come.
    pub(crate) fn detection(&self) -> Option<&Detection> {
        self.entry.job.detection.as_ref().filter(|_| !self.has_detected)
    }

    pub(crate) fn detect(
        &mut self,
        picked: Picked<'_>,
        report: &mut impl FnMut(Event),
    ) -> Result<(), Failure> {
        let Detection { start, languages, .. } = self.detection().ok_or(Failure::Invalid)?;
        if let Some(best) = picked.candidates.iter().find(|it| languages.contains(&it.token)) {
            let next = start + 1;
            self.buffers.sequences[0].tokens[next] = best.token;
            report(Event::PromptAlternative { token: best.token, logprob: best.logprob });
        }
        report(Event::PromptScore { logprob: picked.scored });
        self.has_detected = true;
        Ok(())
    }
}
