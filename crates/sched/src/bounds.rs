//! What a job may ask for. Request validation refuses by these rules, so the scheduler can rely on
//! them.

use std::slice;

use ir::{Capacity, MAX_CANDIDATES, PAGE_TOKENS, Program, Sampling};
use serde::{Deserialize, Serialize};

use crate::job::{
    Choices, EncodeParams, FrequencyPenalty, Job, MAX_BEAMS, MAX_END_TOKENS, MAX_RULE_TOKENS, Rows,
    Rules,
};
use crate::{DraftModel, EVENT_VALUES, StepCost};

/// Everything that the scheduler is told about its engine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    pub capacity: Capacity,
    pub layers: Layers,
    /// The most jobs that run at once.
    pub running_jobs: usize,
    /// The most of those that are not short, and the most sequences that they have.
    pub long_jobs: usize,
    pub long_sequences: usize,
    /// The most jobs that run or wait.
    pub jobs: usize,
    /// The most prefill tokens, of prompts or encoder inputs, in one step. A longer encoder input
    /// is spread over several steps.
    pub prefill_tokens: usize,
    /// The most rows of a short job. At most [`ir::INTERRUPTING_ROWS`].
    pub short_rows: usize,
    /// The number of operations in the encoder. Zero without one.
    pub encoder_ops: usize,
    /// Whether to share the pages of equal prefixes, if the model has no encoder.
    pub prefix_caching: bool,
    /// The most drafted tokens for one sequence in one step.
    pub speculate: usize,
    pub cost: StepCost,
    pub draft_model: Option<DraftModel>,
}

/// What a model's layers need beyond pages that hold every token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers {
    pub window: Option<usize>,
    /// A sequence that grows past this length is computed again: see [`ir::Extension`].
    pub extends_after: Option<usize>,
    /// A recurrent state cannot be shared or rolled back, so there are no beams, drafts or cached prefixes.
    pub is_recurrent: bool,
    /// Whether jobs with floats go through a [tower of their own](ir::Stage::second_tower).
    pub has_towers: bool,
}

impl Layers {
    pub fn of(program: &Program) -> Self {
        Self {
            window: program.window(),
            extends_after: program.extends_after(),
            is_recurrent: program.is_recurrent(),
            has_towers: program.decoder.second_tower().is_some(),
        }
    }

    pub(crate) fn is_extended(&self, length: usize) -> bool {
        self.extends_after.is_some_and(|after| length > after)
    }
}

