//! The limits on requests and batches: their values if memory were unlimited, and the scheduler's
//! bounds that follow from them.

use ir::{Capacity, INTERRUPTING_ROWS, PAGE_TOKENS};
use sched::{Bounds, Layers, MAX_BEAMS, SHORT_JOBS, StepCost};
use serde::{Deserialize, Serialize};

use crate::{Conflict, DraftSpec, ModelSpec, PlanInputs, Requested};

/// The default length of the input, and of the output, for a model with no position limit.
const USUAL_LENGTH: usize = 4096;
/// When `max_total_tokens` has to be lowered, an encoder-decoder's input limit leaves this many
/// tokens for the output.
pub const RESERVED_OUTPUT_TOKENS: usize = 512;
pub const USUAL_CACHE_TOKENS: usize = 16_384;
/// The default prefill tokens in one step on a CPU: enough to keep its kernels at full speed, and
/// few enough not to stall other streams.
pub const USUAL_PREFILL_TOKENS: usize = 512;
/// The default prefill tokens in one step on a GPU.
const GPU_PREFILL_TOKENS: usize = 2048;
pub const USUAL_REQUESTS: usize = 128;
pub const USUAL_SEQUENCES: usize = 128;
/// The same on a CPU for a model with recurrent layers, whose state takes tens of MiB for each sequence.
const RECURRENT_SEQUENCES: usize = 16;
/// The rows of logits that a CPU computes at once. With this many, the head is bound by arithmetic
/// and not by reading its weights.
const LOGIT_ROWS: usize = 32;
const GPU_LOGIT_ROWS: usize = 128;
/// The most mask tokens that `fill-mask` predicts in one step, and so in one input. Each takes a
/// logit for every token of the vocabulary.
const MASKED_ROWS: usize = 64;
/// Extra pages for an encoder task's step, since each input ends in a partly empty page.
const SPARE_PAGES: usize = 16;
/// The highest value of any limit. It keeps every count within 32 bits and every size within 64.
pub const LARGEST_SETTING: usize = 1 << 24;

/// A request needs `input <= max_input_tokens`, `new <= max_output_tokens`, and
/// `input + new <= max_total_tokens`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub max_output_tokens: usize,
    pub max_batch_total_tokens: usize,
    pub max_batch_prefill_tokens: usize,
    pub max_batch_size: usize,
    pub max_concurrent_requests: usize,
    pub edge_bytes: usize,
    /// Whether there is memory for a second helper, which keeps quick grammars apart from slow ones.
    pub has_quick_helper: bool,
}

impl ModelSpec<'_> {
    /// The default of `max_total_tokens`, beside a given `max_input_tokens`.
    pub(crate) fn usual_total(&self, input: Option<usize>) -> usize {
        let length = self.positions.unwrap_or(USUAL_LENGTH);
        match (self.program.encoder.is_some(), self.positions) {
            _ if let Some([input, output]) = self.fixed_lengths() => input + output,
            _ if self.is_encoder_task => input.unwrap_or(length),
            (true, Some(_)) => input.unwrap_or(length) + length - 1,
            (true, None) => input.unwrap_or(length) + length,
            (false, _) => length.max(input.map_or(0, |input| input + 1)),
        }
    }
}

impl Limits {
    /// The limits that would apply if memory were unlimited.
    pub(crate) fn wanted(inputs: &PlanInputs) -> Result<Self, Conflict> {
        let spec = inputs.spec;
        let requested = &inputs.requested;
        check(spec, requested)?;
        let usual_total = spec.usual_total(requested.max_input_tokens);
        let budget = requested.max_batch_total_tokens;
        let total =
            requested.max_total_tokens.unwrap_or(usual_total.min(budget.unwrap_or(usize::MAX)));
        let has_few = spec.program.is_recurrent() && !inputs.on_gpu();
        let batch_size = requested.max_batch_size.unwrap_or(if has_few {
            RECURRENT_SEQUENCES
        } else {
            USUAL_SEQUENCES
        });
        let prefill = if inputs.on_gpu() { GPU_PREFILL_TOKENS } else { USUAL_PREFILL_TOKENS };
        let mut limits = Self {
            max_input_tokens: 0,
            max_total_tokens: 0,
            max_output_tokens: 0,
            max_batch_total_tokens: 0,
            max_batch_prefill_tokens: requested.max_batch_prefill_tokens.unwrap_or(prefill),
            max_batch_size: batch_size,
            max_concurrent_requests: requested.max_concurrent_requests.unwrap_or(USUAL_REQUESTS),
            edge_bytes: 0,
            has_quick_helper: !requested.is_one_of_several,
        }
        .with_total(spec, requested, total);
        let one_request = limits.max_batch_total_tokens;
        let usual_cache = USUAL_CACHE_TOKENS.min(limits.cache_for(spec, batch_size));
        let usable = limits.usable_cache(spec);
        limits.max_batch_total_tokens = budget.unwrap_or(usual_cache).clamp(one_request, usable);
        Ok(limits)
    }

