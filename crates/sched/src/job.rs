//! A request as the engine sees it: token ids and numbers, no text.

use ir::Sampling;
use serde::{Deserialize, Serialize};

/// Names a job in commands and events. The sender never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// The most beams of one search.
pub const MAX_BEAMS: usize = 16;
/// The most tokens that end a sequence.
pub const MAX_END_TOKENS: usize = 7;
/// The most token ids in all the lists of one job's [`Rules`].
pub const MAX_RULE_TOKENS: usize = 4096;

/// One sequence to generate, one beam search, or one input to read. Several samples of a prompt are
/// several jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The encoder's input. Empty unless the model has both an encoder and a decoder.
    pub source: Vec<u32>,
    /// What the decoder starts from: the prompt, or the start token. Never empty.
    pub prompt: Vec<u32>,
    /// Tokens that an earlier engine generated for this job. They count as generated and are not
    /// reported again. Empty with beams.
    pub resumed: Vec<u32>,
    /// At least 1.
    pub max_new_tokens: usize,
    /// End tokens are banned until this many tokens have been generated.
    pub min_new_tokens: usize,
    pub end_tokens: Vec<u32>,
    /// `None` is greedy.
    pub sampling: Option<Sampling>,
    pub seed: u64,
    pub beams: Option<Beams>,
    pub rules: Rules,
    /// How many likeliest tokens to report at each position that has a score. Zero with beams.
    pub alternatives: usize,
    /// Report the log-probability of each prompt token after the first.
    pub score_prompt: bool,
    /// Before each token, wait for a mask of those allowed. Not with beams.
    pub masked: bool,
    /// For a model that reads. Of the rest, only `source` and `prompt` then count.
    pub reading: Option<Reading>,
}

/// What is wanted of an input that is only read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// Where in the prompt the second text of a pair begins. Past its end for a single text.
    pub second_segment: usize,
    pub rows: Rows,
}

/// The positions of the prompt whose numbers are reported.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rows {
    /// In ascending order.
    At(Vec<usize>),
    All,
    /// One row, the mean of all.
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Beams {
    /// From 2 to [`MAX_BEAMS`].
    pub width: usize,
    /// How many of the best to return, from 1 to `width`.
    pub returned: usize,
    pub length_penalty: f64,
    pub early_stopping: EarlyStopping,
}

/// transformers' `early_stopping`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EarlyStopping {
    /// `true`: as soon as `width` sequences have finished.
    Eager,
    /// `false`: when a better sequence is unlikely.
    Heuristic,
    /// `"never"`: when a better sequence is impossible.
    Never,
}

/// Changes to the logits. Names and meanings are those of transformers 4.51.3 unless stated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// Added to a sequence's last token wherever the tokens before it have just occurred.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// Applies to the source, or without one to the prompt.
    pub encoder_repetition_penalty: Option<f32>,
    /// Whether that reaches every beam, as in transformers 5. In 4 it reaches only the first.
    pub penalizes_every_beam: bool,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<FrequencyPenalty>,
    /// OpenAI's: subtracted from every token generated so far.
    pub presence_penalty: Option<f32>,
    /// Zero for none.
    pub no_repeat_ngram_size: usize,
    /// Zero for none. Applies to the source, or without one to the prompt.
    pub encoder_no_repeat_ngram_size: usize,
    pub bad_words: Vec<Vec<u32>>,
    /// `forced_bos_token_id`: forced when the sequence is one token long.
    pub forced_second: Option<u32>,
    /// `forced_eos_token_id`: forced as the last token that `max_new_tokens` allows.
    pub forced_last: Option<u32>,
    /// The start index and the decay factor.
    pub exponential_decay_length_penalty: Option<(usize, f32)>,
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
    /// Only a beam's scores are ever left otherwise.
    pub renormalize_logits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FrequencyPenalty {
    /// TGI's: times the token's share of the sequence, prompt included.
    Share(f32),
    /// OpenAI's: times the number of times the token has been generated.
    Count(f32),
}
