//! A request as the engine sees it: token ids and parameters, no text.

use std::sync::Arc;

use ir::{Sampling, Slot};
use serde::{Deserialize, Serialize};

use crate::speech::{Detection, Timestamps};
use crate::watermark::Watermark;

/// Names a job in commands and events. The sender never uses one twice, and gives older jobs
/// lower ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// The most beams of one search.
pub const MAX_BEAMS: usize = 16;
/// The most tokens that end a sequence.
pub const MAX_END_TOKENS: usize = 7;
/// The most token ids in all the lists of one job's [`Rules`].
pub const MAX_RULE_TOKENS: usize = 4096;

/// One sequence to generate, one beam search, one set of choices, or one input of an encoder task. Several samples of a
/// prompt are several jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The encoder's input. Empty unless the model has both an encoder and a decoder.
    pub source: Vec<u32>,
    /// What the decoder starts from: the prompt, or the start token. Never empty.
    pub prompt: Vec<u32>,
    /// The [floats](ir::Batch::floats) of each row of `source`, or without that of `prompt`.
    pub floats: Arc<[f32]>,
    pub detection: Option<Detection>,
    /// Tokens that an earlier engine generated for this job. They count as generated and are not
    /// reported again. Empty with beams.
    pub resumed: Vec<u32>,
    /// The most tokens to generate. At least 1.
    pub max_new_tokens: usize,
    /// End tokens are banned until this many tokens have been generated.
    pub min_new_tokens: usize,
    pub end_tokens: Vec<u32>,
    /// The sampling parameters, or `None` for greedy decoding.
    pub sampling: Option<Sampling>,
    pub seed: u64,
    pub beams: Option<Beams>,
    /// Continuations to score, in place of generating one. `max_new_tokens` is the longest's length.
    pub choices: Option<Choices>,
    pub rules: Rules,
    /// How many of the likeliest tokens to report at each position that has a score
    /// (`top_n_tokens`). Zero with beams.
    pub alternatives: usize,
    /// Report the log-probability of each prompt token after the first.
    pub score_prompt: bool,
    /// For guided decoding: before each token, wait for a grammar's mask of those allowed. Not with
    /// beams.
    pub masked: bool,
    /// One of many that somebody waits for together, so no other job is slowed for its sake.
    pub bulk: bool,
    pub scope: Scope,
    /// Set for an encoder task. Of the other fields, only `source`, `prompt`, `floats` and `scope`
    /// are then used.
    pub encode: Option<EncodeParams>,
}

/// Whose weights a job runs on, and with whom it may share the prefix cache: only with jobs whose
/// scope is equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub adapter: Option<Loaded>,
    /// A hash of the request's `cache_salt`.
    pub salt: Option<u64>,
}

/// An adapter in its slot. The sender keeps it there until all of its jobs have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Loaded {
    pub slot: Slot,
    /// Tells it from all else that any slot has held. The sender never uses one twice.
    pub number: u64,
}

/// The parameters of an encoder task's job, which generates nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EncodeParams {
    /// Where in the prompt the second text of a pair begins. Past its end for a single text.
    pub second_segment: usize,
    /// How many of the prompt's last tokens no row attends to.
    pub padding: usize,
    pub rows: Rows,
}

/// The positions of the prompt whose logits or hidden states are reported.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rows {
    /// These positions, in ascending order.
    At(Vec<usize>),
    All,
    /// Mean pooling: one row, the mean over all positions.
    Mean,
    /// One row, with the largest of each column.
    Max,
    /// Of the last position, only these columns.
    Columns(Vec<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Beams {
    /// `num_beams`: from 2 to [`MAX_BEAMS`].
    pub width: usize,
    /// How many of the best to return, from 1 to `width`.
    pub returned: usize,
    pub length_penalty: f64,
    pub early_stopping: EarlyStopping,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choices {
    /// Each has at least one token, and all together at most [`MAX_RULE_TOKENS`].
    pub tokens: Vec<Vec<u32>>,
    /// How many are scored side by side. It changes no score: see [`crate::Bounds::widen`].
    pub width: usize,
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

/// The settings of the logits processors. Names and meanings are those of transformers 4.51.3
/// unless stated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// TGI's, which comes before all the other rules.
    pub watermark: Option<Watermark>,
    /// Added to a sequence's last token wherever the tokens before it have just occurred.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// Applies to the tokens of the encoder's input, or in a decoder-only model to the prompt's.
    pub encoder_repetition_penalty: Option<f32>,
    /// Whether `encoder_repetition_penalty` reaches every beam, as in transformers 5. In 4 it
    /// reaches only the first.
    pub penalizes_every_beam: bool,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<FrequencyPenalty>,
    /// OpenAI's: subtracted from every token generated so far.
    pub presence_penalty: Option<f32>,
    /// The size of the n-grams that may not repeat, or zero for no ban.
    pub no_repeat_ngram_size: usize,
    /// The size of the input's n-grams that may not be generated, or zero for no ban. The input is
    /// the encoder's, or else the prompt.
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
    pub timestamps: Option<Timestamps>,
    /// Whether to take the log-softmax again after the penalties. It matters only for beams, since
    /// other scores are always normalized.
    pub renormalize_logits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FrequencyPenalty {
    /// TGI's formula: the penalty times the token's share of the sequence, prompt included.
    Share(f32),
    /// OpenAI's formula: the penalty times the number of times the token has been generated.
    Count(f32),
}
