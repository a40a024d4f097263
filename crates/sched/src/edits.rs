//! Logits processors: turns a job's penalties and bans into edits to one row of logits, as
//! transformers 4.51.3 makes them.

use ir::Edit;

use crate::token_sums::TokenSums;
use crate::{FrequencyPenalty, Job, Rules};

/// The cap on an end token's boost: enough to outweigh any logit, and small enough to stay finite
/// at the lowest temperature.
const MAX_BOOST: f64 = 1e20;

/// A sequence that is about to gain a token.
pub struct Position<'a> {
    pub job: &'a Job,
    /// The prompt and what has been generated.
    pub history: &'a [u32],
    pub beam: usize,
}

impl Position<'_> {
    /// Emits the edits in the order that they apply. [`crate::Bounds::edits_for`] bounds them.
    pub fn edits(&self, token_sums: &mut TokenSums, emit: &mut impl FnMut(Edit)) {
        if self.forced().is_some() {
            return;
        }
        self.bias(token_sums, emit);
        self.penalize_repeats(token_sums, emit);
        self.penalize_frequency(token_sums, emit);
        self.boost_end(token_sums, emit);
        // A ban has the same effect wherever it comes.
        for token in self.banned().chain(self.suppressed()) {
            emit(Edit::Add { token, amount: f32::NEG_INFINITY });
        }
    }

    /// The token that is forced here, if any. It overrides every ban, the minimum length included.
    pub fn forced(&self) -> Option<u32> {
        let rules = &self.job.rules;
        let last = rules.forced_last.filter(|_| self.generated() + 1 == self.job.max_new_tokens);
        last.or(rules.forced_second.filter(|_| self.history.len() == 1))
    }

    /// Whether the forced token is also suppressed. Suppression is the one ban that applies after
    /// forcing, so that leaves no token at all.
    pub fn is_dead_end(&self) -> bool {
        self.forced().is_some_and(|forced| self.suppressed().any(|token| token == forced))
    }

    fn generated(&self) -> usize {
        self.history.len() - self.job.prompt.len()
    }

    fn input(&self) -> &[u32] {
        if self.job.source.is_empty() { &self.job.prompt } else { &self.job.source }
    }

    /// Applies `sequence_bias`. A token's biases are summed before they are added, starting with
    /// the one for that token alone, so that rounding is transformers'.
    fn bias(&self, token_sums: &mut TokenSums, emit: &mut impl FnMut(Edit)) {
        let biases = &self.job.rules.sequence_bias;
        for (phrase, bias) in biases.iter().filter(|(phrase, _)| phrase.len() == 1) {
            *token_sums.entry(phrase[0]) = *bias;
        }
        for (phrase, bias) in biases.iter().filter(|(phrase, _)| phrase.len() > 1) {
            if let Some(token) = self.completion(phrase) {
                *token_sums.entry(token) += bias;
            }
        }
        token_sums.drain().for_each(|(token, amount)| emit(Edit::Add { token, amount }));
    }

    fn penalize_repeats(&self, token_sums: &mut TokenSums, emit: &mut impl FnMut(Edit)) {
        let mut penalize = |tokens, factor| {
            token_sums.count(tokens).for_each(|(token, _)| emit(Edit::Penalize { token, factor }));
        };
        if let Some(penalty) = self.job.rules.encoder_repetition_penalty
            && (self.beam == 0 || self.job.rules.penalizes_every_beam)
        {
            penalize(self.input(), penalty.recip());
        }
        if let Some(penalty) = self.job.rules.repetition_penalty {
            penalize(self.history, penalty);
        }
    }

    fn penalize_frequency(&self, token_sums: &mut TokenSums, emit: &mut impl FnMut(Edit)) {
        let mut subtract = |tokens, penalty: &dyn Fn(f32) -> f32| {
            for (token, count) in token_sums.count(tokens) {
                emit(Edit::Add { token, amount: -penalty(count) });
            }
        };
        let generated = &self.history[self.job.prompt.len()..];
        match self.job.rules.frequency_penalty {
            Some(FrequencyPenalty::Share(penalty)) => {
                subtract(self.history, &|count| count / self.history.len() as f32 * penalty);
            }
            Some(FrequencyPenalty::Count(penalty)) => subtract(generated, &|count| count * penalty),
            None => {}
        }
        if let Some(penalty) = self.job.rules.presence_penalty {
            subtract(generated, &|_| penalty);
        }
    }

    fn boost_end(&self, token_sums: &mut TokenSums, emit: &mut impl FnMut(Edit)) {
        if let Some((start, decay)) = self.job.rules.exponential_decay_length_penalty
            && self.generated() > start
        {
            let growth = f64::from(decay).powf((self.generated() - start) as f64);
            let factor = (growth - 1.0).min(MAX_BOOST) as f32;
            for (token, _) in token_sums.count(&self.job.end_tokens) {
                emit(Edit::Boost { token, factor });
            }
        }
    }

    fn banned(&self) -> impl Iterator<Item = u32> {
        let Job { rules, end_tokens, min_new_tokens, .. } = self.job;
        let is_end = |phrase: &[u32]| phrase.len() == 1 && end_tokens.contains(&phrase[0]);
        let bad_words = rules.bad_words.iter().filter(move |phrase| !is_end(phrase));
        let early_ends = if self.generated() < *min_new_tokens { &end_tokens[..] } else { &[] };
        self.repeats(self.history, rules.no_repeat_ngram_size)
            .chain(self.repeats(self.input(), rules.encoder_no_repeat_ngram_size))
            .chain(bad_words.filter_map(|phrase| self.completion(phrase)))
            .chain(early_ends.iter().copied())
    }

    fn suppressed(&self) -> impl Iterator<Item = u32> {
        let Job { rules, prompt, .. } = self.job;
        let begin = usize::from(prompt.len() == 1 && rules.forced_second.is_some());
        let first = if self.generated() == begin { &rules.begin_suppress_tokens[..] } else { &[] };
        rules.suppress_tokens.iter().chain(first).copied()
    }

    /// The tokens that would repeat one of the n-grams of `text`.
    fn repeats(&self, text: &[u32], size: usize) -> impl Iterator<Item = u32> {
        let start = size.checked_sub(1).and_then(|stem| self.history.len().checked_sub(stem));
        start.into_iter().flat_map(move |start| {
            let stem = &self.history[start..];
            // Comparing one token first settles nearly every n-gram without a call.
            let matches = move |ngram: &&[u32]| {
                stem.first().is_none_or(|&first| first == ngram[0]) && ngram.starts_with(stem)
            };
            text.windows(size).filter(matches).map(move |ngram| ngram[size - 1])
        })
    }

    /// A phrase's last token, if the rest has just occurred. transformers skips a phrase that is
    /// longer than the history, even by the one token that it would add.
    fn completion(&self, phrase: &[u32]) -> Option<u32> {
        let (&last, stem) = phrase.split_last()?;
        (phrase.len() <= self.history.len() && self.history.ends_with(stem)).then_some(last)
    }
}

impl Rules {
    /// transformers keeps biases in a dictionary, so a phrase given twice has its last bias, once.
    /// Single tokens, which may be many, need no search: `bias` overwrites theirs.
    pub(crate) fn merge_repeated_phrases(&mut self) {
        let biases = &mut self.sequence_bias;
        for later in 0..biases.len() {
            if biases[later].0.len() > 1
                && let Some(first) = (0..later).find(|&first| biases[first].0 == biases[later].0)
            {
                biases[first].1 = std::mem::take(&mut biases[later].1);
            }
        }
    }
}
