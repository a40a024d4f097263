//! Logits processing and sampling: turning a row's logits into a few candidates, on the device that
//! holds them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The most candidates that one pick returns.
pub const MAX_CANDIDATES: usize = 128;

/// What to do with the logits of one decoder row. In order:
///
/// 1. If any logit is NaN or infinite, stop: the pick is [`Picked::broken`].
/// 2. For a beam, take the log-softmax.
/// 3. Raise the favored tokens. Apply the edits, then the mask, the timestamps' rule and the
///    forced token.
/// 4. When sampling, apply the filters of [`Sampling`].
/// 5. Unless it is `unnormalized`, take the log-softmax. The results are the candidates' `logprob`.
/// 6. Rank by `key`, ties going to the lower token. Tokens at minus infinity are never returned.
///
/// This is the order of transformers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pick {
    /// A row of [`crate::Step::decoder`]. Picks are in row order, at most one to a row.
    pub row: usize,
    pub beam: bool,
    /// Skips step 5. It is set for beams, unless the request has `renormalize_logits`.
    pub unnormalized: bool,
    pub favored: Option<Favored>,
    /// A range of [`crate::Step::edits`], applied in order.
    pub edits: Range<usize>,
    /// Where a mask starts in [`crate::Step::masks`]: bit `t % 32` of its word `t / 32` is set
    /// if token `t` is allowed.
    pub mask: Option<usize>,
    /// Whisper's first timestamp. If the tokens from there on are together likelier than any one
    /// before them, all those before are banned.
    pub timestamps: Option<u32>,
    /// Sets this token's score to zero and bans every other.
    pub forced: Option<u32>,
    pub sampling: Option<Sampling>,
    /// The seed of the [`noise`], when sampling.
    pub stream: u64,
    /// How many of the best tokens by `key` to return, up to [`MAX_CANDIDATES`].
    pub candidates: usize,
    /// How many of the best tokens by `logprob` to return besides, up to [`MAX_CANDIDATES`].
    pub alternatives: usize,
    /// A token whose `logprob` is wanted whatever its rank, to score a prompt.
    pub scored: Option<u32>,
}

/// An amount that is added to the scores of many tokens, as a watermark does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Favored {
    /// The tokens, in the form of [`Pick::mask`].
    pub mask: usize,
    pub amount: f32,
}

/// A change to one token's score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    /// Adds `amount` to the token's score. Minus infinity bans the token.
    Add { token: u32, amount: f32 },
    /// Divides a positive score by `factor`, and multiplies a negative one.
    Penalize { token: u32, factor: f32 },
    /// Adds `factor` times the score's magnitude, unless the token is banned.
    Boost { token: u32, factor: f32 },
}

/// The sampling parameters: filters that apply in this order, as transformers' logits warpers do.
/// Each spares the best `keep` tokens. A filter at its default does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Divides the scores. At least 1e-5, so that they stay finite.
    pub temperature: f32,
    /// How many of the best tokens stay, or zero for all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub epsilon_cutoff: f32,
    pub eta_cutoff: f32,
    /// transformers' `min_tokens_to_keep`. At least 1; the scheduler raises it for beams.
    pub keep: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            epsilon_cutoff: 0.0,
            eta_cutoff: 0.0,
            keep: 1,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Candidate {
    pub token: u32,
    pub logprob: f32,
    /// `logprob`, plus [`noise`] when sampling. The best keys are then a draw without replacement.
    pub key: f32,
}

/// The result of a [`Pick`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Picked<'a> {
    /// The model produced a logit that is not a finite number.
    pub broken: bool,
    /// For an encoder task, the row's logits or hidden states: see [`crate::Capacity::head_width`].
    pub head_output: &'a [f32],
    /// The best tokens by `key`, best first. There are fewer than were asked for if the rest are
    /// banned.
    pub candidates: &'a [Candidate],
    /// The likeliest tokens, best first, each with `key` equal to `logprob`.
    pub alternatives: &'a [Candidate],
    /// The log-probability of [`Pick::scored`], else zero.
    pub scored: f32,
}

/// Standard Gumbel noise, a pure function of its arguments, so that a sample depends on neither
/// the batch nor the order of the work, and can be repeated after a restart.
pub fn noise(stream: u64, token: u32) -> f32 {
    let uniform = ((random_bits(stream, token) >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
    -(-uniform.ln()).ln() as f32
}

/// An upper bound on [`noise`] that is far cheaper to compute, to rule tokens out early.
#[inline]
pub fn noise_ceiling(stream: u64, token: u32) -> f32 {
    // With n leading ones, 1 - u exceeds 2^-(n+1), and -ln(-ln u) is under -ln(1 - u).
    (random_bits(stream, token).leading_ones() + 1) as f32 * 0.7
}

/// The output function of SplitMix64.
#[inline]
fn random_bits(stream: u64, token: u32) -> u64 {
    let mut bits = stream.wrapping_add((u64::from(token) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}