    /// Returns these limits changed to allow requests of up to `total` tokens, with a KV cache that
    /// holds just one such request.
    pub(crate) fn with_total(self, spec: ModelSpec, requested: &Requested, total: usize) -> Self {
        if let Some([input, output]) = spec.fixed_lengths() {
            return Self {
                max_input_tokens: input,
                max_total_tokens: input + output,
                max_output_tokens: output,
                max_batch_total_tokens: input + output + spec.beam_tokens,
                ..self
            };
        }
        let positions = spec.positions.unwrap_or(usize::MAX);
        if spec.is_encoder_task {
            let input = requested.max_input_tokens.unwrap_or(total.min(positions));
            return Self {
                max_input_tokens: input,
                max_total_tokens: input,
                max_batch_total_tokens: input,
                ..self
            };
        }
        let (mut input, mut output) = ((total - 1).min(positions), (total - 1).min(positions - 1));
        if spec.program.encoder.is_some() && requested.max_total_tokens.is_none() {
            input = input.min(total - RESERVED_OUTPUT_TOKENS.min(total / 2));
            if spec.positions.is_none() {
                (input, output) = (input.min(USUAL_LENGTH), output.min(USUAL_LENGTH));
            }
        }
        let input = requested.max_input_tokens.unwrap_or(input);
        let total = total.min(input + output);
        Self {
            max_input_tokens: input,
            max_total_tokens: total,
            max_output_tokens: output,
            max_batch_total_tokens: total + spec.beam_tokens,
            ..self
        }
    }

    /// The largest KV cache that can be used, in tokens: enough for every sequence to have the
    /// greatest length.
    pub(crate) fn usable_cache(&self, spec: ModelSpec) -> usize {
        let one_request = self.max_total_tokens + spec.beam_tokens;
        if spec.is_encoder_task {
            return one_request.max(self.max_batch_prefill_tokens);
        }
        self.cache_for(spec, self.sequences(spec)).min(LARGEST_SETTING).max(one_request)
    }

    /// The tokens of KV cache that so many of the longest requests take. Each takes whole pages, as
    /// do an encoder's input and its output. The cache has a spare page, which suffices for one.
    fn cache_for(&self, spec: ModelSpec, requests: usize) -> usize {
        let one_request = self.max_total_tokens + spec.beam_tokens;
        if requests == 1 || spec.is_encoder_task {
            return requests * one_request;
        }
        let second_end = if spec.program.encoder.is_some() { PAGE_TOKENS } else { 0 };
        requests * (one_request.next_multiple_of(PAGE_TOKENS) + second_end)
    }

    fn sequences(&self, spec: ModelSpec) -> usize {
        let beams = if spec.program.is_recurrent() { 1 } else { MAX_BEAMS };
        USUAL_SEQUENCES.clamp(self.max_batch_size, self.max_batch_size * beams)
    }

    pub(crate) fn bounds(&self, inputs: &PlanInputs) -> Bounds {
        let spec = inputs.spec;
        let requested = &inputs.requested;
        let layers = Layers::of(spec.program);
        // A batch size that the user has set holds for short jobs too.
        let beyond = if requested.max_batch_size.is_some() { 0 } else { SHORT_JOBS };
        let sequences =
            self.sequences(spec) + if layers.is_recurrent { beyond } else { 2 * SHORT_JOBS };
        let encoder = spec.program.encoder.as_ref();
        let longest_input = self.max_input_tokens;
        let prefill = self.max_batch_prefill_tokens.min(self.max_batch_size * longest_input);
        let (source_length, own_length, encoder_rows, decoder_rows) = match encoder {
            Some(_) => {
                (longest_input, self.max_output_tokens + 1, prefill.max(longest_input), sequences)
            }
            None => (0, self.max_total_tokens, 0, prefill + sequences),
        };
        let mut capacity = Capacity {
            vocabulary: spec.program.vocabulary(),
            sequences,
            source_length,
            own_length,
            encoder_rows,
            decoder_rows,
            logit_rows: sequences.min(if inputs.on_gpu() { GPU_LOGIT_ROWS } else { LOGIT_ROWS }),
            edits: Bounds::edits_for(sequences, own_length, source_length),
            // An input and its output each end in a page that is partly empty.
            pages: self.max_batch_total_tokens.div_ceil(PAGE_TOKENS) + 1,
            window_pages: 0,
            head_width: None,
            float_width: spec.program.float_width(),
        };
        if spec.is_encoder_task {
            capacity = self.encoder_task_capacity(spec, prefill);
        }
        capacity.window_pages =
            layers.window.map_or(0, |window| self.window_pages(spec, &capacity, window));
        Bounds {
            capacity,
            layers,
            running_jobs: self.max_batch_size + beyond,
            long_jobs: self.max_batch_size,
            long_sequences: self.sequences(spec).min(capacity.sequences),
            jobs: self.max_concurrent_requests + self.max_batch_size + beyond,
            prefill_tokens: prefill,
            short_rows: INTERRUPTING_ROWS,
            encoder_ops: encoder.map_or(0, |stage| stage.ops.len()),
            prefix_caching: requested.prefix_caching.unwrap_or(true),
            speculate: requested.speculate,
            cost: StepCost::default(),
            draft_model: spec.draft.map(DraftSpec::bounds),
        }
    }

