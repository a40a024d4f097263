//! Chooses the precision, and how the model lies over the GPUs.

use std::fmt;

use ir::{Precision, Program, Quantization, Shards, Split};
use serde::{Deserialize, Serialize};

use crate::fit::Fitter;
use crate::limits::USUAL_REQUESTS;
use crate::{
    Conflict, Gpu, Limits, Plan, PlanInputs, Quantize, Requested, USUAL_REQUEST_TOKENS, conflict,
};

/// `replicas` copies of the model, each on the next `shards` GPUs. On a CPU both are 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub replicas: usize,
    pub shards: usize,
    pub split: Split,
}

/// Makes the plan at the requested precision, or with `--quantize auto` at the finest that fits. It
/// lists no fixes.
pub(crate) fn choose(inputs: &PlanInputs) -> Result<Plan, Conflict> {
    let wanted = Limits::wanted(inputs)?;
    conflict::check_gpus(inputs)?;
    let at = |quantization| place(inputs, inputs.precision(quantization), wanted);
    match inputs.requested.quantize {
        Quantize::Already if !inputs.spec.is_quantized() => Err(Conflict::NotQuantized),
        Quantize::Never | Quantize::Already => at(None),
        Quantize::To(quantization) => at(Some(quantization)),
        Quantize::IfNeeded => {
            let mut plan = at(None)?;
            for quantization in [Quantization::Int8, Quantization::Int4] {
                if !plan.fits {
                    plan = at(Some(quantization))?;
                    let note = "the weights are quantized, since they do not fit as they are";
                    plan.notes.insert(0, note.into());
                }
            }
            Ok(plan)
        }
    }
}

/// Takes the placement that serves best, of those on which the requested limits fit.
///
/// Placements are ranked by their plans under the usual limits, and not the requested ones. So a
/// lower limit keeps the placement, and cannot cost capacity.
fn place(inputs: &PlanInputs, precision: Precision, wanted: Limits) -> Result<Plan, Conflict> {
    let placements = placements(inputs);
    let usual = PlanInputs { requested: inputs.requested.with_usual_limits(), ..inputs.clone() };
    let usual_limits = Limits::wanted(&usual)?;
    let is_usual = placements.len() == 1 || usual.requested == inputs.requested;
    let enough = Merit::enough(&usual, &usual_limits);

    let mut best: Option<(Merit, Plan)> = None;
    let mut failed: Option<Plan> = None;
    for placement in placements {
        let fit = |inputs, limits| Some(Fitter::new(inputs, precision, placement)?.fit(limits));
        let Some(plan) = fit(inputs, wanted) else { continue };
        if !plan.fits {
            // The one that is spread furthest comes nearest to fitting.
            if failed.as_ref().is_none_or(|other| plan.layouts.len() > other.layouts.len()) {
                failed = Some(plan);
            }
            continue;
        }
        let ranked = if is_usual { None } else { fit(&usual, usual_limits) };
        let merit = Merit::of(ranked.as_ref().unwrap_or(&plan), enough);
        if merit == enough {
            return Ok(plan);
        } else if best.as_ref().is_none_or(|(other, _)| merit > *other) {
            best = Some((merit, plan));
        }
    }
    let shards = inputs.requested.shards.unwrap_or(inputs.machine.gpus.len());
    let reason = "the model's heads do not divide by it, and it has fewer layers";
    let layers = inputs.spec.program.stateful_layers();
    best.map(|(_, plan)| plan).or(failed).ok_or_else(|| conflict::shards(shards, reason, layers))
}