/// Why a job cannot run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("`{field}` holds token id {token}, but the model's ids end at {}", .vocabulary - 1)]
    UnknownToken { field: &'static str, token: u32, vocabulary: usize },
    #[error("{what} is {given}, but must be from {least} to {most}")]
    OutOfRange { what: &'static str, given: usize, least: usize, most: usize },
    #[error(
        "the request may need {needed} tokens of cache, but the server has {available}; \
         lower `num_beams` or `max_new_tokens`, or raise --max-batch-total-tokens"
    )]
    TooLarge { needed: usize, available: usize },
    #[error("`{0}` is not a number that it can take")]
    BadNumber(&'static str),
    #[error("beam search cannot be combined with {0}; set `num_beams` to 1")]
    NotWithBeams(&'static str),
    #[error("a model either generates text or runs an encoder task, and this one does the other")]
    WrongKind,
}

impl Bounds {
    /// A [`Capacity::edits`] that holds the step of any one job.
    pub fn edits_for(sequences: usize, own_length: usize, source_length: usize) -> usize {
        // Per token of history: repetition, frequency, presence and an n-gram ban. Per token of
        // input: a penalty and a ban. Per end token: a ban and a boost.
        let input_length = if source_length == 0 { own_length } else { source_length };
        let row = 4 * own_length + 2 * input_length + MAX_RULE_TOKENS + 2 * MAX_END_TOKENS;
        sequences.min(MAX_BEAMS) * row
    }

    /// Whether prefix caching applies. In an encoder-decoder it cannot, since a decoder's page
    /// depends on the encoder's input too.
    pub(crate) fn reuses_prefixes(&self) -> bool {
        self.prefix_caching && self.capacity.source_length == 0 && !self.layers.is_recurrent
    }

    /// How many jobs with floats the engine may hold, since each is far larger than one of tokens:
    /// those that can run at once, and enough to follow them.
    pub fn float_jobs(&self) -> usize {
        let Capacity { source_length, own_length, decoder_rows, pages, .. } = self.capacity;
        let running = match source_length {
            0 => 2 * (decoder_rows / own_length),
            rows => pages * PAGE_TOKENS / rows,
        };
        running.min(self.long_jobs) + 2
    }

    /// The most floats of one job.
    pub fn floats(&self) -> usize {
        let Capacity { source_length, own_length, float_width, .. } = self.capacity;
        float_width * if source_length == 0 { own_length } else { source_length }
    }

    /// Accepts a job only if it can run to its end with the engine to itself.
    pub fn check(&self, job: &Job) -> Result<(), Refusal> {
        let floats = self.floats_of(job);
        if !(self.layers.has_towers && job.floats.is_empty()) {
            within("the count of floats", job.floats.len(), floats, floats)?;
        }
        if self.capacity.head_width.is_some() || job.encode.is_some() {
            return self.check_encoder_task(job).and_then(|()| self.check_tokens(job));
        }
        self.check_counts(job)?;
        self.check_tokens(job)?;
        check_numbers(job)?;
        let pools = [
            (job.most_pages(), self.capacity.pages),
            (self.claim(job, usize::MAX), self.claimable()),
        ];
        if let Some((needed, available)) =
            pools.into_iter().find(|(needed, available)| needed > available)
        {
            let (needed, available) = (needed * PAGE_TOKENS, available * PAGE_TOKENS);
            return Err(Refusal::TooLarge { needed, available });
        }
        Ok(())
    }

    /// Gives a job's choices as many sequences as it can have.
    pub fn widen(&self, job: &mut Job) {
        let count = job.choices.as_ref().map_or(0, |choices| choices.tokens.len());
        for width in (1..=count.min(MAX_BEAMS)).rev() {
            job.choices.iter_mut().for_each(|choices| choices.width = width);
            if self.check(job).is_ok() {
                return;
            }
        }
    }

    fn check_choices(&self, job: &Job, choices: &Choices) -> Result<(), Refusal> {
        let lengths = || choices.tokens.iter().map(Vec::len);
        let most = if self.layers.is_recurrent { 1 } else { MAX_BEAMS.min(self.long_sequences) };
        let others =
            [job.beams.is_some(), job.score_prompt, job.masks() > 0, !job.resumed.is_empty()];
        within("the count of tokens in `choices`", lengths().sum(), 1, MAX_RULE_TOKENS)?;
        within("the shortest choice", lengths().min().unwrap_or(0), 1, job.max_new_tokens)?;
        within("the longest choice", choices.longest(), 1, job.max_new_tokens)?;
        within("the count of choices at once", choices.width, 1, most)?;
        within("the count of searches beside choices", others.contains(&true).into(), 0, 0)
    }

    /// The smallest valid job, for a warm-up.
    pub fn shortest_job(&self) -> Job {
        let source = vec![0; self.capacity.source_length.min(1)];
        let encode = EncodeParams { second_segment: 1, padding: 0, rows: Rows::All };
        let encode = self.capacity.head_width.map(|_| encode);
        let floats = vec![0.0; self.capacity.float_width].into();
        Job { source, prompt: vec![0], floats, max_new_tokens: 1, encode, ..Job::default() }
    }

    fn floats_of(&self, job: &Job) -> usize {
        let rows = if job.source.is_empty() { &job.prompt } else { &job.source };
        rows.len() * self.capacity.float_width
    }

    fn check_encoder_task(&self, job: &Job) -> Result<(), Refusal> {
        let Capacity { source_length, own_length, logit_rows, head_width, .. } = self.capacity;
        let encode = head_width.and(job.encode.as_ref()).ok_or(Refusal::WrongKind)?;
        within("the input's length", job.source.len(), source_length.min(1), source_length)?;
        within("the input's length", job.prompt.len(), 1, own_length)?;
        within("the count of tokens to predict", encode.picks(job), 1, logit_rows)?;
        within("the count of padding tokens", encode.padding, 0, job.prompt.len() - 1)?;
        if let Rows::Columns(columns) = &encode.rows {
            within("the count of columns", columns.len(), 1, EVENT_VALUES)?;
            let last = head_width.unwrap_or(0).saturating_sub(1);
            columns.iter().try_for_each(|&column| within("a column", column as usize, 0, last))?;
        }
        let Rows::At(positions) = &encode.rows else { return Ok(()) };
        let mut least = 0;
        for &position in positions {
            within("a position to read", position, least, job.prompt.len() - 1)?;
            least = position + 1;
        }
        Ok(())
    }

    fn check_counts(&self, job: &Job) -> Result<(), Refusal> {
        let Capacity { source_length, own_length, .. } = self.capacity;
        within("the input's length", job.source.len(), source_length.min(1), source_length)?;
        within("the prompt's length", job.prompt.len(), 1, own_length.saturating_sub(1))?;
        within("`max_new_tokens`", job.max_new_tokens, 1, own_length - job.prompt.len())?;
        within("the count of resumed tokens", job.resumed.len(), 0, job.max_new_tokens - 1)?;
        within("the count of end tokens", job.end_tokens.len(), 0, MAX_END_TOKENS)?;
        within("the count of top tokens", job.alternatives, 0, MAX_CANDIDATES)?;
        let lists = || job.rules.lists().map(|(_, tokens)| tokens.len());
        within("the count of banned and biased token ids", lists().sum(), 0, MAX_RULE_TOKENS)?;
        let phrases = job.rules.sequence_bias.iter().map(|(tokens, _)| tokens);
        for phrase in phrases.chain(&job.rules.bad_words) {
            within("the length of a banned or biased phrase", phrase.len(), 1, MAX_RULE_TOKENS)?;
        }
        within("the count of masks for a token", job.masks(), 0, self.capacity.sequences)?;
        if let Some(detection) = &job.detection {
            within(
                "the prompt's length",
                job.prompt.len(),
                detection.start.saturating_add(2),
                own_length,
            )?;
        }
        if let Some(timestamps) = job.rules.timestamps {
            let last = self.capacity.vocabulary - 1;
            within("the first timestamp's id", timestamps.first as usize, 1, last)?;
            within("the count of grammars beside timestamps", job.masked.into(), 0, 0)?;
        }
        job.choices.iter().try_for_each(|choices| self.check_choices(job, choices))?;
        let Some(beams) = job.beams else { return Ok(()) };
        within("`num_beams`", beams.width, 2, MAX_BEAMS.min(self.long_sequences))?;
        within("`num_return_sequences`", beams.returned, 1, beams.width)?;
        let conflicts = [
            (self.layers.is_recurrent, "this model's recurrent layers"),
            (job.masked, "a grammar"),
            (job.alternatives > 0, "top tokens"),
            (!job.resumed.is_empty(), "resuming"),
        ];
        match conflicts.into_iter().find(|&(present, _)| present) {
            Some((_, conflict)) => Err(Refusal::NotWithBeams(conflict)),
            None => Ok(()),
        }
    }

    fn check_tokens(&self, job: &Job) -> Result<(), Refusal> {
        let vocabulary = self.capacity.vocabulary;
        let lists = [
            ("inputs", &job.source[..]),
            ("inputs", &job.prompt),
            ("inputs", &job.resumed),
            ("lang_to_id", job.detection.as_ref().map_or(&[], |it| &it.languages)),
            (
                "no_timestamps_token_id",
                job.detection.as_ref().map_or(&[], |it| slice::from_ref(&it.no_speech)),
            ),
            ("eos_token_id", &job.end_tokens),
            ("forced_bos_token_id", job.rules.forced_second.as_slice()),
            ("forced_eos_token_id", job.rules.forced_last.as_slice()),
        ];
        let choices = job.choices.iter().flat_map(|it| &it.tokens).map(|it| ("choices", &it[..]));
        for (field, tokens) in lists.into_iter().chain(job.rules.lists()).chain(choices) {
            if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(Refusal::UnknownToken { field, token, vocabulary });
            }
        }
        Ok(())
    }
}