    /// The pages for the layers that have a window. A long request needs only its window of them, but a
    /// short one needs as many as in the main pool. So this pool starts at the usual size of a cache, and
    /// grows with the room beyond the model's own length, until every sequence has its window. It is never
    /// too small for a main pool full of the longest requests, and a lower limit adds no more than that,
    /// since the main pool would pay for it.
    fn window_pages(&self, spec: ModelSpec, capacity: &Capacity, window: usize) -> usize {
        if spec.is_encoder_task {
            return capacity.pages;
        }
        let claim = Bounds::window_claim(window);
        let one_request = claim * if spec.beam_tokens > 0 { MAX_BEAMS } else { 1 };
        let own_length = spec.positions.unwrap_or(USUAL_LENGTH);
        let further = self.max_batch_total_tokens.saturating_sub(own_length) / PAGE_TOKENS;
        let longest = self.max_batch_total_tokens / self.max_total_tokens * claim;
        let wanted = longest.max(one_request.max(USUAL_CACHE_TOKENS / PAGE_TOKENS) + further);
        let claimable = wanted.min(capacity.sequences * claim);
        capacity.pages.min(claimable + Bounds::spare_twins(capacity.decoder_rows))
    }

    /// The capacity for an encoder task. Its inputs hold their pages for one step only, so the KV
    /// cache need be no larger than a step.
    fn encoder_task_capacity(&self, spec: ModelSpec, prefill: usize) -> Capacity {
        let program = spec.program;
        let longest = self.max_input_tokens;
        let rows = prefill.min(self.max_batch_total_tokens).max(longest);
        let encoders = usize::from(program.encoder.is_some());
        let sequences = self.max_batch_size;
        let vocabulary = program.vocabulary();
        let head_width = program.outputs();
        let is_wide = head_width == vocabulary && !program.head.ops.is_empty();
        Capacity {
            vocabulary,
            sequences,
            source_length: encoders * longest,
            own_length: longest,
            encoder_rows: encoders * rows,
            decoder_rows: rows.max(sequences),
            logit_rows: if is_wide && !spec.reads_every_row { MASKED_ROWS.min(rows) } else { rows },
            edits: 0,
            pages: (1 + encoders) * (rows.div_ceil(PAGE_TOKENS) + SPARE_PAGES),
            window_pages: 0,
            head_width: Some(head_width),
            float_width: program.float_width(),
        }
    }
}

impl ModelSpec<'_> {
    /// The longest input and output of a model for images or recordings.
    pub(crate) fn fixed_lengths(&self) -> Option<[usize; 2]> {
        let (rows, positions) = self.media_rows.zip(self.positions)?;
        Some(if self.is_encoder_task { [rows.max(positions), 0] } else { [rows, positions - 1] })
    }
}

/// Refuses requested limits that are out of range, or that contradict the model or each other.
fn check(spec: ModelSpec, requested: &Requested) -> Result<(), Conflict> {
    let within = |flag, given: Option<usize>, reason, least, most| match given {
        Some(given) if given < least || given > most => {
            Err(Conflict::Setting { flag, given, reason, least, most })
        }
        _ => Ok(()),
    };
    let input = ("--max-input-tokens", requested.max_input_tokens);
    let total = ("--max-total-tokens", requested.max_total_tokens);
    let budget = ("--max-batch-total-tokens", requested.max_batch_total_tokens);
    let prefill = ("--max-batch-prefill-tokens", requested.max_batch_prefill_tokens);
    let batch = ("--max-batch-size", requested.max_batch_size);
    let requests = ("--max-concurrent-requests", requested.max_concurrent_requests);
    let possible = [(input, 1), (total, 2), (budget, 2), (prefill, 1), (batch, 1), (requests, 1)];
    for ((flag, given), least) in possible {
        within(flag, given, "that is out of range", least, LARGEST_SETTING)?;
    }
    if let Some(positions) = spec.positions {
        if positions < 2 {
            return Err(Conflict::OnePosition);
        }
        if let Some([rows, output]) = spec.fixed_lengths() {
            let reason = "an image or a recording always takes as many";
            within(input.0, input.1, reason, rows, rows)?;
            within(total.0, total.1, reason, rows + output, rows + output)?;
            return within(budget.0, budget.1, reason, rows + output, LARGEST_SETTING);
        }
        let reason = "the model does not have that many positions";
        if spec.program.encoder.is_some() || spec.is_encoder_task {
            within(input.0, input.1, reason, 1, positions)?;
        } else {
            within(input.0, input.1, reason, 1, positions - 1)?;
            within(total.0, total.1, reason, 2, positions)?;
        }
    }
    let least_total = input.1.map_or(2, |input| input + usize::from(!spec.is_encoder_task));
    let reason = "it must leave room for output after --max-input-tokens";
    within(total.0, total.1, reason, least_total, LARGEST_SETTING)?;
    let reason = "it must hold one request of the longest kind";
    within(budget.0, budget.1, reason, total.1.unwrap_or(least_total), LARGEST_SETTING)
}