/// The placements that the settings allow, in the order in which they win a tie: replicas, tensor
/// parallel, whole layers (pipeline parallel), and within each the fewest shards.
fn placements(inputs: &PlanInputs) -> Vec<Placement> {
    let gpus = inputs.machine.gpus.len();
    let Requested { shards: asked, split: only, .. } = inputs.requested;
    let whole = Placement { replicas: gpus.max(1), ..Placement::WHOLE };
    let mut placements = Vec::from_iter((gpus == 0 || asked.unwrap_or(1) == 1).then_some(whole));
    // Without --num-shard, try only shard counts that leave no GPU idle.
    let counts = (2..=gpus).filter(|&n| asked.map_or(gpus.is_multiple_of(n), |asked| n == asked));
    for split in [Split::TensorParallel, Split::Layers] {
        let placed = |shards| Placement { replicas: gpus / shards, shards, split };
        if only.is_none_or(|only| only == split) {
            placements.extend(counts.clone().map(placed));
        }
    }
    placements
}

/// How well a placement serves, the weightiest part first. Each part counts only as far as it is
/// needed, since beyond that fewer shards are faster.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    longest_request: usize,
    /// One replica's KV cache, if `--max-batch-total-tokens` asks for a size.
    asked_cache: usize,
    tokens_in_flight: usize,
}

impl Merit {
    /// The model's whole length, and room for all the requests that may run at once to have a usual one.
    fn enough(inputs: &PlanInputs, wanted: &Limits) -> Self {
        let asked_cache =
            inputs.requested.max_batch_total_tokens.map(|_| wanted.max_batch_total_tokens);
        let usual = wanted.max_concurrent_requests.max(USUAL_REQUESTS)
            * wanted.max_total_tokens.min(USUAL_REQUEST_TOKENS);
        // A cache of the size asked for is enough, and an encoder task keeps nothing in it.
        let is_needless = asked_cache.is_some() || inputs.spec.is_encoder_task;
        Self {
            longest_request: wanted.max_total_tokens,
            asked_cache: asked_cache.unwrap_or(0),
            tokens_in_flight: if is_needless { 0 } else { usual },
        }
    }

    fn of(plan: &Plan, enough: Self) -> Self {
        if !plan.fits {
            return Self::default();
        }
        // With whole layers a request has one GPU's speed, which a little more room does not make up for.
        let handicap = if plan.shards.split == Split::Layers { 2 } else { 1 };
        Self {
            longest_request: plan.limits.max_total_tokens.min(enough.longest_request),
            asked_cache: plan.limits.max_batch_total_tokens.min(enough.asked_cache),
            tokens_in_flight: (plan.tokens_in_flight() / handicap).min(enough.tokens_in_flight),
        }
    }
}

impl Placement {
    pub const WHOLE: Self = Self { replicas: 1, shards: 1, split: Split::Whole };

    /// How many steps run at once. A model that is split by layers keeps one in flight for each
    /// GPU.
    pub fn steps_in_flight(self) -> usize {
        if self.split == Split::Layers { self.shards } else { 1 }
    }

    /// The program for each GPU of one replica. `None` if the model cannot be split this way.
    pub fn shard(self, program: &Program, gpus: &[Gpu]) -> Option<Shards> {
        match self.split {
            Split::Whole => Some(Shards::whole(program)),
            Split::TensorParallel => Shards::tensor_parallel(program, self.shards),
            Split::Layers => {
                // Every replica is split alike, so each shard must fit the smallest GPU that holds
                // it.
                let least = |shard| {
                    let hosts = gpus.chunks_exact(self.shards).map(|copy| &copy[shard]);
                    let room = |gpu: &Gpu| {
                        gpu.memory.bytes.saturating_sub(cuda::allowance::device(gpu.capability, 1))
                    };
                    hosts.map(room).min().unwrap_or(0).max(1)
                };
                Shards::layers(program, &(0..self.shards).map(least).collect::<Vec<usize>>())
            }
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { replicas, shards, split } = *self;
        match (replicas, split) {
            (1, Split::Whole) => return write!(f, "one GPU"),
            (_, Split::Whole) => return write!(f, "{replicas} replicas"),
            (1, _) => {}
            _ => write!(f, "{replicas} replicas, each ")?,
        }
        let how = if split == Split::Layers { "whole layers" } else { "tensor parallel" };
        write!(f, "{how} over {shards} GPUs")
    }
}