fn within(what: &'static str, given: usize, least: usize, most: usize) -> Result<(), Refusal> {
    let refusal = Refusal::OutOfRange { what, given, least, most };
    if (least..=most).contains(&given) { Ok(()) } else { Err(refusal) }
}

fn check_numbers(job: &Job) -> Result<(), Refusal> {
    let rules = &job.rules;
    let sampling = job.sampling.unwrap_or_default();
    let Sampling { top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, .. } = sampling;
    let is_factor = |factor: Option<f32>| factor.is_none_or(|f| f.is_finite() && f > 0.0);
    let is_share = |share| (0.0..=1.0).contains(&share);
    let frequency = rules.frequency_penalty.map(|penalty| match penalty {
        FrequencyPenalty::Share(amount) | FrequencyPenalty::Count(amount) => amount,
    });
    let decay = rules.exponential_decay_length_penalty.map(|(_, factor)| factor);
    let checks = [
        ("temperature", (1e-5..f32::INFINITY).contains(&sampling.temperature)),
        ("top_p", is_share(top_p)),
        ("min_p", is_share(min_p)),
        ("typical_p", is_share(typical_p)),
        ("epsilon_cutoff", is_share(epsilon_cutoff)),
        ("eta_cutoff", is_share(eta_cutoff)),
        ("repetition_penalty", is_factor(rules.repetition_penalty)),
        ("encoder_repetition_penalty", is_factor(rules.encoder_repetition_penalty)),
        ("exponential_decay_length_penalty", is_factor(decay)),
        ("frequency_penalty", frequency.is_none_or(f32::is_finite)),
        ("presence_penalty", rules.presence_penalty.is_none_or(f32::is_finite)),
        ("sequence_bias", rules.sequence_bias.iter().all(|(_, bias)| *bias < f32::INFINITY)),
        (
            "watermark",
            rules
                .watermark
                .is_none_or(|it| (0.0..=1.0).contains(&it.gamma) && it.delta.is_finite()),
        ),
        ("length_penalty", job.beams.is_none_or(|beams| beams.length_penalty.is_finite())),
    ];
    match checks.into_iter().find(|&(_, valid)| !valid) {
        Some((field, _)) => Err(Refusal::BadNumber(field)),
        None => Ok(()),
    }
}

impl Job {
    /// How many sequences this job runs at once: one, or one for each beam or choice of a round.
    pub fn width(&self) -> usize {
        let choices = self.choices.as_ref().map(|choices| choices.width);
        self.beams.map(|beams| beams.width).or(choices).unwrap_or(1)
    }

    /// Whether its sequences part after the prompt, so that it cannot go on from the tokens that
    /// it has reported.
    pub fn forks(&self) -> bool {
        self.beams.is_some() || self.choices.is_some()
    }

    /// The tokens that are computed once for all of its sequences. A row scores one token, so each
    /// choice has the prompt's last for itself.
    pub(crate) fn before_fork(&self) -> usize {
        self.prompt.len() - usize::from(self.choices.is_some())
    }

    /// The masks that each of its picks has: a grammar's or Whisper's, and a watermark's.
    pub(crate) fn masks(&self) -> usize {
        let is_speech = self.detection.is_some() || self.rules.timestamps.is_some();
        usize::from(self.masked || is_speech) + usize::from(self.rules.watermark.is_some())
    }

    /// The most pages that this job can hold at once. Beams share the source and the full pages of
    /// the prompt, and a sequence's last token is never stored.
    pub fn most_pages(&self) -> usize {
        let shared = self.before_fork() / PAGE_TOKENS;
        let own = (self.prompt.len() + self.max_new_tokens - 1).div_ceil(PAGE_TOKENS);
        self.source.len().div_ceil(PAGE_TOKENS) + shared + self.width() * (own - shared)
    }
}

impl Rules {
    /// Each list of token ids, with the name that users know it by.
    fn lists(&self) -> impl Iterator<Item = (&'static str, &[u32])> {
        let biased = self.sequence_bias.iter().map(|(tokens, _)| ("sequence_bias", &tokens[..]));
        let banned = self.bad_words.iter().map(|tokens| ("bad_words_ids", &tokens[..]));
        biased.chain(banned).chain([
            ("suppress_tokens", &self.suppress_tokens[..]),
            ("begin_suppress_tokens", &self.begin_suppress_tokens[..]),
        ])
    }
}
